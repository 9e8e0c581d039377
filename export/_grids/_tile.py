"""A model as a function of fixed shapes, which takes a window of any size that fits.

Each array has room for the largest window, and holds the present one at its start. What lies beyond means nothing.
Most operations never notice that. Those at an edge are told where it is, and so the result is the model's on an array
of the window's size, with whatever padding it has.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util

from ._graph import CONSTANT, Graph, Node, View
from ._plain import scanned
from ._sizing import Sizing

Number = int | Array  # an int if it is the same for every window


class Tiled:
    """One trace of a tile of `periods`. `window` is its last input, as `runtime.format.manifest.Tile` describes."""

    def __init__(self, sizing: Sizing, periods: Sequence[int], window: Array) -> None:
        self._sizing, self._periods, self._window = sizing, periods, window
        self._room = sizing.largest(periods).tolist()
        self._offsets = [np.stack(list(offsets.values())) for offsets in sizing.offsets]

    def __call__(self, state: Mapping[str, Array], inputs: Mapping[str, Array]) -> dict[str, Array]:
        trace = self._sizing.trace
        given = [*(state[name] for name in sorted(state)), *(inputs[name] for name in trace.inputs)]
        return dict(zip(trace.outputs, self._graph(trace.graph, *given), strict=True))

    def _graph(self, graph: Graph, *inputs: Any) -> list[Any]:
        values = list(inputs)
        for node in graph.nodes:
            if node.name == CONSTANT:
                values.append(self._sizing.trace.constants[node.constant])
                continue
            operands = [self._view(view, values[view.value]) for view in node.operands]
            with source_info_util.user_context(node.eqn.source_info.traceback), node.eqn.ctx.manager:
                results = self._node(node, operands)
            values += results if node.eqn.primitive.multiple_results else [results]
        return [self._view(view, values[view.value]) for view in graph.outputs]

    def _number(self, place: int) -> Number:
        for axis, (periods, offsets) in enumerate(zip(self._periods, self._offsets, strict=True)):
            step, known = int(self._sizing.steps[axis, place]), list(self._sizing.offsets[axis])
            if step or np.ptp(offsets[:, place]):
                table = np.full(self._sizing.axes[axis].period, offsets[0, place], np.int32)
                table[known] = offsets[:, place]
                short, remainder = self._window[axis]
                return step * (periods - short) + (_take(table, remainder, 0) if np.ptp(table) else table[0])
        return self._room[place]

    def _grows(self, place: int) -> bool:
        return bool(self._sizing.steps[:, place].any())

    def _view(self, view: View, x: Any) -> Any:
        for dim, (size, start, stride) in enumerate(zip(view.shape, view.start, view.strides, strict=True)):
            count, first = self._room[size], self._number(start)
            if not isinstance(first, int):
                x = _take(x, first + stride * np.arange(count, dtype=np.int32), dim)
            elif count != x.shape[dim]:
                x = lax.slice_in_dim(x, first, first + (count - 1) * stride + 1, stride, dim)
        return x

    def _node(self, node: Node, operands: list[Any]) -> Any:
        params = dict(node.eqn.params)
        if node.body:
            return scanned(functools.partial(self._graph, node.body), operands, params)
        if node.name == "pad":
            return self._pad(node, *operands)
        if node.name == "concatenate" and self._grows(node.shapes[0][params["dimension"]]):
            return self._concatenate(node, operands, params["dimension"])
        if node.name == "select_and_scatter_add":  # a window beyond the last must add nothing
            for dim, size in enumerate(node.operands[0].shape):
                if params["window_dimensions"][dim] > 1 and self._grows(size):
                    operands[0] = jnp.where(_index(operands[0], dim) < self._number(size), operands[0], 0)
        if node.sized:
            params[node.sized] = tuple(self._room[place] for place in node.sizes)
        return node.eqn.primitive.bind(*operands, **params)

    def _pad(self, node: Node, x: Array, fill: Any) -> Array:
        config, masks = [], list[tuple[int, Number | None, Number]]()
        for dim, (old, new) in enumerate(zip(node.operands[0].shape, node.shapes[0], strict=True)):
            start, after, gap = node.sizes[3 * dim :][:3]
            low, gaps = self._number(start), self._room[gap]
            if not isinstance(low, int):
                x = _placed(_gapped(x, fill, dim, gaps), dim, low, self._room[new])
                masks.append((dim, low, low + (self._number(old) - 1) * (gaps + 1) + 1))
                low = gaps = 0
            elif self._grows(old) and any(offsets[:, after].max() > 0 for offsets in self._offsets):
                masks.append((dim, None, low + (self._number(old) - 1) * (gaps + 1) + 1))
            config.append((low, self._room[new] - low - (x.shape[dim] - 1) * (gaps + 1) - 1, gaps))
        x = lax.pad(x, fill, config) if np.any(config) else x
        for dim, first, stop in masks:
            index = _index(x, dim)
            x = jnp.where(index < stop if first is None else (index >= first) & (index < stop), x, fill)
        return x

    def _concatenate(self, node: Node, pieces: list[Array], dim: int) -> Array:
        room, start = self._room[node.shapes[0][dim]], self._number(node.operands[0].shape[dim])
        whole = _placed(pieces[0], dim, 0, room)
        for view, piece in zip(node.operands[1:], pieces[1:], strict=True):
            whole = jnp.where(_index(whole, dim) < start, whole, _placed(piece, dim, start, room))
            start += self._number(view.shape[dim])
        return whole


def _index(x: Array, dim: int) -> np.ndarray:
    return np.arange(x.shape[dim], dtype=np.int32).reshape(-1, *[1] * (x.ndim - dim - 1))


def _take(x: Any, index: Array | np.ndarray, dim: int) -> Array:
    return jnp.take(x, index, dim, mode="clip")


def _gapped(x: Array, fill: Any, dim: int, gaps: int) -> Array:
    return lax.pad(x, fill, [(0, 0, gaps * (n == dim)) for n in range(x.ndim)]) if gaps else x


def _placed(x: Array, dim: int, start: Number, room: int) -> Array:
    """`x` from `start` on, in `room` elements. The others mean nothing."""
    if not isinstance(start, int):
        return _take(x, np.arange(room, dtype=np.int32) - start, dim)
    config = [(start, room - start - size, 0) if n == dim else (0, 0, 0) for n, size in enumerate(x.shape)]
    return lax.pad(x, np.zeros((), x.dtype), config)
