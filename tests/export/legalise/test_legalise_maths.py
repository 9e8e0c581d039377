"""The elementary functions over their whole range, against the C library's in a wider type."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.legalise_compare import assert_as_jax, assert_close, call

# name: (JAX's, the reference, the most that it may be off in units of the last place). docs/targets.md has this table.
UNARY = {
    "tanh": (lax.tanh, np.tanh, 4),
    "sigmoid": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 3),
    "exp": (lax.exp, np.exp, 1.5),
    "expm1": (lax.expm1, np.expm1, 2.5),
    "log": (lax.log, np.log, 1.5),
    "log1p": (lax.log1p, np.log1p, 1.5),
    "sin": (lax.sin, np.sin, 3),
    "cos": (lax.cos, np.cos, 3),
    "tan": (lax.tan, np.tan, 5),
    "sinh": (lax.sinh, np.sinh, 5),
    "cosh": (lax.cosh, np.cosh, 5),
    "cbrt": (lax.cbrt, np.cbrt, 1.5),
    "floor": (lax.floor, np.floor, 0),
    "ceil": (lax.ceil, np.ceil, 0),
    "rint": (jnp.round, np.rint, 0),
    "round": (lax.round, lambda x: np.trunc(x + np.copysign(0.5, x)), 0),
}
BINARY = {"pow": (lax.pow, np.power, 1.5), "atan2": (lax.atan2, np.arctan2, 3), "fmod": (lax.rem, np.fmod, 0)}
SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, np.inf, -np.inf, np.nan]
NEAREST_TO_A_QUARTER_TURN = {"float64": 6381956970095103 * 2.0**797, "float32": 16367173 * 2.0**72}
ELSEWHERE = [("float64", "cpu:baseline"), ("float32", "vulkan")]


def samples(dtype):
    """Pairs: every exponent, the ranges where each function does its work, and all pairs of special values."""
    random, info, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    special = [*SPECIAL, info.max, -info.max, info.tiny, NEAREST_TO_A_QUARTER_TURN[dtype]]

    def spread():
        anything = np.ldexp(random.uniform(1, 2, count), random.integers(info.minexp, info.maxexp - 1, count))
        ranges = [anything * random.choice([-1, 1], count), random.normal(size=count), np.arange(count) * np.pi / 2]
        return np.concatenate([*ranges, random.uniform(-0.75, 0.75, count) * info.maxexp])

    x = [spread(), random.uniform(0.6, 1.5, count), np.repeat(special, len(special))]
    y = [random.permutation(spread()), random.normal(size=count) * info.maxexp, np.tile(special, len(special))]
    return np.concatenate(x).astype(dtype), np.concatenate(y).astype(dtype)


def all_functions(x, y):
    return {name: row[0](x) for name, row in UNARY.items()} | {name: row[0](x, y) for name, row in BINARY.items()}


@pytest.fixture(
    scope="module",
    params=[
        ("float64", None),
        ("float32", None),
        *(pytest.param(param, marks=pytest.mark.slow) for param in ELSEWHERE),
    ],
    ids=lambda param: "-".join(filter(None, param)),
)
def evaluated(request, device, require):
    dtype, target = request.param
    if dtype == "float64" and np.finfo(np.longdouble).nmant < 60:
        pytest.skip("needs a long double that is longer than a double")
    device = {None: device, "cpu:baseline": "cpu"}.get(target) or require(device=target)
    x, y = samples(dtype)
    return x, y, call(all_functions, [x, y], device, target), device


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_within_a_few_ulp_with_the_right_special_values(evaluated, name):
    x, y, results, _ = evaluated
    got, (_, reference, allowed) = results[f"['{name}']"], (UNARY | BINARY)[name]
    with np.errstate(all="ignore"):
        exact = reference(*(a.astype(np.longdouble) for a in ([x] if name in UNARY else [x, y])))
        want = exact.astype(x.dtype)
        errors = abs(got - exact) / np.spacing(abs(np.nextafter(want, 0)))
    tiny = 4 * np.finfo(x.dtype).tiny  # subnormal numbers may be flushed to zero, as they are in JAX
    normal, subnormal = np.isfinite(want) & (abs(want) > tiny), (abs(want) <= tiny) & (want != 0)
    worst = np.where(normal, np.nan_to_num(errors, nan=np.inf), 0).argmax()
    assert errors[worst] <= allowed or not normal[worst], f"at {x[worst]!r}, {y[worst]!r}"
    assert (abs(got[subnormal]) <= 2 * tiny).all()
    special = ~normal & ~subnormal
    np.testing.assert_array_equal(got[special], want[special])
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_tanh_never_leaves_its_range(evaluated):
    x, _, results, _ = evaluated
    assert np.nanmax(abs(results["['tanh']"])) == 1
    assert (abs(results["['tanh']"][abs(x) > 20]) == 1).all()


def composed(names, dtype, device):
    x = np.concatenate([SPECIAL, np.linspace(-0.999, 0.999, 101), np.geomspace(1e-6, 26, 100)]).astype(dtype)
    assert_as_jax(lambda x: {name: getattr(lax, name)(x) for name in names}, x, device=device, roundings=16)


def test_the_error_function_and_its_relatives(device):
    composed(["erf", "erfc", "erf_inv", "sinh", "asinh", "acos", "atan", "rsqrt", "sign"], "float64", device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_functions_that_jax_composes_from_these(device, dtype):
    names = ["erf", "erfc", "erf_inv", "asin", "acosh", "cosh", "exp2", "bessel_i0e", "bessel_i1e"]
    composed([*names, "lgamma", "digamma", *(["log2"] if hasattr(lax, "log2") else [])], dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_atanh(device, dtype):
    """Against NumPy, since JAX's own is off by 29 roundings near 0.42 in float64."""
    x = np.concatenate([SPECIAL, np.linspace(-0.999, 0.999, 101), np.geomspace(1e-6, 26, 100)]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_close(call(lax.atanh, [x], device)[""], np.arctanh(x), 16)
