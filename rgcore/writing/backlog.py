"""The samples of a training run that are waiting for their analysis.

On the CPU, training and analysis would fight over the cores, so they take turns: samples pile up
here, and are then analysed together. With a GPU, each goes to the pool at once.
"""

from collections.abc import Sequence

from ..analysis.pool import AnalysisPool, Job

MAX_BYTES = 2**26
MAX_STEPS = 32


class Backlog:
    """Jobs by step, with a bound on the memory that their copies of the weights take."""

    def __init__(self) -> None:
        self._steps: list[tuple[int, Sequence[Job]]] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes > MAX_BYTES or len(self._steps) >= MAX_STEPS

    def add(self, step: int, jobs: Sequence[Job], size: int) -> None:
        """`size` is the bytes that the jobs hold on to."""
        self._steps.append((step, jobs))
        self._bytes += size

    def submit_to(self, pool: AnalysisPool) -> None:
        while self._steps:
            step, jobs = self._steps.pop(0)
            pool.submit(step, jobs)
        self._bytes = 0
