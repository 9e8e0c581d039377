"""The CPU kernels against NumPy and JAX, with no other code generator to fall back on."""

import itertools
import re

import iree.runtime as iree
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import runtime
from pinnion.export import _legalise
from pinnion.export._compile import compiler, cpus, tuning
from pinnion.export._kernels import cpu as kernels
from support.kernel_cases import PRODUCTS, SCHEDULES, normal


def flags(cpu="host"):
    return [*cpus.named(cpu).flags, *tuning.cpu_flags(tuning.Settings())]


def lowered(cases):
    """One function that runs every case: {name: (function, arguments)}."""
    arguments = [case[1] for case in cases.values()]
    with jax.enable_x64():
        traced = jax.make_jaxpr(lambda given: [f(*own) for (f, _), own in zip(cases.values(), given, strict=True)])
        return _legalise.lower(traced(arguments)), jax.tree.leaves(arguments)


def assert_only_own_kernels(text, cpu):
    host = compiler.run(text, [*flags(cpu), "--compile-to=hal"]).module.decode()
    assert {name.endswith("_kernels") for name in re.findall(r"hal\.executable private @(\w+)", host)} == {True}


def run(cases, cpu="host", *, all_own=True):
    text, arguments = lowered(cases)
    if all_own:
        assert_only_own_kernels(text, cpu)
    config = iree.Config("local-sync")
    module = iree.load_vm_module(
        iree.VmModule.copy_buffer(config.vm_instance, compiler.run(text, flags(cpu)).module), config
    )
    given = [iree.asdevicearray(config.device, argument) for argument in arguments]
    results = module.main(*given)
    for before, after in zip(arguments, given, strict=True):
        np.testing.assert_array_equal(after.to_host(), before, "an argument was changed")
    return [result.to_host() for result in (results if isinstance(results, tuple) else [results])]


def check(cases, cpu="host", **options):
    found = iter(run(cases, cpu, **options))
    for name, (function, arguments) in cases.items():
        with jax.enable_x64():
            answers = jax.tree.leaves(jax.jit(function)(*arguments))
        for expected in map(np.asarray, answers):
            error = (
                50 * np.finfo(expected.dtype).eps * np.nan_to_num(abs(expected)).max()
                if expected.dtype.kind == "f"
                else 0
            )
            np.testing.assert_allclose(next(found), expected, 0, error, err_msg=str(name))


def test_matrix_products():
    check(PRODUCTS)


def test_convolutions():
    def conv(*layouts, **options):
        return lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 2), "SAME", dimension_numbers=layouts, **options)

    first, last = ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")
    check(
        {
            "channels first": (conv(*first, rhs_dilation=(2, 1)), normal((2, 5, 9, 27), (21, 5, 3, 2))),
            "weights in blocks": (conv(*last), normal((1, 7, 17, 300), (5, 3, 300, 19), dtype="float64")),
            "groups": (conv(*first, feature_group_count=2), normal((1, 6, 8, 30), (18, 3, 3, 3))),
            "one channel": (conv(*last), normal((3, 9, 41, 4), (3, 3, 4, 1))),
        }
    )


@pytest.mark.parametrize("cpu", ["host", pytest.param("baseline", marks=pytest.mark.slow)])
def test_choleskys_factor_and_its_solves(cpu):
    def factor(a):
        return jax.lax.linalg.cholesky(jnp.where(np.tri(len(a)), a, np.nan), symmetrize_input=False)

    def solve(a, b, lower, transpose):
        triangle = jnp.where(np.tri(len(a)) if lower else np.tri(len(a)).T, a, np.nan)
        return jax.lax.linalg.triangular_solve(triangle, b, left_side=True, lower=lower, transpose_a=transpose)

    cases = {}
    for size, dtype in (5, "float64"), (32, "float64"), (99, "float64"), (131, "float32"):
        a, b = normal((size, size), (size, 1), dtype=dtype)
        cases[size] = factor, [a @ a.T / size + np.eye(size, dtype=dtype)]
        for form in itertools.product([True, False], repeat=2) if size in (5, 131) else ():
            cases[size, form] = lambda a, b, form=form: solve(a, b, *form), [a / size + np.eye(size, dtype=dtype), b]
    for place, pivot in (0, -1), (20, -1), (36, 0):
        cases[place, pivot] = factor, [np.diag(np.where(np.arange(37) == place, pivot, 1.0))]
    check(cases, cpu)


