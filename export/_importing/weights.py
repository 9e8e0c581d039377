"""Which of a graph's arrays are state, and which of those are trained."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

import numpy as np

from .graph import Graph
from .operations import OPERATIONS

# The places of the inputs that hold a layer's weights.
_LEARNT = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["GroupNormalization", "LayerNormalization", "RMSNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["Gemm", "MatMul", "Einsum"], (0, 1, 2)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
}
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_MOVES = {"Cast", "Concat", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_NAMED_AS_LEARNT = re.compile(
    r"(^|[./_])(weight|bias|biasadd|kernel|gamma|beta|layer_normalization)($|[./_:])", re.IGNORECASE
)


def compiled_in(graph: Graph) -> set[str]:
    """The values that decide a shape or an exponent, and so cannot change once the model is compiled."""
    deciding = [node.inputs[1] for node in graph.walk() if node.kind == "Pow" and node.inputs[1] in _numbers(graph)]
    for node in graph.walk():
        places = range(3) if node.kind == "Range" else OPERATIONS[node.kind].known if node.kind in OPERATIONS else ()
        deciding += [name for place, name in enumerate(node.inputs) if place in places]
    return graph.sources(deciding)


def _numbers(graph: Graph) -> set[str]:
    return {name for name, value in graph.initializers.items() if value.size == 1}


def state_of(graph: Graph) -> tuple[dict[str, np.ndarray], set[str]]:
    """An ONNX graph's state, and the names of what is trained. The file does not say, so each array's use decides."""
    graphs = [graph, *(inner for node in graph.walk() for inner in node.graphs)]
    counts = collections.Counter(name for each in graphs for name in each.initializers)
    fixed = compiled_in(graph)
    arrays = {
        name: value
        for each in graphs
        for name, value in each.initializers.items()
        if value.dtype.kind in "fc" and value.size and name not in fixed and counts[name] == 1
    }
    trained = _learnt(graph, [name for name in arrays if arrays[name].ndim]) | set(
        filter(_NAMED_AS_LEARNT.search, arrays)
    )
    trained -= {name for node in graph.walk() if node.kind == "BatchNormalization" for name in node.inputs[3:]}
    return {name: value for name, value in arrays.items() if value.size > 1 or name in trained}, trained


def _learnt(graph: Graph, names: Iterable[str]) -> set[str]:
    holds = {name: {name} for name in names}  # the arrays of which a value is only a rearrangement
    products: set[str] = set()
    found: set[str] = set()
    for node in [*graph.walk()] * 2:  # a loop's body comes before the loop, which passes it weights
        given = [holds.get(name, set()) for name in node.inputs]
        for body in node.graphs:
            holds |= zip(body.inputs, given, strict=False)
        if node.kind in _MOVES:
            holds |= dict.fromkeys(node.outputs, set().union(*given))
        if node.kind in _PRODUCTS or (node.kind in _MOVES and node.inputs[0] in products):
            products.update(node.outputs)
        places = _LEARNT.get(node.kind, ())
        if node.kind == "Add" and products.intersection(node.inputs):  # a bias
            places = (0, 1)
        if node.kind == "Gather" and node.inputs[0] in holds:  # an embedding
            places = (0,)
        found = found.union(*(each for place, each in enumerate(given) if place in places))
    return found
