"""The check vectors can fail: they are finite, they vary, and they reach the places where a compiler may be wrong."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from pinnion import export, runtime
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.references import check_vectors
from pinnion.export._trace.tracing import trace
from pinnion.runtime import PinnionError

X = {"x": export.rows(2)}


def vectors(program, function="predict_1"):
    """Each of a function's vectors, by slot; and the warnings."""
    program = with_bookkeeping(program)
    traced = trace(program, "net", ["cpu"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        checks, arrays = check_vectors(traced, program.state, program.examples)
    slots = traced.functions[function].function.inputs + traced.functions[function].function.outputs
    each = [checks[function], *checks[function].more]
    found = [{slot: arrays[key] for slot, key in zip(slots, c.inputs + c.answers, strict=True)} for c in each]
    found = [vector | {"tolerances": check.tolerances} for vector, check in zip(found, each, strict=True)]
    return found, " ".join(str(warning.message) for warning in caught)


def in_a_scan(x):
    return lax.scan(lambda h, _: (jnp.where(h > 4e4, h / 3, h + 1), None), x, length=2)[0]


def in_a_branch(x):
    return jax.vmap(lambda row: lax.cond(row[0] > 700, jnp.sin, jnp.cos, row))(x)


@pytest.mark.parametrize(
    ("model", "side"),
    [
        (lambda x: jnp.where(x < 5, x * x, 0), lambda x: x >= 5),
        (lambda x: jnp.clip(x, -1e4, 1e4), lambda x: x < -1e4),
        (lambda x: jnp.clip(x, -1e4, 1e4), lambda x: x > 1e4),
        (lambda x: lax.clamp(-30.0, x, 3e3), lambda x: x > 3e3),
        (lambda x: nnx.relu(x - 273.15) + x, lambda x: x > 273.15),
        (lambda x: jnp.where((x > 271) & (x < 275), x, -x), lambda x: (x > 271) & (x < 275)),
        (lambda x: jnp.where(x == -999, 0, x), lambda x: x == -999),
        (lambda x: jnp.where(jnp.isnan(x), 0, x), np.isnan),
        (lambda x: jnp.log(x[:, 0]) + jnp.maximum(x[:, 1], -40), lambda x: (x[:, 0] > 0) & (x[:, 1] < -40)),
        (jax.jit(lambda x: jax.checkpoint(lambda x: jnp.minimum(x, 2e5))(x)), lambda x: x > 2e5),
        (lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12), lambda x: abs(x) < 1e-12),
        (jax.nn.relu6, lambda x: x > 6),
        (in_a_scan, lambda x: x > 4e4),
        (in_a_branch, lambda x: x[:, 0] > 700),
    ],
)
def test_they_reach_both_sides(model, side):
    found, warned = vectors(export.inference(model, X))
    x = np.concatenate([vector["input/x"] for vector in found])
    assert (side(x).any(), side(x).all(), warned) == (True, False, "")
    for vector in found:
        np.testing.assert_allclose(vector["value/y"], model(vector["input/x"]), 1e-5, 1e-6)


def test_they_reach_each_branch_of_a_fixed_input():
    def model(x, mode):
        return lax.switch(mode, [jnp.sin, jnp.cos, lambda x: jnp.where(x > 50, x, 0)], x)

    found, warned = vectors(export.inference(model, {"x": export.fixed(3), "mode": export.fixed(dtype=int)}), "predict")
    assert {int(np.clip(vector["input/mode"], 0, 2)) for vector in found} == {0, 1, 2}
    assert any(vector["input/mode"] >= 2 and vector["input/x"].max() > 50 for vector in found)
    assert not warned


def test_a_side_that_is_not_reached_is_reported_and_examples_reach_it():
    def model(x):
        return jnp.where(abs(x[:, 0] - 3 * x[:, 1] - 1234) < 0.01, x[:, 0], x[:, 1])

    warned = vectors(export.inference(model, X))[1]
    assert "both sides" in warned
    assert "abs(x[:, 0] - 3" in warned
    assert "`examples`" in warned

    rows = np.random.default_rng(0).uniform(0, 100, (500, 2))
    rows[321] = 1234 + 3 * 50, 50
    found, warned = vectors(export.inference(model, X, examples={"x": rows}))
    assert not warned
    assert set(map(tuple, found[0]["input/x"])) <= set(map(tuple, rows.astype("float32")))
    assert any(1384 in vector["value/y"] for vector in found)


def test_what_libraries_compare_is_not_reported():
    layers = nnx.Linear(2, 8, rngs=nnx.Rngs(0)), nnx.LayerNorm(8, rngs=nnx.Rngs(0)), nnx.softplus, nnx.elu

    def last(h):
        return jnp.arange(8.0)[h.argmax(1)] + jax.nn.logsumexp(h, 1) + h[:, 0] % 0.3 + jnp.linalg.norm(h, axis=1)

    assert not vectors(export.inference(nnx.Sequential(*layers, last), X, derivatives=True))[1]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: jnp.tanh(jnp.log(x[:, 1] / jnp.exp(17.67 * (x[:, 0] - 273.15) / (x[:, 0] - 29.65)))),
        lambda x: jnp.sqrt(x - 5e4),
        lambda x: jnp.tanh(1e8 * x**2),
        lambda x: 1e5 + 1e-3 * x,
    ],
)
def test_a_model_in_physical_units_gets_finite_answers_that_vary(model):
    (first, *_), warned = vectors(export.inference(model, X))
    assert np.isfinite(first["value/y"]).all()
    assert np.ptp(first["value/y"]) > 1e-5 * abs(first["value/y"]).max()
    assert not warned


