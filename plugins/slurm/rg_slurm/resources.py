"""From the keys of [sweep.slurm] to submitit's parameters. Each value is used or refused."""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any

from rgcore import InputError, suggest

DEFAULT_MINUTES = 240
WARNING_SECONDS = 90  # before the time limit, to checkpoint in
_SYNONYMS = {
    "name": "job_name",
    "timeout_min": "time",
    "mem_gb": "mem",
    "tasks_per_node": "ntasks_per_node",
    "num_gpus": "gpus_per_node",
}
_OWN = {
    "array": "--jobs limits how many run at once",
    "ntasks": "nodes and tasks_per_node say how many ranks a run has",
    "signal": "signal_delay_s says when the warning comes",
}
_RANKS = ("nodes", "ntasks_per_node")
_LISTS = ("setup", "teardown", "srun_args")
_SWITCHES = ("use_srun", "stderr_to_stdout")
_COUNTS = ("array_parallelism", "signal_delay_s")
_TIME = re.compile(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})")


def given_options(
    resources: Mapping[str, Any], jobs: int | None, known: set[str]
) -> dict[str, Any]:
    """What the user asked for, each under one name. `known` has submitit's names."""
    asked = []  # (as the user wrote it, its plain name, its value)
    for key, value in resources.items():
        name = key.removeprefix("slurm_")
        if name == "additional_parameters":
            if not isinstance(value, dict):
                raise InputError(f"sweep.slurm.{key} must be a table of sbatch's options.")
            asked += [(f"sweep.slurm.{key}.{k}", k.replace("-", "_"), v) for k, v in value.items()]
        elif name in known or name in _SYNONYMS:
            asked.append((f"sweep.slurm.{key}", name, value))
        else:
            raise InputError(
                f'sweep.slurm has no key "{key}". {suggest(name, {*known, *_SYNONYMS})}'
            )
    if jobs:
        asked.append(("--jobs", "array_parallelism", jobs))
    options, written = dict[str, Any](), dict[str, str]()
    for where, name, value in asked:
        option, value = _SYNONYMS.get(name, name), _checked(where, name, value)
        if options.setdefault(option, value) != value:
            raise InputError(f"{written[option]} and {where} set the same thing. Keep one of them.")
        written[option] = where
    return {option: value for option, value in options.items() if _is_on(option, value)}


def submitit_parameters(options: dict[str, Any], threads: int, known: set[str]) -> dict[str, Any]:
    """With rg's defaults for the rest."""
    defaults: dict[str, Any] = {"job_name": "rg", "time": DEFAULT_MINUTES}
    options = defaults | ({} if "cpus_per_gpu" in options else {"cpus_per_task": threads}) | options
    gpus = str(options.get("gpus_per_node", "")).rpartition(":")[2]  # it may be TYPE:COUNT
    if gpus.isdecimal() and int(gpus) > 1:
        options.setdefault("ntasks_per_node", int(gpus))
    has_ranks = any(options.get(name, 1) > 1 for name in _RANKS)
    if has_ranks and (not options.get("use_srun", True) or "ntasks" in options):
        raise InputError("sweep.slurm: a run on several ranks needs use_srun, and no ntasks.")
    limit = 60 * options["time"] or math.inf  # to Slurm, 0 is no limit
    warning = options.setdefault("signal_delay_s", int(min(WARNING_SECONDS, limit / 4)))
    if warning >= limit:
        raise InputError("sweep.slurm.signal_delay_s must be shorter than the time limit.")
    if not options.get("use_srun", True):
        if unused := [name for name in ("srun_args", "teardown") if options.get(name)]:
            raise InputError(f"sweep.slurm.{unused[0]} cannot be used with use_srun = false.")
        options["signal"] = f"B:USR2@{warning}"  # Slurm would warn only what srun started
    others = {name: value for name, value in options.items() if name not in known}
    return {name: options[name] for name in options.keys() & known} | {
        "additional_parameters": others
    }


def _is_on(option: str, value: Any) -> bool:
    """One of sbatch's flags is turned off by leaving it out."""
    return value is not False or option in _SWITCHES


def _checked(where: str, name: str, value: Any) -> Any:
    def need(holds: object, what: str) -> None:
        if not holds:
            raise InputError(f"{where} must be {what}, not {value!r}.")

    if name == "ntasks" and value in (1, "1"):
        return 1
    if name in _OWN:
        raise InputError(f"{where} is rg's to set: {_OWN[name]}.")
    if name in ("time", "timeout_min"):
        return _minutes(where, value)
    if name == "mem_gb":
        need(type(value) in (int, float) and 0 <= value < math.inf, "a number of gigabytes")
        return f"{math.ceil(value * 1024)}M"
    if name in _LISTS:
        is_list = isinstance(value, list | tuple)
        need(is_list and all(isinstance(item, str) for item in value), "a list of strings")
        return list(value)
    if name in _SWITCHES:
        need(isinstance(value, bool), "true or false")
    elif name in _COUNTS:
        need(type(value) is int and value > 0, "a whole number above 0")
    elif _SYNONYMS.get(name, name) in _RANKS:
        need(str(value).isdecimal() and int(value) > 0, "a whole number above 0")
        return int(value)
    else:
        need(isinstance(value, str | int | float), "text or a number")
        need(str(value).isprintable(), "one line")
    return value


def _minutes(where: str, value: Any) -> int:
    """Any of Slurm's forms, rounded up as Slurm does. submitit requeues only if given minutes."""
    if isinstance(value, datetime.time):  # to TOML a time of day, which sweep.json cannot hold
        raise InputError(f'{where} needs quotes: "{value}".')
    if str(value).upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (found := _TIME.fullmatch(str(value))):
        raise InputError(
            f'{where} must be whole minutes, or "M:S", "H:M:S", "D-H", "D-H:M" or "D-H:M:S", '
            f"not {value!r}."
        )
    days, numbers = found[1], [int(number) for number in found[2].split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return 24 * 60 * int(days or 0) + (seconds + 59) // 60
