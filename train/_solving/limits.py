"""Refusing a formulation that cannot fit in memory, before its weights or its points are made."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from pinnion.runtime.support.memory import STATE_COPIES, require_memory
from pinnion.train._arguments import count
from pinnion.train._geometry.points import Sampler, Sobol
from pinnion.train._optimisers.gauss_newton import GaussNewton
from pinnion.train._optimisers.methods import Method
from pinnion.train._problems.regions import Region, System

_SLOW_STEP = 3e11  # multiplications: some seconds of a core, and a build takes about ten steps


def require_room(
    problem: System, weights: int, points: Any, methods: Sequence[Method], dtype: np.dtype, batch: int | None
) -> None:
    """`points` is a sampler, or the user's own."""

    def size(region: Region) -> int:
        if region.points is not None:
            return len(region.points)
        sampler = points if isinstance(points, Sampler) else Sobol(max([*np.shape(points)[:1], 1]))
        return sampler.size(region.box, region.is_interior, region.part)

    sizes = {region: size(region) for region in problem.regions}
    total = sum(sizes.values())
    most = total if batch is None else count(batch, "`batch`")
    residuals = sum(min(n, most) * region.width for region, n in sizes.items())
    of_points, of_weights = (STATE_COPIES * dtype.itemsize * n for n in (total * len(problem.box), weights))
    if of_points > of_weights:
        what, remedy = f"{total:,} points", "Use fewer: under Optax, train.Random(n) draws n new ones at every step"
    else:
        what, remedy = f"a network of {weights:,} weights", "Make it narrower or shallower"
    require_memory(of_points + of_weights, f"Training with {what}", remedy)
    for method in methods:
        require_memory(
            of_points + of_weights + dtype.itemsize * method._least_numbers(weights, residuals),
            f"{type(method).__name__} on {weights:,} weights and {residuals:,} residuals",
            method._to_save_memory,
        )
    work = weights * residuals * min(weights, residuals)
    if work > _SLOW_STEP and any(isinstance(method, GaussNewton) for method in methods):
        warnings.warn(
            f"A Gauss-Newton step on {weights:,} weights and {residuals:,} residuals is {work:.0e} multiplications, "
            "so building and training will be slow. Use fewer points, `batch`, a smaller network, or Adam.",
            stacklevel=4,
        )
