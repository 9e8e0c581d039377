"""Running a graph in JAX."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

import numpy as np

from pinnion.runtime import PinnionError

from .graph import Graph, Node
from .operations import OPERATIONS
from .operations.aten import PREFIX
from .operations.base import Unsupported, Value, known

_OLDEST_OPSET = 7
_REMEDY = "Rewrite that part of the model with the operations that docs/importing.md lists, or do it in JAX around it"


class Refused(PinnionError):
    """The graph has something that is not implemented."""


def evaluate(graph: Graph, values: Mapping[str, Value]) -> list[Value]:
    """The graph's outputs. `values` holds its inputs, and any weights that take the place of initializers."""
    try:
        with np.errstate(all="ignore"):
            return _run(graph, collections.ChainMap(dict(values)), values.keys() - set(graph.inputs))
    except Unsupported as error:
        raise _refusal([f"{error.kind} {error}", *_missing(graph.walk())]) from None


def require_supported(graph: Graph) -> None:
    """Names all the operations that are missing. One in a branch counts only once it is reached."""
    if _missing(graph.nodes):
        raise _refusal(_missing(graph.walk()))


def _refusal(missing: Iterable[str]) -> Refused:
    return Refused(f"The model has operations that cannot be imported: {'; '.join(sorted(set(missing)))}. {_REMEDY}.")


def _missing(nodes: Iterable[Node]) -> list[str]:
    found = []
    for node in nodes:
        if node.kind not in OPERATIONS:
            found.append(node.kind)
        elif "::" not in node.kind and node.opset < _OLDEST_OPSET and node.attributes.keys() & {"broadcast", "is_test"}:
            found.append(f"{node.kind} of opset {node.opset}")
        elif unknown := node.attributes.keys() - set(OPERATIONS[node.kind].parameters):
            found.append(f"{node.kind} with {' and '.join(sorted(unknown))}")
    return found


def _run(graph: Graph, scope: collections.ChainMap[str, Value], weights: set[str]) -> list[Value]:
    scope.update({name: value for name, value in graph.initializers.items() if name not in weights})

    def run(inner: Graph, *inputs: Value) -> list[Value]:
        return _run(inner, scope.new_child(dict(zip(inner.inputs, inputs, strict=True))), weights)

    for node in graph.nodes:
        if missing := _missing([node]):
            raise _refusal([*missing, *_missing(graph.walk())])
        operation = OPERATIONS[node.kind]
        inputs = [scope[name] if name else None for name in node.inputs]
        extras = {name: value for name, value in (("node", node), ("run", run)) if name in operation.parameters}
        try:
            for place in operation.known:
                if place < len(inputs) and inputs[place] is not None:
                    inputs[place] = known(inputs[place], operation.parameters[place])
            results = operation.function(*inputs, **node.attributes, **extras)
            results = results if isinstance(results, tuple) else (results,)
            if any(node.outputs[len(results) :]):
                raise Unsupported("with its optional outputs")
        except Unsupported as error:
            error.kind = error.kind or node.kind.replace(PREFIX, "aten::")
            raise
        scope.update(zip(node.outputs, results, strict=False))
    return [scope[name] for name in graph.outputs]
