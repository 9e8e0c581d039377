"""A routine as C that is also C++, CUDA and HIP. Integers are held unsigned, because signed ones may not wrap."""

from __future__ import annotations

from typing import Any

import numpy as np

from pinnion.export._targets.identifiers import Scope
from pinnion.export._targets.inline._code import COMPARISONS, LIBRARY, Array, Expr
from pinnion.export._targets.inline._routine import Routine

from .source import ATOM, LOOSE, Source, Text, bracket, infix, rows

_SCALARS = {"bool": "int", "index": "int", "int32": "uint32_t", "int64": "uint64_t"}
_SYMBOLS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"shl": "<<", "shr": ">>", "sar": ">>", "div": "/", "rem": "%"}
_RESERVED = [name + suffix for name in (*LIBRARY, "fmod") for suffix in ("", "f")] + ["math_errhandling"]


def element_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, f"{dtype}_t")


def literal(value: Any, type: str) -> str:
    if type in _SCALARS:
        bits = {"int32": 32, "int64": 64}.get(type)
        if bits is None:
            return str(int(value))
        return (str(value) if 0 <= value < 4096 else hex(int(value) % 2**bits)) + ("u" if bits == 32 else "ull")
    if np.isfinite(value):
        return str(value) + "f" * (type == "float32")
    return (
        ("-" if value < 0 else "")
        + ("(double)" if type == "float64" else "")
        + ("NAN" if np.isnan(value) else "INFINITY")
    )


def initialiser(values: np.ndarray) -> list[str]:
    return rows([literal(value, values.dtype.name) for value in values] or ["0"], 112)


class C(Source):
    continuation = ""

    def __init__(self, routine: Routine, prefix: str) -> None:
        self._helper = f"{prefix}_inline_"
        helpers = [
            f"{name}_{type}"
            for name in ("select", "as", "min", "limit")
            for type in ("float32", "float64", "int32", "int64")
        ]
        super().__init__(routine, Scope([*_RESERVED, *(self._helper + name for name in helpers)]))

    def declared(self, array: Array) -> str:
        """The element type of a table or a local array."""
        return _SCALARS.get(array.dtype) or element_type(array.dtype)

    def literal(self, value: Any, type: str) -> Text:
        text = literal(value, type)
        return text, LOOSE if text[0] in "-(" else ATOM

    def element(self, array: Array, index: str) -> str:
        return f"{self.names[array]}[{index}]"

    def load(self, array: Array, element: str) -> Text:
        if array.name and "int" in array.dtype:
            return f"(uint{64 if array.dtype.endswith('64') else 32}_t){element}", ATOM
        return element, ATOM

    def expression(self, node: Expr, *args: Text) -> Text:
        signed = node.op == "div" and node.type in ("int32", "int64")
        return self.operation(node, *args) if signed else super().expression(node, *args)

    def operation(self, node: Expr, *args: Text) -> Text:
        op, type, source = node.op, node.type, node.args[-1].type
        listed = ", ".join(text for text, _ in args)
        if op in ("select", "bitcast", "min", "limit"):
            return f"{self._helper}{'as' if op == 'bitcast' else op}_{type}({listed})", ATOM
        if op in LIBRARY or (op == "rem" and "float" in type):
            return f"{op.replace('rem', 'fmod')}{'f' * (type == 'float32')}({listed})", ATOM
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "!" if type == "bool" else "~") + bracket(args[0]), LOOSE
        if source in ("int32", "int64") and op in ("lt", "le", "sar", "div", "rem", "convert"):
            args = tuple((f"({source}_t){bracket(arg)}", ATOM) for arg in args)
        if op == "convert":
            through = f"({type}_t)" if "float" in source and "int" in type else ""
            return f"({_SCALARS.get(type) or element_type(type)}){through}{bracket(args[0])}", ATOM
        if op in COMPARISONS:
            return infix(_SYMBOLS[op], *args)
        text = f"{bracket(args[0])} {_SYMBOLS[op]} {bracket(args[1])}"
        return (f"({_SCALARS[type]})({text})", ATOM) if op in ("sar", "div", "rem") else (text, LOOSE)

    def define(self, name: str, type: str, value: str) -> str:
        return f"const {_SCALARS.get(type) or element_type(type)} {name} = {value};"

    def store(self, array: Array, element: str, value: str) -> str:
        narrowed = array.name and "int" in array.dtype
        return f"{element} = ({element_type(array.dtype)})({value});" if narrowed else f"{element} = {value};"

    def loop(self, counter: str, count: int) -> tuple[str, str]:
        hint = f"{self._helper.upper()}ROLLED " * (not self.routine.small)
        return f"{hint}for (int {counter} = 0; {counter} < {count}; ++{counter}) {{", "}"
