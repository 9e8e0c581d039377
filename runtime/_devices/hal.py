"""A device through IREE's HAL. Its `Memory` is a buffer view."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import Array
from pinnion.runtime.support.errors import PinnionError

from . import dlpack
from .bindings import iree, reason
from .interface import Device, Memory

_DRIVERS = {"cpu": "local-sync", "cuda": "cuda", "hip": "hip", "vulkan": "vulkan"}  # local-sync starts no threads
_ELEMENTS = {"f": "FLOAT", "i": "INT", "u": "INT"}  # IREE's integers have no sign


def available(backend: str) -> list[dict[str, Any]]:
    return list(iree.get_cached_hal_driver(_DRIVERS[backend]).query_available_devices())


def element(dtype: np.dtype) -> int:
    return int(getattr(iree.HalElementType, f"{_ELEMENTS[dtype.kind]}_{dtype.itemsize * 8}"))


class HalDevice(Device):
    def __init__(self, backend: str, index: int) -> None:
        info = available(backend)[index]
        super().__init__(backend, index, info["name"])
        try:
            self.hal = iree.get_cached_hal_driver(_DRIVERS[backend]).create_device(info)
        except (RuntimeError, ValueError) as error:
            raise PinnionError(f"Cannot open {self.name}: {reason(error)}. See `pinnion devices`.") from None
        self._allocator = self.hal.allocator
        self._usage = iree.BufferUsage.DEFAULT | (iree.BufferUsage.MAPPING if self.is_cpu else 0)
        # A GPU takes one call at a time. The CPU's calls run side by side, each in a context of its own.
        self.lock = contextlib.nullcontext() if self.is_cpu else threading.RLock()
        self._staging: Any = None

    def allocate(self, array: Array, rows: int = 0) -> Memory:
        stored = array.stored
        shape, dtype = stored.full_shape(rows), np.dtype(stored.dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            buffer = self._allocator.allocate_buffer(iree.MemoryType.DEVICE_LOCAL, self._usage, max(nbytes, 4))
        except (RuntimeError, ValueError) as error:
            raise self.out_of_memory(nbytes, reason(error)) from None
        return iree.HalBufferView(buffer, shape, element(dtype))

    def upload(self, array: np.ndarray) -> Memory:
        """Kernels need 64-byte alignment, which a caller's array seldom has, so the CPU copies too."""
        if not array.size:
            return self.allocate(Array(array.shape, array.dtype.name))
        memory = iree.MemoryType.DEVICE_LOCAL
        try:
            return self._allocator.allocate_buffer_copy(memory, self._usage, self.hal, array, element(array.dtype))
        except RuntimeError as error:
            raise self.out_of_memory(array.nbytes, reason(error)) from None

    def peek(self, memory: Memory, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, dtype)
        if self.is_cpu:
            return memory.map().asarray(shape, np.dtype(dtype))
        # The host cannot map a GPU's memory, and IREE's own `to_host` fails on Vulkan.
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if self._staging is None or self._staging.byte_length() < nbytes:  # pinned memory is slow to allocate
            kind = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE | iree.MemoryType.HOST_CACHED
            usage = iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING
            self._staging = self._allocator.allocate_buffer(kind, usage, max(nbytes, 1 << 20))
        self.copy_buffers([(memory.get_buffer(), 0, self._staging, 0, nbytes)])
        return self._staging.map().asarray(shape, np.dtype(dtype)).copy()

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self.copy_buffers([(source.get_buffer(), start, target.get_buffer(), at, nbytes)])

    def copy_buffers(self, spans: Iterable[tuple[Any, int, Any, int, int]]) -> None:
        """Copy each (source, offset, target, offset, bytes), in any order, and wait."""
        commands = iree.HalCommandBuffer(self.hal)
        for source, start, target, at, nbytes in spans:
            if nbytes:
                commands.copy(source, target, start, at, nbytes)
        commands.end()
        done = self.hal.create_semaphore(0)
        self.hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)

    def wait(self) -> None:
        """Nothing is ever left in the queue."""

    def part(self, memory: Memory, start: int) -> None:
        """The bindings cannot cut a buffer."""

    def lend(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        if not self.is_cpu:  # the bindings do not give its address
            raise BufferError(f"DLPack cannot give an array of {self.name}. Use np.asarray(array).")
        address = self.peek(memory, (1,), "uint8").ctypes.data
        return dlpack.capsule(self, address, shape, dtype, owner=memory)

    def take(self, array: Any) -> tuple[Memory, Array]:
        raise dlpack.elsewhere(self)
