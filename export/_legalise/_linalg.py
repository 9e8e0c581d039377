"""Cholesky and LU factors and triangular solves, from operations that IREE has.

Small matrices are eliminated one row at a time. Large real ones are cut into equal blocks, so that nearly all the
work is one matrix product, compiled once. The inverse of a diagonal block is only as good as the block's condition
allows, so each use of one is followed by a step of iterative refinement.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._loops import block, count, in_place, owned, with_block
from ._sorting import first_extreme

_UNROLLED = 4  # the matrices of pointwise physics need no loop
_UNBLOCKED = 64


def _steps(size: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if size > _UNROLLED:
        return count(0, size, step, state)
    for k in range(size):
        state = step(np.int32(k), state)
    return state


def _batched(function: Callable[..., Any], *matrices: Array) -> Any:
    for _ in matrices[0].shape[:-2]:
        function = jax.vmap(function)
    return function(*map(jnp.asarray, matrices))


def _named(function: Callable[..., Array], name: str, matrix: Array) -> Callable[..., Array]:
    """For one real matrix, `function` as a function of this name in the module, for which a GPU has its own kernels."""
    if matrix.ndim > 2 or len(matrix) <= _UNROLLED or matrix.dtype not in (np.float32, np.float64):
        return function

    def named(*arrays: Array) -> Array:
        return function(*arrays)

    named.__name__ = f"pinnion_{name}"
    return jax.jit(named)


def _rows(matrix: Array) -> Array:
    return lax.broadcasted_iota(np.int32, matrix.shape, 0)


def _columns(matrix: Array) -> Array:
    return lax.broadcasted_iota(np.int32, matrix.shape, 1)


def _column(matrix: Array, k: Any) -> Array:
    return lax.dynamic_slice_in_dim(matrix, k, 1, 1, allow_negative_indices=False)


def _is_blocked(matrix: Array) -> bool:
    return matrix.ndim == 2 and len(matrix) > _UNBLOCKED and not jnp.iscomplexobj(matrix)


def _padded(matrix: Array, most: int) -> tuple[Array, int, int]:
    """The matrix, continued as the identity to fill whole blocks; then their count along a side, and their size."""
    blocks = -(-len(matrix) // most)
    size = -(-len(matrix) // (16 * blocks)) * 16
    padded = jnp.pad(matrix, (0, blocks * size - len(matrix)))
    return jnp.where((_rows(padded) == _columns(padded)) & (_rows(padded) >= len(matrix)), 1, padded), blocks, size


def _refined(matrix: Array, inverse: Array, right: Array) -> Array:
    guess = inverse @ right
    return guess + inverse @ (right - matrix @ guess)


def _cholesky(matrix: Array) -> Array:
    def factor(a: Array) -> Array:
        upper = _blocked_cholesky(a.T) if _is_blocked(matrix) else _eliminated(a.T.conj(), len(a))
        # A failure spreads to the last pivot. JAX then gives NaN throughout the triangle.
        lower = jnp.where(upper[-1, -1].real > 0, upper.T.conj(), np.nan)
        return jnp.where(_rows(a) >= _columns(a), lower, 0)

    return _batched(_named(factor, "cholesky", matrix), matrix)


def _eliminated(work: Array, size: int) -> Array:
    """[A | B] to [U | inverse(Uᴴ) B], where A = Uᴴ U. Only upper triangles are read or written."""

    def step(k: Array, work: Array) -> Array:
        row = block(work, k)
        pivot = block(row, k).real
        scale = lax.rsqrt(jnp.where(pivot > 0, pivot, np.nan))
        row = row * scale
        return jnp.where(_rows(work) > k, work - row[:size, None].conj() * row, jnp.where(_rows(work) == k, row, work))

    return _steps(size, step, work)


def _blocked_cholesky(matrix: Array) -> Array:
    padded, blocks, size = _padded(matrix, 64 if len(matrix) < 1024 else 128)
    tiles = padded.reshape(blocks, size, blocks, size).swapaxes(1, 2)

    def remainder(upper: Array, j: Array, i: Array) -> Array:
        return count(0, j, lambda k, rest: rest - block(upper, k, j).T @ block(upper, k, i), block(tiles, j, i))

    def row(j: Array, upper: Array) -> Array:
        upper = in_place(upper)
        both = _eliminated(jnp.hstack([remainder(upper, j, j), jnp.eye(size, dtype=matrix.dtype)]), size)
        corner, inverse = jnp.triu(both[:, :size]), both[:, size:]

        def tile(i: Array, upper: Array) -> Array:
            upper = in_place(upper)
            return with_block(upper, _refined(corner.T, inverse, remainder(upper, j, i)), j, i)

        return count(j + 1, blocks, tile, with_block(upper, corner, j, j))

    upper = count(0, blocks, row, owned(tiles.shape, matrix.dtype))
    return upper.swapaxes(1, 2).reshape(padded.shape)[: len(matrix), : len(matrix)]


def _triangular_solve(
    matrix: Array,
    right: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    flipped = transpose_a == left_side  # x A = b is Aᵀ xᵀ = bᵀ

    def substitute(a: Array, b: Array) -> Array:
        if _is_blocked(matrix):
            return _blocked_substitution(a, b, lower != flipped, flipped)
        return _substitution(a.T if flipped else a, b, lower != flipped)

    def solve(a: Array, b: Array) -> Array:
        a = a.conj() if conjugate_a else a
        a = jnp.where(_rows(a) == _columns(a), 1, a) if unit_diagonal else a
        b = b if left_side else b.T
        name = f"solve_{'lower' if lower != flipped else 'upper'}" + "_transposed" * flipped
        x = _named(substitute, name, matrix)(a, b)
        return x if left_side else x.T

    return _batched(solve, matrix, right)


def _substitution(matrix: Array, right: Array, lower: bool) -> Array:
    size = len(matrix)

    def step(turn: Array, x: Array) -> Array:
        k = turn if lower else size - 1 - turn
        column = _column(matrix, k)
        row = block(x, k) / block(column, k)
        ahead = _rows(x) > k if lower else _rows(x) < k
        return jnp.where(ahead, x - column * row, jnp.where(_rows(x) == k, row, x))

    return _steps(size, step, right)


def _blocked_substitution(matrix: Array, right: Array, lower: bool, transposed: bool) -> Array:
    """The matrix is read by rows and never copied: in place of padding, the last block overlaps the one before it."""
    height, size = len(matrix), 16 if right.shape[1] < 16 else 64
    starts = np.minimum(np.arange(0, height, size), height - size).astype(np.int32)
    starts = starts if lower else height - size - starts
    corners = jax.vmap(lambda start: lax.dynamic_slice(matrix, (start, start), (size, size)))(starts)
    corners, identity = corners.mT if transposed else corners, jnp.eye(size, dtype=matrix.dtype)
    if transposed:  # the rows of the overlap are solved, and taken from the rest, before the last block has its turn
        fresh = np.ones((len(starts), size), bool)
        fresh[-1] = np.arange(size)[:: 1 if lower else -1] >= size - abs(starts[-1] - starts[-2])
        corners = jnp.where(jnp.asarray(fresh)[:, None] & jnp.asarray(fresh)[..., None], corners, identity)
    corners = jnp.tril(corners) if lower else jnp.triu(corners)
    inverses = jax.vmap(lambda corner: _substitution(corner, identity, lower))(corners)
    cut = partial(lax.dynamic_slice_in_dim, slice_size=size, allow_negative_indices=False)

    def step(j: Array, x: Array) -> Array:
        start, solve = block(jnp.asarray(starts), j), partial(_refined, block(corners, j), block(inverses, j))
        panel = cut(matrix, start)
        panel = jnp.where(_columns(panel) < start if lower != transposed else _columns(panel) >= start + size, panel, 0)
        if transposed:
            part = solve(cut(x, start))
            x -= (part.T @ panel).T
        else:
            x = in_place(x)
            part = solve(cut(right, start) - panel @ x)
        return lax.dynamic_update_slice_in_dim(x, part, start, 0, allow_negative_indices=False)

    return count(0, len(starts), step, right if transposed else owned(right.shape, right.dtype))


def _swapped(x: Array, k: Any, other: Array) -> Array:
    rows = _rows(x)
    theirs = jnp.where(rows == other, x, 0).sum(0, dtype=x.dtype)
    return jnp.where(rows == k, theirs, jnp.where(rows == other, block(x, k), x))


def _lu(matrix: Array) -> list[Array]:
    """With partial pivoting, by LAPACK's choice of pivot."""
    height, steps = matrix.shape[-2], min(matrix.shape[-2:])

    def step(k: Array, state: list[Array]) -> list[Array]:
        a, pivots, permutation = state
        column = _column(a, k)[:, 0]
        weight = abs(column.real) + abs(column.imag) if jnp.iscomplexobj(a) else abs(column)
        best = first_extreme(jnp.max, jnp.where(_rows(column) >= k, weight, -1), [0])
        a = _swapped(a, k, best)
        column = _column(a, k)
        pivot = block(column, k)
        column /= jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(_columns(a) > k, a - column * block(a, k), jnp.where(_columns(a) == k, column, a))
        return [
            jnp.where(_rows(a) > k, below, a),
            jnp.where(_rows(pivots) == k, best, pivots),
            _swapped(permutation, k, best),
        ]

    return _batched(lambda a: _steps(steps, step, [a, jnp.zeros(steps, np.int32), lax.iota(np.int32, height)]), matrix)


def _pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    def permutation(column: Array) -> Array:
        return _steps(
            len(column), lambda k, x: _swapped(x, k, block(column, k)[0]), lax.iota(np.int32, permutation_size)
        )

    return _batched(permutation, pivots[..., None])


RULES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "lu_pivots_to_permutation": _pivots_to_permutation,
    "triangular_solve": _triangular_solve,
}
