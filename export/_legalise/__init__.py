"""The one stage between JAX and IREE: it rewrites what IREE gets wrong, and refuses what it cannot compile.

`_interpreter` traces the program again, with the rules of `_complex`, `_indexing`, `_linalg` and the rest in place of
JAX's primitives. `_module` then mends the StableHLO, and puts in the elementary functions of `_maths`.
"""

from __future__ import annotations

from functools import partial

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters.mlir import LoweringParameters
from jax.interpreters.partial_eval import dce_jaxpr

from ._elementwise import replaced_by
from ._interpreter import evaluate, is_wide
from ._module import finish
from ._refusals import Refusal

__all__ = ["lower", "replaced_by"]


def lower(jaxpr: ClosedJaxpr) -> str:
    """A StableHLO module, with source locations, whose `main` has the jaxpr's arguments and results.

    It is the same for every target, and has no complex number, CHLO operation or custom call.
    """
    live = ClosedJaxpr(dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)[0], jaxpr.consts)
    arguments = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    try:
        with jax.enable_x64(is_wide(live.jaxpr)):  # else JAX counts loops in 64 bits, which Vulkan may lack
            traced = jax.jit(partial(evaluate, live), keep_unused=True).trace(*arguments)
            # For a platform that it has never heard of, JAX uses no LAPACK and no kernel of a vendor's. As in
            # jax.export, which would leave custom calls, large constants must not become arguments.
            embedded = LoweringParameters(hoist_constants_as_args=False)
            return finish(traced.lower(lowering_platforms=("iree",), _private_parameters=embedded).compiler_ir())
    except Refusal as refusal:
        raise refusal.error() from None
