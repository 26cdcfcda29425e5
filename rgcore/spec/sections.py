"""The tables of a spec."""

import math
import re
from typing import Any, Literal

import attrs

from ..base.errors import InputError
from ..plugin.options import REQUIRED, Component, InstalledDefault, component, option

MAX_STEPS = 10**9
MAX_SEED = 2**32 - 1
MAX_SAMPLES = 10**6
# The keys of [analysis] that choose the sampled steps. A step is sampled if any of them names it.
CADENCE_KEYS = ("every", "every_epochs", "per_decade", "steps", "bursts")


@attrs.frozen(kw_only=True)
class Train:
    """How long to train, in what batches, and on what."""

    epochs: float | None = option(
        None,
        "The schedule's length (its horizon) in epochs; by default `max_steps`, or one epoch.",
        one_of="end",
        gt=0,
    )
    steps: int | None = option(
        None, "The schedule's length in steps.", one_of="end", ge=1, le=MAX_STEPS
    )
    max_steps: int | None = option(
        None,
        "Stop at this step. After the schedule ends, the learning rate keeps its last value.",
        ge=1,
        le=MAX_STEPS,
    )
    batch_size: int = option(128, "Examples in one forward pass.", ge=1, le=2**20)
    accumulate: int = option(1, "Batches whose gradients are averaged in a step.", ge=1, le=2**16)
    clip_norm: float = option(1.0, "The largest gradient norm; 0 turns clipping off.", ge=0)
    eval_every: int = option(50, "Steps between rows of metrics.csv.", ge=1)
    test_every_epochs: float | None = option(
        None, "Epochs between test metrics; by default every row has them.", gt=0
    )
    checkpoint_every: int = option(500, "Steps between checkpoints.", ge=1)
    precision: Literal["float32", "bfloat16"] = option(
        "float32", "The precision of the forward and backward pass. Weights stay in float32."
    )
    device: str = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    threads: int | None = option(None, "CPU threads; by default torch's choice.", ge=1, le=1024)
    deterministic: bool = option(True, "On CUDA, allow only kernels that repeat bit for bit.")

    def horizon(self, steps_per_epoch: float) -> int:
        """How many steps the schedule is laid out over."""
        if self.steps:
            return self.steps
        if self.max_steps and not self.epochs:
            return self.max_steps
        epochs = self.epochs or 1
        return math.ceil(epochs * steps_per_epoch - 1e-9)  # so that rounding adds no step

    def last_step(self, steps_per_epoch: float) -> int:
        """The step at which training stops."""
        return self.max_steps or self.horizon(steps_per_epoch)


@attrs.frozen(kw_only=True)
class Capture:
    """Which weights to store. Any other key of this table is an option of the sink."""

    sink: Component | None = attrs.field(default=None, metadata={"inline": "sink"})
    every: int | Literal["analysis"] = option(
        "analysis", 'Store every k-th step, or with "analysis" only the steps it reads.', ge=1
    )
    matrices: tuple[str, ...] = option(("*",), "Names or globs.")
    dtype: Literal["float16", "float32", "float64"] = option(
        "float32", "float16 is enough for weight spectra, but not for flows."
    )
    state: bool | None = option(
        None,
        "With true, also store all parameters, buffers and optimizer state at the sampled steps, "
        "so that rg analyze can add a spectrum that needs the model.",
    )

    def __attrs_post_init__(self) -> None:
        if self.state and not self.sink:
            raise ValueError('state = true needs somewhere to store it, and use is "none".')
        if not self.state:  # one spelling, so that runs without it count as alike
            object.__setattr__(self, "state", None)


