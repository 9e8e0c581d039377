"""Rows that mix are refused, those that do not are proven, and the rest are tried. Nothing here is compiled by IREE."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

from pinnion import export, train
from pinnion.export import independence
from pinnion.runtime import PinnionError

pytestmark = pytest.mark.filterwarnings("error")

X = {"x": export.rows(6)}
W = np.random.default_rng(0).normal(size=(6, 6)).astype("f")
SPD = W @ W.T + np.eye(6, dtype="f")
relu = jax.nn.relu


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(independence, "shows_mixing", lambda *_: pytest.fail("The proof did not decide."))


def newton(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-3, lambda x: (x + a / x) / 2, a + 1)


def masked_newton(a):
    def going(x):
        return abs(x * x - a) > 1e-3

    return lax.while_loop(lambda x: going(x).any(), lambda x: jnp.where(going(x), (x + a / x) / 2, x), a + 1)


def pool(x):
    return linen.max_pool(x.reshape(-1, 6, 1), (2,), (2,))


# Each maps (n, 6) to (n, 6), so that they can be chained.
INDEPENDENT = {
    "a layer": lambda x: jnp.tanh(x @ W + W[0]),
    "rows last": lambda x: (W @ x.T).T,
    "softmax": jax.nn.softmax,
    "layer norm": jax.nn.standardize,
    "folded": lambda x: (x.reshape(-1, 2) @ W[:2, :2]).reshape(x.shape),
    "folded inside": lambda x: jnp.sin(x.T.ravel()).reshape(6, -1).T,
    "stacked": lambda x: jnp.subtract(*jnp.split(jnp.concatenate([x + 1, x - 1]) @ W, 2)),
    "tiled": lambda x: jnp.tile(x, (3, 1)).reshape(3, *x.shape).sum(0) + jnp.repeat(x, 2, 0)[1::2],
    "turned twice": lambda x: jnp.exp(-abs(x[::-1]))[::-1],
    "shifts within a row": lambda x: jnp.roll(x, 1, 1) + jnp.pad(x[:, 1:], [(0, 0), (1, 0)]) + x.cumsum(1),
    "sorted": lambda x: jnp.take_along_axis(x, x.argsort(1), 1) + lax.top_k(x, 1)[0] + x.argmax(1)[:, None],
    "a table": lambda x: jnp.interp(x, np.arange(6.0), W[0]) + jnp.asarray(W)[x[:, 0].astype(int)],
    "updated": lambda x: x.at[:, 0].set(x[:, 1]).at[:, np.int32([2, 2])].add(x[:, :2]),
    "updated by vmap": jax.vmap(lambda x: x.at[x.argmin()].set(0) + lax.dynamic_slice(x, [x.argmax()], [1])),
    "a convolution": lambda x: lax.conv(x[:, None], W[None, :1, :3], [1], "SAME")[:, 0],
    "a convolution of width 1": lambda x: lax.conv(x.T[None], W[..., None], [1], "SAME")[0].T,
    "pooled": lambda x: jax.grad(lambda x: pool(x).sum())(x) + jax.jvp(pool, [x], [x])[1][:, 0],
    "fft": lambda x: jnp.fft.fft(x).real,
    "one matrix": lambda x: jnp.linalg.solve(SPD, x.T).T + jax.scipy.linalg.cho_solve((SPD, True), x.T).T / 9,
    "a matrix each": lambda x: jnp.linalg.solve(SPD + x[:, None] * x[..., None], x[..., None])[..., 0],
    "recurrent": lambda x: lax.scan(lambda h, level: (h / 2 + level,) * 2, jnp.zeros(len(x)), x.T)[1].T,
    "a fixed loop": lambda x: lax.fori_loop(0, 1000, lambda i, y: y.at[:, i % 6].mul(0.5), x),
    "mapped": lambda x: lax.map(lambda row: row / (1 + row @ row), x),
    "each row's loop": lambda x: jax.vmap(jax.vmap(newton))(jnp.tanh(x) ** 2),
    "each row's branch": jax.vmap(lambda x: lax.cond(x.sum() > 0, jnp.flip, jnp.cos, x)),
    "a gradient": jax.grad(lambda x: jnp.sum(jax.checkpoint(relu)(x @ W) ** 2)),
    "a Hessian": lambda x: jax.vmap(jax.hessian(lambda x: jnp.tanh(x @ W).sum()))(x)[:, 0],
    "noise from the row": jax.vmap(lambda x: jax.random.normal(jax.random.key(x[0].astype(int)), [6])),
    "a table of 1001": lambda x: jnp.interp(x, np.linspace(0, 1, 1001), np.linspace(0, 1, 1001) ** 2),
    "a stencil from rest": lambda x: lax.fori_loop(
        0, 9999, lambda _, u: jnp.roll(u, 1, 1).at[:, :6].add(x), jnp.zeros((len(x), 2000))
    )[:, -6:],
    "an empty product": lambda x: x + (x[:, :0] @ np.zeros((0, 13), "f"))[:, :6],
    "an unused sum": lambda x: (x.sum(), x)[1],
}

# No ordinary value switches most of these on.
MIXING = {
    "beside counted labels": lambda x: x[jnp.arange(len(x)), x.argmax(1)][:, None] * x / (x > -900).mean(),
    "a maximum": lambda u: u / jnp.maximum(1, jnp.abs(u).max() / 10),
    "NaN filled in": lambda x: jnp.where(jnp.isnan(x), jnp.nanmean(x, 0), x),
    "any": lambda t: jnp.where(jnp.any(t > 200), t - 273.15, t),
    "a mean": lambda t: relu(t - 273.15) - relu(t - 273.15).mean(0),
    "a small change": lambda x: 1e5 + 0.05 * (x - x.mean(0)),
    "a cumulative sum": lambda x: x + relu(jnp.cumsum(x, 0) - 1e30),
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: x + relu(jnp.roll(x, 1, 0) - 1e30),
    "shifted": lambda x: jnp.pad(x[1:], [(0, 1), (0, 0)]),
    "the first row": lambda x: x - x[0],
    "sorted": lambda x: x + relu(jnp.sort(x, 0) - 1e30),
    "a product": lambda x: x @ (x.T @ x),
    "attention": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "folded, then shifted": lambda x: jnp.roll(x.ravel(), 1).reshape(x.shape),
    "folded wrongly": lambda x: x.T.reshape(x.shape),
    "a convolution": lambda x: lax.conv(x.T[None], np.dstack([W] * 3), [1], "SAME")[0].T,
    "a window": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "neighbours": lambda x: x[x[:, 0].astype(int)],
    "scattered": lambda x: x.at[x[:, 0].astype(int)].add(x),
    "fft": lambda x: jnp.fft.fft(x, axis=0).real,
    "a branch": lambda x: lax.cond(x.max() > 1e30, jnp.sin, jnp.cos, x),
    "in a branch": lambda x: lax.cond(False, lambda x: x - x.min(0), jnp.cos, x),
    "a carry": lambda x: lax.scan(lambda total, row: (total + row,) * 2, W[0], x)[1],
    "late in a loop": lambda x: lax.fori_loop(0, 9, lambda _, c: (c[1], c[2], c[2] - c[2].max()), (x, x, x))[0],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proven(no_trials, name):
    export.inference(INDEPENDENT[name], X)


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_with_its_line(no_trials, name):
    line = inspect.getsourcelines(MIXING[name])[1]
    with pytest.raises(PinnionError, match=rf"mixes its rows at .*test_independence.py:{line} .*export\.fixed"):
        export.inference(MIXING[name], X)


@pytest.mark.parametrize("seed", range(12))
def test_mixing_that_is_planted_in_a_random_program_is_found(no_trials, seed):
    random = np.random.default_rng(seed)
    wrappers = [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: x + f(x),
        lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=3)[0],
        lambda f: lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        lambda f: lambda x: lax.cond(True, jnp.sin, f, x),
    ]

    def chain(parts):
        middle = len(parts) // 2
        if not middle:
            return parts[0]
        first, second = (random.choice(wrappers)(chain(half)) for half in (parts[:middle], parts[middle:]))
        return lambda x: second(first(x))

    parts = list(random.choice(list(INDEPENDENT.values()), 3))
    export.inference(chain(parts), X)
    parts.insert(random.integers(4), random.choice(list(MIXING.values())))
    with pytest.raises(PinnionError, match="mixes its rows at"):
        export.inference(chain(parts), X)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / len(x),
        lambda x: x * jnp.ones_like(x).sum(0),
        lambda x: x + jnp.arange(len(x))[:, None],
        lambda x: x + np.linspace(0, 1, len(x), dtype="f")[:, None],
        lambda x: x.at[-1].set(0),
        lambda x: x / min(len(x), 8),
        lambda x: x - x.mean(0) if len(x) >= 32 else x,
        lambda x: lax.fori_loop(0, 9, lambda _, c: (c[0] + c[1], c[1] - c[0] / len(x)), (x, x))[0],
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: lax.fori_loop(0, len(x), lambda _, y: 2 * y, x),
        lambda x: x[:, :1].squeeze()[..., None],
        lambda x: x + relu(x[jnp.arange(len(x))[::-1]] - 1e4),
    ],
)
def test_a_result_that_depends_on_the_number_of_rows_or_a_place_is_refused(model):
    with pytest.raises(PinnionError, match=r"mixes its rows.*export\.fixed"):
        export.inference(model, X)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[jnp.arange(len(x)), x.argmax(1)],
        lambda x: jnp.eye(len(x)) @ x,
        lambda x: lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(2 * x[i]), x),
        masked_newton,
    ],
)
def test_what_cannot_be_decided_is_tried_and_gets_a_warning(model):
    with pytest.warns(UserWarning, match=r"may mix its rows: `\w+` at .*test_independence.py.* unproven"):
        export.inference(model, X)


def test_a_mixing_layer_whose_weights_start_at_zero():
    for mix in (lambda x: x.mean(0), lambda x: jnp.eye(len(x))[::-1] @ x):  # by the proof, and by trials
        with pytest.raises(PinnionError, match="mixes its rows at"):
            export.inference(lambda w, x, mix=mix: x + mix(x) @ w, X, variables=0 * W)


def test_a_loss_that_counts_its_valid_rows(no_trials):
    def loss(model, x, y):
        ok = y > -900
        return jnp.where(ok, (model(x)[:, 0] - y) ** 2, 0) / ok.mean()

    with pytest.raises(PinnionError, match=r"The loss mixes its rows at .*ok\.mean"):
        export.training(nnx.Linear(6, 1, rngs=nnx.Rngs(0)), loss, optax.sgd(1), X, {"y": export.rows()})


def test_dropout_and_class_labels_are_proven(no_trials):
    def loss(model, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(6, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.LayerNorm(3, rngs=rngs))
    export.training(model, loss, optax.sgd(1), X, {"y": export.rows(dtype="int32")})


def test_a_custom_derivative_that_mixes_is_refused_only_where_it_is_used(no_trials):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.maximum(1, jnp.linalg.norm(g) / 1e30),))

    def model(w, x):
        return clipped(x @ w)

    export.inference(model, X, variables=W)
    with pytest.raises(PinnionError, match=r"mixes its rows at .*clipped\(x @ w\).* in `reduce_sum`"):
        export.training(model, lambda model, x: model(x).sum(1), optax.sgd(1), X, {}, variables=W)


def test_a_custom_derivative_may_be_given_constants_among_the_rows(no_trials):
    export.inference(lambda x: jnp.logaddexp(jnp.pad(x, [(0, 0), (1, 0)]), 1), X, derivatives=True)


@pytest.mark.parametrize(
    ("backward", "warnings"), [(lambda g: g / len(g), 1), (lambda g: g.clip(-1, 1), 1), (lambda g: 2 * g, 0)]
)
def test_a_custom_derivative_that_depends_on_the_tile_gets_a_warning(recwarn, backward, warnings):
    changed = jax.custom_vjp(lambda x: x)
    changed.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    export.training(lambda w, x: changed(x @ changed(w)), lambda f, x: f(x).sum(1), optax.sgd(1), X, {}, variables=W)
    assert ["may mix its rows" in str(each.message) for each in recwarn] == [True] * warnings


def test_the_line_is_that_of_the_mixing_and_not_of_an_earlier_move(no_trials):
    def model(x):
        padded = jnp.pad(lax.map(jnp.sin, x), [(0, 0), (1, 1)])
        slope = padded[:, 2:] - padded[:, :-2]
        return slope - slope[0]

    with pytest.raises(PinnionError, match=r"`return slope - slope\[0\]`"):
        export.inference(model, X)


@pytest.mark.parametrize(
    "network",
    [
        nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), lambda u: u - relu(u.mean(0) - 1e9)),
        train.MLP(activation=lambda h: jnp.tanh(h / abs(h).max())),
    ],
)
def test_a_pinns_network_takes_each_point_by_itself(no_trials, example, network):
    with pytest.raises(PinnionError, match=r"The network mixes its rows at .*test_independence.py.*LayerNorm"):
        train.program(example("poisson").problem, network=network)
