"""Conditions that an ansatz holds exactly."""

import numpy as np
import pytest
import sympy as sp

from pinnion import train
from pinnion.runtime import PinnionError
from support.solving import XS, YS, error, quietly, within_tenfold

x, t, k = sp.symbols("x t k")
u, v = sp.symbols("u v", cls=sp.Function)
U, L = u(x, t), 3e-6
slow = pytest.mark.slow


@slow
def test_a_rod_in_si_units_keeps_its_ends_from_the_first_step(device):
    equation, ends = u(x).diff(x, 2) + 5 * sp.exp(x / L) / L**2, [u(0) - 300, u(L) - 310]
    ansatz = {u(x): 300 + 10 * x / L + x * (L - x) * u(x)}
    problem = train.Problem([equation], ends, {x: (0, L)}, ansatz=ansatz)
    assert str(problem).count("held by the ansatz") == 2
    solution = quietly(problem, steps=20, device=device)
    exact = 305 + (5 + 5 * np.e) * XS - 5 * np.exp(XS)
    assert solution([0, L]).tolist() == [300, 310] and solution.losses["condition_1"] == 0
    assert error(solution(L * XS), exact) < 1e-8 and within_tenfold(solution, error(solution(L * XS), exact))
    assert error(solution.derivative(x)(L * XS), (5 + 5 * np.e - 5 * np.exp(XS)) / L) < 1e-5


@slow
def test_other_conditions_are_trained_and_it_marches(device):
    conditions = [u(x, 0) - sp.sin(x), u(0, t), U.diff(x).subs(x, sp.pi / 2)]
    problem = train.Problem([U.diff(t) - U.diff(x, 2)], conditions, {x: (0, sp.pi / 2), t: (0, 2)}, ansatz={U: x * U})
    solution = quietly(problem, march=t, tolerance=1e-4, network=train.MLP(10), points=train.Sobol(300), device=device)
    assert not solution(0.0, 2 * YS).any()
    assert error(solution(np.pi / 2 * XS, 2 * YS), np.sin(np.pi / 2 * XS) * np.exp(-2 * YS)) < 1e-4


@slow
def test_residuals_observations_and_unknowns_see_the_whole_field(device):
    """u' = i u from u(0) = k, where k = 2 is known only through one observation."""
    rate = train.Residual("size", lambda u, point: abs(u(point)) - 2, XS[:20])
    seen = train.Observed(u(x), {x: [1.0]}, [2 * np.exp(1j)])
    problem = train.Problem(
        [u(x).diff(x) - sp.I * u(x)],
        [rate],
        {x: (0, 1)},
        unknowns={k: 1.0},
        observations=[seen],
        ansatz={u(x): k + x * u(x)},
    )
    solution = quietly(problem, steps=40, device=device)
    assert solution(0.0) == solution.unknowns["k"] and error(solution(XS), 2 * np.exp(1j * XS)) < 1e-5


@pytest.mark.parametrize(
    ("form", "condition", "is_held"),
    [
        (sp.sin(np.pi * x / L) * U, u(L, t), True),
        (0.1 * 3 + x * U, u(0, t) - 0.3, True),
        (1e-12 * t + x**2 * U, U.diff(x).subs(x, 0), True),
        (x * U, U.diff(x).subs(x, 0), False),
        (x * U, u(L, t), False),
        (1e-20 * U, u(0, t), False),
    ],
)
def test_a_held_condition_is_recognised_through_rounding_and_units(form, condition, is_held):
    problem = train.Problem([U.diff(t) - U.diff(x, 2)], [condition], {x: (0, L), t: (0, 1)}, ansatz={U: form})
    assert ("held by the ansatz" in str(problem)) == is_held


@pytest.mark.parametrize(
    ("ansatz", "message"),
    [
        ({U: 2e-12 + x * U}, "contradicts condition: it misses it by 1e-12"),
        (x * U, "must be a dict"),
        ({u: x * U}, "must map a field of coordinates"),
        ({U: x * t}, "must hold u"),
        ({U: U - u(0, t)}, "at no other place"),
        ({U: U + U.diff(x)}, "no derivative"),
        ({U: k * U}, "uses the symbol k"),
        ({v(x): t * v(x)}, "uses t, which is not among"),
    ],
)
def test_a_mistaken_ansatz_is_refused(ansatz, message):
    with pytest.raises(PinnionError, match=message):
        train.Problem([U.diff(t) - U.diff(x, 2)], [u(0, t) - 1e-12], {x: (0, 1), t: (0, 1)}, ansatz=ansatz)
