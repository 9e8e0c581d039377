"""export.training: what a step carries besides the weights, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from pinnion import export, runtime
from pinnion.runtime import PinnionError

X, Y = np.random.default_rng(0).normal(size=(2, 600, 2)).astype(np.float32)
ROWS = {"x": export.rows(2)}, {"y": export.rows(2)}
FIXED = {"x": export.fixed(8, 2)}, {"y": export.fixed(8, 2)}


def per_row(model, x, y):
    return ((model(x) - y) ** 2).mean(-1)


def mean(model, x, y):
    return per_row(model, x, y).mean()


def nnx_model(*middle):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), *(layer(rngs) for layer in middle))


def batch_norm(rngs):
    return nnx.BatchNorm(2, momentum=0.5, rngs=rngs)


def dropout(rngs):
    return nnx.Dropout(0.5, rngs=rngs)


def test_nnx_statistics_and_noise_follow_a_plain_flax_loop(build, device):
    model = nnx_model(batch_norm, dropout)
    net = runtime.load(build(export.training(model, mean, optax.sgd(0.1), *FIXED)), device=device)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradient = nnx.value_and_grad(mean)(model, X[:8], Y[:8])
        optimizer.update(model, gradient)
        return value

    assert_allclose(
        [net.step(X[:8], Y[:8])["loss"] for _ in range(4)], [step(model, optimizer) for _ in range(4)], 1e-4
    )
    model.eval()
    assert_allclose(net(X[:8]), model(X[:8]), atol=1e-5)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(2)(x))


def test_linen_statistics_and_a_plateau_schedule_follow_jax(build, device):
    variables = jax.jit(Normed().init)(jax.random.key(0), X)
    optimizer = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.9))
    net = runtime.load(build(export.training(Normed(), mean, optimizer, *FIXED, variables=variables)), device=device)

    @jax.jit
    def step(variables, state):
        def loss(params):
            y, stats = Normed().apply({**variables, "params": params}, X[:8], True, mutable="batch_stats")
            return ((y - Y[:8]) ** 2).mean(), stats

        (value, stats), gradient = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradient, state, value=value)
        return {"params": optax.apply_updates(variables["params"], updates), **stats}, state, value

    state = optimizer.init(variables["params"])
    for _ in range(4):
        variables, state, value = step(variables, state)
        assert net.step(X[:8], Y[:8])["loss"] == pytest.approx(float(value), rel=1e-4)
    assert_allclose(net(X[:8]), Normed().apply(variables, X[:8]), atol=1e-5)


class Noisy(linen.Module):
    deterministic: bool = True

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=self.deterministic)(x * self.param("gain", linen.initializers.ones, ()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.usefixtures("few_tiles")
def test_each_row_draws_fresh_noise_whatever_the_threads(build, device, kind):
    model, variables = (Noisy(), {"params": {"gain": np.float32(1)}}) if kind == "linen" else (nnx_model(dropout), None)
    dropped = lambda model, x, y: (model(x) == 0).mean(-1) + 0 * model(x).sum(-1)  # noqa: E731
    path = build(export.training(model, dropped, optax.sgd(0.1), *ROWS, variables=variables))
    one, two = runtime.load(path, device=device), runtime.load(path, device=device, threads=2)
    shares = [one.step(X, Y)["loss"] for _ in range(4)]
    assert_allclose(shares, 0.5, atol=0.06)
    assert len(set(shares)) > 2
    assert_allclose([two.step(X, Y)["loss"] for _ in range(4)], shares, rtol=1e-6)
    assert one(X).all()


def test_complex_weights_descend_and_reach_an_inference_artifact(build, device, tmp_path):
    def model(weights, z):
        return z * weights["gain"]

    inputs, labels = ({name: export.fixed(8, dtype="complex64")} for name in "zw")
    variables = {"gain": np.complex64(0)}
    loss = lambda model, z, w: (jnp.abs(model(z) - w) ** 2).mean()  # noqa: E731
    net = runtime.load(
        build(export.training(model, loss, optax.sgd(0.25), inputs, labels, variables=variables)), device=device
    )
    z = np.exp(1j * np.arange(8))
    assert_allclose(net.gradient(z, (1 + 2j) * z)[0], [-2, -4], rtol=1e-5)
    for _ in range(25):
        net.step(z, (1 + 2j) * z)
    net.save(tmp_path / "run.safetensors")
    deployed = runtime.load(build(export.inference(model, inputs, variables=variables)), device=device)
    deployed.restore(tmp_path / "run.safetensors")
    assert_allclose(deployed(z), (1 + 2j) * z, rtol=1e-5)


@pytest.mark.slow
def test_lbfgs_searches_inside_the_step(build, device):
    net = runtime.load(build(export.training(nnx_model(), mean, optax.lbfgs(), *FIXED)), device=device)
    for _ in range(12):
        net.step(X[:8], Y[:8])
    design = np.c_[X[:8], np.ones(8)]
    assert_allclose(net(X[:8]), design @ np.linalg.lstsq(design, Y[:8])[0], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": mean}, r"'loss' has shape \(\) for \d+ rows. It must be one number for each row"),
        ({"loss": lambda m, x, y: m(x)[:, :1] - y[:, 0]}, r"has shape \(13, 13\)"),
        ({"loss": lambda m, x, y: (per_row(m, x, y), [x])}, "dict of metrics"),
        ({"loss": lambda m, x, y: per_row(m, x, y) * 1j}, "must be real"),
        ({"loss": lambda m, x: m(x)}, "positional argument"),
        ({"inputs": FIXED[0], "labels": FIXED[1]}, "must be a scalar"),
        ({"labels": ROWS[0]}, "both an input and a label"),
        ({"model": nnx_model(batch_norm)}, r"mixes its rows.*export\.fixed"),
        ({"model": jnp.sin}, "no weights to train"),
        ({"optimizer": optax.adam}, r"optax\.adam\(1e-3\)"),
        ({"optimizer": optax.lbfgs()}, r"searches along a line.*export\.fixed"),
    ],
)
def test_mistakes_are_named(arguments, message):
    given = {"model": nnx_model(), "loss": per_row, "optimizer": optax.sgd(0.1), "inputs": ROWS[0], "labels": ROWS[1]}
    with pytest.raises(PinnionError, match=message):
        export.training(**given | arguments)
