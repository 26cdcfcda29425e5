"""The spec of a qualification's next stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w

from rgcore import InputError, write_bytes
from rgcore.seams.specs import Draft, Registry, Spec, Table, dotted

from ..arms import surviving
from ..sweep.folder import CHOSEN_ON, RANK_SEEDS, Record, earlier_seeds

NEXT_STAGE = {"screen": "rank", "rank": "replicate"}
DEFAULT_SEEDS = {"rank": RANK_SEEDS, "replicate": [*RANK_SEEDS, 5003, 6007, 7013, 8017, 9011]}


def next_spec(
    record: Record, stage: str, survivors: Mapping[str, str], registry: Registry
) -> Table:
    """The spec for `stage`, from the sweep before it. `survivors` gives each arm's optimizer."""
    settings = record["settings"]
    overrides = dotted(settings["next"].get(stage, {}))
    seeds = overrides.pop("sweep.seeds", DEFAULT_SEEDS[stage])
    overrides.pop(CHOSEN_ON, None)

    base = Draft(record["base"], "")
    arms = {}
    for arm, optimizer in survivors.items():
        changes = record["arms"][arm]["changes"]
        # TOML cannot say "unset", which only --set can have asked for, and so for every arm.
        base = base.override({key: None for key, value in changes.items() if value is None})
        kept = {key: value for key, value in changes.items() if value is not None}
        spec = base.override(kept, overrides).check(Spec, registry)
        name = optimizer if stage == "replicate" else arm
        arms[name] = surviving(kept | overrides, spec)

    sweep = {
        "stage": stage,
        "seeds": seeds,
        "slurm": settings["slurm"],
        "arms": arms,
        "next": _later_stages(record, stage, seeds),
    }
    return base.table | {"sweep": {key: value for key, value in sweep.items() if value}}


def _later_stages(record: Record, stage: str, seeds: Sequence[int]) -> Table:
    """The new [sweep.next]. It lists the seeds used so far, unless the last stage can tell them."""
    settings = record["settings"]
    later = {name: table for name, table in settings["next"].items() if name != stage}

    used = set(earlier_seeds(settings))
    for arm in record["arms"].values():
        used.update(arm["seeds"])

    # A rank stage that reuses them will list them itself, and the last assumes the default seeds.
    is_implied = used <= set(seeds) if stage == "rank" else used == set(RANK_SEEDS)
    if not is_implied:
        later["replicate"] = later.get("replicate", {}) | {CHOSEN_ON: sorted(used)}
    return later


def write_spec(path: Path, table: Table) -> None:
    """Refuses to replace a file that says something else, since the user may have edited it."""
    heading = f"# The {table['sweep']['stage']} stage, from rg qualify.\n"
    content = (heading + tomli_w.dumps(table)).encode()
    if path.exists() and path.read_bytes() != content:
        raise InputError(f"{path} exists, and says something else. Remove it, or choose --out.")
    write_bytes(path, content)
