"""Refusing a model whose rows are not independent. Rows run in tiles, so its answers would depend on the tiling."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.checks import largest_error
from pinnion.runtime.format.manifest import Array, to_stored

from .references import quick_options, rounding, sample
from .tracing import SAMPLE_ROWS


def require_independent_rows(
    function: Callable[..., Any],
    state: Mapping[str, np.ndarray],
    arrays: Sequence[Array],
    what: str,
    noisy: bool = False,
) -> None:
    """Try `function(state, *inputs)` with other neighbours and, unless each row draws its own noise, alone."""
    compiled = jax.jit(function, compiler_options=quick_options())
    inputs = [sample(array, SAMPLE_ROWS, seed) for seed, array in enumerate(arrays)]

    def run(change: Callable[[np.ndarray], np.ndarray], kept: slice) -> list[np.ndarray]:
        changed = [change(given.copy()) if array.rows else given for array, given in zip(arrays, inputs, strict=True)]
        return [to_stored(np.asarray(result)[kept]) for result in jax.tree.leaves(compiled(dict(state), *changed))]

    def scaled(rows: slice, scale: float) -> Callable[[np.ndarray], np.ndarray]:
        def change(given: np.ndarray) -> np.ndarray:
            given[rows] = given[rows] * scale if given.dtype.kind in "fc" else given[rows] == 0
            return given

        return change

    even, odd, last = slice(0, None, 2), slice(1, None, 2), slice(-1, None)
    # Both larger and smaller neighbours, for a maximum or a minimum over the rows.
    trials = [(scaled(odd, 3), even), (scaled(even, 0.01), odd), *[(lambda given: given[last], last)] * (not noisy)]
    for change, kept in trials:
        for old, new in zip(run(lambda given: given, kept), run(change, kept), strict=True):
            # Another number of rows is other code, with other rounding. The check vectors catch smaller errors.
            if old.shape != new.shape or largest_error(new, old) > rounding(old) * (1 / 16 if kept != last else 1000):
                raise PinnionError(
                    f"{what} mixes its rows: one row's result depends on the others, as under batch normalisation or "
                    "a mean over axis 0. `rows` inputs run in tiles, so declare them with export.fixed(n, ...)."
                )
