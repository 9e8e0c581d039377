"""Points and weights for an integral of a solution, over its domain or a part of it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.train._geometry.parts import Part
from pinnion.train._geometry.shapes import PointSet

_MOST_POINTS, _ORDER = 2**19, 8


def quadrature(part: Part, breaks: np.ndarray, held: Mapping[int, float]) -> PointSet:
    """The shape's own rule, times Gauss's between the `breaks` of each coordinate that is not `held`."""
    size, is_cut = len(breaks), any(axis in held for axis in part.axes)
    points = PointSet(np.zeros((1, size)), np.ones(1), np.zeros((1, size)))
    if is_cut and part.is_surface:
        raise PinnionError("An integral on a boundary cannot hold one of the shape's coordinates. Use `where`.")
    if part.shape and not is_cut:
        own = part.shape.quadrature(part.name, part.is_surface)
        units = np.eye(size)[list(part.axes)]
        points = PointSet(own.x @ units, own.weights, own.normals @ units)
    free = [axis for axis in range(size) if axis not in held and (is_cut or axis not in part.axes)]
    panels = max((_MOST_POINTS / len(points.x)) ** (1 / max(len(free), 1)) / _ORDER, 2)
    panels = panels if is_cut or part.tests else min(panels, 256)
    for axis in [*free, *held]:
        places, weights = (np.array([held[axis]]), np.ones(1)) if axis in held else _gauss(breaks[axis], panels)
        x, normals = (np.repeat(array, len(places), 0) for array in (points.x, points.normals))
        x[:, axis] = np.tile(places, len(points.x))
        points = PointSet(x, np.outer(points.weights, weights).ravel(), normals)
    if not (kept := part.holds(points.x) if is_cut else part.passes(points)).any():
        raise PinnionError("The integral is over no point of the domain. Check its place and its `where`.")
    return PointSet(*(array[kept] for array in points))


def _gauss(breaks: np.ndarray, panels: float) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(_ORDER)
    ends = np.union1d(breaks, np.linspace(breaks.min(), breaks.max(), int(panels) + 1))
    halves = np.diff(ends)[:, None] / 2
    return (ends[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()
