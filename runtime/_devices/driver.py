"""CUDA's and HIP's driver functions under one set of names, and the thread's current GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import TYPE_CHECKING, Any

from pinnion.runtime.support.errors import PinnionError

OUT_OF_MEMORY = 2  # the same status in both

_LIBRARIES = {"cuda": ("libcuda.so.1", "libcuda.so"), "hip": ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")}
_MULTIPROCESSOR_COUNT = {"cuda": 16, "hip": 63}
_P = c_void_p  # a handle, an address on either side, or a place for a result
_COPY = (_P, _P, c_size_t, _P)

# Our name: CUDA's, HIP's, and the arguments.
_FUNCTIONS: dict[str, tuple[str, str, tuple[Any, ...]]] = {
    "initialise": ("cuInit", "hipInit", (c_uint,)),
    "count": ("cuDeviceGetCount", "hipGetDeviceCount", (_P,)),
    "device": ("cuDeviceGet", "hipDeviceGet", (_P, c_int)),
    "device_name": ("cuDeviceGetName", "hipDeviceGetName", (_P, c_int, c_int)),
    "attribute": ("cuDeviceGetAttribute", "hipDeviceGetAttribute", (_P, c_int, c_int)),
    "retain_context": ("cuDevicePrimaryCtxRetain", "", (_P, c_int)),
    "push_context": ("cuCtxPushCurrent_v2", "", (_P,)),
    "pop_context": ("cuCtxPopCurrent_v2", "", (_P,)),
    "get_device": ("", "hipGetDevice", (_P,)),
    "set_device": ("", "hipSetDevice", (c_int,)),
    "create_stream": ("cuStreamCreate", "hipStreamCreateWithFlags", (_P, c_uint)),
    "wait": ("cuStreamSynchronize", "hipStreamSynchronize", (_P,)),
    "wait_for_all": ("cuCtxSynchronize", "hipDeviceSynchronize", ()),
    "allocate": ("cuMemAlloc_v2", "hipMalloc", (_P, c_size_t)),
    "free": ("cuMemFree_v2", "hipFree", (_P,)),
    "allocate_pinned": ("cuMemHostAlloc", "hipHostMalloc", (_P, c_size_t, c_uint)),
    "upload": ("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", _COPY),
    "download": ("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", _COPY),
    "copy": ("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync", _COPY),
    "load": ("cuModuleLoadData", "hipModuleLoadData", (_P, c_char_p)),
    "unload": ("cuModuleUnload", "hipModuleUnload", (_P,)),
    "kernel": ("cuModuleGetFunction", "hipModuleGetFunction", (_P, _P, c_char_p)),
    "set_kernel_attribute": ("cuFuncSetAttribute", "", (_P, c_int, c_int)),
}
_LAUNCH = {"cuda": "cuLaunchKernel", "hip": "hipModuleLaunchKernel"}


class DriverError(PinnionError):
    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(
            f"The GPU's driver failed: {cause}. It may have been earlier work that failed. "
            "Start a new process, and run `pinnion verify` on this device."
        )
        self.cause, self.status = cause, status


class Driver:
    """Has a method for each of `_FUNCTIONS`, which raises `DriverError`."""

    def __init__(self, backend: str) -> None:
        self.backend, self.forked = backend, False
        self.file, self._library = _open_library(_LIBRARIES[backend])
        try:
            for name, (cuda, hip, arguments) in _FUNCTIONS.items():
                if symbol := cuda if backend == "cuda" else hip:
                    function = self._library[symbol]
                    function.argtypes, function.errcheck = arguments, self._checked
                    setattr(self, name, function)
            # Unchecked and untyped, which halves its cost: give it ctypes values, and its status to `failure`.
            self.launch = self._library[_LAUNCH[backend]]
        except AttributeError as error:
            raise OSError(f"{self.file} is too old ({error})") from None
        self.initialise(0)
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., int]: ...

    def device_names(self) -> list[str]:
        self.refuse_after_fork()
        count, name, names = c_int(), ctypes.create_string_buffer(256), []
        self.count(byref(count))
        for index in range(count.value):
            self.device_name(name, len(name), self.handle(index))
            names.append(name.value.decode(errors="replace"))
        return names

    def handle(self, index: int) -> int:
        device = c_int()
        self.device(byref(device), index)
        return device.value

    def multiprocessors(self, index: int) -> int:
        count = c_int()
        self.attribute(byref(count), _MULTIPROCESSOR_COUNT[self.backend], self.handle(index))
        return count.value

    def refuse_after_fork(self) -> None:
        if self.forked:
            raise PinnionError(
                f"This process was forked after its parent had opened {self.backend}, and a GPU does not survive a "
                "fork. Fork before the first load, or use multiprocessing's 'spawn' start method."
            )

    def forget_failure(self) -> None:
        """HIP keeps a thread's last error, and from ROCm 7 would report it to the host's own next check."""
        if self.backend == "hip":
            self._library.hipGetLastError()

    def failure(self, status: int, doing: str) -> DriverError:
        self.forget_failure()
        name = c_char_p()
        if self.backend == "cuda":
            self._library.cuGetErrorName(status, byref(name))
        else:
            name.value = ctypes.CFUNCTYPE(c_char_p, c_int)(("hipGetErrorName", self._library))(status)
        return DriverError(f"{doing} gave {(name.value or b'error').decode()} ({status})", status)

    def _checked(self, status: Any, function: Any, _: Any) -> Any:
        if status:
            raise self.failure(status, function.__name__)
        return status


@functools.cache
def open_driver(backend: str) -> Driver:
    return Driver(backend)


def _open_library(files: tuple[str, ...]) -> tuple[str, ctypes.CDLL]:
    reasons = []
    for file in files:
        try:
            return file, ctypes.CDLL(file)
        except OSError as error:
            if not str(error).startswith(f"{file}: cannot open"):  # it is there, but needs something else
                reasons.append(str(error))
    raise OSError(reasons[0] if reasons else f"there is no {' or '.join(files)}")


class DeviceLock:
    """A lock that, while held, makes one GPU the thread's current one, and afterwards puts back what was current.

    CUDA's context is the GPU's primary one, which other libraries share.
    """

    def __init__(self, driver: Driver, index: int) -> None:
        self._driver, self._index, self._is_cuda = driver, index, driver.backend == "cuda"
        self._lock, self._depth = threading.RLock(), 0
        self._context, self._earlier = c_void_p(), c_int()
        self._popped = byref(c_void_p())
        self.chores: list[Callable[[], object]] = []  # for its next holder; any thread may add one
        if self._is_cuda:
            driver.retain_context(byref(self._context), driver.handle(index))

    def __enter__(self) -> None:
        driver = self._driver
        if driver.forked:
            driver.refuse_after_fork()
        self._lock.acquire()
        self._depth += 1
        if self._depth > 1:
            return
        try:
            if self._is_cuda:
                driver.push_context(self._context)
            else:
                driver.get_device(byref(self._earlier))
                driver.set_device(self._index)
        except DriverError:
            self._depth -= 1
            self._lock.release()
            raise
        try:
            while self.chores:
                self.chores.pop()()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            if self._depth:
                return
            if self._is_cuda:
                self._driver.pop_context(self._popped)
            else:
                self._driver.set_device(self._earlier)
        finally:
            self._lock.release()
