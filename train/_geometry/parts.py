"""The part of a box in which a term holds: in a shape or on its boundary, on an interface, or where a test passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.stats import qmc

from pinnion.runtime import PinnionError

from .shapes import PointSet, Shape

Test = Callable[[PointSet], np.ndarray]

_MOST_TRIED = 2**18
_CORNER_REACH = 0.25  # of the shape's size


class EmptyPart(PinnionError):
    """No point of a part could be found."""


@dataclass(frozen=True, eq=False)
class Part:
    """Its points have every coordinate of the box, and so have their normals."""

    shape: Shape | None = None
    axes: tuple[int, ...] = ()  # the shape's, among the coordinates
    kind: Literal["inside", "boundary", "edge"] = "inside"
    name: str | None = None  # of one of the shape's regions or boundaries
    onto: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None  # to a surface: the points, and its normals
    tests: tuple[Test, ...] = ()
    bound: frozenset[int] = frozenset()  # the other coordinates that `onto` and the `tests` look at

    @property
    def is_surface(self) -> bool:
        return self.kind != "inside" or self.onto is not None

    @property
    def tied(self) -> list[int]:
        """The coordinates along which it is not the whole of its box."""
        return sorted({*self.axes, *self.bound})

    def where(self, test: Test, axes: frozenset[int]) -> Part:
        return replace(self, tests=(*self.tests, test), bound=self.bound | axes)

    def holds(self, x: np.ndarray) -> np.ndarray:
        """Which of the points `x` are in it. For a surface, that is in the shape."""
        region = self.name if self.kind == "inside" else None
        inside = self.shape.contains(x[:, self.axes], region) if self.shape else np.ones(len(x), bool)
        return inside if self.is_surface else inside & self.passes(PointSet(x, np.ones(len(x)), 0 * x))

    def passes(self, points: PointSet) -> np.ndarray:
        return np.all([np.ones(len(points.x), bool), *(test(points) for test in self.tests)], 0)

    def sample(self, box: np.ndarray, n: int, random: np.random.Generator, gathered: bool = False) -> PointSet:
        """`n` points, of which any first few are evenly spread too."""
        tried = n
        while True:
            points, kept = self._candidates(box, tried, random, gathered)
            if (found := len(kept)) >= n or tried >= max(_MOST_TRIED, 16 * n) or not len(points.x):
                break
            tried = math.ceil(tried * min(16, 1.2 * n / max(found, 1)))
        if not found:
            raise EmptyPart("A term holds nowhere in the domain.")
        x, weights, normals = (array[np.resize(kept, n)] for array in points)
        return PointSet(x, weights * (points.weights[kept].sum() / weights.sum()), normals)

    def emphasis(self, x: np.ndarray, order: int) -> np.ndarray:
        """What the residuals of an equation of this order are multiplied by.

        At a re-entrant corner the solution's derivatives have no bound, and neither has the plain residual's norm.
        """
        if self.shape is None:
            return np.ones(len(x))
        reach = _CORNER_REACH * np.ptp(self.shape.bounds, axis=1).max()
        return np.minimum(self.shape.clearance(x[:, self.axes]) / reach, 1) ** order

    def _candidates(
        self, box: np.ndarray, n: int, random: np.random.Generator, gathered: bool
    ) -> tuple[PointSet, np.ndarray]:
        """Points, and the indices of those that are in it."""
        lengths = np.ptp(box, axis=1)
        is_cut = self.shape is None or not lengths[list(self.axes)].all()
        free = [axis for axis in np.flatnonzero(lengths) if is_cut or axis not in self.axes]
        own = None if is_cut else self._of_shape(n, random, gathered)
        n = len(own.x) if own else n
        x, normals = np.tile(box[:, 0], (n, 1)), np.zeros((n, len(box)))
        if free and n:
            shares = qmc.Sobol(len(free), seed=random).random_base2(math.ceil(math.log2(n)))[:n]
            # In their own order they would be correlated with the shape's.
            x[:, free] += lengths[free] * (random.permutation(shares) if own else shares)
        if own:
            x[:, self.axes], normals[:, self.axes] = own.x, own.normals
        x, normals = self.onto(x) if self.onto else (x, normals)
        points = PointSet(x, np.prod(lengths[free]) * (own.weights if own else np.full(n, 1 / n)), normals)
        slack = 1e-9 * lengths
        kept = ((box[:, 0] - slack <= x) & (x <= box[:, 1] + slack)).all(1)
        if self.shape and (is_cut or self.onto):
            kept[kept] = self.shape.contains(x[kept][:, self.axes], self.name if self.kind == "inside" else None)
        return points, np.flatnonzero(kept & self.passes(points))

    def _of_shape(self, n: int, random: np.random.Generator, gathered: bool) -> PointSet:
        assert self.shape is not None
        if self.kind == "inside":
            return self.shape.interior(n, random, self.name, gathered)
        if self.kind == "boundary":
            return self.shape.boundary(self.name, n, random, gathered)
        assert self.name is not None
        return self.shape.edge(self.name, n, random)
