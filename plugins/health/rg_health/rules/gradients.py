"""Rules for layers, and for units within them, that do not learn."""

from collections.abc import Iterator

import attrs

from ..contract import LayerHealth, Reading, Rule, Symptom
from .memory import Onsets, Point, Reference

IDLE_READINGS = 5
DEAD_READINGS = 3
DEAD_SHARE = 0.75  # of a matrix's rows; healthy ReLU layers reach two thirds for a while
DEAD_RISE = 0.5


@attrs.define
class _Activity:
    """How one matrix has trained so far."""

    last_good_step: int
    has_trained: bool = False
    idle_readings: int = 0
    longest_pause: int = 0  # in readings, among the pauses that have ended

    def add(self, step: int, is_training: bool) -> None:
        if not is_training:
            self.idle_readings += 1
            return
        if self.has_trained:
            self.longest_pause = max(self.longest_pause, self.idle_readings)
        self.last_good_step = step
        self.has_trained = True
        self.idle_readings = 0

    @property
    def has_stopped(self) -> bool:
        """A layer that pauses by design, as under layer dropout, is given much longer."""
        return self.idle_readings >= IDLE_READINGS * (1 + 4 * self.longest_pause)


class _Standstill:
    """Notices a job that goes on while no optimizer applies a gradient, and no matrix changes.

    A reading sees one step's update. The norms also show those of the steps between readings.
    """

    def __init__(self) -> None:
        self._norms: list[float | None] = []
        self._last_good_step = 0
        self._idle_readings = 0
        self._is_a_training_job = False

    def check(self, reading: Reading) -> Iterator[Symptom]:
        matrices = reading.matrices.values()
        norms = [each.norm for each in matrices]
        has_moved = norms != self._norms or any(each.update_ratio for each in matrices)
        self._norms = norms
        # Under a rate that is zero, or has decayed to nearly that, nothing is meant to move.
        is_stepped = any(each.in_optimizer and each.grad_norm is not None for each in matrices)
        trains_only_vectors = all(each.in_optimizer is False for each in matrices)
        if any(each.grad_norm is not None or each.in_optimizer for each in matrices):
            self._is_a_training_job = True
        if has_moved or is_stepped or trains_only_vectors:
            self._last_good_step = reading.step
            self._idle_readings = 0
            return

        self._idle_readings += 1
        if self._is_a_training_job and self._idle_readings >= IDLE_READINGS:
            yield Symptom(
                since=self._last_good_step,
                finding=f"no matrix has moved over the last {self._idle_readings} readings",
                advice=(
                    "check that the optimizer holds this model's parameters, that it steps before "
                    "the gradients are cleared, and that a GradScaler is not skipping every step"
                ),
            )


class _NoSignal:
    """Notices a job whose gradient is zero from the start. Later, it may be a perfect fit."""

    def __init__(self) -> None:
        self._first_step: int | None = None
        self._zero_readings = 0
        self._has_had_signal = False

    def check(self, reading: Reading) -> Iterator[Symptom]:
        if self._first_step is None:
            self._first_step = reading.step
        if reading.job.grad_norm:
            self._has_had_signal = True
        if self._has_had_signal or reading.job.grad_norm is None:
            return
        self._zero_readings += 1
        if self._zero_readings >= IDLE_READINGS:
            yield Symptom(
                since=self._first_step,
                finding=f"the gradient has been zero at all {self._zero_readings} readings so far",
                advice="look for labels that are all masked, or a zero that multiplies the loss",
            )


