"""The points with which each region starts."""

from __future__ import annotations

from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.train._geometry.points import Sampler, Sobol
from pinnion.train._geometry.shapes import PointSet

from .regions import INTERIOR, Region, System, check_points


def least_points(coordinates: int) -> int:
    """For the equations, by default. A large network gets more."""
    return min(256 * 4 ** (coordinates - 1), 2048)


def read_points(points: Any, system: System) -> tuple[Sampler, np.ndarray | None]:
    """A sampler, and the equations' points if those are the user's own."""
    if isinstance(points, Sampler):
        return points, None
    if np.ndim(points) == 0:
        raise PinnionError(f"`points` must be an array, or a sampler such as train.Sobol(1000), not {points!r}.")
    return Sobol(len(own := check_points(points, INTERIOR, system))), own


def first_points(
    system: System, region: Region, sampler: Sampler, own: np.ndarray | None, random: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """As `Region.sample` gives them."""
    if region.points is not None:
        return region.points, {}
    if own is not None and region.is_interior:
        x = check_points(own[region.holds(own)], region.name, system)
        return x, region.marks(PointSet(x, np.ones(len(x)), 0 * x))
    if region.part is None:
        return sampler.draw(region.box, random, region.is_interior), {}
    points = sampler.draw_in(region.part, region.box, random, region.is_interior)
    return points.x, region.marks(points)
