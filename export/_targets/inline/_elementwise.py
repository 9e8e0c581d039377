"""StableHLO's elementwise operations on one element.

An unsigned integer is held as the signed one with the same bits, and a narrow integer is held in 32 bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from . import _maths
from ._code import Expr, apply, constant, scalar_type, select
from ._graph import NotCovered, Op

_Rule = Callable[..., Expr]

_FLOAT: dict[str, _Rule] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": Expr.rem,
    "negate": operator.neg,
    "abs": operator.abs,
    "sign": lambda x: select(abs(x) > 0, _maths.copysign(1, x), x),
    "is_finite": lambda x: abs(x) <= float(np.finfo(x.type).max),
    "floor": _maths.floor,
    "ceil": lambda x: -_maths.floor(-x),
    "round_nearest_even": _maths.round_to_even,
    "round_nearest_afz": _maths.round_away,
    "tanh": _maths.tanh,
    "logistic": _maths.logistic,
    "exponential": _maths.exp,
    "exponential_minus_one": _maths.expm1,
    "log": _maths.log,
    "log_plus_one": _maths.log1p,
    "exp2": _maths.exp2,
    "log2": _maths.log2,
    "cbrt": _maths.cbrt,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sqrt": functools.partial(apply, "sqrt"),
    "power": functools.partial(apply, "pow"),
    "sine": functools.partial(apply, "sin"),
    "cosine": functools.partial(apply, "cos"),
    "tan": functools.partial(apply, "tan"),
    "atan2": functools.partial(apply, "atan2"),
}
_BITWISE: dict[str, _Rule] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_BOOL = _BITWISE | {"add": operator.or_, "maximum": operator.or_, "multiply": operator.and_, "minimum": operator.and_}
_INTEGER: dict[str, _Rule] = _BITWISE | {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": lambda x: 0 - x,
    "abs": lambda x: select(x < 0, 0 - x, x),
    "sign": lambda x: select(x < 0, -1, x.min(1)),
}
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")

NAMES = {*_FLOAT, *_BOOL, *_INTEGER, *_SHIFTS, "compare", "select", "clamp", "convert", "bitcast_convert"}


def evaluate(op: Op, *args: Expr) -> Expr:
    name, dtype, result = op.name, op.operands[-1].dtype, op.results[0].dtype
    rules = _BOOL if dtype == "bool" else _FLOAT if "float" in dtype else _INTEGER
    if name in rules:
        return wrap(rules[name](*args), result)
    if name == "select":
        return select(*args)
    if name == "compare":
        return _compare(op, dtype, *args)
    if name in ("maximum", "minimum"):
        return _extreme(name == "maximum", dtype, *args)
    if name == "clamp":
        return _extreme(False, dtype, _extreme(True, dtype, args[1], args[0]), args[2])
    if name == "convert":
        return convert(args[0], dtype, result)
    if name == "bitcast_convert" and np.dtype(dtype).itemsize == np.dtype(result).itemsize:
        return wrap(args[0], result) if args[0].type == scalar_type(result) else args[0].bitcast()
    if name in _SHIFTS:
        return wrap(_shift(name, dtype, *args), dtype)
    if name in ("divide", "remainder") and dtype != "uint64":
        return wrap(_divide(name, dtype, *args), dtype)
    raise NotCovered(f"the operation '{name}' on {dtype}")


def wrap(x: Expr, dtype: str) -> Expr:
    """The low bits of `x`, as a `dtype` integer."""
    if "int" not in dtype or (spare := 32 - np.iinfo(dtype).bits) <= 0:
        return x
    return x & np.iinfo(dtype).max if dtype.startswith("u") else (x << spare).sar(spare)


def convert(x: Expr, source: str, target: str) -> Expr:
    type = scalar_type(target)
    if source == target or "bool" in (source, target):
        return x.to(type)
    if "float" in source and "int" in target:
        return _saturate(x, target)
    if source == "uint64" and "float" in target:
        return ((x >> 32).to("float64") * 2.0**32 + (x & 0xFFFFFFFF).to("float64")).to(type)
    if source == "uint32" and type != "int32":
        x = x.to("int64") & 0xFFFFFFFF
    return wrap(x.to(type), target)


def _saturate(x: Expr, dtype: str) -> Expr:
    """A float as an integer: the nearest limit when it is out of range, and 0 for NaN."""
    if dtype == "uint64":
        high = x >= 2.0**63
        low = _saturate(select(high, x - 2.0**63, select(x > 0, x, 0)), "int64")
        return select(high, low | -(2**63), low)
    info, type = np.iinfo(dtype), "int64" if dtype == "uint32" else scalar_type(dtype)
    above = float(info.max + 1)
    fits = select(x < float(info.min), float(info.min), select(x < above, x, 0))
    return select(x >= above, info.max, fits.to(type)).to(scalar_type(dtype))


def _ordered(x: Expr, dtype: str) -> Expr:
    """`x` in a form whose signed order is the order of `dtype`."""
    if dtype == "bool":
        return x.to("int32")
    return x ^ np.iinfo(x.type).min if dtype in ("uint32", "uint64") else x


def _compare(op: Op, dtype: str, a: Expr, b: Expr) -> Expr:
    if op.attributes.get("compare_type") == "TOTALORDER":
        a, b = (select(x < 0, x ^ np.iinfo(x.type).max, x) for x in (a.bitcast(), b.bitcast()))
    rules: dict[str, _Rule] = {"EQ": Expr.eq, "NE": Expr.ne}
    rules |= {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
    return rules[op.attributes["comparison_direction"]](_ordered(a, dtype), _ordered(b, dtype))


def _extreme(largest: bool, dtype: str, a: Expr, b: Expr) -> Expr:
    """The larger or smaller of two numbers, or NaN if either is."""
    if a.op == "constant":
        a, b = b, a
    left, right = _ordered(a, dtype), _ordered(b, dtype)
    take_b = left < right if largest else right < left
    if "float" in dtype and (b.op != "constant" or np.isnan(b.value)):
        take_b |= b.ne(b)
    return select(take_b, b, a)


def _shift(name: str, dtype: str, x: Expr, count: Expr) -> Expr:
    bits = np.iinfo(dtype).bits
    in_range = (count >= 0) & (count < bits)
    count = select(in_range, count, bits - 1)
    if name == "shift_right_arithmetic":
        return wrap(x, f"int{bits}").sar(count)
    return select(in_range, x << count if name == "shift_left" else wrap(x, f"uint{bits}") >> count, 0)


def _divide(name: str, dtype: str, a: Expr, b: Expr) -> Expr:
    """With XLA's answers where the processor would trap: x / 0 = -1, x % 0 = x, and the least integer / -1 wraps."""
    type = a.type
    if dtype == "uint32":
        a, b = convert(a, dtype, "int64"), convert(b, dtype, "int64")
    safe = select(b.eq(0) | b.eq(-1), 1, b)
    if name == "remainder":
        return select(b.eq(0), a, a.rem(safe)).to(type)
    return select(b.eq(0), constant(-1, a.type), select(b.eq(-1), 0 - a, a / safe)).to(type)
