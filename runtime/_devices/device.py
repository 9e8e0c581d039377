"""IREE's devices: finding one, choosing its module, and moving memory to and from it."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import Array, Family, Manifest, Target
from pinnion.runtime.support import processor
from pinnion.runtime.support.errors import PinnionError

from . import cuda
from .bindings import iree

View = Any  # iree.HalBufferView
Buffer = Any  # iree.HalBuffer

_DRIVERS = {"cpu": "local-sync", "cuda": "cuda", "hip": "hip", "vulkan": "vulkan"}  # local-sync starts no threads
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID")
_OPEN: dict[tuple[str, int, int], Device] = {}
_ELEMENTS = {"f": "FLOAT", "i": "INT", "u": "INT"}  # IREE's integers have no sign


def devices() -> dict[str, str]:
    """The devices that `load` can use here, each with a description."""
    found = {"cpu": f"{processor.machine()} ({' '.join(sorted(processor.features()))})"}
    for backend in ("cuda", "hip", "vulkan"):
        with contextlib.suppress(PinnionError):
            found |= {f"{backend}:{index}": info["name"] for index, info in enumerate(_available(backend)[1])}
    return found


def parse(device: str) -> tuple[str, int | None]:
    """A device's back end and index."""
    match = re.fullmatch(r"(cpu)|(cuda|hip|rocm|vulkan)(?::(\d+))?", device) if isinstance(device, str) else None
    if match is None:
        raise PinnionError(
            f"Unknown device {device!r}. Use 'cpu', 'cuda', 'hip' or 'vulkan', or an index as in 'cuda:1'."
        )
    return (match[1] or match[2]).replace("rocm", "hip"), None if match[3] is None else int(match[3])


def candidates(manifest: Manifest, backend: str, folder: object) -> list[Target]:
    """The artifact's modules that may run on `backend`, best first."""
    targets = [target for target in manifest.targets if target.backend == backend]
    remedy = f"Add it with `pinnion rebuild {folder} --target {backend}`"
    if not targets:
        held = ", ".join(target.name for target in manifest.targets) or "none"
        raise PinnionError(f"{folder} has no {backend} target (it has: {held}). {remedy}.")
    if backend != "cpu":
        return sorted(targets, key=lambda target: (len(target.name), target.name), reverse=True)
    lacking = {target.name: processor.lacks(target.machine, target.features) for target in targets}
    if all(lacking.values()):
        needs = "; ".join(f"{name} needs {', '.join(missing)}" for name, missing in lacking.items())
        raise PinnionError(f"This CPU cannot run any module of {folder}: {needs}. {remedy} on this machine.")
    return sorted((t for t in targets if not lacking[t.name]), key=lambda target: -len(target.features))


def reason(error: Exception) -> str:
    """The telling part of one of IREE's messages, without its source paths and its stack."""
    return re.sub(r"\S+\.(?:c|cc|h):\d+: ", "", str(error).partition("\n")[0]).strip()[:300]


def local_rank() -> int:
    """This process's rank among those on its machine, as MPI's launchers and Slurm give it."""
    ranks = (os.environ.get(name, "") for name in (*_LOCAL_RANKS, "SLURM_LOCALID"))
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0)


def _available(backend: str) -> tuple[Any, list[dict[str, Any]]]:
    try:
        driver = iree.get_cached_hal_driver(_DRIVERS[backend])
        return driver, driver.query_available_devices()
    except (RuntimeError, ValueError) as error:
        raise PinnionError(
            f"No {backend} device is available: {reason(error)}. Install its driver, or see `pinnion devices`."
        ) from None


def open_device(name: str) -> Device:
    """The process's one `Device` for a piece of hardware, since IREE starts an idle thread for each that it opens."""
    backend, index = parse(name)
    driver, found = _available(backend)
    if (index or 0) >= len(found):
        raise PinnionError(f"There is no device {name}; this machine has {len(found)}. See `pinnion devices`.")
    index = local_rank() % len(found) if index is None else index
    key = (backend, index, os.getpid())
    return _OPEN.get(key) or _OPEN.setdefault(key, Device(backend, index, driver, found[index]))


