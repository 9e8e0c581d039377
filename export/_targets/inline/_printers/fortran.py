"""A routine as Fortran 2008."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from pinnion.export._targets.identifiers import Scope
from pinnion.export._targets.inline._code import COMPARISONS, Array, Expr
from pinnion.export._targets.inline._routine import Routine

from .source import ATOM, LOOSE, Source, Text, bracket, infix, rows

_SYMBOLS = {"lt": "<", "le": "<=", "eq": "==", "ne": "/=", "xor": ".neqv."}
_CALLS = {"and": "iand", "or": "ior", "xor": "ieor", "not": "not", "shl": "shiftl", "shr": "shiftr", "sar": "shifta"}
_CALLS |= {"rem": "mod", "fabs": "abs"} | {name: name for name in ("min", "sqrt", "sin", "cos", "tan", "atan2")}
_KINDS = {"float32": "sp", "float64": "dp", "int8": "int8", "int16": "int16", "int32": "int32", "int64": "int64"}
_NAMED = [f"{name}_{kind}" for name in ("inf", "minus_inf", "nan", "select", "limit") for kind in ("sp", "dp")]
_RESERVED = [
    *_CALLS.values(),
    *_KINDS.values(),
    *_NAMED,
    "int",
    "sign",
    "both",
    "either",
    "least_int32",
    "least_int64",
    "real32",
    "real64",
]


def element_type(dtype: str) -> str:
    """Fortran has no unsigned integers: the signed ones of the same size hold their bits."""
    if dtype in ("bool", "index"):
        return "logical" if dtype == "bool" else "integer"
    return f"{'real' if 'float' in dtype else 'integer'}({_KINDS[dtype.removeprefix('u')]})"


def literal(value: Any, type: str) -> str:
    """What has no literal form has a name, which the template defines."""
    if type in ("bool", "index"):
        return str(value) if type == "index" else ".true." if value else ".false."
    if "int" in type:
        return f"least_{type}" if value == np.iinfo(type).min else f"{value}_{type}"
    word = str(value) if np.isfinite(value) else str(value).replace("-", "minus_")
    return f"{word}_{_KINDS[type]}"


def data(name: str, values: np.ndarray, first: int) -> Iterator[str]:
    """DATA statements, which take an array of any size in pieces. `first` is its lower bound."""
    for start in range(0, values.size, 256):
        piece = values[start : start + 256]
        lines = rows((literal(value, values.dtype.name) for value in piece), 112)
        yield (
            f"data {name}({first + start}:{first + start + piece.size - 1}) / &\n    " + ", &\n    ".join(lines) + " /"
        )


class Fortran(Source):
    continuation = " &"

    def __init__(self, routine: Routine, name: str) -> None:
        self.temporaries: defaultdict[str, list[str]] = defaultdict(list)
        self.helpers: set[str] = set()  # the template's functions that it calls
        self.scalars = {argument.array for argument in routine.arguments if not argument.type.shape}
        # Tables belong to the module, so no other procedure's may have the same name.
        super().__init__(
            routine,
            Scope([*_RESERVED, name, name.rpartition("_eval")[0] + "_inline"]),
            "jacobian_table" if name.endswith("jacobian") else "table",
        )

    def literal(self, value: Any, type: str) -> Text:
        text = literal(value, type)
        return text, LOOSE if text[0] == "-" else ATOM

    def element(self, array: Array, index: str) -> str:
        return self.names[array] if array in self.scalars else f"{self.names[array]}({index})"

    def load(self, array: Array, element: str) -> Text:
        return (f"int({element}, int32)" if _narrow(array) else element), ATOM

    def operation(self, node: Expr, *args: Text) -> Text:
        op, type, source = node.op, node.type, node.args[0].type
        listed = ", ".join(text for text, _ in args)
        if op in ("select", "limit") and "float" in type:
            self.helpers.add(helper := f"{op}_{_KINDS[type]}")
            return f"{helper}({listed})", ATOM
        if op == "select":
            return f"merge({args[1][0]}, {args[2][0]}, {args[0][0]})", ATOM
        if op == "bitcast":
            return f"transfer({listed}, {literal(np.zeros((), type), type)})", ATOM
        if op == "convert":
            number = f"merge(1, 0, {listed})" if source == "bool" else listed
            kind = "" if type == "index" else f", {_KINDS[type]}"
            return f"{'real' if 'float' in type else 'int'}({number}{kind})", ATOM
        if op == "pow":
            return f"{bracket(args[0])} ** {bracket(args[1])}", LOOSE
        if op == "neg" or (op == "not" and type == "bool"):
            return ("-" if op == "neg" else ".not. ") + bracket(args[0]), LOOSE
        if op in ("and", "or") and type == "bool":
            self.helpers.add(helper := "both" if op == "and" else "either")
            return f"{helper}({listed})", ATOM
        if op in COMPARISONS or type == "bool":
            return infix(_SYMBOLS[op], *args)
        return f"{_CALLS[op]}({listed})", ATOM

    def define(self, name: str, type: str, value: str) -> str:
        self.temporaries[element_type(type)].append(name)
        return f"{name} = {value}"

    def store(self, array: Array, element: str, value: str) -> str:
        return (
            f"{element} = int({value}, {array.dtype.removeprefix('u')})" if _narrow(array) else f"{element} = {value}"
        )

    def loop(self, counter: str, count: int) -> tuple[str, str]:
        return f"do {counter} = 0, {count - 1}", "end do"


def _narrow(array: Array) -> bool:
    return np.dtype(array.dtype).itemsize < 4
