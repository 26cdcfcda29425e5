"""The step of each checkpoint in a series: the one that it stores, or else the one in its name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from rgcore.plugin.weights import Checkpoint

_NUMBER = r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)"
_WHOLE = r"[-_=. ]?([0-9]{1,12}k?)(?![0-9a-z]|\.[0-9])"
_STEP = re.compile(r"(?<![a-z])(?:(?:global)?steps?|iter(?:ation)?s?)" + _WHOLE, re.I)
_CHECKPOINT = re.compile(r"(?<![a-z])checkpoint(?=-)" + _WHOLE, re.I)
_EPOCH = re.compile(r"(?<![a-z])epoch" + _WHOLE, re.I)
_WORD_BEFORE = r"(?<![a-z])(?:{})[-_=. ]?$"
_SCORE = re.compile(r"(loss|acc|accuracy|score|metric|ppl|bleu|wer|auc|err|error)[-_=. ]?$", re.I)
_NOT_TIME = re.compile(
    _WORD_BEFORE.format("rank|shard|part|consolidated|tp|pp|seed|fold|layer|lr|version"), re.I
)


def pattern(name: str) -> str:
    return re.sub(_NUMBER, "N", name)


def known_steps(checkpoints: Sequence[Checkpoint]) -> list[int] | None:
    """One for each, all different, or None if only a guess could give them."""
    labels = [each.label for each in checkpoints]
    if len(labels) == 1:
        name = "/".join(PurePath(labels[0]).parts[-2:])
        options = (checkpoints[0].step, _after(_STEP, name), _after(_CHECKPOINT, name), 0)
        return [next(step for step in options if step is not None)]
    columns = _varying_numbers(labels)
    if any(_NOT_TIME.search(before) for before, _, _ in columns):
        return None
    named = [[_after(word, label) for label in labels] for word in (_STEP, _CHECKPOINT, _EPOCH)]
    stored = [each.step for each in checkpoints]
    mixed = [name if step is None else step for step, name in zip(stored, named[0], strict=True)]
    if steps := next(_distinct([mixed, *named]), None):
        # A counter that starts again with each epoch disagrees with the epochs.
        return steps if all(_agree(steps, each) for each in named) else None
    unnamed = [
        [int(x) if x.isdecimal() and len(x) < 16 else None for x in numbers]
        for before, numbers, after in columns
        if not _SCORE.search(before) and not after[:1].isalpha()  # as in 70m
    ]
    counters = list(_distinct(unnamed))
    steps = max(counters, key=max, default=None)
    return steps if steps and all(_agree(steps, each) for each in counters) else None


def _after(word: re.Pattern[str], name: str) -> int | None:
    found = word.findall(name)
    return int(found[-1].lower().replace("k", "000")) if found else None


def _varying_numbers(labels: Sequence[str]) -> list[tuple[str, Sequence[str], str]]:
    """In names that differ only in numbers: each such number, and the text on either side."""
    if len(set(map(pattern, labels))) > 1:
        return []
    parts = list(zip(*(re.split(_NUMBER, label) for label in labels), strict=True))
    places = (at for at in range(1, len(parts), 2) if len(set(parts[at])) > 1)
    return [(parts[at - 1][0], parts[at], parts[at + 1][0]) for at in places]


def _distinct(candidates: Sequence[Sequence[int | None]]) -> Iterator[list[int]]:
    for candidate in candidates:
        steps = [step for step in candidate if step is not None]
        if len(set(steps)) == len(candidate):
            yield steps


def _agree(steps: Sequence[int], others: Sequence[int | None]) -> bool:
    """Whether the other numbers never fall as the steps rise."""
    known = [other for _, other in sorted(zip(steps, others, strict=True)) if other is not None]
    return known == sorted(known)
