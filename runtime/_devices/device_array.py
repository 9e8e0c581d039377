"""Arrays that stay on a device between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import DTYPES, Array, from_stored, to_stored
from pinnion.runtime.support.errors import PinnionError

from .bindings import iree
from .device import Device, View, reason

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2, "vulkan": 7, "hip": 10}
_DLPACK_HOSTS = (1, 3, 11)  # the CPU's memory, and that pinned by CUDA or HIP
_ELEMENTS = {"f": "FLOAT", "i": "SINT", "u": "UINT", "c": "COMPLEX", "b": "BOOL"}


class DeviceArray:
    """An array in a device's memory, made by `Model.put` or by a call on other device arrays.

    `np.asarray(array)` copies it to the host. `torch.from_dlpack(array)` and its like share its memory.
    """

    def __init__(self, device: Device, view: View, shape: tuple[int, ...], dtype: str) -> None:
        self._device, self._view = device, view
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._exportable = False

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(range(*self.shape[:1]))

    def __repr__(self) -> str:
        return f"DeviceArray({Array(self.shape, self.dtype.name)} on {self.device})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A device array reaches the host only as a copy.")
        with self._device.turn:
            array = download(self._device, self._view, Array(self.shape, self.dtype.name))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICES[self._device.backend], self._device.index

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Every call has finished before it returns, so no stream needs to wait."""
        if self._device.backend == "vulkan" or copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"DLPack cannot give this array of {self.device} in that way. Use np.asarray(array).")
        if self._device.backend == "cuda" and not self._exportable:  # IREE cannot export from its pool of results
            with self._device.turn:
                self._view = self._device.duplicate(self._view, Array(self.shape, self.dtype.name))
            self._exportable = True
        view = iree.HalBufferView(self._view.get_buffer(), self.shape, _element(self.dtype.name))
        return self._device.hal.create_dlpack_capsule(view, *self.__dlpack_device__())


def upload(device: Device, array: np.ndarray) -> DeviceArray:
    return DeviceArray(device, device.upload(to_stored(array)), array.shape, array.dtype.name)


def download(device: Device, view: View, array: Array) -> np.ndarray:
    stored = array.stored
    return from_stored(device.peek(view, stored.shape, stored.dtype).copy(), array.dtype)


def on_a_gpu(array: Any) -> bool:
    """Whether `array` is another library's array in a GPU's memory."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _DLPACK_HOSTS


def from_dlpack(device: Device, array: Any) -> DeviceArray:
    """A copy, made on the device, of another library's array. The copy is aligned, and the owner cannot change it."""
    if tuple(array.__dlpack_device__()) != (_DLPACK_DEVICES[device.backend], device.index):
        raise PinnionError(
            f"The array is on another device than the model, which is on {device.name}. Move it there, or to the host."
        )
    try:
        # IREE works on streams of its own, which DLPack cannot name: the owner must have finished writing.
        source = device.hal.from_dlpack_capsule(array.__dlpack__())
    except (RuntimeError, ValueError, BufferError) as error:
        raise PinnionError(f"DLPack cannot give this array: {reason(error)}. Make it contiguous first.") from None
    dtype = next((name for name in DTYPES if _element(name) == source.element_type), None)
    if dtype is None:
        raise PinnionError(f"The array's dtype is not one of {', '.join(DTYPES)}. Convert it first.")
    whole = Array(tuple(source.shape), dtype)
    return DeviceArray(device, device.duplicate(source, whole), whole.shape, dtype)


def _element(name: str) -> int:
    dtype = np.dtype(name)
    return int(getattr(iree.HalElementType, f"{_ELEMENTS[dtype.kind]}_{dtype.itemsize * 8}"))
