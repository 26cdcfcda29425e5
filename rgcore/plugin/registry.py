"""Finds the installed plugins, each on its own, so that a broken one stops only its users.

Plugins are read in two rounds. The first imports each, and asks it for the kinds that it declares.
The second asks each for what it provides, which may be of a kind that another has declared.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from importlib import metadata
from typing import Any

import attrs

from ..base.errors import InputError, RgError, suggest
from .code_digest import source_digest
from .hooks import host_hooks
from .import_paths import Imported, import_path
from .kinds import HOST_KINDS, Kind
from .plugins import Plugin, is_config

OWN_DISTRIBUTION = "rgcore"


class Registry:
    """The plugins that one command can use."""

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self.kinds: dict[str, Kind] = dict(HOST_KINDS)
        self.tables: dict[str, type] = {}  # of the spec, that plugins own
        self._defaults: dict[str, Any] = {}
        # What a spec that is to be trained has named, by its path.
        self.imported: dict[str, Imported] = {}

    @classmethod
    def discover(cls) -> "Registry":
        """The installed plugins, and the bundled ones that those do not replace."""
        registry = cls()
        disabled = {name.strip() for name in os.environ.get("RG_DISABLE_PLUGINS", "").split(",")}
        about: dict[object, Any] = {}  # a distribution's metadata is parsed anew at each access
        for point in _entry_points():
            assert point.dist is not None
            if point.dist not in about:
                about[point.dist] = point.dist.metadata
            distribution = about[point.dist]
            plugin = registry._list(point.name, distribution["Name"], distribution["Version"])
            if point.name in disabled:
                plugin.disabled = True
            else:
                registry._import(plugin, point.load)

        is_complete = registry._is_complete()
        for plugin in registry.plugins:
            registry._collect(plugin, is_complete)
        return registry

    def add(
        self, name: str, load: Callable[[], object], provider: str = "", version: str = ""
    ) -> None:
        """Register what `load` returns: a module, or any other object with hooks."""
        is_complete = self._is_complete()
        plugin = self._list(name, provider, version)
        self._import(plugin, load)
        self._collect(plugin, is_complete)

    def names(self, kind: str) -> list[str]:
        """The names of all the components of that kind."""
        names: set[str] = set()
        for plugin in self.plugins:
            names.update(plugin.provides.get(kind, {}))
        return sorted(names)

    def find(self, kind: str, use: str) -> tuple[Plugin, Any]:
        """The provider and config of `name` or `plugin:name`. `builtin:` is any that rg ships."""
        wanted, _, name = use.rpartition(":")
        found = [plugin for plugin in self.plugins if name in plugin.provides.get(kind, {})]
        if wanted == "builtin":
            shipped = metadata.entry_points(group="rgcore.bundled").names
            found = [plugin for plugin in found if plugin.name in shipped]
        elif wanted:
            found = [plugin for plugin in found if plugin.name == wanted]

        if len(found) == 1:
            return found[0], found[0].provides[kind][name]
        if found:
            choices = " or ".join(f'"{plugin.name}:{name}"' for plugin in found)
            raise InputError(f'more than one plugin provides the {kind} "{name}". Write {choices}.')
        raise InputError(
            f'there is no {kind} "{use}". {suggest(name, self.names(kind))}{self.unavailable()}'
        )

    def provides(self, kind: str, use: str) -> bool:
        """Whether `use` is a plugin's component, which a path of the same spelling yields to."""
        for plugin in self.plugins:
            for name in plugin.provides.get(kind, {}):
                if use in (name, f"{plugin.name}:{name}"):
                    return True
        return False

    def load(self, kind: str, use: str, keys: Collection[str]) -> tuple[Plugin | None, Any]:
        """Import a path. Returns its config class, after the plugin that has made that, if any."""
        if use not in self.imported:
            self.imported[use] = import_path(use)
        target = self.imported[use].target
        if is_config(target):
            return None, target

        for plugin, adapt in self.implementations("rg_adapt"):
            config = adapt(kind=kind, target=target, keys=keys)
            if config:
                return plugin, config
        raise InputError(f'"{use}" is not a class with a build() method.{self.unavailable()}')

    def default(self, key: str) -> Any:
        """The component, or components, that a spec gets where it does not set that dotted key."""
        if key not in self._defaults:
            raise InputError(
                f"{key} is missing, and no plugin gives a default.{self.unavailable()}"
            )
        return self._defaults[key]

    def implementations(self, hook: str) -> Iterator[tuple[Plugin, Callable[..., Any]]]:
        """In the order of the plugins' names, so that the order of installing never matters."""
        for plugin in self.plugins:
            if hook in plugin.hooks:
                yield plugin, plugin.hooks[hook]

    def first(self, hook: str, /, **arguments: Any) -> Any:
        """The first answer to a hook that one plugin is enough for, or None."""
        for _, implementation in self.implementations(hook):
            answer = implementation(**arguments)
            if answer is not None:
                return answer
        return None

    def unavailable(self) -> str:
        """Sentences to end a message with, on the plugins that might have had what is missing."""
        sentences = ""
        for plugin in self.plugins:
            if plugin.status != "ok":
                cause = plugin.error or "see RG_DISABLE_PLUGINS."
                sentences += f' The plugin "{plugin.name}" is {plugin.status}: {cause}'
        return sentences

    def _is_complete(self) -> bool:
        """Whether all of rg's own plugins are there, and so all the kinds that they declare."""
        own = [plugin for plugin in self.plugins if plugin.provider == OWN_DISTRIBUTION]
        return all(plugin.status == "ok" for plugin in own)

    def _list(self, name: str, provider: str, version: str) -> Plugin:
        """Add a plugin that is yet to be imported. A name that is taken gets its provider too."""
        if any(plugin.name == name for plugin in self.plugins):
            name = f"{name}@{provider}"
        plugin = Plugin(name, provider, version)
        self.plugins.append(plugin)
        return plugin

    def _import(self, plugin: Plugin, load: Callable[[], object]) -> None:
        """The first round: import the plugin, and take the kinds that it declares."""
        try:
            plugin.attach(load())
            kinds = plugin.ask("rg_kinds")
            for name, kind in kinds.items():
                if not isinstance(kind, Kind) or not kind.hook.startswith("rg_"):
                    raise RgError(f'"{name}" of rg_kinds must be a Kind(hook="rg_...").')
                if kind.hook in self._known_hooks():
                    raise RgError(f'the hook {kind.hook} of the kind "{name}" is taken.')
            _add_new(self.kinds, kinds, "kind")
        except (Exception, SystemExit) as error:
            plugin.fail(error)

    def _collect(self, plugin: Plugin, is_complete: bool) -> None:
        """The second round: take its components, its tables and its defaults."""
        if plugin.status != "ok":
            return
        try:
            self._check_hook_names(plugin, is_complete)
            for name, kind in self.kinds.items():
                plugin.collect(name, kind)

            tables = plugin.ask("rg_tables")
            for name, config in tables.items():
                if not (isinstance(config, type) and attrs.has(config)):
                    raise RgError(f'"{name}" of rg_tables is not an attrs class.')
            _add_new(self.tables, tables, "table")
            _add_new(self._defaults, plugin.ask("rg_defaults"), "default")

            # What comes with rg keeps its numbers from release to release, whatever its source.
            if plugin.provider != OWN_DISTRIBUTION:
                plugin.code = source_digest(plugin.module, plugin.provides)
        except (Exception, SystemExit) as error:
            plugin.fail(error)

    def _known_hooks(self) -> set[str]:
        return {*host_hooks(), *(kind.hook for kind in self.kinds.values())}

    def _check_hook_names(self, plugin: Plugin, is_complete: bool) -> None:
        """Refuse a misspelt or undecorated hook, which would otherwise just never be called."""
        known = self._known_hooks()
        # With a plugin switched off, an unknown hook may be for one of its kinds, and no mistake.
        unknown = sorted(plugin.hooks.keys() - known) if is_complete else []
        if unknown:
            raise RgError(f"there is no hook {unknown[0]}. {suggest(unknown[0], known)}")
        for hook in sorted(known - plugin.hooks.keys()):
            if callable(getattr(plugin.module, hook, None)):
                raise RgError(f"{hook} lacks the decorator @rgcore.hookimpl.")


