"""A traced function in two parts: a graph, which is the same for a grid of any size, and the numbers that are not.

Each size, start and padding in the graph is a `range` of places in the numbers. So traces at several sizes can be
compared, and their numbers combined as vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export.program.trees import is_key
from pinnion.runtime.format.manifest import Array

from ._plain import plain

CONSTANT = "constant"
_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"
_SIZES = (
    "shape",
    "new_sizes",
    "slice_sizes",
    "padding_config",
    "fft_lengths",
)  # a primitive has at most one of these parameters


class View(NamedTuple):
    """An operand: a slice of a value. Slices are not nodes, since JAX leaves one out where it takes everything."""

    value: int  # values are numbered in turn: a graph's inputs, and then each node's results
    whole: range  # the value's shape
    shape: range
    start: range
    strides: tuple[int, ...]
    margins: range  # before it along each axis, and then after it: the most that any one slice has cut off


@dataclass(frozen=True)
class Node:
    name: str
    eqn: JaxprEqn = field(compare=False)  # for a constant, the one that uses it
    operands: tuple[View, ...]
    shapes: tuple[range, ...]  # of its results
    sized: str = ""  # the parameter that holds sizes
    sizes: range = range(0)
    others: str = ""  # the other parameters
    body: Graph | None = None  # of a `scan`
    constant: int = 0


class Graph(NamedTuple):
    inputs: tuple[range, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[View, ...]


class _Slice(NamedTuple):
    value: int
    whole: range
    start: Any
    strides: Any
    margins: Any


class Trace:
    """Of `function(state, inputs)`, which gives a dict. The graph takes the state, then the inputs, each by name."""

    def __init__(self, function: Callable[..., Any], state: Mapping[str, Any], inputs: Mapping[str, Array]) -> None:
        shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in inputs.items()}
        traced, self.results = jax.make_jaxpr(plain(function), return_shape=True)(dict(state), shapes)
        self.constants: list[Any] = []
        self.made: list[range] = []  # the shape of each value
        self._numbers: list[int] = []
        self.graph = self._read(traced)
        self.numbers = np.array(self._numbers, np.int64)
        self.inputs = dict(zip(sorted(inputs), self.graph.inputs[len(state) :], strict=True))
        self.outputs = dict(zip(self.results, self.graph.outputs, strict=True))

    def outline(self, numbers: np.ndarray) -> list[Any]:
        """What the graph does with these numbers, less the steps that JAX leaves out where an axis has one element."""

        def read(*ranges: range) -> list[list[int]]:
            return [numbers[places].tolist() for places in ranges]

        def cuts(views: Iterable[View]) -> list[Any]:
            return [(read(v.start, v.shape), v.strides) for v in views if read(v.shape) != read(v.whole)]

        found = []
        for node in all_nodes(self.graph):
            found += cuts(node.operands + (node.body.outputs if node.body else ()))
            if node.name == CONSTANT:
                found.append(_bits(self.constants[node.constant]))
            elif node.name not in _RESHAPES:
                found.append((node.name, node.others, read(node.sizes, *node.shapes)))
        return found + cuts(self.graph.outputs) + read(*(view.shape for view in self.graph.outputs))

    def other_constants(self, other: Trace) -> set[int]:
        pairs = enumerate(zip(self.constants, other.constants, strict=True))
        return {number for number, (a, b) in pairs if a is not b and _bits(a) != _bits(b)}

    def _place(self, numbers: Iterable[int]) -> range:
        start = len(self._numbers)
        self._numbers.extend(numbers)
        return range(start, len(self._numbers))

    def _read(self, closed: Any) -> Graph:
        jaxpr = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)[0]
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        slices: dict[Any, _Slice] = {}
        wholes: list[range] = []
        nodes: list[Node] = []

        def new(atom: Any) -> _Slice:
            wholes.append(self._place(atom.aval.shape))
            zeros = np.zeros((2, atom.aval.ndim), int)
            return _Slice(len(wholes) - 1, wholes[-1], zeros[0], zeros[0] + 1, zeros)

        def find(atom: Any, user: Any) -> _Slice:
            if not isinstance(atom, Literal) and atom in slices:
                return slices[atom]
            self.constants.append(atom.val if isinstance(atom, Literal) else constants[atom])
            found = new(atom)
            nodes.append(Node(CONSTANT, user, (), (found.whole,), constant=len(self.constants) - 1))
            return found

        def view(atom: Any, user: Any) -> View:
            value, whole, start, strides, margins = find(atom, user)
            shape, start, margins = map(self._place, (atom.aval.shape, start, margins.ravel()))
            return View(value, whole, shape, start, tuple(strides.tolist()), margins)

        def cut(eqn: Any, result: Any, start: Any, strides: Any = None) -> None:
            old, strides = find(eqn.invars[0], eqn), strides or 1
            after = np.subtract(eqn.invars[0].aval.shape, start) - np.subtract(result.aval.shape, 1) * strides - 1
            margins = np.maximum(old.margins, old.strides * [start, after])
            slices[result] = _Slice(
                old.value, old.whole, old.start + old.strides * start, old.strides * strides, margins
            )

        slices |= {variable: new(variable) for variable in jaxpr.invars}
        for eqn in jaxpr.eqns:
            name, params = eqn.primitive.name, dict(eqn.params)
            if name == "slice":
                cut(eqn, eqn.outvars[0], params["start_indices"], params["strides"])
            elif name == "split":
                for result, start in zip(eqn.outvars, np.cumsum([0, *params["sizes"]]), strict=False):
                    cut(eqn, result, start * (np.arange(result.aval.ndim) == params["axis"]))  # type: ignore[attr-defined]
            else:
                operands = tuple(view(atom, eqn) for atom in eqn.invars)
                body = self._read(params.pop("jaxpr")) if name == "scan" else None
                sized = next((key for key in _SIZES if key in params), "")
                sizes = self._place(np.ravel(params.pop(sized, ())).tolist())
                slices |= (results := {variable: new(variable) for variable in eqn.outvars})
                shapes = tuple(result.whole for result in results.values())
                nodes.append(Node(name, eqn, operands, shapes, sized, sizes, str(params), body))
        outputs = tuple(view(atom, None) for atom in jaxpr.outvars)
        self.made += wholes
        return Graph(tuple(wholes[: len(jaxpr.invars)]), tuple(nodes), outputs)


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        yield from all_nodes(node.body) if node.body else ()


def _bits(constant: Any) -> bytes:
    return np.asarray(jax.random.key_data(constant) if is_key(constant) else constant).tobytes()
