"""How much memory this process may still take, so that what cannot fit is refused before any is taken."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from .errors import PinnionError

# How many times its size an array takes at the height of a build. See "Memory" in docs/exporting.md.
STATE_COPIES = 4

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def require_memory(need: float, what: str, remedy: str) -> None:
    """Refuses `what`, if the bytes that it will `need` cannot be had. Give a floor, so that all that fits passes."""
    left, limit = min(_limits())
    if need > left:
        raise PinnionError(
            f"{what} needs at least {as_text(need)} of memory, but this process has {as_text(max(left, 0))} left "
            f"of {limit}. {remedy}."
        )


def as_text(size: float) -> str:
    for unit, factor in ("PB", 1e15), ("TB", 1e12), ("GB", 1e9):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e6:.2g} MB" if size < 1e7 else f"{size / 1e6:.0f} MB"


def _limits() -> Iterator[tuple[int, str]]:
    """What each limit leaves, and its name. Other processes are not counted, so the verdict is the same every time."""
    page, mapped, resident = os.sysconf("SC_PAGE_SIZE"), 0, 0
    with contextlib.suppress(OSError):  # only Linux says
        mapped, resident, files = (page * int(pages) for pages in (_PROCESS / "statm").read_text().split()[:3])
        resident -= files  # the system can take those pages back
    yield page * os.sysconf("SC_PHYS_PAGES") - resident, "this machine's"
    for limit in _group_limits():
        yield limit - resident, "its job's or container's limit (cgroup)"
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield limit - mapped, "its limit on address space (ulimit -v)"


def _group_limits() -> Iterator[int]:
    """Of its control groups, in either version, and of those above them: Slurm limits a job, not its tasks."""
    try:
        groups = [line.split(":", 2)[1:] for line in (_PROCESS / "cgroup").read_text().splitlines()]
    except OSError:
        return
    for controller, path in groups:
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(path.lstrip("/"))
            for group in own, *own.parents:
                with contextlib.suppress(OSError, ValueError):  # not visible from here, or "max"
                    yield int((_GROUPS / controller / group / name).read_text())
