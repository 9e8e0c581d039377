"""Places just outside a shape around which a solution is smooth only in polar coordinates, which an MLP is given.

Near a re-entrant corner of angle ω a solution goes as r^(π/ω), and around a hole as powers of r. Units that are ridges
in x and y fit neither well.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .shapes import Shape
from .simplices import dot, unit

MOST_POLES = 8


class Pole(NamedTuple):
    centre: np.ndarray
    power: float  # of the distance; 0 for its logarithm
    reach: tuple[float, float]  # the distances that become -1 and 1

    def features(self, x: jax.Array) -> jax.Array:
        """At points (n, d): a measure of their distance, and their direction."""
        arms = x - self.centre.astype(x.dtype)
        squares = jnp.sum(arms**2, -1, keepdims=True) + (1e-3 * self.reach[0]) ** 2
        near, far = np.power(self.reach, self.power) if self.power else np.log(self.reach)
        distance = jnp.exp(self.power / 2 * jnp.log(squares)) if self.power else jnp.log(squares) / 2
        return jnp.concatenate([(distance - float(near)) * float(2 / (far - near)) - 1, arms / jnp.sqrt(squares)], -1)


@functools.lru_cache(4)
def poles(shape: Shape) -> list[Pole]:
    """Its re-entrant corners in 2-D, and the centres of its round holes; of each kind none, if there are too many."""
    size, facets = shape._size, shape._facets(None)
    concave = facets[(facets.radii > 0) & (dot(facets.normals, facets.corners.mean(1) - facets.centres) < 0)]
    holes = np.unique(np.column_stack([concave.centres, concave.radii]), axis=0)
    holes = holes[(holes[:, -1] < size) & ~shape.contains(holes[:, :-1])]
    corners = shape._corners().segments.corners[:, 0] if shape.dimension == 2 else holes[:0]
    corners = corners[np.unique((corners / (1e-5 * size)).round(), axis=0, return_index=True)[1]]
    found = [_at_corner(shape, corner) for corner in corners] if len(corners) <= MOST_POLES else []
    if len(found) + len(holes) <= MOST_POLES:
        found += [Pole(hole[:-1], 0, (hole[-1], hole[-1] + size)) for hole in holes]
    return found


def _at_corner(shape: Shape, corner: np.ndarray) -> Pole:
    angles = (np.arange(1440) + 0.5) * np.pi / 720
    directions = np.stack([np.cos(angles), np.sin(angles)], 1)
    inside = shape._inside(corner + 1e-4 * shape._size * directions)
    gap = 1e-10 * shape._size  # so that the corner itself has a direction
    return Pole(corner - gap * unit(directions[inside].sum(0)), float(0.5 / inside.mean()), (gap, shape._size))
