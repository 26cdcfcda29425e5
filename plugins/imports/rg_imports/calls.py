"""Calls a constructor with a spec's options."""

import copy
from inspect import Parameter
from typing import Any

import attrs

from rgcore import InputError, is_out_of_memory

from .signatures import Signature


@attrs.frozen
class Call:
    """A class or function, and the options that a spec gives it."""

    target: Any
    signature: Signature
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.target, "__name__", type(self.target).__name__)

    def value(self, name: str) -> Any:
        """What an option comes to: as given, or else its default, or else None."""
        parameter = self.signature.parameters.get(name)
        return self.options.get(name, parameter.default if parameter else None)

    def __call__(self, /, **supplied: Any) -> Any:
        """`supplied` are the arguments that come from rg. A refusal is the spec's mistake."""
        given = {k: self._argument(k) for k in self.options if k not in supplied} | supplied
        parameters = self.signature.parameters.values()
        leading = [each for each in parameters if each.kind is Parameter.POSITIONAL_ONLY]
        positional = [given.pop(each.name, each.default) for each in leading]
        try:
            return self.target(*positional, **given)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise InputError(f"{self.name} could not be built: {cause}") from error

    def _argument(self, name: str) -> Any:
        value = copy.deepcopy(self.options[name])  # it may be built again
        default = getattr(self.signature.parameters.get(name), "default", None)
        return tuple(value) if isinstance(value, list) and isinstance(default, tuple) else value
