"""DLPack's capsules: making one for our memory, and reading another library's."""

from __future__ import annotations

import ctypes
import math
import types
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64
from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import DTYPES, Array
from pinnion.runtime.support.errors import PinnionError

from .interface import Device

_DEVICES = {"cpu": 1, "cuda": 2, "vulkan": 7, "hip": 10}
_HOSTS = (1, 3, 11)  # the CPU's memory, and that pinned by CUDA or HIP
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DTYPES = {(_CODES[np.dtype(name).kind], np.dtype(name).itemsize * 8, 1): name for name in DTYPES}


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


_tensor = ctypes.PYFUNCTYPE(POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place(device: Device) -> tuple[int, int]:
    return _DEVICES[device.backend], device.index


def on_a_gpu(array: Any) -> bool:
    """Whether `array` is another library's array in a GPU's memory."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _HOSTS


def elsewhere(device: Device) -> PinnionError:
    return PinnionError(
        f"The array is on another device than the model, which is on {device.name}. Move it there, or to the host."
    )


def capsule(device: Device, address: int, shape: tuple[int, ...], dtype: np.dtype, owner: object = None) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it, from an array over the address that is never read."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
    made = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _tensor(made, b"dltensor").contents
    tensor.device_type, tensor.device_id = place(device)
    return made


def borrow(device: Device, array: Any, stream: int) -> tuple[object, int, Array]:
    """What keeps another library's array alive, its address, and its form. Its owner makes `stream` wait for it."""
    if tuple(array.__dlpack_device__()) != place(device):
        raise elsewhere(device)
    try:
        made = array.__dlpack__(stream=stream)
        tensor = _tensor(made, b"dltensor").contents
    except (RuntimeError, ValueError, TypeError, BufferError) as error:
        raise PinnionError(f"DLPack cannot give this array: {error}. Give a plain, contiguous array.") from None
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides and 0 not in shape:
        for axis, size in enumerate(shape):
            if size > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise PinnionError("DLPack gave an array with gaps, or in another order. Make it contiguous first.")
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise PinnionError(f"The array's dtype is not one of {', '.join(DTYPES)}. Convert it first.")
    return made, tensor.data + tensor.byte_offset, Array(shape, dtype)
