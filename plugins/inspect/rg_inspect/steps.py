"""The step of each checkpoint in a series: the one that it stores, or else the one in its name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from rgcore import Checkpoint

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
    if len(checkpoints) == 1:
        return [_step_of_one(checkpoints[0])]
    labels = [checkpoint.label for checkpoint in checkpoints]
    varying = _varying_numbers(labels)
    if any(_NOT_TIME.search(before) for before, _, _ in varying):
        return None

    # Stored steps come first, and then numbers that follow a word such as "step".
    named = []
    for word in (_STEP, _CHECKPOINT, _EPOCH):
        named.append([_after(word, label) for label in labels])
    stored_or_named = [
        in_name if checkpoint.step is None else checkpoint.step
        for checkpoint, in_name in zip(checkpoints, named[0], strict=True)
    ]
    steps = next(_distinct([stored_or_named, *named]), None)
    if steps:
        # A counter that starts again with each epoch disagrees with the epochs.
        return steps if all(_agree(steps, numbers) for numbers in named) else None

    # Otherwise the step is the bare number that runs highest, if the others rise with it.
    bare = []
    for before, numbers, after in varying:
        has_unit = after[:1].isalpha()  # as in 70m
        if not has_unit and not _SCORE.search(before):
            bare.append([_whole_number(number) for number in numbers])
    counters = list(_distinct(bare))
    if not counters:
        return None
    steps = max(counters, key=max)
    return steps if all(_agree(steps, counter) for counter in counters) else None


def _step_of_one(checkpoint: Checkpoint) -> int:
    name = "/".join(PurePath(checkpoint.label).parts[-2:])
    for step in (checkpoint.step, _after(_STEP, name), _after(_CHECKPOINT, name)):
        if step is not None:
            return step
    return 0


def _whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 16 else None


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
