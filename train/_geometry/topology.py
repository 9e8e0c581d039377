"""How the cells and facets of a mesh fit together, by the numbers of their points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from pinnion.train._geometry.simplices import areas, dot

_FACES = {
    "tetra": [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]],
    "pyramid": [[0, 1, 2, 3], [0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]],
    "wedge": [[0, 1, 2], [3, 4, 5], [0, 1, 4, 3], [1, 2, 5, 4], [2, 0, 3, 5]],
    "hexahedron": [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 5, 4], [1, 2, 6, 5], [2, 3, 7, 6], [3, 0, 4, 7]],
}


class Block(NamedTuple):
    """Cells of one kind, as meshio names it."""

    kind: str
    cells: np.ndarray

    @property
    def rank(self) -> int:
        return 3 if self.kind in _FACES else 1 if self.kind == "line" else 2

    @property
    def faces(self) -> list[list[int]]:
        count = self.cells.shape[1]
        return _FACES.get(self.kind) or [[i, (i + 1) % count] for i in range(count)]

    def simplices(self) -> np.ndarray:
        """Each cell as a cone from its lowest-numbered point, so that neighbours divide the face they share alike."""
        if self.rank < 3:
            return fans(self.cells)[0]
        if self.kind == "tetra":
            return self.cells
        apexes, parts = self.cells.min(1), []
        for face in self.faces:
            away = (self.cells[:, face] != apexes[:, None]).all(1)
            triangles, rows = fans(self.cells[:, face][away])
            parts.append(np.column_stack([apexes[away][rows], triangles]))
        return np.concatenate(parts)


def fans(rings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Segments, or polygons as triangles from their lowest-numbered points, and the row that each came from."""
    count, rows = rings.shape[1], np.arange(len(rings))
    if count > 3:
        rings = np.take_along_axis(rings, (rings.argmin(1)[:, None] + np.arange(count)) % count, 1)
        rings = rings[:, [[0, i, i + 1] for i in range(1, count - 1)]].reshape(-1, 3)
        rows = np.repeat(rows, count - 2)
    whole = (rings != np.roll(rings, 1, 1)).all(1)
    return rings[whole], rows[whole]


def keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's points, whatever their order. A point that follows itself counts once."""
    total = np.zeros(len(rows), np.uint64)
    for column, before in zip(rows.T, np.roll(rows, 1, 1).T, strict=True):
        mixed = column.astype(np.uint64) + np.uint64(1)
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed *= np.uint64(factor)
            mixed ^= mixed >> np.uint64(31)
        total += mixed * (column != before)
    return total


def distinct(blocks: Sequence[Block], rank: int) -> list[Block]:
    """The cells of one rank, in a block for each kind, and once each: Gmsh repeats a cell that is in two groups."""
    kinds: dict[tuple[str, int], list[np.ndarray]] = {}
    for block in blocks:
        if block.rank == rank:
            kinds.setdefault((block.kind, block.cells.shape[1]), []).append(block.cells)
    joined = [(kind, np.concatenate(parts)) for (kind, _), parts in kinds.items()]
    return [Block(kind, cells[np.sort(np.unique(keys(cells), return_index=True)[1])]) for kind, cells in joined]


def skin(points: np.ndarray, blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
    """The faces that only one cell has, as outward segments or triangles, and the key of the face of each."""
    faces = [(block.cells, face) for block in blocks for face in block.faces]
    found = np.concatenate([keys(cells[:, face]) for cells, face in faces])
    order = np.argsort(found)
    new = np.concatenate([[True], np.diff(found[order]) != 0, [True]])
    alone = np.zeros(len(found), bool)
    alone[order[new[1:] & new[:-1]]] = True
    parts, labels = [], []
    for (cells, face), outer in zip(faces, np.split(alone, np.cumsum([len(c) for c, _ in faces])[:-1]), strict=True):
        rings = cells[outer][:, face]
        facets, rows = fans(rings)
        outward = (points[rings].mean(1) - points[cells[outer]].mean(1))[rows]
        parts.append(flipped(facets, dot(areas(points[facets]), outward) < 0))
        labels.append(keys(rings)[rows])
    return np.concatenate(parts), np.concatenate(labels)


def flipped(facets: np.ndarray, which: np.ndarray) -> np.ndarray:
    return np.where(which[:, None], facets[:, ::-1], facets)


def ridges(facets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A key for each end of a segment or side of a triangle, and whether the facet runs up it; both flat."""
    if facets.shape[1] == 2:
        return facets.ravel(), np.tile([False, True], len(facets))
    following = np.roll(facets, -1, 1)
    return (np.minimum(facets, following) << 32 | np.maximum(facets, following)).ravel(), (facets < following).ravel()


def neighbours(facets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ridges` of those that exactly two facets share."""
    found = ridges(facets)[0]
    order = np.argsort(found, kind="stable")
    same = np.concatenate([[False], np.diff(found[order]) == 0, [False]])
    pairs = np.flatnonzero(same[1:-1] & ~same[:-2] & ~same[2:])
    return order[pairs], order[pairs + 1]


def components(n: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return csgraph.connected_components(coo_array((np.ones(len(first)), (first, second)), (n, n)), directed=False)[1]


def oriented(points: np.ndarray, facets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Facets that agree with their neighbours, and the sheet that each is in. A closed sheet faces outwards."""
    (n, d), (first, second), rising = facets.shape, neighbours(facets), ridges(facets)[1]
    # A graph of both sides of every facet falls into the two sides of each sheet.
    a, b = first // d, second // d + n * (rising[first] == rising[second])
    sides = components(2 * n, np.append(a, a + n), np.append(b, (b + n) % (2 * n))).reshape(2, n)
    facets, sheets = flipped(facets, sides[0] > sides[1]), np.unique(sides.min(0), return_inverse=True)[1]
    corners = points[facets]
    volumes = np.bincount(sheets, dot(corners[:, 0] - corners.mean((0, 1)), areas(corners)))
    return flipped(facets, volumes[sheets] < 0), sheets


def chained(segments: np.ndarray) -> np.ndarray:
    """An order in which each segment starts where the last one ended, as far as there is one."""
    following = dict(zip(segments[:, 0].tolist(), range(len(segments)), strict=True))
    ends, order = segments[:, 1].tolist(), dict[int, None]()
    for i in np.argsort(np.isin(segments[:, 0], segments[:, 1]), kind="stable").tolist():
        while i not in order:
            order[i] = None
            i = following.get(ends[i], i)
    return np.array(list(order), int)
