"""Operations that IREE, left to itself, gets wrong or cannot compile. `call` also checks that no argument changes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from pinnion.export import _legalise
from support.legalise_compare import assert_as_jax, call, normal

WILD = np.int32([0, -1, 9, -100, 10**9, 2, -(2**31), 2])


def test_gathers_out_of_range(device):
    def gathers(x, i):
        return {
            "rows": x[i],
            "clip": jnp.take(x, i, axis=1, mode="clip"),
            "fill": x.at[i, i[::-1]].get(mode="fill", fill_value=-7),
            "seen": x.at[i].get(mode="fill", wrap_negative_indices=False),
            "batched": jnp.take_along_axis(x, i[:5, None], 1),
            "unsigned": x.at[i.astype(np.uint8)].get(mode="clip"),
            "windows": jax.vmap(lambda start: lax.dynamic_slice(x, (start, start), (2, 3)))(i),
            "slice": lax.dynamic_slice(x, (i[4], i[3]), (2, 2)),
        }

    assert_as_jax(gathers, normal(5, 4), WILD, device=device, roundings=0)


def test_scatters_out_of_range(device):
    def scatters(x, i):
        return {
            "add": x.at[i].add(x[0]),
            "clip": x.at[:, i].mul(2, mode="clip"),
            "max": x.at[i, i].max(0.5),
            "one": x.at[i[2]].set(3).at[i[1], 1:3].add(x[0, :2]).at[1:3, 2].min(0),
            "strided": x.at[::2].set(1),
            "apply": x.at[i[:3]].apply(jnp.square),
            "batched": jax.vmap(lambda row, k: row.at[k].add(1).at[2:4].set(7))(x, i[:5]),
            "window": lax.dynamic_update_slice(x, x[:2, :3], (i[4], i[1])),
            "unsigned": abs(x * 50).astype(np.uint8).at[i].add(200).cumsum(0),
            "flags": (x > 0).at[i].set(True),
            "gradient": jax.grad(lambda x: (x[i] ** 2).sum())(x),
        }

    assert_as_jax(scatters, normal(5, 4), WILD, device=device, roundings=2)


def test_an_update_never_reaches_an_argument(device):
    def updates(a, b, c, d, e, f, g, i):  # IREE overwrites an argument that is used just once
        return [
            a.at[i].set(1),
            b.at[i[0]].add(1),
            lax.dynamic_update_slice(c.reshape(-1), jnp.ones(3), (i[0],)),
            jnp.sort(d, 0),
            lax.fori_loop(0, i[1], lambda k, e: e.at[k].mul(2), e),
            lax.cond(i[0] > 0, lambda: f, lambda: jnp.zeros((4, 3))).at[0].set(5),
            lax.while_loop(lambda g: g[0, 0] > 100, lambda g: g / 2, g).at[1].set(5),
        ]

    assert_as_jax(updates, *(normal(4, 3, seed=n) for n in range(7)), np.int32([1, 3]), device=device, roundings=0)


def test_narrow_operands_of_products_keep_their_values(device):
    def products(pixels, w):
        return {
            "unsigned": pixels.astype(np.float32) @ w,
            "mask": (pixels > 100).astype(np.float32) @ w,
            "booleans": (pixels > 100) @ (pixels > 50).T,
            "widening": jnp.matmul(pixels, pixels.T, preferred_element_type=np.int32),
            "convolution": lax.conv(pixels.astype(np.float32)[None, None], w[None, None], (1, 1), "SAME"),
            "jacobian": jax.jacrev(lambda v: jnp.tanh(w @ v))(w[0]),
            "masked NaN": (w > 0) * jnp.log(w),
        }

    assert_as_jax(products, np.arange(0, 240, 12, np.uint8).reshape(5, 4), normal(4, 3), device=device)


def test_nan_and_overflow(device):
    x = np.float32([[0, np.nan, -0.0, 3e9], [np.inf, 1, 1, -3e9], [-np.inf, 2.5, -2.5, 300]])

    def edges(x):
        reduced = [reduce(x, 1) for reduce in (jnp.max, jnp.argmax, jnp.argmin)]
        return [*reduced, x.astype(np.int32), x.astype(np.uint8), jax.nn.relu(x), jnp.clip(x, -1, 1), jnp.argsort(x)]

    assert_as_jax(edges, x, device=device, roundings=0)


def test_a_reduction_of_several_arrays(device):
    def larger(a, b):
        return [jnp.where(a[0] > b[0], mine, theirs) for mine, theirs in zip(a, b, strict=True)]

    @jax.jit
    def beside_the_largest(x):
        start = [np.float32(-np.inf), np.complex64(0)]
        return [lax.reduce([x, x + 1j * x[::-1]], start, larger, axes) for axes in [(2, 0), (1,), (0, 1, 2)]]

    assert_as_jax(beside_the_largest, normal(5, 7, 33), device=device, roundings=0)


def test_sorting_is_stable_at_any_length(device):
    def sorts(x):
        ties = x.round()
        return [jnp.sort(x), jnp.argsort(ties, 0), lax.top_k(ties, 5), jnp.lexsort([x[0], ties[1].astype(np.int32)])]

    assert_as_jax(sorts, normal(3, 77), device=device, roundings=0)


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        (3, 2, "SAME"),
        pytest.param(2, 3, "VALID", marks=pytest.mark.slow),
        pytest.param(4, 1, "SAME", marks=pytest.mark.slow),
    ],
)
def test_derivatives_of_a_max_pool_with_ties(device, window, stride, padding):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), padding)

    def derivatives(x, v):
        return jax.grad(lambda x: (pool(x) * pool(v)).sum())(x), jax.jvp(pool, [v], [x])

    assert_as_jax(derivatives, normal(2, 9, 8, 3).round(), normal(2, 9, 8, 3, seed=1), device=device)


def test_an_only_window_ignores_what_lies_after_it(device):
    def windows(x, kernel):
        pools = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add), (1.0, lax.mul)]
        return [
            *(lax.reduce_window(x, *pool, (1, 1, 3, 2), (1, 1, 2, 3), "VALID") for pool in pools),
            lax.conv(x, kernel, (2, 2), "VALID"),
            lax.conv(x, kernel, (1, 4), "SAME"),
            lax.conv(x[:, :, 0], kernel[:, :, 0], (2,), "VALID"),
            lax.conv_general_dilated(x, kernel[:, :1], (2, 2), "VALID", feature_group_count=2),
            lax.conv_general_dilated(x, kernel, (4, 5), [(0, 1), (-1, 0)], (2, 2), (2, 1)),
        ]

    assert_as_jax(windows, normal(3, 2, 4, 4), normal(4, 2, 3, 3), device=device)


def test_scans_fill_their_outputs_in_place_and_never_share_them(device):
    @jax.jit
    def sweep(x):
        return lax.scan(lambda total, row: (total + row, (total * row, total - row)), x[0], x, reverse=True)[1]

    def twice(x):
        return sweep(x), sweep(2 * x), lax.map(lambda scale: sweep(scale * x)[0][3], x[0, :3])

    x = normal(40, 256)
    assert "optimization_barrier" in _legalise.lower(jax.make_jaxpr(sweep)(x))
    assert_as_jax(twice, x, device=device)


def test_while_loops_with_unused_and_repeated_results(device):
    def loops(x):
        unused = lax.while_loop(
            lambda c: c[2], lambda c: (c[0] * 2, c[0] * 2, c[0].sum() < 99, c[3] + c[1]), (x, x, True, x)
        )
        return unused[3], jax.vmap(lambda v: lax.while_loop(lambda v: v < 9, lambda v: v.at[...].mul(2), v))(x)

    assert_as_jax(loops, abs(normal(3)), device=device)


def test_the_line_search_of_optax_lbfgs(device):
    def rosenbrock(w):
        return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()

    def minimum(w):
        def step(carry, _):
            w, state = carry
            value, grad = jax.value_and_grad(rosenbrock)(w)
            update, state = optax.lbfgs().update(grad, state, w, value=value, grad=grad, value_fn=rosenbrock)
            return (w + update, state), None

        return lax.scan(step, (w, optax.lbfgs().init(w)), length=45)[0][0]

    np.testing.assert_allclose(call(minimum, [np.zeros(4)], device)[""], 1, rtol=1e-6)


def test_a_product_over_an_empty_axis_is_zero(device):
    def products(x, w):
        return x[:, :0] @ w[:0] + x @ w, (x[:, :0] > 0) @ (w[:0] > 0), (1j * x[:, :0]) @ w[:0]

    assert_as_jax(products, normal(5, 4), normal(4, 3), device=device, roundings=8)


def test_random_numbers_have_the_bits_of_jax(device):
    def draws(key):
        keys = jax.random.split(jax.random.wrap_key_data(key), 3)[::-1]
        return jax.random.key_data(keys), jax.random.bits(keys[0], (5, 3)), jax.random.normal(keys[1], (7,))

    assert_as_jax(draws, np.uint32([1, 2**32 - 2]), device=device, roundings=8)


def test_a_float32_program_stays_narrow_and_plain():
    def program(x):
        carried = lax.scan(lambda c, row: (jnp.sin(c + row), c), x[0], x)[1]
        return jax.scipy.special.erf(carried), lax.top_k(x, 2), jnp.linalg.solve(x, x[0]), abs(jnp.fft.fft(x))

    text = _legalise.lower(jax.make_jaxpr(program)(normal(8, 8)))
    assert __file__ in text
    for unwanted in ("f64>", "i64>", "complex<", "chlo.", "custom_call", "stablehlo.sine"):
        assert unwanted not in text
