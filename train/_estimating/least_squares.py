"""Linear least squares whose columns are nearly dependent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

_SHIFT = 1e-14  # lets the normal equations be factorised; a few iterations win back what that loses
_ITERATIONS = 4


class Solver(NamedTuple):
    fit: Callable[[np.ndarray], np.ndarray]  # gives the c with the least |A c - b|² + |ridge c|², for a vector b
    inverse: Callable[[np.ndarray], np.ndarray]  # applies that of A'A + ridge²


def normal_solver(matrix: Any, ridge: Any) -> Solver:
    """For a dense or sparse A, through the normal equations."""
    normal = matrix.T @ matrix
    diagonal = normal.diagonal() + ridge**2
    added = ridge**2 + _SHIFT * np.where(diagonal > 0, diagonal, 1)
    if sparse.issparse(normal):
        shifted = (normal + sparse.diags_array(added)).tocsc()
        nearly = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve
    else:
        factors = linalg.lu_factor(normal + np.diag(added))

        def nearly(b: np.ndarray) -> np.ndarray:
            return linalg.lu_solve(factors, b)

    exact = LinearOperator(normal.shape, lambda c: matrix.T @ (matrix @ c) + ridge**2 * c, dtype=float)
    preconditioner = LinearOperator(normal.shape, nearly, dtype=float)

    def inverse(b: np.ndarray) -> np.ndarray:
        return cg(exact, b, rtol=1e-12, maxiter=_ITERATIONS, M=preconditioner)[0]

    return Solver(lambda b: inverse(matrix.T @ b), inverse)


def orthogonal_solver(matrix: Any, ridge: Any) -> Solver:
    """Slower, and dense, but it keeps sight of what the normal equations lose below 1e-7 of the largest column."""
    dense = matrix.toarray() if sparse.issparse(matrix) else matrix
    lengths = linalg.norm(dense, axis=0)
    q, r = linalg.qr(np.vstack([dense, np.diag(ridge + 1e-13 * np.where(lengths > 0, lengths, 1))]), mode="economic")
    return Solver(lambda b: linalg.solve_triangular(r, b @ q[: len(b)]), lambda b: linalg.cho_solve((r, False), b))


def least_ratio(above: np.ndarray, below: np.ndarray) -> float:
    """About the least |above @ c| / |below @ c|, where that is small."""
    both = np.vstack([above, below])
    q, r, _ = linalg.qr(both / np.maximum(linalg.norm(both, axis=0), 1e-300), mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(r.diagonal()) > 1e-9)
    return float(np.sqrt(max(linalg.eigvalsh(q[: len(above), :rank].T @ q[: len(above), :rank])[0], 0)))
