"""Checking what a caller gives against what an entry point takes, and shaping what it gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pinnion.runtime._devices.device_array import DeviceArray, from_dlpack, upload
from pinnion.runtime._devices.dlpack import on_a_gpu
from pinnion.runtime._devices.interface import Device
from pinnion.runtime.format import grids
from pinnion.runtime.format.manifest import Array, Entry
from pinnion.runtime.support.errors import PinnionError

Given = np.ndarray | DeviceArray

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}  # each kind holds those before it
_KIND_NAMES = ("boolean", "integer", "real", "complex")


def bind(
    device: Device, name: str, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Given], int | None]:
    """The inputs by name, in their own dtype and layout, and their number of rows (None if they have no rows)."""
    given = dict(zip(entry.inputs, args, strict=False))
    if kwargs or len(args) != len(entry.inputs):
        problems = [f"{len(args)} inputs were given"] * (len(args) > len(entry.inputs))
        problems += [f"'{key}' is not an input" for key in kwargs if key not in entry.inputs]
        problems += [f"'{key}' was given twice" for key in kwargs if key in given]
        given.update(kwargs)
        problems += [f"'{key}' is missing" for key in entry.inputs if key not in given]
        if problems:
            signature = ", ".join(f"{key}: {array}" for key, array in entry.inputs.items())
            raise PinnionError(f"In this call {problems[0]}. Call it as {name}({signature}).")
    if entry.axes:
        given = {key: _on_host(key, as_array(device, key, value)) for key, value in given.items()}
        entry = grids.sized(entry, grids.sizes_of(entry, given))
    inputs, rows = {}, None
    for key, expected in entry.inputs.items():
        inputs[key] = array = checked(device, key, given[key], expected)
        if expected.rows:
            if rows is not None and array.shape[0] != rows:
                counts = ", ".join(f"'{k}' has {a.shape[0]}" for k, a in inputs.items() if entry.inputs[k].rows)
                raise PinnionError(f"The inputs differ in their number of rows: {counts}. Give each the same number.")
            rows = array.shape[0]
    return inputs, rows


def checked(device: Device, name: str, value: Any, expected: Array) -> Given:
    """`value` as an array of the expected shape, whose conversion to the expected dtype does no more than round."""
    array = value if type(value) is np.ndarray else as_array(device, name, value)
    if array.shape[expected.rows :] != expected.shape or array.ndim < expected.rows:
        hint = ""
        if expected.rows and array.shape == expected.shape:
            hint = f" For one row, give {name}[None]."
        elif array.ndim > 1 and array.shape[::-1][expected.rows :] == expected.shape:
            hint = f" {'Rows come first' if expected.rows else 'Its axes are reversed'}: give {name}.T."
        elif expected.rows and array.ndim == 1 and expected.shape == (1,):
            hint = f" Give {name}[:, None]."
        raise PinnionError(f"'{name}' has shape {array.shape}, where {expected} is expected.{hint}")
    if array.dtype != expected.dtype:
        _check_conversion(name, array, expected)
    return array


def as_array(device: Device, name: str, value: Any) -> Given:
    if isinstance(value, DeviceArray):
        return value if value._device is device else upload(device, np.asarray(value))
    if on_a_gpu(value):
        return from_dlpack(device, value)
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise PinnionError(f"'{name}' has masked values, which a network cannot skip. Fill them, or drop those rows.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise PinnionError(
            f"'{name}' is not an array ({error}). Give a NumPy array, or lists of equal length."
        ) from None


def _on_host(name: str, array: Given) -> np.ndarray:
    if isinstance(array, DeviceArray):
        raise PinnionError(
            f"'{name}' is a device array, and Python cuts a grid into windows on the host. Give np.asarray({name}). "
            "To keep it on the GPU, use the native library, or export the model for one size, with export.fixed."
        )
    return array


def _check_conversion(name: str, array: Given, expected: Array) -> None:
    if isinstance(array, DeviceArray):
        raise PinnionError(
            f"'{name}' is a device array of {array.dtype}, where {expected} is expected. "
            f"Device arrays are not converted: use put(array, '{expected.dtype}')."
        )
    wanted = np.dtype(expected.dtype)
    if array.dtype.kind not in _KINDS:
        raise PinnionError(
            f"'{name}' holds {array.dtype} and not numbers, where {expected} is expected. Convert it first."
        )
    if array.size and _KINDS[array.dtype.kind] > _KINDS[wanted.kind]:
        raise PinnionError(
            f"'{name}' is {_KIND_NAMES[_KINDS[array.dtype.kind]]} ({array.dtype}), where {expected} is expected. "
            "That would lose part of each value: convert it yourself, or export the model for that dtype."
        )
    if array.size and wanted.kind in "iu" and not np.can_cast(array.dtype, wanted):
        limits = np.iinfo(wanted)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise PinnionError(f"'{name}' has values that do not fit {expected}. Export the model with a wider dtype.")


def destinations(entry: Entry, out: Any, rows: int) -> dict[str, np.ndarray]:
    """The caller's `out`, which has the structure of the result, by output name."""
    found: dict[str, np.ndarray] = {}
    for name, expected in entry.outputs.items():
        array = out
        for key in name.split("/") if entry.returns == "dict" else ():
            array = array.get(key) if isinstance(array, Mapping) else None
        shape = expected.full_shape(rows)
        if not (isinstance(array, np.ndarray) and array.shape == shape and array.flags.writeable):
            where = f"out[{name!r}]" if entry.returns == "dict" else "out"
            raise PinnionError(f"{where} must be a NumPy array of shape {shape} that can be written to.")
        if not np.can_cast(expected.dtype, array.dtype):
            raise PinnionError(f"out is {array.dtype}, which cannot hold '{name}'. Give an array of {expected.dtype}.")
        if not array.flags.forc and _overlaps_itself(array):
            raise PinnionError(f"out has strides that put two elements of '{name}' in one place. Give a plain array.")
        for other in found:
            if np.shares_memory(array, found[other]):
                raise PinnionError(f"out has the same memory for '{other}' and '{name}'. Give each its own array.")
        found[name] = array
    return found


def _overlaps_itself(array: np.ndarray) -> bool:
    """Along each axis in turn, whether the first slice meets the later ones."""
    corners = (array[(slice(1),) * axis].swapaxes(0, axis) for axis in range(array.ndim))
    return any(np.shares_memory(corner[:1], corner[1:]) for corner in corners)


def structured(entry: Entry, outputs: Mapping[str, Given]) -> Any:
    """The outputs as the caller gets them: an array, a tuple, or dicts by name."""
    if entry.returns == "array":
        return next(iter(outputs.values()))
    if entry.returns == "tuple":
        return tuple(array if array.ndim else np.asarray(array).item() for array in outputs.values())
    result: dict[str, Any] = {}
    for name, array in outputs.items():
        outer, _, inner = name.partition("/")
        if inner:
            result.setdefault(outer, {})[inner] = array
        else:
            result[outer] = array
    return result
