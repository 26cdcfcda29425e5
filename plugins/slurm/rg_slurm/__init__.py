"""The executor for Slurm clusters."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_executors() -> dict[str, str]:
    return {"slurm": ".executor:JobArrays"}
