"""Wraps the `inline` target's LLVM function as a Numba function.

Arguments are copied to and from the stack, so any layout and precision will do, and outputs may overlap inputs. LLVM
removes the copies that are not needed.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pinnion.runtime.format.manifest import Array, Entry
from pinnion.runtime.support.errors import PinnionError

_LONGEST_TUPLE = 1000  # Numba's limit


def function(model: str, entry: Entry, code: str, weights: np.ndarray) -> Any:
    inputs, outputs = ([_Row(*item) for item in rows.items()] for rows in (entry.inputs, entry.outputs))
    symbol = f"pinnion_{hashlib.sha256(code.encode()).hexdigest()[:32]}"

    @functools.cache
    def library(codegen: Any) -> Any:
        made, module = codegen.create_library(symbol), binding.parse_assembly(code)
        module.get_function("row").name = symbol
        module.triple, module.data_layout = binding.get_process_triple(), str(codegen.target_data)
        made.add_llvm_module(module)
        return made

    @intrinsic
    def call(typing_context: Any, given: Any) -> Any:
        if len(given) not in (len(inputs), len(inputs) + len(outputs)):
            raise PinnionError(
                f"The kernel of '{model}' takes its inputs ({', '.join(entry.inputs)}), and then either an array for "
                f"each output ({', '.join(entry.outputs)}) or none. It was given {len(given)} arguments."
            )
        for k, (row, kind) in enumerate(zip(inputs + outputs, given, strict=False)):
            row.accept(kind, written=k >= len(inputs))
        kinds = [] if len(given) > len(inputs) else [row.returned() for row in outputs]
        result = types.none if not kinds else kinds[0] if len(kinds) == 1 else types.Tuple(kinds)

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            code = _Code(context, builder)
            passed = list(zip(given, cgutils.unpack_tuple(builder, packed[0]), strict=True))
            spaces = [code.space(row) for row in inputs + outputs]
            for row, (kind, value) in zip(inputs + outputs, passed, strict=False):
                code.check_shape(row, kind, value)
            for row, space, (kind, value) in zip(inputs, spaces, passed, strict=False):
                code.copy_in(row, space, kind, value)
            pointers = [code.address(weights), *(builder.bitcast(space, cgutils.voidptr_t) for space in spaces)]
            context.active_code_library.add_linking_library(library(context.codegen()))
            declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(cgutils.get_or_insert_function(builder.module, declared, symbol), pointers)
            filled = list(zip(outputs, spaces[len(inputs) :], strict=True))
            if kinds:
                values = [code.value(row, space) for row, space in filled]
                return values[0] if len(values) == 1 else context.make_tuple(builder, result, values)
            for (row, space), (kind, value) in zip(filled, passed[len(inputs) :], strict=True):
                code.copy_out(row, space, kind, value)
            return context.get_dummy_value()

        return result(given), generate

    def kernel(*arguments: Any) -> Any:
        return call(arguments)

    return numba.njit(kernel, forceinline=True, nogil=True)


@dataclass(frozen=True)
class _Row:
    """One row of an input or an output."""

    name: str
    array: Array

    @property
    def size(self) -> int:
        return math.prod(self.array.shape)

    @property
    def element(self) -> Any:
        return numba.from_dtype(np.dtype(self.array.dtype))

    def refusal(self, given: str) -> str:
        return (
            f"The kernel's '{self.name}' is {Array(self.array.shape, self.array.dtype)}, but it was given {given}. "
            f"Pass one row: an array of that shape, or its {self.size} numbers in a line."
        )

    def accept(self, kind: Any, written: bool) -> None:
        if isinstance(kind, types.Array):
            elements, fits = [kind.dtype], kind.ndim in (1, len(self.array.shape))
        else:
            elements = list(kind) if isinstance(kind, types.BaseTuple) else [kind]
            fits = len(elements) == self.size
        if written and not (isinstance(kind, types.Array) and kind.mutable):
            raise PinnionError(
                f"The kernel cannot write '{self.name}' into {kind}. Pass a writable array, or leave the outputs out "
                "to have them returned."
            )
        if not fits or not all(isinstance(element, types.Number | types.Boolean) for element in elements):
            raise PinnionError(self.refusal(str(kind)))
        for element in elements:
            source, target = (self.array.dtype, str(types.unliteral(element)))[:: 1 if written else -1]
            if not np.can_cast(source, target, "same_kind"):
                raise PinnionError(
                    f"The kernel's '{self.name}' would lose its meaning from {source} to {target}. Convert it."
                )

    def returned(self) -> Any:
        if self.size > _LONGEST_TUPLE:
            raise PinnionError(f"The kernel's '{self.name}' is too large to return. Pass an array for each output.")
        return self.element if self.size == 1 else types.UniTuple(self.element, self.size)


@dataclass(frozen=True)
class _Code:
    """Writes the instructions around a call."""

    context: Any
    builder: Any

    def address(self, array: np.ndarray) -> Any:
        """Numba will not cache code that holds a dynamic address, so that global has to outlive optimisation."""
        load = self.context.add_dynamic_addr(self.builder, array.ctypes.data, "pinnion's weights")
        load.operands[0].linkage, load.operands[0].global_constant = "weak_odr", True
        return load

    def space(self, row: _Row) -> Any:
        return cgutils.alloca_once(self.builder, self.context.get_data_type(row.element), max(row.size, 1))

    def check_shape(self, row: _Row, kind: Any, value: Any) -> None:
        if not isinstance(kind, types.Array):
            return
        found = cgutils.unpack_tuple(
            self.builder, self.context.make_array(kind)(self.context, self.builder, value).shape
        )
        for length, expected in zip(found, _shape(row, kind), strict=True):
            with cgutils.if_unlikely(self.builder, self.builder.icmp_signed("!=", length, length.type(expected))):
                self.context.call_conv.return_user_exc(self.builder, PinnionError, (row.refusal("another shape"),))

    def copy_in(self, row: _Row, space: Any, kind: Any, value: Any) -> None:
        if isinstance(kind, types.Array):
            for ours, theirs in self._pairs(row, space, kind, value):
                self._store(self._load(kind.dtype, theirs), kind.dtype, row.element, ours)
            return
        is_tuple = isinstance(kind, types.BaseTuple)
        items = zip(kind, cgutils.unpack_tuple(self.builder, value), strict=True) if is_tuple else [(kind, value)]
        for k, (element, item) in enumerate(items):
            self._store(item, element, row.element, cgutils.gep(self.builder, space, k))

    def copy_out(self, row: _Row, space: Any, kind: Any, value: Any) -> None:
        for ours, theirs in self._pairs(row, space, kind, value):
            self._store(self._load(row.element, ours), row.element, kind.dtype, theirs)

    def value(self, row: _Row, space: Any) -> Any:
        items = [self._load(row.element, cgutils.gep(self.builder, space, k)) for k in range(row.size)]
        return items[0] if row.size == 1 else self.context.make_tuple(self.builder, row.returned(), items)

    def _pairs(self, row: _Row, space: Any, kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        """Inside a loop over the row: the element's address on the stack, and in the caller's array."""
        builder, shape = self.builder, _shape(row, kind)
        array = self.context.make_array(kind)(self.context, builder, value)
        with cgutils.for_range(builder, cgutils.intp_t(row.size)) as loop:
            steps = [cgutils.intp_t(max(math.prod(shape[axis + 1 :]), 1)) for axis in range(len(shape))]
            lengths = [cgutils.intp_t(max(length, 1)) for length in shape]
            position = [builder.urem(builder.udiv(loop.index, s), n) for s, n in zip(steps, lengths, strict=True)]
            yield (
                builder.gep(space, [loop.index]),
                cgutils.get_item_pointer(self.context, builder, kind, array, position),
            )

    def _load(self, element: Any, address: Any) -> Any:
        return self.context.unpack_value(self.builder, element, address, align=1)

    def _store(self, value: Any, source: Any, target: Any, address: Any) -> None:
        converted = self.context.cast(self.builder, value, source, target)
        self.context.pack_value(self.builder, target, converted, address, align=1)


def _shape(row: _Row, kind: Any) -> tuple[int, ...]:
    return row.array.shape if kind.ndim == len(row.array.shape) else (row.size,)
