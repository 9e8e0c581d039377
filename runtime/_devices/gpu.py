"""A CUDA or HIP device through its driver: one stream, a pool of memory, and pinned memory for the host's copies."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import Array

from . import dlpack
from .driver import OUT_OF_MEMORY, DeviceLock, DriverError, open_driver
from .interface import ALIGNMENT, Device
from .pool import Allocation, Pool, rounded

Span = tuple[int, Allocation]  # this device's `Memory`: an address, and the block that holds it

_PINNED_BYTES = 1 << 24
_NON_BLOCKING = 1  # a stream that neither waits for the default stream nor holds it up


class Gpu(Device):
    lock: DeviceLock
    queues = True

    def __init__(self, backend: str, index: int, description: str) -> None:
        super().__init__(backend, index, description)
        self.driver = driver = open_driver(backend)
        self.lock, self.pool = DeviceLock(driver, index), Pool(driver)
        self.multiprocessors = driver.multiprocessors(index)
        self.stream, pinned = c_void_p(), c_void_p()
        with self.lock:
            driver.create_stream(byref(self.stream), _NON_BLOCKING)
            driver.allocate_pinned(byref(pinned), _PINNED_BYTES, 0)
        # A queued copy reads the host's memory later, so it reads ours, which is not written again until a wait.
        self._pinned_address, self._pinned_used = pinned.value or 0, 0
        self._pinned = np.ctypeslib.as_array((ctypes.c_uint8 * _PINNED_BYTES).from_address(self._pinned_address))

    def block(self, size: int) -> Allocation:
        """A block of a `rounded` size."""
        try:
            return self.pool.take(size)
        except DriverError as error:
            raise self.out_of_memory(size, error.cause) if error.status == OUT_OF_MEMORY else error from None

    def span(self, nbytes: int) -> Span:
        block = self.block(rounded(nbytes))
        return block.address, block

    def allocate(self, array: Array, rows: int = 0) -> Span:
        return self.span(array.nbytes * rows if array.rows else array.nbytes)

    def upload(self, array: np.ndarray) -> Span:
        memory, data = self.span(array.nbytes), array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _PINNED_BYTES):
            piece = data[start : start + _PINNED_BYTES]
            if self._pinned_used + len(piece) > _PINNED_BYTES:
                self.wait()
            at = self._pinned_used
            self._pinned_used += -(-len(piece) // ALIGNMENT) * ALIGNMENT
            self._pinned[at : at + len(piece)] = piece
            self.driver.upload(memory[0] + start, self._pinned_address + at, len(piece), self.stream)
        return memory

    def peek(self, memory: Span, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        array = np.empty(shape, dtype)
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _PINNED_BYTES):
            piece = data[start : start + _PINNED_BYTES]
            self._pinned_used = _PINNED_BYTES  # in case the wait is interrupted
            self.driver.download(self._pinned_address, memory[0] + start, len(piece), self.stream)
            self.wait()
            piece[:] = self._pinned[: len(piece)]
        return array

    def copy(self, source: Span, start: int, target: Span, at: int, nbytes: int) -> None:
        if nbytes:
            self.driver.copy(target[0] + at, source[0] + start, nbytes, self.stream)

    def wait(self) -> None:
        self.driver.wait(self.stream)
        self._pinned_used = 0

    def part(self, memory: Span, start: int) -> Span | None:
        return None if start % ALIGNMENT else (memory[0] + start, memory[1])

    def lend(self, memory: Span, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        self.wait()
        self.pool.lend(memory[1])
        return dlpack.capsule(self, memory[0], shape, dtype, owner=memory)

    def take(self, array: Any) -> tuple[Span, Array]:
        owner, address, form = dlpack.borrow(self, array, self.stream.value or 0)
        memory = self.allocate(form)
        if form.nbytes:
            self.driver.copy(memory[0], address, form.nbytes, self.stream)
            self.wait()  # after which the owner may change its array, or free it
        del owner
        return memory, form
