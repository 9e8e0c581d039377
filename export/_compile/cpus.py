"""CPUs by LLVM's names: what each needs of a processor, and which is this machine's."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pinnion.runtime import PinnionError
from pinnion.runtime.support import processor

from . import compiler

_ARM = ("a64fx", "ampere", "apple", "cortex", "generic", "grace", "neoverse", "thunderx")
_LEVELS = {"x86_64": ("x86-64-v4", "x86-64-v3", "x86-64-v2"), "aarch64": ("generic",)}  # the last is the baseline
_LOCAL = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class Cpu:
    name: str
    machine: str
    features: tuple[str, ...]

    @property
    def flags(self) -> list[str]:
        return _flags(self.name, self.machine)

    @property
    def runs_here(self) -> bool:
        return not processor.lacks(self.machine, self.features)


@functools.cache
def named(name: str) -> Cpu:
    """The CPU that LLVM calls `name`. "host" is this machine's, and "baseline" the oldest of its architecture."""
    if name == "host":
        return _host()
    if name == "baseline":
        return named(_levels()[-1])
    machine = "aarch64" if name.startswith(_ARM) else "x86_64"
    try:
        target = compiler.run("module {}", [*_flags(name, machine), "--compile-to=preprocessing"]).module.decode()
    except compiler.CompileError:
        target = ""
    if not (features := re.search(r'cpu_features = "([^"]*)"', target)):
        raise PinnionError(
            f"Unknown CPU '{name}'. Use LLVM's name, such as znver3, skylake-avx512, x86-64-v3 or neoverse-v2."
        )
    return Cpu(name, machine, tuple(sorted(f for f in processor.FEATURES if f"+{f}" in features[1].split(","))))


def own_level() -> Cpu:
    """The newest level of this architecture that runs here. Unlike "host", it suits other makers' processors too."""
    return next((cpu for name in _levels() if (cpu := named(name)).runs_here), None) or named("baseline")


def _host() -> Cpu:
    """By name and never as "host", so that a cache or an artifact means the same on another machine."""
    levels = _levels()
    target = compiler.invoke(
        "module {}", [*_flags("host", processor.machine()), "--compile-to=preprocessing"]
    ).module.decode()
    own = re.findall(r'\bcpu = "([\w.-]+)"', target)[:1]
    # A virtual machine may hide some features of the processor whose name it shows.
    return next((cpu for name in (*own, *levels) if (cpu := named(name)).runs_here), None) or named(levels[-1])


def _levels() -> tuple[str, ...]:
    if processor.machine() not in _LEVELS:
        raise PinnionError(
            f"pinnion has no CPU target for {processor.machine()}. Export on an x86-64 or AArch64 machine."
        )
    return _LEVELS[processor.machine()]


def _flags(name: str, machine: str) -> list[str]:
    return [*_LOCAL, f"--iree-llvmcpu-target-cpu={name}", f"--iree-llvmcpu-target-triple={machine}-unknown-linux-gnu"]
