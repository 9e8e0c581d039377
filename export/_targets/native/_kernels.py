"""Runs IREE to get a program's CPU kernels as an object file, and its host schedule as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets.cpu import Cpu
from pinnion.runtime.format.manifest import Function, Manifest

_FLAGS = (
    "--iree-llvmcpu-link-embedded=false",
    "--iree-llvmcpu-link-static",
    "--iree-llvmcpu-debug-symbols=false",
    "--compile-to=hal",
    # Commands are then recorded where they run, with their real buffers.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
)


@dataclass(frozen=True)
class Kernels:
    schedule: str
    code: bytes  # empty if the program only copies
    flags: tuple[str, ...]


def symbol(prefix: str, function: Function) -> str:
    """A function's name in the schedule.

    IREE names the object's one global symbol after the module or, if there is a single kernel, after its function.
    Both have the artifact's name, so that several artifacts link into one program.
    """
    return f"{prefix}_run_{function.name}_"


def takes_any_alignment(prefix: str, kernels: Iterable[str]) -> bool:
    """Whether these are all our own kernels, which are named after the module. IREE's own need 64 bytes."""
    return all(kernel.startswith(f"{prefix}_module_") for kernel in kernels)


def compile_for(cpu: str, folder: Path, manifest: Manifest, functions: Sequence[Function], prefix: str) -> Kernels:
    texts = {symbol(prefix, function): stablehlo.read(folder, function) for function in functions}
    in_place = {symbol(prefix, function): function for function in manifest.mapped().values()}
    text = stablehlo.join(texts, in_place, f"{prefix}_module")

    flags, (schedule, code) = compiler.first_to_compile(
        Cpu(cpu).flags(manifest.metadata), lambda flags: compiler.run_for_object(text, [*flags, *_FLAGS])
    )
    return Kernels(schedule.decode(), code, (*flags, *_FLAGS))
