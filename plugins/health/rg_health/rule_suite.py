"""The contract suite of a rule, and the made-up readings of a healthy job that it uses."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

import rgcore
from rgcore.base.errors import describe
from rgcore.testing.expect import ContractError, expect

from .contract import JobHealth, LayerHealth, Reading, Rule, Symptom

EVERY = 10
_FIGURES = ("norm", "spectral_norm", "stable_rank", "grad_norm", "update_ratio", "dead_rows")


def check_rule(chosen: rgcore.Component, sick: Iterable[Reading] | None = None) -> None:
    """`sick` are the readings of a job in which the rule must find something."""
    rule = chosen.build()
    expect(isinstance(rule, Rule), "build() must give a rgcore.Rule.")
    expect(isinstance(rule.order, int), "Its order must be a whole number.")
    are_names = isinstance(rule.follows, tuple) and all(isinstance(n, str) for n in rule.follows)
    expect(are_names, "`follows` must be a tuple of the names of rules.")

    healthy = list(healthy_readings(60))
    found = _symptoms(chosen, healthy, "a healthy job")
    if found:
        raise ContractError(f"It found something in a healthy job: {found[0].finding}.")

    awkward = {
        "readings with nothing in them": [Reading(step=each.step) for each in healthy],
        "figures that were not measured": [_with_figures(each, None) for each in healthy],
        "matrices of zeros": healthy[:20] + [_with_figures(each, 0.0) for each in healthy[20:]],
        "layers that appear later": [Reading(step=0), *healthy[1:]],
        "unevenly spaced readings": [healthy[index**2] for index in range(8)],
    }
    if rule.sees_non_finite:
        awkward["NaNs"] = healthy[:20] + [_with_figures(each, math.nan) for each in healthy[20:]]
    for what, readings in awkward.items():
        _symptoms(chosen, readings, what)

    if sick is not None:
        readings = list(sick)
        found = _symptoms(chosen, readings, "the sick job")
        expect(found, "It found nothing in the sick job.")
        is_repeatable = found == _symptoms(chosen, readings, "the sick job")
        expect(is_repeatable, "A new rule must find the same again, as it has to after a restart.")


def healthy_readings(count: int, blocks: int = 4, seed: int = 0) -> Iterator[Reading]:
    """A made-up job of two matrices and an attention layer in each block, with noisy figures."""
    rng = random.Random(seed)

    def about(value: float, spread: float = 0.05) -> float:
        return value * rng.lognormvariate(0.0, spread)

    for step in range(0, count * EVERY, EVERY):
        matrices = {}
        attention = {}
        outputs = {}
        for block in range(blocks):
            name = f"blocks.{block}"
            for kind in ("up", "down"):
                norm = about(10.0)
                spectral_norm = about(2.0)
                matrix = LayerHealth(
                    name=f"{name}.{kind}.weight",
                    type=kind,
                    block=block,
                    norm=norm,
                    spectral_norm=spectral_norm,
                    stable_rank=(norm / spectral_norm) ** 2,
                )
                if step:
                    matrix = attrs.evolve(
                        matrix,
                        grad_norm=about(0.1, 0.3),
                        update_ratio=about(1e-3, 0.3),
                        dead_rows=about(0.02, 0.3),
                        lr=1e-3,
                        in_optimizer=True,
                    )
                matrices[matrix.name] = matrix
            attention[f"{name}.attention"] = LayerHealth(
                name=f"{name}.attention",
                block=block,
                max_logit=about(10.0, 0.2),
                attention_entropy=about(2.0),
                uniform_entropy=4.0,
            )
            outputs[name] = LayerHealth(name=name, block=block, output_rms=about(1.0))
        if step == 0:
            yield Reading(step=step, matrices=matrices)
            continue

        loss = about(2 + 100 / (step + 50), 0.02)
        job = JobHealth(
            loss=loss,
            max_loss=loss + about(0.1, 0.3),
            val_loss=about(loss, 0.02) if step % (5 * EVERY) == 0 else None,
            grad_norm=about(0.5, 0.2),
            max_grad_norm=about(1.0, 0.2),
        )
        yield Reading(step=step, job=job, matrices=matrices, attention=attention, blocks=outputs)


def _with_figures(reading: Reading, value: float | None) -> Reading:
    """The reading with this one value for the job's losses and all figures of its matrices."""
    figures: dict[str, Any] = dict.fromkeys(_FIGURES, value)
    matrices = {name: attrs.evolve(each, **figures) for name, each in reading.matrices.items()}
    job = JobHealth(loss=value, max_loss=value, val_loss=value, grad_norm=value)
    return Reading(step=reading.step, job=job, matrices=matrices)


def _symptoms(chosen: rgcore.Component, readings: Sequence[Reading], what: str) -> list[Symptom]:
    """All that a new rule finds in these readings, each checked for its form."""
    rule = chosen.build()
    found = []
    for reading in readings:
        try:
            symptoms = list(rule.check(reading))
        except Exception as error:
            raise ContractError(f"It raised on {what}: {describe(error)}") from error
        for symptom in symptoms:
            _check_form(symptom, reading)
        found += symptoms
    return found


def _check_form(symptom: Symptom, reading: Reading) -> None:
    expect(isinstance(symptom, Symptom), "check() must give rgcore.Symptoms.")
    layers = {*reading.matrices, *reading.attention, *reading.blocks, reading.job.non_finite_layer}
    is_known = not symptom.where or symptom.where in layers
    expect(is_known, f'It names "{symptom.where}", which is not a layer of the reading.')
    expect(symptom.where in symptom.finding, f"Its finding does not name {symptom.where}.")
    is_past = 0 <= symptom.since <= reading.step
    expect(is_past, f"At step {reading.step}, it gives {symptom.since} as the last good step.")
    for clause in (symptom.finding, symptom.advice):
        is_clause = clause and not clause.endswith(".") and "\n" not in clause
        expect(is_clause, f'"{clause}" must be a clause on one line, with no full stop.')
