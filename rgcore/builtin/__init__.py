"""The default components, registered through the same hooks as anyone else's."""

from ..plugin.hooks import hookimpl
from . import analysis_configs as analysis
from . import training_configs as training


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
def rg_spectra() -> dict[str, type]:
    return {
        "weight-esd": analysis.WeightEsd,
        "update-esd": analysis.UpdateEsd,
        "gradient-esd": analysis.GradientEsd,
        "relative-flow": analysis.RelativeFlow,
        "log-flow": analysis.LogFlow,
    }


@hookimpl
def rg_nulls() -> dict[str, type]:
    return {
        "random-signs": analysis.RandomSigns,
        "rotated-update": analysis.RotatedUpdate,
        "gaussian-update": analysis.GaussianUpdate,
        "shuffled-update": analysis.ShuffledUpdate,
        "shuffled-weights": analysis.ShuffledWeights,
        "shuffled-gradient": analysis.ShuffledGradient,
    }


@hookimpl
def rg_metrics() -> dict[str, type]:
    return {"overlap": analysis.Overlap}
