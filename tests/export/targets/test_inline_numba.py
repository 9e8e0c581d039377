"""`net.kernel()` and `net.flat_weights()`."""

import gc
import importlib.util
import sys

import jax.numpy as jnp
import numba
import numpy as np
import optax
import pytest

from pinnion import export, runtime
from pinnion.runtime import PinnionError
from support.inline_hosts import run

VARIABLES = {"w": np.arange(6, dtype="float32").reshape(3, 2) / 10, "b": np.float32([0.5, -0.5])}
X = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")


def model(variables, x):
    return jnp.tanh(x @ variables["w"] + variables["b"])


@pytest.fixture(scope="module")
def artifact(build):
    return build(export.inference(model, {"x": export.rows(3)}, variables=VARIABLES), "closure", ["cpu:host", "inline"])


@pytest.fixture(scope="module")
def kernel(artifact):
    """Its model is gone, and the function must not mind."""
    function = runtime.load(artifact).kernel()
    gc.collect()
    return function


@numba.njit(parallel=True)
def in_parallel(kernel, x, y):
    for i in numba.prange(len(x)):
        kernel(x[i], y[i])


def test_prange(kernel):
    y = np.zeros((100, 2), "float32")
    in_parallel(kernel, X, y)
    np.testing.assert_allclose(y, model(VARIABLES, X), atol=1e-6)


def test_a_wrong_shape_in_prange_is_reported(kernel):
    with pytest.raises((PinnionError, SystemError)) as caught:
        in_parallel(kernel, X, np.zeros((100, 1), "float32"))
    assert "'y' is float32[2]" in str(caught.value.__cause__ or caught.value)


def test_tuples_in_and_out_and_columns_of_float64(kernel):
    @numba.njit
    def loop(x, by_tuple, by_column):
        for i in range(x.shape[1]):
            by_tuple[i, 0], by_tuple[i, 1] = kernel((x[0, i], x[1, i], x[2, i]))
            kernel(x[:, i], by_column[:, i])

    by_tuple, by_column = np.zeros((100, 2)), np.zeros((2, 100))
    loop(np.ascontiguousarray(X.T, "float64"), by_tuple, by_column)
    np.testing.assert_allclose(by_tuple, model(VARIABLES, X), atol=1e-6)
    np.testing.assert_array_equal(by_column.T, by_tuple)


def test_an_output_may_overlap_an_input(kernel):
    x = X[0].copy()
    kernel(x, x[:2])
    np.testing.assert_allclose(x[:2], model(VARIABLES, X[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(4),), r"'x' is float32\[3\], but it was given another shape"),
        ((np.zeros(3), np.zeros(1)), r"'y' is float32\[2\]"),
        ((np.zeros((1, 3)),), r"'x' is float32\[3\]"),
        (((1.0, 2.0),), r"'x' is float32\[3\]"),
        ((np.zeros(3, complex),), "from complex128 to float32"),
        ((np.zeros(3), np.zeros(2, int)), "from float32 to int64"),
        ((np.zeros(3), (0.0, 0.0)), "cannot write 'y'"),
        ((1.0, 2.0, 3.0), r"takes its inputs \(x\).*3 arguments"),
    ],
)
def test_wrong_arguments_are_refused(kernel, arguments, message):
    with pytest.raises(PinnionError, match=message):
        kernel(*arguments)


def test_compiled_loops_follow_the_state_of_their_own_model(artifact, kernel, tmp_path):
    net = runtime.load(artifact)
    mine = net.kernel()
    assert net.kernel() is mine
    loop = numba.njit(lambda x: mine(x))
    first = loop(X[0])
    net.save(tmp_path / "first.safetensors")
    net.set_state({"params/b": np.float32([2, 1])})
    np.testing.assert_allclose(loop(X[0]), model(VARIABLES | {"b": np.float32([2, 1])}, X[0]), atol=1e-6)
    assert kernel(X[0]) == first
    net.restore(tmp_path / "first.safetensors")
    assert loop(X[0]) == first


def test_flat_weights_are_the_state_in_one_line(artifact):
    flat = runtime.load(artifact).flat_weights()
    assert flat.dtype == "float32"
    np.testing.assert_array_equal(flat, np.concatenate([VARIABLES["b"], VARIABLES["w"].ravel()]))


@pytest.mark.slow
def test_a_training_artifact_gives_the_weights_alone_and_its_kernel_follows_each_step(build):
    loss = lambda model, x, y: ((model(x) - y) ** 2).sum(-1)  # noqa: E731
    inputs, labels = {"x": export.rows(3)}, {"y": export.rows(2)}
    program = export.training(model, loss, optax.adam(0.1), inputs, labels, variables=VARIABLES)
    net = runtime.load(build(program, "trainer", ["cpu:host", "inline"]))
    kernel = net.kernel()
    before = kernel(X[0])
    net.step(X, np.zeros((100, 2), "float32"))
    assert net.flat_weights().shape == (8,) and kernel(X[0]) != before
    np.testing.assert_allclose(kernel(X[0]), net(X[:1])[0], atol=1e-6)


def test_needs_no_jax_and_is_never_cached_with_a_stale_address(artifact, tmp_path):
    (tmp_path / "host.py").write_text(f"""
import sys, numba
from pinnion import runtime

kernel = runtime.load({str(artifact)!r}).kernel()

@numba.njit(cache=True)
def first():
    return kernel((0.0, 0.0, 0.0))[0]

print(first(), [name for name in ("jax", "iree.compiler") if name in sys.modules])
""")
    value, imported = run(sys.executable, tmp_path / "host.py").split()
    assert float(value) == pytest.approx(np.tanh(0.5)) and imported == "[]"
    assert not list(tmp_path.rglob("*.nbc"))


def test_what_is_missing_is_named(artifact, build, monkeypatch):
    net = runtime.load(artifact)
    with pytest.raises(PinnionError, match="derivatives=True"):
        net.kernel("jacobian")
    with pytest.raises(PinnionError, match="'predict' or 'jacobian'"):
        net.kernel("vjp")
    with pytest.raises(PinnionError, match="without the 'inline' target"):
        runtime.load(
            build(export.inference(model, {"x": export.rows(3)}, variables=VARIABLES), "closure", ["cpu:host"])
        ).kernel()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PinnionError, match="pip install numba"):
        net.kernel()
