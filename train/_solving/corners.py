"""Corners at which two conditions ask for different values, so that the solution has no limit there.

On ordinary points a network hides a source beside such a corner, which spoils the answer everywhere. So the points
gather there geometrically, and those of the conditions stop short of those of the equations.
"""

from __future__ import annotations

import itertools

import numpy as np

from pinnion.train._optimisers.objective import POINTS
from pinnion.train._problems.regions import JetRegion, Region

from .attempt import State, Trainer

_NEAREST = {"equation": 3e-4, "condition": 1e-3}  # to a corner, as a share of each interval


def disagreeing_corners(trainer: Trainer, state: State) -> list[np.ndarray]:
    """Of a box in two coordinates."""
    formulation, linearised, found = trainer.formulation, trainer.estimator.equations.linearised, []
    scales = formulation.ansatz.at(state).scales
    for corner in map(np.array, itertools.product(*formulation.problem.box)):
        rows = []
        for region in formulation.drawn:
            if not isinstance(region, JetRegion) or region.operators != linearised.values.operators:
                continue
            if region.role == "condition" and region.place_count == 1 and _touches(region, corner):
                residuals, slopes, _ = linearised.slopes(state, region, corner[None])
                row = np.column_stack([slopes[0, 0, 0] * scales.amplitude, residuals[0]])
                rows.append(row / scales.residuals[region.name][:, None])
        if len(corner) == 2 and rows and np.isfinite(both := np.vstack(rows)).all():
            slopes, residuals = both[:, :-1], both[:, -1]
            found += [corner] * bool(np.abs(residuals - slopes @ np.linalg.lstsq(slopes, residuals)[0]).max() > 0.01)
    return found


def graded(trainer: Trainer, corners: list[np.ndarray]) -> State:
    """An untrained state, with half of the points that are near the `corners` gathered towards them."""
    state, box = dict(trainer.untrained), trainer.formulation.problem.box
    for region in trainer.formulation.drawn:
        if own := [corner for corner in corners if _touches(region, corner)]:
            name, nearest, lengths = POINTS + region.name, _NEAREST[region.role], np.ptp(region.box, axis=1)
            shares = (state[name] - region.box[:, 0]) / np.ptp(box, axis=1)
            even, rest = np.array_split(shares, 2)
            parts = [region.box[:, 0] + lengths * (nearest + (1 - 2 * nearest) * even)]
            for corner, part in zip(own, np.array_split(rest, len(own)), strict=True):
                parts.append(corner + np.sign(box.mean(1) - corner) * lengths * nearest**part * (1 - nearest))
            state[name] = np.vstack(parts)
    return state


def _touches(region: Region, corner: np.ndarray) -> bool:
    return bool((region.box == corner[:, None]).any(1).all())
