"""The default components, registered through the same hooks as anyone else's."""

from typing import Any

from rgcore import Kind, hookimpl

from . import analysis_configs as analysis
from . import training_configs as training

RG_API_VERSION = (1, 3)


@hookimpl
def rg_optimizers() -> dict[str, type]:
    return {"sgd": training.Sgd, "adamw": training.AdamW}


@hookimpl
def rg_schedules() -> dict[str, type]:
    return {
        "warmup-cosine": training.WarmupCosine,
        "warmup-linear": training.WarmupLinear,
        "warmup-stable-decay": training.WarmupStableDecay,
        "constant": training.Constant,
    }


@hookimpl
def rg_spectra() -> dict[str, type | str]:
    return {
        "weight-esd": ".spectra:WeightEsd",
        "update-esd": analysis.UpdateEsd,
        "gradient-esd": ".spectra:GradientEsd",
        "relative-flow": analysis.RelativeFlow,
        "log-flow": analysis.LogFlow,
    }


@hookimpl
def rg_nulls() -> dict[str, str]:
    return {
        "random-signs": ".nulls:RandomSigns",
        "rotated-update": ".nulls:RotatedUpdate",
        "gaussian-update": ".nulls:GaussianUpdate",
        "shuffled-update": ".nulls:ShuffledUpdate",
        "shuffled-weights": ".nulls:ShuffledWeights",
        "shuffled-gradient": ".nulls:ShuffledGradient",
    }


@hookimpl
def rg_metrics() -> dict[str, type | str]:
    return {"overlap": analysis.Overlap, "change": ".change:Change"}


@hookimpl
def rg_defaults() -> dict[str, Any]:
    """What a spec gets where it names no component."""
    return {
        "analysis.spectra": ("weight-esd",),
        "analysis.nulls": ("rotated-update", "random-signs"),
        "analysis.metrics": ("weightwatcher", "traps"),
        "schedule": "constant",
        "analysis.fitter": "clauset",
        "capture.use": "tensorstore",
    }


@hookimpl
def rg_kinds() -> dict[str, Kind]:
    """Declared here, since the plugins that offer retractions can each be replaced."""
    return {"retraction": Kind(hook="rg_retractions")}
