"""`rg analyze`: replaces a run's analysis with one of other settings.

The new analysis is built beside the current one, under the next number. Writing the manifest is
what switches over, so a failure or a crash before that leaves the earlier results standing. An
earlier analysis is then removed only if all of it can be made again from the new one.
"""

import tempfile

import attrs

from ..base.console import Row, note
from ..base.lease import BusyError
from ..kernels.isolation import default_settings
from ..plugin.registry import Registry
from ..spec.sections import AnalysisSpec
from ..spec.structure import Table, unstructure
from ..store.analyses import StoredAnalysis
from ..store.folder import RunFolder
from ..store.recipe import analysis_behind, makes_same_spectra
from .publish import publish
from .remeasuring import ModelOfRun, Remeasuring
from .writer import RunWriter


@default_settings()
def analyze_run(
    run: RunFolder,
    spec: AnalysisSpec,
    registry: Registry,
    *,
    skip_damaged: bool = False,
    asked: Table | None = None,
    model: ModelOfRun | None = None,
) -> list[Row]:
    """Analyse the run again, write its tables, and return the summary.

    `asked` is the [analysis] table of the `rg run` that wants this, if one does. `model` serves
    the spectra that need one.
    """
    run.check_records_present()
    writer = RunWriter.at(run.path, attrs.evolve(spec, trackers=()), registry)
    try:
        return _analyze_in_place(writer, skip_damaged, asked, model)
    except BusyError:
        return _analyze_live_run(writer, skip_damaged, model)


def replace_analysis(
    writer: RunWriter,
    *,
    skip_damaged: bool = False,
    allow_gaps: bool = False,
    model: ModelOfRun | None = None,
) -> None:
    """Make the writer's own analysis the run's current one. The writer has claimed the folder.

    A row that the run has neither weights nor spectra for is refused, unless `allow_gaps`.
    """
    folder = writer.folder
    manifest = writer.manifest
    earlier = folder.analyses(manifest.analysis)

    number = manifest.analysis + 1
    try:
        Remeasuring(writer, skip_damaged, allow_gaps, model).write(writer, number)
    except BaseException:
        folder.remove_analysis(number)
        raise

    manifest.analysis = number
    manifest.spec = manifest.spec | {"analysis": unstructure(writer.spec.analysis)}
    folder.write_manifest(manifest)
    writer.tracking.forget_fits()
    # If interventions read fits that would now differ, the new spec would not give these weights.
    if manifest.feedback == analysis_behind(manifest.spec, manifest.spectra_read):
        folder.write_spec(manifest.spec)

    with folder.publishing():
        for old_number, old in earlier.items():
            if _is_superseded(old, writer.results):
                folder.remove_analysis(old_number)


def _analyze_in_place(
    writer: RunWriter, skip_damaged: bool, asked: Table | None, model: ModelOfRun | None
) -> list[Row]:
    with writer.claimed():
        writer.manifest = writer.folder.manifest()
        if asked:
            writer.manifest.launch_analysis = asked
        replace_analysis(writer, skip_damaged=skip_damaged, model=model)
        return publish(writer.folder, writer.registry)


def _analyze_live_run(writer: RunWriter, skip_damaged: bool, model: ModelOfRun | None) -> list[Row]:
    """The run has another writer, so the analysis is built elsewhere, and only published here."""
    writer.manifest = writer.folder.manifest()
    with tempfile.TemporaryDirectory() as scratch:
        beside = RunWriter(RunFolder(scratch), writer.spec, writer.pipeline, writer.registry)
        with beside.claimed():
            Remeasuring(writer, skip_damaged, allow_gaps=False, model=model).write(beside, 1)
        summary = publish(writer.folder, writer.registry, beside.results)
    note("The run is still going. When it ends, its own analysis will replace this one.")
    return summary


def _is_superseded(old: StoredAnalysis, new: StoredAnalysis) -> bool:
    """Whether all of `old` can be made again from `new`."""
    if not makes_same_spectra(old.record.settings, new.record.settings):
        return False
    if old.record.test != new.record.test or old.record.edited(new.record.code):
        return False
    return old.sampled() <= new.sampled()
