"""The one stage between JAX and IREE: it rewrites what IREE gets wrong, and refuses what it cannot compile."""

from __future__ import annotations

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ._module import finish


def lower(jaxpr: ClosedJaxpr) -> str:
    """A StableHLO module, with source locations, whose `main` has the jaxpr's arguments and results."""
    arguments = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    with jax.enable_x64(True):
        traced = jax.jit(jaxpr_as_fun(jaxpr), keep_unused=True).trace(*arguments)
        return finish(traced.lower(lowering_platforms=("cpu",)).compiler_ir())
