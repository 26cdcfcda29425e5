"""The samples of spectra that need the model, from a probe of it."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..base.errors import PluginError, describe, is_out_of_memory
from ..contracts.analysis import Unavailable
from ..contracts.probes import WHOLE_MODEL, ModelSpectrum, Probe, Values
from ..contracts.weights import MatrixRef, dtype_name
from ..plugin.options import Component
from .fitting import usable
from .pipeline import Pipeline
from .rows import Sample, collision

AUTO_DRAWS = 3  # of a spectrum's own null; each may cost as much as the spectrum
OWN_NULL = "own_null"  # the column that names it

OpenProbe = Callable[[], AbstractContextManager[Probe]]
Place = tuple[str, str]  # of a row within its step: the matrix, and the spectrum's label


class ProbeError(PluginError):
    """The model cannot be probed as it is, whatever the spectrum. No spectrum is blamed."""

    def __init__(self, problem: Unavailable) -> None:
        super().__init__(problem.reason)
        self.problem = problem


def model_spectra(pipeline: Pipeline) -> list[tuple[Component, ModelSpectrum]]:
    """Those of the pipeline's spectra that need the model."""
    return [(chosen, each) for chosen, each in pipeline.spectra if isinstance(each, ModelSpectrum)]


def places(pipeline: Pipeline, step: int, matrices: Sequence[MatrixRef]) -> list[Place]:
    """The rows that the model spectra have at that step."""
    return [
        (name, chosen.label)
        for chosen, spectrum in model_spectra(pipeline)
        for name, _ in _targets(spectrum, step, matrices)
    ]


def probed_samples(
    pipeline: Pipeline,
    step: int,
    matrices: Sequence[MatrixRef],
    open_probe: OpenProbe,
    skip: Container[Place] = (),
) -> list[Sample]:
    """Measure every model spectrum. A failure costs only the rows that it touches."""
    samples = []
    for chosen, spectrum in model_spectra(pipeline):
        own = [
            _blank_sample(step, name, matrix, chosen.label)
            for name, matrix in _targets(spectrum, step, matrices)
            if (name, chosen.label) not in skip
        ]
        samples += own
        if not own:
            continue
        try:
            # Each spectrum has a probe of its own, so that none sees what another has changed.
            with open_probe() as probe:
                for sample in own:
                    _fill(sample, chosen, spectrum, probe, pipeline)
        except ProbeError as error:
            for sample in own:
                sample.values = error.problem
    return samples


def errors_of(samples: Sequence[Sample]) -> list[str]:
    """The distinct reasons of the samples that have failed."""
    problems = [each.values for each in samples if isinstance(each.values, Unavailable)]
    return list(dict.fromkeys(each.reason for each in problems if each.status == "error"))


def _targets(
    spectrum: ModelSpectrum, step: int, matrices: Sequence[MatrixRef]
) -> Iterator[tuple[str, MatrixRef | None]]:
    if spectrum.needs_optimizer_state and step == 0:
        return
    if spectrum.scope != "matrices":
        yield WHOLE_MODEL, None
    if spectrum.scope != "model":
        for matrix in matrices:
            yield matrix.name, matrix


def _blank_sample(step: int, name: str, matrix: MatrixRef | None, label: str) -> Sample:
    sample = Sample(step, name, label)
    if matrix is None:
        sample.columns = {"type": WHOLE_MODEL, "block": None}
    else:
        shape = "x".join(map(str, matrix.shape))
        sample.columns = {"type": matrix.type or None, "block": matrix.block, "shape": shape}
    return sample


def _fill(
    sample: Sample, chosen: Component, spectrum: ModelSpectrum, probe: Probe, pipeline: Pipeline
) -> None:
    """Give the sample its values, columns and draws, or the reason why it has none."""
    try:
        parameters = list(probe.parameters(sample.matrix).values())
        sample.columns.setdefault("shape", str(sum(each.numel() for each in parameters)))
        sample.columns["dtype"] = dtype_name(parameters[0].dtype)
        chosen.call(_measure, sample, spectrum, probe, str(chosen))
        if spectrum.null and not isinstance(sample.values, Unavailable):
            chosen.call(_draw, sample, spectrum, probe, pipeline.settings.null_draws)
    except ProbeError as error:
        sample.values = error.problem
    except PluginError as error:
        sample.values = Unavailable("error", str(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sample.values = Unavailable("error", f"{chosen} failed: {describe(error)}")


def _measure(sample: Sample, spectrum: ModelSpectrum, probe: Probe, owner: str) -> None:
    found: Any = spectrum.measure(probe, sample.matrix)
    if found is None:
        raise TypeError("measure() returned nothing")
    if not isinstance(found, Values):
        found = Values(found)

    problem = collision(found.columns, {OWN_NULL: "rg itself"})
    if problem:
        raise ValueError(f"its {problem}")
    for name, value in found.columns.items():
        sample.columns[name] = value.item() if hasattr(value, "item") else value
        sample.owners[name] = owner
    is_unavailable = isinstance(found.values, Unavailable)
    sample.values = found.values if is_unavailable else usable(found.values)


def _draw(sample: Sample, spectrum: ModelSpectrum, probe: Probe, wanted: int | str) -> None:
    count = wanted if isinstance(wanted, int) else AUTO_DRAWS
    draws = [usable(spectrum.draw(probe, sample.matrix, index)) for index in range(count)]
    if not all(math.isfinite(draw.sum()) for draw in draws):
        raise ValueError(f'a draw of its null "{spectrum.null}" is not finite')
    sample.draws[spectrum.null] = draws
    sample.columns[OWN_NULL] = spectrum.null