@attrs.frozen(kw_only=True)
class Analysis:
    """Which spectra to build, and how to fit and test them."""

    every: int | None = option(
        None,
        "Steps between analyses, or 10 if no other key chooses steps."
        " The first and last steps are always analysed.",
        one_of="period",
        part_of="samples",
        ge=1,
    )
    every_epochs: float | None = option(
        None, "The same in epochs.", one_of="period", part_of="samples", gt=0
    )
    per_decade: int | None = option(
        None,
        "Sample this many log-spaced steps for each factor of ten in the step.",
        part_of="samples",
        ge=1,
        le=1000,
    )
    steps: tuple[int, ...] | None = option(None, "Sample these steps.", part_of="samples", ge=0)
    bursts: tuple[tuple[int, int], ...] | None = option(
        None, "Sample every step from first to last, for each [first, last].", part_of="samples"
    )
    matrices: tuple[str, ...] = option(("*",), "Names or globs.")
    spectra: tuple[Component, ...] = component(
        "spectrum", InstalledDefault("analysis.spectra"), "What to fit."
    )
    nulls: tuple[Component, ...] = component(
        "null",
        InstalledDefault("analysis.nulls"),
        "Each spectrum is tested against those that apply to it. The first gives the verdict.",
    )
    null_draws: int | Literal["auto"] = option(
        "auto", 'Draws of each null at each sampled step; "auto" is 1 to 8, by size.', ge=1, le=1000
    )
    fitter: Component = component("fitter", InstalledDefault("analysis.fitter"), "How to fit.")
    metrics: tuple[Component, ...] = component(
        "metric", InstalledDefault("analysis.metrics"), "Further columns of fits.csv."
    )
    drop_largest: int | Literal["auto"] = option(
        0, 'Also fit without this many of the largest values; "auto" finds the outliers.', ge=0
    )
    bootstrap: int = option(
        0,
        "Resamples for intervals and goodness of fit; above 0, likelihood ratios come too.",
        ge=0,
        le=100_000,
    )
    max_rounding: float = option(
        0.01,
        "A flow is below-precision if rounding error exceeds this share of the update."
        " For update-esd, the limit is five times this.",
        gt=0,
    )
    device: str = option("auto", "Where spectra are computed: auto, cpu, cuda or cuda:N.")

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ValueError(f'device must be auto, cpu, cuda or cuda:N, not "{self.device}".')
        if self.steps:  # one spelling, so that runs with the same samples count as alike
            object.__setattr__(self, "steps", tuple(sorted(set(self.steps))))
        if self.bursts:
            _check_bursts(self.bursts)
            object.__setattr__(self, "bursts", tuple(sorted(set(self.bursts))))


def _check_bursts(bursts: tuple[tuple[int, int], ...]) -> None:
    for first, last in bursts:
        if not 0 <= first <= last:
            raise ValueError(f"bursts needs 0 <= first <= last, not [{first}, {last}].")
    if sum(last - first + 1 for first, last in bursts) > MAX_SAMPLES:
        raise ValueError(f"bursts covers over {MAX_SAMPLES:,} steps. Shorten them.")


@attrs.frozen(kw_only=True)
class Spec:
    """One experiment."""

    seed: int = option(1337, "Decides initial weights, batches and null draws.", ge=0, le=MAX_SEED)
    data: Component = component("dataset", REQUIRED, "What to train on.")
    model: Component = component("model", REQUIRED, "What to train.")
    optimizer: Component = component("optimizer", REQUIRED, "How to update it.")
    schedule: Component = component(
        "schedule", InstalledDefault("schedule"), "How the rates change."
    )
    interventions: tuple[Component, ...] = component(
        "intervention", (), "What acts around each step, in this order."
    )
    trackers: tuple[Component, ...] = component(
        "tracker", (), "Where to show metrics and fits as they come."
    )
    train: Train
    capture: Capture
    analysis: Analysis
    # The tables that plugins own, by name, as far as the spec has them.
    tables: dict[str, Any] = attrs.field(factory=dict, hash=False, metadata={"tables": True})

    def for_analysis(self) -> "AnalysisSpec":
        """The part that the analysis needs."""
        return AnalysisSpec(
            seed=self.seed, trackers=self.trackers, capture=self.capture, analysis=self.analysis
        )


@attrs.frozen(kw_only=True)
class AnalysisSpec:
    """The part of a spec that applies to weights trained elsewhere."""

    seed: int = option(1337, "Decides null draws.", ge=0, le=MAX_SEED)
    trackers: tuple[Component, ...] = component(
        "tracker", (), "Where to show metrics and fits as they come."
    )
    capture: Capture
    analysis: Analysis


def check_no_cadence(settings: Analysis) -> None:
    """Refuse the keys that choose which steps to sample, for weights that are given one by one."""
    for key in CADENCE_KEYS:
        if getattr(settings, key) is not None:
            raise InputError(
                f"An inspection takes every checkpoint, so analysis.{key} has no meaning."
            )
