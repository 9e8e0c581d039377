"""From a StableHLO function to loops and assignments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from . import _elementwise, _fusion, _products, _views
from ._code import Expr, Index, Writer, select
from ._graph import NotCovered, Op, Region, Value
from ._tensor import Position, Stored, Tensor, clamped, copy, literal, padded, write


def lower(writer: Writer, function: Region, arguments: Sequence[Tensor], outputs: Sequence[Stored]) -> None:
    for result, output in zip(_Lowering(writer).run(function, arguments), outputs, strict=True):
        copy(writer, result, output)


class _Lowering:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.tensors: dict[Value, Tensor] = {}
        self.spare: set[Value] = set()  # values with an array of their own and one use, which may overwrite it
        self.rules: dict[str, Callable[..., Sequence[Tensor]]] = {
            "constant": lambda op: [literal(op.attributes["value"])],
            "dot_general": lambda *args: [_products.dot_general(writer, *args)],
            "convolution": lambda *args: [_products.convolution(writer, *args)],
            "concatenate": self._concatenate,
            "dynamic_update_slice": self._dynamic_update_slice,
            "scatter": self._scatter,
            "reduce": self._reduce,
            "reduce_window": self._reduce_window,
            "while": self._while,
            "case": self._case,
        }

    def run(self, block: Region, arguments: Sequence[Tensor], owned: Sequence[Value] = ()) -> list[Tensor]:
        """Write a block's code, and give its results. It may overwrite the arrays of the `owned` arguments."""
        plan = _fusion.plan(block)
        self.tensors.update(zip(block.arguments, arguments, strict=True))
        self.spare.update(value for value in owned if plan.uses[value] == 1)
        for op in plan.ops:
            operands = [self.tensors[value] for value in op.operands]
            if op.name in self.rules:
                results = self.rules[op.name](op, *operands)
            else:
                view = _without_an_array(op, operands)
                results = [copy(self.writer, view) if op.results[0] in plan.stored else view]
            for value, tensor in zip(op.results, results, strict=True):
                self.tensors[value] = tensor
                if isinstance(tensor, Stored) and tensor.array.on_stack and plan.uses[value] == 1:
                    self.spare.add(value)
        return [self.tensors[value] for value in block.results]

    def _combine(self, op: Op, targets: Sequence[Stored], position: Position, values: Sequence[Expr]) -> list[Expr]:
        """What a reduction's body makes of the elements at `position` and `values`."""
        (body,) = op.regions
        scalars = [*(target.at(position) for target in targets), *values]
        arguments = [Tensor.scalar(x, value.dtype) for x, value in zip(scalars, body.arguments, strict=True)]
        return [result.at(()) for result in self.run(body, arguments)]

    def _writable(self, value: Value) -> Stored:
        tensor = self.tensors[value]
        return tensor if value in self.spare and isinstance(tensor, Stored) else copy(self.writer, tensor)

    def _concatenate(self, op: Op, *parts: Tensor) -> list[Stored]:
        result, axis, start = _new(op.results[0]), op.attributes["dimension"], 0
        for part in parts:
            copy(self.writer, part, result, tuple(Index(start * (k == axis)) for k in range(len(part.shape))))
            start += part.shape[axis]
        return [result]

    def _dynamic_update_slice(self, op: Op, x: Tensor, update: Tensor, *starts: Tensor) -> list[Stored]:
        return [copy(self.writer, update, self._writable(op.operands[0]), _views.corner(starts, x.shape, update.shape))]

    def _scatter(self, op: Op, *operands: Tensor) -> list[Stored]:
        numbers, count = op.attributes["scatter_dimension_numbers"], len(op.results)
        results = [self._writable(value) for value in op.operands[:count]]
        shape, indices, updates = results[0].shape, operands[count], operands[count + 1 :]
        dropped = numbers.inserted_window_dims + numbers.input_batching_dims
        window = dict(zip((k for k in range(len(shape)) if k not in dropped), numbers.update_window_dims, strict=True))
        scattered = numbers.scattered_dims_to_operand_dims
        for position in self.writer.nest(updates[0].shape):
            batch = [index for axis, index in enumerate(position) if axis not in numbers.update_window_dims]
            target = [position[window[axis]] if axis in window else Index() for axis in range(len(shape))]
            for axis, other in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
                target[axis] = batch[other - (other > numbers.index_vector_dim)]
            inside = []
            starts = _views.start_vector(indices, batch, numbers.index_vector_dim, len(scattered))
            for axis, start in zip(scattered, starts, strict=True):
                largest = shape[axis] - (updates[0].shape[window[axis]] if axis in window else 1)
                inside.append((start >= 0) & (start <= largest))
                target[axis] += clamped(start, indices.dtype, largest)
            place = tuple(target)
            values = self._combine(op, results, place, [update.at(position) for update in updates])
            if inside:  # a window that does not fit is dropped
                fits = functools.reduce(operator.and_, inside)
                values = [select(fits, value, old.at(place)) for value, old in zip(values, results, strict=True)]
            write(self.writer, results, place, values)
        return results

    def _reduce(self, op: Op, *operands: Tensor) -> list[Stored]:
        results, axes = [_new(value) for value in op.results], op.attributes["dimensions"]
        inputs, initial = operands[: len(results)], operands[len(results) :]
        for position in self.writer.nest(results[0].shape):
            write(self.writer, results, position, [x.at(()) for x in initial])
        for position in self.writer.nest(inputs[0].shape):
            place = tuple(index for axis, index in enumerate(position) if axis not in axes)
            write(self.writer, results, place, self._combine(op, results, place, [x.at(position) for x in inputs]))
        return results

    def _reduce_window(self, op: Op, *operands: Tensor) -> list[Stored]:
        results, window = [_new(value) for value in op.results], op.attributes["window_dimensions"]
        initial = [x.at(()) for x in operands[len(results) :]]
        names = ("window_strides", "window_dilations", "base_dilations")
        strides, dilations, steps = (op.attributes.get(name, (1,) * len(window)) for name in names)
        low = op.attributes["padding"][:, 0].tolist() if "padding" in op.attributes else [0] * len(window)
        inputs = [padded(x, fill, low, steps) for x, fill in zip(operands, initial, strict=False)]
        for place in self.writer.nest(results[0].shape):
            write(self.writer, results, place, initial)
            for offsets in self.writer.nest(window):
                position = tuple(i * s + k * d for i, s, k, d in zip(place, strides, offsets, dilations, strict=True))
                write(self.writer, results, place, self._combine(op, results, place, [at(position) for at in inputs]))
        return results

    def _while(self, op: Op, *initial: Tensor) -> list[Tensor]:
        body = op.regions[1]
        counter, start, stop = self._trip_count(op)
        carried = {k: self._writable(value) for k, value in enumerate(op.operands) if k != counter}

        def values(count: Index) -> list[Tensor]:
            number = Tensor.scalar(count.expr().to(initial[counter].at(()).type), initial[counter].dtype)
            return [carried.get(k, number) for k in range(len(initial))]

        for step in self.writer.loop(max(stop - start, 0)):
            results = self.run(body, values(step + start), [body.arguments[k] for k in carried])
            # Every result is computed before any carried value is overwritten.
            ready = {k: results[k] for k in carried if results[k] is not carried[k]}
            for k, result in ready.items():
                if not isinstance(result, Stored) or result in carried.values():
                    ready[k] = copy(self.writer, result)
            for k, result in ready.items():
                copy(self.writer, result, carried[k])
        return values(Index(max(start, stop)))

    def _trip_count(self, op: Op) -> tuple[int, int, int]:
        """Which value of a loop counts up by one, from what, and to what."""
        condition, body = op.regions

        def known(value: Value) -> int | None:
            if value.shape or "int" not in value.dtype:
                return None
            if value.source and value.source.name == "constant":
                return int(value.source.attributes["value"])
            number = self.tensors[value].at(()).value if value in self.tensors else None
            return None if number is None else int(number)

        test = condition.results[0].source
        if test and test.attributes.get("comparison_direction") == "LT" and test.operands[0] in condition.arguments:
            k = condition.arguments.index(test.operands[0])
            step, start, stop = body.results[k].source, known(op.operands[k]), known(test.operands[1])
            counts = step and step.name == "add" and step.operands[0] is body.arguments[k] and known(step.operands[1])
            if counts == 1 and start is not None and stop is not None:
                return k, start, stop
        raise NotCovered("a 'while' loop whose length is not fixed (lax.scan and lax.fori_loop are covered)")

    def _case(self, op: Op, choice: Tensor) -> list[Stored]:
        """Every branch is computed, as under `vmap`. A choice out of range takes the last."""
        results = [copy(self.writer, tensor) for tensor in self.run(op.regions[-1], ())]
        for k, branch in enumerate(op.regions[:-1]):
            for result, tensor in zip(results, self.run(branch, ()), strict=True):
                for position in self.writer.nest(result.shape):
                    value = select(choice.at(()).eq(k), tensor.at(position), result.at(position))
                    write(self.writer, [result], position, [value])
        return results


def _new(value: Value) -> Stored:
    return Stored.new(value.shape, value.dtype)


def _without_an_array(op: Op, operands: Sequence[Tensor]) -> Tensor:
    if op.name not in _views.RULES and op.name not in _elementwise.NAMES:
        raise NotCovered(f"the operation '{op.attributes.get('call_target_name', op.name)}'")
    (result,) = op.results
    if op.name in _views.RULES:
        flat = operands[0].flat if op.name == "reshape" else None
        return Tensor(result.shape, result.dtype, _views.RULES[op.name](op, *operands), flat)

    def at(position: Position) -> Expr:
        return _elementwise.evaluate(op, *[x.at(position if x.shape else ()) for x in operands])

    return Tensor(result.shape, result.dtype, at)
