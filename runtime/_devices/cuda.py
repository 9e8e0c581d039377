"""CUDA's context, which belongs to a thread.

IREE's CUDA allocator uses whichever context is current, and sets one only on the thread that opens the device. A call
from another thread, or after opening a second GPU, would allocate in no context or the wrong one. (IREE's HIP allocator
sets its own.)
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from pinnion.runtime.support.errors import PinnionError


class Turn:
    """A lock that, while held, makes current the context that was current when it was made."""

    def __init__(self, driver: Any = None) -> None:
        self._driver = driver or ctypes.CDLL("libcuda.so.1")
        self._lock = threading.RLock()
        self._context = ctypes.c_void_p()
        _check(self._driver.cuCtxGetCurrent(ctypes.pointer(self._context)))

    def __enter__(self) -> None:
        _check(self._driver.cuCtxPushCurrent_v2(self._context))
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _check(self._driver.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p())))


def _check(status: int) -> None:
    if status:
        raise PinnionError(
            f"The CUDA driver gave error {status}. A GPU does not survive a fork: load the model after it."
        )
