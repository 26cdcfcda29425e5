"""The executor for Slurm clusters."""

import attrs

import rgcore

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class Slurm:
    """Job arrays, with the resources in [sweep.slurm]. A preempted job requeues itself."""

    def build(self, sweep: rgcore.SweepInfo) -> rgcore.Executor:
        from .executor import JobArrays

        return JobArrays(sweep)


@rgcore.hookimpl
def rg_executors() -> dict[str, type]:
    return {"slurm": Slurm}
