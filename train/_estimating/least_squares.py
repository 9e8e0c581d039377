"""Linear least squares whose columns are nearly dependent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

_SHIFT = 1e-14  # lets the normal equations be factorised; a few iterations win back what that loses
_ITERATIONS = 4


def normal_solver(matrix: Any, ridge: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Solves (A'A + ridge²) c = b, for a dense or sparse A."""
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
    return lambda b: cg(exact, b, rtol=1e-12, maxiter=_ITERATIONS, M=preconditioner)[0]


def least_ratio(above: np.ndarray, below: np.ndarray) -> float:
    """About the least |above @ c| / |below @ c|, where that is small."""
    both = np.vstack([above, below])
    q, r, _ = linalg.qr(both / np.maximum(linalg.norm(both, axis=0), 1e-300), mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(r.diagonal()) > 1e-9)
    return float(np.sqrt(max(linalg.eigvalsh(q[: len(above), :rank].T @ q[: len(above), :rank])[0], 0)))
