"""Entry points with an output row for each input row. The host loops over tiles: in compiled code that is quadratic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pinnion.runtime._devices.bindings import iree
from pinnion.runtime._devices.device_array import DeviceArray
from pinnion.runtime._devices.hal_module import HalContext
from pinnion.runtime._devices.interface import ALIGNMENT, Context, Device, Memory
from pinnion.runtime.format.manifest import Entry, Function, from_stored
from pinnion.runtime.format.slots import input_slot, parse_slot, value_slot

from . import transfer
from .arguments import Given
from .workers import Workers

State = Mapping[str, Memory]  # by slot; replaced and never changed, so that a call sees one state throughout
Plan = list[tuple[Function, int, int]]

_HOST_BYTES = 1 << 23  # of the host's rows in one launch, which bounds the device memory that they take
_DEVICE_BYTES = 1 << 30  # of device rows in one launch, so that a kernel's 32-bit offsets hold


class Tiles:
    """Runs one "map" entry point."""

    def __init__(self, workers: Workers, entry: Entry) -> None:
        self._workers, self._entry = workers, entry
        self._module, self._device = workers.module, workers.module.device
        self._functions = self._module.functions(entry.stages[0])
        self._any_rows = self._module.takes_any_rows(self._functions[0])
        self._row_bytes = max(1, sum(a.nbytes for a in (*entry.inputs.values(), *entry.values.values()) if a.rows))
        # What a call costs, in rows. On a CPU, measured: 4 rows for a network whose largest tile is 256, 256 for 2048.
        largest = self._functions[-1].rows
        self._overhead = largest * min(largest, 2048) // 16384 if self._device.is_cpu else largest
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._packing = entry.packing if self._device.is_cpu else None
        self._packed: tuple[State | None, State] = None, {}
        self._row: tuple[int, ...] | None = None  # the shape of a row, if `directly` applies
        self._one_launch: tuple[Any, ...] | None = None  # what `_launch` needs, if it applies
        if len(entry.inputs) == 1 and entry.returns == "array":
            ((name, given),), ((key, result),) = entry.inputs.items(), entry.outputs.items()
            if self._any_rows:
                dtypes = np.dtype(given.dtype), np.dtype(result.dtype)
                self._one_launch = input_slot(name), value_slot(key), given.shape, result.shape, *dtypes, result
            takes_it = all(input_slot(name) in f.inputs for f in self._functions)
            if self._device.is_cpu and np.dtype(given.dtype).kind == "f" and takes_it:
                self._row = given.shape

    def directly(self, state: State, x: object) -> Given | None:
        """The commonest call, one array in and one out, in few steps. None if `x` is anything else.

        For a small network, checking and planning a call in general takes longer than the call itself.
        """
        if type(x) is not np.ndarray or x.dtype.kind != "f":
            return self._launch(state, x) if type(x) is DeviceArray else None
        if (plan := self._plans.get(x.shape) or self._remember(x.shape)) is None:
            return None
        module, (function, _, rows) = self._module, plan[0]
        context: Any = module.acquire()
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

    def _launch(self, state: State, x: DeviceArray) -> DeviceArray | None:
        device, module = self._device, self._module
        if self._one_launch is None or x._device is not device or not x.shape:
            return None
        slot, output, row, result_row, dtype, result_dtype, result = self._one_launch
        rows = x.shape[0]
        if x.shape[1:] != row or x.dtype != dtype or not 0 < rows * self._row_bytes <= _DEVICE_BYTES:
            return None
        with device.lock:
            memory = device.allocate(result, rows)
            module.acquire().call(self._filling(rows), {**state, slot: x._memory}, (rows, 0), {output: memory})
        return DeviceArray(device, memory, (rows, *result_row), result_dtype)

    def _filling(self, rows: int) -> Function:
        """The largest tile that still keeps the whole device busy, or else the smallest."""
        for function in self._functions[:0:-1]:
            if self._module.fills(function, rows):
                return function
        return self._functions[0]

    def _remember(self, shape: tuple[int, ...]) -> Plan | None:
        """The plan for an input of this shape, if it is right, and too short to be shared between threads."""
        if not shape or shape[1:] != self._row or not 0 < shape[0] < 2 * self._functions[-1].rows:
            return None
        return self._plans.setdefault(shape, list(self._plan(0, shape[0])))

    def __call__(self, state: State, inputs: Mapping[str, Given], rows: int, outputs: Mapping[str, Given]) -> None:
        """Fill `outputs`, which are all NumPy arrays or all device arrays."""
        on_host = self._device.is_cpu and not any(isinstance(a, DeviceArray) for a in outputs.values())
        run: Any = self._run_on_host if on_host else self._run_on_device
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

    def _prepared(self, context: HalContext, function: Function, state: State) -> _Prepared:
        tile = context.prepared.get(function.name)
        if tile is None:
            tile = context.prepared[function.name] = _Prepared(self._device, self._entry, function, context)
        if tile.state is not state:
            tile.use(state, self._with_packed(context, state))
        return tile

    def _with_packed(self, context: Context, state: State) -> State:
        """All tiles and threads share the packed weights of the latest state."""
        if self._packing is None:
            return state
        of, slots = self._packed
        if of is not state:
            slots = {**state, **context.call(self._packing.functions[0], state, (0, 1))}
            self._packed = state, slots
        return slots

    def _run_on_host(
        self,
        context: HalContext,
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
        context: HalContext,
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
        slots = dict(self._with_packed(context, state))
        slots |= {input_slot(k): transfer.whole(device, a, arrays[k]) for k, a in inputs.items() if not arrays[k].rows}
        plan = (
            self._launches(stop, [*inputs.values(), *outputs.values()]) if self._any_rows else self._plan(start, stop)
        )
        for function, first, count in plan:
            for name, given in inputs.items():
                if arrays[name].rows and self._any_rows:
                    slots[input_slot(name)] = transfer.unpadded(device, given, arrays[name], first, count)
                elif arrays[name].rows:
                    slots[input_slot(name)] = transfer.chunk(device, given, arrays[name], function, first, count)
            written = count if self._any_rows else function.rows
            into, apart = {}, []  # a result goes straight to its place, or else is copied there
            for slot in function.outputs:
                array, output = values[name := parse_slot(slot).name], outputs[name]
                fits = isinstance(output, DeviceArray) and written == count
                into[slot] = device.part(output._memory, first * array.nbytes) if fits else None  # type: ignore[union-attr]
                if into[slot] is None:
                    into[slot] = device.allocate(array, written)
                    apart.append((into[slot], array, output))
            context.call(function, slots, (count, 0), into)
            for memory, array, output in apart:
                if isinstance(output, DeviceArray):
                    device.copy(memory, 0, output._memory, first * array.nbytes, count * array.nbytes)
                else:
                    stored = device.peek(memory, array.stored.full_shape(count), array.stored.dtype)
                    output[first : first + count] = from_stored(stored, array.dtype)

    def _launches(self, rows: int, arrays: Iterable[Given]) -> Plan:
        """The plan for functions that take any number of rows."""
        on_host = any(isinstance(a, np.ndarray) and a.shape[:1] == (rows,) for a in arrays)
        most = max(1, (_HOST_BYTES if on_host else _DEVICE_BYTES) // (self._row_bytes * ALIGNMENT)) * ALIGNMENT
        return [(self._filling(count := min(most, rows - first)), first, count) for first in range(0, rows, most)]


def _pad(tile: np.ndarray, rows: int) -> None:
    """Fills a tile with its first real `rows`: in one piece if they suffice, since NumPy repeats a row slowly."""
    tile[rows:] = tile[: len(tile) - rows] if 2 * rows >= len(tile) else tile[0]


class _Prepared:
    """One function's aligned staging buffers on the CPU, and the argument list that points at them."""

    def __init__(self, device: Device, entry: Entry, function: Function, context: HalContext) -> None:
        self._slots = (*function.inputs, *function.outputs)
        self._staging: dict[str, object] = {}
        self.inputs: list[tuple[str, np.ndarray]] = []
        self.fixed: list[tuple[str, np.ndarray]] = []
        self.outputs: list[tuple[str, np.ndarray]] = []
        for slot in self._slots:
            space, name = parse_slot(slot)
            is_output = slot in function.outputs
            if is_output or space == "input":
                array = (entry.values if is_output else entry.inputs)[name]
                view = device.allocate(array, function.rows)
                stored = device.peek(view, array.stored.full_shape(function.rows), array.stored.dtype)
                self._staging[slot] = view.get_buffer() if is_output else view
                group = self.outputs if is_output else self.inputs if array.rows else self.fixed
                group.append((name, from_stored(stored, array.dtype)))
        self.function = context.function(function)
        self.results = iree.VmVariantList(len(function.outputs))
        self.state: State | None = None

    def use(self, state: State, slots: State) -> None:
        self.state, self.arguments = state, iree.VmVariantList(len(self._slots))
        for slot in self._slots:
            self.arguments.push_ref(slots[slot] if slot in slots else self._staging[slot])
