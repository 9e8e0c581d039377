"""How far the edges of a grid reach into each array, along one axis. It proves that a model is local, or refuses it.

An element that the edges do not reach is made from the inputs around it, in a way that repeats in each period. So it
is the same in any window that holds those inputs, and starts at a whole period.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from pinnion.export.independence._axes import MOVES, kept_axes, worked_axes
from pinnion.export.program.jaxprs import scan_groups
from pinnion.export.program.user_code import users_line
from pinnion.runtime import PinnionError

from ._graph import CONSTANT, Graph, Node, View

_COMBINES = "combines values along the whole axis"
_PLACES = "treats each place along the axis differently"
_SPREADS = "spreads an edge's values along the whole axis"
_REARRANGES = "rearranges the axis"
SIZED = "depends on the grid's size"
UNKNOWN = "cannot be followed along a grid (for work at each point alone, declare the points with export.rows)"


class NotLocal(PinnionError):
    def __init__(self, what: str, fault: str, eqn: Any = None) -> None:
        frames = getattr(eqn and eqn.source_info.traceback, "frames", ())
        super().__init__(
            f"The model is not local{users_line((frame.file_name, frame.line_num) for frame in frames)}: {what} "
            f"{fault}. An export.grid input runs in tiles, so each output may depend only on the inputs near it. "
            "Compute a global mean, a spacing or a mask outside and pass it in, or give each size, with export.fixed "
            "(on the command line, with --input)."
        )


class Field(NamedTuple):
    """An array that lies along the axis. The edges reach its first `left` and last `right` elements."""

    dim: int
    copies: int = 1  # of the axis in `dim`, one after another, after a reshape; 0 if it is the same all along
    left: int = 0
    right: int = 0


Strip = frozenset[str]  # an array that does not lie along the axis, and which ends of the grid it comes from, if any
State = Field | Strip

_START, _END, _NEITHER = Strip(["start"]), Strip(["end"]), Strip()


class Reach:
    """For one trace. `steps` says how much each of its `numbers` grows with a period, and `moved` which change at all.

    `shared` are the sizes that follow another axis too, and `changed` the constants that follow this one.
    """

    def __init__(
        self, numbers: np.ndarray, steps: np.ndarray, moved: np.ndarray, shared: np.ndarray, changed: Collection[int]
    ) -> None:
        self._numbers, self._steps, self._moved = numbers.tolist(), steps.tolist(), moved.tolist()
        self._shared, self._changed = shared, changed
        self.wraps = False
        self.spare: float = math.inf  # how many periods shorter the grid could be
        self.spare_apart: float = math.inf  # and still have each edge's values untouched by the other edge

    def outputs(self, graph: Graph) -> list[State]:
        dims = [self._dim(shape, None) for shape in graph.inputs]
        return self._graph(graph, [_NEITHER if dim is None else Field(dim) for dim in dims])

    def _graph(self, graph: Graph, inputs: Sequence[State]) -> list[State]:
        states, makers = list(inputs), list[Node | None]([None] * len(inputs))
        for node in graph.nodes:
            states += self._node(node, [self._view(view, states[view.value], node) for view in node.operands])
            makers += [node] * len(node.shapes)
        return [self._view(view, states[view.value], makers[view.value]) for view in graph.outputs]

    def _dim(self, shape: range, node: Node | None) -> int | None:
        dims = [dim for dim, place in enumerate(shape) if self._moved[place]]
        if len(dims) > 1 or any(self._steps[shape[dim]] <= 0 for dim in dims):
            raise refusal(node, _COMBINES if len(dims) > 1 else SIZED)
        for dim in dims:
            self.spare = min(self.spare, (self._numbers[shape[dim]] - 1) // self._steps[shape[dim]])
        return dims[0] if dims else None

    def _view(self, view: View, state: State, node: Node | None) -> State:
        dim = state.dim if isinstance(state, Field) else None
        if self._dim(view.shape, node) not in (dim, None) or self._elsewhere(view.start, dim):
            raise refusal(node, SIZED, "a slice before ")
        if not isinstance(state, Field):
            return state
        whole, size, start = (places[state.dim] for places in (view.whole, view.shape, view.start))
        first, step, stride = self._numbers[start], self._steps[whole], view.strides[state.dim]
        if self._moved[size] and not self._steps[start]:
            return self._slid(state, whole, size, node, -first, stride=stride)
        if self._moved[size] or self._steps[start] not in (0, step) or state.copies > 1 or self._shared[whole]:
            raise refusal(node, _REARRANGES, "a slice before ")
        after = self._numbers[whole] - first - (self._numbers[size] - 1) * stride - 1
        room, reached, end = (first, state.left, _END) if self._steps[start] else (after, state.right, _START)
        margin = self._numbers[view.margins[state.dim + len(view.shape) * (end is _START)]]
        self.spare, self.spare_apart = min(self.spare, margin // step), min(self.spare_apart, (room - reached) // step)
        return end if state.copies else _NEITHER

    def _elsewhere(self, places: range, dim: int | None) -> bool:
        return any(self._moved[place] for other, place in enumerate(places) if other != dim)

    def _slid(
        self,
        field: Field,
        old: int,
        new: int,
        node: Node | None,
        low: int,
        extent: int = 1,
        stride: int = 1,
        gap: int = 0,
    ) -> Field:
        """After a window slides over it, with `low` elements added before it and `gap` between each two."""
        before, after = self._numbers[old], self._numbers[new]
        if self._steps[new] * stride != self._steps[old] * (gap + 1):
            raise refusal(node, _REARRANGES)
        if (before, low, extent, stride, gap) == (after, 0, 1, 1, 0):
            return field
        if field.copies > 1 or self._shared[old]:
            raise refusal(node, _REARRANGES)
        left = -(-(field.left * (gap + 1) + low) // stride)
        last = ((before - field.right - 1) * (gap + 1) + low - extent + 1) // stride
        return Field(field.dim, 1, max(left, 0), max(after - 1 - last, 0))

    def _node(self, node: Node, given: list[State]) -> list[State]:
        if node.name == CONSTANT and node.constant in self._changed:
            raise refusal(node, SIZED, "a constant of ")
        if node.body:
            return self._scan(node, node.body, given)
        dims = [self._dim(shape, node) for shape in node.shapes]
        fields = {number: state for number, state in enumerate(given) if isinstance(state, Field)}
        ends = _NEITHER.union(*(state for state in given if not isinstance(state, Field)))
        if not fields and all(dim is None for dim in dims):
            if self._elsewhere(node.sizes, None):
                raise refusal(node, SIZED)
            return [ends] * len(dims)
        if node.name == "pad" and dims[0] is not None and not given[1]:
            return [self._pad(node, given[0], dims[0])]
        if node.name == "concatenate" and dims[0] == node.eqn.params["dimension"]:
            return [self._concatenate(node, given, fields)]
        if ends or not fields:
            if node.name == "broadcast_in_dim" and dims[0] is not None and not ends:
                return [Field(dims[0], copies=0)]
            raise refusal(node, _SPREADS if ends else _PLACES)
        return [self._made(node, fields, shape, dim) for shape, dim in zip(node.shapes, dims, strict=True)]

    def _made(self, node: Node, fields: dict[int, Field], shape: range, dim: int | None) -> Field:
        if dim is None:
            raise refusal(node, _COMBINES)
        each = [self._passed(node, number, field, shape, dim) for number, field in fields.items()]
        return functools.reduce(functools.partial(_joined, node), each)

    def _passed(self, node: Node, number: int, field: Field, shape: range, dim: int) -> Field:
        """What one operand makes of a result."""
        eqn, operand = node.eqn, node.operands[number].shape
        old, new = operand[field.dim], shape[dim]
        if node.name == "reshape":
            return self._reshape(node, field, operand, shape, dim)
        if window := _window(node, number, field.dim):
            extent, stride = window
            if node.name == "select_and_scatter_add":  # each element collects from the windows that it won
                windows = node.operands[0].shape[dim]
                field = self._slid(field, old, windows, node, 0, extent, stride) if number else field
                return self._slid(field, windows, new, node, extent - 1, extent, gap=stride - 1)
            return self._slid(field, old, new, node, 0, extent, stride)._replace(dim=dim)
        if node.name in MOVES:
            if self._numbers[old] != self._numbers[new] or (node.name == "rev" and dim in eqn.params["dimensions"]):
                raise refusal(node, _REARRANGES)
        elif (kept := kept_axes(eqn)) is None or kept[number].get(field.dim) != dim:
            raise refusal(node, _COMBINES if kept else UNKNOWN)
        elif dim in worked_axes(eqn, kept, len(shape)):
            raise refusal(node, _PLACES)
        return field._replace(dim=dim)

    def _reshape(self, node: Node, field: Field, old: range, new: range, dim: int) -> Field:
        order = list(node.eqn.params["dimensions"] or range(len(old)))
        before, after = [self._numbers[old[n]] for n in order], [self._numbers[place] for place in new]
        place = order.index(field.dim)
        outer, new_outer = math.prod(before[:place]), math.prod(after[:dim])
        inner, new_inner = math.prod(before[place + 1 :]), math.prod(after[dim + 1 :])
        if not (field.copies or new_outer % outer or new_inner % inner):  # no other axis has been merged into it
            return Field(dim, copies=0)
        copies, odd = divmod(max(field.copies, 1) * outer, new_outer)
        if odd or after[dim] % copies:
            raise refusal(node, _REARRANGES)
        return Field(dim, copies, *(-(-count * inner // new_inner) for count in (field.left, field.right)))

    def _pad(self, node: Node, state: State, dim: int) -> Field:
        old, new, (low, high, gap) = node.operands[0].shape[dim], node.shapes[0][dim], node.sizes[3 * dim :][:3]
        if self._elsewhere(node.sizes[::3], dim) or self._elsewhere(node.sizes[2::3], None):
            raise refusal(node, SIZED)
        if isinstance(state, Field) and not self._steps[low]:
            return self._slid(state, old, new, node, self._numbers[low], gap=self._numbers[gap])
        if isinstance(state, Field) or (self._steps[low] and self._steps[high]) or self._shared[new]:
            raise refusal(node, _REARRANGES)
        room, end = (low, _END) if self._steps[low] else (high, _START)  # a strip is put at one end
        self.spare = min(self.spare, self._numbers[room] // self._steps[room])
        self.wraps |= not state <= end
        reached = max(self._numbers[new] - self._numbers[room], 0)
        return Field(dim, 1, reached * (end is _START), reached * (end is _END))

    def _concatenate(self, node: Node, given: list[State], fields: dict[int, Field]) -> Field:
        if len(fields) > 1:
            raise refusal(node, _REARRANGES)
        ((middle, field),) = fields.items()
        for number, state in enumerate(given):
            self.wraps |= not isinstance(state, Field) and not state <= (_START if number < middle else _END)
        sizes = [view.shape[field.dim] for view in node.operands]
        low = sum(self._numbers[size] for size in sizes[:middle])
        return self._slid(field, sizes[middle], node.shapes[0][field.dim], node, low)

    def _scan(self, node: Node, body: Graph, given: list[State]) -> list[State]:
        def moved(state: State, by: int) -> State:
            return state._replace(dim=state.dim + by) if isinstance(state, Field) else state

        constants, carry, along = scan_groups(given, node.eqn.params)
        along = [moved(state, -1) for state in along]
        for _ in range(node.eqn.params["length"]):
            results = self._graph(body, constants + carry + along)
            earlier, carry = carry, [_joined(node, *pair) for pair in zip(carry, results, strict=False)]
            if carry == earlier:
                break
        return carry + [moved(state, 1) for state in results[len(carry) :]]


def _window(node: Node, number: int, dim: int) -> tuple[int, int] | None:
    """The extent and the stride of a window that slides along an operand's `dim`. `_plain` has left it no padding."""
    params = node.eqn.params
    if node.name == "conv_general_dilated":
        given, weights, _ = params["dimension_numbers"]
        if number or dim not in given[2:]:
            return None
        place = given[2:].index(dim)
        size = node.eqn.invars[1].aval.shape[weights[2 + place]]  # type: ignore[attr-defined]
        return (size - 1) * params["rhs_dilation"][place] + 1, params["window_strides"][place]
    if "window_dimensions" not in params or node.name == "reduce_window":
        return None
    dilation = params["window_dilation"][dim] if "window_dilation" in params else 1
    return (params["window_dimensions"][dim] - 1) * dilation + 1, params["window_strides"][dim]


def _joined(node: Node, a: Any, b: Any) -> Any:
    if not isinstance(a, Field):
        return a | b
    if a.copies and b.copies and a.copies != b.copies:
        raise refusal(node, _REARRANGES)
    return Field(*map(max, a, b))


def refusal(node: Node | None, fault: str, part: str = "") -> NotLocal:
    if node is None or node.eqn is None:
        return NotLocal("an output", fault)
    return NotLocal(f"{part}`{node.eqn.primitive.name}`", fault, node.eqn)
