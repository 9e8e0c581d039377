"""Correcting a rough rule over a shape by an accurate one over its boundary."""

from __future__ import annotations

import functools
import itertools

import numpy as np
from numpy.polynomial import legendre

from pinnion.train._geometry.simplices import PointSet

_DEGREE = 6


def fitted(rough: PointSet, boundary: PointSet, bounds: np.ndarray) -> PointSet:
    """Changes the weights as little as will integrate polynomials as the divergence theorem does."""
    middle, half = bounds.mean(1), np.ptp(bounds, axis=1) / 2
    powers = np.array([p for p in itertools.product(range(_DEGREE + 1), repeat=len(bounds)) if sum(p) <= _DEGREE])

    def basis(x: np.ndarray, integrated: bool = False) -> np.ndarray:
        scaled = ((x - middle) / half).T
        factors = [legendre.legvander(along, _DEGREE).T for along in scaled]
        if integrated:
            factors[0] = half[0] * legendre.legval(scaled[0], legendre.legint(np.eye(_DEGREE + 1)))
        return functools.reduce(np.multiply, (factor[power] for factor, power in zip(factors, powers.T, strict=True)))

    def chunks(points: PointSet) -> list[slice]:
        return [slice(start, start + 1024) for start in range(0, len(points.x), 1024)]

    flux = boundary.weights * boundary.normals[:, 0]
    missing, gram = np.zeros(len(powers)), np.zeros((len(powers), len(powers)))
    for part in chunks(boundary):
        missing += basis(boundary.x[part], True) @ flux[part]
    for part in chunks(rough):
        values = basis(rough.x[part])
        missing -= values @ rough.weights[part]
        # BLAS's threads make a product of this shape many times slower on a busy machine.
        gram += np.einsum("in,jn->ij", values * rough.weights[part], values)
    change = np.linalg.lstsq(gram, missing, rcond=1e-6)[0]
    factors = np.concatenate([1 + change @ basis(rough.x[part]) for part in chunks(rough)])
    return rough._replace(weights=rough.weights * factors)
