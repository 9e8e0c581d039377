"""Entry points with an output row for each input row. The host loops over tiles: in compiled code that is quadratic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from pinnion.runtime._devices.bindings import iree
from pinnion.runtime._devices.device import Device, View
from pinnion.runtime._devices.device_array import DeviceArray
from pinnion.runtime._devices.module import Context
from pinnion.runtime.format.manifest import Entry, Function, from_stored

from . import transfer
from .arguments import Given
from .workers import Workers

State = Mapping[str, View]  # by slot; replaced and never changed, so that a call sees one state throughout
Plan = list[tuple[Function, int, int]]


class Tiles:
    """Runs one "map" entry point."""

    def __init__(self, workers: Workers, entry: Entry) -> None:
        self._workers, self._entry = workers, entry
        self._module, self._device = workers.module, workers.module.device
        self._functions = [f for f in entry.stages[0].functions if self._device.family in f.families]
        # What a call costs, in rows. On a CPU, measured: 4 rows for a network whose largest tile is 256, 256 for 2048.
        largest = self._functions[-1].rows
        self._overhead = largest * min(largest, 2048) // 16384 if self._device.family == "cpu" else largest
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._row: tuple[int, ...] | None = None  # the shape of a row, if `directly` applies
        if self._device.family == "cpu" and len(entry.inputs) == 1 and entry.returns == "array":
            ((name, given),) = entry.inputs.items()
            if np.dtype(given.dtype).kind == "f" and all(f"input/{name}" in f.inputs for f in self._functions):
                self._row = given.shape

    def directly(self, state: State, x: object) -> np.ndarray | None:
        """The commonest call, one NumPy array of floats in and one out, in few steps. None if `x` is anything else.

        For a small network, checking and planning a call in general takes longer than the call itself.
        """
        if type(x) is not np.ndarray or x.dtype.kind != "f":
            return None
        if (plan := self._plans.get(x.shape) or self._remember(x.shape)) is None:
            return None
        module, (function, _, rows) = self._module, plan[0]
        context = module.acquire()
        try:
            if len(plan) > 1:
                ((name, array),) = self._entry.outputs.items()
                result = np.empty(array.full_shape(len(x)), array.dtype)
                self._follow(plan, context, state, dict.fromkeys(self._entry.inputs, x), {name: result})
                return result
            tile = context.prepared.get(function.name)
            if tile is None or tile.state is not state:
                tile = self._prepared(context, function, state)
            staged, result = tile.inputs[0][1], tile.outputs[0][1]
            if rows == function.rows:
                staged[...] = x
            else:
                staged[:rows], result = x, result[:rows]
                _pad(staged, rows)
            context.invoke(tile.function, tile.arguments, tile.results)
            return result.copy()
        finally:
            module.release(context)

    def _remember(self, shape: tuple[int, ...]) -> Plan | None:
        """The plan for an input of this shape, if it is right, and too short to be shared between threads."""
        if not shape or shape[1:] != self._row or not 0 < shape[0] < 2 * self._functions[-1].rows:
            return None
        return self._plans.setdefault(shape, list(self._plan(0, shape[0])))

    def __call__(self, state: State, inputs: Mapping[str, Given], rows: int, outputs: Mapping[str, Given]) -> None:
        """Fill `outputs`, which are all NumPy arrays or all device arrays."""
        on_host = self._device.family == "cpu" and not any(isinstance(a, DeviceArray) for a in outputs.values())
        run = self._run_on_host if on_host else self._run_on_device
        largest = self._functions[-1].rows
        parts = max(1, min(self._workers.threads, rows // largest))
        share = -(-rows // (parts * largest)) * largest
        self._workers.share(
            parts,
            lambda context, part: run(context, state, inputs, outputs, part * share, min(rows, (part + 1) * share)),
        )

    def _plan(self, start: int, stop: int) -> Iterator[tuple[Function, int, int]]:
        """(function, first row, rows) for each call: a tile is padded where that is cheaper than smaller ones."""
        while (left := stop - start) > 0:
            fitting = next((f for f in reversed(self._functions) if f.rows <= left), None)
            covering = next((f for f in self._functions if f.rows >= left), None)
            if fitting and covering:
                smaller = -(-left // fitting.rows) * (fitting.rows + self._overhead)
                function = fitting if smaller < covering.rows + self._overhead else covering
            else:
                function = fitting or self._functions[0]
            yield function, start, min(left, function.rows)
            start += function.rows

    def _prepared(self, context: Context, function: Function, state: State) -> _Prepared:
        tile = context.prepared.get(function.name)
        if tile is None:
            tile = context.prepared[function.name] = _Prepared(self._device, self._entry, function, context)
        if tile.state is not state:
            tile.use(state)
        return tile

    def _run_on_host(
        self,
        context: Context,
        state: State,
        inputs: Mapping[str, Given],
        outputs: Mapping[str, Given],
        start: int,
        stop: int,
    ) -> None:
        self._follow(self._plan(start, stop), context, state, inputs, outputs)

    def _follow(
        self,
        plan: Iterable[tuple[Function, int, int]],
        context: Context,
        state: State,
        inputs: Mapping[str, Given],
        outputs: Mapping[str, Given],
    ) -> None:
        for function, first, count in plan:
            tile = self._prepared(context, function, state)
            for name, staged in tile.fixed:
                staged[...] = inputs[name]
            for name, staged in tile.inputs:
                staged[:count] = inputs[name][first : first + count]  # type: ignore[index]
                if count < function.rows:
                    _pad(staged, count)
            context.invoke(tile.function, tile.arguments, tile.results)
            for name, staged in tile.outputs:
                outputs[name][first : first + count] = staged[:count]  # type: ignore[index]

    def _run_on_device(
        self,
        context: Context,
        state: State,
        inputs: Mapping[str, Given],
        outputs: Mapping[str, Given],
        start: int,
        stop: int,
    ) -> None:
        device, arrays, values = self._device, self._entry.inputs, self._entry.values
        slots = dict(state)
        slots |= {f"input/{k}": transfer.whole(device, a, arrays[k]) for k, a in inputs.items() if not arrays[k].rows}
        for function, first, count in self._plan(start, stop):
            for name, given in inputs.items():
                if arrays[name].rows:
                    slots[f"input/{name}"] = transfer.chunk(device, given, arrays[name], function, first, count)
            names = [slot.removeprefix("value/") for slot in function.outputs]
            storage = [device.allocate(function.rows * values[name].nbytes) for name in names]
            results = context.call(function, [*(slots[slot] for slot in function.inputs), *storage])
            for name, buffer, result in zip(names, storage, results, strict=True):
                array, output = values[name], outputs[name]
                if isinstance(output, DeviceArray):
                    device.copy([(buffer, 0, output._view.get_buffer(), first * array.nbytes, count * array.nbytes)])
                else:
                    stored = device.peek(result, array.stored.full_shape(count), array.stored.dtype)
                    output[first : first + count] = from_stored(stored, array.dtype)


def _pad(tile: np.ndarray, rows: int) -> None:
    """Fills a tile with its first real `rows`: in one piece if they suffice, since NumPy repeats a row slowly."""
    tile[rows:] = tile[: len(tile) - rows] if 2 * rows >= len(tile) else tile[0]


class _Prepared:
    """One function's aligned staging buffers on the CPU, and the argument list that points at them."""

    def __init__(self, device: Device, entry: Entry, function: Function, context: Context) -> None:
        self._slots = (*function.inputs, *function.outputs)
        self._staging: dict[str, object] = {}
        self.inputs: list[tuple[str, np.ndarray]] = []
        self.fixed: list[tuple[str, np.ndarray]] = []
        self.outputs: list[tuple[str, np.ndarray]] = []
        for slot in self._slots:
            space, _, name = slot.partition("/")
            if space != "state":
                is_output = space == "value"
                array = (entry.values if is_output else entry.inputs)[name]
                view, stored = device.empty_mapped(array.stored.full_shape(function.rows), array.stored.dtype)
                self._staging[slot] = view.get_buffer() if is_output else view
                group = self.outputs if is_output else self.inputs if array.rows else self.fixed
                group.append((name, from_stored(stored, array.dtype)))
        self.function = context.function(function)
        self.results = iree.VmVariantList(len(function.outputs))
        self.state: State | None = None

    def use(self, state: State) -> None:
        self.state, self.arguments = state, iree.VmVariantList(len(self._slots))
        for slot in self._slots:
            self.arguments.push_ref(state[slot] if slot in state else self._staging[slot])
