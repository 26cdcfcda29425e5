"""Rules for the curves of the whole job: the loss, the gradient norm and the validation loss.

A rise must be far beyond the curve's own noise, and also large enough to matter. Either test alone
gives false alarms: the first on a smooth curve, and the second on small batches.
"""

import collections
import math
from collections.abc import Iterator

import numpy as np

from ..contract import Reading, Rule, Symptom
from .memory import Point, figure

WINDOW = 50  # readings
FEWEST_POINTS = 5
DEVIATIONS = 6.0
LOSS_RISE = 0.1  # as a share of the usual loss
LOSS_FLOOR = 0.05  # as a share of the first loss, since one near zero doubles for no reason
GRADIENT_RISE = 10.0  # as a factor
BLOW_UP = 100.0  # as a factor; it is beyond doubt even before the noise is known
FEW_RISES = 3  # in a row
MANY_RISES = 6  # noise makes so many once in 5,040 evaluations


class _Curve:
    """The latest values of one figure, and how far the next may lie above them."""

    def __init__(self) -> None:
        self.points: collections.deque[Point] = collections.deque(maxlen=WINDOW)
        self.first = 0.0

    def add(self, step: int, value: float) -> None:
        if not self.points:
            self.first = value
        self.points.append(Point(step, value))

    def level(self) -> float:
        """The lowest median of three values in a row, so that a slow climb does not raise it."""
        values = self._values()
        threes = np.stack([values[:-2], values[1:-1], values[2:]])
        return float(np.sort(threes, axis=0)[1].min())

    def recent(self) -> float:
        """The median of the last few values."""
        return float(np.median(self._values()[-FEWEST_POINTS:]))

    def scatter(self) -> float:
        """How far above its level noise may take the curve.

        Second differences are blind to a trend. Those of Gaussian noise have a median size of 1.65
        standard deviations. A few values give a poor estimate, so they get a wider margin.
        """
        values = self._values()
        deviation = np.median(np.abs(np.diff(values, 2))) / 1.65
        return float(DEVIATIONS * deviation * (1 + 2 * FEWEST_POINTS / len(values)))

    def largest_jump(self) -> float:
        """Noise with a heavy tail shows in the jumps that the curve has made before."""
        return float(np.diff(self._values()).max())

    def last_step_below(self, bound: float) -> int:
        return max(point.step for point in self.points if point.value <= bound)

    def _values(self) -> np.ndarray:
        return np.array([point.value for point in self.points])


def _logged_step(reading: Reading) -> int:
    """The last step that the logged loss and gradient norm can vouch for.

    The Trainer of transformers logs after a step's reading, so its figures come one reading late.
    """
    logged = reading.job.logged_step
    return reading.step if logged is None else logged


class LossSpike(Rule):
    """A training loss that has jumped or climbed far above its level."""

    order = 70

    def __init__(self) -> None:
        # The mean shows a lasting rise among noisy batches, and the largest a single bad step.
        self._means = _Curve()
        self._peaks = _Curve()

    def check(self, reading: Reading) -> list[Symptom]:
        job = reading.job
        step = _logged_step(reading)
        symptoms = [
            *self._follow(self._means, step, job.loss, "mean loss"),
            *self._follow(self._peaks, step, job.max_loss, "largest loss"),
        ]
        return symptoms[:1]

    def _follow(self, curve: _Curve, step: int, loss: float | None, what: str) -> Iterator[Symptom]:
        if loss is None or not math.isfinite(loss):
            return
        usual, margin = _usual_loss(curve)
        if loss > usual + margin:
            yield Symptom(
                since=curve.last_step_below(usual + margin / 2),
                finding=f"the {what} has risen to {figure(loss)}, from about {figure(usual)}",
                advice="look for a bad batch, or roll back and lower the learning rate",
            )
        curve.add(step, loss)


def _usual_loss(curve: _Curve) -> tuple[float, float]:
    """Its level, and the margin above that within which it is still in order."""
    losses = [point.value for point in curve.points]
    if len(losses) >= FEWEST_POINTS:
        usual = curve.level()
        noise = max(curve.scatter(), 3 * curve.largest_jump())
        return usual, max(noise, LOSS_RISE * abs(usual), LOSS_FLOOR * abs(curve.first))
    if len(losses) >= 2 and min(losses) > 0:
        return curve.recent(), BLOW_UP * max(losses)
    return 0.0, math.inf


class GradientSpike(Rule):
    """A gradient norm that has jumped to over ten times its recent values."""

    order = 75

    def __init__(self) -> None:
        # A job logs its norm before clipping, perhaps seldom, and rg measures it after clipping.
        # So each has its own curve: of logarithms, since a norm's noise is in proportion to it.
        self._logged = _Curve()
        self._measured = _Curve()

    def check(self, reading: Reading) -> list[Symptom]:
        job = reading.job
        if job.is_skipped:
            return []
        logged = list(self._follow(self._logged, _logged_step(reading), job.max_grad_norm))
        measured = list(self._follow(self._measured, reading.step, job.grad_norm))
        return logged if job.max_grad_norm else measured

    def _follow(self, curve: _Curve, step: int, norm: float | None) -> Iterator[Symptom]:
        if not norm:
            return
        if len(curve.points) >= FEWEST_POINTS:
            level = curve.recent()
            margin = max(curve.scatter(), 3 * curve.largest_jump(), math.log(GRADIENT_RISE))
            # A slow climb must go much further, since a healthy norm climbs off a plateau too.
            if math.log(norm) > max(curve.level(), curve.first) + math.log(GRADIENT_RISE * BLOW_UP):
                level = curve.level()
                margin = math.log(BLOW_UP)
            # One near zero varies a thousandfold, so it must be above where it began too.
            if math.log(norm) > max(level + margin, curve.first):
                yield Symptom(
                    since=curve.last_step_below(level + margin / 2),
                    finding=(
                        f"the gradient norm has reached {figure(norm)}, "
                        f"up from about {figure(math.exp(level))}"
                    ),
                    advice="clip the gradients, or lower the learning rate",
                )
        curve.add(step, math.log(norm))


class RisingValidation(Rule):
    """A validation loss that keeps rising, and is well above its best."""

    order = 80

    def __init__(self) -> None:
        self._curve = _Curve()
        self._best = Point(0, math.inf)
        self._rises = 0

    def check(self, reading: Reading) -> Iterator[Symptom]:
        loss = reading.job.val_loss
        if loss is None:
            return
        step = reading.step if reading.job.val_step is None else reading.job.val_step
        curve = self._curve
        has_risen = bool(curve.points) and loss > curve.points[-1].value
        self._rises = self._rises + 1 if has_risen else 0
        curve.add(step, loss)
        if loss < self._best.value:
            self._best = Point(step, loss)
        if len(curve.points) < FEWEST_POINTS:
            return

        best = self._best
        margin = max(LOSS_RISE * abs(best.value), LOSS_FLOOR * abs(curve.first))
        is_large = loss > best.value + margin
        level = curve.level()
        scatter = curve.scatter()
        # One outlier proves nothing, so the value before it must be beyond the noise too.
        is_steep = self._rises >= FEW_RISES and curve.points[-2].value > level + scatter
        is_long = self._rises >= MANY_RISES and loss > level + 2 / 3 * scatter
        if is_large and (is_steep or is_long):
            yield Symptom(
                since=best.step,
                finding=(
                    f"the validation loss has risen {self._rises} times in a row to "
                    f"{figure(loss)}, against its best of {figure(best.value)}"
                ),
                advice="stop and keep the best checkpoint, or add data or regularisation",
            )
