"""Errors that reach the user as one message, with no traceback."""

import difflib
import errno
import re
from collections.abc import Iterable

MAX_CHOICES_LISTED = 20
# torch and the readers of weights say so only in the text of a RuntimeError.
_NO_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|out of memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I
)


class RgError(Exception):
    """Work that was validly asked for has failed."""

    exit_status = 1  # of the command


class InputError(RgError):
    """A spec, an argument or an input file is wrong."""

    exit_status = 2  # of the command


class PluginError(RgError):
    """A plugin's code has raised."""


class DamagedError(RgError):
    """Stored data is missing or fails its checksum."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "no such name": the nearest choice, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if not by_lower_case:
        return "There are none."

    nearest = [
        choice
        for choice in by_lower_case
        if _initials(word.lower()) == choice or _initials(choice) == word
    ]
    if not nearest:
        nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f'Did you mean "{by_lower_case[nearest[0]]}"?'

    names = sorted(by_lower_case.values())
    listed = ", ".join(names[:MAX_CHOICES_LISTED])
    if len(names) > MAX_CHOICES_LISTED:
        listed += f" and {len(names) - MAX_CHOICES_LISTED} more"
    return f"Choose from: {listed}."


def _initials(name: str) -> str | None:
    """So that learning_rate finds lr, and wd finds weight_decay."""
    return "".join(part[:1] for part in name.split("_")) if "_" in name else None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, of Python, torch or the system, says that memory ran out."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, RgError):  # its message may merely speak of memory
        return False
    return bool(_NO_MEMORY.search(str(error)))


def describe(error: BaseException) -> str:
    """An exception on one line; the type is named only where the message is not ours."""
    text = " ".join(str(error).split())
    if is_out_of_memory(error):
        return "the GPU ran out of memory" if re.search("CUDA|MPS", text) else "memory ran out"
    return text if isinstance(error, RgError) else f"{type(error).__name__}: {text}"


def first_line(error: BaseException) -> str:
    """The first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def explain(error: Exception) -> RgError:
    """Any exception as an error with a message for the user, and an exit status."""
    if isinstance(error, RgError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RgError(
            "The disk is full. What was committed is safe: make room, then run the command again "
            "(for rg run, with --resume)."
        )
    if is_out_of_memory(error):
        return RgError(
            f"Stopped, since {describe(error)}. What was committed is safe. Give rg more memory, "
            "or ask for less: a smaller model or input, a lower train.batch_size with a higher "
            "train.accumulate, fewer matrices or nulls, or fewer --jobs."
        )
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error.filename}: {error.strerror}.")
    return RgError(f"{describe(error)} (RG_TRACEBACK=1 shows where.)")
