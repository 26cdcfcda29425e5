"""One installed plugin: its hooks, and what they offer."""

from collections.abc import Callable
from typing import Any

import attrs
import click
import pluggy

from ..base.errors import RgError, describe
from .hooks import API_ADDITIONS, API_VERSION, host_hooks
from .kinds import Kind
from .no_options import as_config


@attrs.define(eq=False)
class Plugin:
    """An installed plugin, and what it provides or why it cannot."""

    name: str
    provider: str  # the distribution that it came from
    version: str
    provides: dict[str, dict[str, Any]] = attrs.Factory(dict)  # kind -> name -> config class
    error: str | None = None
    disabled: bool = False
    code: str = ""  # a digest of its source as this process loaded it, unless it is bundled
    module: object = None  # what has its hooks
    hooks: dict[str, Callable[..., Any]] = attrs.Factory(dict)  # those that it implements

    @property
    def status(self) -> str:
        """One of "ok", "disabled" and "broken"."""
        if self.disabled:
            return "disabled"
        return "broken" if self.error else "ok"

    def attach(self, module: object) -> None:
        """Find the hooks of a module, or of any other object that has some."""
        self.module = module
        _check_api_version(module)

        # Each plugin has a manager to itself, so that a failure is known to be that plugin's.
        manager = pluggy.PluginManager("rgcore")
        manager.register(module)
        callers = manager.get_hookcallers(module) or []
        self.hooks = {caller.name: caller for caller in callers}

        # pluggy checks each hook against its specification. Reading all of them for every plugin
        # would be most of the time that it takes to find the plugins.
        wanted = {name: spec for name, spec in host_hooks().items() if name in self.hooks}
        if wanted:
            manager.add_hookspecs(type("Specifications", (), wanted))

    def ask(self, hook: str) -> dict[str, Any]:
        """Its answer to a hook that takes nothing and returns a dict."""
        if hook not in self.hooks:
            return {}
        answers = self.hooks[hook]()  # pluggy gives a list, which is empty for an answer of None
        if not answers:
            return {}
        if not isinstance(answers[0], dict):
            raise RgError(f"{hook} must return a dict, not {type(answers[0]).__name__}.")
        return answers[0]

    def collect(self, kind_name: str, kind: Kind) -> None:
        """Ask for its components of one kind, and add them to `provides`."""
        offers = {}
        for name, offer in self.ask(kind.hook).items():
            if kind_name == "command":
                if not isinstance(offer, click.Command):
                    raise RgError(f'"{name}" of {kind.hook} is not a click command.')
                offers[name] = offer
                continue
            config = as_config(offer, self.module)
            if not is_config(config):
                raise RgError(
                    f'"{name}" of {kind.hook} is not an attrs class with a build() method.'
                )
            offers[name] = config
        if offers:
            self.provides[kind_name] = offers

    def fail(self, error: BaseException) -> None:
        """Mark it as broken. It then provides nothing, and none of its hooks is called."""
        self.error = describe(error)
        self.provides = {}
        self.hooks = {}


def is_config(value: object) -> bool:
    """Whether this is a config class: an attrs class with a `build` method."""
    return isinstance(value, type) and attrs.has(value) and hasattr(value, "build")


def _check_api_version(module: object) -> None:
    wanted = getattr(module, "RG_API_VERSION", API_VERSION)
    version, additions = wanted if isinstance(wanted, tuple) else (wanted, 0)
    if version != API_VERSION or additions > API_ADDITIONS:
        raise RgError(
            f"it is written for plugin API {version}.{additions}, and this rg has API "
            f"{API_VERSION}.{API_ADDITIONS}."
        )
