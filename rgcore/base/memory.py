"""How much memory this process can have, so that work which needs more is refused at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError

SMALL = 2**26  # bytes; not worth a look at the limits
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def in_binary_units(size: float) -> str:
    """A number of bytes in words, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.3g} {unit}" if size < 1000 else f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def check_memory(needed: int, work: str, advice: str) -> None:
    """Raise an error if `needed` bytes do not fit. Estimate low, as users cannot override it."""
    if needed <= SMALL:
        return
    limit, cause = memory_limit()
    if needed > limit:
        raise InputError(
            f"{work} needs at least {in_binary_units(needed)} of memory, and {cause} "
            f"{in_binary_units(limit)}. {advice}"
        )


def memory_limit() -> tuple[int, str]:
    """The tightest limit in bytes, and the words that lead up to it."""
    import psutil

    limits = [(psutil.virtual_memory().total, "this machine has")]
    limits += [(limit, "this job or container may have") for limit in _cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            unused = max(0, address_space - process.memory_info().vms)
            limits.append((unused, "ulimit -v leaves"))
    return min(limits)


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of each one above it, in either version."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one hierarchy for all controllers
            limit_file = "memory.max"
        elif "memory" in controllers.split(","):
            limit_file = "memory.limit_in_bytes"
        else:
            continue

        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            limit = _text(CGROUPS / controllers / folder / limit_file).strip()
            if limit.isdigit():  # or else it is "max", or there is no such file
                yield int(limit)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
