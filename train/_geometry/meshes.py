"""Shapes from mesh files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.train._geometry import mesh_files, topology
from pinnion.train._geometry.faceted import Faceted, detailed, extra
from pinnion.train._geometry.shapes import Solid, checksum
from pinnion.train._geometry.simplices import Simplices
from pinnion.train._geometry.topology import Block


class _Meshed(Faceted):
    """Some cells of a mesh. If there are none, it is the inside of a closed surface."""

    def __init__(
        self, points: np.ndarray, blocks: list[Block], facets: np.ndarray, name: str | None, text: str
    ) -> None:
        super().__init__(points, facets[topology.chained(facets)] if facets.shape[1] == 2 else facets, name)
        self._nodes, self._blocks, self._text = points, blocks, text

    def __str__(self) -> str:
        return self._text

    def _host(self) -> Solid | None:
        return self if self._blocks else None

    def _cells(self) -> Simplices:
        return Simplices.flat(self._nodes[np.concatenate([block.simplices() for block in self._blocks])])

    def _clear_of(self, other: Solid, gap: float) -> bool:
        return (isinstance(other, _Meshed) and other._nodes is self._nodes) or super()._clear_of(other, gap)

    def cells(self) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
        if not self._blocks:
            return super().cells()
        used = np.zeros(len(self._nodes), bool)
        for block in self._blocks:
            used[block.cells] = True
        return self._nodes[used], [(kind, (np.cumsum(used) - 1)[cells]) for kind, cells in self._blocks]


class Mesh(_Meshed):
    """A mesh in 2-D or 3-D, or the inside of a closed surface, from a file that meshio reads.

    The file's groups name its boundaries and regions; a group with only a number has that as its name, such as "7".
    `name` names its whole boundary and its whole inside. It needs the `mesh` extra.
    """

    def __init__(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise PinnionError(f"A Mesh needs the path of a file, not {path!r:.60}.")
        points, blocks, groups, point_sets = mesh_files.read(Path(path).expanduser())
        rank = max(block.rank for block in blocks)
        cells = topology.distinct(blocks, rank)
        extents = np.ptp(np.vstack([points[np.unique(block.cells)] for block in cells]), axis=0)
        if rank == 2 and extents[2:].sum() <= 1e-9 * extents.max():
            points = points[:, :2]
        d = points.shape[1]
        if rank > d or extents[:d].min() <= 1e-9 * extents.max():
            raise PinnionError(f"The mesh {path} is flat, so it has no inside. A 2-D mesh must lie in the x-y plane.")
        if rank == d:
            facets, faces = topology.skin(points, cells)
        else:
            facets, faces = _closed(points, cells, path)
            cells = []

        self._rims: dict[str, np.ndarray] = {}
        self._groups = {key: found for key, parts in groups.items() if (found := topology.distinct(parts, d))}
        for key, parts in groups.items():
            if rim := topology.distinct(parts, d - 1):
                self._name_boundary(key, rim, points, facets, faces)
        for key, members in point_sets.items():
            if key not in self._rims and (on := ~np.isin(faces, faces[~np.isin(facets, members).all(1)])).any():
                self._rims[key] = facets[on]

        named = [*self._rims.items(), *((key, block.cells) for key, part in self._groups.items() for block in part)]
        digest = checksum(points, facets, *(block.cells for block in cells), *(x for pair in named for x in pair))
        count = f"{sum(len(block.cells) for block in cells):,} cells" if cells else f"{len(facets):,} facets"
        super().__init__(points, cells, facets, name, "")
        self._text = self._call(count, digest)
        self.boundaries = tuple(dict.fromkeys([*self._rims, *self.boundaries]))
        self.regions = tuple(dict.fromkeys([*self._groups, *self.regions]))
        self._check_fit(path)

    def _name_boundary(
        self, name: str, blocks: Sequence[Block], points: np.ndarray, facets: np.ndarray, faces: np.ndarray
    ) -> None:
        """Its facets on the outside point outwards. The others agree with their neighbours."""
        keys = [topology.keys(block.cells) for block in blocks]
        self._rims[name] = facets[np.isin(faces, np.concatenate(keys))]
        rest = [Block(kind, cells[~np.isin(key, faces)]) for (kind, cells), key in zip(blocks, keys, strict=True)]
        if len(sheet := np.concatenate([block.simplices() for block in rest])):
            self._rims[name] = np.concatenate([self._rims[name], topology.oriented(points, sheet)[0]])
            self._sheets += (name,)

    def _check_fit(self, path: object) -> None:
        if self.dimension == 2:
            fits = self._polygons[1].is_simple
        else:
            x, weights, normals = self._outside[:: 1 + len(self._outside) // 10_000].middles()
            step = 100 * self._gap * normals
            fits = weights @ (self._inside(x + step) | ~self._inside(x - step)) < 1e-3 * weights.sum()
        if not fits:
            raise PinnionError(
                f"Parts of the mesh {path} overlap, or touch without sharing their points. Make it conform (in Gmsh, "
                "with Coherence or BooleanFragments), or save each part alone and join them with |."
            )

    def _skin(self, name: str | None) -> Simplices:
        if name is None or name == self.name:
            return self._outside
        facets = self._rims[name]
        if self.dimension == 2:
            facets = facets[topology.chained(facets)]
        return detailed(self._nodes, facets)

    def _part(self, region: str) -> Solid:
        blocks = self._blocks if region == self.name else self._groups[region]
        if sum(len(block.cells) for block in blocks) == sum(len(block.cells) for block in self._blocks):
            return self
        return _Meshed(self._nodes, blocks, topology.skin(self._nodes, blocks)[0], None, f"{region!r} of {self}")


def _closed(points: np.ndarray, blocks: Sequence[Block], path: object) -> tuple[np.ndarray, np.ndarray]:
    """A surface's triangles, facing out of what it encloses, and the key of the cell that each is from."""
    parts = [topology.fans(block.cells) for block in blocks]
    facets = np.concatenate([triangles for triangles, _ in parts])
    faces = np.concatenate([topology.keys(block.cells)[rows] for block, (_, rows) in zip(blocks, parts, strict=True)])
    edges, counts = np.unique(topology.ridges(facets)[0], return_counts=True)
    if len(loose := edges[counts % 2 == 1]):
        place = ", ".join(f"{value:g}" for value in points[loose[0] >> 32])
        raise PinnionError(
            f"The surface in {path} is not closed: {len(loose):,} edges have no facet on one side, one at ({place}). "
            "Fill its holes, or mesh its volume. A 2-D mesh must lie in the x-y plane."
        )
    facets, sheets = topology.oriented(points, facets)
    # A sheet that lies inside an odd number of others bounds a cavity.
    members = np.split(np.argsort(sheets, kind="stable"), np.cumsum(np.bincount(sheets))[:-1])
    boxes = np.array([[points[facets[rows]].min((0, 1)), points[facets[rows]].max((0, 1))] for rows in members])
    probes, depths = points[facets[[rows[0] for rows in members]]].mean(1), np.zeros(len(members), int)
    for i, (rows, (low, high)) in enumerate(zip(members, boxes, strict=True)):
        within = ((boxes[:, 0] >= low) & (boxes[:, 1] <= high)).all(1) & (np.arange(len(members)) != i)
        if within.any():
            depths[within] += extra("igl").winding_number(points, facets[rows], probes[within]) > 0.75
    return topology.flipped(facets, depths[sheets] % 2 == 1), faces
