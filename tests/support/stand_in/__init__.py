"""Stand-in GPU drivers, which run real kernels on an x86-64 CPU, and are strict where a GPU might be lucky.

Each has two devices. Work is held back until the host waits for it, new memory holds NaN, the host cannot read device
memory, and threads run in several orders. A kernel's bad address or divergent barrier is explained on stderr, and then
fails every call on its device until `recover`. They say nothing about time.

Settings are environment variables, so they reach child processes too. `driver/` is the library, and `kernels/`
translates what it launches.
"""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import pytest

from ._build import CORE, NAMES, folder, home
from ._counts import Counts, Launch

__all__ = [
    "Counts",
    "Launch",
    "activate",
    "counted",
    "devices",
    "environment",
    "folder",
    "memory_limit",
    "order",
    "recover",
    "used",
]


@functools.cache
def activate() -> ctypes.CDLL:
    """Load the stand-ins, so that this process gets them when it opens a driver by name. It cannot be undone."""
    for name in NAMES:
        ctypes.CDLL(str(folder() / name))
        if not hasattr(ctypes.CDLL(name), "stand_in_finish"):
            raise OSError(f"This process has already loaded the real {name}.")
    return ctypes.CDLL(str(folder() / CORE))


def environment() -> dict[str, str]:
    """The variables that give child processes the stand-ins. A hip target runs only if it was built with them set."""
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder()), os.environ.get("LD_LIBRARY_PATH")])),
        "IREE_TOOL_PATH": str(folder()),  # for a compiler that keeps the LLVM IR
        "PINNION_CACHE": str(home()),  # which holds no module from another compiler
    }


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """Counts of the work that is queued in the block, by child processes too. They are filled in when it ends."""
    counts = Counts()
    with tempfile.NamedTemporaryFile() as log:
        with _setting("LOG", log.name):
            yield counts
        counts.read(Path(log.name).read_text())


def memory_limit(size: int) -> contextlib.AbstractContextManager[None]:
    """Give each device this many bytes in all, of which some may be in use already."""
    return _setting("MEMORY", size)


def order(name: Literal["forwards", "backwards", "shuffled"]) -> contextlib.AbstractContextManager[None]:
    """Run blocks, and their threads, in this order. Otherwise each launch draws one, from a fixed seed."""
    return _setting("ORDER", name)


def devices(count: int) -> contextlib.AbstractContextManager[None]:
    """Show only this many devices: 0, 1 or 2."""
    return _setting("DEVICES", count)


def used(maker: Literal["cuda", "hip"]) -> int:
    """The bytes that are allocated on a driver's first device."""
    function = activate().stand_in_used
    function.restype = ctypes.c_size_t
    return function(maker == "hip")


def recover() -> None:
    """Clear the error that a failed kernel left on its device."""
    activate().stand_in_recover()


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    """It holds for just the work that is queued in the block, so work is finished at both ends."""
    activate().stand_in_finish()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"STAND_IN_{name}", str(value))
        try:
            yield
        finally:
            activate().stand_in_finish()
