"""The re-entrant corners and small features of a shape, and how points gather at them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from pinnion.train._geometry.cutting import cut, no_longer
from pinnion.train._geometry.simplices import Simplices, dot, length, unit
from pinnion.train._geometry.spreading import Cover, Test, in_order

_TURN = np.radians(31)  # a smaller turn is a facet of a curve
_SMALL = 0.1  # a feature is small below this share of the shape's size
_CLOSEST = 1e-4  # to a corner, in the same measure


class Corners:
    """The re-entrant corners of a boundary, as short segments. In 2-D they have no length."""

    def __init__(self, facets: Simplices, inside: Test, size: float) -> None:
        found = []
        for apex in range(facets.rank + 1):
            ends = facets.project(np.delete(facets.corners, apex, 1))[:, [0, -1]]
            middles = facets.project(ends.mean(1, keepdims=True))[:, 0]
            radial = unit(middles - facets.centres)
            radial *= np.sign(dot(radial, facets.normals))[:, None]
            normals = np.where(facets.radii[:, None] > 0, radial, facets.normals)
            onward = np.cross(ends[:, 1] - ends[:, 0], normals) if facets.rank == 2 else normals[:, ::-1] * [1, -1]
            onward = unit(onward) * np.sign(dot(onward, ends.mean(1) - facets.corners[:, apex]))[:, None]
            # Past a re-entrant corner, the shape rises above the facet's plane.
            rising = np.cos(_TURN) * onward + np.sin(_TURN) * normals
            found.append(ends[inside(middles + size * (2e-5 if facets.rank == 2 else 1e-6) * rising)])
        self.segments = no_longer(Simplices.flat(np.concatenate(found)), size / 256)
        self._tree = KDTree(self.segments.corners.mean(1), compact_nodes=False)

    def __len__(self) -> int:
        return len(self.segments)

    def distance(self, x: np.ndarray) -> np.ndarray:
        if not len(self):
            return np.full(len(x), np.inf)
        ends = self.segments.corners[self._tree.query(x, range(1, min(len(self), 3) + 1))[1]]
        along, arms = ends[:, :, 1] - ends[:, :, 0], x[:, None] - ends[:, :, 0]
        fractions = np.clip(dot(arms, along) / np.maximum(dot(along, along), 1e-300), 0, 1)
        return length(arms - fractions[..., None] * along).min(1)


def with_necks(facets: Simplices, inside: Test, size: float) -> Simplices:
    """Short facets, whose details count the shape's thickness under them, if the far wall is about parallel."""
    facets = no_longer(facets, size / (64 if facets.rank == 1 else 16))
    x, _, normals = facets.middles()
    along = unit(facets.corners[:, 1] - facets.corners[:, 0])
    tangents = [along] if facets.rank == 1 else [along, np.cross(along, normals)]
    details, thin = facets.details.copy(), np.arange(len(facets))
    for depth in size * _SMALL / 2.0 ** np.arange(1, 10):
        for tilt in [0 * along, *(sign * 1.5 * tangent for tangent in tangents for sign in (1, -1))]:
            thin = thin[~inside(x[thin] + depth * (tilt[thin] - normals[thin]))]
        details[thin] = np.minimum(details[thin], depth)
    return replace(facets, details=details)


def covers(facets: Simplices, corners: Corners, bounds: np.ndarray) -> list[Cover]:
    """Ever closer covers, each around the features that are smaller than its cells."""
    size = np.ptp(bounds, axis=1).max()
    small, segments = facets[facets.details < _SMALL * size], corners.segments
    found: list[Cover] = []
    step = size / 8
    while step > _CLOSEST * size and len(segments) + len(small) and (not found or len(found[-1].keys) < 2**16):
        segments, small = no_longer(segments, step), no_longer(small, step)
        found.append(Cover.around(np.vstack([segments.corners.mean(1), small.corners.mean(1)]), bounds, step))
        step /= 2
        small = small[small.details < 1.5 * step]
    return found


def graded(facets: Simplices, corners: Corners, size: float) -> tuple[Simplices, np.ndarray | None]:
    """Facets in order, and a density on them that gives a like share to each small feature, and to each octave."""
    if len(corners):
        d = facets.rank + 1
        near = corners.distance(facets.corners.mean(1)) < _SMALL * size + facets.edges().max(1)
        parts = [facets[~near]]
        rest = facets[near]
        for distance in size * np.geomspace(_SMALL, _CLOSEST, 11 if d == 2 else 6):
            if len(rest) > 2**15:
                break
            rest = cut(rest, corners.distance(rest.corners.reshape(-1, d)).reshape(-1, d) - distance)
            near = corners.distance(rest.corners.mean(1)) < distance
            parts.append(rest[~near])
            rest = rest[near]
        facets = Simplices.join([*parts, rest])
    facets = in_order(facets)
    clearance = corners.distance(facets.corners.mean(1)) / size
    densities = [
        (clearance < _SMALL) / np.maximum(clearance, _CLOSEST),
        (facets.details < _SMALL * size) / np.maximum(facets.details / size, _CLOSEST) ** facets.rank,
    ]
    measures = facets.measures()
    shares = [density / (measures @ density) for density in densities if measures @ density]
    return facets, np.sum(shares, 0) if shares else None
