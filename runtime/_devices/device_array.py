"""Arrays that stay on a device between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import Array, from_stored, to_stored

from . import dlpack
from .interface import Device, Memory


class DeviceArray:
    """An array in a device's memory, made by `Model.put` or by a call on other device arrays.

    `np.asarray(array)` copies it to the host. `torch.from_dlpack(array)` and its like share its memory. On CUDA and
    HIP a call returns before its result is computed, and both of these wait for it.
    """

    def __init__(self, device: Device, memory: Memory, shape: tuple[int, ...], dtype: str | np.dtype) -> None:
        self._device, self._memory = device, memory
        self.shape, self.dtype = shape, np.dtype(dtype)

    @property
    def device(self) -> str:
        """Where it is held, as in `Model.device`."""
        return self._device.name

    @property
    def ndim(self) -> int:
        """The number of axes. `shape` and `dtype` are also as in NumPy."""
        return len(self.shape)

    def wait(self) -> DeviceArray:
        """This array, once the device has finished all the work that it was given. Only a timing needs this."""
        with self._device.lock:
            self._device.wait()
        return self

    def __len__(self) -> int:
        return len(range(*self.shape[:1]))

    def __repr__(self) -> str:
        return f"DeviceArray({Array(self.shape, self.dtype.name)} on {self.device})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A device array reaches the host only as a copy.")
        with self._device.lock:
            array = download(self._device, self._memory, Array(self.shape, self.dtype.name))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place(self._device)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """The values are ready when this returns, so no stream needs to wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"DLPack cannot give this array of {self.device} in that way. Use np.asarray(array).")
        with self._device.lock:
            return self._device.lend(self._memory, self.shape, self.dtype)


def upload(device: Device, array: np.ndarray) -> DeviceArray:
    return DeviceArray(device, device.upload(to_stored(array)), array.shape, array.dtype.name)


def download(device: Device, memory: Memory, array: Array) -> np.ndarray:
    stored = array.stored
    values = device.peek(memory, stored.shape, stored.dtype)
    return from_stored(values.copy() if device.is_cpu else values, array.dtype)


def from_dlpack(device: Device, array: Any) -> DeviceArray:
    """A copy, made on the device, of another library's array. The copy is aligned, and the owner cannot change it."""
    memory, form = device.take(array)
    return DeviceArray(device, memory, form.shape, form.dtype)
