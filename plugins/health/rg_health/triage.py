"""Turns the symptoms of all rules into one alert for each cause.

A rule's first symptom opens an *episode*, which lasts until the rule has found nothing for
`QUIET_READINGS` readings. An episode gives at most one alert. It gives none while another episode
that has given one explains it: one in the same block, or one of a rule that it `follows`. Trouble
in the whole job, such as a rising loss, is explained by any other that is recent.

Weights that stop being finite always begin a new episode, since the job cannot go on from them.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping

import attrs

import rgcore
from rgcore.base.errors import InputError, describe, suggest
from rgcore.seams.specs import Registry

from .contract import Alert, Reading, Rule, Symptom

QUIET_READINGS = 20
RECENT_READINGS = 100
_BLOCK = re.compile(r"(.*?\.\d+)(\.|$)")


@attrs.define
class _Episode:
    """A stretch of readings in which one rule keeps finding symptoms."""

    alert: Alert | None = None
    is_explained: bool = False
    quiet_readings: int = 0
    readings: int = 0  # since it began


def installed_rules(registry: Registry, ignore: Iterable[str] = ()) -> dict[str, rgcore.Component]:
    """Every installed rule by name, with its default options, but for those to `ignore`."""
    names = registry.names("rule")
    for name in ignore:
        if name not in names:
            raise InputError(f'watch.ignore: there is no rule "{name}". {suggest(name, names)}')
    return {name: rgcore.choose("rule", name, registry) for name in names if name not in ignore}


class Triage:
    """Shows each reading to the rules. One that raises is dropped, and `on_failure` is told why."""

    def __init__(
        self, rules: Mapping[str, Rule], on_failure: Callable[[str], None] | None = None
    ) -> None:
        in_turn = sorted(rules, key=lambda name: (rules[name].order, name))
        self._rules = {name: rules[name] for name in in_turn}
        self._on_failure = on_failure
        self._episodes: dict[str, _Episode] = {}  # by rule
        self._had_finite_weights = True  # at the reading before

    def judge(self, reading: Reading) -> list[Alert]:
        """The new alerts of this reading."""
        alerts = []
        is_finite = reading.is_finite
        has_finite_weights = all(math.isfinite(m.norm or 0) for m in reading.matrices.values())
        if self._had_finite_weights and not has_finite_weights:
            self._episodes.pop("non-finite", None)
        self._had_finite_weights = has_finite_weights

        for episode in self._episodes.values():
            episode.readings += 1
        for name, rule in list(self._rules.items()):
            if not (is_finite or rule.sees_non_finite):
                continue
            try:
                alert = self._follow(name, reading.step, list(rule.check(reading)))
            except Exception as error:
                if self._on_failure is None:
                    raise
                del self._rules[name]
                self._episodes.pop(name, None)
                self._on_failure(f'The rule "{name}" failed, and is dropped: {describe(error)}')
                continue
            if alert:
                alerts.append(alert)
        return alerts

    def remember(self, alerts: Iterable[Alert]) -> None:
        """These alerts have been given, so their episodes give no other."""
        for alert in alerts:
            if alert.kind in self._rules:
                self._episodes[alert.kind] = _Episode(alert)

    def _follow(self, name: str, step: int, symptoms: list[Symptom]) -> Alert | None:
        """Bring the rule's episode up to date, and return its alert if that is due now."""
        if not symptoms:
            self._count_quiet_reading(name)
            return None

        episode = self._episodes.setdefault(name, _Episode())
        episode.quiet_readings = 0
        if episode.alert or episode.is_explained:
            return None
        worst = max(symptoms, key=lambda symptom: symptom.severity)
        if self._is_explained(self._rules[name], worst):
            episode.is_explained = True
            return None
        episode.alert = _alert(name, step, worst, others=len(symptoms) - 1)
        return episode.alert

    def _count_quiet_reading(self, name: str) -> None:
        episode = self._episodes.get(name)
        if episode:
            episode.quiet_readings += 1
            if episode.quiet_readings >= QUIET_READINGS:
                del self._episodes[name]

    def _is_explained(self, rule: Rule, symptom: Symptom) -> bool:
        if rule.sees_non_finite:  # the end of a job is news, whatever has led to it
            return False
        for episode in self._episodes.values():
            earlier = episode.alert
            if earlier is None:
                continue
            if earlier.kind in rule.follows:
                return True
            if not symptom.where and episode.readings <= RECENT_READINGS:
                return True
            if symptom.where and _block_of(earlier.where) == _block_of(symptom.where):
                return True
        return False


def _block_of(layer: str) -> str:
    """Such as "model.layers.3". A layer outside all blocks stands for itself."""
    found = _BLOCK.match(layer)
    return found[1] if found else layer


def _alert(kind: str, step: int, symptom: Symptom, others: int) -> Alert:
    sentences = [f"At step {step:,}, {symptom.finding}."]
    if others:
        layers = "1 other layer" if others == 1 else f"{others:,} other layers"
        sentences.append(f"This also affects {layers}.")
    sentences.append(f"The last good step was {symptom.since:,}.")
    sentences.append(f"The usual remedy is to {symptom.advice}.")
    message = " ".join(sentences)
    since = int(symptom.since)
    return Alert(step=step, since=since, kind=kind, where=symptom.where, message=message)
