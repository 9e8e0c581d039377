"""The `vulkan` target: IREE's module for any desktop GPU, in float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pinnion.export._compile import vulkan
from pinnion.runtime import PinnionError

from .base import ModuleTarget, Request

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


class Vulkan(ModuleTarget):
    backend = forms = "vulkan"
    family = "gpu"

    def flags(self, metadata: Mapping[str, Any] | None = None, own_kernels: bool = True) -> list[str]:
        return [f"--iree-hal-target-device={_VULKAN}", vulkan.FLAG]

    def source(self, request: Request) -> str:
        if "f64>" in (text := super().source(request)):
            raise PinnionError(
                "The vulkan target is float32, and this program computes in float64. Make its inputs and weights "
                'float32 (for a PINN, give dtype="float32"), or use cpu, cuda or hip.'
            )
        return text
