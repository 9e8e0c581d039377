"""Finding where a source or a coefficient is sharp. A short pulse can lie between all the points of training."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pinnion.train._problems.regions import Region, uniform

_COARSEST = 7  # what varies smoothly over 2^-7 of an interval is seen anyway
_FINEST, _FINEST_OF_SEVERAL, _LINES = 18, 13, 16


def sharp_places(function: Callable[[np.ndarray], np.ndarray], region: Region, axis: int) -> np.ndarray:
    """Places along `axis` that close in on each jump or spike of a `function` of points, the weightiest first."""
    box = region.box
    is_line = np.count_nonzero(np.ptp(box, axis=1)) == 1
    n = 2 ** (_FINEST if is_line else _FINEST_OF_SEVERAL)
    places = box[axis, 0] + np.ptp(box[axis]) * (np.arange(n) + 0.5) / n
    x = np.repeat(uniform(np.random.default_rng(0), box, 1 if is_line else _LINES)[None], n, 0)
    x[..., axis] = places[:, None]
    values = function(x.reshape(-1, len(box))).reshape(n, -1)
    inside = region.holds(x.reshape(-1, len(box))).reshape(n, -1) if region.part else np.ones(values.shape, bool)
    values = np.where(np.isfinite(values) & inside, values, 0)
    usual = np.quantile(values[::61], [0.1, 0.9], axis=0)
    least = 0.01 * np.ptp(usual, axis=0) + 1e3 * np.finfo(values.dtype).eps * np.abs(values).max(0)
    weights, ranges = np.zeros(n), np.ptp(values, axis=0) + least + 1e-30
    for step in 2 ** np.arange(int(np.log2(n)) - _COARSEST):
        # How far each point is from the cubic through its neighbours. Whatever lies between them shows at a finer step.
        bends = np.abs(np.diff(values[::step], 4, axis=0)) / 6
        bends *= sliding_window_view(inside[::step], 5, 0).all(-1) if region.part else 1
        own = weights[::step][2:-2]
        np.maximum(own, step * np.where(bends > least, bends / ranges, 0).max(1), out=own)
    return places[np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]]
