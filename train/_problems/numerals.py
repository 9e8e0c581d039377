"""The numbers in a problem's terms, set apart from their form, so that one compiled step serves for other numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun

from .lambdas import compiled
from .regions import NUMBERS, Constants

_ARITHMETIC = ("add", "div", "mul", "sub")


class Numerals(list[float]):
    """Those kept while a problem is being made become its `numbers`. Any kept later are compiled in."""

    def keep(self, values: Sequence[float]) -> Callable[[Constants], list[Any] | None]:
        """Gives a function that reads them from the constants, or gives None if those do not hold them."""
        places = range(len(self), len(self) + len(values))
        self.extend(values)

        def read(constants: Constants) -> list[Any] | None:
            held = constants.get(NUMBERS, ())
            return [held[at] for at in places] if 0 < places.stop <= len(held) else None

        return read

    def compiled(self, symbols: Sequence[sp.Symbol], parts: Sequence[sp.Expr]) -> Callable[..., list[Any]]:
        """A function of `numpy` or `jax.numpy`, the constants, and a value for each of the `symbols`."""
        form, numbers = in_symbols(parts)
        read = self.keep(list(numbers.values()))
        as_written, as_form = compiled(symbols, parts), compiled([*symbols, *numbers], form)

        def evaluate(xp: ModuleType, constants: Constants, *given: Any) -> list[Any]:
            return as_written(xp)(*given) if (held := read(constants)) is None else as_form(xp)(*given, *held)

        return evaluate


def in_symbols(parts: Sequence[sp.Expr]) -> tuple[list[sp.Expr], dict[sp.Symbol, float]]:
    """Each term gets a factor and each part a constant, since SymPy leaves out a factor of 1 and a term of 0."""
    found: dict[sp.Symbol, float] = {}

    def symbol(number: sp.Expr) -> sp.Expr:
        if not (number.is_real and (value := number.evalf(20)).is_Number):
            return number
        found[new := sp.Dummy("number", real=True)] = float(value)
        return new

    def total(whole: sp.Expr, with_constant: bool = False) -> sp.Expr:
        held = whole.free_symbols
        constant, rest = whole.as_independent(*held, as_Add=True)
        terms = [term.as_independent(*held, as_Add=False) for term in sp.Add.make_args(rest) if term != 0]
        terms.sort(key=lambda term: sp.default_sort_key(term[1]))
        shift = symbol(constant) if with_constant or constant != 0 else sp.S.Zero
        return sp.Add(shift, *(symbol(factor) * within(term) for factor, term in terms))

    def within(node: sp.Expr) -> sp.Expr:
        if node.is_Add or node.is_Mul:
            return total(node) if node.is_Add else sp.Mul(*map(within, node.args))
        if node.is_Pow and node.exp.is_number:
            return within(node.base) ** node.exp
        is_plain = node.is_Function and len(node.args) == 1 and isinstance(node.args[0], sp.Expr)
        return node.func(total(node.args[0])) if is_plain else node

    return [total(part, True) if part.free_symbols else part for part in parts], found


def with_numerals(fn: Callable[..., Any], example: Sequence[Any], numerals: Numerals) -> Callable[..., Any]:
    """`fn`, which gives one array, with the constants as a first argument. It reads its own numbers from those."""
    with jax.enable_x64():
        first = [float(literal.val) for literal in _opened(fn, example)[1]]
    read = numerals.keep(first)

    def run(constants: Constants, *arguments: Any) -> Any:
        if (numbers := read(constants)) is None:
            return fn(*arguments)
        opened, literals = _opened(fn, arguments)
        pairs = zip(literals, first, strict=False)
        if len(literals) != len(first) or any(np.ptp(np.array([x.val, y], x.aval.dtype)) for x, y in pairs):
            return fn(*arguments)  # it has changed since
        held = [jnp.asarray(number, x.aval.dtype) for number, x in zip(numbers, literals, strict=True)]
        return jaxpr_as_fun(opened)(*held, *jax.tree.leaves(arguments))[0]

    return run


def _opened(fn: Callable[..., Any], arguments: Sequence[Any]) -> tuple[ClosedJaxpr, list[Any]]:
    """Its jaxpr, with the finite reals of its sums and products as the first arguments."""
    closed = jax.make_jaxpr(lambda *given: fn(*given))(*arguments)  # never from JAX's cache: a global may have changed
    found: dict[Var, Literal] = {}

    def opened(atom: Any) -> Any:
        if not (atom.aval.dtype.kind == "f" and isinstance(atom, Literal) and np.isfinite(atom.val)):
            return atom
        found[new := Var(atom.aval.update(weak_type=False))] = atom
        return new

    equations = [
        each.replace(invars=[*map(opened, each.invars)]) if each.primitive.name in _ARITHMETIC else each
        for each in closed.jaxpr.eqns
    ]
    jaxpr = closed.jaxpr.replace(eqns=equations, invars=[*found, *closed.jaxpr.invars])
    return ClosedJaxpr(jaxpr, closed.consts), list(found.values())
