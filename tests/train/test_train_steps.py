"""Compiled training steps: they follow JAX, whatever the threads, and obey the state that a host changes."""

import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp
from flax import nnx

from pinnion import runtime, train
from pinnion.export.for_device import build_for_device
from pinnion.train._solving.program import Formulation
from support.pinn_reference import InJax
from support.small_programs import shared_however_small

x = sp.Symbol("x")
u = sp.Function("u")
SMALL = train.MLP(8, 1)


def wave(**more):
    return train.Problem([u(x).diff(x, 2) + 9 * sp.sin(3 * x)], [u(0), u(1) - np.sin(3)], {x: (0, 1)}, **more)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, device):
    """Just the training entry points, which compile sooner: the program, and a function that loads it."""

    def run(problem, **options):
        formulation = Formulation(problem, **options)
        program, path = formulation.program(formulation.training()), tmp_path_factory.mktemp("pinn") / "net"
        build_for_device(program, path, device)
        return program, lambda threads=1: runtime.load(path, device=device, threads=threads)

    return run


@pytest.fixture(scope="module")
def adam(compiled, example):
    points = train.Random(300, every=40)
    with shared_however_small():
        return compiled(example("burgers").problem, network=train.MLP(8, 2), optimizer=optax.adam(1e-2), points=points)


def weights(state):
    return np.concatenate([array.ravel() for name, array in sorted(state.items()) if name.startswith("params/")])


@pytest.mark.slow
def test_100_adam_steps_follow_jax(adam):
    reference, net = InJax(adam[0]), adam[1]()
    expected = [reference.step() for _ in range(100)]
    assert net.fit(100) == pytest.approx(expected[-1], rel=1e-8)
    assert expected[-1]["loss"] < 0.7 * expected[0]["loss"]
    np.testing.assert_allclose(weights(net.state), weights(reference.state), atol=1e-9)
    assert not np.array_equal(net.state["training/points/interior"], adam[0].state["training/points/interior"])


@pytest.mark.slow
def test_bits_do_not_depend_on_how_steps_are_cut_into_calls(adam, tmp_path):
    whole, cut, resumed = adam[1](), adam[1](), adam[1]()
    whole.fit(90)
    for _ in range(45):
        cut.step()
    cut.save(tmp_path / "half.safetensors")
    resumed.restore(tmp_path / "half.safetensors")
    resumed.fit(45)
    np.testing.assert_equal(resumed.state, whole.state)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_match_one_thread(adam, threads):
    alone, shared = adam[1](), adam[1](threads)
    assert shared.fit(50) == pytest.approx(alone.fit(50), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("points", "woken"), [(600, 0), (200_000, 2)])
def test_a_step_wakes_only_the_threads_that_it_can_keep_busy(compiled, device, points, woken):
    load = compiled(wave(), network=train.MLP(16, 2), optimizer=optax.adam(1e-2), points=train.Sobol(points))[1]
    alone, shared, before = load(), load(3), set(threading.enumerate())
    assert shared.fit(9) == pytest.approx(alone.fit(9), rel=1e-9 if woken else 0, abs=0)
    assert len(set(threading.enumerate()) - before) == woken * (device == "cpu")


@pytest.mark.slow
def test_a_host_changes_weights_rate_and_points(adam):
    net = adam[1]()
    net.set_state({"optimizer/rate": 0.0})
    before = net.step()
    net.set_state({"training/weights/condition_1": 5.0})
    assert net.step() == pytest.approx(before | {"loss": before["loss"] + 4 * before["condition_1"]})
    net.set_state({"training/points/condition_1": np.zeros_like(net.state["training/points/condition_1"])})
    assert net.step()["condition_1"] < 0.1 * before["condition_1"]  # the network starts near 0, as is -sin(0)
    np.testing.assert_array_equal(weights(net.state), weights(adam[0].state))


@pytest.mark.slow
def test_a_term_that_is_not_finite_is_named(adam):
    net = adam[1]()
    net.set_state({"training/points/condition_2": net.state["training/points/condition_2"] * np.nan})
    with pytest.raises(runtime.PinnionError, match=r"Step 1 .*'loss' is nan, 'condition_2' is nan\. "):
        net.step()