def installed(kind: str) -> list[str]:
    """The components of that kind, under names that `choose` takes."""
    offers = []
    for plugin in Registry.discover().plugins:
        offers += [(plugin.name, name) for name in plugin.provides.get(kind, {})]
    names = [name for _, name in offers]
    return [name if names.count(name) == 1 else f"{plugin}:{name}" for plugin, name in offers]


@functools.cache
def installed_default(key: str) -> Any:
    """`Registry.default`, for a caller that has no registry at hand."""
    return Registry.discover().default(key)


def default_spectrum() -> str:
    """The spectrum that is meant where a metric, an intervention or a reader names none."""
    return installed_default("analysis.spectra")[0]


def _entry_points() -> list[metadata.EntryPoint]:
    """Those of all plugins, by name. One that is installed on its own replaces a bundled copy."""
    everything = metadata.entry_points()
    separate = everything.select(group="rgcore")
    points = list(separate)
    for point in everything.select(group="rgcore.bundled"):
        if point.name not in separate.names:
            points.append(point)
    return sorted(points, key=lambda point: (point.name, point.value))


def _add_new(known: dict[str, Any], offered: dict[str, Any], what: str) -> None:
    taken = sorted(known.keys() & offered.keys())
    if taken:
        raise RgError(f'the {what} "{taken[0]}" is declared already, by rg or another plugin.')
    known.update(offered)
