"""A grid's tiles, run in JAX, against the model on the whole array."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from pinnion import export
from pinnion.runtime import PinnionError
from pinnion.runtime.format import grids
from support.grid_models import MODES, conv, pool, tiled, u_net, weights

LINE = export.grid(1, 2, None)


def compare(model, run, grid, size, number=0):
    """Whether the tile could cover that size."""
    arrays = [
        np.random.default_rng(seed).normal(size=array.on(size).shape).astype(array.dtype)
        for seed, array in enumerate(grid.inputs.values())
    ]
    if (results := run(number, *arrays)) is None:
        return False
    answers = model(*arrays)
    for name, result in results.items():
        answer = np.asarray(answers[name] if isinstance(answers, dict) else answers)
        np.testing.assert_allclose(result, answer, atol=2e-5 * max(1, abs(answer).max()), err_msg=f"{name} at {size}")
    return True


def check_line(model, name="predict", whole=None, count=4):
    """The smallest sizes, each remainder about a tile's own, and several tiles."""
    program = export.inference(model, {"x": LINE}, derivatives=name != "predict")
    grid, run = program.entries[name].grid, tiled(program, name)
    (axis,) = grid.axes
    number = next(n for n, tile in enumerate(grid.tiles) if tile.periods[0] >= axis.fewest)
    edge, random = (grid.tiles[number].periods[0] + 1) * axis.period, np.random.default_rng(0)
    ranges = range(1, max(axis.least) + 1), range(edge - axis.period, edge + axis.period), range(2 * edge, 5 * edge)
    for sizes in ranges:
        taken = [size for size in sizes if grids.takes(axis, size)]
        for size in random.permutation(taken)[: count // 2].tolist():
            assert compare(jax.jit(whole or model), run, grid, [size], number)
    return axis


def random_layer(random, seed):
    kernel, size = weights(2, 2, int(random.integers(1, 6)), seed=seed), int(random.integers(2, 5))
    stride, dilation, (low, high) = int(random.integers(1, 4)), int(random.integers(1, 3)), random.integers(0, 4, 2)
    mode, padding = random.choice([*MODES, "SAME", None]), random.choice(["SAME", "VALID"])
    method, kind = random.choice(["nearest", "linear", "cubic"]), random.choice(["max", "sum"])
    layers = [
        lambda x: jnp.tanh(conv(x, kernel, mode, stride, dilation)),
        lambda x: jnp.tanh(conv(x, kernel, mode)),
        lambda x: pool(x, kind, size, min(stride, 2), str(padding)),
        lambda x: jnp.pad(x, [(0, 0), (0, 0), (low, high)], mode if mode in MODES else "symmetric"),
        lambda x: lax.conv_transpose(x, kernel, (2,), str(padding), dimension_numbers=("NCH", "OIH", "NCH")),
        lambda x: jax.image.resize(x, (1, 2, 2 * dilation * x.shape[2]), str(method)),
        lambda x: x + jnp.roll(x, int(low - high), 2),
        lambda x: x[..., low : x.shape[2] - high : stride],
        lambda x: x.at[..., 0].set(x[..., -2]).at[..., -2:].add(x[..., :2] * x[..., -1:]),
    ]
    return layers[random.integers(len(layers))]


def random_model(seed):
    random = np.random.default_rng(seed)
    layers = [random_layer(random, n) for n in range(random.integers(2, 6))]

    def model(x):
        for layer in layers:
            x = layer(x)
        return x

    return model


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n > 5)) for n in range(150)])
def test_a_random_chain_of_local_layers(seed):
    check_line(random_model(seed))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n > 201)) for n in range(200, 240)])
def test_derivatives_of_a_random_chain(seed):
    model = random_model(seed)
    predicted = check_line(model, "jvp", lambda x, v: jax.jvp(model, (x,), (v,))[1])
    pulled = check_line(model, "vjp", lambda x, w: jax.vjp(model, x)[1](w)[0])
    assert [bool(least) for least in pulled.least] == [bool(least) for least in predicted.least]


