"""What IREE's own kernels get wrong on a GPU, unless the legaliser steps in."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pinnion import export, runtime
from support.legalise_compare import normal

CASES = {
    "argmax": lambda x: jnp.argmax(x.round(), 0),
    "argmin": lambda x: jnp.argmin(jnp.where(x > 2, np.nan, x.round()), 0),
    "a joint reduction": lambda x: jnp.stack(
        lax.reduce(
            (x.round(), x), (np.float32(0), np.float32(-9)), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), [1]
        )
    ),
    "gather from a slice": lambda x: x[:2, :3][(x[:, 0] > 0).astype(np.int32)],
}


@pytest.mark.parametrize("target", ["cuda:sm_80", pytest.param("hip:gfx90a", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_jax(stand_in, tmp_path, name, target):
    program = export.inference(CASES[name], {"x": export.fixed(9, 54)})
    folder = export.build(program, tmp_path / "net", targets=[target], kernels="iree")
    with stand_in.order("backwards"):
        found = runtime.load(folder, device=target.partition(":")[0])(x := normal(9, 54))
    np.testing.assert_array_equal(found, CASES[name](x))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["pinnion", "iree"])
@pytest.mark.parametrize("target", ["hip:gfx90a", "cuda:sm_75"])
def test_a_maximum_keeps_nan(stand_in, tmp_path, target, kernels):
    def extremes(x):
        return {"row": x.max(1), "column": x.min(0), "relu": jnp.maximum(x, 0), "clip": jnp.clip(x, -1, 1)}

    program, x = export.inference(extremes, {"x": export.fixed(9, 54)}), normal(9, 54)
    x[2, 5] = np.nan
    folder = export.build(program, tmp_path / "net", targets=[target], kernels=kernels)
    found = runtime.load(folder, device=target.partition(":")[0])(x)
    np.testing.assert_equal(found, {name: np.asarray(value) for name, value in extremes(x).items()})