@pytest.mark.slow
def test_the_gpu_form_of_a_step_gives_the_same():
    program = train.program(wave(), network=SMALL, points=train.Adaptive(800, every=2))
    on_cpu, on_gpu = InJax(program), InJax(program, workers=2, family="gpu")
    for _ in range(4):
        assert on_gpu.step() == pytest.approx(on_cpu.step(), rel=1e-8)


@pytest.mark.slow
def test_both_forms_of_gauss_newton_take_the_same_steps(compiled):
    """The same points twice over change nothing but which of JJ' and J'J is smaller."""
    points = np.linspace(0, 1, 16)
    few, many = (compiled(wave(), network=SMALL, points=np.tile(points, n))[1]() for n in (1, 2))
    assert [stage.name for stage in few.manifest.entries["step"].stages] == ["solve"]
    assert len(many.manifest.entries["step"].stages) > 1
    assert few.fit(8) == pytest.approx(many.fit(8), rel=1e-5)
    assert few.fit(30)["loss"] < 1e-9


@pytest.mark.slow
def test_optimisers_take_their_turns(compiled):
    stages = [(optax.adam(1e-2), 30), (train.LBFGS(), 100), train.GaussNewton()]
    program, load = compiled(wave(), network=SMALL, optimizer=stages, points=train.Sobol(64))
    reference, net = InJax(program), load()
    assert net.fit(35) == pytest.approx([reference.step() for _ in range(35)][-1], rel=1e-6)
    losses = [net.step()["loss"] for _ in range(95)]
    assert (np.diff(losses) <= 0).all()
    assert losses[-1] < 1e-3
    assert net.state["optimizer/3/damping"] == 1
    assert net.fit(50)["loss"] < 1e-9
    assert net.state["optimizer/1/0/count"] == 30


@pytest.mark.slow
def test_optax_lbfgs_runs_with_its_own_line_search(compiled):
    net = compiled(wave(), network=SMALL, optimizer=optax.lbfgs(), points=train.Sobol(64))[1]()
    assert net.fit(200)["loss"] < 1e-4


@pytest.mark.slow
def test_balancing_evens_out_the_gradients(compiled):
    options = {"network": SMALL, "optimizer": optax.sgd(0.0), "points": train.Sobol(32)}
    net = compiled(wave(), balance=1, **options)[1]()
    net.fit(300)
    program, norms = train.program(wave(), **options), []
    reference = InJax(program)
    for term in wave().terms:
        reference.state |= {name: net.state[name] * name.endswith(term) for name in net.state if "/weights/" in name}
        found = reference.run(program.entries["step"].stages[0], {})
        norms.append(np.sqrt(sum(np.sum(part**2) for name, part in found.items() if name.startswith("gradient/"))))
    np.testing.assert_allclose(norms, norms[0], rtol=1e-6)


@pytest.mark.slow
def test_a_host_replaces_the_observations(compiled):
    k, xs = sp.Symbol("k"), np.linspace(0, 1, 20)
    seen = train.Observed(u(x), {x: xs}, np.exp(xs), name="probe")
    problem = train.Problem([u(x).diff(x) - k * u(x)], [], {x: (0, 1)}, unknowns={k: 0.5}, observations=[seen])
    net = compiled(problem, network=SMALL, points=train.Sobol(32))[1]()
    for rate in 1.0, 0.7:
        net.set_state({"training/data/probe/values": np.exp(rate * xs)[:, None]})
        net.fit(60)
        assert net.state["params/unknowns/k"] == pytest.approx(rate, abs=1e-4)


class Complex(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(1, 8, param_dtype=jnp.complex64, rngs=rngs)
        self.last = nnx.Linear(8, 1, param_dtype=jnp.complex64, rngs=rngs)

    def __call__(self, z):
        return self.last(jnp.tanh(self.first(z) / 2))


@pytest.mark.slow
def test_a_flax_module_with_complex_weights_descends(compiled):
    problem = train.ODE(lambda u, t: 2j * u, 1 + 0j, (0, 1))
    stages = [(optax.adam(1e-2), 200), train.GaussNewton()]
    net = compiled(problem, network=Complex(), optimizer=stages, points=train.Sobol(64))[1]()
    assert net.state["params/network/first/kernel"].dtype == np.complex128
    assert net.step()["loss"] > 30 * net.fit(199)["loss"]
    assert net.fit(60)["loss"] < 1e-10
