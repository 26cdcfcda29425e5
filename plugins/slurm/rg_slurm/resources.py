"""Turns the keys of [sweep.slurm] into submitit's parameters. Each value is used or refused.

Throughout, `known` is the set of parameters that submitit has names for. Any other option of
sbatch reaches it through `additional_parameters`.
"""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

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
# The options that rg sets itself, with what a user can set instead.
_RESERVED = {
    "array": "--jobs limits how many run at once",
    "ntasks": "nodes and tasks_per_node say how many ranks a run has",
    "signal": "signal_delay_s says when the warning comes",
}
_RANKS = ("nodes", "ntasks_per_node")
_LISTS = ("setup", "teardown", "srun_args")
_SWITCHES = ("use_srun", "stderr_to_stdout")
_COUNTS = ("array_parallelism", "signal_delay_s")
_TIME = re.compile(r"(?:(?P<days>[0-9]+)-)?(?P<clock>[0-9]+(?::[0-9]+){0,2})")


class Setting(NamedTuple):
    """One value that the user gave."""

    where: str  # as the user wrote it, for messages
    name: str  # without a prefix, and with underscores
    value: Any


def given_options(
    resources: Mapping[str, Any], jobs: int | None, known: set[str]
) -> dict[str, Any]:
    """What the user asked for, checked, and with each option under one name."""
    settings = _settings(resources, known)
    if jobs:
        settings.append(Setting("--jobs", "array_parallelism", jobs))

    options: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for setting in settings:
        option = _SYNONYMS.get(setting.name, setting.name)
        value = _checked(setting)
        if option in options and options[option] != value:
            raise InputError(
                f"{origins[option]} and {setting.where} set the same thing. Keep one of them."
            )
        options.setdefault(option, value)
        origins[option] = setting.where
    return {option: value for option, value in options.items() if _is_passed_on(option, value)}


def submitit_parameters(given: dict[str, Any], threads: int, known: set[str]) -> dict[str, Any]:
    """The given options with rg's defaults for the rest, in the form that submitit takes."""
    options: dict[str, Any] = {"job_name": "rg", "time": DEFAULT_MINUTES}
    if "cpus_per_gpu" not in given:  # Slurm refuses the two together
        options["cpus_per_task"] = threads
    options.update(given)
    _add_ranks(options)
    _add_warning(options)

    parameters = {name: value for name, value in options.items() if name in known}
    others = {name: value for name, value in options.items() if name not in known}
    parameters["additional_parameters"] = others
    return parameters


def _add_ranks(options: dict[str, Any]) -> None:
    """Give each GPU a rank by default, and refuse options under which ranks cannot start."""
    gpus = str(options.get("gpus_per_node", "")).rpartition(":")[2]  # it may be TYPE:COUNT
    if gpus.isdecimal() and int(gpus) > 1:
        options.setdefault("ntasks_per_node", int(gpus))

    has_ranks = any(options.get(name, 1) > 1 for name in _RANKS)
    uses_srun = options.get("use_srun", True)
    if has_ranks and (not uses_srun or "ntasks" in options):
        raise InputError("sweep.slurm: a run on several ranks needs use_srun, and no ntasks.")


def _add_warning(options: dict[str, Any]) -> None:
    """Have Slurm signal the job before its time limit, so that the run can checkpoint."""
    limit_seconds = 60 * options["time"]
    if limit_seconds == 0:  # to Slurm, this is no limit
        limit_seconds = math.inf
    options.setdefault("signal_delay_s", int(min(WARNING_SECONDS, limit_seconds / 4)))
    delay = options["signal_delay_s"]
    if delay >= limit_seconds:
        raise InputError("sweep.slurm.signal_delay_s must be shorter than the time limit.")

    if not options.get("use_srun", True):
        for name in ("srun_args", "teardown"):
            if options.get(name):
                raise InputError(f"sweep.slurm.{name} cannot be used with use_srun = false.")
        options["signal"] = f"B:USR2@{delay}"  # without B, Slurm warns only what srun started


def _settings(resources: Mapping[str, Any], known: set[str]) -> list[Setting]:
    """The table's values, with those of `additional_parameters` among the rest."""
    settings = []
    for key, value in resources.items():
        where = f"sweep.slurm.{key}"
        name = key.removeprefix("slurm_")
        if name == "additional_parameters":
            if not isinstance(value, dict):
                raise InputError(f"{where} must be a table of sbatch's options.")
            for flag, flag_value in value.items():
                settings.append(Setting(f"{where}.{flag}", flag.replace("-", "_"), flag_value))
        elif name in known or name in _SYNONYMS:
            settings.append(Setting(where, name, value))
        else:
            hint = suggest(name, {*known, *_SYNONYMS})
            raise InputError(f'sweep.slurm has no key "{key}". {hint}')
    return settings


def _is_passed_on(option: str, value: Any) -> bool:
    """One of sbatch's flags is turned off by leaving it out. submitit's switches take False."""
    return value is not False or option in _SWITCHES


def _checked(setting: Setting) -> Any:
    """The setting's value in the form that submitit takes. A value of a wrong type is refused."""
    where, name, value = setting

    def expect(holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"{where} must be {what}, not {value!r}.")

    if name == "ntasks" and value in (1, "1"):
        return 1
    if name in _RESERVED:
        raise InputError(f"{where} is rg's to set: {_RESERVED[name]}.")
    if name in ("time", "timeout_min"):
        return _minutes(where, value)
    if name == "mem_gb":
        expect(type(value) in (int, float) and 0 <= value < math.inf, "a number of gigabytes")
        return f"{math.ceil(value * 1024)}M"
    if name in _LISTS:
        expect(isinstance(value, list | tuple), "a list of strings")
        expect(all(isinstance(item, str) for item in value), "a list of strings")
        return list(value)
    if _SYNONYMS.get(name, name) in _RANKS:
        expect(str(value).isdecimal() and int(value) > 0, "a whole number above 0")
        return int(value)

    if name in _SWITCHES:
        expect(isinstance(value, bool), "true or false")
    elif name in _COUNTS:
        expect(type(value) is int and value > 0, "a whole number above 0")
    else:
        expect(isinstance(value, str | int | float), "text or a number")
        expect(str(value).isprintable(), "one line")  # it becomes a line of the job's script
    return value


def _minutes(where: str, value: Any) -> int:
    """A time in any of Slurm's forms as minutes, rounded up as Slurm does.

    submitit requeues a job only if its limit is given in minutes.
    """
    if isinstance(value, datetime.time):  # to TOML a time of day, which sweep.json cannot hold
        raise InputError(f'{where} needs quotes: "{value}".')
    if str(value).upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    match = _TIME.fullmatch(str(value))
    if not match:
        raise InputError(
            f'{where} must be whole minutes, or "M:S", "H:M:S", "D-H", "D-H:M" or "D-H:M:S", '
            f"not {value!r}."
        )

    numbers = [int(number) for number in match["clock"].split(":")]
    starts_with_hours = match["days"] is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    days = int(match["days"] or 0)
    return 24 * 60 * days + (seconds + 59) // 60
