"""Takes the readings of a live model.

    prepare(step, is_read)      before each step's forward passes
    see_optimizer(optimizer)    just before an optimizer steps, when the gradients are final
    see_metrics(step, ...)      whenever the job has a loss or a norm to tell
    read(step)                  after the update of a step that is to be read

Only `read` waits for the device. With sharded weights, every rank must make the same calls.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import nn

from rgcore import MatrixRef
from rgcore.base.errors import describe
from rgcore.kernels import stable_rank

from .contract import JobHealth, LayerHealth, Reading
from .matrices import Followed, followed_matrices, place_of
from .passes import NonFinite, PassMeter, is_compiled, is_compiler_in_use, origin_among
from .weights import GradientFigures, WeightFigures, WeightMeter

# The names under which jobs log each figure, in any case. The first that a row has is taken.
METRIC_NAMES = {
    "loss": ("loss", "train_loss", "train/loss", "batch_loss", "training_loss", "loss/train"),
    "val_loss": ("val_loss", "eval_loss", "valid_loss", "val/loss", "eval/loss", "loss/val"),
    "grad_norm": ("grad_norm", "train/grad_norm", "gradient_norm"),
}
MOST_SKIPPED_STEPS = 30  # at a job's start; by then a GradScaler has cut its factor a billionfold


class Instruments:
    """All that measures one model. Call `close` at the end."""

    def __init__(self, model: nn.Module, matrices: Iterable[MatrixRef]) -> None:
        self.gaps: dict[str, str] = {}  # what cannot be seen, as a sentence for each subject
        self._model = model
        self._followed = followed_matrices(model, matrices)
        self._weights = WeightMeter()
        self._passes = PassMeter(model)
        self._is_compiled = False
        self._steps_prepared = 0
        self.is_armed = False  # whether this step is to be read
        self._rates: dict[int, Any] = {}  # of the parameters that were stepped, by their id
        self._has_seen_optimizer = False
        self._metrics: dict[str, list[tuple[int, SupportsFloat]]] = {}  # since the last reading

    def prepare(self, step: int, is_read: bool) -> None:
        """The job's next passes belong to `step`."""
        self._steps_prepared += 1
        # Where torch.compile is in use, only the first step shows whether it runs this model.
        if self._steps_prepared == 1 and not is_compiler_in_use():
            self._passes.attach()
        elif self._steps_prepared == 2:
            self._attach_unless_compiled()
        if self.is_armed:
            self._disarm()
        self._passes.step = step
        if is_read:
            self.is_armed = True
            self._passes.is_armed = not self._is_compiled
            with _plain_arithmetic():
                self._weights.before_update(self._trained())

    def see_optimizer(self, optimizer: Any) -> None:
        if not self.is_armed:
            return
        rates = _rates_of(optimizer)
        trained = self._trained()
        held = [matrix for matrix in trained if id(matrix.parameter()) in rates]
        if not held and not any(id(each) in rates for each in self._model.parameters()):
            return  # it is another model's

        # The first optimizer's turn may be the last chance to see a matrix that none holds.
        matrices = held if self._rates else trained
        self._rates |= rates
        self._has_seen_optimizer = True
        with _plain_arithmetic():  # a fused optimizer undoes a GradScaler's factor itself
            self._weights.see_gradients(matrices, getattr(optimizer, "grad_scale", None))

    def see_rates(self, optimizer: Any) -> None:
        """Take the rates again, if they may have been set since `see_optimizer`."""
        if self._rates:
            self._rates |= _rates_of(optimizer)

    def see_metrics(self, step: int, row: Mapping[str, Any]) -> None:
        """Keep the losses and the gradient's norm among these numbers, which may be on a GPU."""
        row = {name.lower(): value for name, value in row.items()}
        for figure, names in METRIC_NAMES.items():
            for name in names:
                if hasattr(row.get(name), "__float__"):
                    self._metrics.setdefault(figure, []).append((step, row[name]))
                    break

    def read(self, step: int) -> Reading:
        """If `prepare` has not announced this reading, it has no gradients or activations."""
        trained = self._trained()
        with _plain_arithmetic():
            if self.is_armed and not self._rates:  # no optimizer of torch's has stepped
                self._weights.see_gradients(trained)
            gradients = self._weights.read_gradients()
            weights = self._weights.read_weights(trained)

        is_skipped = _is_skipped(weights, gradients)
        job = self._job(step, weights, {} if is_skipped else gradients, is_skipped)
        matrices = {}
        for matrix in trained:
            gradient = None if is_skipped else gradients.get(matrix.name)
            matrices[matrix.name] = self._matrix(matrix, weights[matrix.name], gradient)

        # A step that the job has thrown away may have overflowed in its forward pass too.
        attention = {} if is_skipped else self._attention()
        blocks = {} if is_skipped else self._blocks()
        if self.is_armed and not is_skipped:
            # A GradScaler skips some of the first steps, which then move nothing.
            has_moved = any(each.update_norm for each in weights.values())
            is_under_way = has_moved or self._steps_prepared > MOST_SKIPPED_STEPS
            lacks_gradients = is_under_way and bool(weights) and not gradients
            self._note_gaps(lacks_gradients, bool(attention), bool(blocks))
        self._disarm()
        return Reading(step=step, job=job, matrices=matrices, attention=attention, blocks=blocks)

    def forget(self) -> None:
        """The job has gone to another step, so what was seen since the last reading is void."""
        self._disarm()
        self._passes.take_non_finite()
        self._metrics = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For passes that are rg's own, and not the job's."""
        self._passes.is_paused = True
        try:
            yield
        finally:
            self._passes.is_paused = self._is_compiled

    def close(self) -> None:
        self._passes.detach()
        self._disarm()

    def state_dict(self) -> dict[str, Any]:
        """What makes the next reading the same after a restart."""
        metrics = {}
        for figure, points in self._metrics.items():
            metrics[figure] = [(step, float(value)) for step, value in points]
        vectors = {name: each.to("cpu", copy=True) for name, each in self._weights.vectors.items()}
        return {"vectors": vectors, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.vectors = dict(state["vectors"])
        self._metrics = dict(state["metrics"])

    def _trained(self) -> list[Followed]:
        return [matrix for matrix in self._followed if matrix.parameter().requires_grad]

    def _attach_unless_compiled(self) -> None:
        self._is_compiled = is_compiled(self._model)
        self._passes.is_paused = self._is_compiled  # taking a hook away could recompile it too
        if not self._is_compiled:
            self._passes.attach()
        elif self._passes.blocks or self._passes.attention_layers:
            self.gaps["compiled"] = (
                "The model is compiled, so its health has no figures of attention or of the "
                "blocks' outputs. Measuring those would make torch compile it again."
            )

    def _disarm(self) -> None:
        self.is_armed = False
        self._rates = {}
        self._weights.forget_step()
        self._passes.disarm()

    def _matrix(
        self, matrix: Followed, weights: WeightFigures, gradient: GradientFigures | None
    ) -> LayerHealth:
        update_ratio = None
        if weights.update_norm is not None:
            update_ratio = weights.update_norm / weights.norm if weights.norm else 0.0
        dead_rows = None
        if gradient and matrix.role != "embedding":  # a batch uses few of an embedding's rows
            dead_rows = gradient.dead_rows
        key = id(matrix.parameter())
        rate = self._rates.get(key)
        return LayerHealth(
            name=matrix.name,
            type=matrix.type,
            block=matrix.block,
            role=self._role(matrix),
            norm=weights.norm,
            spectral_norm=weights.spectral_norm,
            stable_rank=stable_rank(weights.norm, weights.spectral_norm),
            grad_norm=gradient.norm if gradient else None,
            update_ratio=update_ratio,
            dead_rows=dead_rows,
            lr=None if rate is None else float(rate),
            in_optimizer=key in self._rates if self._rates else None,
        )

    def _role(self, matrix: Followed) -> str | None:
        """The layer that runs last is a head, whatever its name and its place in the model."""
        layer = matrix.source.rpartition(".")[0]
        if matrix.role is None and layer == self._passes.last_layer:
            return "head"
        return matrix.role

    def _attention(self) -> dict[str, LayerHealth]:
        layers = {}
        for name, (max_logit, entropy, uniform) in self._passes.read_attention().items():
            layer_type, block = place_of(name)
            layers[name] = LayerHealth(
                name=name,
                type=layer_type,
                block=block,
                max_logit=max_logit,
                attention_entropy=entropy,
                uniform_entropy=uniform,
            )
        return layers

    def _blocks(self) -> dict[str, LayerHealth]:
        blocks = {}
        for name, rms in self._passes.read_outputs().items():
            parent, _, index = name.rpartition(".")
            depth = int(index) if index.isdecimal() else None
            blocks[name] = LayerHealth(name=name, type=parent or None, block=depth, output_rms=rms)
        return blocks

    def _job(
        self,
        step: int,
        weights: Mapping[str, WeightFigures],
        gradients: Mapping[str, GradientFigures],
        is_skipped: bool,
    ) -> JobHealth:
        points = self._metrics
        self._metrics = {}
        losses = [(at, float(value)) for at, value in points.get("loss", [])]
        val_losses = [(at, float(value)) for at, value in points.get("val_loss", [])]
        val_step, val_loss = val_losses[-1] if val_losses else (None, None)
        # A GradScaler lets a gradient overflow now and then, on purpose.
        norms = [float(value) for _, value in points.get("grad_norm", [])]
        norms = [norm for norm in norms if math.isfinite(norm)]
        non_finite = self._first_non_finite(step, losses, weights)
        finite_steps = [at for at, _ in losses if non_finite and at < non_finite.step]
        logged_steps = [at for name in ("loss", "grad_norm") for at, _ in points.get(name, [])]

        values = [loss for _, loss in losses]
        return JobHealth(
            loss=sum(values) / len(values) if values else None,
            max_loss=_largest(values),
            val_loss=val_loss,
            val_step=val_step,
            grad_norm=math.hypot(*(each.norm for each in gradients.values()))
            if gradients
            else None,
            max_grad_norm=_largest(norms),
            logged_step=max(logged_steps, default=None),
            is_skipped=is_skipped,
            non_finite_step=non_finite.step if non_finite else None,
            non_finite_layer=non_finite.layer if non_finite else None,
            finite_loss_step=max(finite_steps, default=None),
        )

    def _first_non_finite(
        self, step: int, losses: Sequence[tuple[int, float]], weights: Mapping[str, WeightFigures]
    ) -> NonFinite | None:
        in_pass = self._passes.take_non_finite()
        sightings = [in_pass] if in_pass else []
        is_finite = {name: math.isfinite(each.norm) for name, each in weights.items()}
        if not all(is_finite.values()):
            sightings.append(NonFinite(step, origin_among(is_finite)))
        sightings += [NonFinite(at, None) for at, loss in losses if not math.isfinite(loss)]
        return min(sightings, key=lambda sighting: sighting.step, default=None)

    def _note_gaps(self, lacks_gradients: bool, has_attention: bool, has_blocks: bool) -> None:
        passes = self._passes
        if lacks_gradients and not self._has_seen_optimizer and passes.step > 1:
            self.gaps["gradients"] = (
                "The job's health has no figures of gradients, since no optimizer of torch's was "
                "seen to step. Count each step before the gradients are cleared."
            )
        if self._is_compiled or self._steps_prepared < 2:
            return
        if passes.failure:
            self.gaps["passes"] = (
                "The job's health lacks some figures of attention or of the blocks' outputs: "
                f"{describe(passes.failure)}"
            )
        elif passes.attention_layers and not has_attention:
            self.gaps["attention"] = (
                "The job's health has no figures of attention, since the model was not seen to "
                "call scaled_dot_product_attention, nn.MultiheadAttention or softmax."
            )
        elif passes.blocks and not has_blocks:
            self.gaps["blocks"] = "The job's health has no figures of the blocks' outputs."


def _rates_of(optimizer: Any) -> dict[int, Any]:
    """The rate of each parameter that it holds, by the parameter's id."""
    rates: dict[int, Any] = {}
    for group in optimizer.param_groups:
        rates |= {id(parameter): group.get("lr") for parameter in group["params"]}
    return rates


def _is_skipped(
    weights: Mapping[str, WeightFigures], gradients: Mapping[str, GradientFigures]
) -> bool:
    """Whether a gradient has overflowed, and yet no weight has."""
    if all(math.isfinite(each.norm) for each in gradients.values()):
        return False
    return all(math.isfinite(each.norm) for each in weights.values())


def _largest(values: Sequence[float]) -> float | None:
    if any(math.isnan(value) for value in values):
        return math.nan
    return max(values, default=None)


@contextlib.contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """A job may count its steps within its own autocast."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield
