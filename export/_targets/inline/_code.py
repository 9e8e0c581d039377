"""The small language that every printer reads: scalar expressions, flat arrays, assignments and counted loops.

A scalar is a "bool", "int32", "int64", "float32", "float64", or an "index" into an array. Integers wrap, and are signed
where it matters. Equal expressions are one object, so that what they share is computed once.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# What each operation gives for constants. Compilers refuse some constant expressions, such as sqrt(-1.0).
_FOLD: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "min": min,  # of integers
    "limit": lambda x, bound: np.clip(x, -bound, bound),  # of a float32; NaN stays
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": lambda a, b: (a.view(f"u{a.itemsize}") >> b.view(f"u{a.itemsize}")).view(a.dtype),
    "sar": operator.rshift,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "pow": np.power,
    "atan2": np.arctan2,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
}
COMPARISONS = ("lt", "le", "eq", "ne")
LIBRARY = ("pow", "atan2", "fabs", "sqrt", "sin", "cos", "tan")  # left to the language's own maths library
BITS = {"float32": "int32", "float64": "int64", "int32": "float32", "int64": "float64"}

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda a, b: apply(op, a.like(b), a) if swap else apply(op, a, a.like(b))


@dataclass(eq=False, frozen=True, repr=False)
class Expr:
    """One of the operations in `_FOLD`, or "constant", "counter", "load", "select", "convert" or "bitcast"."""

    op: str
    type: str
    args: tuple[Expr, ...] = ()
    data: Any = None  # a constant's bytes, a counter's depth and count, or a load's array and index

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    rem, sar, min, eq, ne = _binary("rem"), _binary("sar"), _binary("min"), _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("fabs", self)

    @property
    def value(self) -> Any:
        """A constant's value, as a NumPy scalar; None for anything else."""
        return np.frombuffer(self.data, _numpy_type(self.type))[0] if self.op == "constant" else None

    def like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.type)

    def to(self, type: str) -> Expr:
        """Converted as C would: the caller sees that a float fits an integer."""
        if type == self.type:
            return self
        if type == "bool":
            return self.ne(0)
        return constant(self.value, type) if self.op == "constant" else _node("convert", type, (self,))

    def bitcast(self) -> Expr:
        """A float's bits as an integer, or the reverse."""
        type = BITS[self.type]
        if self.op == "constant":
            return constant(self.value.view(type), type)
        return self.args[0] if self.op == "bitcast" else _node("bitcast", type, (self,))


def _node(op: str, type: str, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
    return _interned.setdefault((op, type, args, data), Expr(op, type, args, data))


def _numpy_type(type: str) -> str:
    return "int64" if type == "index" else type


def constant(value: Any, type: str) -> Expr:
    with np.errstate(all="ignore"):
        return _node("constant", type, data=np.asarray(value).astype(_numpy_type(type)).tobytes())


def apply(op: str, *args: Expr) -> Expr:
    type = "bool" if op in COMPARISONS else args[0].type
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(_FOLD[op](*(arg.value for arg in args)), type)
    return _node(op, type, args)


def select(condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    """Both sides are computed, so neither may trap."""
    typed = yes if isinstance(yes, Expr) else no
    assert isinstance(typed, Expr)
    yes, no = typed.like(yes), typed.like(no)
    if condition.op == "constant":
        return yes if condition.value else no
    if typed.type == "bool":
        return (condition & yes) | (~condition & no)
    return _node("select", typed.type, (condition, yes, no))


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Everything that the roots need, each once and after its arguments."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


@dataclass(frozen=True)
class Index:
    """`offset` plus a sum of terms (factor, expression, its largest value), where no expression is negative."""

    offset: int = 0
    terms: tuple[tuple[int, Expr, int], ...] = ()

    @staticmethod
    def of(value: Expr, largest: int) -> Index:
        if value.op == "constant" or largest == 0:
            return Index(int(value.value or 0))
        return Index(0, ((1, value.to("index"), largest),))

    @staticmethod
    def recognise(value: Expr) -> Index | None:
        """An integer that follows from the loop counters alone, such as the step of a scan."""
        if value.op == "counter":
            return Index.of(value, value.data[1] - 1)
        if value.op == "constant" and value.type in ("int32", "int64", "index"):
            return Index(int(value.value))
        if value.op == "select":  # JAX's test for a negative index
            test = value.args[0]
            known = test.op == "lt" and test.args[1].value == 0 and Index.recognise(test.args[0])
            return Index.recognise(value.args[2]) if known and known.within(2**31) else None
        if value.op not in ("convert", "add", "sub") or "float" in value.type:
            return None
        parts = [part for arg in value.args if (part := Index.recognise(arg))]
        if len(parts) < len(value.args):
            return None
        return parts[0] if value.op == "convert" else parts[0] + parts[1] * (1 if value.op == "add" else -1)

    def __add__(self, other: Index | int) -> Index:
        other = Index(other) if isinstance(other, int) else other
        return Index(self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, scale: int) -> Index:
        return Index(self.offset * scale, tuple((factor * scale, *rest) for factor, *rest in self.terms))  # type: ignore[misc]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Of an index that is not negative."""
        whole = tuple((factor // divisor, e, top) for factor, e, top in self.terms if factor % divisor == 0)
        rest = Index(self.offset % divisor, tuple(term for term in self.terms if term[0] % divisor))
        if rest.within(divisor):
            return Index(self.offset // divisor, whole), rest
        value = self.expr()
        return Index.of(value / divisor, self._bound(max) // divisor), Index.of(value.rem(divisor), divisor - 1)

    def within(self, size: int) -> bool:
        return self._bound(min) >= 0 and self._bound(max) < size

    def _bound(self, pick: Callable[[int, int], int]) -> int:
        return self.offset + sum(pick(0, factor * top) for factor, _, top in self.terms)

    def expr(self) -> Expr:
        total = constant(self.offset, "index")
        for factor, term, _ in self.terms:
            part = term if abs(factor) == 1 else abs(factor) * term
            total = total - part if factor < 0 else part if total.value == 0 else total + part
        return total


@dataclass(eq=False)
class Array:
    """An argument (which has a name), a table of constants (which has values), or else space on the stack."""

    dtype: str
    size: int
    name: str = ""
    values: np.ndarray | None = None

    @property
    def on_stack(self) -> bool:
        return not self.name and self.values is None

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def __getitem__(self, index: Index) -> Expr:
        """An element. An integer narrower than 32 bits is widened as if it had a sign."""
        type = scalar_type(self.dtype)
        if self.values is not None and not index.terms:
            return constant(self.values[index.offset], type)
        return _node("load", type, (index.expr(),), (self, index))


def scalar_type(dtype: str) -> str:
    """The scalar that holds an element of `dtype`."""
    return dtype if "int" not in dtype else "int64" if dtype.endswith("64") else "int32"


@dataclass(frozen=True)
class Assign:
    """Compute all the values, and then store each in its place (a "load" expression)."""

    places: tuple[Expr, ...]
    values: tuple[Expr, ...]

    def needs(self) -> list[Expr]:
        return [*self.values, *(place.args[0] for place in self.places)]


@dataclass(frozen=True)
class Loop:
    counter: Expr
    count: int
    body: list[Statement]


Statement = Assign | Loop


class Writer:
    """Collects statements."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._depth = 0

    def assign(self, places: Sequence[Expr], values: Sequence[Expr]) -> None:
        self.statements.append(Assign(tuple(places), tuple(values)))

    def loop(self, count: int) -> Iterator[Index]:
        """`for i in writer.loop(n)` puts what its body writes into a loop."""
        if count <= 1:
            yield from map(Index, range(count))
            return
        outer, loop = self.statements, Loop(_node("counter", "index", data=(self._depth, count)), count, [])
        outer.append(loop)
        self.statements, self._depth = loop.body, self._depth + 1
        yield Index.of(loop.counter, count - 1)
        self.statements, self._depth = outer, self._depth - 1

    def nest(self, shape: Sequence[int]) -> Iterator[tuple[Index, ...]]:
        """Loops over every axis, the last innermost."""
        if not shape:
            yield ()
            return
        for first in self.loop(shape[0]):
            for rest in self.nest(shape[1:]):
                yield (first, *rest)


def assignments(statements: Iterable[Statement]) -> Iterator[Assign]:
    return itertools.chain.from_iterable([s] if isinstance(s, Assign) else assignments(s.body) for s in statements)


def operations(statements: Iterable[Statement]) -> int:
    """How many scalar operations the statements run."""
    return sum(
        s.count * operations(s.body)
        if isinstance(s, Loop)
        else 1 + sum(e.type != "index" and e.op not in ("constant", "load") for e in nodes(s.values))
        for s in statements
    )
