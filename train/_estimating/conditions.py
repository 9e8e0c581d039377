"""Counting a problem's conditions against the order of its equations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import eigvals
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from pinnion.train._problems.regions import JetRegion

from .equations import ErrorEquations
from .linearised import State

_DENSE = 2**14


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
        orders, order = _orders(equations, state, x, axis)
        if sum(width for width, _, _ in on_ends) < order:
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


def bare_place(equations: ErrorEquations, state: State) -> tuple[float, ...]:
    """A point of a shape's boundary with fewer conditions than half the equations' order: the one furthest in, if any.

    What a bare hole lets in has no bound inside the hole, so no smooth basis shows it as a null space.
    """
    system, random = equations.system, np.random.default_rng(0)
    if (
        not (part := system.part)
        or not part.shape
        or system.exact
        or equations.held
        or not equations.inside.is_interior
    ):
        return ()
    x, axes = equations.inside.uniform(random, 16), list(part.axes)
    needed = min(_orders(equations, state, x, axis)[1] for axis in axes) // 2
    boundary = replace(part, kind="boundary").sample(system.box, _DENSE // 4, random, gathered=True).x
    reach, counts = np.ptp(part.shape.bounds, axis=1).max() / (100 if len(axes) == 2 else 20), np.zeros(len(boundary))
    for region in system.regions:
        is_surface = region.part and (region.part.is_surface or not np.ptp(region.box[axes], axis=1).all())
        if isinstance(region, JetRegion) and region.role != "observation" and is_surface:
            own = region.sample(random, _DENSE, gathered=True)[0]
            places = own if region.finer else np.concatenate(region.places(own))
            counts += region.width * (KDTree(places[:, axes]).query(boundary[:, axes])[0] < reach)
    bare = boundary[counts < needed][:, axes]
    from_faces = np.abs(bare[..., None] - part.shape.bounds).min((1, 2), initial=np.inf)
    return tuple(bare[from_faces.argmax()]) if len(bare) else ()


def _orders(equations: ErrorEquations, state: State, x: np.ndarray, axis: int) -> tuple[np.ndarray, int]:
    """Of each equation in each output; and the most that they reach together, when each has an output of its own."""
    slopes = equations.slopes_by_order(state, x, axis)
    orders = np.where(slopes.any(1), np.arange(len(slopes))[:, None, None], -99).max(0)
    return orders, orders[linear_sum_assignment(orders, maximize=True)].sum()
