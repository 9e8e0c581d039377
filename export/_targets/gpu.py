"""The `cuda` and `hip` targets: pinnion's kernels with their launches, and IREE's module for what those leave."""

from __future__ import annotations

import abc
import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pinnion.export._compile import compiler, stablehlo, tuning
from pinnion.export._kernels import gpu
from pinnion.export._kernels.routines import without_routines
from pinnion.runtime import PinnionError
from pinnion.runtime.format.launches import Kernels
from pinnion.runtime.format.manifest import BuiltTarget, Function, Manifest

from .base import Compiled, ModuleTarget, Request

# Those that IREE knows. Any other GPU gets the newest before it: a driver compiles older PTX for a newer GPU.
_PTX = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 120, 121)

# The dispatches are the same for every GPU, so they are formed for one, and all find them in the cache.
_TO_DISPATCHES = (
    *("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80", "--compile-to=flow", "--emit-mlir-bytecode"),
    *tuning.fusion_flags(tuning.Settings()),
)
# The module has no host code, and each pass for that would walk all the kernels.
_KERNELS_ALONE = ("--compile-from=stream", "--compile-to=hal", *tuning.quick_flags())


class GpuTarget(ModuleTarget):
    family, has_kernels = "gpu", True
    suffix: ClassVar[str]  # of the file that has the kernels

    @property
    @abc.abstractmethod
    def hardware(self) -> gpu.Gpu:
        """A block's shared memory is the most that this GPU, and every later one that runs its code, can give."""

    @property
    def keeps_nan(self) -> bool:
        """Whether IREE's maxima and minima are NaN if an operand is."""
        return False

    def compile(self, request: Request) -> Compiled:
        return build(self, request.folder, request.manifest, request.why_iree)

    def write(self, request: Request, compiled: Compiled) -> BuiltTarget:
        if not request.why_iree and compiled.kernels.left_to_iree:
            function, reason = next(iter(compiled.kernels.left_to_iree.items()))
            warnings.warn(
                f"On {self.name}, {function} runs on IREE's kernels, which are slower: {reason}. "
                "`pinnion inspect` lists all such functions.",
                stacklevel=5,
            )
        return super().write(request, compiled)


class Cuda(GpuTarget):
    backend, forms, suffix = "cuda", "cuda, cuda:sm_XX", "ptx"
    architectures, defaults = r"sm_\d{2,3}[af]?", ("sm_80",)

    @property
    def version(self) -> int:
        return int(self.architecture.removeprefix("sm_").rstrip("af"))

    @property
    def hardware(self) -> gpu.Gpu:
        return gpu.Gpu("nvvm.barrier", (96 if self.version >= 80 else 48) << 10)

    @property
    def keeps_nan(self) -> bool:
        return self.version >= 80

    def flags(self, metadata: Mapping[str, Any] | None = None, own_kernels: bool = True) -> list[str]:
        if not (known := [version for version in _PTX if version <= self.version]):
            raise PinnionError(f"IREE cannot compile for {self.name}. The oldest GPU that it supports is sm_{_PTX[0]}.")
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{max(known)}"]


class Hip(GpuTarget):
    backend, forms, suffix = "hip", "hip, hip:gfxXXX", "hsaco"
    architectures, defaults = r"gfx[0-9a-f]{3,4}", ("gfx90a", "gfx942", "gfx1100")

    @property
    def hardware(self) -> gpu.Gpu:
        return gpu.Gpu("rocdl.barrier", 64 << 10)

    def flags(self, metadata: Mapping[str, Any] | None = None, own_kernels: bool = True) -> list[str]:
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={self.architecture}"]


def build(target: GpuTarget, folder: Path, manifest: Manifest, why_iree: str = "") -> Compiled:
    """The target's line of the manifest, the contents of its files, and what is in them."""
    flags, hardware = target.flags(), target.hardware
    module, kernels = gpu.Module(hardware), Kernels({}, {})
    stages = {stage.name: stage.functions for entry in manifest.staged for stage in entry.stages}
    arrays = {
        function: [manifest.slot(entry, slot).stored for slot in (*function.inputs, *function.outputs)]
        for entry, function in (*manifest.functions("block"), *manifest.functions("gpu"))
    }

    def attempt(functions: Sequence[Function]) -> Kernels:
        if why_iree or not functions:
            return Kernels({}, {function.name: why_iree for function in functions})
        texts = {function: stablehlo.read(folder, function) for function in functions}
        text = stablehlo.join({f.name: t if _in_blocks(f) else without_routines(t) for f, t in texts.items()}, {})
        flow = compiler.run(text, _TO_DISPATCHES).module
        with compiler.writing_kernels(text):
            return gpu.add_functions(module, flow, {f: arrays[f] for f in functions}, hardware)

    def of(functions: Sequence[Function], family: str) -> list[Function]:
        return [function for function in functions if family in function.families]

    first = attempt([f for functions in stages.values() for f in of(functions, "block") or of(functions, "gpu")])
    failed = [own for own in stages.values() if any(f.name in first.left_to_iree for f in of(own, "block"))]
    dropped = {function.name for own in failed for function in of(own, "block")}
    for found in first, attempt([function for own in failed for function in of(own, "gpu")]):
        kernels.schedules.update((key, value) for key, value in found.schedules.items() if key not in dropped)
        kernels.left_to_iree.update((key, why) for key, why in found.left_to_iree.items() if key not in dropped)

    left = kernels.left_to_iree
    contents = {
        "vmfb": compiler.run(source_for_iree(target, folder, manifest, left), flags).module if left else b"",
        target.suffix: compiler.run_for_binary(module.text, [*flags, *_KERNELS_ALONE], target.suffix).code,
        "constants": bytes(module.constants),
        "json": json.dumps(dataclasses.asdict(kernels)).encode(),
    }
    built = BuiltTarget(target.name, tuple(map(target.file, contents)), flags=tuple(flags))
    return Compiled(built, list(contents.values()), kernels)


def source_for_iree(target: GpuTarget, folder: Path, manifest: Manifest, names: Collection[str]) -> str:
    """The StableHLO of the functions that are left to IREE's kernels."""
    texts = {f.name: stablehlo.read(folder, f) for _, f in manifest.functions("gpu") if f.name in names}
    if not target.keeps_nan:
        texts = {name: stablehlo.keeping_nan(text) for name, text in texts.items()}
    return stablehlo.join(texts, manifest.mapped())


def _in_blocks(function: Function) -> bool:
    return "block" in function.families
