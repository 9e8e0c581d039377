"""Counting a problem's conditions against the order of its equations."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigvals
from scipy.optimize import linear_sum_assignment

from pinnion.train._problems.regions import JetRegion

from .equations import ErrorEquations
from .linearised import State


def too_few_conditions(equations: ErrorEquations, state: State, time: int | None) -> bool:
    """Along some coordinate, or where waves come in. That is no proof: a coefficient may vanish at an end."""
    system, inside, box = equations.system, equations.inside, equations.box(state)
    if not isinstance(inside, JetRegion) or inside.role != "equation":
        return False
    regions = [r for r in (*system.regions, *equations.held) if r.role == "condition"]
    faces = [(r.width, r.box, getattr(r, "place_count", 1) > 1) for r in regions]
    faces += [(1, face, False) for face in system.exact.values()]
    x = box[:, 0] + np.ptp(box, axis=1) * np.random.default_rng(0).random((16, len(box)))
    for axis in set(range(len(box))) - set(equations.ansatz.network.periodic):
        on_ends = [(width, face[axis, 0], joins) for width, face, joins in faces if not np.ptp(face[axis])]
        slopes = equations.slopes_by_order(state, x, axis)
        # The order of a system is the most that its equations reach, when each is given a field of its own.
        orders = np.where(slopes.any(1), np.arange(len(slopes))[:, None, None], -99).max(0)
        if sum(width for width, _, _ in on_ends) < orders[linear_sum_assignment(orders, maximize=True)].sum():
            return True
        if time in (None, axis) or orders.max() != 1 or inside.width != system.outputs:
            continue
        for end, whole_end, inward in zip(box[axis], system.box[axis], (1, -1), strict=True):
            on_face = np.where(np.arange(len(box)) == axis, end, x)
            across, in_time = (equations.slopes_by_order(state, on_face, along) for along in (axis, time))
            if len(in_time) == 2 and np.isfinite([across[1], in_time[1]]).all():
                speeds = np.array([eigvals(*pair).real for pair in zip(across[1], in_time[1], strict=True)])
                entering = np.isfinite(speeds) & (inward * speeds > 0.01 * np.ptp(box[axis]) / np.ptp(system.box[time]))
                if sum(width for width, at, joins in on_ends if joins or at == whole_end) < entering.sum(1).min():
                    return True
    return False
