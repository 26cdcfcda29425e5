"""Requests to checkpoint and stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

requested = threading.Event()


@contextlib.contextmanager
def stop_on_signals() -> Iterator[Callable[[], bool]]:
    """In this block, SIGINT and SIGTERM only request a stop. It gives a function that tells.

    A second Ctrl-C interrupts at once. The request is forgotten when the block ends.
    """

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    with contextlib.ExitStack() as undo:
        undo.callback(requested.clear)
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, handle)
                undo.callback(signal.signal, number, previous_handler)
        yield requested.is_set