class Device:
    """One open device. Arrays here are in their stored form. Hold `turn` while using it."""

    def __init__(self, backend: str, index: int, driver: Any, info: dict[str, Any]) -> None:
        self.backend, self.index = backend, index
        self.name = backend if backend == "cpu" else f"{backend}:{self.index}"
        self.description: str = info["name"]
        self.family: Family = "cpu" if backend == "cpu" else "gpu"
        try:
            self.hal = driver.create_device(info)
        except (RuntimeError, ValueError) as error:
            raise PinnionError(f"Cannot open {self.name}: {reason(error)}. See `pinnion devices`.") from None
        self._allocator = self.hal.allocator
        self._usage = iree.BufferUsage.DEFAULT | (iree.BufferUsage.MAPPING if backend == "cpu" else 0)
        # A GPU takes one call at a time. The CPU's calls run side by side, each in a context of its own.
        self.turn: Any = contextlib.nullcontext() if backend == "cpu" else threading.RLock()
        if backend == "cuda":
            self.turn = cuda.Turn()
        self._staging: Buffer | None = None

    def allocate(self, nbytes: int) -> Buffer:
        return self._allocator.allocate_buffer(iree.MemoryType.DEVICE_LOCAL, self._usage, max(nbytes, 4))

    def view(self, buffer: Buffer, shape: tuple[int, ...], dtype: str | np.dtype) -> View:
        return iree.HalBufferView(buffer, shape, _element(np.dtype(dtype)))

    def empty_mapped(self, shape: tuple[int, ...], dtype: str) -> tuple[View, np.ndarray]:
        """New aligned memory on the CPU, as IREE sees it and as NumPy does."""
        buffer = self.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return self.view(buffer, shape, dtype), buffer.map().asarray(shape, np.dtype(dtype))

    def upload(self, array: np.ndarray) -> View:
        """A copy of a contiguous array. Kernels need 64-byte alignment, which a caller's array seldom has."""
        if not array.size:
            return self.view(self.allocate(0), array.shape, array.dtype)
        memory = iree.MemoryType.DEVICE_LOCAL
        return self._allocator.allocate_buffer_copy(memory, self._usage, self.hal, array, _element(array.dtype))

    def peek(self, view: View, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """The start of a buffer as an array, to be read and not kept: on the CPU it is the buffer's own memory."""
        if 0 in shape:
            return np.empty(shape, dtype)
        if self.family == "cpu":
            return view.map().asarray(shape, np.dtype(dtype))
        # The host cannot map a GPU's memory, and IREE's own `to_host` fails on Vulkan.
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self._staging is None or self._staging.byte_length() < nbytes:  # pinned memory is slow to allocate
            # Without HOST_CACHED, CUDA and HIP give write-combined memory, which is very slow to read.
            memory = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE | iree.MemoryType.HOST_CACHED
            usage = iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING
            self._staging = self._allocator.allocate_buffer(memory, usage, max(nbytes, 1 << 20))
        self.copy([(view.get_buffer(), 0, self._staging, 0, nbytes)])
        return self._staging.map().asarray(shape, np.dtype(dtype)).copy()

    def duplicate(self, view: View, array: Array) -> View:
        """A copy in a plain, aligned allocation of its own."""
        buffer = self.allocate(array.nbytes)
        if array.nbytes:
            self.copy([(view.get_buffer(), 0, buffer, 0, array.nbytes)])
        return self.view(buffer, array.stored.shape, array.stored.dtype)

    def copy(self, spans: Iterable[tuple[Buffer, int, Buffer, int, int]]) -> None:
        """Copy each (source, offset, target, offset, bytes) on the device, and wait."""
        commands = iree.HalCommandBuffer(self.hal)
        for source, source_offset, target, target_offset, nbytes in spans:
            commands.copy(source, target, source_offset, target_offset, nbytes)
        commands.end()
        done = self.hal.create_semaphore(0)
        self.hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


def _element(dtype: np.dtype) -> int:
    return int(getattr(iree.HalElementType, f"{_ELEMENTS[dtype.kind]}_{dtype.itemsize * 8}"))
