"""Shapes and their joins.

A shape is a tree of solids that can tell which side of them a point is on. Its boundary is their facets, cut by each
other, less the pieces that have the shape on both sides or on neither. All else follows from those two things.
"""

from __future__ import annotations

import abc
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from pinnion.runtime import PinnionError
from pinnion.train._geometry import features, moments, spreading
from pinnion.train._geometry.cutting import no_longer
from pinnion.train._geometry.simplices import PointSet, Simplices, box_cells, dot, unit

__all__ = ["PointSet", "Shape", "Solid"]

_Result = TypeVar("_Result")


def _kept(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a method's results for as long as its shape lives."""

    @functools.wraps(method)
    def keeping(self: Shape, *arguments: Any) -> _Result:
        results, key = vars(self).setdefault("_results", {}), (method.__name__, *arguments)
        if key not in results:
            results[key] = method(self, *arguments)
        return results[key]

    return keeping


class Shape(abc.ABC):
    """A part of the plane or of space. `a | b` is in either, `a & b` in both, and `a - b` in the first only."""

    dimension: int
    boundaries: tuple[str, ...]
    regions: tuple[str, ...]
    _box: np.ndarray  # holds the shape, maybe loosely

    @property
    @abc.abstractmethod
    def _solids(self) -> tuple[Solid, ...]: ...

    @abc.abstractmethod
    def _side(self, x: np.ndarray, reach: float) -> np.ndarray:
        """1 inside and -1 outside, or 0 where the boundary may be within `reach`."""

    def _host(self) -> Solid | None:
        """A solid that holds the whole shape and has cells of its own."""
        return None

    def __or__(self, other: Shape) -> Shape:
        return _Join("|", self, other) if isinstance(other, Shape) else NotImplemented

    def __and__(self, other: Shape) -> Shape:
        return _Join("&", self, other) if isinstance(other, Shape) else NotImplemented

    def __sub__(self, other: Shape) -> Shape:
        return _Join("-", self, other) if isinstance(other, Shape) else NotImplemented

    def __add__(self, other: object) -> Shape:
        raise PinnionError("Shapes are not added. Write their union as a | b.")

    def __repr__(self) -> str:
        return str(self)

    @abc.abstractmethod
    def __str__(self) -> str: ...

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """The lowest and highest of each coordinate, as (d, 2)."""
        if isinstance(self, Solid):
            return self._box
        facets = self._facets(None)
        x = facets.project(facets.corners).reshape(-1, self.dimension)
        found = np.stack([x.min(0), x.max(0)], 1)
        # A cut along a sphere can miss a flat side slightly.
        exact = np.vstack([solid._landmarks() for solid in self._solids]).T
        nearest = np.take_along_axis(exact, np.abs(exact[:, None] - found[..., None]).argmin(2), 1)
        return np.where(np.abs(nearest - found) < 1e-5 * np.ptp(found, axis=1, keepdims=True), nearest, found)

    def contains(self, x: np.ndarray, region: str | None = None) -> np.ndarray:
        """Whether each of the (n, d) points is in the shape or region, or within 1e-6 of its size from it."""
        x = self._points(x)
        shape, slack = self._region(region), self._slack
        found = ((x >= shape._box[:, 0] - slack) & (x <= shape._box[:, 1] + slack)).all(1)
        rest = np.flatnonzero(found)
        rest = rest[~shape._inside(x[rest])]
        found[rest] = False
        rest = rest[shape._side(x[rest], slack) == 0]
        found[rest] = True
        # Where the faces of two solids meet, there may be nothing on either side.
        rest = rest[sum(solid._side(x[rest], slack) == 0 for solid in shape._solids) > 1]
        directions = 2 * unit(qmc.Halton(self.dimension, scramble=False).random(257)[1:] - 0.4999)
        for offset in [*directions, *directions[:16] / 1e2, *directions[:16] / 1e4]:  # the short ones find a cusp
            if len(rest):
                rest = rest[~shape._inside(x[rest] + slack * offset)]
        found[rest] = False
        return found

    def interior(
        self, n: int, random: np.random.Generator, region: str | None = None, gathered: bool = False
    ) -> PointSet:
        """`n` points inside the shape or a region. If `gathered`, every other one is near a corner or small feature."""
        shape = self._region(region)
        closer = shape._closer() if gathered else []
        return spreading.in_covers(shape._cover(), closer, shape._inside, shape._measure(), n, random)

    def boundary(self, name: str | None, n: int, random: np.random.Generator, gathered: bool = False) -> PointSet:
        """`n` points on what the joins leave of a named boundary, or of all, with normals out of the shape."""
        facets, density = self._graded(name) if gathered else (self._facets(name), None)
        return spreading.on_facets(facets, density, n, random)

    def edge(self, region: str, n: int, random: np.random.Generator) -> PointSet:
        """`n` points where a region meets the rest of the shape, if it does, with normals out of the region."""
        self._region(region)
        facets = self._interface(region)
        return spreading.on_facets(facets, None, n, random) if len(facets) else facets.middles()

    def indicator(self, region: str) -> Callable[[jax.Array], jax.Array]:
        """A JAX function that tells whether one point of the shape is in a region, or on its boundary."""
        if self._region(region) is self:
            return lambda x: jnp.asarray(True)
        tests = [solid._indicator() for solid in self._named(region)._solids]

        def indicator(x: jax.Array) -> jax.Array:
            slack = self._slack + 2 * float(jnp.finfo(x.dtype).eps) * float(np.abs(self.bounds).max())
            return functools.reduce(operator.or_, [test(x, slack) for test in tests])

        return indicator

    def clearance(self, x: np.ndarray) -> np.ndarray:
        """The distance to the nearest re-entrant corner or edge; infinite if there is none."""
        return self._corners().distance(self._points(x))

    def quadrature(self, name: str | None = None, boundary: bool = False) -> PointSet:
        """A fixed rule over the shape or a region, or over a named boundary or all of it."""
        return self._boundary_rule(name) if boundary else self._region(name)._rule()

    def cells(self) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
        """Points, and blocks of cells that fill the shape, as meshio has them."""
        corners = self._filling(*((1 / 60, 8000) if self.dimension == 2 else (1 / 7, 8000)))[0].corners
        mirrored = np.linalg.det(corners[:, 1:] - corners[:, :1]) < 0
        corners[mirrored, :2] = corners[mirrored, 1::-1]
        points, cells = merged(corners.reshape(-1, self.dimension))
        return points, [("triangle" if self.dimension == 2 else "tetra", cells.reshape(len(corners), -1))]

    def _points(self, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x, float)
        if x.ndim != 2 or x.shape[1] != self.dimension:
            raise PinnionError(f"Points of {self} must have the shape (n, {self.dimension}), not {x.shape}.")
        return x

    @property
    def _size(self) -> float:
        return float(np.ptp(self.bounds, axis=1).max())

    @property
    def _slack(self) -> float:
        return 1e-6 * self._size

    @property
    def _gap(self) -> float:
        """Faces that are closer than this coincide."""
        return float(
            (1e-10 if self.dimension == 2 else 1e-8) * np.ptp(self._box, axis=1).max() + 1e-14 * np.abs(self._box).max()
        )

    def _inside(self, x: np.ndarray) -> np.ndarray:
        return self._side(x, 0) > 0

    def _check(self, name: str, kind: str, known: Sequence[str]) -> None:
        if name not in known:
            remedy = f"Choose from {', '.join(map(repr, known))}" if known else "Give one of its parts that name"
            raise PinnionError(f"There is no {kind} named {name!r} in {self}. {remedy}.")

    @_kept
    def _named(self, region: str) -> Shape:
        """All that has a region's name, in the shape or not."""
        return functools.reduce(operator.or_, [s._part(region) for s in self._solids if region in s.regions])

    @_kept
    def _region(self, name: str | None) -> Shape:
        if name is None:
            return self
        self._check(name, "region", self.regions)
        self._facets(None)
        shape = self._named(name) if isinstance(self, Solid) else self._named(name) & self
        if not len(shape._surviving(None)):
            raise PinnionError(
                f"The region {name!r} is empty: none of it lies in {self}. To keep it as a region, join it with |."
            )
        return shape

    def _fineness(self, *solids: Solid) -> float:
        """The length of the edges along which a ball is cut, over its radius. It is less for a huge ball."""
        size = np.ptp(self._box, axis=1).max() or 1.0
        largest = max([size, *(solid._size for solid in solids if not solid._is_simple)])
        return 1e-4 if self.dimension == 2 else 1 / (200 * min(largest / size, 100) ** 0.5)

    def _pieces(self, owners: Sequence[Solid], name: str | None) -> Iterator[tuple[Simplices, np.ndarray, np.ndarray]]:
        """Each owner's facets, cut by the other solids and with no overlap, and points just behind and before them."""
        first = 0
        for i, owner in enumerate(owners):
            facets = owner._skin(name)
            facets, first = replace(facets, sources=first + np.arange(len(facets))), first + len(facets)
            for other in dict.fromkeys([*owners, *self._solids]):
                if not owner._clear_of(other, self._gap):
                    facets = other._cut(facets, self._fineness(owner, other), self._gap / 8)
            x, _, normals = facets.middles()
            behind, before = x - self._gap * normals, x + self._gap * normals
            new = np.ones(len(x), bool)
            for other in owners[:i]:
                new &= other._inside(behind) == other._inside(before)
            yield facets[new], behind[new], before[new]

    @_kept
    def _surviving(self, name: str | None) -> Simplices:
        owners = [solid for solid in self._solids if name is None or name in solid.boundaries]
        parts = []
        for owner, (facets, behind, before) in zip(owners, self._pieces(owners, name), strict=True):
            back, front = self._inside(behind), self._inside(before)
            keep = back != front
            if name in owner._sheets:
                keep |= back & owner._inside(behind) & owner._inside(before)
            parts.append(facets.facing(np.where(back, 1.0, -1.0))[keep])
        return Simplices.join(parts)

    @_kept
    def _facets(self, name: str | None) -> Simplices:
        """What the joins leave of a boundary, in order."""
        if name is not None:
            self._check(name, "boundary", self.boundaries)
        if len(facets := self._surviving(name)):
            return spreading.in_order(facets)
        if name is None:
            raise PinnionError(f"The shape {self} is empty. Check where its parts lie, and the order of a difference.")
        self._facets(None)
        raise PinnionError(
            f"The boundary {name!r} is empty: the joins leave none of it on the boundary of {self}. "
            "Check where that part lies. To make a hole of it, join it with -."
        )

    @_kept
    def _interface(self, region: str) -> Simplices:
        named, parts = self._named(region), []
        for facets, behind, before in self._pieces(named._solids, None):
            parts.append(facets[~named._inside(before) & self._inside(behind) & self._inside(before)])
        return spreading.in_order(Simplices.join(parts))

    @_kept
    def _measure(self) -> float:
        facets = self._facets(None)
        x, weights, normals = facets.quadrature() if facets.radii.any() else facets.middles()
        return float(weights @ dot(x - self.bounds.mean(1), normals)) / self.dimension

    @_kept
    def _cover(self) -> spreading.Cover:
        return spreading.Cover.of(self.bounds, self._measure(), lambda x, reach: self._side(x, reach) >= 0)

    @_kept
    def _corners(self) -> features.Corners:
        return features.Corners(self._facets(None), self._inside, self._size)

    @_kept
    def _necked(self, name: str | None) -> Simplices:
        return features.with_necks(self._facets(name), self._inside, self._size)

    @_kept
    def _closer(self) -> list[spreading.Cover]:
        facets = Simplices.join([self._necked(None), *map(self._interface, self.regions)])
        return features.covers(facets, self._corners(), self.bounds)

    @_kept
    def _graded(self, name: str | None) -> tuple[Simplices, np.ndarray | None]:
        facets, density = features.graded(self._necked(name), self._corners(), self._size)
        return self._facets(name) if density is None else facets, density

    @_kept
    def _boundary_rule(self, name: str | None) -> PointSet:
        return no_longer(self._facets(name), self._size / (128 if self.dimension == 2 else 10)).quadrature()

    def _filling(self, fineness: float, count: int) -> tuple[Simplices, bool]:
        """A mesh's cells, or a grid of about `count`, cut to the shape, and whether they follow it exactly."""
        steps = self._size * np.geomspace(1, 1e-4, 200)
        step = steps[np.ceil(np.ptp(self.bounds, axis=1) / steps[:, None]).prod(1) <= count][-1]
        host = self._host()
        cells = no_longer(host._cells(), 2 * step) if host else box_cells(self.bounds, step)
        others = [solid for solid in self._solids if not (host and host._clear_of(solid, self._gap))]
        curved = sum(not solid._is_simple for solid in others)
        # Many curves share the cells that one would get.
        fineness = min(fineness * max(curved, 1) ** (1 / (self.dimension - 1)), 0.3 if self.dimension == 2 else 0.6)
        for solid in others:
            cells = solid._carve(cells, fineness, self._gap / 8)
        return cells[self._inside(cells.corners.mean(1))] if len(self._solids) > 1 or not host else cells, not curved

    @_kept
    def _rule(self) -> PointSet:
        cells, exact = self._filling(*((1 / 200, 1024) if self.dimension == 2 else (1 / 7, 680)))
        rule = cells.quadrature()
        if exact:
            return rule
        inside = self._inside(rule.x)
        return moments.fitted(PointSet(*(field[inside] for field in rule)), self._boundary_rule(None), self.bounds)


class Solid(Shape):
    """A shape that is not a join."""

    _sheets: tuple[str, ...] = ()  # the named boundaries that run through its inside
    _is_simple = True  # whether cells can be cut to fit it exactly

    def __init__(self, box: np.ndarray, name: str | None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise PinnionError(f"The name of a {type(self).__name__} must be a word, such as 'wall', not {name!r}.")
        self.dimension, self._box, self.name = len(box), box, name
        self.boundaries = self.regions = () if name is None else (name,)

    @property
    def _solids(self) -> tuple[Solid, ...]:
        return (self,)

    @abc.abstractmethod
    def _skin(self, name: str | None) -> Simplices:
        """The facets of a named boundary, or of all of it, with normals out of the solid."""

    @abc.abstractmethod
    def _cut(self, facets: Simplices, fineness: float, slack: float) -> Simplices:
        """Divides facets until none crosses the boundary. Along a curve, edges are `fineness` of its radius."""

    @abc.abstractmethod
    def _indicator(self) -> Callable[[jax.Array, float], jax.Array]:
        """Whether one point is inside, or within a slack of it."""

    def _carve(self, cells: Simplices, fineness: float, slack: float) -> Simplices:
        """As `_cut`, for cells. It may be rough, unless the solid is simple."""
        return self._cut(cells, fineness, slack)

    def _cells(self) -> Simplices:
        """Its own, if it is a host."""
        raise NotImplementedError

    def _part(self, region: str) -> Solid:
        return self

    def _landmarks(self) -> np.ndarray:
        """Points whose coordinates are exact."""
        return self._box.T

    def _clear_of(self, other: Solid, gap: float) -> bool:
        """True only if neither boundary crosses the other."""
        apart = np.maximum(self._box[:, 0] - other._box[:, 1], other._box[:, 0] - self._box[:, 1])
        return other is self or bool(apart.max() > gap)

    @_kept
    def _surviving(self, name: str | None) -> Simplices:
        return super()._surviving(name) if name in self._sheets else self._skin(name)

    def _call(self, *arguments: str) -> str:
        return f"{type(self).__name__}({', '.join([*arguments, *[f'name={self.name!r}'] * (self.name is not None)])})"


class _Join(Shape):
    def __init__(self, sign: str, first: Shape, second: Shape) -> None:
        if first.dimension != second.dimension:
            raise PinnionError(
                f"{first} is in {first.dimension}-D and {second} is in {second.dimension}-D. "
                "Join only shapes of the same dimension."
            )
        # A chain of joins is one list, so that hundreds of holes need no deep recursion.
        steps = first._steps if isinstance(first, _Join) else [("|", first)]
        self._steps: list[tuple[str, Shape]] = [*steps, (sign, second)]
        self.dimension = first.dimension
        self.boundaries = tuple(dict.fromkeys(first.boundaries + second.boundaries))
        self.regions = tuple(dict.fromkeys(first.regions + second.regions))
        ends = np.sort([first._box, second._box], 0)
        either, both = (np.stack([ends[i, :, 0], ends[1 - i, :, 1]], 1) for i in (0, 1))
        self._box = {"|": either, "&": np.sort(both, 1), "-": first._box}[sign]

    @functools.cached_property
    def _solids(self) -> tuple[Solid, ...]:
        return tuple(dict.fromkeys(solid for _, shape in self._steps for solid in shape._solids))

    def _side(self, x: np.ndarray, reach: float) -> np.ndarray:
        side = np.full(len(x), -1)
        for sign, shape in self._steps:
            other = shape._side(x, reach)
            side = np.maximum(side, other) if sign == "|" else np.minimum(side, other if sign == "&" else -other)
        return side

    def _host(self) -> Solid | None:
        host = self._steps[0][1]._host()
        for sign, shape in self._steps[1:]:
            host = None if sign == "|" else host or (shape._host() if sign == "&" else None)
        return host

    def __str__(self) -> str:
        text, last = str(self._steps[0][1]), self._steps[1][0]
        for sign, shape in self._steps[1:]:
            text, last = text if sign == last else f"({text})", sign
            text += f" {sign} ({shape})" if isinstance(shape, _Join) else f" {sign} {shape}"
        return text if len(text) < 300 else f"{text[:200]} ... ({len(self._solids)} parts, {checksum(text)})"


def checksum(*parts: np.ndarray | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()[:12]


def merged(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, in the order in which they first come, and the number of each row among them."""
    order = np.lexsort(x.T)
    new = np.append(True, (np.diff(x[order], axis=0) != 0).any(1))
    first = np.empty(len(x), int)
    first[order] = order[new][np.cumsum(new) - 1]
    kept = first == np.arange(len(x))
    return x[kept], (np.cumsum(kept) - 1)[first]
