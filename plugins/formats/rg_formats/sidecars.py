"""The JSON files that are saved beside weights: configs, and Trainer's state."""

import json
import math
import re
from pathlib import Path
from typing import Any

from rgcore import InputError

CONFIGS = (
    "config.json",
    "adapter_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "hf_quant_config.json",
)
TRAINER_STATE = "trainer_state.json"
MAX_JSON_BYTES = 2**29
_RENAMED = {"loss": "train_loss", "learning_rate": "lr_model"}
_TIMINGS = re.compile(r"(runtime|per_second|preparation_time|compilation_time)$")


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the {MAX_JSON_BYTES >> 20} MiB that rg reads.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}). It describes the weights beside it, so mend it "
            "or move it away."
        ) from error


def configs_in(folder: Path) -> dict[str, Any]:
    """The configs by file name. One that is no JSON object is somebody else's file of that name."""
    found = {name: read_json(folder / name) for name in CONFIGS if (folder / name).is_file()}
    return {name: table for name, table in found.items() if isinstance(table, dict)}


def trainer_progress(path: Path) -> tuple[int, list[dict[str, Any]]]:
    """The step, and the logged numbers under the names that rg's own runs use."""
    state = read_json(path)
    history = state.get("log_history", []) if isinstance(state, dict) else None
    if not (isinstance(history, list) and _is_step(state.get("global_step"))):
        raise InputError(
            f"{path} is not Trainer's state: it needs a whole number as global_step, and a list as "
            "log_history. Mend it or move it away."
        )

    rows: dict[int, dict[str, Any]] = {}
    for entry in history:
        if not (isinstance(entry, dict) and _is_step(entry.get("step"))):
            raise InputError(
                f"{path} has an entry in log_history with no whole number as its step."
            )
        if "total_flos" in entry:
            continue  # the closing summary, whose train_loss is the mean over the whole run
        row = rows.setdefault(entry["step"], {"step": entry["step"]})
        row.update(_logged_numbers(entry))

    for row in rows.values():
        # By default Trainer leaves NaN out of its mean loss, which is 0 if nothing else was there.
        if row.get("train_loss") == 0 and not math.isfinite(row.get("grad_norm", 0)):
            row["train_loss"] = math.nan
    return state["global_step"], list(rows.values())


def _logged_numbers(entry: dict[str, Any]) -> dict[str, float]:
    """The numbers of one entry of the log, under rg's names and without timings."""
    numbers = {}
    for name, value in entry.items():
        if type(value) in (int, float) and not _TIMINGS.search(name):
            column = _RENAMED.get(name) or re.sub("^eval_", "val_", name)
            numbers[column] = value
    return numbers


def _is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53
