"""The [sweep] table of a spec."""

from typing import Any, Literal

import attrs

from rgcore import option
from rgcore.seams.specs import MAX_SEED


@attrs.frozen(kw_only=True)
class Sweep:
    """The variants (arms) and seeds that `rg sweep` trains."""

    seeds: tuple[int, ...] = option((), "By default the spec's one seed.", ge=0, le=MAX_SEED)
    arms: dict[str, dict[str, Any]] = option(
        attrs.Factory(dict), "A table of overrides for each arm, which may hold its own `grid`."
    )
    grid: dict[str, Any] = option(
        attrs.Factory(dict), "A list of values for each key; every arm runs every combination."
    )
    slurm: dict[str, Any] = option(
        attrs.Factory(dict), "Resources of each job, under submitit's names."
    )
    stage: Literal["screen", "rank", "replicate"] | None = option(
        None, "Which stage of a qualification this sweep is."
    )
    next: dict[str, dict[str, Any]] = option(
        attrs.Factory(dict), "Overrides for the spec of a later stage: next.rank, next.replicate."
    )

    def __attrs_post_init__(self) -> None:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds lists a seed twice.")
        unknown = self.next.keys() - {"rank", "replicate"}
        if unknown:
            raise ValueError(f"next.{min(unknown)} is no later stage. They are rank and replicate.")