def diffused(x):
    return lax.fori_loop(0, 5, lambda _, x: x + 0.1 * (jnp.roll(x, 1, 2) - 2 * x + jnp.roll(x, -1, 2)), x)


def padded_to_a_multiple(x):
    padded = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 8)])
    coarse = conv(1 + padded.reshape(1, 2, -1, 2).mean(-1), weights(2, 2, 5), "constant")
    return jnp.repeat(coarse, 2, 2)[..., : x.shape[2]]


@pytest.mark.parametrize(
    ("model", "period", "wraps", "halo"),
    [
        (lambda x: conv(conv(x, weights(2, 2, 5)), weights(2, 2, 3)), 1, False, 6),
        (lambda x: conv(x, weights(2, 2, 3), "constant", dilation=3), 1, False, 6),
        (diffused, 1, True, 10),
        (padded_to_a_multiple, 8, False, None),
        (lambda x: jnp.concatenate([2 * x[..., :1] - x[..., 1:2], jnp.diff(x)], 2), 1, False, None),
    ],
)
def test_the_halo_is_the_models_own(model, period, wraps, halo):
    axis = check_line(model)
    assert (axis.period, axis.wraps) == (period, wraps)
    assert all(axis.least)
    assert halo in (None, axis.lead + axis.trail)


@pytest.mark.parametrize("modes", [("wrap", "reflect"), pytest.param(("edge", "wrap"), marks=pytest.mark.exhaustive)])
def test_a_u_net_in_every_tile(modes):
    model = u_net(modes)
    program = export.inference(model, {"x": export.grid(None, 2, None, None)})
    grid, run = program.entries["predict"].grid, tiled(program)
    for number, size in (1, (2, 85, 83)), (len(grid.tiles) - 1, (17, 4, 3)):
        assert compare(jax.jit(model), run, grid, size, number)


def test_inputs_share_the_last_axes_and_points_may_be_flattened():
    dense = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

    def model(x, mask, scale):
        points = dense(jnp.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)], "edge").reshape(-1, 3))
        return scale * mask[..., None] * points.reshape(len(x), x.shape[1] + 1, -1, 2)[:, :-1, 1:]

    inputs = {"x": export.grid(None, None, None, 3), "mask": export.grid(None, None), "scale": export.fixed()}
    program = export.inference(model, inputs)
    assert compare(model, tiled(program), program.entries["predict"].grid, (2, 70, 41))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x - x.mean(), "`reduce_sum` combines values along the whole axis"),
        (lambda x: jnp.cumsum(x, 0), "`cumsum` combines"),
        (lambda x: jnp.fft.fft(x).real, "`fft` combines"),
        (lambda x: x @ x.T @ x, "`dot_general` combines"),
        (lambda x: x - x[0], "`sub` spreads an edge's values"),
        (lambda x: x[::-1], "`rev` rearranges"),
        (lambda x: jnp.concatenate([x, x]), "`concatenate` rearranges"),
        (lambda x: jnp.tile(x, (2, 1)), "rearranges"),
        (lambda x: x[: len(x) // 2], "rearranges"),
        (lambda x: x.reshape(x.shape[::-1]), "`reshape` rearranges"),
        (lambda x: jnp.diff(x.ravel(), append=0).reshape(x.shape), "rearranges"),
        (lambda x: x * jnp.arange(len(x))[:, None], "`iota` treats each place"),
        (lambda x: x.at[len(x) // 2].set(0), "rearranges"),
        (lambda x: jnp.diff(x) * len(x), "a constant of `mul` depends on the grid's size"),
        (lambda x: x if len(x) < 2000 else jnp.sin(x), "depends on the grid's size"),
        (lambda x: x / min(x.shape), "depends on the grid's size"),
        (lambda x: x if min(x.shape) < 5000 else -x, "when all of its axes grow"),
        (lambda x: jnp.log(x - 200) * jnp.repeat(jnp.array([-1, 1]), len(x) // 2)[:, None], "rearranges"),
        (jax.vmap(jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, jnp.sqrt, x))), "`while` cannot be followed"),
        (lambda x: x[0], "does not have n1"),
        (lambda x: x.ravel(), "does not have n1"),
        (lambda x: jax.image.resize(x, (64, 64), "linear"), "depends on the grid's size"),
    ],
)
def test_a_model_that_is_not_local_is_refused(model, cause):
    with pytest.raises(PinnionError, match=r"not local.*export\.fixed") as refusal:
        export.inference(model, {"x": export.grid(None, None)})
    assert cause in str(refusal.value)
    assert ("test_grid_tiles.py" in str(refusal.value)) or "`" not in cause


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x + x.T, "fails if only n1 grows at .*test_grid_tiles.py"),
        (lambda x: x @ jnp.ones((8, 2)), "fails on a grid of 960 by 960 at .*test_grid_tiles.py"),
        (lambda x: x[::200], "does not repeat itself within 128 points along n1"),
    ],
)
def test_a_model_that_takes_only_some_grids_is_refused(model, message):
    with pytest.raises(PinnionError, match=rf"(?s){message}.*export\.fixed"):
        export.inference(model, {"x": export.grid(None, None)})


