"""The weights that a recording stores. It can do without them, so no failure here ends it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from rgcore.base.errors import DamagedError, describe
from rgcore.sources.live import Snapshot
from rgcore.store.weights import save_weights, untied_on_cpu
from rgcore.writing.capture_plan import CapturePlan
from rgcore.writing.writer import RunWriter

DISK_RESERVE = 2**30  # left free for the job's own checkpoints


class RecordedWeights:
    """The captures and final.safetensors. Each of the two may take up to `room` bytes."""

    def __init__(self, writer: RunWriter, plan: CapturePlan, room: float) -> None:
        self._writer, self._sink, self._room = writer, writer.sink, room
        self._names = [name for matrix in plan.captured for name in matrix.captured_as]
        width = plan.dtype.itemsize if plan.dtype else 0
        # Factors are small beside the matrix that they stand for.
        self._step_size = width * sum(x.entries for x in plan.captured if not x.is_factored)
        self.steps: set[int] = set()  # those that are captured

    def can_capture(self) -> bool:
        return bool(self._writer.sink) and not self._lack_of_room_for_a_step()

    def capture(self, step: int, copies: Snapshot) -> None:
        if (sink := self._writer.sink) is None or step in self.steps:
            return
        if cause := self._lack_of_room_for_a_step():
            self._stop(step, cause)
        elif all(name in copies for name in self._names):
            with self._stopping_on_failure(step):
                sink.append(step, copies)
                self.steps.add(step)

    def commit(self, step: int) -> None:
        if sink := self._writer.sink:
            with self._stopping_on_failure(step), self._writer.stopwatch.phase("capture"):
                sink.commit()

    def rehearse(self, trial: RunWriter, copies: Snapshot) -> None:
        if trial.sink and copies:
            trial.sink.append(0, copies)
        trial.commit()

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Captures that had stopped are wound back too, and get another try."""
        self._writer.sink = self._sink
        yield
        self.steps = set(self._sink.contents() if self._sink else ())

    def read(self, step: int, names: Sequence[str]) -> Snapshot:
        """Those of them that are there and intact."""
        found = {}
        for name in names:
            with contextlib.suppress(DamagedError):
                assert self._sink
                found[name] = self._sink.read(step, name)
        return found

    def save_final(self, step: int, size: int, state: Callable[[], Mapping[str, Tensor]]) -> None:
        if not (cause := self._lack_of_room(size, size)):
            try:
                for path in self._writer.folder.ledger.claim_vacant(["final.safetensors"]).values():
                    save_weights(path, untied_on_cpu(state(), copy=False), step)
            except (OSError, MemoryError) as error:
                cause = describe(error)
        if cause:
            self._writer.log.announce(step, "full", f"The final weights are not saved: {cause}.")

    def _lack_of_room_for_a_step(self) -> str | None:
        return self._lack_of_room(self._step_size, self._step_size * (len(self.steps) + 1))

    def _lack_of_room(self, more: int, total: int) -> str | None:
        if total > self._room:
            return "they would pass 8 GiB"
        free = shutil.disk_usage(self._writer.folder.path).free - more
        return "the disk is nearly full" if free < DISK_RESERVE else None

    @contextlib.contextmanager
    def _stopping_on_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.steps.discard(step)
            self._stop(step, f"they could not be written ({describe(error)})")

    def _stop(self, step: int, cause: str) -> None:
        sink, self._writer.sink = self._writer.sink, None
        if sink:
            with contextlib.suppress(Exception):
                sink.close()
        message = f"Captures stop here, because {cause}. The analysis goes on."
        self._writer.log.announce(step, "full", message)
