"""Random programs give JAX's answers as artifacts. PINNION_SEEDS=100:200 tries other ones."""

import os

import jax
import numpy as np
import pytest

from pinnion import export, runtime
from support import graph_programs
from support.legalise_compare import call, is_wide, stored
from support.legalise_programs import program

SEEDS = range(*map(int, os.environ.get("PINNION_SEEDS", "0:40").split(":")))
FOUND = [77, 1271, 1276, 1668, 1721, 1772, 1776, 1792, 1825]  # each needs a rule, or a check that right code passes
MISWIRED = [35, 94]  # graphs that IREE gets wrong when it fuses values that have several uses: see `compiler.FLAGS`
HARD = [57]  # a product whose columns are all the same


def seeds(*faults):
    """CI has the first few, and each that has shown a fault."""

    def marks(seed):
        return [pytest.mark.slow] * (seed > 0) + [pytest.mark.exhaustive] * (seed > 3 and seed not in faults)

    return pytest.mark.parametrize(
        "seed", [pytest.param(seed, marks=marks(seed)) for seed in sorted({*SEEDS, *faults})]
    )


@seeds(*FOUND)
def test_a_random_program(seed, build, device):
    function, (x, i), layers = program(seed)
    precision = np.finfo(x.dtype)
    if device == "vulkan" and precision.bits == 64:
        pytest.skip("the vulkan target is float32")
    inputs = {"x": export.fixed(*x.shape, dtype=x.dtype), "i": export.fixed(*i.shape, dtype="int32")}
    got = runtime.load(build(export.inference(function, inputs)), device=device)(x, i)
    with jax.enable_x64(precision.bits == 64):
        # One operation at a time: under `jit`, XLA overwrites an array that it is still reading in seed 1668.
        want = function(jax.numpy.asarray(x), jax.numpy.asarray(i))
    for name, value in want.items():
        value = np.asarray(value)
        tolerance = 256 * precision.eps * max(1, abs(value).max())
        np.testing.assert_allclose(got[name], value, rtol=0, atol=tolerance, err_msg=f"{name} of {x.dtype} {layers}")


@seeds(*MISWIRED, *HARD)
def test_a_random_graph(seed, device):
    """On pinnion's kernels, with no others to fall back on."""
    function, arguments = graph_programs.program(seed)
    got = call(function, arguments, device, "cpu:host" if device == "cpu" else None)
    with jax.enable_x64(is_wide(arguments)):
        want = jax.jit(stored(function), compiler_options={"xla_backend_optimization_level": 0})(*arguments)
    for name, value in jax.device_get(want).items():
        assert np.isfinite(value).all()
        tolerance = 64 * np.finfo(arguments[0].dtype).eps * max(1, abs(value).max())
        np.testing.assert_allclose(got[name], value, rtol=0, atol=tolerance, err_msg=f"{name}, {function.__name__}")
