"""Factorisations and solves, against LAPACK."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from support.legalise_compare import as_complex, assert_as_jax, assert_close, call, normal

slow = pytest.mark.slow


def positive(size, condition):
    basis = np.linalg.qr(normal(size, size, dtype="float64"))[0]
    return basis * np.geomspace(1, 1 / condition, size) @ basis.T


def cholesky_and_solve(matrices, b):
    def one(a):
        factor = jnp.linalg.cholesky(a)
        return factor, jax.scipy.linalg.cho_solve((factor, True), b)

    return lax.map(one, matrices)


@pytest.mark.parametrize(
    "size", [3, 150, pytest.param(1, marks=slow), pytest.param(40, marks=slow), pytest.param(1100, marks=slow)]
)
def test_cholesky_is_backward_stable_and_fails_with_nan(device, size):
    points = np.linspace(0, 1, size)  # a kernel matrix has diagonal blocks as ill-conditioned as itself
    kernel = np.exp(-((points[:, None] - points) ** 2)) + 1e-12 * np.eye(size)
    indefinite = positive(size, 10)
    indefinite[size // 2, size // 2] = -1
    matrices, b = np.stack([positive(size, 10), kernel, indefinite]), normal(size, dtype="float64")
    factors, solutions = call(cholesky_and_solve, [matrices, b], device).values()
    np.testing.assert_allclose(factors[0], scipy.linalg.cholesky(matrices[0], lower=True), rtol=0, atol=1e-14)
    for a, factor, x in zip(matrices[:2], factors, solutions, strict=False):
        assert abs(factor @ factor.T - a).max() < 1e-14
        assert np.linalg.norm(a @ x - b) < 1e-15 * np.linalg.norm(a) * np.linalg.norm(x)
    np.testing.assert_array_equal(factors[2], np.tril(np.full((size, size), np.nan)))
    assert np.isnan(solutions[2]).all()


@pytest.mark.parametrize(
    ("size", "columns"), [(2, 3), pytest.param(9, 1, marks=slow), pytest.param(70, 20, marks=slow)]
)
def test_every_form_of_triangular_solve_ignores_the_other_triangle(device, size, columns):
    def solves(a, b):
        results = {}
        for left, lower, transpose in itertools.product([True, False], repeat=3):
            triangle = jnp.where(np.tri(size, dtype=bool) if lower else np.tri(size, dtype=bool).T, a, np.nan)
            options = {"left_side": left, "lower": lower, "transpose_a": transpose, "unit_diagonal": left == lower}
            results[str(options)] = lax.linalg.triangular_solve(triangle, b if left else b.T, **options)
        return results

    assert_as_jax(
        solves, normal(size, size) / size + np.eye(size, dtype=np.float32), normal(size, columns), device=device
    )


def test_small_solves_for_each_row_pivot_and_have_gradients(device):
    a, b = normal(5, 3, 3, dtype="float64"), normal(5, 3, dtype="float64")
    a[0, 0, 0] = 0

    def loss(a, b):
        return (jax.vmap(jnp.linalg.solve)(a, b) ** 2).sum()

    assert_as_jax(jax.value_and_grad(loss, (0, 1)), a, b, device=device, roundings=1024)


@slow
@pytest.mark.parametrize("shape", [(30, 30), (2, 7, 5), (5, 7)])
def test_lu_chooses_the_pivots_of_lapack(device, shape):
    def factors(a):
        lu, pivots, permutation = lax.linalg.lu(a)
        return lu, pivots, permutation, lax.linalg.lu_pivots_to_permutation(pivots, shape[-2])

    assert_as_jax(factors, normal(*shape, dtype="float64"), device=device, roundings=1024)


@slow
def test_inverse_determinant_and_exponential(device):
    a = normal(6, 6, dtype="float64")
    got = call(lambda a: [jnp.linalg.inv(a), jnp.linalg.det(a), jax.scipy.linalg.expm(a)], [a], device)
    for result, want in zip(got.values(), [np.linalg.inv(a), np.linalg.det(a), scipy.linalg.expm(a)], strict=True):
        assert_close(result, want, 1024)


@slow
def test_complex_factors_and_solves(device):
    def solves(a, b):
        a, b = as_complex(a), as_complex(b)
        factor = jnp.linalg.cholesky(a @ a.conj().T)
        return factor, jax.scipy.linalg.cho_solve((factor, True), b), jnp.linalg.solve(a, b)

    assert_as_jax(
        solves, normal(2, 7, 7, dtype="float64"), normal(2, 7, dtype="float64"), device=device, roundings=4096
    )
