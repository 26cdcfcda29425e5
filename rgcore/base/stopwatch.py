"""Wall time by phase."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator


class Stopwatch:
    """Seconds by phase. Time in an inner phase does not count for the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase = "setup"
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the time in this block under that name."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def totals(self, earlier: dict[str, float]) -> dict[str, float]:
        """The seconds so far, added to those of earlier launches."""
        self._switch(self._phase)
        names = earlier | self.seconds
        return {name: round(earlier.get(name, 0) + self.seconds[name], 3) for name in names}

    def _switch(self, name: str) -> str:
        """Begin a phase, and return the one that this ends."""
        now = time.perf_counter()
        previous = self._phase
        self.seconds[previous] += now - self._since
        self._phase = name
        self._since = now
        return previous
