"""Slabs of time, against exact answers."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp

from pinnion import runtime, train
from pinnion.runtime import PinnionError
from support import inline_hosts
from support.native_host import Host
from support.solving import XS, YS, error, quietly, within_tenfold

x, t, k = sp.symbols("x t k")
u = sp.Function("u")
U = u(x, t)
GROWTH, TS = train.ODE(lambda n, t: n * (1 - n), 1e-6, (0, 25)), 25 * XS
GROWN = 1 / (1 + (1e6 - 1) * np.exp(-TS))
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def growth(device):
    return quietly(GROWTH, device=device)


@slow
def test_growth_from_a_trace_is_found_in_slabs(growth):
    assert growth.tried == ("slabs of t",) and growth.reason == "converged"
    assert growth.slabs[[0, -1]].tolist() == [0, 25] and np.ptp(np.diff(growth.slabs)) > 0.1
    assert error(growth(TS), GROWN) < 1e-6 and within_tenfold(growth, error(growth(TS), GROWN))
    np.testing.assert_allclose(growth(TS), GROWN, rtol=1e-5)  # each slab has its own scale
    assert error(growth.derivative("t")(TS), GROWN * (1 - GROWN)) < 1e-5
    assert growth.history["step"][-1] == growth.steps
    assert f"in {len(growth.slabs) - 1} slabs" in str(growth)


@slow
@pytest.mark.parametrize("gpus", [(), pytest.param(("cuda", "hip"), marks=exhaustive)], ids=["cpu", "gpus"])
@pytest.mark.usefixtures("few_tiles")
def test_one_artifact_picks_the_slab_on_every_target(growth, tmp_path, stand_in, require, gpus):
    path = growth.build(tmp_path / "growth", targets=["cpu:host", *gpus, "native", "inline"], derivatives=True)
    checks = runtime.load(path).manifest.checks
    assert len(growth.slabs) > 5 and len(checks["hand_over"].more) < 6  # not one for each slab, each with all the state
    ts = np.append(TS[:200], growth.slabs)[:, None]
    expected = growth(ts[:, 0])
    for device in ("cpu", *gpus):
        net = runtime.load(path, device=device)
        np.testing.assert_allclose(net(ts), expected, rtol=1e-9)
        assert error(net.call("jacobian", ts).ravel(), expected * (1 - expected)) < 1e-5
        net.fit(25)
        np.testing.assert_allclose(net(ts), expected, rtol=1e-5)
    require("gfortran")
    for host in ("c", "fortran"):
        np.testing.assert_allclose(inline_hosts.call(host, path, ts)["y"], expected, rtol=1e-9)
    host, found = Host(path), np.zeros(len(ts))
    host.predict(len(ts), ts, found)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@slow
def test_the_model_of_slabs_follows_a_changed_parameter(device):
    problem = train.ODE(lambda n, t, rate: rate * n * (1 - n), 1e-6, (0, 25), parameters={"rate": 1.0})
    solution = quietly(problem, march=t, device=device)
    steps, changed = solution.steps, 1 / (1 + (1e6 - 1) * np.exp(-1.02 * TS))
    solution.model.set_state({"parameters/rate": 1.02})
    assert not solution.success and within_tenfold(solution, error(solution(TS), changed))
    solution.model.fit(more := 30)
    assert solution.steps == steps + more
    assert solution.success and within_tenfold(solution, error(solution(TS), changed))


@slow
def test_a_number_of_steps_or_a_refusal_keeps_to_one_network(device):
    for options in ({"steps": 30}, {"march": False, "seconds": 1}):
        with pytest.warns(UserWarning, match="may be wrong"):
            solution = train.solve(GROWTH, device=device, **options)
        assert solution.slabs is None and solution.steps == options.get("steps", solution.steps)


@slow
def test_a_blow_up_is_placed_and_what_came_before_is_kept(device):
    with pytest.warns(UserWarning, match=r"blows up at t = (1|0\.9999\d*): it grows without bound"):
        solution = train.solve(train.ODE(lambda n, t: n**2, 1.0, (0, 2)), device=device)
    assert (solution.reason, solution.success) == ("blowup", False)
    np.testing.assert_allclose(solution(0.999 * XS), 1 / (1 - 0.999 * XS), rtol=1e-4)
    assert np.isnan(solution(1.5))


@slow
def test_progress_shows_the_time_reached(device, monkeypatch, capsys):
    monkeypatch.setenv("PINNION_QUIET", "0")
    with pytest.warns(UserWarning, match="come only as far as t = "):
        train.solve(GROWTH, march=t, steps=40, device=device)
    assert " of 25, slab " in capsys.readouterr().err


@slow
def test_a_wave_marches_with_its_value_and_its_rate(device):
    conditions = [u(x, 0) - sp.sin(x), U.diff(t).subs(t, 0), u(0, t), u(sp.pi, t)]
    problem = train.Problem([U.diff(t, 2) - U.diff(x, 2)], conditions, {x: (0, sp.pi), t: (0, 6)})
    solution = quietly(problem, march=t, tolerance=1e-3, network=train.MLP(12), points=train.Sobol(400), device=device)
    found = error(solution(np.pi * XS, 6 * YS), np.sin(np.pi * XS) * np.cos(6 * YS))
    assert len(solution.slabs) > 2 and found < 1e-3 and within_tenfold(solution, found)
    faster = train.Problem([U.diff(t, 2) - 1.21 * U.diff(x, 2)], conditions, {x: (0, sp.pi), t: (0, 6)})
    warm = quietly(faster, start=solution, tolerance=1e-3, points=train.Sobol(400), device=device)
    assert error(warm(np.pi * XS, 6 * YS), np.sin(np.pi * XS) * np.cos(6.6 * YS)) < 1e-3


@exhaustive
def test_a_complex_periodic_problem_marches(device):
    conditions = [u(x, 0) - sp.exp(sp.I * x), u(0, t) - u(2 * sp.pi, t)]
    problem = train.Problem([U.diff(t) + U.diff(x) - sp.I * U], conditions, {x: (0, 2 * sp.pi), t: (0, 20)})
    solution = quietly(problem, march=True, tolerance=1e-3, device=device)
    assert within_tenfold(solution, error(solution(2 * np.pi * XS, 20 * YS), np.exp(2j * np.pi * XS)))
    assert solution.losses["condition_2"] == 0


class Small(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(jnp.tanh(nn.Dense(12, bias_init=nn.initializers.normal(1))(x)))


@slow
@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"network": Small()}, {"optimizer": optax.adam(3e-3)}, {"scaling": False}],
    ids=["float32", "flax", "adam", "unscaled"],
)
def test_the_users_options_hold_in_every_slab(device, options):
    problem = train.ODE(lambda n, t: n * (1 - n), 0.01, (0, 10))
    solution = quietly(problem, march=t, tolerance=1e-2, device=device, **options)
    found = error(solution(10 * XS), 1 / (1 + 99 * np.exp(-10 * XS)))
    assert found < 1e-2 and within_tenfold(solution, found)


@pytest.mark.parametrize(
    ("conditions", "more", "options", "message"),
    [
        ([u(x, 0)], {}, {"march": "z"}, "must be None, False or one of x, t"),
        ([u(0, t)], {}, {"march": x}, "order 2 in x"),
        ([u(x, 1)], {}, {"march": t}, "holds neither at t = 0 alone"),
        ([u(x, 0) - k], {"unknowns": {k: 1.0}}, {"march": t}, "unknowns belong to the whole span"),
        ([u(x, 0)], {"ansatz": {U: t * U}}, {"march": t}, "its ansatz holds condition"),
        ([u(x, 0)], {}, {"march": t, "points": np.eye(2)}, "points of your own"),
        ([u(x, 0)], {}, {"tolerance": 0}, "`tolerance` must be a relative error"),
        ([u(x, 0)], {}, {"start": "artifacts/heat"}, "`start` must be a solution"),
    ],
)
def test_what_cannot_be_done_is_refused_before_compiling(conditions, more, options, message):
    problem = train.Problem([U.diff(t) - U.diff(x, 2) - 1], conditions, {x: (0, 1), t: (0, 1)}, **more)
    with pytest.raises(PinnionError, match=message):
        train.solve(problem, **options)


@slow
@pytest.mark.parametrize("march", [pytest.param(None, marks=exhaustive), True])
def test_a_short_pulse_is_not_stepped_over(device, march):
    def rate(c, t):
        return -0.02 * c + jnp.exp(-(((t - 50) / 0.005) ** 2)) / (0.005 * np.pi**0.5)

    solution = quietly(train.ODE(rate, 1.0, (0, 168)), march=march, seconds=np.inf, device=device)
    ts = np.arange(168) + 0.5
    assert error(solution(ts), np.exp(-0.02 * ts) + (ts > 50) * np.exp(-0.02 * (ts - 50))) < 1e-5


@exhaustive
def test_slabs_go_as_far_as_the_equation_has_a_value(device):
    with pytest.warns(UserWarning, match=r"cannot go past t = (2|1\.99\d*), where the equation"):
        solution = train.solve(train.ODE(lambda h, t: -1.5 * jnp.sqrt(2 - t), 8**0.5, (0, 3)), device=device)
    assert error(solution(1.9 * XS), (2 - 1.9 * XS) ** 1.5) < 1e-6


@exhaustive
def test_what_grows_from_a_rounding_error_is_not_believed(device):
    """With no predators there never are any, but the least trace of one takes over."""
    problem = train.ODE(lambda n, t: n * jnp.array([1 - n[1], n[0] - 1]), [1.0, 0.0], (0, 10))
    with pytest.warns(UserWarning, match="The problem magnifies errors"):
        assert not train.solve(problem, device=device).success


@slow
def test_a_periodic_problem_marches_with_a_periodic_network(device):
    x, u = sp.Symbol("x"), sp.Function("u")
    conditions = [u(x, 0) - sp.sin(2 * sp.pi * x), u(0, t) - u(1, t)]
    problem = train.Problem([u(x, t).diff(t) + u(x, t).diff(x)], conditions, {x: (0, 1), t: (0, 0.1)})
    solution = quietly(problem, march=t, tolerance=1e-3, device=device)
    assert error(solution(XS, 0.1), np.sin(2 * np.pi * (XS - 0.1))) < 1e-3
    assert solution.losses["condition_2"] == 0
