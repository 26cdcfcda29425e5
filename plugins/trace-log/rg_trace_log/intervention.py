"""Corrects each chosen matrix after a step, and logs the corrections.

A matrix is *paused*, and left as the optimizer made it, while it has no fit to give m or its rank
is below m. The run announces each pause once.
"""

from collections.abc import Iterable
from typing import Any, TypedDict

from rgcore import Chart, InputError, Intervention, Model, Step, select
from rgcore.kernels import core_count, map_over_cores

from . import TraceLog
from .correction import Correction, correction

TABLE = "trace_log"
WORTH_A_CORE = 2**16  # with fewer entries in all, handing out the work costs more than it saves


class Figures(TypedDict):
    """What one correction adds to a row of the table. Checkpoints hold these as plain dicts."""

    trace_log: float
    drift: float
    corrected_drift: float
    correction: float
    corrected_share: float  # 0 or 1, so that its mean is a share
    capped_share: float  # likewise


class Corrector(Intervention):
    """The `trace-log` intervention. Its corrections depend only on the fits, not on its state."""

    charts = (
        Chart("trace-log: T", TABLE, ("trace_log",), by="matrix", threshold=0),
        Chart("trace-log: eigenvalues in T", TABLE, ("modes",), by="matrix"),
        Chart("trace-log: correction over update", TABLE, ("correction",), by="matrix"),
    )
    needs_metrics = ("weightwatcher",)  # for the column detx_num

    def __init__(self, config: TraceLog, model: Model) -> None:
        self._config = config
        self._names = _chosen_matrices(config, model)
        self._unlogged: dict[str, list[Figures]] = {name: [] for name in self._names}
        self._paused: set[str] = set()
        self.needs_updates = self._names
        self.needs_fits = [(name, "weight-esd") for name in self._names]

    def after_step(self, step: Step) -> None:
        if step.number % self._config.every != 0:
            return

        modes = {}
        for name in self._names:
            count = self._modes(step, name)
            if count:
                modes[name] = count

        for name, figures in zip(modes, self._correct_all(step, modes), strict=True):
            if figures is None:
                self._pause(step, name, f"its rank is below m = {modes[name]}")
            else:
                self._paused.discard(name)
                self._log(step, name, modes[name], figures)

    def state_dict(self) -> dict[str, Any]:
        return {"unlogged": self._unlogged, "paused": sorted(self._paused)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unlogged = state["unlogged"]
        self._paused = set(state["paused"])

    def _modes(self, step: Step, name: str) -> int | None:
        """m, midway between the latest fit's n_tail and detx_num. Without a fit, it pauses."""
        fit = step.latest_fit(name, "weight-esd")
        if fit is None:
            self._pause(step, name, "it has no weight-esd fit")
            return None
        if fit.columns.get("n_tail") is None:
            self._pause(step, name, f"its weight-esd fit is {fit.status}")
            return None
        if fit.columns.get("detx_num") is None:
            raise InputError(
                f'It needs the column detx_num of {name}. Add "weightwatcher" to analysis.metrics.'
            )
        return int(fit.columns["n_tail"] + fit.columns["detx_num"]) // 2

    def _correct_all(self, step: Step, modes: dict[str, int]) -> Iterable[Figures | None]:
        """Correct the matrices, on several cores if there is enough work for them."""

        def correct(name: str) -> Figures | None:
            return self._correct(step, name, modes[name])

        parameters = [step.parameter(name) for name in modes]
        cpu_entries = sum(parameter.numel() for parameter in parameters if parameter.is_cpu)
        if len(modes) >= core_count() > 1 and cpu_entries >= WORTH_A_CORE:
            return map_over_cores(correct, modes)
        return map(correct, modes)

    def _correct(self, step: Step, name: str, modes: int) -> Figures | None:
        """Correct one matrix in place. It gives None if the matrix's rank is below `modes`."""
        parameter = step.parameter(name).detach()
        update = step.update(name).flatten(1)
        before = parameter.flatten(1) - update
        result = correction(before, update, modes, self._config)
        if result is None:
            return None
        if result.size != 0:
            parameter.sub_(result.removed.reshape(parameter.shape))
        return _figures(result)

    def _pause(self, step: Step, name: str, cause: str) -> None:
        if name not in self._paused:
            self._paused.add(name)
            step.announce("trace-log", f"trace-log leaves {name} uncorrected while {cause}.")

    def _log(self, step: Step, name: str, modes: int, figures: Figures) -> None:
        """After each `log_every` corrections, log the latest T and the other figures' means."""
        unlogged = self._unlogged[name]
        unlogged.append(figures)
        if len(unlogged) != self._config.log_every:
            return

        row = _means(unlogged)
        row["trace_log"] = figures["trace_log"]
        step.log(TABLE, matrix=name, modes=modes, **row)
        unlogged.clear()


def _figures(result: Correction) -> Figures:
    return Figures(
        trace_log=result.trace_log,
        drift=result.drift,
        corrected_drift=result.corrected_drift,
        correction=result.size,
        corrected_share=float(result.size > 0),
        capped_share=float(result.is_capped),
    )


def _means(rows: list[Any]) -> dict[str, float]:
    """The mean of each key over dicts that all have the same keys."""
    means = {}
    for key in rows[-1]:
        means[key] = sum(row[key] for row in rows) / len(rows)
    return means


def _chosen_matrices(config: TraceLog, model: Model) -> list[str]:
    """The trained matrices that `matrices` names, or else all trained hidden ones."""
    if config.matrices:
        names = select(model.matrices, config.matrices, "trace-log.matrices")
    else:
        names = [name for name, info in model.matrices.items() if info.role == "hidden"]

    for name in names:
        if model.matrices[name].factors:
            raise InputError(
                f"trace-log cannot correct {name}, which is stored as factors. "
                "Name the dense matrices in trace-log.matrices."
            )

    parameters = model.parameters()
    trained = [name for name in names if name in parameters]
    if not trained:
        raise InputError("trace-log has no trained matrix to correct. Set trace-log.matrices.")
    return trained
