"""The roles that a spec states for a module's matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from rgcore import InputError, MatrixInfo, select


def with_roles(
    module: nn.Module, found: Mapping[str, MatrixInfo], stated: Mapping[Any, Sequence[str]]
) -> dict[str, MatrixInfo]:
    """The matrices that were `found`, with the roles that a spec has `stated` by globs."""
    matrices = dict(found)
    candidates = [name for name, parameter in module.named_parameters() if parameter.ndim > 1]
    roles: dict[str, Any] = {}
    for role, globs in stated.items():
        for name in select(candidates, globs, f"model.roles.{role}"):
            if roles.setdefault(name, role) != role:
                raise InputError(f"model.roles: {name} is both {roles[name]} and {role}.")
            if role == "none":
                matrices.pop(name, None)
            else:
                info = matrices.get(name) or MatrixInfo.named(name, role)
                matrices[name] = attrs.evolve(info, role=role)
    if not matrices:
        raise InputError(f"model: {type(module).__name__} has no weight matrix to analyse.")
    return matrices
