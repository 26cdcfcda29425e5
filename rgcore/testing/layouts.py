"""The suite for layouts."""

from ..plugin.options import Component


def check_layout(chosen: Component) -> None:
    raise NotImplementedError
