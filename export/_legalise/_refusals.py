"""What cannot be compiled, and what to do in its place."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterable
from pathlib import Path

from pinnion.runtime import PinnionError
from pinnion.runtime.support.user_files import is_ours, is_users

_OUTSIDE = "Compute it outside the exported function, and pass the result in as an input or a constant"
_CALLBACK = "An artifact runs with no Python. Write the function in jax.numpy, or call it outside the exported function"
_PRINT = "An artifact runs with no Python. Remove the call, or return the value as an output or a metric"
_QR = f"{_OUTSIDE}; or, for least squares, solve the normal equations with jax.scipy.linalg.cho_solve"
_GENERATOR = "Make the key with JAX's default generator: jax.random.key(seed, impl='threefry2x32')"

# primitive: (the name that a user knows, the remedy)
REFUSED = {
    "eigh": ("eigh", f"{_OUTSIDE}; or use power iteration, or a closed form for 2x2 and 3x3 matrices"),
    "eig": ("eig", f"{_OUTSIDE}; or use power iteration"),
    "svd": ("svd (which lstsq, pinv and the matrix 2-norm also use)", _QR),
    **dict.fromkeys(["qr", "geqrf", "geqp3", "householder_product", "ormqr"], ("qr", _QR)),
    **{name: (name, _OUTSIDE) for name in ["schur", "hessenberg", "tridiagonal"]},
    "cholesky_update": ("cholesky_update", "Factor the updated matrix with jax.numpy.linalg.cholesky"),
    "tridiagonal_solve": ("tridiagonal_solve", "Use jax.numpy.linalg.solve, or write Thomas's algorithm with lax.scan"),
    "approx_top_k": ("approx_max_k or approx_min_k", "Use jax.lax.top_k"),
    "ragged_dot_general": ("ragged_dot", "Use a dense matrix product with a mask"),
    "pure_callback": ("jax.pure_callback", _CALLBACK),
    "io_callback": ("io_callback", _CALLBACK),
    "ffi_call": ("jax.ffi.ffi_call", "Write the function in jax.numpy"),
    "pallas_call": ("pallas_call", "Write the kernel in jax.numpy"),
    "debug_callback": ("jax.debug.callback", _PRINT),
    "debug_print": ("jax.debug.print", _PRINT),
    "check": ("checkify.check", "Remove the check, or return its condition as an output"),
    "call_exported": ("a function from jax.export", "Pass the Python function that it was exported from"),
    "shard_map": ("shard_map or pmap", "An artifact runs on one device. Use jax.vmap, and MPI between devices"),
    "new_ref": ("jax.new_ref", "Use plain arrays and x.at[...].set(...)"),
    "rng_bit_generator": ("the rbg random generator", _GENERATOR),
    "rng_uniform": ("lax.rng_uniform", "Use jax.random.uniform"),
}

_JAX = tuple(f"{Path(sysconfig.get_path('purelib'), name)}/" for name in ["jax", "jaxlib"])


class Refusal(Exception):
    """Raised by a rule. On its way out it collects the lines that led to the operation, innermost first."""

    def __init__(self, what: str, remedy: str, lines: Iterable[tuple[str, int]] = ()) -> None:
        self.what, self.remedy, self.lines = what, remedy, list(lines)

    def error(self) -> PinnionError:
        callers = [line for line in self.lines if not line[0].startswith(_JAX) and not is_ours(line[0])]
        users = [line for line in callers if is_users(line[0])]
        where = "{}:{}: ".format(*(users or callers)[0]) if callers else ""
        return PinnionError(f"{where}{self.what} cannot be compiled by IREE. {self.remedy}.")
