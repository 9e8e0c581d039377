"""Runs IREE to get a program's CPU kernels as an object file, and its host schedule as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets.base import Request, covered
from pinnion.export._targets.cpu import Cpu
from pinnion.runtime.format.manifest import Coverage, Function

# Commands are then recorded where they run, with their real buffers.
SCHEDULE_FLAGS = ("--iree-hal-indirect-command-buffers=false", "--iree-hal-memoization=false")
_FLAGS = (
    "--iree-llvmcpu-link-embedded=false",
    "--iree-llvmcpu-link-static",
    "--iree-llvmcpu-debug-symbols=false",
    "--compile-to=hal",
    *SCHEDULE_FLAGS,
)


@dataclass(frozen=True)
class Kernels:
    schedule: str
    code: bytes  # empty if the program only copies
    flags: tuple[str, ...]
    coverage: tuple[Coverage, ...]


def symbol(prefix: str, function: Function) -> str:
    """A function's name in the schedule.

    IREE names the object's one global symbol after the module or, if there is a single kernel, after its function.
    Both have the artifact's name, so that several artifacts link into one program.
    """
    return f"{prefix}_run_{function.name}_"


def takes_any_alignment(prefix: str, kernels: Iterable[str]) -> bool:
    """Whether these are all our own kernels, which are named after the module. IREE's own need 64 bytes."""
    return all(kernel.startswith(f"{prefix}_module_") for kernel in kernels)


def compile_for(cpu: str, request: Request, functions: Sequence[Function], prefix: str) -> Kernels:
    texts = {symbol(prefix, function): stablehlo.read(request.folder, function) for function in functions}
    in_place = {symbol(prefix, function): function for function in request.manifest.mapped().values()}
    flags = (*Cpu(cpu).flags(request.manifest.metadata, not request.why_iree), *_FLAGS)
    output = compiler.run_for_object(stablehlo.join(texts, in_place, f"{prefix}_module"), flags)
    coverage = {f.name: output.coverage[symbol(prefix, f)] for f in functions if output.coverage}
    return Kernels(output.module.decode(), output.code, flags, covered(coverage))
