"""Reading the numbers that users give, or saying what is wrong with them."""

from __future__ import annotations

from numbers import Real
from typing import Any, cast

import numpy as np

from pinnion.runtime import PinnionError


def numbers(value: Any, what: str, *, real: bool = False) -> np.ndarray:
    """A finite float64 or complex128 copy of `value`."""
    try:
        array = np.array(value)
        if array.dtype.kind not in "biufcO":
            raise TypeError
        array = array.astype(complex)
    except (TypeError, ValueError):
        raise PinnionError(f"{what} must be numbers in a regular array, not {value!r:.60}.") from None
    if not np.isfinite(array).all():
        where = f", first at index {np.argwhere(~np.isfinite(array))[0].tolist()}" if array.ndim else ""
        raise PinnionError(f"There is NaN or infinity in {what[0].lower()}{what[1:]}{where}. Give finite numbers only.")
    if not (array.imag.any() or (np.iscomplexobj(value) and not real)):
        return array.real.copy()
    if real:
        raise PinnionError(f"{what} must be real, not complex.")
    return array


def count(value: Any, what: str, least: int = 1) -> int:
    """`value` as an int. It may be written as 1e5."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < np.inf or value % 1:
        raise PinnionError(f"{what} must be a whole number, at least {least}, not {value!r}.")
    return int(cast(int, value))


def keep_count(owner: object, field: str, what: str, least: int = 1) -> None:
    """Replaces a field of a frozen dataclass by its `count`."""
    object.__setattr__(owner, field, count(getattr(owner, field), what, least))


def interval(ends: Any, name: str) -> np.ndarray:
    found = numbers(ends, f"The interval of {name}", real=True)
    if found.shape != (2,):
        raise PinnionError(f"The interval of {name} must be a pair (low, high), not {ends!r}.")
    if found[0] >= found[1]:
        fault = "reversed" if found[0] > found[1] else "empty"
        raise PinnionError(f"The interval of {name}, ({found[0]:g}, {found[1]:g}), is {fault}. Give (low, high).")
    return found
