"""Declaring a program's inputs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import DTYPES, Array, Extent
from pinnion.runtime.support.memory import require_memory

SAMPLE_ROWS = 13  # the distinct rows of a check vector

_KEYWORDS = ("out", "comm")  # of the runtime's calls, which also take inputs by name


def rows(*shape: int, dtype: Any = "float32") -> Array:
    """An input with any number of independent rows, chosen at each call. `shape` is that of one row."""
    return _declare(shape, dtype, True)


def fixed(*shape: int, dtype: Any = "float32") -> Array:
    """An input of exactly this shape, such as a time step or a batch of images."""
    return _declare(shape, dtype, False)


def grid(*shape: int | None, dtype: Any = "float32") -> Array:
    """Like `fixed`, but each None is a size chosen at the call, as in `grid(1, 3, None, None)`.

    The model must be local: each output depends on the inputs near it, in the same way at every place but the edges.
    """
    dims = [dim for dim, size in enumerate(shape) if size is None]
    array = _declare(tuple(1 if size is None else size for size in shape), dtype, False)
    return replace(array, extents=tuple(Extent(dim, axis) for axis, dim in enumerate(dims)))


def declared(inputs: Mapping[str, Array] | None, what: str = "inputs") -> dict[str, Array]:
    """The user's `inputs`, checked."""
    if not isinstance(inputs, Mapping) or not all(isinstance(array, Array) for array in inputs.values()):
        raise PinnionError(f"{what} must be a dict such as {{'x': export.rows(3)}}, not {inputs!r}.")
    for name in inputs:
        check_name(name, "input")
        if name in _KEYWORDS:
            raise PinnionError(
                f"An input cannot be named '{name}', which is a keyword of the runtime's calls. Rename it."
            )
    need = sum(map(_sample_bytes, inputs.values()))
    given = ", ".join(f"{name}: {array}" for name, array in inputs.items())
    remedy = "Make them smaller. export.rows takes the shape of one row: the number of rows is chosen at each call"
    require_memory(need, f"Checking the {what} ({given})", remedy)
    return dict(inputs)


def _sample_bytes(array: Array) -> int:
    """What it takes to draw a check vector: as int64, or as pairs of float64, and then in its own dtype."""
    dtype = np.dtype(array.dtype)
    return math.prod(array.full_shape(SAMPLE_ROWS)) * ((16 if dtype.kind in "fc" else 8) + dtype.itemsize)


def conformed(examples: Mapping[str, Any] | None, inputs: Mapping[str, Array]) -> dict[str, np.ndarray]:
    """The user's `examples`, checked, and in the inputs' dtypes."""
    if not isinstance(examples, Mapping | None) or not (examples or {}).keys() <= inputs.keys():
        given = f"one of {list(examples)}" if isinstance(examples, Mapping) else type(examples).__name__
        raise PinnionError(f"`examples` must be a dict of arrays for any of {', '.join(inputs)}, not {given}.")
    found = {}
    for name, values in (examples or {}).items():
        array, wanted = inputs[name], np.dtype(inputs[name].dtype)
        try:
            values = np.asarray(values)
            with np.errstate(all="ignore"):
                found[name] = values.astype(wanted, casting="same_kind" if wanted.kind in "fc" else "unsafe")
            chosen = {extent.dim for extent in array.extents}
            shape = tuple(1 if dim in chosen else size for dim, size in enumerate(values.shape))
            fits = values.size and shape == array.full_shape(len(values) if values.ndim else 0)
        except (TypeError, ValueError):
            raise PinnionError(f"The examples of '{name}' are not an array of {wanted}. Give {array}.") from None
        if not fits:
            raise PinnionError(f"The examples of '{name}' have shape {values.shape}. Give {array}.")
        if (np.isinf(found[name]) > np.isinf(values) if wanted.kind in "fc" else found[name] != values).any():
            raise PinnionError(f"The examples of '{name}' have values that {wanted} cannot hold. Correct them.")
    counts = {name: len(values) for name, values in found.items() if inputs[name].rows}
    if len(set(counts.values())) > 1:
        raise PinnionError(f"The examples have different numbers of rows: {counts}. Give each input the same rows.")
    return found


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not name or "/" in name or not name.isprintable():
        raise PinnionError(f"{name!r} cannot name an {what}. Use printable text with no '/'.")


def _declare(shape: tuple[int, ...], dtype: Any, has_rows: bool) -> Array:
    if not all(isinstance(size, numbers.Integral) and size > 0 for size in shape):
        raise PinnionError(f"A shape is whole numbers above zero, as in rows(60, 10), not {shape!r}.")
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in DTYPES:
        raise PinnionError(f"An input cannot have the dtype {dtype!r}. Use one of {', '.join(DTYPES)}.")
    return Array(tuple(map(int, shape)), name, has_rows)
