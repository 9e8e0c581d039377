"""What cannot fit in memory is refused before any is taken."""

import contextlib
import resource
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp
from flax import linen, nnx

from pinnion import export, train
from pinnion.runtime import PinnionError
from pinnion.runtime.support import memory
from pinnion.train._networks.kinds import count_weights
from pinnion.train._solving.program import Formulation

x, t = sp.symbols("x t")
u = sp.Function("u")
ADAM = optax.adam(1e-3)


@contextlib.contextmanager
def capped(room):
    """As under `ulimit -v`, with `room` bytes to spare."""
    jnp.zeros(1).block_until_ready()  # JAX's threads take address space
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + int(room), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture(scope="module")
def heat():
    conditions = [u(x, 0) - sp.sin(sp.pi * x), u(0, t), u(1, t)]
    return train.Problem([u(x, t).diff(t) - u(x, t).diff(x, 2)], conditions, {x: (0, 1), t: (0, 1)})


WIDE = linen.Sequential([linen.Dense(10**5), linen.Dense(10**5), linen.Dense(1)])
TOO_LARGE = {
    r"100,060,000 points needs at least 6\.4 GB.*Use fewer": {"points": train.Sobol(10**8)},
    r"10,000,600,000 points needs at least 640\.0 GB": {"points": train.Random(10**10), "optimizer": ADAM},
    "3,000,000,010 points": {"points": train.Adaptive(10, boundary=1e9)},
    "64,040,004 points": {"points": train.Grid(1 / 8000)},
    r"2,000,006,000,001 weights needs at least 64\.0 TB.*narrower": {"network": train.MLP(10**6, 3)},
    "network of 419,999,999,661 weights": {"network": train.MLP(20, 10**9), "optimizer": ADAM},
    "network of 400,000,000,501 weights": {"network": train.MLP(fourier=10**10)},
    "network of 10,000,500,001 weights": {"network": WIDE},
    r"GaussNewton on 329,985 weights and 1,216 residuals needs at least 6\.5 GB.*adam": {"network": train.MLP(256, 6)},
    r"LBFGS on 501 weights.*shorter history": {"optimizer": [(ADAM, 10), train.LBFGS(10**8)]},
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_formulation_that_cannot_fit_is_refused(heat, message):
    with capped(1e9), pytest.raises(PinnionError, match=message) as refusal:
        train.solve(heat, **TOO_LARGE[message])
    assert "ulimit -v" in str(refusal.value)


def test_what_fits_is_not_refused(heat):
    with capped(1e9):
        train.program(heat, network=train.MLP(256, 6), points=train.Sobol(10**5), optimizer=ADAM)
        train.program(heat, network=train.MLP(256, 6), points=train.Sobol(10**5), batch=8)


def test_what_fits_but_would_take_hours_is_named(heat):
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"3e\+12 multiplications.*fewer"):
        train.program(heat, points=train.Sobol(10**7))


@pytest.mark.parametrize(
    "network",
    [train.MLP(5, 3, fourier=2, periodic=x), train.MLP(3, 1, complex_weights=True), linen.Dense(2), None],
)
def test_weights_and_points_are_counted_before_they_are_made(network):
    network = network or nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    problem = train.Problem([u(x, t).diff(t) - sp.I * u(x, t)], [u(x, 0) - 1, u(0, 1)], {x: (0, 1), t: (0, 1)})
    assert count_weights(network, problem) == Formulation(problem, network=network).ansatz.size
    for sampler in train.Grid([0.3, 0.1]), train.Sobol(50):
        for region in problem.regions:
            where = region.box, region.name == "interior"
            assert sampler.size(*where) == len(sampler.draw(where[0], np.random.default_rng(0), where[1]))


def inference(fn, *shape, **options):
    return export.inference(fn, {"x": export.rows(*shape)}, **options)


EXPORTS = {
    r"needs at least 2\.6 TB.*shape of one row": lambda: inference(jnp.sin, 10**10),
    "Checking the inputs": lambda: export.inference(jnp.sin, {"x": export.fixed(10**5, 10**5)}),
    "Checking the labels": lambda: export.training(None, None, ADAM, {"x": export.rows()}, {"y": export.rows(10**9)}),
    "One call of 'predict'": lambda: inference(lambda x: x[:, None] * x[:, :, None], 10**4),
    "Jacobian along 30,000 directions": lambda: inference(jnp.sin, 30000, derivatives=True),
    "JAX could not run 'predict'": lambda: export.inference(
        lambda x: jnp.sin(x[:, None] - x).sum(1), {"x": export.fixed(10**5)}
    ),
    "Tracing ran out of memory": lambda: inference(lambda x: x + np.ones(10**10).sum(), 1),
}


@pytest.mark.parametrize("message", EXPORTS)
def test_an_export_that_cannot_fit_is_refused(message, tmp_path):
    with capped(1e9), pytest.raises(PinnionError, match=message):
        export.build(EXPORTS[message](), tmp_path / "net")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_state_that_cannot_fit_is_refused(tmp_path):
    program = inference(lambda w, x: x * w[0], 1, variables=np.zeros(2 * 10**7, "float32"))
    with capped(2e8), pytest.raises(PinnionError, match="80 MB of state needs at least 240 MB"):
        export.build(program, tmp_path / "net")


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/task", "job/memory.max"), ("4:memory:/job/task", "memory/job/memory.limit_in_bytes")]
)
def test_a_jobs_limit_is_found(line, file, tmp_path, monkeypatch):
    limit = tmp_path / file
    (limit.parent / "task").mkdir(parents=True)
    limit.write_text("2000000\n")
    (limit.parent / "task" / limit.name).write_text("max\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    memory.require_memory(2e6, "It", "Shrink it")
    with pytest.raises(PinnionError, match=r"It needs at least 3 MB .* 2 MB left .*\(cgroup\)\. Shrink it\."):
        memory.require_memory(3e6, "It", "Shrink it")