class NotTraining(Rule):
    """A matrix that requires a gradient and does not learn, or a model in which none does."""

    order = 20
    follows = ("non-finite", "dead-units", "attention-logits", "attention-collapse")

    def __init__(self) -> None:
        self._activity: dict[str, _Activity] = {}
        self._standstill = _Standstill()
        self._no_signal = _NoSignal()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        yield from self._standstill.check(reading)
        yield from self._no_signal.check(reading)
        matrices = list(reading.matrices.values())
        self._activity = {
            each.name: self._activity.get(each.name) or _Activity(reading.step) for each in matrices
        }
        training = [each for each in matrices if _is_training(each)]
        if reading.job.is_skipped or not training:
            return

        # An optimizer that holds only a small part of a model was meant to, as for a new head.
        left_out = sum(each.in_optimizer is False for each in matrices)
        is_partial_on_purpose = left_out > len(matrices) / 2
        training_types = {each.type for each in training if each.block is not None}
        for matrix in matrices:
            is_frozen = matrix.lr == 0 or (matrix.in_optimizer is False and is_partial_on_purpose)
            is_unrouted = matrix.role == "expert" and not matrix.grad_norm
            if is_frozen or is_unrouted or matrix.update_ratio is None:
                continue
            activity = self._activity[matrix.name]
            activity.add(reading.step, _is_training(matrix))
            # Many models have a head that the job never uses. It has no like that trains.
            # A teacher or a moving average has such a like, but no optimizer holds it.
            is_expected = matrix.type in training_types and matrix.in_optimizer is not False
            is_in_use = matrix.grad_norm or activity.has_trained or is_expected
            if activity.has_stopped and is_in_use:
                yield _stopped(matrix, activity, len(training))


def _is_training(matrix: LayerHealth) -> bool:
    """Weight decay and momentum move a matrix that has no gradient, so it needs both."""
    return bool(matrix.grad_norm and matrix.update_ratio)


def _stopped(matrix: LayerHealth, activity: _Activity, training: int) -> Symptom:
    if matrix.grad_norm is None:
        state = "has had no gradient"
        advice = "look for a detach() or a branch that skips it, or else freeze it"
    elif matrix.in_optimizer is False:
        state = "is not in the optimizer, and has not moved"
        advice = "give it to the optimizer, or else freeze it"
    elif matrix.grad_norm == 0:
        state = "has had a gradient of zero"
        advice = "look for a zero that multiplies it, such as an adapter's other factor"
    else:
        state = "has a gradient, but has not moved"
        advice = "check that it is in the optimizer, and that its updates are not lost to rounding"
    others = "1 other matrix trains" if training == 1 else f"{training:,} other matrices train"
    finding = f"{matrix.name} {state} at the last {activity.idle_readings} readings, while {others}"
    since = activity.last_good_step
    # An adapter's factor that is left out stays zero, which starves the other factor.
    severity = 1.0 if matrix.in_optimizer is False else 0.0
    return Symptom(
        where=matrix.name, since=since, finding=finding, advice=advice, severity=severity
    )


class DeadUnits(Rule):
    """A matrix in which most rows have stopped getting a gradient."""

    order = 10
    follows = ("non-finite", "attention-logits", "attention-collapse")

    def __init__(self) -> None:
        self._reference = Reference()
        self._onsets = Onsets()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        if reading.job.is_skipped:
            return
        # Which rows of a table or of the experts get a gradient depends on the batch alone.
        shares = {
            name: matrix.dead_rows
            for name, matrix in reading.matrices.items()
            if matrix.dead_rows is not None and matrix.role not in ("embedding", "expert")
        }
        self._reference.update(reading.step, shares)
        for name, share in shares.items():
            usual = self._reference[name]
            rise = share - usual.value
            point = Point(reading.step, share)
            is_good = rise < DEAD_RISE / 2
            is_bad = share > DEAD_SHARE and rise > DEAD_RISE
            if self._onsets.count(name, point, is_good=is_good, is_bad=is_bad) < DEAD_READINGS:
                continue
            yield Symptom(
                where=name,
                since=self._onsets.last_good[name].step,
                finding=(
                    f"{share:.0%} of the units of {name} get no gradient, "
                    f"against {usual.value:.0%} at step {usual.step:,}"
                ),
                advice="lower the learning rate, or use an activation such as GELU that cannot die",
                severity=rise,
            )
