"""Runs the job's model for the spectra that need it. In a distributed job, rank 0 does so alone."""

import functools

from rg_inspect.probes import loss_functions, probe_subject
from rgcore.seams.writer import Observer, model_spectra

from .evaluation_point import at_evaluation_point
from .options import Options


def probe_model(options: Options, observer: Observer, step: int) -> list[str]:
    """Leave this step's model spectra with the observer. Returns the reasons of any failures."""
    if not model_spectra(observer.pipeline):
        return []
    parameters = list(options.model.parameters())
    optimizers = options.optimizers.of(parameters)
    functions = loss_functions(options.probe)
    subject = probe_subject(
        options.model, functions, observer.plan.analysed, options.seed, optimizers
    )
    with at_evaluation_point(optimizers, parameters):
        return observer.probe(step, functools.partial(subject.probe, step))
