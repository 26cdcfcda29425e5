"""Decides what a request to run comes to: training, resuming, another analysis, or nothing."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from ..base.console import Row, note
from ..base.errors import InputError
from ..plugin.registry import Registry
from ..spec.draft import Draft
from ..spec.loading import choose_spec
from ..spec.sections import Spec
from ..spec.structure import unstructure
from ..store.folder import RunFolder
from ..store.recipe import deciding, recipe
from .resume import ResumeCheck, data_record

if TYPE_CHECKING:
    from ..store.run import Run
    from .ranks import Ranks


@attrs.frozen(kw_only=True)
class Permissions:
    """What the user has allowed a launch to do."""

    resume: bool = False
    overwrite: bool = False
    allow_large_capture: bool = False
    allow_changed_code: bool = False

    @property
    def refusal(self) -> str | None:
        """The advice to give if the folder holds a run."""
        if self.resume and self.overwrite:
            raise InputError("Choose one of --resume and --overwrite.")
        if self.resume or self.overwrite:
            return None
        return "Continue it with --resume, replace it with --overwrite, or choose another --out."


def run(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    changes: Mapping[str, Any] | None = None,
    *,
    arm: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_large_capture: bool = False,
    allow_changed_code: bool = False,
    plugins: Mapping[str, object] | None = None,
) -> "Run":
    """Train from a spec file or its tables. `changes` are dotted keys, as for --set.

    `plugins` adds objects with hooks, by name, that are not installed.
    """
    from ..store.run import open_run

    registry = Registry.discover()
    for name, plugin in (plugins or {}).items():
        registry.add(name, lambda plugin=plugin: plugin)  # type: ignore[misc]
    draft = Draft(spec, "spec") if isinstance(spec, Mapping) else Draft.read(Path(spec))
    allowed = Permissions(
        resume=resume,
        overwrite=overwrite,
        allow_large_capture=allow_large_capture,
        allow_changed_code=allow_changed_code,
    )
    start(choose_spec(draft, changes or {}, arm, registry), RunFolder(out), registry, allowed)
    return open_run(out)


def start_on_every_rank(
    spec: Spec, folder: RunFolder, registry: Registry, allowed: Permissions
) -> list[Row] | None:
    """`start`, with the other processes that torchrun has started. Only rank 0 gets a summary."""
    # A sweep's task comes with its paths not yet imported.
    spec = Draft(unstructure(spec), "").check(Spec, registry, imports=True)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return start(spec, folder, registry, allowed)
    from .follower import follow
    from .ranks import Ranks

    with Ranks.from_environment() as ranks:
        table = unstructure(spec)
        request = [recipe(table), table["train"].get("max_steps"), allowed]
        if not ranks.all_equal(request):
            raise InputError("The ranks were given different specs, and they are to share one run.")
        if ranks.rank > 0:
            follow(ranks, registry)
            return None
        try:
            return start(spec, folder, registry, allowed, ranks)
        finally:
            if not ranks.followers_called:  # they are still waiting for a spec
                ranks.broadcast(None)


def start(
    spec: Spec,
    folder: RunFolder,
    registry: Registry,
    allowed: Permissions,
    ranks: "Ranks | None" = None,
) -> list[Row]:
    """Train, resume, or find that there is nothing to do. Returns the summary."""
    folder.check_claim(allowed.refusal)
    stored = ResumeCheck.if_resuming(folder, allowed.resume)
    if stored:
        spec = stored.continuation(spec, allowed.allow_changed_code)

    # These load torch. They come only now, so that a refusal is quick.
    from ..kernels.isolation import default_settings, own_generators
    from .launch import launch
    from .ranks import Ranks

    with default_settings(), own_generators():
        if stored and stored.has_ended(spec):
            return _revisit(stored, spec, registry)
        return launch(spec, folder, registry, allowed, ranks or Ranks())


def _revisit(stored: ResumeCheck, spec: Spec, registry: Registry) -> list[Row]:
    """Resume a run that has ended. Only its analysis can be left to do."""
    from ..writing.replay import analyze_run
    from .probing.stored import StoredModel

    folder = stored.folder
    asked = unstructure(spec.analysis)
    stored.check_identity("data", data_record(spec, spec.data.build()))

    pending = stored.pending_analysis(spec, registry)
    if pending:
        model = StoredModel(folder, registry, is_trusted=True)  # the user has the same spec
        return analyze_run(folder, pending, registry, asked=asked, model=model)
    note(
        f"{folder.path} has already ended as {stored.manifest.status}; there is nothing to resume."
    )
    if deciding(asked) != deciding(stored.manifest.spec["analysis"]):
        note("It keeps the analysis that rg analyze gave it. Use rg analyze to change that.")
    return folder.summary()
