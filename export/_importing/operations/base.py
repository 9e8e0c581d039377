"""What the operations share.

A value is a NumPy array while it depends only on shapes and constants, and a JAX array otherwise. So the arithmetic of
shapes is done while tracing, and leaves nothing in the program. A sequence is a list of values.

An operation is a function that takes a node's inputs by position and its attributes by name. Where ONNX has turned an
attribute into an input, one parameter therefore serves both.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Value = Any
Ints = Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """A form of an operation that is not implemented. The message completes its name, as in "with 8-bit floats"."""

    kind = ""  # that name, which the interpreter fills in


class NotKnown(Unsupported):
    """A value that decides a shape, and is not known while tracing."""


@dataclasses.dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    known: frozenset[int]  # the places of the inputs that must be known while tracing; it gets them as Python data


OPERATIONS: dict[str, Operation] = {}


def operation(*kinds: str, known: str = "") -> Callable[[Function], Function]:
    """Registers a function. If it has a parameter `node`, it gets the Node; if `run`, a way to run a subgraph."""

    def register(function: Function) -> Function:
        parameters = tuple(inspect.signature(function).parameters)
        places = frozenset(map(parameters.index, known.split()))
        OPERATIONS.update(dict.fromkeys(kinds, Operation(function, parameters, places)))
        return function

    return register


def is_known(value: Value) -> bool:
    return not isinstance(value, jax.Array)


def known(value: Value, what: str) -> Any:
    """A value as Python numbers."""
    if not is_known(value):
        raise NotKnown(f"whose `{what}` depends on the values of the inputs")
    return np.asarray(value).tolist()


def library(*values: Value) -> Any:
    return np if all(map(is_known, values)) else jnp


def dtype_of(code: int) -> np.dtype:
    """NumPy's dtype for ONNX's number."""
    from onnx import TensorProto, helper

    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind not in "biufc" or dtype.isbuiltin != 1:
        raise Unsupported(f"with the type {TensorProto.DataType.Name(code)}")
    return dtype


def converted(x: Value, dtype: Any) -> Value:
    """In a program with no 64-bit types, a JAX array gets the type's 32-bit form."""
    return x.astype(dtype if is_known(x) else jax.dtypes.canonicalize_dtype(dtype))
