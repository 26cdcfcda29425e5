"""manifest.json: what a run is, what made it, and how far it has come."""

import datetime
import functools
import hashlib
import json
import platform
from collections.abc import Iterable
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

import attrs
import cattrs

from ..base.console import Row
from ..contracts.training import Chart
from ..contracts.weights import Factors, MatrixRef, Whole
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.structure import Table, unstructure, walk

if TYPE_CHECKING:
    import torch

LIBRARIES = ("rgcore", "torch", "numpy", "scipy")  # the host's; plugins name their own
BUNDLED = "bundled with rg"  # stands for the digest of such a plugin, which has none
Kind = Literal["training", "recording", "inspection"]


@attrs.frozen
class Launch:
    """One process that has worked on a run."""

    started: str
    device: str
    device_name: str
    threads: int
    versions: dict[str, str | None]
    plugins: dict[str, dict[str, str]]  # the provider and version of each that it used
    code: dict[str, str] = attrs.Factory(dict)  # a digest of each plugin that decides the weights
    ranks: int = 1  # the processes that shared its steps

    @property
    def bundled(self) -> set[str]:
        """The plugins that came with rg, under the names that they had then."""
        return {name for name, about in self.plugins.items() if about["provider"] == "rgcore"}

    @property
    def own_code(self) -> dict[str, str]:
        """`code`, less the digests that release 0.3.0 took of its bundled plugins."""
        return {name: digest for name, digest in self.code.items() if name not in self.bundled}

    @classmethod
    def now(cls, spec: object, registry: Registry, device: "torch.device") -> "Launch":
        """This process, as it starts to work on a run of that spec."""
        import torch

        components = [value for _, value in walk(spec) if isinstance(value, Component)]
        used = {component.plugin for component in components if component.kind != "tracker"}
        plugins = {
            plugin.name: {"provider": plugin.provider, "version": plugin.version}
            for plugin in registry.plugins
            if plugin.name in used
        }

        versions: dict[str, str | None] = {"python": platform.python_version()}
        for library in [*LIBRARIES, *listed_by_plugins(registry, "rg_libraries")]:
            versions[library] = _version(library)

        device_name = platform.machine()
        if device.type == "cuda":
            device_name = torch.cuda.get_device_name(device)
        return cls(
            started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            device=str(device),
            device_name=device_name,
            threads=torch.get_num_threads(),
            versions=versions,
            plugins=plugins,
        )


@attrs.define(kw_only=True)
class Manifest:
    """A run's record, which is stored as manifest.json."""

    kind: Kind
    status: str = "running"
    error: str | None = None
    step: int = 0
    steps: int | None = None  # where it is to end, if that is known
    steps_per_epoch: float | None = None
    launch: Launch  # the latest; the file has its fields at the top level
    seconds: dict[str, float] = attrs.Factory(dict)
    analysis: int = 1  # which of the stored ones is current
    window: int
    matrices: list[MatrixRef]
    charts: list[Chart] = attrs.Factory(list)
    spec: Table
    # Of an inspection:
    sources: list[str] = attrs.Factory(list)
    fingerprint: str | None = None  # of its files and settings, if it can be resumed
    # Of a training run:
    horizon: int | None = None
    data: Table = attrs.Factory(dict)
    model: Table = attrs.Factory(dict)
    precision: str | None = None
    earlier_launches: list[Launch] = attrs.Factory(list)
    launch_analysis: Table | None = None  # as `rg run` last asked for it
    spectra_read: list[str] = attrs.Factory(list)  # by interventions
    feedback: Table = attrs.Factory(dict)  # the keys that decided those fits
    best: Row = attrs.Factory(dict)  # rows of metrics.csv
    final: Row = attrs.Factory(dict)

    @classmethod
    def new(
        cls, kind: Kind, spec: object, matrices: Iterable[MatrixRef], launch: Launch, **more: Any
    ) -> "Manifest":
        """The manifest of a run that has not taken a step. `more` are further fields."""
        from ..analysis.windows import WINDOW

        more.setdefault("window", WINDOW)
        return cls(
            kind=kind, spec=unstructure(spec), matrices=list(matrices), launch=launch, **more
        )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Manifest":
        return _converter().structure(record | {"launch": record}, cls)

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = _converter().unstructure(self)
        launch = record.pop("launch")
        return record | launch

    @property
    def has_cadence(self) -> bool:
        """Whether [analysis] chooses the sampled steps. If not, each of `sources` is one."""
        return self.kind != "inspection"

    @property
    def may_skip_steps(self) -> bool:
        """Whether another program took the steps, which may begin late, skip or end unannounced."""
        return self.kind == "recording"

    @property
    def code(self) -> dict[str, str]:
        """The digest of each plugin that has trained it and is not bundled with rg.

        If one changed between launches, its digests are joined by +.
        """
        launches = [*self.earlier_launches, self.launch]
        digests: dict[str, list[str]] = {}
        for launch in launches:
            for name in launch.own_code:
                digests[name] = []

        # A plugin may have been the bundled copy in one launch, and a separate one in another.
        for launch in launches:
            known = dict.fromkeys(launch.bundled, BUNDLED) | launch.own_code
            for name, found in digests.items():
                if name in known and known[name] not in found:
                    found.append(known[name])
        return {name: "+".join(found) for name, found in digests.items()}


def listed_by_plugins(registry: Registry, hook: str) -> list[str]:
    """The names that all plugins give for a hook that returns a list."""
    names = []
    for _, implementation in registry.implementations(hook):
        for answer in implementation():
            names += answer
    return names


def digest(value: Any) -> str:
    """A hash of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)
    converter.register_unstructure_hook(MatrixRef, _matrix_record)
    converter.register_structure_hook(MatrixRef, lambda record, _: _captured_matrix(**record))
    return converter


def _matrix_record(matrix: MatrixRef) -> dict[str, Any]:
    record = attrs.asdict(matrix, recurse=False, filter=lambda field, _: field.name != "view")
    if not matrix.rounding:  # only a quantised matrix has any
        del record["rounding"]
    return record | {"factors": matrix.view.factor_names}


def _captured_matrix(name: str, shape: list[int], factors: list[str], **rest: Any) -> MatrixRef:
    """Captures hold what a view gave, so a stored run needs no plugin to be read."""
    view = Factors(*factors) if factors else Whole(name)
    return MatrixRef(name, tuple(shape), view=view, **rest)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
