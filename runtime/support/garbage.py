"""Python's collector of cycles, which takes a fifth of the time of importing JAX and SymPy, and of tracing."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_SELDOM = 1_000_000  # new objects between two collections


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """For work that makes many small objects, and keeps most of them."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _SELDOM:
        yield
        return
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What an import makes is there to stay, so it goes straight to the oldest generation."""
    with seldom_collected():
        yield
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
