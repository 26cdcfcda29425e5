"""When to ask the hub again. Its own client gives up after a few seconds."""

import time
from collections.abc import Iterator

from rgcore import first_line, note, require

WAITS = (1, 2, 4, 8, 15, 30)  # seconds
WAITS_IF_SILENT = 2  # a hub that has never answered is more likely out of reach than busy


class Retries:
    """Counts the failures since a download last made progress."""

    def __init__(self) -> None:
        self._failures = 0
        self._has_answered = False

    def progressed(self) -> None:
        self._failures = 0
        self._has_answered = True

    def waited_after(self, error: Exception) -> bool:
        """Wait until it is time to try again. If there is no point, return False at once."""
        offline_error = require("huggingface_hub.utils", "gpt").OfflineModeIsEnabled
        for cause in _causes(error):
            status = _http_status(cause)
            if isinstance(cause, offline_error) or _is_final(status):
                return False
            if status:
                self._has_answered = True

        allowed = len(WAITS) if self._has_answered else WAITS_IF_SILENT
        if self._failures >= allowed:
            return False
        seconds = WAITS[self._failures]
        note(f"The download broke ({first_line(error)}). Going on in {seconds} s.")
        time.sleep(seconds)
        self._failures += 1
        return True


def _http_status(error: BaseException) -> int:
    """The status of the response behind an error, or 0 if there was none."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", 0)


def _is_final(status: int) -> bool:
    """A client's error would only come again, unless it is a timeout or a rate limit."""
    return 400 <= status < 500 and status not in (408, 429)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the error that caused it, and so on."""
    while error:
        yield error
        error = error.__cause__
