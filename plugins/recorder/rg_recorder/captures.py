"""The weights that a recording stores. It can do without them, so no failure here ends it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from rgcore.base.errors import DamagedError, describe
from rgcore.seams.writer import CapturePlan, RunWriter, Snapshot, tensor_names

DISK_RESERVE = 2**30  # bytes that are left free for the job's own checkpoints


class Captures:
    """The captured steps and final.safetensors. Each of the two may take up to `max_bytes`.

    When captures have to stop, the writer loses its sink. A rewind gives the sink back.
    """

    def __init__(self, writer: RunWriter, plan: CapturePlan, max_bytes: float) -> None:
        self.steps: set[int] = set()  # those that are captured
        self._writer = writer
        self._sink = writer.sink
        self._max_bytes = max_bytes
        self._names = tensor_names(plan.captured)

        # Factors are small beside the matrix that they stand for, and are not counted.
        entries = sum(matrix.entries for matrix in plan.captured if not matrix.is_factored)
        self._step_bytes = entries * plan.dtype.itemsize if plan.dtype else 0

    def has_room(self) -> bool:
        """Whether another step can be captured."""
        return bool(self._writer.sink) and not self._why_no_room_for_a_step()

    def append(self, step: int, copies: Snapshot) -> None:
        sink = self._writer.sink
        if sink is None or step in self.steps:
            return
        cause = self._why_no_room_for_a_step()
        if cause:
            self._stop(step, cause)
        elif all(name in copies for name in self._names):
            with self._stopping_on_failure(step):
                sink.append(step, copies)
                self.steps.add(step)

    def commit(self, step: int) -> None:
        sink = self._writer.sink
        if sink:
            with self._stopping_on_failure(step), self._writer.stopwatch.phase("capture"):
                sink.commit()

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Rewind the writer in this block. Captures that had stopped get another try."""
        self._writer.sink = self._sink
        yield
        self.steps = set(self._sink.contents()) if self._sink else set()

    def read(self, step: int, names: Sequence[str]) -> Snapshot:
        """Those of the named tensors that are there and intact."""
        assert self._sink
        found = {}
        for name in names:
            with contextlib.suppress(DamagedError):
                found[name] = self._sink.read(step, name)
        return found

    def save_final(self, step: int, size: int, state: Callable[[], Mapping[str, Tensor]]) -> None:
        """Save `state()`, which has `size` bytes. It is gathered only if there is room for it."""
        cause = self._why_no_room(size, total=size)
        if not cause:
            try:
                self._writer.save_final(state(), step)
            except (OSError, MemoryError) as error:
                cause = describe(error)
        if cause:
            self._writer.log.announce(step, "full", f"The final weights are not saved: {cause}.")

    def _why_no_room_for_a_step(self) -> str | None:
        return self._why_no_room(self._step_bytes, total=self._step_bytes * (len(self.steps) + 1))

    def _why_no_room(self, more: int, total: int) -> str | None:
        if total > self._max_bytes:
            return "they would pass 8 GiB"
        if shutil.disk_usage(self._writer.folder.path).free - more < DISK_RESERVE:
            return "the disk is nearly full"
        return None

    @contextlib.contextmanager
    def _stopping_on_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.steps.discard(step)
            self._stop(step, f"they could not be written ({describe(error)})")

    def _stop(self, step: int, cause: str) -> None:
        sink = self._writer.sink
        self._writer.sink = None
        if sink:
            with contextlib.suppress(Exception):
                sink.close()
        message = f"Captures stop here, because {cause}. The analysis goes on."
        self._writer.log.announce(step, "full", message)
