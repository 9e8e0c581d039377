"""A problem with other numbers takes the code of an earlier solve, and gets its own answer."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy as sp

from pinnion import runtime, train
from pinnion.export._build import pipeline
from pinnion.export._compile import cache
from pinnion.export.program.jaxprs import fingerprint
from pinnion.train._problems.numerals import in_symbols
from support.solving import XS, YS, error, quietly

x, t = sp.symbols("x t", real=True)
u = sp.Function("u")
RATE = 1.5


def no_compile():
    return mock.patch.object(pipeline, "_compile", side_effect=AssertionError("it compiled"))


def heat(k, end, level):
    start = sp.Eq(u(x, 0), level + sp.sin(sp.pi * x / end))
    ends = [sp.Eq(u(0, t), level), sp.Eq(u(end, t), level)]
    return train.Problem([u(x, t).diff(t) - k * u(x, t).diff(x, 2)], [start, *ends], {x: (0, end), t: (0, 0.2)})


def test_an_ode_with_other_numbers_in_its_function():
    for rate, start, end, guard in (1.0, 1.0, 1, contextlib.nullcontext()), (-2.5, 40.0, 0.5, no_compile()):
        with guard:
            solution = quietly(train.ODE(lambda y, t, rate=rate: rate * y, start, (0, end)), steps=25)
        assert error(solution(end * XS), start * np.exp(rate * end * XS)) < 1e-5


@pytest.mark.slow
def test_an_ode_reads_a_global_when_it_is_solved(monkeypatch):
    ode = train.ODE(lambda y, t: RATE * y, 1.0, (0, 1))
    monkeypatch.setattr(sys.modules[__name__], "RATE", -1.0)
    assert error(quietly(ode, steps=25)(XS), np.exp(-XS)) < 1e-5


@pytest.mark.slow
def test_a_pde_with_another_coefficient_interval_and_condition(build, tmp_path):
    quietly(heat(1, 1, 0), steps=30)
    with no_compile():
        solution = quietly(problem := heat(0.3, 2, 300), steps=30)
    exact = np.sin(np.pi * XS) * np.exp(-0.3 * (np.pi / 2) ** 2 * 0.2 * YS)
    assert error(solution(2 * XS, 0.2 * YS) - 300, exact) < 1e-4
    assert max(solution.model.verify().values()) < 1e-6
    assert solution.model.manifest.metadata["domain"] == [[0, 2], [0, 0.2]]

    solution.model.save(tmp_path / "state.safetensors")
    net = runtime.load(build(train.program(problem), targets=["cpu:host"]))
    net.restore(tmp_path / "state.safetensors")
    assert net.state.keys() == solution.model.state.keys() == net.manifest.state.keys()
    np.testing.assert_allclose(net(np.stack([2 * XS, 0.2 * YS], 1)), solution(2 * XS, 0.2 * YS), 1e-13)


def test_numbers_in_symbols_keep_the_value_and_hide_their_own():
    def written(a, b):
        smooth = a * sp.exp(-b * x) / (1 + t**2) - sp.sqrt(a + x) * t + b - 2
        return [smooth, sp.Max(x, t) * sp.Abs(a * x - 7 * b) + sp.Piecewise((x, x >= 0))]

    forms = []
    for parts in written(1, 2), written(sp.pi / 3, 0.25):
        found, numbers = in_symbols(parts)
        for before, after in zip(parts, found, strict=True):
            at = {x: 0.3, t: 0.7}
            assert float(after.subs(numbers | at)) == pytest.approx(float(before.subs(at)), rel=1e-14)
        forms.append(sp.Tuple(*found).xreplace({n: sp.Symbol(f"n{at}") for at, n in enumerate(numbers)}))
    assert forms[0] == forms[1]


def test_a_fingerprint_tells_apart_all_that_changes_a_result():
    def of(number=2.0, table=(1, 2), inner=jnp.sin, axis=0, swap=False, dtype="float32"):
        def fn(a, b):
            held = jax.jit(lambda c: inner(c * np.array(table * 600, "float32").sum(keepdims=True)) + np.array(table))
            return jax.lax.fori_loop(0, 3, lambda _, c: held(c) * number, (b - a if swap else a - b).sum(axis))

        return fingerprint(jax.make_jaxpr(fn)(np.ones((2, 2), "float32"), np.ones((2, 2), dtype)))

    changes = {"number": 2.000001, "table": (2, 1), "inner": jnp.cos, "axis": 1, "swap": True, "dtype": "int32"}
    assert of() == of()
    assert len({of(), *(of(**{name: value}) for name, value in changes.items())}) == 1 + len(changes)


def test_the_cache_forgets_what_is_damaged_or_idle(tmp_path, monkeypatch):
    monkeypatch.setenv("PINNION_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    for key in "abc":
        cache.keep("things", key, key.encode() * 1000)
        os.utime(*tmp_path.glob(f"*/{key}.*"), (ord(key), ord(key)))
    assert [cache.recall("things", key) for key in "abc"] == [None, b"b" * 1000, b"c" * 1000]
    (file,) = tmp_path.glob("*/b.*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert cache.recall("things", "b") is None


def test_a_pinn_does_without_flax_and_optax():
    script = "import sys; from pinnion import train; assert not {'flax', 'optax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