@pytest.mark.parametrize(
    ("model", "least"),
    [
        (lambda x: x if min(x.shape) <= 8 else jnp.roll(x, 4, 0), [9, 9]),
        (lambda x: 2 * x if 8 <= len(x) < 64 else x, [64, 1]),
        (lambda x: x + jnp.broadcast_to(jnp.ones((1, 1)), x.shape), [1, 1]),
    ],
)
def test_small_grids_on_which_python_does_something_else_are_not_offered(model, least):
    axes = export.inference(model, {"x": export.grid(None, None)}).entries["predict"].grid.axes
    assert [axis.least for axis in axes] == [(size,) for size in least]


@pytest.mark.parametrize("size", [4, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_flax_circular_transposed_convolution(size):
    model = nnx.ConvTranspose(2, 2, (size, 3), (2, 1), padding="CIRCULAR", rngs=nnx.Rngs(0))
    program = export.inference(model, {"x": export.grid(1, None, None, 2)}, derivatives=True)
    for sizes in (3, 2), (50, 71):
        assert compare(model, tiled(program), program.entries["predict"].grid, sizes)


def test_a_profile_a_flag_and_a_solve_in_each_column():
    def model(x, latitude, flag):
        ones = jnp.ones_like(x)
        solved = lax.linalg.tridiagonal_solve(ones.at[..., 0].set(0), 4 + x * x, ones.at[..., -1].set(0), x[..., None])
        return latitude * lax.cond(flag > 0, lambda x: jnp.roll(x, 1, 0), jnp.sin, solved[..., 0])

    program = export.inference(
        model, {"x": export.grid(None, None, 3), "latitude": export.grid(None, 1, 1), "flag": export.fixed()}
    )
    assert compare(model, tiled(program), program.entries["predict"].grid, (70, 41))


def test_a_refusal_has_the_users_line():
    def centred(x):
        return x - x.mean(0)

    with pytest.raises(PinnionError, match=r"test_grid_tiles.py:\d+ \(`return x - x.mean\(0\)`\)"):
        export.inference(centred, {"x": export.grid(None)})


def test_training_on_a_grid_is_refused():
    with pytest.raises(PinnionError, match="Train on patches"):
        export.training(jnp.multiply, None, optax.sgd(1), {"x": LINE}, variables=1.0, derivatives=True)


def test_rows_and_grids_do_not_mix():
    with pytest.raises(PinnionError, match="do not mix"):
        export.inference(lambda x, y: x, {"x": export.rows(), "y": export.grid(None)})
