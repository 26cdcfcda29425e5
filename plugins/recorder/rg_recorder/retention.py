"""Moves a recording's set-aside copies through their states, and tells the user where they are."""

import tempfile
from pathlib import Path

from rgcore.base.console import note
from rgcore.base.files import write_bytes
from rgcore.base.journal import Journal
from rgcore.seams.writer import RunWriter

from .fingerprints import stored_fingerprints
from .set_aside import MAX_FALSE_STARTS, Copy, SetAside

EVENT = "set-aside"
REMOVAL = "removed"


class Retention:
    """Decides which copies stay, and keeps one row in the table of events for each of them.

    A copy gets its row only once the recording has been wound back or replaced. Until then a crash
    may have left the recording half removed, and it must not pass for a repetition of the copy.
    """

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._run = writer.folder
        self._store = SetAside(writer.folder)
        self._ahead: list[Copy] = []  # the pending ones whose last step the job has yet to pass

    def set_aside(self, cause: str, last_step: int, shared_step: int, is_false_start: bool) -> None:
        """Set the recording aside. `list_copies` must follow, once it has been changed."""
        number = self._store.next_number()
        self._review(last_step, has_ended=False)
        copy = self._store.add(number, cause, last_step, shared_step, is_false_start)
        where = copy.describe(self._run.path)
        note(f"{where} rg will remove that copy if the job gives the same results again.")

    def remove_surplus(self, step: int) -> None:
        """Remove the false starts that are too many."""
        first_step = min(stored_fingerprints(self._run), default=step)
        while True:
            copy = self._store.surplus(first_step, step)
            if copy is None:
                break
            self._store.remove(copy)
            # Only the latest removal is listed, or the table would grow with every requeue.
            earlier = self._listed(REMOVAL)
            if earlier:
                self._unlist(earlier)
            self._writer.log.announce(
                step,
                REMOVAL,
                f"Over {MAX_FALSE_STARTS} unfinished attempts were set aside, so the shortest is "
                f"removed. It had steps {copy.first_own_step} to {copy.last_step} of its own.",
            )
        self.list_copies(step)

    def review_passed(self, step: int) -> None:
        """Decide on the copies whose last step the job has just left behind."""
        if any(copy.last_step < step for copy in self._ahead):
            self._review(step, has_ended=False)
            self.list_copies(step)

    def review_at_end(self, step: int, has_ended: bool) -> None:
        """`has_ended` is false if an exception has ended the job."""
        if self._ahead:
            self._review(step, has_ended)
            self.list_copies(step)

    def list_copies(self, step: int) -> None:
        """Bring the table of events up to date."""
        copies = self._store.copies()
        self._ahead = [each for each in copies if not each.is_different and each.last_step >= step]
        messages = [copy.describe() for copy in copies]
        listed = self._listed()
        if not listed <= set(messages):
            self._unlist(listed - set(messages))
        for message in messages:
            if message not in listed:
                self._writer.log.add("events", {"step": step, "event": EVENT, "message": message})

    def _review(self, step: int, has_ended: bool) -> None:
        listed = self._listed()
        for copy in self._store.copies():
            if copy.describe() in listed:
                self._store.review(copy, step, has_ended)

    def _listed(self, event: str = EVENT) -> set[str]:
        return {row["message"] for row in self._run.read_table("events") if row["event"] == event}

    def _unlist(self, messages: set[str]) -> None:
        """Rewrite the table of events without these messages, in one atomic step."""
        counts = self._writer.log.commit()
        events = self._run.table("events")
        rows = [row for row in events if row["message"] not in messages]
        if rows:
            with tempfile.TemporaryDirectory() as scratch:
                shorter = Journal(Path(scratch, "events"))
                shorter.append(*rows, sync=False)
                write_bytes(events.path, shorter.path.read_bytes())
            counts["events"] = len(rows)
        else:
            del counts["events"]
        self._writer.log.rewind(counts)
