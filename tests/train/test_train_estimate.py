"""`solution.error` against the true error, and the warning for each way of being wrong."""

import warnings

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import sympy as sp

from pinnion import train
from support.solving import XS, YS, error, quietly, within_tenfold

x, y, t, k = sp.symbols("x y t k")
u, v = sp.symbols("u v", cls=sp.Function)
SINE = u(x).diff(x, 2) + sp.pi**2 * sp.sin(sp.pi * x)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@slow
def test_the_estimate_follows_the_error_as_training_goes_on(device):
    with pytest.warns(UserWarning, match="may be wrong: its error is about .* Raise `steps`"):
        solution = train.solve(train.Problem([SINE], [u(0), u(1)], {x: (0, 1)}), steps=2, device=device)
    verdicts = []
    for _ in range(4):
        assert solution.error == pytest.approx(error(solution(XS), np.sin(np.pi * XS)), rel=0.2)
        verdicts.append(solution.success)
        solution.model.fit(10)
    assert not verdicts[0] and verdicts[-1]
    assert f"{solution.error:.1e}  (estimated" in str(solution)
    assert f"{solution.error:.1e}" in solution.plot().get_suptitle()


@slow
def test_a_tolerance_is_aimed_for_and_warned_above(device):
    problem = train.Problem([SINE], [u(0), u(1)], {x: (0, 1)})
    rough, fine = (quietly(problem, tolerance=tolerance, device=device) for tolerance in (1e-2, 1e-8))
    assert rough.steps < fine.steps
    assert error(rough(XS), np.sin(np.pi * XS)) < 1e-2 and error(fine(XS), np.sin(np.pi * XS)) < 1e-8
    with pytest.warns(UserWarning, match="which is over 1e-12"):
        assert not train.solve(problem, steps=40, tolerance=1e-12, device=device).success


@slow
def test_a_system_is_judged_by_its_worst_field(device):
    equations = [u(x).diff(x, 2) + 1e6 * v(x), v(x).diff(x, 2) + 9e-6 * sp.sin(3 * x)]
    ends = [u(0), u(1) - sp.sin(3) / 9, v(0), v(1) - 1e-6 * sp.sin(3)]
    solution = quietly(train.Problem(equations, ends, {x: (0, 1)}), steps=25, device=device)
    found = solution(XS)
    assert within_tenfold(solution, max(error(9 * found["u"], np.sin(3 * XS)), error(1e6 * found["v"], np.sin(3 * XS))))


@slow
def test_a_complex_ode(device):
    solution = quietly(train.ODE(lambda z, t: 5j * z, 1 + 0j, (0, 1)), steps=25, device=device)
    assert within_tenfold(solution, error(solution(XS), np.exp(5j * XS)))


@slow
def test_a_small_loss_on_the_users_points_does_not_pass_for_a_small_error(device):
    """Laplace's equation on an L, whose solution is singular at the inner corner."""

    def exact(xs, ys):
        return np.hypot(xs, ys) ** (2 / 3) * np.sin(2 / 3 * (np.arctan2(ys, xs) % (2 * np.pi)))

    points = 2 * np.stack([XS, YS], 1) - 1
    points = points[(points[:, 0] < 0) | (points[:, 1] > 0)]
    corners = np.array([(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1), (0, 0)])
    rim = np.stack([np.interp(np.linspace(0, 6, 240), range(7), column) for column in corners.T], 1)
    wall = train.Residual("wall", lambda u, point, wanted: u(point) - wanted, rim, data=exact(*rim.T))
    problem = train.Problem([u(x, y).diff(x, 2) + u(x, y).diff(y, 2)], [wall], {x: (-1, 1), y: (-1, 1)})
    with pytest.warns(UserWarning, match="may be wrong"):
        solution = train.solve(problem, points=points[:600], steps=120, device=device)
    assert error(solution(*points.T), exact(*points.T)) > 1e-3 > solution.losses["loss"]


@slow
def test_an_unknowns_standard_error_is_that_of_least_squares(device):
    from scipy.optimize import curve_fit

    ts = np.linspace(0.05, 2, 60)
    noisy = np.exp(-1.3 * ts) + np.random.default_rng(0).normal(0, 0.003, 60)
    problem = train.ODE(lambda n, t, k: -k * n, 1.0, (0, 2), unknowns={"k": 1.0}, observations=(ts, noisy))
    with pytest.warns(UserWarning, match="observations' misfit"):
        solution = train.solve(problem, device=device)
    (fitted,), ((variance,),) = curve_fit(lambda ts, k: np.exp(-k * ts), ts, noisy)
    assert solution.standard_errors["k"] == pytest.approx(np.sqrt(variance), rel=0.2)
    assert solution.unknowns["k"] == pytest.approx(fitted, abs=np.sqrt(variance))
    assert not solution.tried


