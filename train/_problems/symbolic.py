"""From SymPy equations to residuals of the fields' derivatives."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from pinnion.runtime import PinnionError

from .coefficients import Known, known, warn_beyond_grid
from .derivatives import Index, closure
from .regions import Constants, Jets, Operator, derivative

Site = tuple[sp.Expr, ...]  # every coordinate of a place where fields are evaluated

_SUBS = "For a derivative on a boundary, u(1, t).diff(x) is 0; write u(x, t).diff(x).subs(x, 1)."


class Jet(sp.Function):
    """One derivative of one real output, as a function of its field's arguments."""

    is_real = True
    output: int
    axes: tuple[int, ...]
    index: Index

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        axis = self.axes[argindex - 1]
        return _jet(self.output, self.axes, tuple(n + (i == axis) for i, n in enumerate(self.index)))(*self.args)


@functools.cache
def _jet(output: int, axes: tuple[int, ...], index: Index) -> Any:
    metaclass: Any = type(Jet)
    return metaclass(f"jet_{output}_{axes}_{index}", (Jet,), {"output": output, "axes": axes, "index": index})


def field_uses(whole: sp.Expr) -> list[Any]:
    """SymPy takes a function with an implementation for undefined too, but it is no field."""
    return sorted((use for use in whole.atoms(AppliedUndef) if not hasattr(use, "_imp_")), key=sp.default_sort_key)


def expression(written: Any, name: str) -> sp.Expr:
    """The expression that must vanish."""
    if isinstance(written, bool | np.bool_ | sp.logic.boolalg.BooleanAtom):
        raise PinnionError(
            f"{name} is just {bool(written)}: SymPy has already decided it. Write sp.Eq(a, b), not a == b. {_SUBS}"
        )
    if isinstance(written, sp.Eq):
        written = written.lhs - written.rhs
    if not isinstance(written, sp.Expr | int | float) or getattr(written, "is_Matrix", False):
        raise PinnionError(
            f"{name} must be one scalar sp.Eq, an expression equal to zero, or a train.Residual, not {written!r:.80}."
        )
    found = sp.sympify(written)
    if not field_uses(found):
        raise PinnionError(
            f"{name}, {found} = 0, holds no field. Use a function such as u = sp.Function('u') in it. {_SUBS}"
        )
    if found.has(sp.Integral):
        raise PinnionError(f"{name} holds an integral. Write it with a quadrature rule, in a train.Residual.")
    return found


