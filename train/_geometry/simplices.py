"""Segments, triangles and tetrahedra, flat or on a sphere: their measures, points and quadrature rules."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import roots_sh_jacobi


class PointSet(NamedTuple):
    """Points, the length, area or volume that each stands for, and unit normals, which are zero in an interior."""

    x: np.ndarray
    weights: np.ndarray
    normals: np.ndarray


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(dot(vectors, vectors))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(length(vectors), 1e-300)[..., None]


def areas(corners: np.ndarray) -> np.ndarray:
    """Each facet's normal times its measure. It points out of an anticlockwise boundary."""
    sides = corners[:, 1:] - corners[:, :1]
    return sides[:, 0, ::-1] * [1, -1] if corners.shape[2] == 2 else np.cross(sides[:, 0], sides[:, 1]) / 2


@dataclass(frozen=True)
class Simplices:
    """The cells of a shape, or the facets of a boundary. A facet of a sphere stands for its shadow from the centre."""

    corners: np.ndarray  # (n, corners, d)
    normals: np.ndarray  # on a sphere they tell only which side is out
    centres: np.ndarray
    radii: np.ndarray  # 0 where flat
    details: np.ndarray  # the size of the feature that each belongs to
    sources: np.ndarray  # the number of the facet that each was cut from

    @staticmethod
    def flat(corners: np.ndarray, details: Any = np.inf) -> Simplices:
        n, count, d = corners.shape
        zeros = np.broadcast_to(0.0, (n, d))
        normals = unit(areas(corners)) if count == d else zeros
        return Simplices(corners, normals, zeros, zeros[:, 0], np.broadcast_to(details, n), np.arange(n))

    @staticmethod
    def join(parts: Iterable[Simplices]) -> Simplices:
        return Simplices(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, which: Any) -> Simplices:
        return Simplices(*(field[which] for field in vars(self).values()))

    @property
    def rank(self) -> int:
        return self.corners.shape[1] - 1

    @property
    def pairs(self) -> np.ndarray:
        """The two corners of each edge, as (2, edges)."""
        return np.array(list(itertools.combinations(range(self.rank + 1), 2))).T

    def edges(self) -> np.ndarray:
        """Their lengths, as (n, edges)."""
        return np.stack([length(self.corners[:, i] - self.corners[:, j]) for i, j in self.pairs.T], 1)

    def project(self, x: np.ndarray) -> np.ndarray:
        """Moves (n, m, d) points of the flat simplices onto their spheres."""
        if not self.radii.any():
            return x
        centres, radii = self.centres[:, None], self.radii[:, None, None]
        return np.where(radii > 0, centres + radii * unit(x - centres), x)

    def at(self, shares: np.ndarray) -> PointSet:
        """Points by barycentric coordinates, (m, corners) or (n, m, corners). Each weighs as its whole simplex."""
        first, d = self.corners[:, :1], self.corners.shape[2]
        sides = self.corners[:, 1:] - first
        x = first + shares[..., 1:] @ sides  # a coordinate that the corners share stays exact
        if self.rank == d:
            measures = np.abs(np.linalg.det(sides)) / math.factorial(d)
        else:
            measures = length(areas(self.corners) if self.rank == d - 1 else sides[:, 0])
        weights = np.repeat(measures[:, None], x.shape[1], 1)
        normals = np.repeat(self.normals[:, None], x.shape[1], 1)
        if (curved := self.radii > 0).any():
            arms = x[curved] - self.centres[curved, None]
            facing = np.abs(dot(areas(self.corners[curved])[:, None], unit(arms)))
            weights[curved] = facing * (self.radii[curved, None] / length(arms)) ** self.rank
            normals[curved] = unit(arms) * np.sign(dot(arms, normals[curved]))[..., None]
        return PointSet(self.project(x).reshape(-1, d), weights.ravel(), normals.reshape(-1, d))

    def middles(self) -> PointSet:
        return self.at(np.full((1, self.rank + 1), 1 / (self.rank + 1)))

    def measures(self) -> np.ndarray:
        shares, weights = _gauss(self.rank, 3 if self.radii.any() else 1)
        return self.at(shares).weights.reshape(len(self), len(weights)) @ weights

    def quadrature(self) -> PointSet:
        """A rule of high order on the largest 4,096, and of second order on the rest; of first, beyond a million."""
        order = np.argsort(-self.edges().max(1), kind="stable")
        k = self.rank
        second = np.eye(k + 1) / math.sqrt(k + 2) + (1 - 1 / math.sqrt(k + 2)) / (k + 1), np.full(k + 1, 1 / (k + 1))
        if len(self) > 2**20:
            second = _gauss(k, 1)
        parts = []
        for start in [0, *range(4096, len(self), 2**16)]:
            shares, weights = second if start else _gauss(k, {1: 8, 2: 5, 3: 3}[k])
            points = self[order[start : start + (2**16 if start else 4096)]].at(shares)
            parts.append(points._replace(weights=(points.weights.reshape(-1, len(weights)) * weights).ravel()))
        return PointSet(*map(np.concatenate, zip(*parts, strict=True)))

    def split(self, edge: np.ndarray, fraction: np.ndarray, halved: Any = False) -> Simplices:
        """Each in two, at a fraction of one edge: all first parts, then all second. The `halved` follow a sphere."""
        (i, j), rows = self.pairs[:, edge], np.arange(len(self))
        new = self.corners[rows, i] + fraction[:, None] * (self.corners[rows, j] - self.corners[rows, i])
        new = np.where(np.reshape(halved, (-1, 1)), self.project(new[:, None])[:, 0], new)
        parts = self[np.tile(rows, 2)]
        parts.corners[rows, j] = parts.corners[rows + len(self), i] = new
        return parts

    def facing(self, signs: np.ndarray) -> Simplices:
        return replace(self, normals=self.normals * signs[:, None])


def barycentric(cube: np.ndarray) -> np.ndarray:
    """Collapses points of the unit cube onto a simplex."""
    left = np.cumprod(np.column_stack([np.ones(len(cube)), cube]), 1)
    return left * np.column_stack([1 - cube, np.ones(len(cube))])


@functools.cache
def _gauss(rank: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The conical rule of degree 2n - 1, with weights that sum to 1."""
    nodes, weights = zip(*(roots_sh_jacobi(n, power, power) for power in range(rank, 0, -1)), strict=True)
    products = np.prod(list(itertools.product(*weights)), 1)
    return barycentric(np.array(list(itertools.product(*nodes)))), products / products.sum()


def box_cells(bounds: np.ndarray, step: float) -> Simplices:
    """A box as a grid with a spacing of at most `step`, each cell of which is two triangles or six tetrahedra."""
    d, counts = len(bounds), np.ceil(np.ptp(bounds, axis=1) / step).astype(int)
    paths = [np.tri(d + 1, d, -1, dtype=int)[:, order] for order in itertools.permutations(range(d))]
    nodes = (np.indices(counts).reshape(d, -1).T[:, None, None] + paths).reshape(-1, d + 1, d)
    axes = [np.linspace(low, high, count + 1) for (low, high), count in zip(bounds, counts, strict=True)]
    return Simplices.flat(np.stack([axis[nodes[..., i]] for i, axis in enumerate(axes)], -1))
