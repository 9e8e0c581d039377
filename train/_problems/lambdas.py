"""From SymPy expressions to functions of arrays, in as few channels of the network as will do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import sympy as sp

from .coefficients import Known
from .derivatives import closure
from .regions import Operator, derivative


def compiled(symbols: Sequence[sp.Symbol], parts: Sequence[sp.Expr]) -> Callable[[ModuleType], Callable[..., Any]]:
    # SymPy prints 15 digits of a float64, and would hand JAX whole numbers that overflow its integers.
    exact = [
        part.xreplace({n: sp.Float(n, 20) for n in part.atoms(sp.Number) if n.is_Float or 2**31 <= abs(n) < sp.oo})
        for part in parts
    ]
    # It orders terms by their symbols' names. Those of its own dummies would depend on what it had done before.
    names = {symbol: sp.Symbol(f"_a{at:05}", **symbol.assumptions0) for at, symbol in enumerate(symbols)}
    exact = [part.xreplace(names) for part in exact]
    own = {type(use).__name__: use.evaluate for part in parts for use in part.atoms(Known)}

    @functools.cache
    def function(xp: ModuleType) -> Callable[..., Any]:
        functions = own | {"_total": functools.partial(xp.sum, axis=0), "Clip": xp.clip}
        modules = [functions, "scipy" if xp is np else "jax"]
        return sp.lambdify([names[symbol] for symbol in symbols], exact, modules, cse=True, docstring_limit=0)

    return function


Atoms = dict[sp.Symbol, tuple[int, Operator, int]]  # site, operator, output


def channels(atoms: Atoms) -> int:
    """How many channels the network must carry."""
    operators = {operator for _, operator, _ in atoms.values()}
    return len(_below(operators) | operators)


def _below(operators: set[Operator]) -> set[Operator]:
    indices = {index for operator in operators for index, _ in operator}
    return {derivative(lower) for index in indices for lower in closure([index]) if lower != index}


def gather_sums(parts: Sequence[sp.Expr], atoms: Atoms) -> tuple[list[sp.Expr], Atoms]:
    """Replace top derivatives that appear only in a fixed combination, such as a Laplacian, by that combination."""
    below = _below({operator for _, operator, _ in atoms.values()})
    top = [symbol for symbol, (_, operator, _) in atoms.items() if operator not in below]
    atoms, gathered = dict(atoms), []
    for part in parts:
        slopes = {symbol: part.diff(symbol) for symbol in top if part.has(symbol)}
        linear = [symbol for symbol, slope in slopes.items() if slope != 0 and not slope.has(*top)]
        while linear:
            lead = linear[0]
            site, _, output = atoms[lead]
            ratios = {s: sp.factor_terms(slopes[s] / slopes[lead]) for s in linear if atoms[s][::2] == (site, output)}
            joined = {s: float(ratio) for s, ratio in ratios.items() if ratio.is_number and ratio.is_real} | {lead: 1.0}
            linear = [symbol for symbol in linear if symbol not in joined]
            if len(joined) > 1:
                total = sp.Dummy("sum", real=True)
                atoms[total] = (site, tuple(sorted((atoms[s][1][0][0], c) for s, c in joined.items())), output)
                part = part.xreplace(dict.fromkeys(joined, sp.S.Zero) | {lead: total})
        gathered.append(part)
    return gathered, {symbol: atom for symbol, atom in atoms.items() if any(part.has(symbol) for part in gathered)}
