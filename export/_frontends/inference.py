"""Programs that evaluate a model and its derivatives."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import jax

from pinnion.export._grids import grid_entries
from pinnion.export.independence import require_independent_rows
from pinnion.export.program.entries import has_large_jacobian, row_entries
from pinnion.export.program.inputs import conformed, declared
from pinnion.export.program.models import NamesItsArrays, adapt, require_imported
from pinnion.export.program.stages import Program, is_wide
from pinnion.export.program.user_code import blamed
from pinnion.runtime.format.manifest import Array


def inference(
    model: Any,
    inputs: Mapping[str, Array] | None = None,
    *,
    variables: Any = None,
    derivatives: bool = False,
    jacobian: bool | None = None,
    examples: Mapping[str, Any] | None = None,
) -> Program:
    """A program that evaluates `model`: an NNX module, a Linen module with its `variables`, or a JAX function.

    The model gets the inputs in order, and returns an array (named "y") or a dict of arrays. A function that is given
    `variables` gets them first, and they become state. With `derivatives`, the program has `jvp`, `vjp` and `jacobian`.
    `jacobian=False` leaves out the last, which is slow to build for a field; an imported field's needs `True`.
    `examples` gives real values of the inputs, as in `{"x": rows}`, for the check vectors. The artifact keeps a few.
    A model from `from_onnx` or `from_torch` knows its `inputs`, so they may be left out.
    """
    require_imported(model)
    inputs = declared(getattr(model, "inputs", None) if inputs is None else inputs)
    examples = conformed(examples, inputs)
    network = adapt(model, variables, inputs)
    if any(array.extents for array in inputs.values()):
        with jax.enable_x64(is_wide(inputs, network.state)), blamed(inputs):
            entries = grid_entries(network.evaluate, inputs, derivatives, network.state)
    else:
        entries = row_entries(network.evaluate, inputs, derivatives, network.state)
    if jacobian is None and has_large_jacobian(entries):
        jacobian = not isinstance(model, NamesItsArrays)
        if jacobian:
            warnings.warn(
                "This Jacobian has over 1,024 rows and columns, so it is slow to build. If jvp and vjp will do, give "
                "jacobian=False.",
                stacklevel=2,
            )
    if jacobian is False:
        entries.pop("jacobian", None)
    if any(array.rows for array in inputs.values()):
        with jax.enable_x64(is_wide(inputs, network.state)), blamed(inputs):
            arrays = list(inputs.values())
            require_independent_rows(network.evaluate, network.state, arrays, "The model", derivatives=derivatives)
    return Program(network.state, entries, examples=examples)