@pytest.mark.parametrize("cpu", ["host", pytest.param("baseline", marks=pytest.mark.slow)])
def test_transpositions(cpu):
    cases = {
        "whole vectors": (jnp.transpose, normal((64, 48))),
        "odd sizes": (lambda x, y: (x.T * y + 1, y < x.T), normal((53, 47), (47, 53))),
        "doubles": (lambda x: (x + x.T, x.T.astype("float32")), normal((47, 47), dtype="float64")),
        "widened": (lambda x, y: x.T * y, [*normal((50, 48)), *normal((48, 50), dtype="float64")]),
        "channels": (lambda x: (x.transpose(0, 2, 1), x[:, ::2].T), normal((5, 301, 3))),
        "whole numbers": (lambda x: x.T[::-1] * 3, [np.arange(2310, dtype="int32").reshape(33, 70)]),
    }
    check(cases, cpu)


def test_loops_copies_and_reductions():
    check(SCHEDULES)


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_a_build_uses_them(example, build):
    """A build whose kernels fail to compile goes on with IREE's, and its answers would not show that."""
    for program in example("column_rnn/model").program, example("poisson").program:
        (target,) = runtime.load(build(program, targets=["cpu:host"])).manifest.targets
        assert any(flag.startswith(kernels.FLAG) for flag in target.flags)


def test_a_function_with_loops_becomes_one_dispatch():
    text, _ = lowered({name: SCHEDULES[name] for name in ("while", "cond", "long sums")})
    host = compiler.run(text, [*flags(), "--compile-to=hal"]).module.decode()
    assert len(re.findall(r"hal\.command_buffer\.dispatch", host)) == 1


@pytest.mark.slow
def test_runs_are_fused_around_what_is_left_to_iree():
    def sorting(x):
        return jax.lax.fori_loop(0, 3, lambda i, x: jnp.sort(x * x - i).at[np.int32([3, 0, 3])].add(1), x)

    check({"sort": (sorting, normal(9))}, all_own=False)


@pytest.mark.slow
def test_baseline_cpu():
    check(PRODUCTS | SCHEDULES, "baseline")


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["skylake-avx512", "neoverse-v2"])
def test_other_cpus_compile(cpu):
    assert b"\x7fELF" in compiler.run(lowered(PRODUCTS)[0], flags(cpu)).module


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
def test_products_of_random_shapes(seed):
    random, cases = np.random.default_rng(seed), {}
    for _ in range(12):
        size = dict(zip("mnk", np.exp(random.uniform(0, 6.5, 3)).astype(int).tolist(), strict=True))
        left, right, result = (random.choice([pair, pair[::-1]]) for pair in ("mk", "kn", "mn"))
        form, dtype = f"{left},{right}->{result}", random.choice(["float32", "float64"])
        arguments = normal(*([size[axis] for axis in axes] for axes in (left, right, result)), dtype=dtype)
        cases[f"{form} {size} {dtype}"] = lambda a, b, c, form=form: c - jnp.einsum(form, a, b), arguments
    cases["symmetric"] = lambda j: j @ j.T, normal(random.integers(200, 700, 2))
    check(cases)


def test_a_row_has_the_same_bits_in_any_batch():
    x, w, v, u = normal((50, 40), (40, 30), (20, 30), (20, 1))

    def network(x, w, v, u):
        return jnp.tanh(jax.nn.standardize(x @ w) @ v.T) @ u

    one, few, many = run({rows: (network, [x[:rows], w, v, u]) for rows in (1, 16, 50)})
    np.testing.assert_array_equal(few, many[:16])
    np.testing.assert_array_equal(one, many[:1])
