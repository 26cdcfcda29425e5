"""Finds the installed plugins, each on its own, so that a broken one stops only its users."""

import os
from collections.abc import Callable, Collection
from importlib import import_module, metadata
from typing import Any

import attrs
import click
import pluggy

from ..base.errors import InputError, RgError, describe, suggest
from .code_digest import source_digest
from .hooks import API_ADDITIONS, API_VERSION, HOOK_OF_KIND, Hooks
from .import_paths import import_path


@attrs.frozen
class Plugin:
    """An installed plugin, and what it provides or why it cannot."""

    name: str
    provider: str  # the distribution that it came from
    version: str
    provides: dict[str, dict[str, Any]] = attrs.Factory(dict)  # kind -> name -> config class
    error: str | None = None
    disabled: bool = False
    code: str = ""  # a digest of its source as this process loaded it, unless it is bundled
    adapt: Callable[..., type | None] | None = attrs.field(default=None, eq=False)  # its rg_adapt
    module: object = attrs.field(default=None, eq=False)  # what has its hooks

    @property
    def status(self) -> str:
        return "disabled" if self.disabled else "broken" if self.error else "ok"


class Registry:
    """The plugins that one command can use."""

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        # What a spec that is to be trained has named, by path: the object, and its code's digest.
        self.imported: dict[str, tuple[Any, str]] = {}

    @classmethod
    def discover(cls) -> "Registry":
        """The built-ins, the installed plugins, and the bundled ones that those do not replace."""
        registry = cls()
        registry.add("builtin", lambda: import_module("rgcore.builtin"), "rgcore", rg_version())
        disabled = {name.strip() for name in os.environ.get("RG_DISABLE_PLUGINS", "").split(",")}
        everything = metadata.entry_points()
        installed = everything.select(group="rgcore")
        bundled = everything.select(group="rgcore.bundled")
        points = [*installed, *(point for point in bundled if point.name not in installed.names)]
        for point in sorted(points, key=lambda point: (point.name, point.value)):
            assert point.dist is not None
            about = point.dist.metadata
            if point.name in disabled:
                registry.plugins.append(
                    Plugin(point.name, about["Name"], about["Version"], disabled=True)
                )
            else:
                registry.add(point.name, point.load, about["Name"], about["Version"])
        return registry

    def add(
        self, name: str, load: Callable[[], object], provider: str = "", version: str = ""
    ) -> None:
        """Register what `load` returns: a module, or any other object with hooks."""
        if any(plugin.name == name for plugin in self.plugins):
            name = f"{name}@{provider}"
        try:
            provides, adapt = _call_hooks(module := load())
            # What comes with rg keeps its numbers from release to release, whatever its source.
            code = "" if provider == "rgcore" else source_digest(module, provides)
            plugin = Plugin(
                name, provider, version, provides, code=code, adapt=adapt, module=module
            )
        except (Exception, SystemExit) as error:
            plugin = Plugin(name, provider, version, error=describe(error))
        self.plugins.append(plugin)

    def names(self, kind: str) -> list[str]:
        return sorted({name for plugin in self.plugins for name in plugin.provides.get(kind, {})})

    def find(self, kind: str, use: str) -> tuple[Plugin, Any]:
        """The provider and config of `name` or `plugin:name`. `builtin:` is any that rg ships."""
        wanted, _, name = use.rpartition(":")
        found = [
            plugin
            for plugin in self.plugins
            if name in plugin.provides.get(kind, {})
            and (wanted in ("", plugin.name) or (wanted == "builtin" and plugin.name in _bundled()))
        ]
        if len(found) == 1:
            return found[0], found[0].provides[kind][name]
        if found:
            choices = " or ".join(f'"{plugin.name}:{name}"' for plugin in found)
            raise InputError(f'more than one plugin provides the {kind} "{name}". Write {choices}.')
        raise InputError(
            f'there is no {kind} "{use}". {suggest(name, self.names(kind))}{self._unavailable()}'
        )

    def provides(self, kind: str, use: str) -> bool:
        """Whether `use` is a plugin's component, which a path of the same spelling yields to."""
        return any(
            use in (name, f"{plugin.name}:{name}")
            for plugin in self.plugins
            for name in plugin.provides.get(kind, {})
        )

    def load(self, kind: str, use: str, keys: Collection[str]) -> tuple[Plugin | None, Any]:
        """Import a path. Returns its config class, after the plugin that has made that, if any."""
        if use not in self.imported:
            self.imported[use] = import_path(use)
        target = self.imported[use][0]
        if _is_config(target):
            return None, target
        for plugin in self.plugins:
            if plugin.adapt and (config := plugin.adapt(kind=kind, target=target, keys=keys)):
                return plugin, config
        raise InputError(f'"{use}" is not a class with a build() method.{self._unavailable()}')

    def _unavailable(self) -> str:
        return "".join(
            f' The plugin "{plugin.name}" is {plugin.status}: '
            f"{plugin.error or 'see RG_DISABLE_PLUGINS.'}"
            for plugin in self.plugins
            if plugin.status != "ok"
        )


def installed(kind: str) -> list[str]:
    """The components of that kind, under names that `choose` takes."""
    pairs = [
        (p.name, name) for p in Registry.discover().plugins for name in p.provides.get(kind, {})
    ]
    names = [name for _, name in pairs]
    return [name if names.count(name) == 1 else f"{plugin}:{name}" for plugin, name in pairs]


def _bundled() -> set[str]:
    return metadata.entry_points(group="rgcore.bundled").names


def rg_version() -> str:
    return metadata.version("rgcore")


def _call_hooks(module: object) -> tuple[dict[str, dict[str, Any]], Any]:
    """What it provides, and its `rg_adapt` or None."""
    wanted = getattr(module, "RG_API_VERSION", API_VERSION)
    version, additions = wanted if isinstance(wanted, tuple) else (wanted, 0)
    if version != API_VERSION or additions > API_ADDITIONS:
        raise RgError(
            f"it is written for plugin API {version}.{additions}, and this rg has API "
            f"{API_VERSION}.{API_ADDITIONS}."
        )
    manager = pluggy.PluginManager("rgcore")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    implemented = {caller.name for caller in manager.get_hookcallers(module) or []}
    for hook in sorted(implemented - {*HOOK_OF_KIND.values(), "rg_adapt"}):
        raise RgError(f"there is no hook {hook}. {suggest(hook, HOOK_OF_KIND.values())}")
    provides = {}
    for kind, hook in HOOK_OF_KIND.items():
        if hook not in implemented and callable(getattr(module, hook, None)):
            raise RgError(f"{hook} lacks the decorator @rgcore.hookimpl.")
        for offered in getattr(manager.hook, hook)():
            _check_offer(kind, hook, offered)
            provides[kind] = offered
    return provides, manager.hook.rg_adapt if "rg_adapt" in implemented else None


def _is_config(value: object) -> bool:
    return isinstance(value, type) and attrs.has(value) and hasattr(value, "build")


def _check_offer(kind: str, hook: str, offered: object) -> None:
    if not isinstance(offered, dict):
        raise RgError(f"{hook} must return a dict, not {type(offered).__name__}.")
    for name, value in offered.items():
        if kind == "command":
            if not isinstance(value, click.Command):
                raise RgError(f'"{name}" of {hook} is not a click command.')
        elif not _is_config(value):
            raise RgError(f'"{name}" of {hook} is not an attrs class with a build() method.')
