"""What this machine's processor can run."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Iterable

# The features that a compiler may use in ordinary arithmetic, by LLVM's name, with Linux's name for each.
FEATURES = {
    **{name: name for name in ("ssse3", "sse4a", "popcnt", "movbe", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
    **{name: name for name in ("bmi2", "gfni", "avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw")},
    **{name: name for name in ("avx512ifma", "avx512vbmi", "sve", "sve2", "i8mm", "bf16")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")},
    **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm", "avxvnni": "avx_vnni"},
    **{"dotprod": "asimddp", "fullfp16": "asimdhp", "lse": "atomics"},
}


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def features() -> frozenset[str]:
    """This processor's share of `FEATURES`. Where the system does not list them, only the baseline's are assumed."""
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next(line for line in lines if line.startswith(("flags", "Features"))).split()
    except (OSError, StopIteration):
        flags = ["pni", "ssse3", "sse4_1", "sse4_2", "popcnt"] if machine() == "x86_64" else []
    return frozenset(name for name, flag in FEATURES.items() if flag in flags)


def lacks(needed_machine: str, needed_features: Iterable[str]) -> list[str]:
    """What this processor lacks to run some code: nothing, if it can."""
    if needed_machine != machine():
        return [f"the {needed_machine} architecture"]
    return sorted(set(needed_features) - features())


def allowed_cores() -> int:
    """How many cores this process may use, by its affinity and by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))
