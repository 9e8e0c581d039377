"""A routine as LLVM IR, which Numba links into the loop that calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pinnion.export._targets.inline._code import COMPARISONS, LIBRARY, Array, Assign, Expr, Statement, nodes
from pinnion.export._targets.inline._routine import Routine

_TYPES = {"bool": "i1", "index": "i64", "float32": "float", "float64": "double"}
_INTEGER = {"div": "sdiv", "rem": "srem", "shr": "lshr", "sar": "ashr"}
_ORDERED = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_SIGNED = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}


def _type(dtype: str) -> str:
    return _TYPES.get(dtype) or f"i{np.iinfo(dtype).bits}"


def _literal(value: Any, type: str) -> str:
    return f"0x{int(np.float64(value).view(np.uint64)):016X}" if "float" in type else str(int(value))


def module(routine: Routine) -> str:
    """A module with one function, `row`, whose arguments are pointers as in C."""
    return _Function(routine).text


class _Function:
    def __init__(self, routine: Routine) -> None:
        self._space = routine.space
        self._lines: list[str] = []
        self._globals: dict[str, None] = {}
        self._counters: dict[Expr, str] = {}
        arguments = [routine.weights, *(argument.array for argument in routine.arguments)]
        self._names = {array: f"%argument{k}" for k, array in enumerate(arguments)}
        for k, array in enumerate(routine.reads()):
            if array.values is not None:
                self._names[array], type = f"@table{k}", _type(array.dtype)
                values = ", ".join(f"{type} {_literal(value, array.dtype)}" for value in array.values)
                self._globals[f"@table{k} = private constant [{array.size} x {type}] [{values}]"] = None
        for array in routine.locals:
            self._names[array] = self._value(f"alloca [{array.size} x {_type(array.dtype)}], align 32")
        self._block(routine.statements, "entry")
        parameters = ", ".join(f"ptr noalias {self._names[array]}" for array in arguments)
        start = f"define void @row({parameters}) nounwind{' alwaysinline' * routine.small} {{"
        self.text = "\n".join([*self._globals, start, "entry:", *self._lines, "  ret void", "}", ""])

    def _value(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def _block(self, statements: Sequence[Statement], label: str) -> str:
        """Gives the label of the basic block that the statements end in."""
        for statement in statements:
            if isinstance(statement, Assign):
                self._assign(statement)
                continue
            loop = f"loop{len(self._lines)}"
            self._lines += [f"  br label %{loop}", f"{loop}:"]
            counter = self._value(f"phi i64 [0, %{label}], [%{loop}.next, %{loop}.again]")
            self._counters[statement.counter] = counter
            self._block(statement.body, loop)
            self._lines += [f"  br label %{loop}.again", f"{loop}.again:", f"  %{loop}.next = add nsw i64 {counter}, 1"]
            more = self._value(f"icmp slt i64 %{loop}.next, {statement.count}")
            label = f"{loop}.done"
            self._lines += [f"  br i1 {more}, label %{loop}, label %{label}", f"{label}:"]
        return label

    def _assign(self, assign: Assign) -> None:
        values: dict[Expr, str] = {}
        for node in nodes(assign.needs()):
            values[node] = self._expression(node, *(values[arg] for arg in node.args))
        for place, value in zip(assign.places, assign.values, strict=True):
            address, stored = self._address(place, values[place.args[0]])
            self._lines.append(
                f"  store {_type(stored)} {self._convert(values[value], value.type, stored)}, ptr {address}"
            )

    def _address(self, load: Expr, index: str) -> tuple[str, str]:
        array: Array = self._space.get(load.data[0], load.data[0])
        return self._value(
            f"getelementptr inbounds {_type(array.dtype)}, ptr {self._names[array]}, i64 {index}"
        ), array.dtype

    def _convert(self, value: str, source: str, target: str) -> str:
        if _type(source) == _type(target):
            return value
        before, after = (np.dtype(dtype.replace("index", "int64")) for dtype in (source, target))
        if after.kind == "f":
            grows = "fpext" if after.itemsize > before.itemsize else "fptrunc"
            name = {"f": grows, "b": "uitofp"}.get(before.kind, "sitofp")
        else:
            grows = "sext" if after.itemsize > before.itemsize else "trunc"
            name = {"f": "fptosi", "b": "zext"}.get(before.kind, grows)
        return self._value(f"{name} {_type(source)} {value} to {_type(target)}")

    def _expression(self, node: Expr, *args: str) -> str:
        op = node.op
        if op == "constant":
            return _literal(node.value, node.type)
        if op == "counter":
            return self._counters[node]
        if op == "load":
            address, stored = self._address(node, args[0])
            return self._convert(self._value(f"load {_type(stored)}, ptr {address}"), stored, node.type)
        source = node.args[-1].type
        if op == "convert":
            return self._convert(args[0], source, node.type)
        type, real, listed = _type(source), "float" in source, ", ".join(args)
        if op == "bitcast":
            return self._value(f"bitcast {type} {args[0]} to {_type(node.type)}")
        if op == "select":
            return self._value(f"select i1 {args[0]}, {type} {args[1]}, {type} {args[2]}")
        if op in COMPARISONS:
            return self._value(
                f"fcmp {_ORDERED[op]} {type} {listed}" if real else f"icmp {_SIGNED[op]} {type} {listed}"
            )
        if op in LIBRARY or op == "min":
            callee = f"llvm.smin.{type}" if op == "min" else op + "f" * (type == "float")
            self._globals[f"declare {type} @{callee}({', '.join([type] * len(args))}) nounwind readnone willreturn"] = (
                None
            )
            return self._value(f"call {type} @{callee}({', '.join(f'{type} {arg}' for arg in args)})")
        if op == "limit":
            value = args[0]
            for test, bound in (("ogt", args[1]), ("olt", self._value(f"fneg float {args[1]}"))):
                value = self._value(
                    f"select i1 {self._value(f'fcmp {test} float {value}, {bound}')}, float {bound}, float {value}"
                )
            return value
        if op == "not":
            return self._value(f"xor {type} {args[0]}, -1")
        if real:
            return self._value(f"f{op} contract {type} {listed}")
        exact = " nsw" if source == "index" and op in ("add", "mul") else ""
        return self._value(f"{_INTEGER.get(op, op)}{exact} {type} {listed}")
