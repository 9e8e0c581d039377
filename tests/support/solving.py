"""Judging solutions."""

import warnings

import jax
import numpy as np
import sympy as sp

from pinnion import train

XS, YS = np.random.default_rng(0).random((2, 3000))


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def quietly(problem, **options):
    """Solves a problem whose answer is to be right, so that a warning is a failure."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        return train.solve(problem, **options)


def within_tenfold(solution, true):
    assert true / 10 < solution.error < 10 * true, (solution.error, true)
    return True


def residuals_of(problem, *exact):
    """Each region's largest residual, for a SymPy expression in place of each of the network's outputs."""
    symbols, found = sp.symbols(problem.coordinates), {}

    def applied(operator, points):
        fields = [sum(c * sp.diff(f, *zip(symbols, index, strict=True)) for index, c in operator) for f in exact]
        values = sp.lambdify(symbols, fields)(*np.moveaxis(points, -1, 0))
        return np.stack(np.broadcast_arrays(points[..., 0], *values)[1:], -1)

    for region in problem.regions:
        x, data = region.sample(np.random.default_rng(0), 32)
        jets = [{operator: applied(operator, site(np, x)) for operator in region.operators} for site in region.sites]
        with jax.enable_x64():
            parts = region.residual(np, x, jets, problem.unknowns | problem.parameters, data)
        found[region.name] = max(np.abs(part).max() for part in parts)
    return found
