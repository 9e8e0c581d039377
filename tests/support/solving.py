"""Judging solutions."""

import warnings

import numpy as np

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
