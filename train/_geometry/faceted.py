"""Solids that are bounded by segments or by triangles."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.train._geometry.cutting import cut_by_facets, cut_by_level
from pinnion.train._geometry.shapes import Solid
from pinnion.train._geometry.simplices import Simplices, areas, length, unit
from pinnion.train._geometry.topology import components, neighbours

MOST_FACETS = 20_000  # of a region that a program tests its points against


def extra(module: str, need: str = "Mesh needs meshio and libigl") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PinnionError(f"{need} ({error}). In pinnion's checkout, run: pip install '.[mesh]'") from None


def detailed(points: np.ndarray, numbers: np.ndarray) -> Simplices:
    """Facets. The detail of each flat face is its width over the turn at its rim, which is a curve's radius."""
    facets, d = Simplices.flat(points[numbers]), points.shape[1]
    first, second = neighbours(numbers)
    turns = 2 * np.arcsin(np.minimum(length(facets.normals[first // d] - facets.normals[second // d]) / 2, 1))
    faces = components(len(facets), first[turns < 1e-4] // d, second[turns < 1e-4] // d)
    if d == 3:
        turns *= length(facets.corners - np.roll(facets.corners, -1, 1)).ravel()[first]
    rims = sum(np.bincount(faces[side // d], turns / 2, faces.max() + 1) for side in (first, second))
    details = (d - 1) * np.bincount(faces, facets.measures()) / np.maximum(rims, 1e-30)
    return Simplices.flat(facets.corners, details[faces])


class Faceted(Solid):
    """The inside of closed facets, which are numbers of points, anticlockwise from outside."""

    def __init__(self, points: np.ndarray, facets: np.ndarray, name: str | None) -> None:
        facets = facets[length(areas(points[facets])) > 0]
        used, numbers = np.unique(facets, return_inverse=True)
        self._vertices, self._numbers = points[used], numbers.reshape(facets.shape)
        super().__init__(np.stack([self._vertices.min(0), self._vertices.max(0)], 1), name)
        self._is_simple = self.dimension == 2 or len(facets) <= 100

    @functools.cached_property
    def _outside(self) -> Simplices:
        return detailed(self._vertices, self._numbers)

    def _skin(self, name: str | None) -> Simplices:
        return self._outside

    def _landmarks(self) -> np.ndarray:
        return self._vertices

    def _cut(self, facets: Simplices, fineness: float, slack: float) -> Simplices:
        return cut_by_facets(facets, self._outside, fineness, slack)

    def _carve(self, cells: Simplices, fineness: float, slack: float) -> Simplices:
        if self._is_simple:
            return self._cut(cells, fineness, slack)
        step = fineness * min(self._size / 2, 4 * self._measure() / self._outside.measures().sum() + self._size / 8)
        return cut_by_level(cells, lambda x: self._distance(x) * -self._side(x, 0), step, fineness, slack)

    def _side(self, x: np.ndarray, reach: float) -> np.ndarray:
        side = np.full(len(x), -1)
        close = ((x >= self._box[:, 0] - reach) & (x <= self._box[:, 1] + reach)).all(1)
        if close.any():
            side[close] = (self._side_in_plane if self.dimension == 2 else self._side_in_space)(x[close], reach)
        return side

    @functools.cached_property
    def _polygons(self) -> tuple[Any, Any]:
        import shapely

        facets = self._outside
        lines = shapely.linestrings(facets.corners)
        faces = shapely.get_parts(shapely.polygonize(lines))
        behind = facets.corners.mean(1) - 1e-6 * facets.edges() * facets.normals
        filled = np.unique(shapely.STRtree(shapely.points(behind)).query(faces, "contains")[0])
        return shapely.multipolygons(faces[filled]), shapely.multilinestrings(lines)

    def _side_in_plane(self, x: np.ndarray, reach: float) -> np.ndarray:
        import shapely

        area, outline = self._polygons
        shapely.prepare([area, outline])
        side = np.where(shapely.contains_xy(area, *x.T), 1, -1)
        return side * ~shapely.dwithin(outline, shapely.points(x), reach) if reach else side

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        """libigl's tolerances are absolute, so it is given a shape of one large size."""
        return np.ascontiguousarray((x - self._box.mean(1)) * (1e6 / self._size))

    @functools.cached_property
    def _tree(self) -> tuple[Any, np.ndarray, np.ndarray]:
        tree, vertices = extra("igl").AABB(), self._scaled(self._vertices)
        tree.init(vertices, self._numbers)
        return tree, vertices, self._numbers

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tree"}

    def _distance(self, x: np.ndarray) -> np.ndarray:
        tree, *surface = self._tree
        return np.sqrt(tree.squared_distance(*surface, self._scaled(x))[0]) * self._size / 1e6 if len(x) else x[:, 0]

    def _side_in_space(self, x: np.ndarray, reach: float) -> np.ndarray:
        """A ray from inside first meets a facet from behind. Its direction is one that no mesh lines up with."""
        tree, *surface = self._tree
        ray = unit(np.array([1, 2**0.5 / 13, np.pi / 47]))
        hit = tree.intersect_ray_first(*surface, self._scaled(x), np.tile(ray, (len(x), 1)))[0]
        side = np.where((hit >= 0) & (self._outside.normals[hit] @ ray > 0), 1, -1)
        return side * (self._distance(x) > reach) if reach else side

    def _indicator(self) -> Callable[[jax.Array, float], jax.Array]:
        corners, normals = self._outside.corners, self._outside.normals
        if len(corners) > MOST_FACETS:
            raise PinnionError(
                f"A region of {self} has {len(corners):,} facets on its boundary, and a program can test its points "
                f"against {MOST_FACETS:,}. Use a coarser mesh, or make the region of a Box, Ball or Polygon."
            )
        sides = np.roll(corners, -1, 1) - corners
        inward = unit(sides if self.dimension == 2 else np.cross(normals[:, None], sides))
        middles, doubled = corners.mean(1), 2 * areas(corners)
        reach = length(corners - middles[:, None]).max(1)

        def indicator(x: jax.Array, slack: float) -> jax.Array:
            def inner(a: Any, b: Any) -> jax.Array:
                return (jnp.asarray(a, x.dtype) * jnp.asarray(b, x.dtype)).sum(-1)

            arms = [jnp.asarray(corners[:, i], x.dtype) - x for i in range(self.dimension)]
            height, centre = inner(arms[0], normals), sum(arms) / self.dimension
            touches = (jnp.abs(height) <= slack) & (jnp.sqrt(inner(centre, centre)) <= reach.astype(x.dtype) + slack)
            for i, arm in enumerate(arms):
                touches &= inner(arm, inward[:, i]) <= slack
            # The angles that the facets subtend, halved in 3-D, sum to 2π from inside and to 0 from outside.
            rays = [arm / self._size for arm in arms]
            sine = height / self._size * (length(doubled) / self._size ** (self.dimension - 1)).astype(x.dtype)
            if self.dimension == 2:
                sine, cosine = sine / 2, inner(*rays)
            else:
                a, b, c = rays
                p, q, r = (jnp.sqrt(inner(ray, ray)) for ray in rays)
                cosine = p * q * r + inner(a, b) * r + inner(b, c) * p + inner(c, a) * q
            return (jnp.arctan2(sine, cosine) + 4 * np.pi * touches.astype(x.dtype)).sum() > np.pi

        return indicator
