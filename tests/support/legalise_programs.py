"""Small random programs: a chain of layers on a matrix of odd size, with its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = [1, 2, 3, 5, 7, 8, 13, 17, 33]
SMOOTH = [jnp.tanh, jax.nn.sigmoid, jnp.sin, jnp.cos, jnp.square, lambda x: jnp.exp(x / 4)]
REAL = [
    *(jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.elu, jax.nn.silu, jax.nn.softmax, jax.nn.log_softmax),
    *(jax.scipy.special.erf, jnp.arctan, jnp.arcsinh, jnp.abs, lambda x: (1 + x * x) ** 0.7, lambda x: x % 1.7),
    lambda x: jnp.clip(x, -0.5, 0.8),
]


class Draw:
    """Random choices. The same seed gives the same ones at every trace."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, choices):
        return choices[self.random.integers(len(choices))]

    def array(self, dtype, *shape):
        parts = self.random.normal(size=(2, *shape))
        return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def dense(draw, x, i):
    return x @ draw.array(x.dtype, x.shape[1], draw(SIZES)) / x.shape[1] ** 0.5


def gram(draw, x, i):
    return jnp.einsum(draw(["ij,kj->ik", "ji,jk->ik", "ij,ik->jk", "ij,ij->ji"]), x, x.conj()) / max(x.shape)


def activation(draw, x, i):
    return draw(SMOOTH if jnp.iscomplexobj(x) else SMOOTH + REAL)(x)


def convolution(draw, x, i):
    groups, width, stride = draw([1, x.shape[1]]), draw([1, 2, 3]), draw([1, 2])
    kernel = draw.array(x.dtype, width, x.shape[1] // groups, groups * draw([1, 2])) / x.shape[1] ** 0.5
    options = {"rhs_dilation": [draw([1, 2])], "feature_group_count": groups}
    return lax.conv_general_dilated(
        x[None], kernel, [stride], "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options
    )[0]


def image(draw, x, i):
    kernel = draw.array(x.dtype, 1, 1, draw([1, 3]), draw([2, 3])) / 2
    return lax.conv(x[None, None], kernel, (draw([1, 2]), draw([1, 3])), "SAME")[0, 0]


def pool(draw, x, i):
    start, operation = (0, lax.add) if jnp.iscomplexobj(x) else draw([(0, lax.add), (-np.inf, lax.max)])
    return lax.reduce_window(
        x, np.array(start, x.dtype), operation, (draw([1, 2, 3]), draw([2, 3])), (draw([1, 2]), 2), "SAME"
    )


def gather(draw, x, i):
    return draw(
        [
            lambda: x[i],
            lambda: x.at[:, i].get(mode="fill", fill_value=0.5),
            lambda: x[i[:, None], i[None, ::-1]],
            lambda: jnp.take_along_axis(x, jnp.resize(i, (len(x), 3)), 1, mode="clip"),
            lambda: lax.dynamic_slice_in_dim(x, i[0], (x.shape[1] + 1) // 2, 1),
            lambda: jax.nn.one_hot(i, len(x), dtype=x.dtype) @ x,
        ]
    )()


def scatter(draw, x, i):
    return draw(
        [
            lambda: x.at[i].add(x[0]),
            lambda: x.at[i, i[::-1]].add(x[0, 0], mode="clip"),
            lambda: x.at[:, i[0]].set(x[:, -1] / 2),
            lambda: x.at[::2, 1:].set(0.25),
            lambda: lax.dynamic_update_slice(x, x[::2, ::2], (i[0], i[1])),
            lambda: jax.ops.segment_sum(x, jnp.resize(i, len(x)), 3),
        ]
    )()


def rearrange(draw, x, i):
    return draw(
        [
            lambda: x.T,
            lambda: x.reshape(x.shape[::-1]),
            lambda: x[::-1, ::2],
            lambda: jnp.roll(x, draw([1, -2, i[0]]), draw([0, 1])),
            lambda: jnp.pad(x, ((1, 0), (0, 2)), draw(["constant", "edge", "wrap"])),
            lambda: jnp.concatenate([x, x[:0], 2 * x]),
            lambda: jnp.stack([x, -x], -1).reshape(len(x), -1),
            lambda: jnp.tril(x),
            lambda: jax.image.resize(x, (draw(SIZES), draw(SIZES)), draw(["nearest", "bilinear"])),
        ]
    )()


def reduction(draw, x, i):
    axis = draw([0, 1])
    choices = [
        lambda: x - x.mean(axis, keepdims=True) / 2,
        lambda: x / jnp.sqrt(x.var(axis, keepdims=True) + 0.5),
        lambda: lax.cumsum(x, axis, draw([False, True])) / x.shape[axis] ** 0.5,
    ]
    ordered = [
        lambda: x + x.max(axis, keepdims=True),
        lambda: jnp.sort(x, axis),
        lambda: lax.top_k(x, (x.shape[1] + 1) // 2)[0],
        lambda: x * jax.nn.logsumexp(x, axis, keepdims=True),
    ]
    return draw(choices if jnp.iscomplexobj(x) else choices + ordered)()


def control(draw, x, i):
    return draw(
        [
            lambda: lax.scan(lambda h, row: (jnp.sin(h / 2 + row / 2), h + row), x[0], x, reverse=draw([False, True]))[
                1
            ],
            lambda: lax.fori_loop(0, 3, lambda k, x: x.at[k].add(x[k + 1] / 2), x),
            lambda: lax.cond(i[0] > 0, lambda: x, lambda: x[::-1] * 2),
            lambda: lax.switch(i[1], [jnp.negative, jnp.ones_like, jnp.square], x),
            lambda: jax.checkpoint(jnp.tanh)(x),
        ]
    )()


def noise(draw, x, i):
    key = jax.random.fold_in(jax.random.key(0), i[0])
    return x * jax.random.bernoulli(key, 0.8, x.shape) + jax.random.uniform(key, x.shape, np.float32)


def solve(draw, x, i):
    matrix = x @ x.conj().T / x.size + jnp.eye(len(x), dtype=x.dtype)
    return draw([jnp.linalg.solve, lambda a, b: jax.scipy.linalg.solve(a, b, assume_a="pos")])(matrix, x)


LAYERS = [dense, activation, gather, scatter, rearrange] * 2 + [
    gram,
    convolution,
    image,
    pool,
    reduction,
    control,
    noise,
    solve,
]


def program(seed):
    """A function of a matrix and some indices (not all in range), its arguments, and the names of its layers."""
    draw = Draw(seed)
    dtype = draw(["float32", "float64", "float32", "float64", "complex64", "complex128"])
    layers = [draw(LAYERS) for _ in range(draw([3, 4, 5]))]

    def chain(x, i):
        for number, layer in enumerate(layers):
            x = layer(Draw([seed, number]), x, i)
        return x

    def function(x, i):
        y, backward = jax.vjp(lambda x: chain(x, i), x)
        return {"y": y, "gradient": backward(Draw([seed, 99]).array(y.dtype, *y.shape))[0]}

    x = draw.array(dtype, draw(SIZES), draw(SIZES)) / 2
    i = draw.random.integers(-4, 12, draw([2, 5, 9]), np.int32)
    i[-1] = draw([0, 10**6, -(10**6)])
    return function, (x, i), [layer.__name__ for layer in layers]
