"""What a probe knows of the optimizer: each parameter's buffers, and its group's options."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from torch import Tensor


@attrs.frozen
class OptimizerView:
    """Both tables are by the parameter's name."""

    state: dict[str, Mapping[str, Any]] = attrs.Factory(dict)
    settings: dict[str, Mapping[str, Any]] = attrs.Factory(dict)

    @classmethod
    def of(cls, optimizers: Iterable[Any], parameters: Mapping[str, Tensor]) -> "OptimizerView":
        """Of live optimizers. A wrapper comes before what it wraps, and gives the algorithm."""
        names = first_names(parameters)
        view = cls()
        for optimizer in optimizers:
            state = getattr(optimizer, "state", {})
            for group in getattr(optimizer, "param_groups", ()):
                settings = _settings(optimizer, group)
                for parameter in group["params"]:
                    name = names.get(id(parameter))
                    if name is None:
                        continue
                    view.settings.setdefault(name, settings)
                    if state.get(parameter):
                        view.state[name] = state[parameter]
        return view


def first_names(tensors: Mapping[str, Tensor]) -> dict[int, str]:
    """Each tensor's name, by its id. A tied tensor has several, and goes by the first."""
    names: dict[int, str] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), name)
    return names


def _settings(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group's plain options. Those of a `RuleOptimizer` are partly in its rule."""
    options = dict(group)
    rule = options.get("rule")
    if attrs.has(type(rule)):
        options |= attrs.asdict(rule, recurse=False)  # type: ignore[arg-type]

    settings: dict[str, Any] = {"algorithm": type(rule or optimizer).__name__}
    for key, value in options.items():
        if isinstance(value, Tensor) and value.ndim == 0:  # as a rate may be
            settings[key] = value.item()
        elif isinstance(value, bool | int | float | str):
            settings[key] = value
        elif isinstance(value, tuple | list) and all(isinstance(x, int | float) for x in value):
            settings[key] = tuple(value)
    return settings
