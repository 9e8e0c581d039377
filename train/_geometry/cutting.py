"""Dividing simplices, until each is small enough or lies on one side of a surface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pinnion.train._geometry.simplices import Simplices, dot, length

Level = Callable[[np.ndarray], np.ndarray]


def refine(cells: Simplices, too_large: Callable[[Simplices, np.ndarray], np.ndarray]) -> Simplices:
    """Halves longest edges for as long as `too_large(cells, longest)` holds."""
    done = [cells[:0]]
    while len(cells):
        edges = cells.edges()
        large = too_large(cells, edges.max(1))
        done.append(cells[~large])
        cells = cells[large].split(edges[large].argmax(1), np.full(large.sum(), 0.5), True)
    return Simplices.join(done)


def no_longer(cells: Simplices, step: float) -> Simplices:
    return refine(cells, lambda _, longest: longest > step)


def cut(cells: Simplices, values: np.ndarray) -> Simplices:
    """Cuts where the linear function with these values at the corners is zero."""
    done = [cells[:0]]
    while len(cells):
        crossed = (values.min(1) < 0) & (values.max(1) > 0)
        done.append(cells[~crossed])
        cells, values = cells[crossed], values[crossed]
        edge, fraction = _crossing(cells, values)
        (i, j), rows = cells.pairs[:, edge], np.arange(len(cells))
        cells, values = cells.split(edge, fraction), np.tile(values, (2, 1))
        values[rows, j] = values[rows + len(rows), i] = 0
    return Simplices.join(done)


def cut_by_level(cells: Simplices, level: Level, step: float, fineness: float, slack: float) -> Simplices:
    """Cuts along a curved surface, given its signed distance, by edges of at most `step` or `fineness` of a radius."""

    def too_large(cells: Simplices, longest: np.ndarray) -> np.ndarray:
        large = (longest > step) | ((cells.radii > 0) & (longest > fineness * cells.radii))
        middles = cells.corners[large].mean(1)
        reach = length(cells.corners[large] - middles[:, None]).max(1) + _sag(cells, longest)[large]
        large[large] = np.abs(level(middles)) < reach
        return large

    cells = refine(cells, too_large)
    values = level(cells.corners.reshape(-1, cells.corners.shape[2])).reshape(cells.corners.shape[:2])
    return cut(cells, values * (np.abs(values) > slack))


def cut_by_facets(cells: Simplices, facets: Simplices, fineness: float, slack: float) -> Simplices:
    """Cuts each cell by the planes of the flat facets that reach it, after dividing a sphere to `fineness`."""
    import shapely

    def outlines(low: np.ndarray, high: np.ndarray) -> Any:
        return shapely.box(*low.T[:2], *high.T[:2])

    low, high, sizes = facets.corners.min(1) - slack, facets.corners.max(1) + slack, facets.edges().max(1)
    sag = _sag(cells, cells.edges().max(1))[:, None]
    least, most = cells.corners.min(1) - sag, cells.corners.max(1) + sag
    near = ((least <= high.max(0)) & (most >= low.min(0))).all(1)
    done, cells = [cells[~near]], cells[near]
    cell, facet = shapely.STRtree(outlines(low, high)).query(outlines(least[near], most[near]))
    while len(cells):
        edges = cells.edges()
        longest = edges.max(1)
        coarse = (cells.radii > 0) & (longest > fineness * cells.radii)
        sag, corners = (coarse * _sag(cells, longest))[cell, None], cells.corners[cell]
        values = dot(corners - facets.corners[facet, :1], facets.normals[facet, None])
        values *= np.abs(values) > slack
        meets = (values < sag).any(1) & (values > -sag).any(1)
        meets &= ((corners.min(1) - sag <= high[facet]) & (corners.max(1) + sag >= low[facet])).all(1)
        cell, facet, values = cell[meets], facet[meets], values[meets]
        counts = np.bincount(cell, minlength=len(cells))
        busy = counts > 0
        done.append(cells[~busy])
        cells, counts = cells[busy], counts[busy]
        chosen = np.cumsum(counts) - 1 - counts // 2
        # A cell that many small facets reach is halved first, which keeps the work in proportion to their number.
        halved = coarse[busy] | ((counts > 4) & (longest[busy] > sizes[facet[chosen]]))
        edge, fraction = _crossing(cells, values[chosen])
        cells = cells.split(np.where(halved, edges[busy].argmax(1), edge), np.where(halved, 0.5, fraction), halved)
        cell, facet = np.repeat(np.arange(len(cells)), np.tile(counts, 2)), np.tile(facet, 2)
    return Simplices.join(done)


def _sag(cells: Simplices, longest: np.ndarray) -> np.ndarray:
    """A bound on how far each lies below its sphere."""
    return longest**2 / (4 * np.where(cells.radii > 0, cells.radii, np.inf))


def _crossing(cells: Simplices, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The longest edge along which the values change sign, and the fraction of it at which they do."""
    (i, j), rows = cells.pairs, np.arange(len(cells))
    edge = (cells.edges() * (np.sign(values[:, i]) * np.sign(values[:, j]) < 0)).argmax(1)
    first, second = values[rows, i[edge]], values[rows, j[edge]]
    return edge, first / np.where(first == second, 1, first - second)
