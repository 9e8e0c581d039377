"""The CPU kernels against NumPy and JAX, with no other code generator to fall back on."""

import re

import iree.runtime as iree
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion.export import _legalise
from pinnion.export._compile import compiler, cpus, tuning

RANDOM = np.random.default_rng(0)


def flags(cpu="host"):
    return [*cpus.named(cpu).flags, *tuning.cpu_flags(tuning.Settings())[0]]


def lowered(cases):
    """One function that runs every case: {name: (function, arguments)}."""
    arguments = [case[1] for case in cases.values()]
    with jax.enable_x64():
        traced = jax.make_jaxpr(lambda given: [f(*own) for (f, _), own in zip(cases.values(), given, strict=True)])
        return _legalise.lower(traced(arguments)), jax.tree.leaves(arguments)


def run(cases, cpu="host"):
    text, arguments = lowered(cases)
    config = iree.Config("local-sync")
    module = iree.load_vm_module(iree.VmModule.copy_buffer(config.vm_instance, compiler.run(text, flags(cpu))), config)
    given = [iree.asdevicearray(config.device, argument) for argument in arguments]
    results = module.main(*given)
    for before, after in zip(arguments, given, strict=True):
        np.testing.assert_array_equal(after.to_host(), before, "an argument was changed")
    return [result.to_host() for result in (results if isinstance(results, tuple) else [results])]


def check(cases, cpu="host"):
    found = iter(run(cases, cpu))
    for name, (function, arguments) in cases.items():
        with jax.enable_x64():
            answers = jax.tree.leaves(jax.jit(function)(*arguments))
        for expected in map(np.asarray, answers):
            error = 50 * np.finfo(expected.dtype).eps * abs(expected).max() if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(next(found), expected, 0, error, err_msg=name)


def normal(*shapes, dtype="float32"):
    return [RANDOM.normal(size=shape).astype(dtype) for shape in shapes]


PRODUCTS = {
    "odd sizes": (lambda x, w, b: jax.nn.relu(x @ w + b), normal((13, 27), (27, 21), (21,))),
    "transposed weights": (lambda x, w: x @ w.T, normal((50, 19), (35, 19), dtype="float64")),
    "one row": (lambda x, w, v: (x @ w, x @ v.T), normal((1, 61), (61, 148), (13, 61))),
    "one column": (lambda x, w: x @ w, normal((37, 20), (20, 1))),
    "accumulated": (lambda c, x, g: c + x.T @ g, normal((30, 33), (700, 30), (700, 33))),
    "symmetric, in blocks": (lambda j: j.T @ j, normal((601, 203), dtype="float64")),
    "long epilogue": (lambda x, w: jnp.tanh(x @ w) / 3, normal((25, 9), (9, 18), dtype="float64")),
    "batched": (lambda a, b: jnp.einsum("bij,bkj->kbi", a, b), normal((3, 7, 5), (3, 9, 5))),
}


def chase(a, b):
    """Each carried value is made from the others, so none can be updated in place."""

    def turn(carry):
        a, b, c, count = carry
        return b, a.at[count].set(c[0]), jnp.concatenate([c[1:], a[:1] + b[count]]), count + 1

    return jax.lax.while_loop(lambda carry: carry[3] < 3 + (carry[0].sum() > 1e9), turn, (a, b, a * b, 0))


def update(x, y):
    changed = jax.lax.dynamic_update_slice(x * 2, y, (jnp.int32(y[0, 0] > 1e9) + 1, jnp.int32(0)))
    return changed, changed.at[0].set(x[3]), x * 2, jnp.pad(y, ((1, 2), (0, 3)))


SCHEDULES = {
    "while": (chase, normal(5, 5)),
    "scan": (lambda x, w: jax.lax.scan(lambda h, r: (jnp.sin(h @ w + r), h), x[0], x), normal((6, 4), (4, 4))),
    "cond": (lambda x: [jax.lax.cond(v > 0, jnp.flip, lambda x: x, x) for v in (x[0], -x[0])], normal(11)),
    "updates": (update, normal((4, 3), (2, 3))),
    "standardise": (lambda x: (jax.nn.standardize(x), jax.nn.softmax(x, 0), x.max(1) > 1), normal((9, 17))),
    "long sums": (lambda x: ((x * x).sum(1), x.max(), jnp.isfinite(x).all(), (x < 3).all()), normal((2, 5003))),
    "masks": (lambda x: (jnp.triu(x, 1) + jnp.eye(7, 9, dtype="f"), jnp.tril(x).sum()), normal((3, 7, 9))),
    "gather": (lambda x: (x[np.array([4, 0, 2])].T, x[::-2, 1::3], x * np.arange(7, dtype="f")), normal((5, 7))),
    "many tensors": (lambda *xs: [x * y for x, y in zip(xs, xs[::-1], strict=True)], normal(*[3] * 20)),
}


def test_matrix_products():
    check(PRODUCTS)


def test_loops_copies_and_reductions():
    check(SCHEDULES)


def test_a_function_with_loops_becomes_one_dispatch():
    text, _ = lowered({name: SCHEDULES[name] for name in ("while", "cond", "long sums")})
    host = compiler.run(text, [*flags(), "--compile-to=hal"]).decode()
    assert len(re.findall(r"hal\.command_buffer\.dispatch", host)) == 1


@pytest.mark.slow
def test_runs_are_fused_around_what_is_left_to_iree():
    def sorting(x):
        return jax.lax.fori_loop(0, 3, lambda i, x: jnp.sort(x * x - i) + jnp.argmax(x), x)

    check({"sort": (sorting, normal(9))})


@pytest.mark.slow
def test_baseline_cpu():
    check(PRODUCTS | SCHEDULES, "baseline")


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["skylake-avx512", "neoverse-v2"])
def test_other_cpus_compile(cpu):
    assert b"\x7fELF" in compiler.run(lowered(PRODUCTS)[0], flags(cpu))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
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
