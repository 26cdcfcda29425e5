"""Requests to checkpoint and stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

requested = threading.Event()


@contextlib.contextmanager
def stop_on_signals() -> Iterator[Callable[[], bool]]:
    """SIGINT and SIGTERM make a request, which this block uses up. Two Ctrl-Cs do not wait."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    with contextlib.ExitStack() as undo:
        undo.callback(requested.clear)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, handle))
        yield requested.is_set
