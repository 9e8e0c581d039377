"""Boxes, balls and polygons."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from pinnion.runtime import PinnionError
from pinnion.train._arguments import numbers
from pinnion.train._geometry.cutting import cut_by_level, no_longer
from pinnion.train._geometry.faceted import Faceted
from pinnion.train._geometry.shapes import Solid, checksum
from pinnion.train._geometry.simplices import Simplices, length, unit


def _point(value: Any, what: str) -> np.ndarray:
    point = numbers(value, what, real=True)
    if point.shape not in ((2,), (3,)):
        raise PinnionError(f"{what} must be two or three numbers, not {value!r:.60}. In 1-D, give an interval.")
    return point


def _text(values: np.ndarray) -> str:
    return f"({', '.join(map(_text, values))})" if np.ndim(values) else repr(float(values) + 0.0).removesuffix(".0")


class Box(Faceted):
    """A rectangle or a cuboid, from its lowest corner to its highest. `name` names its boundary and its inside."""

    def __init__(self, low: ArrayLike, high: ArrayLike, *, name: str | None = None) -> None:
        low, high = _point(low, "The low corner of a Box"), _point(high, "The high corner of a Box")
        if len(low) != len(high):
            raise PinnionError(f"The corners of a Box, {_text(low)} and {_text(high)}, must have the same dimension.")
        if (low >= high).any():
            raise PinnionError(
                f"The Box from {_text(low)} to {_text(high)} is empty. "
                "Give its lowest corner, then one that is higher in every coordinate."
            )
        points = np.array(list(itertools.product(*zip(low, high, strict=True))))
        faces = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
        sides = np.array([[0, 2], [2, 3], [3, 1], [1, 0]])
        super().__init__(points, sides if len(low) == 2 else faces[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3), name)

    def __str__(self) -> str:
        return self._call(*map(_text, self._box.T))

    def _side(self, x: np.ndarray, reach: float) -> np.ndarray:
        depth = np.full(len(x), np.inf)
        for along, (low, high) in zip(x.T, self._box, strict=True):
            depth = np.minimum(depth, np.minimum(along - low, high - along))
        return np.where(depth > reach, 1, np.where(depth > -reach, 0, -1))

    def _indicator(self) -> Callable[[jax.Array, float], jax.Array]:
        low, high = self._box.T
        return lambda x, slack: ((x >= (low - slack).astype(x.dtype)) & (x <= (high + slack).astype(x.dtype))).all()


class Ball(Solid):
    """A disc or a ball. `name` names its boundary and its inside."""

    _is_simple = False

    def __init__(self, centre: ArrayLike, radius: float, *, name: str | None = None) -> None:
        self.centre, size = _point(centre, "The centre of a Ball"), numbers(radius, "The radius of a Ball", real=True)
        if size.ndim or size <= 0:
            raise PinnionError(f"The radius of a Ball must be one positive number, not {radius!r:.60}.")
        self.radius = float(size)
        if self.radius < 1e-9 * np.abs(self.centre).max():
            raise PinnionError(f"A radius of {radius} is lost in rounding at {_text(self.centre)}. Move the origin.")
        super().__init__(self.centre[:, None] + [-self.radius, self.radius], name)

    def __str__(self) -> str:
        return self._call(_text(self.centre), _text(np.array(self.radius)))

    def _level(self, x: np.ndarray) -> np.ndarray:
        return length(x - self.centre) - self.radius

    def _side(self, x: np.ndarray, reach: float) -> np.ndarray:
        depth = -self._level(x)
        return np.where(depth > reach, 1, np.where(depth > -reach, 0, -1))

    def _skin(self, name: str | None) -> Simplices:
        if self.dimension == 2:
            ring = np.exp(2j * np.pi * np.arange(129) / 128).view(float).reshape(-1, 2)
            arms = np.stack([ring[:-1], ring[1:]], 1)
        else:
            octants = Simplices.flat(np.array([np.diag(signs) for signs in itertools.product((1.0, -1.0), repeat=3)]))
            arms = no_longer(replace(octants, radii=np.ones(8)), 0.2).corners
        facets = Simplices.flat(self.centre + self.radius * arms, self.radius)
        centres, radii = np.tile(self.centre, (len(arms), 1)), np.full(len(arms), self.radius)
        return replace(facets, normals=unit(arms.mean(1)), centres=centres, radii=radii)

    def _clear_of(self, other: Solid, gap: float) -> bool:
        if not isinstance(other, Ball):
            return super()._clear_of(other, gap)
        apart = length(self.centre - other.centre)
        return not abs(self.radius - other.radius) + gap < apart < self.radius + other.radius - gap

    def _cut(self, facets: Simplices, fineness: float, slack: float) -> Simplices:
        return cut_by_level(facets, self._level, fineness * self.radius, fineness, slack)

    def _indicator(self) -> Callable[[jax.Array, float], jax.Array]:
        return lambda x, slack: ((x - self.centre.astype(x.dtype)) ** 2).sum() <= (self.radius + slack) ** 2


class Polygon(Faceted):
    """The inside of (x, y) vertices, in order around it either way. `name` names its boundary and its inside."""

    def __init__(self, vertices: ArrayLike, *, name: str | None = None) -> None:
        import shapely

        points = numbers(vertices, "The vertices of a Polygon", real=True)
        if points.ndim != 2 or points.shape[1] != 2:
            raise PinnionError(f"The vertices of a Polygon must be (x, y) pairs, not an array of {points.shape}.")
        steps = length(points - np.roll(points, -1, 0))
        points = points[steps > 1e-12 * steps.sum()]
        if len(points) < 3 or np.linalg.matrix_rank(points - points[0]) < 2:
            raise PinnionError("The Polygon is empty. Give at least three vertices that are not on one line.")
        if not shapely.is_valid(outline := shapely.Polygon(points)):
            place = shapely.is_valid_reason(outline).partition("[")[2].rstrip("]").replace(" ", ", ")
            raise PinnionError(
                f"The Polygon crosses itself, or touches itself, at ({place}). "
                "Give its vertices in order around it, and make a hole with -."
            )
        self.vertices = points if outline.exterior.is_ccw else points[::-1]
        order = np.arange(len(points))
        super().__init__(self.vertices, np.stack([order, np.roll(order, -1)], 1), name)

    def __str__(self) -> str:
        text = _text(self.vertices)
        return self._call(text if len(text) < 80 else f"{len(self.vertices):,} vertices, {checksum(self.vertices)}")