@pytest.mark.parametrize(
    "column",
    [
        lambda t, q: 3 * jnp.sqrt(t - 200),
        lambda t, q: q / jnp.exp(17.67 * (t - 273.15) / (t - 29.65)),
        lambda t, q: 1e-6 * q * q,
    ],
)
def test_each_column_gets_them(column):
    found, warned = vectors(export.inference(lambda x: jnp.stack([jnp.tanh(x[:, 0]), column(*x.T)], -1), X))
    assert any(np.ptp(vector["value/y"][:, 1]) > 3 * vector["tolerances"][0] for vector in found)
    assert not warned


@pytest.mark.parametrize("spoilt", ["ill-conditioned", "fill value"])
def test_examples_that_could_fail_nothing_are_not_the_only_vectors(spoilt):
    rows, model = np.random.default_rng(0).normal(size=(13, 3)), nnx.LayerNorm(3, rngs=nnx.Rngs(0))
    if spoilt == "fill value":
        rows[0, 0], model = 9.97e36, lambda x: x / 3
    program = export.inference(model, {"x": export.rows(3)}, examples={"x": 1000 + rows})
    found, warned = vectors(program)
    assert any(vector["tolerances"][0] < 0.01 * np.median(abs(vector["value/y"])) for vector in found)
    assert not warned


@pytest.mark.filterwarnings("ignore:The check vectors could miss")
def test_right_code_is_not_refused_where_its_last_bit_decides(build):
    for model in [
        lambda x: jnp.log(jnp.maximum(1 - jnp.tanh(x) ** 2, 1e-12)),
        lambda x: {"a": jnp.arctanh(jnp.clip(jnp.tanh(x), -1 + 1e-7, 1 - 1e-7)), "b": jnp.tanh(x).astype(int)},
        lambda x: jnp.where(jnp.tanh(x) >= 1, 0, x),
    ]:
        x = np.array([[0.5, -1]], "float32")
        got = runtime.load(build(export.inference(model, X), targets=["cpu:host"]))(x)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), got, model(x))


