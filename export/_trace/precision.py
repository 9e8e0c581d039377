"""float32 inside a float64 program. JAX's own answer shares that loss, so no check vector sees it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export.program.jaxprs import nested
from pinnion.runtime.format.slots import TRAINING_ONLY, is_under

from .tracing import Traced, TracedProgram

_SINGLE, _DOUBLE = ("float32", "complex64"), ("float64", "complex128")


def warn_of_single_precision(traced: TracedProgram) -> None:
    manifest = traced.manifest
    weights = {name: array for name, array in manifest.state.items() if not is_under(name, TRAINING_ONLY)}
    inputs = [array for entry in manifest.entries.values() for array in entry.inputs.values()]
    if not any(array.dtype in _DOUBLE for array in (*weights.values(), *inputs)):
        return
    if single := [name for name, array in weights.items() if array.dtype in _SINGLE]:
        more = f" and {len(single) - 1} more" if len(single) > 1 else ""
        warnings.warn(
            f"This float64 program holds float32 weights ('{single[0]}'{more}), which are good to 7 digits. "
            "Make the model inside `with jax.enable_x64():`, with param_dtype=jnp.float64.",
            stacklevel=4,
        )
    # An optimiser's schedule may be float32 at no cost, so only the stages that run the model are searched.
    running = [each for name, each in traced.references.items() if name.partition("_")[0] in ("predict", "gradient")]
    constants = (constant for reference in running for constant in _constants(reference.jaxpr))
    if (rounded := next((constant for constant in constants if _is_rounded(constant)), None)) is not None:
        warnings.warn(
            f"This float64 program holds a float32 constant of shape {rounded.shape}, which is good to 7 digits. "
            "Make it with NumPy in float64, or inside `with jax.enable_x64():`.",
            stacklevel=4,
        )


def narrowed_outputs(traced: Traced) -> set[str]:
    """Those that are made from an array which the function itself rounds from float64 to float32."""

    def narrows(jaxpr: Jaxpr) -> bool:
        casts = (e for inner, _ in nested(jaxpr) for e in inner.eqns if e.primitive.name == "convert_element_type")
        pairs: Iterator[Any] = ((cast.invars[0].aval, cast.outvars[0].aval) for cast in casts)
        return any(a.ndim and not a.weak_type and str(a.dtype) in _DOUBLE and str(b.dtype) in _SINGLE for a, b in pairs)

    jaxpr, outputs = traced.jaxpr.jaxpr, traced.function.outputs
    suspects = outputs if narrows(jaxpr) else ()
    return {slot for slot in suspects if narrows(dce_jaxpr(jaxpr, [slot == each for each in outputs])[0])}


def _constants(jaxpr: ClosedJaxpr) -> Iterator[np.ndarray]:
    for inner, _ in nested(jaxpr):
        literals = [atom for equation in inner.eqns for atom in equation.invars if isinstance(atom, Literal)]
        yield from (np.asarray(atom.val, atom.aval.dtype) for atom in literals if atom.aval.dtype in _SINGLE)  # type: ignore[attr-defined]
        closed = [inner, *(value for equation in inner.eqns for value in equation.params.values())]
        yield from (np.asarray(c) for each in closed for c in getattr(each, "consts", ()) if c.dtype in _SINGLE)


def _is_rounded(constant: np.ndarray) -> bool:
    """Whether its last bits are in use. A number such as 0.5 or 300 is exact in float32."""
    values = np.ascontiguousarray(constant).view(np.float32)
    return bool((values[np.isfinite(values)].view(np.uint32) & 0xFF).any())