def find_fields(expressions: Sequence[sp.Expr], coordinates: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Each field's arguments, as positions in `coordinates`. The first use that shows an argument decides it."""
    found: dict[str, list[int | None]] = {}
    for whole in expressions:
        for use in field_uses(whole):
            axes = found.setdefault(use.name, [None] * len(use.args))
            if len(axes) != len(use.args):
                raise PinnionError(
                    f"{use} has {len(use.args)} arguments, but {use.name} has {len(axes)} elsewhere. "
                    "Give a field the same arguments everywhere."
                )
            for at, argument in enumerate(use.args):
                held = [coordinates.index(s.name) for s in argument.free_symbols if s.name in coordinates]
                if axes[at] is None and len(held) == 1 and held[0] not in axes:
                    axes[at] = held[0]
    fields = {}
    for name, axes in sorted(found.items()):
        spare = [axis for axis in range(len(coordinates)) if axis not in axes]
        if None in axes and len(axes) != len(coordinates):
            raise PinnionError(
                f"Cannot tell which coordinates the field {name} depends on. Its arguments must be among those of the "
                f"domain: {', '.join(coordinates)}."
            )
        fields[name] = tuple(spare.pop(0) if axis is None else axis for axis in axes)
    return fields


@dataclass(frozen=True)
class Translator:
    """Rewrites expressions in real symbols and `Jet`s, and compiles them."""

    coordinates: Sequence[str]
    box: np.ndarray
    fields: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, np.ndarray]
    is_complex: bool
    ansatz: Mapping[AppliedUndef, sp.Expr]

    @property
    def symbols(self) -> list[sp.Symbol]:
        return [sp.Symbol(name, real=True) for name in self.coordinates]

    @property
    def arguments(self) -> list[sp.Symbol]:
        return [*self.symbols, *map(self._symbol, self.constants)]

    def components(self, whole: sp.Expr, name: str) -> list[sp.Expr]:
        """The expression with every derivative carried out: itself, or its real and imaginary parts."""
        found = self.rewrite(whole)
        if found.has(sp.nan, sp.zoo) or found in (sp.oo, -sp.oo):
            raise PinnionError(f"{name} is not finite: SymPy has made it {found}. Look for a division by zero.")
        if not found.atoms(Jet):
            raise PinnionError(f"{name} holds no field once its derivatives are carried out. Check their variables.")
        if found.has(sp.DiracDelta) or self._jumps_under_derivative(found):
            warnings.warn(
                f"{name} seems to differentiate a coefficient that jumps, which loses the flux across the interface. "
                "Make the flux a field q of its own: sp.Eq(q(x), -k * u(x).diff(x)), and differentiate q.",
                stacklevel=2,
            )
            found = found.replace(sp.DiracDelta, lambda *_: sp.S.Zero)
        return list(found.as_real_imag()) if self.is_complex else [found]

    def rewrite(self, node: Any) -> Any:
        if isinstance(node, sp.Symbol) and not isinstance(node, sp.Dummy):
            return self._symbol(node.name)
        if isinstance(node, sp.Dummy):
            return sp.Symbol(f"_{node.dummy_index}", real=True)
        if not node.args:
            return node
        if isinstance(node, sp.Derivative):
            inner, along = self.rewrite(node.expr), [(self.rewrite(v), n) for v, n in node.variable_count]
            # The chain rule for a known function of a field leaves a derivative along that field.
            plain = {v: sp.Dummy(real=True) for v, _ in along if not v.is_Symbol}
            found = sp.diff(inner.xreplace(plain), *[(plain.get(v, v), n) for v, n in along])
            return found.xreplace({dummy: v for v, dummy in plain.items()})
        if isinstance(node, sp.Subs):
            places = {self.rewrite(v): self.rewrite(p) for v, p in zip(node.variables, node.point, strict=True)}
            return self.rewrite(node.expr).subs(places, simultaneous=True)
        if isinstance(node, sp.Sum | sp.Product) and not (done := node.doit(deep=False)).has(type(node)):
            return self.rewrite(done)
        arguments = [self.rewrite(argument) for argument in node.args]
        if not isinstance(node, AppliedUndef):
            return node.func(*arguments)
        if hasattr(node, "_imp_"):
            warn_beyond_grid(node, self.coordinates, self.box)
            return known(node.func, len(arguments))(*arguments)
        for field, form in self.ansatz.items():
            if field.name == node.name:
                places = dict(zip(map(self.rewrite, field.args), arguments, strict=True))
                return replace(self, ansatz={}).rewrite(form).xreplace(places)
        first = list(self.fields).index(node.name) * (1 + self.is_complex)
        real, imaginary = (_jet(first + i, self.fields[node.name], (0,) * len(self.box))(*arguments) for i in (0, 1))
        return real + sp.I * imaginary if self.is_complex else real

    def _symbol(self, name: str) -> sp.Symbol:
        return sp.Symbol(name, real=None if np.iscomplexobj(self.constants.get(name, 0)) else True)

    def _jumps_under_derivative(self, found: sp.Expr) -> bool:
        """SymPy has already turned (k u')' into k u'', so a jump beside a second derivative is the only trace."""
        jumps = (sp.Piecewise, sp.Heaviside, sp.sign)
        if not found.has(*jumps):
            return False
        plain = {jet: sp.Dummy(real=True) for jet in found.atoms(Jet)}
        flat = found.xreplace(plain)
        return any(sum(jet.index) > 1 and flat.diff(symbol).has(*jumps) for jet, symbol in plain.items())

    def site(self, jet: Jet) -> Site:
        """A field is evaluated at the middle of any coordinate that it does not depend on."""
        given = dict(zip(jet.axes, jet.args, strict=True))
        return tuple(given.get(axis, sp.Float(middle)) for axis, middle in enumerate(self.box.mean(1)))

    def face(self, components: Sequence[sp.Expr]) -> np.ndarray:
        """Where a condition holds: a coordinate is fixed unless some field varies along it."""
        jets = sorted(set().union(*(part.atoms(Jet) for part in components)), key=sp.default_sort_key)
        varying = set().union(*(jet.free_symbols for jet in jets))
        written = set().union(*(part.free_symbols for part in components))
        box = self.box.copy()
        for axis, symbol in enumerate(self.symbols):
            places = [self.site(jet)[axis] for jet in jets if axis in jet.axes]
            fixed = [float(place) for place in places if place.is_number and place.is_real]
            if symbol not in varying and (fixed or symbol not in written):
                box[axis] = min(fixed, default=box[axis].mean())
        return box

    def compile(self, components: Sequence[sp.Expr], name: str, box: np.ndarray) -> dict[str, Any]:
        """The `operators`, `sites` and `residual` of a `JetRegion` on `box`."""
        jets = sorted(set().union(*(part.atoms(Jet) for part in components)), key=sp.default_sort_key)
        if odd := [jet for jet in jets if jet.free_symbols - set(self.symbols) or any(a.has(Jet) for a in jet.args)]:
            raise PinnionError(
                f"{name} evaluates a field at {odd[0].args}, which depends on more than the coordinates. "
                "Write such a term as a train.Residual."
            )
        sites = list(dict.fromkeys(self.site(jet) for jet in jets))
        atoms = {sp.Dummy(real=True): (sites.index(self.site(j)), derivative(j.index), j.output) for j in jets}
        parts = [part.xreplace(dict(zip(jets, atoms, strict=True))) for part in components]
        parts, atoms = min((parts, atoms), _gather_sums(parts, atoms), key=lambda pair: _channels(pair[1]))
        names = list(self.constants)
        evaluate = compiled([*self.arguments, *atoms], parts)

        def residual(xp: ModuleType, x: Any, jets: Jets, constants: Constants, data: Mapping[str, Any]) -> list[Any]:
            given = [x[..., axis] for axis in range(len(self.box))] + [constants[name] for name in names]
            given += [jets[site][operator][..., output] for site, operator, output in atoms.values()]
            try:
                found = evaluate(xp)(*given)
            except (NameError, NotImplementedError) as error:
                raise PinnionError(
                    f"{name} uses a function that JAX does not have ({str(error).splitlines()[0]}). Give its values "
                    "as the data of a train.Residual."
                ) from None
            return [part - data["values"][..., i] for i, part in enumerate(found)] if data else found

        return {
            "operators": tuple(sorted({operator for _, operator, _ in atoms.values()})),
            "sites": tuple(self._mover(site, box) for site in sites),
            "residual": residual,
        }

    def shown(self) -> Callable[[jax.Array, jax.Array, Constants], jax.Array]:
        """As `System.shown`."""
        uses = [sp.Function(name)(*(self.symbols[axis] for axis in axes)) for name, axes in self.fields.items()]
        parts = [part for use in uses for part in self.components(use, f"The ansatz of {use}")]
        jets = {jet: sp.Dummy(real=True) for jet in sorted(sp.Tuple(*parts).atoms(Jet), key=sp.default_sort_key)}
        evaluate = compiled([*self.arguments, *jets.values()], [part.xreplace(jets) for part in parts])

        def fields(x: jax.Array, outputs: jax.Array, constants: Constants) -> jax.Array:
            given = [x[..., axis] for axis in range(len(self.box))] + [constants[name] for name in self.constants]
            found = evaluate(jnp)(*given, *(outputs[..., jet.output] for jet in jets))
            return jnp.stack(jnp.broadcast_arrays(*found), -1).astype(outputs.dtype)

        return fields

    def _mover(self, site: Site, box: np.ndarray) -> Callable[[ModuleType, Any], Any]:
        stays = [
            place == symbol or (place.is_number and low == high == complex(place))
            for place, symbol, (low, high) in zip(site, self.symbols, box, strict=True)
        ]
        evaluate = compiled(self.symbols, site)

        def move(xp: ModuleType, x: Any) -> Any:
            moved = x
            for axis, place in enumerate(evaluate(xp)(*(x[..., i, None] for i in range(len(site))))):
                if not stays[axis]:
                    moved = xp.where(np.arange(len(site)) == axis, xp.asarray(place, x.dtype), moved)
            return moved

        return move