def test_the_answers_are_those_of_jax_where_a_complex_function_overflows():
    def model(x):
        return jnp.sin(lax.complex(x[:, 0], x[:, 1])).imag

    (first, *_), _ = vectors(export.inference(model, X, examples={"x": [[1.0, 2], [2, 1], [1, 200]]}))
    assert np.isinf(first["value/y"]).any()
    np.testing.assert_allclose(first["value/y"], model(first["input/x"]), 1e-6)


def test_only_what_passes_through_float32_is_allowed_its_rounding(build):
    def model(x):
        return {"narrowed": jax.jit(jnp.tanh)(x.astype("float32")).astype("float64"), "whole": jnp.tanh(x)}

    program, x = export.inference(model, {"x": export.rows(40, dtype="float64")}), np.linspace(-2, 2, 40)[None]
    narrowed, whole = vectors(program)[0][0]["tolerances"]
    assert 1e-7 < narrowed < 1e-4 and whole < 1e-11
    np.testing.assert_allclose(runtime.load(build(program, targets=["cpu:host"]))(x)["narrowed"], np.tanh(x), 1e-6)


@pytest.mark.parametrize("model", [lambda x: x > 0, lambda x: (x > 0).astype("int32")])
def test_a_threshold_at_zero_is_not_reported(model):
    found, warned = vectors(export.inference(model, X))
    assert not warned and set(np.concatenate([vector["value/y"] for vector in found]).ravel()) == {0, 1}


def test_no_finite_answer_is_reported():
    def model(x):
        return {"fine": x, "narrow": jnp.sqrt(1 - (x - 4321) ** 2)}

    assert "give 'narrow' a finite value" in vectors(export.inference(model, X))[1]
    assert not vectors(export.inference(model, X, examples={"x": [[4321.5, 4320.5]]}))[1]


def test_a_loop_that_may_not_end_gets_no_strange_values():
    def model(x):
        return jax.vmap(lambda x: lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: jnp.tanh(x) / 2, x))(x)

    found, warned = vectors(export.inference(lambda x: jnp.minimum(model(x) + x, 50), X))
    assert len(found) == 1
    assert "jnp.minimum" in warned


def test_a_last_layer_of_zeros_hides_nothing():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, kernel_init=nnx.initializers.zeros, rngs=rngs))
    program = export.training(net, lambda f, x, y: ((f(x) - y) ** 2)[:, 0], optax.adam(0.1), X, {"y": export.rows(1)})
    (exported, other), warned = vectors(program)
    assert not exported["value/y"].any()
    assert other["value/y"].all()
    assert not warned
    _, second = vectors(program, "update")[0]
    assert second["value/gradient"].all()
    assert any(array.any() for slot, array in second.items() if "/mu/" in slot)


def test_apply_is_checked_on_a_step_that_is_finite():
    net = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    program = export.training(net, lambda f, x: f(x)[:, 0] ** 2, optax.sgd(0.1), X, {})
    first, *_ = vectors(program, "apply")[0]
    assert first["input/count"] > 1
    assert first["value/report"].tolist() == [1]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (np.ones((3, 2)), "must be a dict"),
        ({"z": np.ones((3, 2))}, "any of x, n"),
        ({"x": np.ones((2, 3))}, r"shape \(2, 3\). Give float32\[n, 2\]"),
        ({"x": np.ones((0, 2))}, "shape"),
        ({"x": [["a", "b"]]}, "not an array of float32"),
        ({"x": [[1j, 1]]}, "not an array of float32"),
        ({"x": [[1e300, 1]]}, "cannot hold"),
        ({"n": [0.5]}, "cannot hold"),
        ({"x": np.ones((3, 2)), "n": [1, 2]}, "different numbers of rows"),
    ],
)
def test_bad_examples(examples, message):
    with pytest.raises(PinnionError, match=message):
        export.inference(lambda x, n: x * n[:, None], X | {"n": export.rows(dtype="int32")}, examples=examples)
