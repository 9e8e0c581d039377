"""The functions of a CUDA or HIP target that IREE's runtime calls, on our memory.

IREE works on streams of its own, and has finished when it returns. So a call waits for our stream first.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping

import numpy as np

from pinnion.runtime.format.manifest import WORK, Array, BuiltTarget, Function
from pinnion.runtime.support.errors import PinnionError

from . import dlpack
from .bindings import iree, reason
from .gpu import Gpu, Span
from .hal import HalDevice, element
from .hal_module import HalModule
from .interface import Memory
from .schedule import Outputs


@functools.cache
def _hal_device(gpu: Gpu) -> HalDevice:
    """IREE looks only for the library's unversioned name, which a machine without a toolkit often lacks."""
    if gpu.backend == "hip":
        os.environ.setdefault("IREE_HIP_DYLIB_PATH", f"file:{gpu.driver.file}")
    try:
        return HalDevice(gpu.backend, gpu.index)
    except (RuntimeError, ValueError) as error:
        remedy = "Use ROCm 6 or later, and set IREE_HIP_DYLIB_PATH to the folder of its libamdhip64.so"
        if gpu.backend == "cuda":
            remedy = (
                "It needs the name libcuda.so: in a folder on LD_LIBRARY_PATH, run "
                "`ln -s $(ldconfig -p | awk '/libcuda.so.1/ {print $NF; exit}') libcuda.so`"
            )
        raise PinnionError(
            f"This artifact has functions that IREE's runtime calls, and it cannot open {gpu.name}: {reason(error)}. "
            f"{remedy}. `pinnion inspect` lists those functions."
        ) from None


@functools.lru_cache(maxsize=4096)  # the pool gives the same addresses again and again
def _view(gpu: Gpu, address: int, shape: tuple[int, ...], dtype: str) -> Memory:
    """IREE's view of our memory, which it does not own."""
    words = max(1, -(-math.prod(shape) * np.dtype(dtype).itemsize // 4))  # it reads small types a word at a time
    whole = _hal_device(gpu).hal.from_dlpack_capsule(dlpack.capsule(gpu, address, (words,), np.dtype(np.int32)))
    return iree.HalBufferView(whole.get_buffer(), shape, element(np.dtype(dtype)))


def load(gpu: Gpu, target: BuiltTarget, code: bytes) -> HalModule:
    try:
        return HalModule(_hal_device(gpu), target, code)
    finally:
        gpu.driver.forget_failure()


class LeftToIree:
    """A function that runs on IREE's kernels."""

    def __init__(
        self, gpu: Gpu, function: Function, arrays: Mapping[str, Array], module: HalModule, mapped: bool
    ) -> None:
        self._gpu, self._function, self._module, self._mapped = gpu, function, module, mapped
        self._forms = {slot: (a.stored.full_shape(function.rows), a.stored.dtype) for slot, a in arrays.items()}
        self._outputs = Outputs(gpu, function, arrays)

    def __call__(
        self, slots: Mapping[str, Span], work: tuple[int, int], into: dict[str, Span] | None
    ) -> dict[str, Span]:
        gpu, function = self._gpu, self._function
        if WORK in function.inputs:
            slots = {**slots, WORK: gpu.upload(np.array(work, np.int32))}
        outputs = self._outputs(into)
        given = {slot: _view(gpu, slots[slot][0], *self._forms[slot]) for slot in function.inputs}
        storage = {slot: _view(gpu, memory[0], *self._forms[slot]) for slot, memory in outputs.items()}
        gpu.wait()
        context = self._module.acquire()
        try:
            results = context.call(function, given, work, storage if self._mapped else None)
        finally:
            self._module.release(context)
        if not self._mapped:
            self._module.device.copy_buffers(
                (results[slot].get_buffer(), 0, storage[slot].get_buffer(), 0, nbytes)
                for slot, nbytes in zip(function.outputs, self._outputs.nbytes, strict=True)
            )
        return outputs
