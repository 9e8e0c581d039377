"""The conditions that join a field's pieces across an interface.

A field that is smooth on each side has derivatives that hold deltas at the interface: ∂u is its regular part plus
n [u] δ, where [u] is the jump. In an equation the deltas of each order must cancel, and those are the conditions.
"""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy as sp
from sympy.core.function import AppliedUndef

from pinnion.runtime import PinnionError

from .domain import On
from .symbolic import SWITCHES, Jet, Translator, field_uses, level_of

_EXPLICIT = "Keep the flux whole inside sp.Derivative, as in sp.Derivative(k * u(x).diff(x), x)"


def factors(whole: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """Each outermost derivative along coordinates, and each delta, with what multiplies it."""
    atoms = sorted(whole.atoms(sp.Derivative, sp.DiracDelta, sp.Subs, sp.Integral), key=sp.default_sort_key)
    dummies = {atom: sp.Dummy(real=True) for atom in atoms}
    flat, back = whole.xreplace(dummies), {dummy: atom for atom, dummy in dummies.items()}
    for atom, dummy in dummies.items():
        is_derivative = isinstance(atom, sp.Derivative) and all(variable.is_Symbol for variable in atom.variables)
        if flat.has(dummy) and (is_derivative or isinstance(atom, sp.DiracDelta)):
            yield atom, flat.diff(dummy).xreplace(back)


def leading_terms(whole: sp.Expr, along: Callable[[sp.Derivative], bool] = bool) -> list[tuple[sp.Derivative, sp.Expr]]:
    """Of the `factors` that are derivatives of a field and pass a test, each field's highest."""
    found = [(atom, c) for atom, c in factors(whole) if atom.is_Derivative and isinstance(atom.expr, AppliedUndef)]
    found = [(atom, c) for atom, c in found if along(atom)]
    return [
        (a, c) for a, c in found if all(b.derivative_count <= a.derivative_count for b, _ in found if b.expr == a.expr)
    ]


def in_divergence_form(
    translator: Translator, whole: sp.Expr, name: str, jumps: Callable[[sp.Piecewise, sp.Expr], bool]
) -> sp.Expr:
    """SymPy has already turned (k u')' into k u'' for a Piecewise k. This turns it back, where k `jumps` at a level."""
    for atom, coefficient in (highest := leading_terms(whole)):
        along = translator.axes_of(sp.Tuple(*atom.variables))
        crossed = [
            (piecewise, level)
            for piecewise in coefficient.atoms(sp.Piecewise)
            for level in map(level_of, piecewise.atoms(*SWITCHES))
            if atom.derivative_count > 1 and translator.axes_of(level) & along and jumps(piecewise, level)
        ]
        if not crossed:
            continue
        own = [f for f in sp.Mul.make_args(sp.factor_terms(coefficient)) if f.has(*(each for each, _ in crossed))]
        # In u_tt = c² u_xx, or in m(t) u_tt, the coefficient most likely never was inside.
        is_wave = any(other.expr == atom.expr and not c.has(sp.Piecewise) for other, c in highest)
        if (
            is_wave
            or {str(each) for each in atom.variables} <= {"t", "time"}
            or any(field_uses(level) for _, level in crossed)
        ):
            warnings.warn(
                f"{name} has a coefficient that may jump before {atom}. It is taken as written, so the slope is "
                f"continuous, and not the flux. Was the coefficient inside a derivative? {_EXPLICIT}.",
                stacklevel=4,
            )
            continue
        is_shared = any(
            other.expr != atom.expr and set(other.variables) & set(atom.variables) and c.has(*(k for k, _ in crossed))
            for other, c in highest
        )
        if len(own) > 1 or len(along) > 1 or atom.derivative_count % 2 or coefficient.has(sp.Derivative) or is_shared:
            raise PinnionError(
                f"{name} has a coefficient that jumps before {atom}, and SymPy has not kept which part of it was "
                f"inside a derivative, so the flux is not known. {_EXPLICIT}."
            )
        half = atom.variables[0], atom.derivative_count // 2
        flux = coefficient * sp.Derivative(atom.expr, half)
        whole += sp.Derivative(flux, half) - flux.diff(half)
    return whole


def warn_of_materials(equations: Mapping[str, tuple[On, sp.Expr]]) -> None:
    """If equations in different regions give the same high derivative different coefficients."""
    for (name, (on, whole)), (other_name, (other_on, other)) in itertools.combinations(equations.items(), 2):
        ours, theirs = dict(leading_terms(whole)), dict(leading_terms(other))
        differ = [atom for atom in ours if atom.derivative_count > 1 and theirs.get(atom, ours[atom]) != ours[atom]]
        if differ and (on.name, on.where) != (other_on.name, other_on.where):
            warnings.warn(
                f"{name} and {other_name} give {differ[0]} other coefficients in other regions. The slope will be "
                "continuous between them, and not the flux. For two materials write one equation, whose coefficient is "
                "sp.Piecewise((k1, train.inside(name)), (k2, True)).",
                stacklevel=3,
            )
            return


def interface_levels(translator: Translator, whole: sp.Expr, name: str) -> dict[sp.Expr, bool]:
    """Those of its deltas, and of the jumps that it differentiates; each with whether it is a delta's."""
    found = {
        level: False
        for derivative in whole.atoms(sp.Derivative)
        for level in map(level_of, derivative.expr.atoms(*SWITCHES))
        if translator.axes_of(level) & translator.axes_of(sp.Tuple(*derivative.variables))
    }
    for atom, coefficient in factors(whole):
        if isinstance(atom, sp.DiracDelta) and coefficient.has(sp.DiracDelta):
            raise PinnionError(
                f"{name} has a product of deltas. At a point source in several coordinates the solution has no bound. "
                "Cut a small train.Ball out around it and give the flux there, or spread it as a narrow Gaussian."
            )
    found |= {level_of(delta): True for delta in whole.atoms(sp.DiracDelta)}
    return {level: found[level] for level in sorted(found, key=sp.default_sort_key)}


@dataclass(frozen=True)
class Crossing:
    """Where one piece meets another."""

    translator: Translator
    minus: int
    plus: int
    normal: Sequence[sp.Expr]  # from `minus` to `plus`, for each coordinate

    def conditions(self, whole: sp.Expr, name: str) -> list[sp.Expr]:
        """What must vanish, for the equation `whole` to hold across it."""
        deltas = [delta for delta in whole.atoms(sp.DiracDelta) if self._switches(delta)]
        for atom, coefficient in leading_terms(whole, self._crosses) if deltas else ():
            if coefficient.has(sp.Derivative if atom.derivative_count > 1 else atom.expr):
                raise PinnionError(f"{name} is not linear in what its delta makes jump, at {atom}. {_EXPLICIT}.")
        has_dipole = any(len(d.args) > 1 or any(e.has(d) for e in whole.atoms(sp.Derivative)) for d in deltas)
        if has_dipole and sum(n != 0 for n in self.normal) > 1:
            raise PinnionError(f"{name} differentiates a delta, which it may do only in a single coordinate.")
        found = [strength for strength in self._strengths(whole, name, has_dipole) if strength != 0]
        if not all(strength.has(Jet) for strength in found):
            raise PinnionError(f"{name} has no derivative across its delta that is high enough to balance it.")
        return found[::-1]

    def describe(self, condition: sp.Expr) -> str:
        translator, parts = self.translator, 1 + self.translator.is_complex

        def symbol(jet: Jet) -> sp.Symbol:
            name, sides = translator.outputs[jet.output // parts]
            along = "".join(each * order for each, order in zip(translator.coordinates, jet.index, strict=True))
            side = "-" if sides == translator.cuts.seen_by(jet.axes, self.minus) else "+"
            return sp.Symbol(f"{('re ', 'im ')[jet.output % 2] * (parts - 1)}{name}{'_' * bool(along)}{along}({side})")

        found = sp.expand(condition.xreplace({jet: symbol(jet) for jet in condition.atoms(Jet)}))
        *others, last = [n**2 for n in self.normal if n != 0]
        terms = sp.expand(found.subs(last, 1 - sum(others)) if others else found).as_coefficients_dict()
        sizes = {abs(c) for term, c in terms.items() if term != 1}
        unit = sizes.pop() if len(sizes) == 1 else 1
        return f"{sp.Add(*(sp.sympify(f'{float(c / unit):.6g}') * term for term, c in terms.items()))} = 0"

    def _strengths(self, whole: sp.Expr, name: str, has_dipole: bool) -> list[sp.Expr]:
        """Of the delta in `whole`, and of each of its derivatives along the normal.

        A product's other factors count as the mean of their two sides, since [ab] = [a] mean(b) + mean(a) [b].
        """
        found: dict[int, sp.Expr] = defaultdict(lambda: sp.S.Zero)
        for atom, coefficient in factors(whole):
            if not any(strengths := self._of_factor(atom, name, has_dipole)):
                continue
            if isinstance(atom, sp.DiracDelta) and any(map(self._switches, coefficient.atoms(*SWITCHES))):
                raise PinnionError(f"{name} multiplies a delta by a jump at the same place. {_EXPLICIT}.")
            mean = sp.Add(*self._sides(coefficient)) / 2
            # c δ' is c δ' - c' δ. Unless a source holds δ', its strength is zero anyway.
            for lost in range(len(strengths) if has_dipole else 1):
                for order, strength in list(enumerate(strengths))[lost:]:
                    found[order - lost] += sp.binomial(order, lost) * mean * strength
                mean = -self._across(mean) if has_dipole else mean
        return [found[order] for order in range(len(found))]

    def _of_factor(self, atom: sp.Expr, name: str, has_dipole: bool) -> list[sp.Expr]:
        if isinstance(atom, sp.DiracDelta):
            order, slope = int(atom.args[1]) if len(atom.args) > 1 else 0, self._across(level_of(atom))
            if order and slope.free_symbols:
                raise PinnionError(f"{name} has {atom}. A derivative of a delta needs a linear argument.")
            return [*[sp.S.Zero] * order, 1 / (abs(slope) * slope**order)] if self._switches(atom) else []
        *rest, last = atom.variables
        inner = sp.Derivative(atom.expr, *rest) if rest else atom.expr
        strengths = self._strengths(inner, name, has_dipole)
        if (n := self.normal[self.translator.coordinates.index(last.name)]) == 0:
            return [strength.diff(last) for strength in strengths]
        minus, plus = self._sides(inner)
        return [n * strength for strength in (plus - minus, *strengths)]

    def _sides(self, written: sp.Expr) -> list[sp.Expr]:
        return [replace(self.translator, piece=piece).rewrite(written) for piece in (self.minus, self.plus)]

    def _across(self, rewritten: sp.Expr) -> sp.Expr:
        return sp.Add(*(n * rewritten.diff(x) for n, x in zip(self.normal, self.translator.symbols, strict=True)))

    def _crosses(self, atom: sp.Expr) -> bool:
        along = self.translator.axes_of(sp.Tuple(*atom.variables))
        return any(self.normal[axis] != 0 for axis in along)

    def _switches(self, switch: sp.Basic) -> bool:
        minus, plus = (self.translator.cuts.signs[piece].get(level_of(switch)) for piece in (self.minus, self.plus))
        return minus != plus