class Pinned(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * (1 - x) * nn.Dense(1)(jnp.tanh(nn.Dense(12)(3 * x - 1)))


@slow
def test_a_module_that_holds_the_conditions_needs_physical_coordinates(device):
    problem = train.Problem([SINE], domain={x: (0, 1)})
    with pytest.warns(UserWarning, match="physical coordinates.*scaling=False"):
        train.solve(problem, network=Pinned(), steps=40, device=device)
    solution = quietly(problem, network=Pinned(), steps=40, scaling=False, device=device)
    assert within_tenfold(solution, error(solution(XS), np.sin(np.pi * XS)))


@slow
def test_an_end_at_which_the_equation_degenerates_needs_no_condition(device):
    equation = u(x, t).diff(t) - ((1 - x**2) * u(x, t).diff(x)).diff(x)
    solution = quietly(train.Problem([equation], [u(x, 0) - x], {x: (-1, 1), t: (0, 1)}), steps=30, device=device)
    assert within_tenfold(solution, error(solution(2 * XS - 1, YS), (2 * XS - 1) * np.exp(-2 * YS)))


HEAT = u(x, t).diff(t) - u(x, t).diff(x, 2)
FAULTS = {
    "no conditions": ([SINE], [], {}, "condition seems to be missing"),
    "only slopes": ([u(x).diff(x, 2)], [u(x).diff(x).subs(x, end) - 1 for end in (0, 1)], {}, "condition seems to be"),
    "an open end": ([HEAT], [u(x, 0) - sp.sin(x), u(0, t)], {}, "condition seems to be missing"),
    "no start": ([u(x, t).diff(t) - 30 * u(x, t).diff(x, 2) - 1], [u(0, t), u(1, t)], {}, "condition seems to be"),
    "no inflow": ([u(x, t).diff(t) + 5 * u(x, t).diff(x)], [u(x, 0) - x, u(1, t) - 1 + 5 * t], {}, "condition seems"),
    "one field open": (
        [HEAT, v(x, t).diff(t) - v(x, t).diff(x, 2) - u(x, t)],
        [u(x, 0) - sp.sin(sp.pi * x), v(x, 0) - 1, u(0, t), u(1, t)],
        {},
        "condition seems to be missing",
    ),
    "an eigenproblem": ([u(x).diff(x, 2) + k * u(x)], [u(0), u(1)], {k: 8.0}, "trivial solution"),
    "no solution": ([u(x).diff(x, 2) + 9 * sp.exp(u(x))], [u(0), u(1)], {}, "stalled at a large loss"),
}


NOT_IN_CI = ("only slopes", "no solution", "one field open", "no start", "no inflow")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=exhaustive if name in NOT_IN_CI else slow) for name in FAULTS]
)
def test_a_fault_in_the_problem_is_named(device, name):
    equations, conditions, unknowns, advice = FAULTS[name]
    domain = {x: (0, 1), t: (0, 0.1)} if equations[0].has(t) else {x: (0, 1)}
    with warnings.catch_warnings(record=True, action="always") as warned:
        solution = train.solve(train.Problem(equations, conditions, domain, unknowns=unknowns), device=device)
    assert len(warned) == 1 and advice in str(warned[0].message), [str(w.message) for w in warned]
    assert not solution.success and advice in str(solution)


@slow
def test_a_source_between_the_points_shows_in_the_error(device):
    spike = sp.exp(-(((x - 0.37) / 2e-5) ** 2)) / (2e-5 * sp.sqrt(sp.pi))
    with pytest.warns(UserWarning, match="may be wrong"):
        solution = train.solve(
            train.Problem([u(x).diff(x, 2) + 1 + spike], [u(0), u(1)], {x: (0, 1)}), steps=40, device=device
        )
    exact = XS * (1 - XS) / 2 + np.minimum(0.63 * XS, 0.37 * (1 - XS))
    assert solution.error == pytest.approx(error(solution(XS), exact), rel=0.2)


@slow
def test_a_start_at_rest_is_no_trivial_solution(device):
    assert np.abs(quietly(train.ODE(lambda n, t: -n, 0.0, (0, 1)), device=device)(XS)).max() < 1e-6


@slow
def test_a_coefficient_may_be_infinite_at_an_end(device):
    lane_emden = u(x).diff(x, 2) + 2 / x * u(x).diff(x) + u(x) ** 5
    solution = quietly(train.Problem([lane_emden], [u(0) - 1, u(x).diff(x).subs(x, 0)], {x: (0, 10)}), device=device)
    found = error(solution(10 * XS), (1 + (10 * XS) ** 2 / 3) ** -0.5)
    assert found < 1e-6 and within_tenfold(solution, found)


@pytest.mark.slow
def test_a_smooth_error_of_a_beam_is_seen(device):
    """Early on, the residual is small and the error large."""
    ends = [u(0), u(x).diff(x).subs(x, 0), *(u(x).diff(x, order).subs(x, 1) for order in (2, 3))]
    with warnings.catch_warnings(action="ignore"):
        solution = train.solve(train.Problem([u(x).diff(x, 4) - 24], ends, {x: (0, 1)}), steps=20, device=device)
    assert solution.error == pytest.approx(error(solution(XS), XS**2 * (6 - 4 * XS + XS**2)), rel=0.2)
