"""Quick versions of the hard problems of benchmarks/hard.py, and warm starts."""

import numpy as np
import pytest
import sympy as sp
from hard_problems import CASES, allen_cahn_reference, errors, korteweg_de_vries_reference

from pinnion import train
from pinnion.runtime import PinnionError
from support.solving import XS, error, quietly, within_tenfold

x = sp.Symbol("x")
u = sp.Function("u")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("name", "tolerance", "remedy"),
    [
        pytest.param("growth_sympy", 1e-6, "slabs", marks=exhaustive),
        pytest.param("epidemic", 1e-6, "slabs", marks=exhaustive),
        pytest.param("robertson", 1e-5, "slabs", marks=exhaustive),
        pytest.param("blasius", 1e-6, "continuation", marks=slow),
        pytest.param("far_guess", 1e-6, "new guesses", marks=slow),
        pytest.param("drained_layer", 1e-3, "points gathered at (0, 0)", marks=exhaustive),
        pytest.param("lotka_volterra_long", 1e-6, "slabs", marks=exhaustive),
        pytest.param("forced_oscillator", 1e-3, "slabs", marks=exhaustive),
        pytest.param("fast_bloch", 1e-4, "slabs", marks=exhaustive),
        pytest.param("convection", 1e-3, "slabs", marks=exhaustive),
        pytest.param("allen_cahn", 1e-3, "slabs", marks=exhaustive),
    ],
)
def test_a_hard_problem_is_solved_and_its_error_known(device, name, tolerance, remedy):
    case = CASES[name]()
    solution = quietly(case.problem, tolerance=tolerance, seconds=600, device=device)
    found = errors(case, solution)[0]
    assert found < tolerance and within_tenfold(solution, found)
    assert remedy in " ".join(solution.tried)


@exhaustive
@pytest.mark.parametrize("reference", [allen_cahn_reference, korteweg_de_vries_reference])
def test_a_spectral_reference_has_converged(reference):
    """With twice the modes and half the time step."""
    assert error(reference()[1], reference(2)[1]) < 1e-6


def layer(thickness):
    return train.Problem(
        [thickness**2 * u(x).diff(x, 2) - u(x)], [u(0) - 1, u(1) - np.exp(-1 / thickness)], {x: (0, 1)}
    )


@slow
def test_a_warm_start_begins_where_the_other_ended(device):
    first = quietly(layer(0.05), device=device)
    for options in ({}, {"network": train.MLP(24)}):
        same = quietly(layer(0.05), start=first, steps=0, device=device, **options)
        np.testing.assert_allclose(same(XS), first(XS), atol=1e-12)
    cold, warm = (quietly(layer(0.04), start=start, tolerance=1e-5, device=device) for start in (None, first))
    assert warm.steps < cold.steps and error(warm(XS), np.exp(-XS / 0.04)) < 1e-5
    with pytest.raises(PinnionError, match="`start` has another network"):
        train.solve(layer(0.04), start=first, network=train.MLP(8))
    with pytest.raises(PinnionError, match=r"`start` has u in \(x\), but this problem has an ODE"):
        train.solve(CASES["growth"]().problem, start=first)
