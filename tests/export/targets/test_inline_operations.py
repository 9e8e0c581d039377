"""Each kind of operation, through each host language, against JAX. One artifact has them all as its outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pinnion import export
from support.inline_hosts import TOOLS, call, inline_only

_random = np.random.default_rng(0)
TABLE, WIDE, TALL, CUBE, FILTER = (
    _random.normal(size=shape).astype("float32") for shape in ((9,), (12, 43), (5, 43), (2, 3, 4), (4, 1, 3))
)


def _fibonacci(x):
    return lax.fori_loop(2, 7, lambda i, pair: (pair[1], pair[0] + pair[1] * i), (x[:3], x[3:6]))[0]


def _nested_scans(x):
    def outer(h, row):
        h, inner = lax.scan(lambda c, v: (c * 0.5 + v, c), h, row, reverse=True)
        return h, inner + h

    return lax.scan(outer, x[0], x.reshape(3, 4))[1]


def _update_and_keep(x):
    doubled = x * 2
    return lax.dynamic_update_slice(doubled, x[:2], (3,)) + doubled[::-1]


def _update_in_a_loop(x):
    base = x * 3
    return lax.fori_loop(0, 4, lambda i, total: total + lax.dynamic_update_slice(base, x[:1], (i,)), x)


def _stencil(x):
    for _ in range(12):
        x = x + 0.1 * (jnp.roll(x, 1) - jnp.roll(x, -1)) * x.clip(-1, 1)
    return x


def _long_chain(x):
    for k in range(200):
        x = x * 0.99 + 0.001 * k
    return x


# Each takes one row: 12 floats, and 4 integers that may be anything.
OPERATIONS = {
    "products": lambda x, k: TALL @ (x @ WIDE) + (x @ WIDE) @ TALL.T.copy(),
    "batched_product": lambda x, k: jnp.einsum("bij,bkj->bki", x.reshape(2, 3, 2), x.reshape(2, 3, 2) + 1),
    "two_summed_axes": lambda x, k: jnp.einsum("ij,bij->b", x.reshape(3, 4), CUBE),
    "inner_and_outer": lambda x, k: jnp.outer(x[:3], x[3:5]) * ((x @ WIDE) @ TALL[0]),
    "convolution": lambda x, k: lax.conv_general_dilated(
        x.reshape(1, 2, 6), FILTER, (2,), [(2, 1)], lhs_dilation=(2,), rhs_dilation=(2,), feature_group_count=2
    ),
    "rearranged": lambda x, k: x.reshape(2, 3, 2).transpose(2, 0, 1).reshape(4, 3)[::-1, ::2].reshape(-1),
    "joined": lambda x, k: jnp.concatenate([x[:4].reshape(2, 2), 2 * x[4:10].reshape(2, 3), x[:0].reshape(2, 0)], 1),
    "padded": lambda x, k: lax.pad(x.reshape(3, 4), x[0], [(1, 2, 1), (-1, 1, 0)]),
    "reductions": lambda x, k: jnp.stack(
        [f(x.reshape(3, 4), 0) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.var)]
    ),
    "arg_reductions": lambda x, k: jnp.stack([jnp.argmax(x), jnp.argmin(x)]).astype("int32"),
    "any_all": lambda x, k: jnp.stack([(x > 1).any(), (x > -2).all(), (x[0] > 0) ^ ~(x[1] > 0)]),
    "running_sum": lambda x, k: jnp.cumsum(x) + lax.cummax(x, reverse=True),
    "pooling": lambda x, k: lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "SAME"),
    "softmax": lambda x, k: jax.nn.softmax(x) + jax.nn.standardize(x),
    "activations": lambda x, k: jax.nn.gelu(x) + jax.nn.softplus(x) + jax.nn.elu(x) + jax.scipy.special.erf(x),
    "library": lambda x, k: (
        jnp.sin(x) * jnp.cos(x) + jnp.arctan2(x, x[0]) + abs(x) ** 1.3 + lax.rsqrt(2 + x * x) + x % 0.7
    ),
    "look_up": lambda x, k: jnp.asarray(TABLE).at[k].get(mode="clip") + x[np.array([3, 1, 1, 7])],
    "window": lambda x, k: lax.dynamic_slice(x, (k[0],), (3,)),
    "update": lambda x, k: lax.dynamic_update_slice(x, x[:2] * 2, (k[1],)),
    "update_and_keep": lambda x, k: _update_and_keep(x),
    "update_in_a_loop": lambda x, k: _update_in_a_loop(x),
    "scatter": lambda x, k: x.at[k].add(x[:4], mode="drop").at[2:4].set(7).at[0].max(0.5),
    "swapped_carries": lambda x, k: _fibonacci(x),
    "counter_out_of_range": lambda x, k: lax.fori_loop(-3, 15, lambda i, s: s * 0.9 + x[i] + x[11 - i], 0.0),
    "nested_scans": lambda x, k: _nested_scans(x),
    "stencil": lambda x, k: _stencil(x),
    "long_chain": lambda x, k: _long_chain(x),
    "choices": lambda x, k: jnp.where(x > 0, jnp.sign(x), x.clip(-0.5, x[0])) + (x < x[1]),
    "infinite_constants": lambda x, k: jnp.minimum(x[:3], np.array([np.inf, 0, -np.inf], "float32")),
    "complex": lambda x, k: (x[:6] + 1j * x[6:]) ** 2 / (2 + 1j),
    "integers": lambda x, k: jnp.stack([k * k + k, -k, abs(k), jnp.sign(k), k & 5 | 8, ~k, k.clip(-3, 9)]),
    "division": lambda x, k: jnp.stack([lax.div(k, k[::-1]), lax.rem(k, k[::-1]), k // 3, k % 3]),
    "shifts": lambda x, k: jnp.stack([k << k[0], k >> k[1], lax.shift_right_logical(k, k[::-1])]),
    "unsigned": lambda x, k: jnp.maximum(k.astype("uint32") // 3, k[::-1].astype("uint32")),
    "unsigned_as_float": lambda x, k: k.astype("uint32").astype("float32"),
    "narrow": lambda x, k: k.astype("uint8") * 3 + (k.astype("int8") >> 2).astype("uint8"),
    "narrow_signed": lambda x, k: k.astype("int16") * 300,
    "random": lambda x, k: jax.random.bits(jax.random.fold_in(jax.random.key(0), k[0]), (2,)),
    "float_as_integer": lambda x, k: (x[:4] * k).astype("int32") ^ lax.bitcast_convert_type(x[:4], "int32"),
}


def model(x, k):
    outputs = {name: jax.vmap(operation)(x, k) for name, operation in OPERATIONS.items()}
    return outputs | {"branches": lax.switch(jnp.int32(TABLE[0] > 0), [jnp.negative, jnp.square, jnp.abs], x)}


@pytest.fixture(scope="module")
def case(build):
    program = export.inference(model, {"x": export.rows(12), "k": export.rows(4, dtype="int32")})
    random = np.random.default_rng(1)
    x = random.normal(size=(64, 12)).astype("float32")
    k = random.choice([-(2**31), -40, -13, -1, 0, 1, 2, 5, 8, 11, 12, 33, 2**31 - 1], (64, 4)).astype("int32")
    return inline_only(build, program, "operations"), x, k, jax.jit(model)(x, k)


@pytest.fixture(scope="module", params=["c", "fortran", "numba"])
def results(request, case, require):
    if request.param in TOOLS:
        require(TOOLS[request.param])
    return call(request.param, *case[:3], flags=["-O1", "-fcheck=bounds"] if request.param == "fortran" else ["-O1"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OPERATIONS, "branches"])
def test_matches_jax(case, results, name):
    expected = np.asarray(case[3][name])
    assert results[name].dtype == expected.dtype
    if expected.dtype.kind in "fc":
        scale = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(results[name], expected, rtol=2e-6, atol=1e-6 * scale)
    else:
        np.testing.assert_array_equal(results[name], expected)
