"""A series of checkpoints as a source of weights."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from rgcore import Checkpoint, MatrixRef, Weights
from rgcore.base.console import Row
from rgcore.base.errors import InputError
from rgcore.base.globs import select
from rgcore.seams.runs import NON_FINITE_VECTOR
from rgcore.seams.writer import (
    Pipeline,
    ProbeError,
    ProbeSubject,
    Sample,
    WeightSource,
    model_spectra,
    probed_samples,
)

from .found import FoundMatrices
from .matching import Counterpart
from .probes import ProbeArgument, check_can_probe, loss_functions, probe_subject


class CheckpointSeries(WeightSource):
    """A lag counts checkpoints. A matrix may be stored differently in each, or be absent."""

    def __init__(
        self, steps: Sequence[int], found: Sequence[FoundMatrices], patterns: Sequence[str]
    ) -> None:
        for each in found:
            if not each.matrices:
                examples = list(each.skipped.items())[:5]
                reasons = "".join(f"\n  {name}: {reason}" for name, reason in examples)
                raise InputError(f"{each.checkpoint.label} holds no weight matrix.{reasons}")
        names = dict.fromkeys(name for each in found for name in each.matrices)
        self._selected = select(names, patterns, "matrices")
        self._steps = steps
        self._found = dict(zip(steps, found, strict=True))
        self._subject: ProbeSubject | None = None

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [each.checkpoint for each in self._found.values()]

    def selected(self) -> Iterator[MatrixRef]:
        """The matrices that the globs choose, in every checkpoint. No weights are read."""
        for each in self._found.values():
            yield from (each.matrices[name] for name in self._selected if name in each.matrices)

    def narrow(self) -> None:
        """Keep the selected matrices, less those that prove to be copies. It may read weights."""
        for each in self._found.values():
            each.keep(self._selected)

    def skipped(self, step: int) -> dict[str, str]:
        """Why each tensor gives no matrix. The last checkpoint's vectors are read, to find NaN."""
        found = self._found[step]
        if step != self._steps[-1]:
            return found.skipped
        return found.skipped | dict.fromkeys(found.non_finite_vectors(), NON_FINITE_VECTOR)

    def matches(self, step: int) -> dict[str, Counterpart]:
        """How the checkpoint itself names the matrices that have an earlier checkpoint's name."""
        found = self._found[step]
        return {name: match for name, match in found.matches.items() if name in found.matrices}

    def steps(self) -> Sequence[int]:
        return self._steps

    def matrices(self, step: int) -> Sequence[MatrixRef]:
        return list(self._found[step].matrices.values())

    def holds(self, step: int, matrix: MatrixRef) -> bool:
        own = self._found[step].matrices.get(matrix.name)
        return own is not None and _form(own) == _form(matrix)

    def read(self, step: int, matrix: MatrixRef) -> Weights:
        found = self._found[step]
        return found.matrices[matrix.name].view.read(found.checkpoint.tensors)

    def quantisation(self, step: int, matrix: MatrixRef) -> float:
        return self._found[step].matrices[matrix.name].quantisation

    def shares_rounding(self, earlier: int, step: int, matrix: MatrixRef) -> bool:
        # The earlier checkpoint is the base model or an adapter of it, and all later are adapters.
        between = [found for at, found in self._found.items() if earlier < at <= step]
        if self._found[earlier].inherited:
            between.append(self._found[earlier])
        return all(matrix.name in found.inherited for found in between)

    def attach_probe(self, weights: Any, probe: ProbeArgument, pipeline: Pipeline) -> None:
        """Get ready for the spectra that need the model. A bad probe is refused here and now."""
        functions = loss_functions(probe)
        check_can_probe(pipeline, weights, functions)
        if not model_spectra(pipeline):
            return
        (step,) = self._steps
        self._subject = probe_subject(weights, functions, self.matrices(step), pipeline.seed)
        try:
            with self._subject.probe(step):  # which checks it
                pass
        except ProbeError as error:
            raise InputError(f"The model cannot be probed: {error}.") from error.__cause__

    def probed(self, step: int, pipeline: Pipeline) -> list[Sample]:
        if self._subject is None:
            return []
        open_probe = functools.partial(self._subject.probe, step)
        return probed_samples(pipeline, step, self.matrices(step), open_probe)

    def columns(self, step: int) -> Row:
        return {"checkpoint": self._found[step].checkpoint.label}


def _form(matrix: MatrixRef) -> tuple[object, ...]:
    """Two matrices can be compared only if this is the same."""
    return matrix.shape, matrix.is_factored, getattr(matrix.view, "rank", None)
