"""When to ask the hub again. Its own client gives up after a few seconds."""

import time
from collections.abc import Iterator

from rgcore import first_line, note, require

WAITS = (1, 2, 4, 8, 15, 30)  # seconds
WAITS_IF_SILENT = 2  # a hub that has never answered is more likely out of reach than busy


class Retries:
    """Counts the failures since a download last made progress."""

    def __init__(self) -> None:
        self._failures, self._answered = 0, False

    def progressed(self) -> None:
        self._failures, self._answered = 0, True

    def waited_after(self, error: Exception) -> bool:
        """Wait until it is time to try again, unless there is no point."""
        offline = require("huggingface_hub.utils", "gpt").OfflineModeIsEnabled
        for cause in _causes(error):
            status = getattr(getattr(cause, "response", None), "status_code", 0)
            if isinstance(cause, offline) or (400 <= status < 500 and status not in (408, 429)):
                return False
            self._answered |= bool(status)
        if self._failures >= (len(WAITS) if self._answered else WAITS_IF_SILENT):
            return False
        seconds = WAITS[self._failures]
        note(f"The download broke ({first_line(error)}). Going on in {seconds} s.")
        time.sleep(seconds)
        self._failures += 1
        return True


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
