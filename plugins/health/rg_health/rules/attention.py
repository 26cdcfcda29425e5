"""Rules for attention that grows too sharp.

Some pretrained layers have huge logits or attend to one key, and train well. So each layer is
judged by its first reading too.
"""

from collections.abc import Iterator

from ..contract import Reading, Rule, Symptom
from .memory import Onsets, Point, figure

LARGE_LOGIT = 100.0
LOW_ENTROPY = 0.05  # as a share of the entropy of uniform attention
CHANGE = 4.0  # since the first reading, as a factor
READINGS = 2
_ADVICE = "lower the learning rate, lengthen the warm-up, or normalise the queries and keys"


class GrowingLogits(Rule):
    """An attention layer whose largest logit has grown to over 100."""

    order = 5
    follows = ("non-finite", "attention-collapse", "outgrown")

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._onsets = Onsets()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        for name, layer in reading.attention.items():
            logit = layer.max_logit
            if logit is None:
                continue
            first = self._first.setdefault(name, abs(logit))
            limit = max(LARGE_LOGIT, CHANGE * first)
            point = Point(reading.step, logit)
            is_good = logit < limit / 3
            if self._onsets.count(name, point, is_good=is_good, is_bad=logit > limit) < READINGS:
                continue
            good = self._onsets.last_good[name]
            yield Symptom(
                where=name,
                since=good.step,
                finding=(
                    f"the largest attention logit of {name} has grown to {figure(logit)}, "
                    f"from {figure(good.value)}"
                ),
                advice=_ADVICE,
                severity=logit / limit,
            )


class AttentionCollapse(Rule):
    """An attention layer in which nearly every query has come to attend to a single key."""

    order = 6
    follows = ("non-finite", "attention-logits", "outgrown")

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._onsets = Onsets()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        for name, layer in reading.attention.items():
            entropy = layer.attention_entropy
            if entropy is None or not layer.uniform_entropy:
                continue
            share = entropy / layer.uniform_entropy
            limit = min(LOW_ENTROPY, self._first.setdefault(name, share) / CHANGE)
            point = Point(reading.step, entropy)
            is_good = share > 3 * limit
            if self._onsets.count(name, point, is_good=is_good, is_bad=share < limit) < READINGS:
                continue
            good = self._onsets.last_good[name]
            yield Symptom(
                where=name,
                since=good.step,
                finding=(
                    f"the attention entropy of {name} has fallen to {figure(entropy)} nats, "
                    f"from {figure(good.value)}"
                ),
                advice=_ADVICE,
                severity=-share,
            )
