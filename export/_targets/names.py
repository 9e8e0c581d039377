"""Targets: what their names mean, and the compiler's flags for those that are IREE modules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pinnion.export._compile import cpus, tuning, vulkan
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Family

_BARE = {
    "cpu": ("cpu:host", "cpu:baseline"),
    "cuda": ("cuda:sm_80",),
    "hip": ("hip:gfx90a", "hip:gfx942", "hip:gfx1100"),
}
_FORMS = r"(cpu|native):[\w.-]+|cuda:sm_\d{2,3}[af]?|hip:gfx[0-9a-f]{3,4}|vulkan|native|inline"
# Those that IREE knows. Any other GPU gets the newest before it: a driver compiles older PTX for a newer GPU.
_PTX = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 120, 121)
# The least that Vulkan promises, as is IREE's default, but with integers of every width, which desktop drivers have.
# IREE's emulation of them gives wrong Booleans in large arrays.
_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "vp_android_baseline_2022", '
    'features = "spirv:v1.3,cap:Shader", wgp = <compute = fp32|fp16|int64|int32|int16|int8, '
    "storage = b64|b32|b16|b8, subgroup = none, subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], "
    "max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)


def expand(targets: Iterable[str]) -> list[str]:
    """Full names, each once."""
    full = []
    for target in [targets] if isinstance(targets, str) else targets:
        target = re.sub(r"^rocm", "hip", str(target))
        for name in _BARE.get(target, [target]):
            if not re.fullmatch(_FORMS, name, re.ASCII):
                raise PinnionError(
                    f"Unknown target '{name}'. The targets are cpu, cpu:NAME, cuda, cuda:sm_XX, hip, hip:gfxXXX, "
                    "vulkan, native, native:CPU and inline."
                )
            backend, _, cpu = name.partition(":")
            full.append(f"{backend}:{cpus.named(cpu).name}" if backend in ("cpu", "native") and cpu else name)
    full = list(dict.fromkeys(full))
    if len(native := [name for name in full if name.startswith("native")]) > 1:
        raise PinnionError(
            f"An artifact holds one native library, not {' and '.join(native)}. Build one artifact for each."
        )
    return full


def is_module(target: str) -> bool:
    return not target.startswith(("native", "inline"))


def family(target: str) -> Family:
    return "cpu" if target.startswith("cpu") else "gpu"


def flags(target: str, metadata: Mapping[str, Any] | None = None) -> list[list[str]]:
    """The sets of flags to try for an IREE module, best first. A manifest's `metadata` says how it was tuned."""
    backend, _, architecture = target.partition(":")
    if backend == "cpu":
        return [
            [*cpus.named(architecture).flags, *tuned] for tuned in tuning.cpu_flags(tuning.Settings.of(metadata or {}))
        ]
    device = f"--iree-hal-target-device={backend}"
    if backend == "cuda":
        version = int(architecture.removeprefix("sm_").rstrip("af"))
        if version < _PTX[0]:
            raise PinnionError(f"IREE cannot compile for {target}. The oldest GPU that it supports is sm_{_PTX[0]}.")
        return [[device, f"--iree-cuda-target=sm_{max(known for known in _PTX if known <= version)}"]]
    if backend == "hip":
        return [[device, f"--iree-rocm-target={architecture}"]]
    return [[f"--iree-hal-target-device={_VULKAN}", vulkan.FLAG]]


def require_types(target: str, module: str) -> None:
    """Refuse StableHLO that the target would compute in lower precision."""
    if target == "vulkan" and "f64>" in module:
        raise PinnionError(
            "The vulkan target is float32, and this program computes in float64. Make its inputs and weights float32 "
            '(for a PINN, give dtype="float32"), or use cpu, cuda or hip.'
        )
