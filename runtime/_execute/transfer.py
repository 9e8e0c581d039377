"""A caller's inputs as arguments of a compiled function: whole, or some rows at a time."""

from __future__ import annotations

import numpy as np

from pinnion.runtime._devices.device_array import DeviceArray
from pinnion.runtime._devices.interface import Device, Memory
from pinnion.runtime.format.manifest import Array, Function, from_stored, to_stored

from .arguments import Given


def whole(device: Device, given: Given, array: Array) -> Memory:
    if isinstance(given, DeviceArray):
        return given._memory
    return device.upload(to_stored(given.astype(array.dtype, copy=False)))


def unpadded(device: Device, given: Given, array: Array, start: int, count: int) -> Memory:
    """`count` rows from `start`, which is a multiple of `ALIGNMENT`."""
    if isinstance(given, DeviceArray):
        return device.part(given._memory, start * array.nbytes)
    return whole(device, given[start : start + count], array)


def chunk(device: Device, given: Given, array: Array, function: Function, start: int, count: int) -> Memory:
    """`count` rows from `start`, padded to whole tiles with real rows: zeros may be outside the model's domain."""
    padded = -(-count // function.tile) * function.tile
    if isinstance(given, DeviceArray):
        row = array.nbytes
        if given.shape[0] == count == function.rows:
            return given._memory
        if count == function.rows and (part := device.part(given._memory, start * row)):
            return part
        memory = device.allocate(array, function.rows)
        device.copy(given._memory, start * row, memory, 0, count * row)
        while count < padded:
            device.copy(memory, 0, memory, count * row, min(count, padded - count) * row)
            count *= 2
        return memory
    shape, dtype = array.stored.full_shape(function.rows), array.stored.dtype
    memory = device.allocate(array, function.rows) if device.is_cpu else None
    stored = np.empty(shape, dtype) if memory is None else device.peek(memory, shape, dtype)
    rows = from_stored(stored, array.dtype)
    rows[:count] = given[start : start + count]
    rows[count:padded] = rows[0]
    return device.upload(stored) if memory is None else memory
