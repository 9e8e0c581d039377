"""The `cuda` and `hip` targets: pinnion's kernels with their launches, and IREE's module for what those leave."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from pinnion.export._compile import compiler, stablehlo, tuning
from pinnion.export._kernels import gpu
from pinnion.runtime.format.launches import Kernels
from pinnion.runtime.format.manifest import Function, Manifest, Target

from . import names

OWN_KERNELS = "--pinnion-kernels"  # among a target's flags, it records that they were asked for

# The dispatches are the same for every GPU, so they are formed for one, and all find them in the cache.
_TO_DISPATCHES = (
    *("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80", "--compile-to=flow", "--emit-mlir-bytecode"),
    *tuning.fusion_flags(tuning.Settings()),
)


def build(name: str, folder: Path, manifest: Manifest, own_kernels: bool) -> tuple[Target, list[bytes], Kernels]:
    """The target, the contents of its files, and what is in them."""
    (flags,), hardware = names.flags(name), _hardware(name)
    module, kernels = gpu.Module(hardware), Kernels({}, {})
    stages = {stage.name: stage.functions for entry in manifest.entries.values() for stage in entry.stages}
    arrays = {
        function: [manifest.slot(entry, slot).stored for slot in (*function.inputs, *function.outputs)]
        for entry, function in (*manifest.functions("block"), *manifest.functions("gpu"))
    }

    def attempt(functions: Sequence[Function]) -> Kernels:
        if not own_kernels or not functions:
            return Kernels({}, {function.name: "IREE's kernels were asked for" for function in functions})
        texts = {function: stablehlo.read(folder, function) for function in functions}
        text = stablehlo.join({f.name: t if _in_blocks(f) else gpu.without_routines(t) for f, t in texts.items()}, {})
        return gpu.add_functions(
            module, compiler.run(text, _TO_DISPATCHES), {f: arrays[f] for f in functions}, hardware
        )

    def of(functions: Sequence[Function], family: str) -> list[Function]:
        return [function for function in functions if family in function.families]

    first = attempt([f for functions in stages.values() for f in of(functions, "block") or of(functions, "gpu")])
    failed = [own for own in stages.values() if any(f.name in first.left_to_iree for f in of(own, "block"))]
    dropped = {function.name for own in failed for function in of(own, "block")}
    for found in first, attempt([function for own in failed for function in of(own, "gpu")]):
        kernels.schedules.update((key, value) for key, value in found.schedules.items() if key not in dropped)
        kernels.left_to_iree.update((key, why) for key, why in found.left_to_iree.items() if key not in dropped)

    left = {f.name: stablehlo.read(folder, f) for f in arrays if f.name in kernels.left_to_iree}
    if not _is_recent_nvidia(name):
        left = {key: stablehlo.keeping_nan(text) for key, text in left.items()}
    suffix = "ptx" if name.startswith("cuda") else "hsaco"
    contents = {
        "vmfb": compiler.run(stablehlo.join(left, manifest.mapped()), flags) if left else b"",
        suffix: compiler.run_for_binary(module.text, flags, suffix),
        "constants": bytes(module.constants),
        "json": json.dumps(dataclasses.asdict(kernels)).encode(),
    }
    files = tuple(f"modules/{name.replace(':', '-')}.{ending}" for ending in contents)
    return Target(name, files, flags=(*flags, *[OWN_KERNELS] * own_kernels)), list(contents.values()), kernels


def _in_blocks(function: Function) -> bool:
    return "block" in function.families


def _hardware(name: str) -> gpu.Gpu:
    """A block's shared memory is the most that this GPU, and every later one that runs its code, can give."""
    if name.startswith("hip"):
        return gpu.Gpu("rocdl.barrier", 64 << 10)
    return gpu.Gpu("nvvm.barrier", (96 if _is_recent_nvidia(name) else 48) << 10)


def _is_recent_nvidia(name: str) -> bool:
    return name.startswith("cuda") and int(name.removeprefix("cuda:sm_").rstrip("af")) >= 80
