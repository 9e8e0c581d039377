"""Integrals in equations, as means over a unit cube that a quadrature rule takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.special import roots_legendre

from pinnion.runtime import PinnionError

NODES = sp.symbols("_node:3", real=True)  # the cube's coordinates


class Mean(sp.Function):
    """The mean of a real expression over the `NODES`."""

    is_real, is_number = True, False

    @classmethod
    def eval(cls, inner: sp.Expr) -> sp.Expr | None:
        return None if inner.has(*NODES) or inner.has(sp.Dummy) else inner

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        return Mean(self.args[0].diff(symbol))


class Clip(sp.Function):
    """Its first argument, held between the others. SymPy's Min and Max would leave deltas in a second derivative."""

    is_real = True

    @classmethod
    def eval(cls, value: sp.Expr, low: sp.Expr, high: sp.Expr) -> sp.Expr | None:
        return min(max(value, low), high) if all(each.is_number for each in (value, low, high)) else None

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        value, low, high = self.args
        return sp.Piecewise(
            (int(argindex == 2), value < low), (int(argindex == 3), value > high), (int(argindex == 1), True)
        )


class Rule(NamedTuple):
    """Gauss's, along each axis. A `graded` one gathers at the ends, where it makes a square root smooth."""

    size: int
    graded: bool = False

    def finer(self) -> Rule:
        return Rule(self.size * 3 // 2 + 1, self.graded)

    def on(self, axes: int) -> tuple[np.ndarray, np.ndarray]:
        """Its nodes (axes, nodes), and their weights."""
        nodes, weights = roots_legendre(self.size)
        nodes, weights = (nodes + 1) / 2, weights / 2
        if self.graded:
            nodes, weights = np.sin(np.pi / 2 * nodes) ** 2, weights * np.pi / 2 * np.sin(np.pi * nodes)
        grid = np.stack(np.meshgrid(*[nodes] * axes, indexing="ij")).reshape(axes, -1)
        return grid, functools.reduce(np.multiply.outer, [weights] * axes).ravel()


DENSE = {1: Rule(2048, graded=True), 2: Rule(96, graded=True), 3: Rule(24)}  # to judge the others by
# To try in turn, by how deep the integrals are.
RULES = {
    1: (Rule(32), Rule(48, graded=True), Rule(64), Rule(128), Rule(128, graded=True)),
    2: (Rule(16), Rule(24), Rule(24, graded=True)),
    3: (Rule(8), Rule(10)),
}


def depth(whole: sp.Basic) -> int:
    return max((1 + NODES.index(node) for node in whole.free_symbols & set(NODES)), default=0)


def as_mean(
    written: sp.Integral, inner: sp.Expr, limits: list[sp.Tuple], constants: Collection[str], is_complex: bool
) -> sp.Expr:
    """The integral of `inner` over `limits`, the innermost first. Both are in real symbols."""
    if any(len(limit) != 3 or limit.has(sp.oo, -sp.oo) for limit in limits):
        raise PinnionError(f"{written} needs two finite limits for each variable, as in sp.Integral(u(s), (s, 0, 1)).")
    if inner.has(Mean) or len(limits) > len(NODES):
        raise PinnionError(
            f"{written} holds another integral, or has over three variables. Write it as one integral over up to "
            "three, or make the inner one a field with an equation of its own."
        )
    if inner.has(sp.DiracDelta):
        raise PinnionError(f"{written} holds a DiracDelta. Write the value that it picks out in its place.")
    terms = [inner]
    for node, (variable, low, high) in zip(NODES, limits, strict=False):
        terms = [
            length * term.xreplace({variable: start + (end - start) * node})
            for term in terms
            for start, end, length in _smooth_spans(term, variable, low, high, constants)
        ]
    parts = [term.as_real_imag() if is_complex else (term, sp.S.Zero) for term in terms]
    return sp.Add(*(Mean(real) + sp.I * Mean(imaginary) for real, imaginary in parts))


def _smooth_spans(
    inner: sp.Expr, variable: sp.Symbol, low: sp.Expr, high: sp.Expr, constants: Collection[str]
) -> list[tuple[sp.Expr, sp.Expr, sp.Expr]]:
    """The interval, cut wherever the integrand switches at a place that is linear in the variable."""
    levels = [test.lhs - test.rhs for test in inner.atoms(sp.core.relational.Relational)]
    levels += [each.args[0] for each in inner.atoms(sp.Abs, sp.Heaviside, sp.sign)]
    levels += [a - b for each in inner.atoms(sp.Min, sp.Max) for a, b in itertools.combinations(each.args, 2)]
    roots = {
        sp.expand(-level.xreplace({variable: 0}) / slope)
        for level in levels
        if level.is_polynomial(variable) and (slope := level.diff(variable)).is_number and slope != 0
        if not (level.has(*NODES) or level.atoms(sp.Function) or set(map(str, level.free_symbols)) & set(constants))
    }
    if not (roots := roots - {low, high}):
        return [(low, high, high - low)]
    ends = [Clip(low, -sp.oo, high), Clip(high, low, sp.oo)]
    for root in sorted(roots, key=sp.default_sort_key):  # sorted into place, since the order may vary between points
        ends = [ends[0], *(Clip(root, a, b) for a, b in itertools.pairwise(ends)), ends[-1]]
    sign = sp.Piecewise((1, high >= low), (-1, True))
    return [(a, b, sign * (b - a)) for a, b in itertools.pairwise(ends) if a != b]
