"""How much an ODE magnifies a small change. Least squares loses sight of one that grows too much."""

from __future__ import annotations

import numpy as np
from scipy.linalg import expm

from .equations import ErrorEquations
from .linearised import State

_STEPS, _MOST_VARIABLES = 64, 32


def magnifies(equations: ErrorEquations, state: State, factor: float) -> bool:
    """By more than `factor`, between any two times. False for a large system, or one with algebraic equations."""
    ((low, high),) = equations.box(state)
    step, outputs = (high - low) / _STEPS, equations.system.outputs
    *lower, highest = equations.slopes_by_order(state, low + step * (np.arange(_STEPS)[:, None] + 0.5), 0)
    size = len(lower) * outputs
    if size > _MOST_VARIABLES or highest.shape[1] != outputs or not np.all(np.linalg.slogdet(highest).sign):
        return False
    rates = np.tile(np.eye(size, k=outputs), (_STEPS, 1, 1))  # of the values and their lower derivatives
    rates[:, -outputs:] = -np.linalg.solve(highest, np.concatenate(lower, -1))
    so_far = np.eye(size)
    for flow in expm(step * rates):
        so_far = flow @ so_far
        growth = np.abs(np.linalg.eigvals(so_far)).max() if np.isfinite(so_far).all() else np.inf
        if growth > factor:
            return True
        so_far = so_far if growth > 1 else np.eye(size)
    return False
