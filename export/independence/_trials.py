"""Looks for mixing by trying values, where the proof cannot decide."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from pinnion.export._trace.samples import sample
from pinnion.export.program.inputs import SAMPLE_ROWS
from pinnion.export.program.jaxprs import nested, quick_options
from pinnion.runtime.format.checks import largest_error, rounding
from pinnion.runtime.format.manifest import Array, to_stored

_MAGNITUDES = [sign * 10.0**power for power in (0, 1, -1, 2, -2, 3, -3, 4, 5, 6, -6, 9, -9) for sign in (1, -1)]


def shows_mixing(
    function: Callable[..., Any], state: Mapping[str, np.ndarray], arrays: Sequence[Array], noisy: bool
) -> bool:
    """Tries each row with other neighbours and, unless each draws its own noise, alone."""
    compiled, random = jax.jit(function, compiler_options=quick_options()), np.random.default_rng(0)
    inputs = [sample(array, SAMPLE_ROWS, seed) for seed, array in enumerate(arrays)]

    def run(weights: Mapping[str, np.ndarray], size: float, change: Callable[[np.ndarray], np.ndarray]) -> list[Any]:
        given = [
            change(_times(x, slice(None), size)) if array.rows else x for array, x in zip(arrays, inputs, strict=True)
        ]
        return [to_stored(np.asarray(result)) for result in jax.tree.leaves(compiled(dict(weights), *given))]

    def differs(weights: Mapping[str, np.ndarray], size: float) -> bool:
        before, half = run(weights, size, lambda x: x), random.permutation(SAMPLE_ROWS) % 2 == 0
        # Both larger and smaller neighbours, for a maximum or a minimum over the rows.
        for kept, factor in (half, 3), (~half, 0.01):
            for old, new in zip(before, run(weights, size, partial(_times, rows=~kept, factor=factor)), strict=True):
                old, new = old[kept], new[kept]
                if size != 1:  # out of its range, a neighbour's overflow can pass even a mask of zeros
                    old, new = (each[np.isfinite(old) & np.isfinite(new)] for each in (old, new))
                if largest_error(new, old) > rounding(old) / 16:
                    return True
        if noisy or size != 1:
            return False
        # Another number of rows is other code, with other rounding. The check vectors catch smaller errors.
        alone = [run(weights, 1, itemgetter([row])) for row in range(SAMPLE_ROWS)]
        together = map(np.concatenate, zip(*alone, strict=True))
        return any(largest_error(new, old) > 1000 * rounding(old) for old, new in zip(before, together, strict=True))

    jaxprs = nested(compiled.trace(dict(state), *inputs).jaxpr)
    if any(eqn.primitive.name == "while" for jaxpr, _ in jaxprs for eqn in jaxpr.eqns):
        return differs(state, 1)  # on other values it may never end
    moved = {
        name: (array + random.normal(0, 0.1, array.shape)).astype(array.dtype)
        for name, array in state.items()
        if array.dtype.kind in "fc"
    }
    return any(differs(weights, size) for size in _MAGNITUDES for weights in (state, {**state, **moved}))


def _times(array: np.ndarray, rows: slice | np.ndarray, factor: float) -> np.ndarray:
    array = array.copy()
    if array.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            array[rows] *= factor
    elif factor != 1:
        array[rows] = array[rows] == 0
    return array
