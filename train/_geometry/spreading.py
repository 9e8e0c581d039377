"""Points spread over cells of a grid, or over facets, so that any first part of them is even too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import qmc

from pinnion.runtime import PinnionError
from pinnion.train._geometry.simplices import PointSet, Simplices, barycentric, dot

Test = Callable[[np.ndarray], np.ndarray]
_BITS = 20  # of a cell's index along one axis


def _keys(cells: np.ndarray) -> np.ndarray:
    return (cells + 2) @ (1 << (_BITS * np.arange(cells.shape[1])[::-1]))


def _block(d: int) -> np.ndarray:
    return np.array(list(itertools.product((0, 1), repeat=d)))


@dataclass(frozen=True)
class Cover:
    """Some cells of a grid, by their sorted keys."""

    origin: np.ndarray
    step: np.ndarray
    keys: np.ndarray

    @staticmethod
    def of(bounds: np.ndarray, measure: float, reaches: Callable[[np.ndarray, float], np.ndarray]) -> Cover:
        """Cells that hold a shape, and little else. `reaches(x, r)` is true if it may come within r of x."""
        d = len(bounds)
        step, cells = np.ptp(bounds, axis=1), np.zeros((1, d), int)
        for _ in range(_BITS - 1):
            if len(cells) * step.prod() < 4 * measure or len(cells) > 2**16:
                break
            step, cells = step / 2, (2 * cells[:, None] + _block(d)).reshape(-1, d)
            cells = cells[reaches(bounds[:, 0] + (cells + 0.5) * step, float(np.linalg.norm(step)) / 2)]
        return Cover(bounds[:, 0], step, np.sort(_keys(cells)))

    @staticmethod
    def around(x: np.ndarray, bounds: np.ndarray, step: float) -> Cover:
        """The cells at the nodes that are nearest to the points."""
        counts = np.ceil(np.ptp(bounds, axis=1) / step).astype(int)
        steps = np.ptp(bounds, axis=1) / counts
        nodes = np.rint((x - bounds[:, 0]) / steps).astype(int)
        nodes = nodes[np.unique(_keys(nodes), return_index=True)[1]]
        cells = np.clip((nodes[:, None] - _block(len(bounds))).reshape(-1, len(bounds)), 0, counts - 1)
        return Cover(bounds[:, 0], steps, np.unique(_keys(cells)))

    def density(self, x: np.ndarray) -> np.ndarray:
        keys = _keys(np.floor((x - self.origin) / self.step).astype(int))
        held = self.keys[np.searchsorted(self.keys, keys) % len(self.keys)] == keys
        return held / (len(self.keys) * self.step.prod())

    def place(self, cube: np.ndarray) -> np.ndarray:
        """Maps the unit cube onto the cells, one axis after another."""
        start, end, x = np.zeros(len(cube), int), np.full(len(cube), len(self.keys)), np.empty_like(cube)
        for axis in range(cube.shape[1]):
            rows = self.keys >> (_BITS * (cube.shape[1] - 1 - axis))
            place = start + cube[:, axis] * (end - start)
            chosen = place.astype(int)
            start, end = (np.searchsorted(rows, rows, side)[chosen] for side in ("left", "right"))
            x[:, axis] = rows[chosen] % 2**_BITS - 2 + (place - start) / (end - start)
        return self.origin + x * self.step


def _accepted(covers: Sequence[Cover], inside: Test, n: int, random: np.random.Generator) -> tuple[np.ndarray, float]:
    """`n` points inside, from covers that are equally likely, and the share of the tries that were inside."""
    d = len(covers[0].step)
    sobol, found = qmc.Sobol(d + 1, seed=random), np.zeros((0, d))
    while len(found) < n or not sobol.num_generated:
        if sobol.num_generated > 2**20 + 2000 * len(found):
            raise PinnionError("The shape is too thin to find points inside it. Scale the coordinates, or thicken it.")
        wanted = (n - len(found)) * max(sobol.num_generated, 1) / max(len(found), 1)
        size = int(min(1.02 * wanted + 64, 2**18)) if sobol.num_generated else 1024
        cube = sobol.random(size) + 2.0**-31
        x, choice = cube[:, :d], (cube[:, d] * len(covers)).astype(int)
        for i, cover in enumerate(covers):
            x[choice == i] = cover.place(x[choice == i])
        found = np.vstack([found, x[inside(x)]])
    return found[:n], len(found) / sobol.num_generated


def _interleaved(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = np.empty((len(first) + len(second), *first.shape[1:]), first.dtype)
    both[::2], both[1::2] = first, second
    return both


def in_covers(
    whole: Cover, closer: Sequence[Cover], inside: Test, measure: float, n: int, random: np.random.Generator
) -> PointSet:
    """Points of a shape. Every other one is from the `closer` covers, if there are any."""
    gathered = n // 2 if closer else 0
    x = _accepted([whole], inside, n - gathered, random)[0]
    weights: np.ndarray = np.ones(n)
    if gathered:
        near, share = _accepted(closer, inside, gathered, random)
        x = _interleaved(x, near)
        weights = 1 / (1 / measure + np.mean([cover.density(x) for cover in closer], 0) / share)
    return PointSet(x, weights * measure / (weights.sum() or 1), np.zeros_like(x))


def in_order(facets: Simplices) -> Simplices:
    """So that those that follow each other are close."""
    middles = facets.corners.mean(1)
    if facets.rank == 2:
        return facets[KDTree(middles, leafsize=1).indices] if len(facets) else facets
    sides = facets.corners[:, 1] - facets.corners[:, 0]
    along = facets.normals[:, ::-1] * [-1, 1]
    return facets[np.lexsort([dot(middles, along) * np.sign(dot(sides, along)), facets.sources])]


def on_facets(facets: Simplices, density: np.ndarray | None, n: int, random: np.random.Generator) -> PointSet:
    """Points on facets that are in order. Every other one follows the `density` on each facet, if there is one."""
    measures = facets.measures()

    def draw(masses: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        sobol = qmc.Sobol(facets.rank, scramble=facets.rank > 1, seed=random)
        cube = (sobol.random_base2(max(n - 1, 0).bit_length())[:n] + random.random() * (facets.rank == 1)) % 1
        ends = np.cumsum(masses)
        chosen = np.searchsorted(ends[:-1], cube[:, 0] * ends[-1], "right")
        cube[:, 0] = np.clip(1 - (ends[chosen] - cube[:, 0] * ends[-1]) / masses[chosen], 0, 1) ** (1 / facets.rank)
        return chosen, barycentric(cube)

    if density is None:
        (chosen, shares), weights = draw(measures, n), np.ones(n)
    else:
        chosen, shares = map(_interleaved, draw(measures, n - n // 2), draw(measures * density, n // 2))
        weights = 1 / (1 / measures.sum() + density[chosen] / (measures @ density))
    return facets[chosen].at(shares[:, None])._replace(weights=weights * measures.sum() / (weights.sum() or 1))
