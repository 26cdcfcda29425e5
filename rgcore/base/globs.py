"""Choosing names by glob."""

import fnmatch
from collections.abc import Iterable, Sequence

from .errors import InputError, suggest


def select(names: Iterable[str], patterns: Sequence[str], where: str) -> list[str]:
    """The names that match any of the globs. A glob that matches nothing is a mistake."""
    names = list(names)
    known = set(names)
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {pattern} & known
        if set(pattern) & set("*?["):  # a plain name needs no search
            matches |= {name for name in names if fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f'{where}: nothing matches "{pattern}". {suggest(pattern, names)}')
        chosen |= matches
    return [name for name in names if name in chosen]
