"""How a model depends on its grid's sizes, from traces at a few of them.

Along each axis it is traced at a large size, and at a far larger one. That gives how fast each number of the graph
grows. A trace for each size within a period gives the rest, and traces at some smaller sizes confirm it.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from pinnion.export.program.user_code import users_line
from pinnion.runtime import PinnionError
from pinnion.runtime.format.grids import takes
from pinnion.runtime.format.manifest import Array, Axis, Extent

from ._graph import Graph, Trace, View, all_nodes
from ._reach import SIZED, UNKNOWN, Field, NotLocal, Reach, refusal

_BASES = (*range(960, 960 + 16), 9600)  # tried in turn: a model may take only some remainders, or need a wide grid
_FURTHER = 5760  # it is also made a multiple of any period that the model's strides could give
_LONGEST_PERIOD = 128
_RUNGS = 0, 1, 3, 9, 27, 81, 243  # which of the sizes below the base are traced, counting from the smallest


class Sizing:
    """Of `function(state, inputs)` on a grid with `count` axes. It takes no size that the axes `within` do not."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: Mapping[str, Any],
        inputs: Mapping[str, Array],
        count: int,
        within: Sequence[Axis] = (),
    ) -> None:
        self._function, self._state, self._count, self._within = function, state, count, within
        self.inputs = dict(inputs)
        self.base, self.trace = self._first()
        powers = {stride**power for stride in set(_strides(self.trace.graph)) for power in range(1, 8)}
        further = math.lcm(_FURTHER, *(power for power in powers if power <= _LONGEST_PERIOD))
        far = [self._far(axis, further) for axis in range(count)]
        growth = np.stack([trace.numbers - self.trace.numbers for trace in far])
        self._shared = np.count_nonzero(growth, 0) > 1
        periods = [self._period(axis, further, trace) for axis, trace in enumerate(far)]
        self.steps = growth * np.array(periods)[:, None] // further  # for each axis, what a period adds to each number
        self.offsets: list[dict[int, np.ndarray]] = [{} for _ in periods]  # and the rest, for each remainder
        self.axes = tuple(self._axis(axis, period, far[axis]) for axis, period in enumerate(periods))
        self._confirm(further)
        self.inputs = {name: self._array(self.trace.inputs[name], array.dtype) for name, array in inputs.items()}
        self.outputs = {
            name: self._array(view.shape, self.trace.results[name].dtype.name)
            for name, view in self.trace.outputs.items()
        }

    def _array(self, shape: range, dtype: str) -> Array:
        extents = []
        for dim, axis in np.argwhere(self.steps[:, shape].T).tolist():
            step, period = int(self.steps[axis, shape[dim]]), self.axes[axis].period
            known = {remainder: int(offsets[shape[dim]]) for remainder, offsets in self.offsets[axis].items()}
            guess = [known[min(known)] + step * (remainder - min(known)) // period for remainder in range(period)]
            extents.append(Extent(dim, axis, step, tuple(map(known.get, range(period), guess))))
        sizes = np.where(self.steps[:, shape].any(0), 1, self.trace.numbers[shape])
        return Array(tuple(sizes.tolist()), dtype, extents=tuple(extents))

    def largest(self, periods: Sequence[int]) -> np.ndarray:
        """Each number's greatest value on a grid of so many periods."""
        return self._numbers(periods, [np.max(list(offsets.values()), 0) for offsets in self.offsets])

    def _numbers(self, periods: Sequence[int], offsets: Sequence[np.ndarray]) -> np.ndarray:
        """One that follows several axes is a product."""
        base, found = self.trace.numbers, self.trace.numbers
        for count, steps, offset in zip(periods, self.steps, offsets, strict=True):
            own = steps * count + offset
            found = np.where(self._shared, found.astype(object) * own // np.maximum(base, 1), found + own - base)
        return found.astype(np.int64)

    def _holds(self, sizes: Sequence[int]) -> bool:
        """Whether the model does on this grid what its large traces foretell."""
        periods, remainders = zip(
            *(divmod(n, axis.period) for n, axis in zip(sizes, self.axes, strict=True)), strict=True
        )
        foretold = self._numbers(periods, [offsets[n] for offsets, n in zip(self.offsets, remainders, strict=True)])
        with contextlib.suppress(Exception):
            trace = self._at(sizes)
            return trace.outline(trace.numbers) == self.trace.outline(foretold)
        return False

    def _confirm(self, further: int) -> None:
        """Python may branch on a size. The model is not offered for the small grids on which it does something else."""
        if self._within:
            for axis, wider in enumerate(self._within):
                self._start(axis, min(filter(None, wider.least)))
            return
        for group in dict.fromkeys([*((axis,) for axis in range(self._count)), tuple(range(self._count))]):
            taken = {axis: [n for n in range(self.base) if takes(self.axes[axis], n)] + [self.base] for axis in group}

            def grid(rung: int, taken: dict[int, list[int]] = taken) -> list[int]:
                return [taken[n][: rung + 1][-1] if n in taken else self.base for n in range(self._count)]

            if wrong := [rung for rung in _RUNGS if not self._holds(grid(rung))]:
                if wrong[-1] == _RUNGS[-1]:
                    raise NotLocal("what it does", f"{SIZED}, as on one of {' by '.join(map(str, grid(wrong[-1])))}")
                rungs = range(wrong[-1] + 1, _RUNGS[_RUNGS.index(wrong[-1]) + 1])
                right = rungs.start + bisect.bisect(rungs, False, key=lambda rung: self._holds(grid(rung)))
                for axis in group:
                    self._start(axis, grid(right)[axis])
        if not self._holds([self.base + further] * self._count):
            raise NotLocal("what it does", f"{SIZED}, when all of its axes grow")

    def _start(self, number: int, size: int) -> None:
        axis = self.axes[number]
        least = tuple(old and max(old, size + (old - size) % axis.period) for old in axis.least)
        fewest = max(axis.fewest, max(least) // axis.period)
        self.axes = (*self.axes[:number], replace(axis, least=least, fewest=fewest), *self.axes[number + 1 :])

    def _at(self, sizes: Sequence[int]) -> Trace:
        if not all(map(takes, self._within, sizes)):
            raise PinnionError(f"The model does not take a grid of {sizes}.")
        return Trace(self._function, self._state, {name: array.on(sizes) for name, array in self.inputs.items()})

    def _along(self, axis: int, more: int) -> Trace:
        return self._at([self.base + more * (other == axis) for other in range(self._count)])

    def _first(self) -> tuple[int, Trace]:
        errors = []
        for base in _BASES:
            try:
                trace = self._at([base] * self._count)
            except Exception as error:
                errors.append(error)
            else:
                if all(trace.numbers[shape].all() for shape in trace.made):
                    return base, trace
        if errors:
            raise _failure(errors[0], f"on a grid of {' by '.join([str(_BASES[0])] * self._count)}")
        raise PinnionError("The model has an empty array. Leave it out, or use export.fixed.")

    def _far(self, axis: int, further: int) -> Trace:
        try:
            trace = self._along(axis, further)
        except Exception as error:
            raise _failure(error, f"if only n{axis + 1} grows") from error
        for ours, theirs in itertools.zip_longest(all_nodes(self.trace.graph), all_nodes(trace.graph)):
            if ours != theirs and not (ours and ours.body):
                raise refusal(ours or theirs, UNKNOWN if ours and ours.name == "while" else SIZED)
        if trace.graph != self.trace.graph:
            raise NotLocal("what it does", SIZED)
        return trace

    def _period(self, axis: int, further: int, far: Trace) -> int:
        """The strides give the least that it can be. It is longer if the model pads to a multiple of more."""
        first, growth = self.trace, far.numbers - self.trace.numbers
        least = math.lcm(further // math.gcd(further, *growth.tolist()), *(a.period for a in self._within[axis:][:1]))
        for period in range(least, _LONGEST_PERIOD + 1, least):
            trace = self._alike(axis, period)
            grows_evenly = trace and np.array_equal((trace.numbers - first.numbers) * further, growth * period)
            if trace and grows_evenly and first.other_constants(trace) <= first.other_constants(far):
                return period
        raise PinnionError(
            f"The model does not repeat itself within {_LONGEST_PERIOD} points along n{axis + 1}, which is the limit "
            "for the product of the strides along an axis of an export.grid. Give each size, with export.fixed."
        )

    def _alike(self, axis: int, more: int) -> Trace | None:
        """The trace for a grid that is so much longer, unless the model then fails or does something else."""
        with contextlib.suppress(Exception):
            if (trace := self._along(axis, more)).graph == self.trace.graph:
                return trace
        return None

    def _axis(self, axis: int, period: int, far: Trace) -> Axis:
        found = [self._remainder(axis, period, self.base, self.trace, self.trace.other_constants(far))]
        for more in range(1, period):
            with contextlib.suppress(NotLocal):  # the model is not offered for this remainder
                if trace := self._alike(axis, more):
                    changed = self.trace.other_constants(trace)
                    found.append(self._remainder(axis, period, self.base + more, trace, changed))
        least, lead, trail, fewest, wraps = (
            np.max(each, 0).tolist() for each in zip(*map(astuple, found), strict=True)
        )
        extra = wraps * max(self._excess(axis))  # the part of a window that comes from the start has no remainder
        return Axis(tuple(least), lead, trail + extra, (max(fewest, lead + trail + 1) + extra) * (1 + wraps), wraps)

    def _excess(self, axis: int) -> Iterator[int]:
        """The periods by which each input may be longer than its whole ones."""
        for place in itertools.chain(*self.trace.inputs.values()):
            if step := int(self.steps[axis, place]):
                yield from (-(-int(offsets[place]) // step) for offsets in self.offsets[axis].values())

    def _remainder(self, axis: int, period: int, size: int, trace: Trace, changed: set[int]) -> Axis:
        """The axis, if it had only sizes with this one's remainder."""
        (periods, remainder), steps = divmod(size, period), self.steps[axis]
        reach = Reach(trace.numbers, steps, (steps != 0) | (trace.numbers != self.trace.numbers), self._shared, changed)
        lead = trail = 0
        for (name, view), field in zip(trace.outputs.items(), reach.outputs(trace.graph), strict=True):
            if not isinstance(field, Field) or field.copies > 1 or self._shared[view.shape[field.dim]]:
                raise NotLocal(f"the output '{name}'", f"does not have n{axis + 1} as an axis of its own")
            step, length = int(steps[view.shape[field.dim]]), int(trace.numbers[view.shape[field.dim]])
            lead, trail = max(lead, -(-field.left // step)), max(trail, periods - (length - field.right) // step)
        self.offsets[axis][remainder] = trace.numbers - steps * periods
        least = size - int(reach.spare) * period
        fewest = periods - int(min(reach.spare, reach.spare_apart))
        return Axis(tuple(least * (n == remainder) for n in range(period)), lead, trail, fewest, reach.wraps)


def _failure(error: Exception, when: str) -> Exception:
    if isinstance(error, PinnionError):
        return error
    line = users_line((frame.filename, frame.lineno) for frame in reversed(traceback.extract_tb(error.__traceback__)))
    cause = str(error).strip().partition("\n")[0]
    return PinnionError(
        f"The model fails {when}{line}: {type(error).__name__}: {cause}\nWith export.grid it must run under jax.jit "
        "on large grids of any shape. Correct the declared shape, or give each size, with export.fixed."
    )


def _strides(graph: Graph) -> Iterator[int]:
    views: list[View] = [*graph.outputs]
    for node in all_nodes(graph):
        views += node.operands
        yield from node.eqn.params.get("window_strides", ()) if node.eqn else ()
    yield from (stride for view in views for stride in view.strides)
