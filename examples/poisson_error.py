"""The error of a trained Poisson artifact against the exact solution, as `make demo` prints it.

    python examples/poisson_error.py artifacts/poisson [DEVICE]

Expected: a relative L2 error below 1e-6 after 10 seconds of training.
"""

import sys

import numpy as np

from pinnion import runtime


def relative_error(path, device="cpu"):
    points = np.random.default_rng(0).random((10_000, 2))
    exact = np.sin(np.pi * points).prod(axis=1)
    return np.linalg.norm(runtime.load(path, device=device)(points) - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    error = relative_error(*sys.argv[1:])
    print(f"Relative L2 error against the exact solution: {error:.1e} (JAX imported: {'jax' in sys.modules})")
