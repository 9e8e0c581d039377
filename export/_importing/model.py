"""An imported model as a Flax module, and the names that it gets."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pinnion.export.program.models import NamesItsArrays
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array

from .function import Function

_DOUBLE = 11  # ONNX's number for float64


class Imported(NamesItsArrays):
    """Call it on its inputs, by position. It gives an array, or a dict by name if it has several outputs.

    Each weight is an attribute with the name that it has in the file, so that it is named so in a program's state.
    """

    def __init__(self, function: Function, inputs: Mapping[str, Array]) -> None:
        _warn_of_narrowing(function)
        self._function, self._inputs = function, tuple(inputs.items())
        self._attributes = tuple(_distinct(map(_printable, function.weights), [*dir(self), "_attributes"]))
        with jax.enable_x64(function.is_wide):
            for attribute, (name, value) in zip(self._attributes, function.weights.items(), strict=True):
                setattr(self, attribute, (nnx.Param if name in function.trained else nnx.Variable)(jnp.asarray(value)))

    @property
    def inputs(self) -> dict[str, Array]:
        """The declarations of its inputs, as `inference` and `training` take them."""
        return dict(self._inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of its outputs."""
        return tuple(self._function.outputs)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named:
            raise PinnionError(f"An imported model takes its inputs by position: model({', '.join(self.inputs)}).")
        values = [getattr(self, attribute).get_value() for attribute in self._attributes]
        results = self._function(dict(zip(self._function.weights, values, strict=True)), *inputs)
        return results[0] if len(results) == 1 else dict(zip(self.outputs, results, strict=True))


def _warn_of_narrowing(function: Function) -> None:
    nodes = [node for node in function.graph.walk() if node.kind != "IsInf"]  # PyTorch's exporter widens for that
    widened = {node.outputs[0] for node in nodes if node.kind == "Cast" and node.attributes["to"] == _DOUBLE}
    used = widened & {name for node in nodes for name in node.inputs}.union(function.graph.outputs)
    if not function.is_wide and function.graph.sources(used).intersection(function.graph.inputs):
        warnings.warn(
            "This float32 model does part of its work in float64, which becomes float32 here. "
            "To keep it, convert the whole model to float64, or declare its inputs with dtype='float64'.",
            stacklevel=4,
        )


def usable_names(names: Iterable[str]) -> list[str]:
    """A file's names for inputs or outputs, without TensorFlow's ":0", a slash, or a keyword of the runtime's calls."""
    return _distinct((_printable(re.sub(r":0$", "", name)).replace("/", "_") for name in names), ("out", "comm"))


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "_" for letter in name) or "_"


def _distinct(names: Iterable[str], reserved: Collection[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found or name in reserved:
            name += "_"
        found[name] = None
    return list(found)
