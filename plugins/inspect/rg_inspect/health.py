"""The rows of an inspection's health.csv: the sizes and the tail excess of each matrix.

None of these figures needs the matrix's whole spectrum, so they are all that a quick look computes.
A full inspection has them among its fits already, and measures only what those lack.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import attrs
import torch
from torch import Tensor

from rgcore import Matrix, MatrixRef, Pair, Weights
from rgcore.base.console import Row, progress
from rgcore.base.errors import is_out_of_memory
from rgcore.kernels import core_count, matrix_norms
from rgcore.seams.writer import tail_excess, worker_pool

from .series_source import CheckpointSeries

CPU = torch.device("cpu")
MAX_WORKERS = 16
# A larger matrix, such as an embedding, is measured alone on every core, to bound the memory.
MAX_ENTRIES_BESIDE_OTHERS = 2**26
_PART_ENTRIES = 2**18  # of a difference, which is never formed whole
_SIZES = ("norm", "spectral_norm", "stable_rank")
_TAIL = ("tail_excess", "tail_excess_low", "tail_excess_high", "tail_window")
# What a row takes from the fit of the update, by its name there.
_CHANGE = {
    "update_ratio": "relative_update",
    "cosine": "cosine",
    "rounding_share": "rounding_share",
}
_UNCHANGED = {"update_ratio": 0.0, "cosine": 1.0}

Place = tuple[int, str]  # a step, and the name of a matrix


@attrs.frozen
class _Task:
    """One matrix of one checkpoint."""

    step: int
    matrix: MatrixRef
    earlier: int | None  # the checkpoint before, if that has the matrix

    @property
    def place(self) -> Place:
        return self.step, self.matrix.name

    def is_done(self, figures: Row) -> bool:
        """Whether these figures leave nothing to be measured."""
        return "stable_rank" in figures and (self.earlier is None or "cosine" in figures)


@attrs.frozen
class Health:
    """Measures the matrices of a series. With no `gpu`, each core takes a matrix at a time."""

    series: CheckpointSeries
    seed: int
    gpu: torch.device | None = None

    def rows(self, fits: Iterable[Row]) -> list[Row]:
        """A row for each matrix of each checkpoint."""
        tasks = list(self._tasks())
        figures = _figures_in(fits, self.series.steps())
        unknown = [task for task in tasks if not task.is_done(figures.get(task.place, {}))]
        for task, measured in self._measure_all(unknown):
            figures[task.place] = measured | figures.get(task.place, {})
        return [self._description(task) | figures[task.place] for task in tasks]

    def _tasks(self) -> Iterator[_Task]:
        before = None
        for step in self.series.steps():
            for matrix in self.series.matrices(step):
                is_comparable = before is not None and self.series.holds(before, matrix)
                yield _Task(step, matrix, before if is_comparable else None)
            before = step

    def _description(self, task: _Task) -> Row:
        matrix = task.matrix
        return {
            "step": task.step,
            "matrix": matrix.name,
            "type": matrix.type or None,
            "block": matrix.block,
            "shape": "x".join(map(str, matrix.shape)),
            "dtype": matrix.encoding or matrix.dtype,
        } | self.series.columns(task.step)

    def _measure_all(self, tasks: Sequence[_Task]) -> Iterator[tuple[_Task, Row]]:
        if not tasks:
            return
        with progress("measuring", sum(task.matrix.entries for task in tasks)) as advance:
            entries_done = 0
            for count, (task, figures) in enumerate(self._scheduled(tasks), start=1):
                entries_done += task.matrix.entries
                advance(entries_done, f"{count:,} of {len(tasks):,} matrices")
                yield task, figures

    def _scheduled(self, tasks: Sequence[_Task]) -> Iterator[tuple[_Task, Row]]:
        # The largest go first, so that no worker is left with one when the others have finished.
        side_by_side = []
        for task in sorted(tasks, key=lambda task: -task.matrix.entries):
            if self.gpu:
                yield task, self._measure_on_gpu(task, self.gpu)
            elif task.matrix.entries > MAX_ENTRIES_BESIDE_OTHERS:
                yield task, self._measure(task)
            else:
                side_by_side.append(task)

        pool = worker_pool(min(MAX_WORKERS, core_count()))
        try:
            yield from zip(side_by_side, pool.map(self._measure, side_by_side), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _measure_on_gpu(self, task: _Task, gpu: torch.device) -> Row:
        try:
            return self._measure(task, gpu)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return self._measure(task)  # out here, since the error holds on to the GPU's tensors

    @torch.no_grad()
    def _measure(self, task: _Task, device: torch.device = CPU) -> Row:
        weights = self.series.read(task.step, task.matrix)
        if not isinstance(weights, Tensor):
            return attrs.asdict(matrix_norms(_core(weights)))

        weights = weights.to(device).flatten(1)
        figures = attrs.asdict(matrix_norms(weights))
        if not math.isfinite(figures["norm"]):
            return figures
        excess = tail_excess(weights, self.seed, task.matrix.name)
        if excess is not None:
            figures |= excess.columns()
        if task.earlier is not None:
            figures |= self._change(task, task.earlier, weights)
        return figures

    def _change(self, task: _Task, earlier: int, after: Tensor) -> Row:
        """How far the matrix has moved since the earlier checkpoint."""
        before = cast(Tensor, self.series.read(earlier, task.matrix)).to(after.device).flatten(1)
        pair = Pair(Matrix(after), Matrix(before))
        old_norm = pair.before.norm
        new_norm = pair.after.norm
        if old_norm == new_norm == 0:
            return dict(_UNCHANGED)
        if not 0 < old_norm < math.inf:
            return {}
        distance = _distance(before, after)
        if distance == 0:
            return dict(_UNCHANGED)

        pair.shares_rounding = self.series.shares_rounding(earlier, task.step, task.matrix)
        errors = [self.series.quantisation(step, task.matrix) for step in (earlier, task.step)]
        pair.quantisation = math.hypot(*errors)
        change = {"update_ratio": distance / old_norm, "rounding_share": pair.rounding / distance}
        if new_norm > 0:
            change["cosine"] = pair.cosine
        return change


def _figures_in(fits: Iterable[Row], steps: Sequence[int]) -> dict[Place, Row]:
    """The figures that the fits of the weights and of their updates hold."""
    previous = {later: earlier for earlier, later in itertools.pairwise(steps)}
    figures: dict[Place, Row] = {}
    for fit in fits:
        row = figures.setdefault((fit["step"], fit["matrix"]), {})
        if fit["spectrum"] == "weight-esd":
            row |= _present(fit, {name: name for name in (*_SIZES, *_TAIL)})
        elif fit["spectrum"] == "update-esd" and fit["step_before"] == previous.get(fit["step"]):
            row |= _present(fit, _CHANGE)
            if fit["reason"] == "the matrix did not change":
                row |= _UNCHANGED
    return figures


def _present(fit: Row, columns: Mapping[str, str]) -> Row:
    return {name: fit[column] for name, column in columns.items() if fit.get(column) is not None}


def _core(factors: Weights) -> Tensor:
    """A small matrix with the singular values of left diag(scales) right^T."""
    left, scales, right = (factor.cpu().double() for factor in factors)
    return (torch.linalg.qr(left).R * scales) @ torch.linalg.qr(right).R.T


def _distance(before: Tensor, after: Tensor) -> float:
    rows = max(1, _PART_ENTRIES // before.shape[1])
    parts = zip(before.split(rows), after.split(rows), strict=True)
    distances = [torch.dist(old.double(), new.double()) for old, new in parts]
    return float(torch.stack(distances).norm())
