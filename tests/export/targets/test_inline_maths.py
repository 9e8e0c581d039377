"""The inline target's own elementary functions, against NumPy in a higher precision."""

import numpy as np
import pytest
from jax import lax

from pinnion import export
from support.inline_hosts import TOOLS, call, inline_only, run


def _round_away(x):
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


FUNCTIONS = {  # the function, its reference, and the most ulp
    "tanh": (lax.tanh, np.tanh, 6),
    "exp": (lax.exp, np.exp, 2),
    "expm1": (lax.expm1, np.expm1, 3),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 3),
    "log": (lax.log, np.log, 2),
    "log1p": (lax.log1p, np.log1p, 3),
    "cbrt": (lax.cbrt, np.cbrt, 2),
    "floor": (lax.floor, np.floor, 0),
    "ceil": (lax.ceil, np.ceil, 0),
    "round_to_even": (lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN), np.rint, 0),
    "round_away": (lax.round, _round_away, 0),
    "relu": (lambda x: lax.max(x, lax.full_like(x, 0)), lambda x: np.maximum(x, 0), 0),
}

if hasattr(lax, "log2"):  # an older JAX writes these two with exp and log
    FUNCTIONS |= {"exp2": (lax.exp2, np.exp2, 2), "log2": (lax.log2, np.log2, 3)}


@pytest.fixture(scope="module", params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def artifact(dtype, build):
    model = lambda x: {name: function(x) for name, (function, _, _) in FUNCTIONS.items()}  # noqa: E731
    return inline_only(build, export.inference(model, {"x": export.rows(dtype=dtype)}), f"maths_{dtype}")


def assert_close(results, x, allowance=0):
    tiny = np.finfo(x.dtype).tiny
    for name, (_, reference, most) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            exact = reference(x.astype(np.longdouble))
            rounded = exact.astype(x.dtype)
            finite = np.isfinite(rounded)
            error = np.abs(results[name] - exact) / np.spacing(np.nextafter(np.abs(rounded), 0))
        if name == "logistic":  # JAX writes it with exp(-x), which overflows where the result is subnormal
            error[exact < tiny] = np.abs(results[name][exact < tiny]) / tiny
        worst = np.argmax(np.where(finite, error, 0))
        assert error[worst] <= most + allowance * (most > 0), f"{name}({x[worst]!r}) is off by {error[worst]} ulp"
        if not allowance:
            np.testing.assert_array_equal(results[name][~finite], rounded[~finite], name)


@pytest.mark.parametrize("host", ["c", "fortran", "numba"])
def test_within_a_few_ulp_everywhere(artifact, dtype, host, require):
    if host in TOOLS:
        require(TOOLS[host])
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 0.5, 1, 1.5, 2.5, np.nextafter(info.dtype.type(0.5), 0), 2.0**info.nmant - 0.5, 2.0**info.nmant + 1]
    edges += [info.smallest_subnormal, info.tiny, info.max, np.log(info.max) - 1e-3, np.inf, np.nan]
    sizes = [edges, random.uniform(0, 10, 20000), random.uniform(0, info.maxexp, 5000)]
    sizes += [2 ** random.uniform(-30, 2, 10000), 2 ** random.uniform(info.minexp - info.nmant, info.maxexp - 1, 5000)]
    x = np.concatenate(sizes).astype(dtype)
    x = np.concatenate([x, -x])
    results = call(host, artifact, x)
    assert_close(results, x)
    assert np.nanmax(np.abs(results["tanh"])) == 1


@pytest.mark.parametrize("host", ["c", "fortran"])
def test_survive_fast_math(artifact, dtype, host, require):
    """The compiler may then use reciprocals, and join the two halves of ln 2."""
    require(TOOLS[host])
    random = np.random.default_rng(0)
    x = np.concatenate([random.uniform(-10, 10, 5000), 2 ** random.uniform(-30, 2, 5000)]).astype(dtype)
    assert_close(call(host, artifact, x, flags=["-Ofast", "-march=native"]), x, allowance=8)


@pytest.mark.parametrize("name", ["tanh", "exp", "expm1", "logistic", "log", "log1p"])
def test_call_no_library(artifact, name, dtype):
    body = (artifact / "inline" / f"maths_{dtype}_inline.h").read_text()
    assert f" {name}(" not in body and f" {name}f(" not in body


def test_a_loop_over_points_vectorises(dtype, build, require, tmp_path):
    require("gcc")
    if "avx2" not in run("gcc", "-march=native", "-dM", "-E", "-x", "c", "/dev/null").lower():
        pytest.skip("needs AVX2")
    model = lambda x: lax.tanh(x) + lax.log1p(lax.exp(x)) + lax.max(x, x * x) * lax.expm1(x) + lax.log(x * x)  # noqa: E731
    artifact = inline_only(build, export.inference(model, {"x": export.rows(dtype=dtype)}), f"kin_{dtype}")
    for host in ("c", "fortran"):
        require(TOOLS[host])
        report = tmp_path / host
        call(
            host,
            artifact,
            np.ones(1000),
            flags=[
                "-O3",
                "-march=native",
                "-finline-limit=1000",
                "-fno-semantic-interposition",
                f"-fopt-info-vec-optimized={report}",
            ],
        )
        assert "loop vectorized" in report.read_text(), host
