"""Corrects each chosen matrix after a step, and keeps the log of that."""

from typing import Any

from rgcore import Chart, InputError, Intervention, Model, Step, select
from rgcore.kernels import core_count, map_over_cores

from . import TraceLog
from .correction import Correction, correction

TABLE = "trace_log"
WORTH_A_CORE = 2**16  # entries in all


class Corrector(Intervention):
    """The `trace-log` intervention. Its weights depend on no state of its own, only on the fits."""

    charts = (
        Chart("trace-log: T", TABLE, ("trace_log",), by="matrix", threshold=0),
        Chart("trace-log: eigenvalues in T", TABLE, ("modes",), by="matrix"),
        Chart("trace-log: correction over update", TABLE, ("correction",), by="matrix"),
    )
    needs_metrics = ("weightwatcher",)  # for the column detx_num

    def __init__(self, config: TraceLog, model: Model) -> None:
        self._config = config
        self._names = self.needs_updates = _chosen(config, model)
        self.needs_fits = [(name, "weight-esd") for name in self._names]
        self._unlogged: dict[str, list[dict[str, float]]] = {name: [] for name in self._names}
        self._paused: set[str] = set()

    def after_step(self, step: Step) -> None:
        if step.number % self._config.every:
            return
        modes = {name: m for name in self._names if (m := self._modes(step, name))}

        def correct(name: str) -> dict[str, float] | None:
            parameter, update = step.parameter(name).detach(), step.update(name).flatten(1)
            found = correction(parameter.flatten(1) - update, update, modes[name], self._config)
            if found and found.size:
                parameter.sub_(found.removed.reshape(parameter.shape))
            return _figures(found) if found else None

        parameters = [step.parameter(name) for name in modes]
        entries = sum(parameter.numel() for parameter in parameters if parameter.is_cpu)
        in_parallel = len(modes) >= core_count() > 1 and entries >= WORTH_A_CORE
        results = map_over_cores(correct, modes) if in_parallel else map(correct, modes)
        for name, figures in zip(modes, results, strict=True):
            if figures is None:
                self._pause(step, name, f"its rank is below m = {modes[name]}")
            else:
                self._paused.discard(name)
                self._log(step, name, modes[name], figures)

    def state_dict(self) -> dict[str, Any]:
        return {"unlogged": self._unlogged, "paused": sorted(self._paused)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unlogged, self._paused = state["unlogged"], set(state["paused"])

    def _modes(self, step: Step, name: str) -> int | None:
        """m, from the latest fit of the matrix."""
        fit = step.latest_fit(name, "weight-esd")
        if fit is None or fit.columns.get("n_tail") is None:
            cause = f"its weight-esd fit is {fit.status}" if fit else "it has no weight-esd fit"
            self._pause(step, name, cause)
            return None
        if fit.columns.get("detx_num") is None:
            raise InputError(
                f'It needs the column detx_num of {name}. Add "weightwatcher" to analysis.metrics.'
            )
        return int(fit.columns["n_tail"] + fit.columns["detx_num"]) // 2

    def _pause(self, step: Step, name: str, cause: str) -> None:
        if name not in self._paused:
            self._paused.add(name)
            step.announce("trace-log", f"trace-log leaves {name} uncorrected while {cause}.")

    def _log(self, step: Step, name: str, modes: int, figures: dict[str, float]) -> None:
        rows = self._unlogged[name]
        rows.append(figures)
        if len(rows) == self._config.log_every:
            means = {key: sum(row[key] for row in rows) / len(rows) for key in figures}
            step.log(TABLE, matrix=name, modes=modes, **means | {"trace_log": figures["trace_log"]})
            rows.clear()


def _figures(found: Correction) -> dict[str, float]:
    return {
        "trace_log": found.trace_log,
        "drift": found.drift,
        "corrected_drift": found.corrected_drift,
        "correction": found.size,
        "corrected_share": float(found.size > 0),
        "capped_share": float(found.is_capped),
    }


def _chosen(config: TraceLog, model: Model) -> list[str]:
    names = (
        select(model.matrices, config.matrices, "trace-log.matrices")
        if config.matrices
        else [name for name, info in model.matrices.items() if info.role == "hidden"]
    )
    for name in names:
        if model.matrices[name].factors:
            raise InputError(
                f"trace-log cannot correct {name}, which is stored as factors. "
                "Name the dense matrices in trace-log.matrices."
            )
    parameters = model.parameters()
    if not (trained := [name for name in names if name in parameters]):
        raise InputError("trace-log has no trained matrix to correct. Set trace-log.matrices.")
    return trained
