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
        """What messages call the target."""
        return getattr(self.target, "__name__", type(self.target).__name__)

    def value(self, name: str) -> Any:
        """What an option comes to: as given, or else its default, or else None."""
        return self.options.get(name, self._default(name))

    def __call__(self, /, **supplied: Any) -> Any:
        """Call the target. `supplied` are the arguments that come from rg, and not the spec."""
        keywords = {name: self._argument(name) for name in self.options if name not in supplied}
        keywords |= supplied
        positional = []
        for parameter in self.signature.parameters.values():
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(parameter.name, parameter.default))

        try:
            return self.target(*positional, **keywords)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            # A constructor that refuses its options has found a mistake in the spec.
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise InputError(f"{self.name} could not be built: {cause}") from error

    def _default(self, name: str) -> Any:
        parameter = self.signature.parameters.get(name)
        return parameter.default if parameter else None

    def _argument(self, name: str) -> Any:
        value = copy.deepcopy(self.options[name])  # the target may change it, and be built again
        if isinstance(value, list) and isinstance(self._default(name), tuple):
            return tuple(value)  # TOML has only lists
        return value
