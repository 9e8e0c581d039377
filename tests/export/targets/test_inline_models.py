"""The networks that hosts embed, from C, Fortran and Numba, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from pinnion import export
from support.inline_hosts import TOOLS, call, inline_only

FAST = ["-O3", "-march=native"]


@pytest.fixture(params=["c", "fortran", "numba"])
def host(request, require):
    require(TOOLS[request.param]) if request.param in TOOLS else require(module="numba")
    return request.param


def assert_matches(result, expected):
    expected = np.asarray(expected)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=16 * np.finfo(result.dtype).eps * np.abs(expected).max())


def jacobian(model, x):
    return jax.vmap(jax.jacobian(lambda row: model(row[None])[0]))(x)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.fixture(scope="module", params=["float32", pytest.param("float64", marks=pytest.mark.slow)])
def pointwise(request, build):
    with jax.enable_x64(request.param == "float64"):
        options = {"param_dtype": request.param, "bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
        model = nnx.Sequential(nnx.Linear(1, 4, **options), jnp.tanh, nnx.Linear(4, 1, **options))
        x = np.linspace(-3, 3, 13, dtype=request.param)[:, None]
        answers = model(x), jacobian(model, x)
    program = export.inference(model, {"x": export.rows(1, dtype=request.param)}, derivatives=True)
    return inline_only(build, program, "pointwise"), x, *answers


def test_pointwise(pointwise, host):
    artifact, x, y, slope = pointwise
    assert_matches(call(host, artifact, x, flags=FAST)["y"], y)
    assert_matches(call(host, artifact, x, entry="jacobian", flags=FAST)["jacobian"], slope)


@pytest.fixture(scope="module", params=["eddy_stress", "convection"])
def real_network(request, build, example):
    model = getattr(example("real_networks"), request.param)()
    x = normal(16, {"eddy_stress": 27, "convection": 61}[request.param])
    return inline_only(build, export.inference(model, {"x": export.rows(x.shape[1])}), request.param), x, model(x)


def test_real_networks(real_network, host):
    artifact, x, y = real_network
    assert_matches(call(host, artifact, x, flags=FAST)["y"], y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eddy_stress", "convection"])
def test_published_outputs(name, host, build, example, shared_data):
    data = shared_data(f"{name}.npz")
    x, y = (data["x_test"], data["y_test"]) if name == "eddy_stress" else (np.ones(61), data["y_for_ones"])
    program = export.inference(getattr(example("real_networks"), name)(data), {"x": export.rows(len(x))})
    artifact = build(program, name, ["cpu:host", "inline"])
    assert_matches(call(host, artifact, x[None], flags=FAST)["y"][0], y.astype("float32"))


@pytest.fixture(scope="module")
def column(build, example):
    module, x = example("column_rnn/model"), normal(5, 60, 10)
    return inline_only(build, module.program, "column"), x, module.net(x)


@pytest.mark.slow
def test_column_rnn(column, host):
    artifact, x, y = column
    assert_matches(call(host, artifact, x, flags=FAST)["y"], y)


@pytest.mark.slow
def test_a_linen_lstm_keeps_its_weights_off_the_stack(build, require):
    """The cell joins its gates' weights, which here take more than the stack that is allowed."""
    require("gcc")
    model, x = linen.RNN(linen.OptimizedLSTMCell(72)), normal(3, 6, 2)
    variables = jax.tree.map(lambda a: 0.2 * normal(*a.shape), jax.eval_shape(model.init, jax.random.key(0), x))
    artifact = inline_only(build, export.inference(model, {"x": export.rows(6, 2)}, variables=variables), "lstm")
    assert_matches(call("c", artifact, x)["y"], model.apply(variables, x))


@pytest.mark.slow
def test_jacobians_of_several_inputs_and_outputs_through_a_loop(build, require):
    require("gcc")
    weights = {"a": 0.5 * normal(3, 3), "b": normal(2, 3)}

    def model(weights, h, levels):
        def cell(h, level):
            h = jax.nn.sigmoid(h @ weights["a"] + level @ weights["b"])
            return h, h.sum(-1)

        h, sums = jax.lax.scan(cell, h, levels.swapaxes(0, 1))
        return {"h": h, "sums": sums.T}

    inputs = {"h": export.rows(3), "levels": export.rows(5, 2)}
    artifact = inline_only(build, export.inference(model, inputs, variables=weights, derivatives=True), "cell")
    h, levels = normal(4, 3), normal(4, 5, 2)
    one_row = lambda h, levels: jax.tree.map(lambda y: y[0], model(weights, h[None], levels[None]))  # noqa: E731
    expected = jax.vmap(jax.jacobian(one_row, (0, 1)))(h, levels)
    results = call("c", artifact, h, levels, entry="jacobian")
    for output in expected:
        for k, name in enumerate(inputs):
            assert_matches(results[f"{output}/{name}"], expected[output][k])


@pytest.fixture(scope="module")
def mixed(build):
    """State of several types, in a float64 program."""
    variables = {"scale": np.array([1 + 2j, 3j]), "order": np.array([1, 0], "int32"), "keep": np.array([True, False])}

    def model(variables, z, on):
        return {"w": jnp.where(variables["keep"] | on[:, None], (z * variables["scale"])[:, variables["order"]], 1e-3)}

    z, on = normal(6, 2, dtype="float64") * (0.1 + 1j), np.arange(6) % 2 == 0
    with jax.enable_x64(True):
        expected = model(variables, z, on)["w"]
    inputs = {"z": export.rows(2, dtype="complex128"), "on": export.rows(dtype="bool")}
    return inline_only(build, export.inference(model, inputs, variables=variables), "mixed"), z, on, expected


def test_complex_integer_and_boolean_state(mixed, host):
    assert_matches(call(host, *mixed[:3])["w"], mixed[3])
