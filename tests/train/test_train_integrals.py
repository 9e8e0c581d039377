"""Integrals and delays in equations, against exact solutions."""

import numpy as np
import pytest
import sympy as sp

from pinnion import train
from pinnion.runtime import PinnionError
from support.solving import XS, YS, error, quietly, residuals_of, within_tenfold

x, y, s, r = sp.symbols("x y s r")
u, J = sp.Function("u"), sp.Integral
LINE, SQUARE = {x: (0, 1)}, {x: (0, 1), y: (0, 1)}

EXACT = {
    "fredholm": (u(x) - J(x * s * u(s), (s, 0, 1)) - 2 * x / 3, x),
    "nonlinear": (J(u(s) ** 2, (s, 0, x)) - (sp.exp(2 * x) - 1) / 2, sp.exp(x)),
    "both_limits": (J(u(s).diff(s), (s, x**2, x)) - sp.sin(x) + sp.sin(x**2), sp.sin(x)),
    "differentiated": (sp.Derivative(J(sp.exp(x - s) * u(s), (s, 0, x)), x) - (1 + x) * sp.exp(x), sp.exp(x)),
    "abel": (J(u(s) / sp.sqrt(x - s), (s, 0, x)) - 4 * x**1.5 / 3, x),
    "kink": (J(abs(x - s) * u(s), (s, 0, 1)) - (x**3 / 3 - x / 2 + 1 / 3), x),
    "green": (J(sp.Piecewise((s * (1 - x), s < x), (x * (1 - s), True)) * u(s), (s, 0, 1)) - (x - x**3) / 6, x),
    "backwards": (J(abs(s - 0.5) * u(s), (s, 1, x)) + (0.25 - (x - 0.5) * abs(x - 0.5)) / 2, 1 + 0 * x),
    "oscillating": (J(sp.cos(50 * sp.pi * s) * u(s), (s, 0, 1)) - 2 / (50 * sp.pi) ** 2, x**2),
    "double": (J(u(r) * u(s), (r, 0, s), (s, 0, x)) - x**4 / 8, x),
    "over_a_coordinate": (u(x) - J(u(x), (x, 0, 1)) - x + 0.5, x),
    "delay": (u(x) - sp.Piecewise((0, x < 0.3), (u(x - 0.3), True)) - sp.Min(x, 0.3), x),
    "memory": (J(sp.Piecewise((0, s < 0), (u(s), True)), (s, x - 0.5, x)) - (x**2 - sp.Max(x - 0.5, 0) ** 2) / 2, x),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_solution_leaves_no_residual(name):
    equation, exact = EXACT[name]
    problem = train.Problem([equation], [], LINE)
    assert max(residuals_of(problem, *[exact] * problem.outputs).values()) < 1e-9
    assert residuals_of(problem, *[exact + x**2] * problem.outputs)["interior"] > 1e-5


def test_a_normalisation_is_one_point():
    problem = train.Problem([u(x, y).diff(x)], [J(u(x, y) ** 2, (x, 0, 1), (y, 0, 1)) - 1 / 9], SQUARE)
    assert not np.ptp(problem.regions[1].box, axis=1).any()
    assert residuals_of(problem, x * y)["condition"] < 1e-15


REFUSED = {
    "two finite limits": J(u(s), (s, 0, sp.oo)),
    "needs two finite limits for each": J(u(x), x),
    "holds another integral": J(sp.sin(J(u(r), (r, 0, s))), (s, 0, x)),
    "does not converge": J(u(s) / s, (s, 0, 1)),
    "around any spike": u(x) + J(u(s) * sp.exp(-(((s - 0.37) / 1e-3) ** 2)), (s, 0, 1)) * 1e3,
    "outside the domain": J(u(s), (s, 0, 2)),
    "give the history in a Piecewise": u(x).diff(x) + u(x - 0.3),
    "it has x = -": u(x).diff(x) + sp.Piecewise((1, x < 0.2), (u(x - 0.3), True)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_named(message):
    with pytest.raises(PinnionError, match=message):
        train.Problem([REFUSED[message]], [], LINE)


def test_every_observation_is_checked_for_its_delay():
    xs = np.insert(np.full(2**17, 0.5), 1, 0.1)
    with pytest.raises(PinnionError, match="outside the domain"):
        train.Problem([u(x).diff(x)], [], LINE, observations=train.Observed(u(x - 0.3), {x: xs}, xs))


@pytest.mark.exhaustive
def test_the_error_of_the_quadrature_is_in_the_estimate(device):
    """No rule is exact for this kernel."""
    equation = u(x) + J(u(s) / s**0.3, (s, 0, 1)) - (1 + x) - 1 / 0.7 - 1 / 1.7
    solution = quietly(train.Problem([equation], [], LINE), steps=100, device=device)
    assert within_tenfold(solution, error(solution(XS), 1 + XS))


@pytest.mark.exhaustive
def test_a_nonlocal_condition_marches(device):
    field, exact = u(x, y), sp.exp(-y) * sp.cos(x)
    conditions = [u(x, 0) - sp.cos(x), field.diff(x).subs(x, 0), J(u(s, y), (s, 0, 1)) - sp.exp(-y) * sp.sin(1)]
    problem = train.Problem([field.diff(y) - field.diff(x, 2)], conditions, SQUARE)
    solution = quietly(problem, march=y, tolerance=1e-4, device=device)
    assert error(solution(XS, YS), sp.lambdify((x, y), exact)(XS, YS)) < 1e-4
    assert solution.integrate(field, y=0.5) == pytest.approx(np.exp(-0.5) * np.sin(1), rel=1e-4)
