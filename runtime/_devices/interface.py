"""What stages, tiles and training steps need of a device: one queue of work, in order.

There are two kinds. The CPU and Vulkan go through IREE's HAL, where each call has finished when it returns. CUDA and
HIP go through their drivers, where only `wait` and `peek` wait.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from pinnion.runtime.format.manifest import Array, BuiltTarget, Function, Stage
from pinnion.runtime.support.errors import PinnionError

Memory = Any  # one array in its stored form, as its device's own handle. It is freed when the last handle is dropped.
Slots = dict[str, Memory]

ALIGNMENT = 256  # bytes


class Device(ABC):
    """One open device. Hold `lock` while using it."""

    lock: AbstractContextManager[Any]
    queues = False  # whether a call returns before its work is done

    def __init__(self, backend: str, index: int, description: str) -> None:
        self.backend, self.index, self.description = backend, index, description
        self.is_cpu = backend == "cpu"
        self.name = backend if self.is_cpu else f"{backend}:{index}"

    @abstractmethod
    def allocate(self, array: Array, rows: int = 0) -> Memory:
        """Memory that holds nothing yet."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Memory:
        """A copy of a contiguous array, which the caller may change as soon as this returns."""

    @abstractmethod
    def peek(self, memory: Memory, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """The start of `memory` as an array. On the CPU it is that memory itself: read it, and do not keep it."""

    @abstractmethod
    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        """Copy bytes on the device."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all that was queued has finished."""

    @abstractmethod
    def part(self, memory: Memory, start: int) -> Memory | None:
        """`memory` from a byte onwards, with no copy. None if compiled code could not take that."""

    @abstractmethod
    def lend(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """A DLPack capsule that shares `memory`, whose values are ready."""

    @abstractmethod
    def take(self, array: Any) -> tuple[Memory, Array]:
        """A copy of another library's array on this device, by DLPack."""

    def out_of_memory(self, nbytes: int, detail: str) -> PinnionError:
        return PinnionError(
            f"{self.name} has no memory for {nbytes:,} more bytes ({detail}). The model's state is unchanged. "
            "Give fewer rows at a time, drop device arrays and models that are no longer needed, or stop other "
            "libraries from reserving the device's memory."
        )


class Context(Protocol):
    """What one thread calls a module's functions through."""

    def call(
        self, function: Function, slots: Mapping[str, Memory], work: tuple[int, int], into: Slots | None = None
    ) -> Slots:
        """Launch a function, and give its outputs.

        `into` has the memory for every output of a "map" stage. A device that `queues` takes it for any output.
        """


class Module(ABC):
    """One of an artifact's targets, loaded. Take a context with `acquire`, and give it back with `release`."""

    device: Device
    target: BuiltTarget
    release: Callable[[Any], None]

    @abstractmethod
    def functions(self, stage: Stage) -> list[Function]:
        """The variants of a stage that this module runs, smallest first."""

    @abstractmethod
    def acquire(self) -> Context: ...

    def has_own_kernels(self, function: Function) -> bool:
        """Whether pinnion wrote any of the function's kernels, and not IREE."""
        known = [each.own > 0 for each in self.target.coverage if each.function == function.name]
        return any(known or (flag.startswith("--pinnion-kernels") for flag in self.target.flags))  # as in format 1

    def takes_any_rows(self, function: Function) -> bool:
        """Whether this function of a "map" stage takes work = (rows, 0), and no padding."""
        return False

    def fills(self, function: Function, rows: int) -> bool:
        """Whether a function that `takes_any_rows` keeps the whole device busy with so many."""
        raise NotImplementedError

    def adds(self, array: Array) -> bool:
        """Whether `add` takes such arrays."""
        return False

    def add(self, total: Memory, term: Memory, array: Array) -> None:
        """`total += term`, on the device."""
        raise NotImplementedError