def compiled(symbols: Sequence[sp.Symbol], parts: Sequence[sp.Expr]) -> Callable[[ModuleType], Callable[..., Any]]:
    # SymPy prints 15 digits of a float64, and would hand JAX whole numbers that overflow its integers.
    exact = [
        part.xreplace({n: sp.Float(n, 20) for n in part.atoms(sp.Number) if n.is_Float or 2**31 <= abs(n) < sp.oo})
        for part in parts
    ]
    own = {type(use).__name__: use.evaluate for part in parts for use in part.atoms(Known)}
    return functools.cache(
        lambda xp: sp.lambdify(
            symbols, exact, [own, "scipy" if xp is np else "jax"], dummify=True, cse=True, docstring_limit=0
        )
    )


Atoms = dict[sp.Symbol, tuple[int, Operator, int]]  # site, operator, output


def _channels(atoms: Atoms) -> int:
    """How many channels the network must carry."""
    operators = {operator for _, operator, _ in atoms.values()}
    return len(_below(operators) | operators)


def _below(operators: set[Operator]) -> set[Operator]:
    indices = {index for operator in operators for index, _ in operator}
    return {derivative(lower) for index in indices for lower in closure([index]) if lower != index}


def _gather_sums(parts: Sequence[sp.Expr], atoms: Atoms) -> tuple[list[sp.Expr], Atoms]:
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
                total = sp.Dummy(real=True)
                atoms[total] = (site, tuple(sorted((atoms[s][1][0][0], c) for s, c in joined.items())), output)
                part = part.xreplace(dict.fromkeys(joined, sp.S.Zero) | {lead: total})
        gathered.append(part)
    return gathered, {symbol: atom for symbol, atom in atoms.items() if any(part.has(symbol) for part in gathered)}
