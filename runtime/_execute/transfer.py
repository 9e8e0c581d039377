"""A caller's inputs as arguments of a compiled function: whole, or some rows at a time."""

from __future__ import annotations

import numpy as np

from pinnion.runtime._devices.device import Device, View
from pinnion.runtime._devices.device_array import DeviceArray
from pinnion.runtime.format.manifest import Array, Function, from_stored, to_stored

from .arguments import Given


def whole(device: Device, given: Given, array: Array) -> View:
    if isinstance(given, DeviceArray):
        return given._view
    return device.upload(to_stored(given.astype(array.dtype, copy=False)))


def chunk(device: Device, given: Given, array: Array, function: Function, start: int, count: int) -> View:
    """`count` rows from `start`, padded to whole tiles with real rows: zeros may be outside the model's domain."""
    shape, dtype = array.stored.full_shape(function.rows), array.stored.dtype
    padded = -(-count // function.tile) * function.tile
    if isinstance(given, DeviceArray):
        if given.shape[0] == count == function.rows:
            return given._view
        source, target, row = given._view.get_buffer(), device.allocate(function.rows * array.nbytes), array.nbytes
        device.copy(
            (source, start * row, target, at * row, min(count, padded - at) * row) for at in range(0, padded, count)
        )
        return device.view(target, shape, dtype)
    view, stored = device.empty_mapped(shape, dtype) if device.family == "cpu" else (None, np.empty(shape, dtype))
    rows = from_stored(stored, array.dtype)
    rows[:count] = given[start : start + count]
    rows[count:padded] = rows[0]
    return device.upload(stored) if view is None else view
