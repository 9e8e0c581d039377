"""A CUDA or HIP target, loaded: pinnion's kernels, and IREE's module if any function is left to it."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any, Self

import numpy as np

from pinnion.runtime.format.artifact import read_file, read_kernels
from pinnion.runtime.format.launches import ADD_THREADS, Kernels, Launch, add_kernel
from pinnion.runtime.format.manifest import FAMILIES, Array, BuiltTarget, Function, Manifest, Stage

from . import left_to_iree
from .gpu import Gpu
from .interface import Memory, Module, Slots
from .schedule import Launches, Scheduled

_MOST_DYNAMIC_SHARED = 8  # CUDA's attribute of a kernel, which is 48 KiB unless it is set
_ADDED = ("float32", "float64", "int32")


class GpuModule(Module):
    """Calls take turns, so it is its own one context."""

    device: Gpu

    def __init__(self, device: Gpu, target: BuiltTarget, folder: Path, manifest: Manifest) -> None:
        self.device, self.target = device, target
        self.release = _keep
        self._kernels = kernels = read_kernels(folder, manifest, target)
        self._calls: dict[str, Scheduled | left_to_iree.LeftToIree] = {}
        self._adders: dict[str, Launches] = {}
        self._stages: dict[str, list[Function]] = {}
        code = c_void_p()
        held: list[Any] = [self._calls]
        weakref.finalize(self, device.lock.chores.append, functools.partial(_unload, device, code, held)).atexit = False

        if kernels.schedules:
            held.append(image := read_file(folder, manifest, target.files[1]))  # HIP may read it again later
            device.driver.load(byref(code), image)  # as bytes, it ends in the zero that PTX needs
            scratch = device.span(max(schedule.scratch for schedule in kernels.schedules.values()))
            constants = device.upload(np.frombuffer(read_file(folder, manifest, target.files[2]), np.uint8))
            held.append(constants)
        if kernels.left_to_iree:
            held.append(iree := left_to_iree.load(device, target, read_file(folder, manifest, target.files[0])))
        self._kernel = functools.cache(functools.partial(_kernel, device, code, _shared_bytes(kernels)))

        self._mapped = manifest.mapped()
        functions = {pair[1].name: pair for family in FAMILIES for pair in manifest.functions(family)}
        for name, (entry, function) in functions.items():
            arrays = {slot: manifest.slot(entry, slot) for slot in (*function.inputs, *function.outputs)}
            if schedule := kernels.schedules.get(name):
                any_rows = self.takes_any_rows(function)
                self._calls[name] = Scheduled(
                    device, function, arrays, schedule, self._kernel, scratch, constants, any_rows
                )
            elif name in kernels.left_to_iree:
                self._calls[name] = left_to_iree.LeftToIree(device, function, arrays, iree, name in self._mapped)

    def functions(self, stage: Stage) -> list[Function]:
        if stage.name not in self._stages:
            held = [function for function in stage.functions if function.name in self._calls]
            self._stages[stage.name] = [function for function in held if self._is_block(function)] or held
        return self._stages[stage.name]

    def acquire(self) -> Self:
        return self

    def call(
        self, function: Function, slots: Mapping[str, Memory], work: tuple[int, int], into: Slots | None = None
    ) -> Slots:
        return self._calls[function.name](slots, work, into)

    def has_own_kernels(self, function: Function) -> bool:
        return function.name in self._kernels.schedules

    def takes_any_rows(self, function: Function) -> bool:
        return function.name in self._mapped and self._is_block(function)

    def fills(self, function: Function, rows: int) -> bool:
        return rows > function.rows * (self.device.multiprocessors - 1)

    def adds(self, array: Array) -> bool:
        return bool(self._kernels.schedules) and array.stored.dtype in _ADDED

    def add(self, total: Memory, term: Memory, array: Array) -> None:
        stored = array.stored
        if stored.dtype not in self._adders:
            launch = Launch(add_kernel(stored.dtype), 1, ADD_THREADS, 0, (0, 1))
            self._adders[stored.dtype] = Launches(self.device, [launch], 2, self._kernel)
        if size := math.prod(stored.shape):
            adder = self._adders[stored.dtype]
            adder.table[:], adder.work[0] = [total[0], term[0]], size
            adder.set_blocks(-(-size // ADD_THREADS))
            adder.queue(adder.steps)

    def _is_block(self, function: Function) -> bool:
        return "block" in function.families and function.name in self._kernels.schedules


def _keep(context: object) -> None:
    """There is only the one context, and nothing to give back."""


def _shared_bytes(kernels: Kernels) -> dict[str, int]:
    """The most that any launch of each kernel asks for."""
    most: dict[str, int] = {}
    for schedule in kernels.schedules.values():
        for launch in schedule.launches():
            most[launch.kernel] = max(launch.shared, most.get(launch.kernel, 0))
    return most


def _kernel(device: Gpu, code: c_void_p, shared: Mapping[str, int], name: str) -> c_void_p:
    kernel = c_void_p()
    device.driver.kernel(byref(kernel), code, name.encode())
    if device.backend == "cuda" and shared.get(name):
        device.driver.set_kernel_attribute(kernel, _MOST_DYNAMIC_SHARED, shared[name])
    return kernel


def _unload(device: Gpu, code: c_void_p, held: list[Any]) -> None:
    """Under the lock: the module's launches may still be queued, and IREE changes the thread's GPU as it unloads."""
    device.wait()
    if code:
        device.driver.unload(code)
    held[0].clear()
    held.clear()
    device.pool.release()
