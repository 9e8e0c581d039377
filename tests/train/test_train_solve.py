"""`train.solve` and its solution, against exact answers."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp

from pinnion import runtime, train
from pinnion.runtime import PinnionError
from pinnion.train._solving.attempt import Watch
from support.solving import XS, YS, error

x, y, t = sp.symbols("x y t")
u = sp.Function("u")


@pytest.fixture(scope="module")
def poisson(example, device):
    calls = []
    with warnings.catch_warnings(action="error"):
        solution = train.solve(
            example("poisson").problem, steps=45, device=device, every=20, callback=lambda *given: calls.append(given)
        )
    return solution, calls


def test_poisson_reaches_its_error(poisson, example):
    assert error(poisson[0](XS, YS), example("poisson").exact(XS, YS)) < 1e-6


def test_a_solution_gives_its_evidence(poisson):
    solution, calls = poisson
    terms = ["equation", *(f"condition_{n}" for n in (1, 2, 3, 4))]
    assert (solution.reason, solution.steps) == ("steps", 45)
    assert [step for step, _ in calls] == [20, 40, 45]
    assert list(solution.history) == ["step", "loss", *terms]
    assert solution.history["loss"][19] == calls[0][1]["loss"]
    assert list(solution.held_out) == terms
    assert solution.losses["loss"] == pytest.approx(sum(solution.losses[term] for term in terms), rel=1e-9, abs=0)
    trained = solution.model.state["training/points/interior"].T
    assert solution.losses["equation"] == pytest.approx(np.mean(solution.residual(*trained) ** 2), rel=1e-6, abs=0)
    assert 0.2 < solution.held_out["equation"] / np.mean(solution.residual(XS, YS) ** 2) < 5
    assert "held out" in repr(solution)


def test_a_solution_gives_derivatives(poisson):
    expected = np.pi**2 * np.cos(np.pi * XS) * np.cos(np.pi * YS)
    assert error(poisson[0].derivative(x, "y")(XS, YS), expected) < 1e-4
    with pytest.raises(PinnionError, match="Cannot differentiate along t"):
        poisson[0].derivative(t)


def test_coordinates_come_in_any_form(poisson):
    solution, expected = poisson[0], poisson[0](XS[:6], np.full(6, 0.5))
    np.testing.assert_array_equal(solution(y=0.5, x=list(XS[:6])), expected)
    np.testing.assert_array_equal(solution(XS[:6].reshape(2, 3), 0.5), expected.reshape(2, 3))
    assert solution(XS[0], 0.5) == expected[0]
    assert solution([], []).shape == (0,)
    with pytest.raises(PinnionError, match=r"one array for each coordinate: \(x, y\)"):
        solution(XS)
    with pytest.raises(PinnionError, match=r"x is \(3000,\), y is \(3000, 1\)"):
        solution(XS, YS[:, None])


def test_a_solution_is_drawn(poisson, tmp_path):
    figure = poisson[0].plot(tmp_path / "poisson.png")
    panels = {axes.get_title(): axes for axes in figure.axes if axes.get_title()}
    assert list(panels) == ["u", "dimensionless residual", "history"]
    assert panels["u"].images[0].get_array().max() == pytest.approx(1, abs=1e-3)
    assert (tmp_path / "poisson.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_a_built_solution_evaluates_and_is_drawn_with_no_jax(poisson, tmp_path):
    path = poisson[0].build(tmp_path / "poisson", targets=["cpu:host"])
    net = runtime.load(path)
    np.testing.assert_allclose(net(np.stack([XS, YS], 1)), poisson[0](XS, YS), atol=1e-12)
    assert net.steps == 45
    assert net.step()["loss"] == pytest.approx(poisson[0].losses["loss"], rel=1e-3, abs=0)
    script = (
        "import sys; from pinnion import runtime; from pinnion.runtime.plot import plot;"
        "assert len(plot(runtime.load(sys.argv[1]), sys.argv[2]).axes) == 5; assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "plot.png"], check=True)


@pytest.mark.slow
def test_it_stops_for_the_callback_or_the_clock(example, device):
    options = {"network": train.MLP(5, 1), "optimizer": optax.adam(0.1), "points": train.Grid(0.01), "device": device}
    problem = example("cosine").problem
    stopped = train.solve(problem, callback=lambda step, losses: step >= 60, every=30, **options)
    assert (stopped.reason, stopped.steps) == ("callback", 60)
    assert stopped(0.0) == 0
    timed = train.solve(problem, seconds=1e-9, **options)
    assert (timed.reason, timed.steps) == ("seconds", 1)


@pytest.mark.parametrize(
    ("loss", "outcome"),
    [
        (lambda step: 10.0 ** (-step / 5), ("converged", 70)),
        (lambda step: 1e-8 + 10.0 ** (-step / 5), ("stalled", 220)),
        (lambda step: 1 / step, None),
        (lambda step: 1e-3 if step < 100 else 1 / step**0.5, None),
    ],
)
def test_it_stops_when_there_is_no_more_to_gain(loss, outcome):
    watch = Watch(first=0, patience=100, goal=1e-13)
    assert next(((reason, step) for step in range(1, 9999) if (reason := watch(step, loss(step)))), None) == outcome


@pytest.mark.exhaustive
def test_a_problem_in_si_units_trains_like_its_dimensionless_twin(device):
    def errors(length, seconds, cold, rise):
        mode = sp.sin(sp.pi * x / length / 2)
        problem = train.Problem(
            [sp.Eq(u(x, t).diff(t), length**2 / seconds * u(x, t).diff(x, 2))],
            [sp.Eq(u(x, 0), cold + rise * mode), sp.Eq(u(0, t), cold), u(x, t).diff(x).subs(x, length)],
            {x: (0, length), t: (0, seconds)},
        )
        found = train.solve(problem, steps=30, device=device)(XS * length, YS * seconds)
        return error((found - cold) / rise, np.sin(np.pi * XS / 2) * np.exp(-(np.pi**2) / 4 * YS))

    plain, si = errors(1, 1, 0, 1), errors(1e-3, 8.0, 300.0, 5.0)
    assert plain < 1e-5
    assert si < 2 * plain


@pytest.mark.exhaustive
def test_a_fourth_order_beam_with_a_robin_end(device):
    w = u(x)
    ends = [u(0), w.diff(x).subs(x, 0), w.diff(x, 2).subs(x, 1), w.diff(x, 3).subs(x, 1) - 3 * u(1)]
    solution = train.solve(train.Problem([w.diff(x, 4) - 1], ends, {x: (0, 1)}), steps=60, device=device)
    expected = (
        XS**2 * (6 - 4 * XS + XS**2) / 24 - XS**2 * (3 - XS) / 32
    )  # a cantilever, less its spring's force of 3/16
    assert error(solution(XS), expected) < 1e-5


@pytest.mark.slow
def test_an_unknown_field_is_found(device):
    source, known = sp.Function("s"), np.sin(2 * XS[:200]) * (1 - np.exp(-YS[:200]))
    problem = train.Problem(
        [sp.Eq(u(x, t).diff(t) + u(x, t), source(x))],
        domain={x: (0, 1), t: (0, 1)},
        observations=[train.Observed(u(x, t), {x: XS[:200], t: YS[:200]}, known)],
    )
    solution = train.solve(problem, steps=40, device=device)
    assert error(solution(XS, YS)["s"], np.sin(2 * XS)) < 1e-3
    np.testing.assert_array_equal(solution(XS, YS)["s"], solution(XS, 0.0)["s"])


@pytest.mark.slow
def test_the_users_own_points_and_normals_give_any_geometry(device, tmp_path):
    inside = np.sqrt(XS[:600, None]) * np.stack([np.cos(2 * np.pi * YS[:600]), np.sin(2 * np.pi * YS[:600])], 1)
    rim = np.stack([np.cos(angles := np.linspace(0, 2 * np.pi, 100)), np.sin(angles)], 1)

    def robin(u, point, data):
        return jax.grad(u)(point) @ data["normal"] + u(point) - data["wanted"]

    def laplace(u, point, data):
        return jnp.trace(jax.hessian(u)(point))

    wall = train.Residual("wall", robin, rim, data={"normal": rim, "wanted": 3 * rim[:, 0] * rim[:, 1]})
    problem = train.Problem([train.Residual("laplace", laplace, inside)], [wall], {x: (-1, 1), y: (-1, 1)})
    solution = train.solve(problem, steps=40, network=train.MLP(12, 2), device=device)
    assert error(solution(*inside.T), inside[:, 0] * inside[:, 1]) < 1e-4
    assert len(solution.plot(tmp_path / "disc.png").axes[0].collections[0].get_offsets()) == 600


@pytest.mark.slow
def test_overfitting_is_warned_of(example, device):
    with pytest.warns(UserWarning, match="held-out residual of equation is far above"):
        solution = train.solve(example("cosine").problem, points=train.Grid(0.25), device=device)
    assert solution.reason == "converged"
