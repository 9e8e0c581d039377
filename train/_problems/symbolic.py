"""From SymPy equations to residuals of the fields' derivatives."""

from __future__ import annotations

import dataclasses
import functools
import itertools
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
from pinnion.train._geometry.parts import Part
from pinnion.train._geometry.shapes import PointSet

from .coefficients import Table, known, side, warn_beyond_grid
from .derivatives import Index
from .domain import Normal, Side
from .integrals import NODES, Mean, Rule, as_mean, depth
from .lambdas import channels, compiled, gather_sums
from .numerals import Numerals
from .regions import NORMALS, VALUES, Constants, Jets, derivative

Site = tuple[sp.Expr, ...]  # every coordinate of a place where fields are evaluated

SWITCHES = (sp.Lt, sp.Le, sp.Gt, sp.Ge, sp.Heaviside, sp.sign, sp.DiracDelta)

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
    found = sp.sympify(written).replace(
        sp.SingularityFunction, lambda *a: sp.SingularityFunction(*a).rewrite(sp.DiracDelta)
    )
    found = found.replace(
        lambda node: isinstance(node, sp.Sum) and node.has(*SWITCHES), lambda node: node.doit(deep=False)
    )
    if not field_uses(found):
        raise PinnionError(
            f"{name}, {found} = 0, holds no field. Use a function such as u = sp.Function('u') in it. {_SUBS}"
        )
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


def level_of(switch: sp.Basic) -> sp.Expr:
    """What changes its sign where one of the `SWITCHES` switches."""
    return switch.args[0] - switch.args[1] if switch.is_Relational else switch.args[0]


@dataclass(frozen=True)
class Cuts:
    """The pieces into which interfaces cut a domain. Without any, it is one piece."""

    levels: Sequence[sp.Expr] = ()  # for each interface, what is negative on one side and positive on the other
    axes: Sequence[frozenset[int]] = ()  # and the coordinates of that
    pieces: Sequence[tuple[bool, ...]] = ((),)  # for each, whether it is on the positive side of each interface
    signs: Sequence[Mapping[sp.Expr, int]] = ({},)  # and the signs of the levels that have only one there

    def seen_by(self, axes: Sequence[int], piece: int) -> tuple[tuple[sp.Expr, bool], ...]:
        """A field is cut only by the interfaces whose coordinates it has."""
        sides = zip(self.levels, self.pieces[piece], self.axes, strict=True)
        return tuple((level, is_above) for level, is_above, own in sides if own <= set(axes))


@dataclass(frozen=True)
class Translator:
    """Rewrites expressions in real symbols and `Jet`s, and compiles them."""

    coordinates: Sequence[str]
    box: np.ndarray
    fields: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, np.ndarray]
    is_complex: bool
    ansatz: Mapping[AppliedUndef, sp.Expr]
    part: Part | None = None
    tables: Mapping[Table, str] = dataclasses.field(default_factory=dict)
    cuts: Cuts = dataclasses.field(default_factory=Cuts)
    numerals: Numerals = dataclasses.field(default_factory=Numerals)
    piece: int | None = None  # that in which the expressions are meant, if only one

    @functools.cached_property
    def outputs(self) -> list[tuple[str, tuple[tuple[sp.Expr, bool], ...]]]:
        """Each field, once for each of its pieces."""
        pieces = range(len(self.cuts.pieces))
        return list(
            dict.fromkeys((name, self.cuts.seen_by(axes, k)) for name, axes in self.fields.items() for k in pieces)
        )

    @property
    def symbols(self) -> list[sp.Symbol]:
        return [sp.Symbol(name, real=True) for name in self.coordinates]

    @property
    def arguments(self) -> list[sp.Symbol]:
        return [*self.symbols, *map(self._symbol, self.constants)]

    def components(self, whole: sp.Expr, name: str) -> list[sp.Expr]:
        """The expression with every derivative carried out: itself, or its real and imaginary parts."""
        return self.real_parts(self.rewrite(whole), name)

    def real_parts(self, found: sp.Expr, name: str) -> list[sp.Expr]:
        """As `components`, for what is already rewritten."""
        if found.has(sp.nan, sp.zoo) or found in (sp.oo, -sp.oo):
            raise PinnionError(f"{name} is not finite: SymPy has made it {found}. Look for a division by zero.")
        if not found.atoms(Jet):
            raise PinnionError(f"{name} holds no field once its derivatives are carried out. Check their variables.")
        # The second derivative of |u| has a delta, which is nothing in a product such as u |u|.
        found = found.replace(lambda node: isinstance(node, sp.DiracDelta) and node.has(Jet), lambda _: sp.S.Zero)
        if found.has(sp.DiracDelta):
            raise PinnionError(
                f"{name} holds a DiracDelta, or differentiates a jump, where that can be no interface. Only an "
                "equation may do so, and not inside .subs(). Write an impulse or a load as a source in the equation."
            )
        return list(found.as_real_imag()) if self.is_complex else [found]

    def rewrite(self, node: Any) -> Any:
        if isinstance(node, Normal):
            return node
        if isinstance(node, Side):
            assert self.part and self.part.shape
            return side(self.part.shape, node.region)(*(self.symbols[axis] for axis in self.part.axes))
        if isinstance(node, sp.Symbol) and not isinstance(node, sp.Dummy):
            return self._symbol(node.name)
        if isinstance(node, sp.Dummy):
            return sp.Symbol(f"_{node.dummy_index}", real=True)
        if not node.args:
            return node
        if isinstance(node, SWITCHES) and (level := self.in_real_symbols(level_of(node))) in self.cuts.signs[0]:
            return self._switch(node, level)
        if isinstance(node, sp.Integral):
            inner, *limits = map(replace(self, piece=None).rewrite, node.args)
            return as_mean(node, inner, limits, self.constants, self.is_complex)
        if isinstance(node, sp.Derivative):
            inner, along = self.rewrite(node.expr), [(self.rewrite(v), n) for v, n in node.variable_count]
            # The chain rule for a known function of a field leaves a derivative along that field.
            plain = {v: sp.Dummy(real=True) for v, _ in along if not v.is_Symbol}
            found = sp.diff(inner.xreplace(plain), *[(plain.get(v, v), n) for v, n in along])
            return found.xreplace({dummy: v for v, dummy in plain.items()})
        if isinstance(node, sp.Subs):
            places = {self.rewrite(v): self.rewrite(p) for v, p in zip(node.variables, node.point, strict=True)}
            return replace(self, piece=None).rewrite(node.expr).subs(places, simultaneous=True)
        if isinstance(node, sp.Sum | sp.Product) and not (done := node.doit(deep=False)).has(type(node)):
            return self.rewrite(done)
        arguments = [self.rewrite(argument) for argument in node.args]
        if not isinstance(node, AppliedUndef):
            return node.func(*arguments)
        if table := getattr(node, "table", None):
            warn_beyond_grid(node, self.coordinates, self.box)
            return table._at(self._symbol(self.tables[table]) if table in self.tables else None, arguments)
        if hasattr(node, "_imp_"):
            return known(node.func, len(arguments))(*arguments)
        axes = self.fields[node.name]
        is_here = arguments == [self.symbols[axis] for axis in axes]
        for use, form in self.ansatz.items():
            if use.name == node.name:
                places = dict(zip(map(self.rewrite, use.args), arguments, strict=True))
                return replace(self, ansatz={}, piece=self.piece if is_here else None).rewrite(form).xreplace(places)
        real, imaginary = (self._output(node.name, part, arguments, is_here) for part in (0, 1))
        return real + sp.I * imaginary if self.is_complex else real

    def _switch(self, node: sp.Basic, level: sp.Expr) -> sp.Basic:
        """By the piece, so that on an interface a coefficient is of the same side as the fields."""
        values = [
            node.func(signs[level], *((0,) if node.is_Relational else node.args[1:])) for signs in self.cuts.signs
        ]
        if self.piece is not None:
            return values[self.piece]
        if isinstance(node, sp.DiracDelta):
            return node
        places = [self.condition(tuple(zip(self.cuts.levels, sides, strict=True))) for sides in self.cuts.pieces]
        if node.is_Relational:
            return sp.Or(*itertools.compress(places, values))
        return sp.Piecewise(*zip(values, [*places[:-1], True], strict=True))

    def _output(self, name: str, part: int, arguments: Sequence[sp.Expr], is_here: bool) -> sp.Expr:
        """A field's real or imaginary part, from the piece that its place is in."""
        axes, zero = self.fields[name], (0,) * len(self.box)
        jets = {
            sides: _jet(at * (1 + self.is_complex) + part, axes, zero)(*arguments)
            for at, (own, sides) in enumerate(self.outputs)
            if own == name
        }
        if len(jets) == 1 or (is_here and self.piece is not None):
            return jets[self.cuts.seen_by(axes, self.piece or 0)]
        places = {self.symbols[axis]: argument for axis, argument in zip(axes, arguments, strict=True)}
        *others, last = [(jet, self.condition(sides).xreplace(places)) for sides, jet in jets.items()]
        return sp.Piecewise(*others, (last[0], True))

    def condition(self, sides: Sequence[tuple[sp.Expr, bool]]) -> sp.Basic:
        """That of being on these sides of interfaces."""
        return sp.And(*((sp.Gt if is_above else sp.Le)(self.rewrite(level), 0) for level, is_above in sides))

    def in_real_symbols(self, written: sp.Basic) -> sp.Basic:
        return written.xreplace({s: self._symbol(s.name) for s in written.atoms(sp.Symbol) if type(s) is sp.Symbol})

    def numeric(self, written: sp.Basic) -> Callable[[PointSet], np.ndarray]:
        """Of an expression or a condition that holds only coordinates, the normal and regions."""
        symbols = sorted(written.free_symbols, key=sp.default_sort_key)
        evaluate = compiled(symbols, [written])(np)

        def value(symbol: sp.Symbol, points: PointSet) -> np.ndarray:
            if isinstance(symbol, Side):
                assert self.part and self.part.shape
                return 2.0 * self.part.shape.contains(points.x[:, self.part.axes], symbol.region) - 1
            if isinstance(symbol, Normal):
                return points.normals[:, self.coordinates.index(symbol.coordinate)]
            return points.x[:, self.coordinates.index(symbol.name)]

        return lambda points: np.broadcast_to(evaluate(*(value(s, points) for s in symbols))[0], len(points.x))

    def axes_of(self, written: sp.Basic) -> frozenset[int]:
        """The coordinates along which it varies."""
        named = {at for at, name in enumerate(self.coordinates) if name in map(str, written.free_symbols)}
        return frozenset(named | set(self.part.axes if self.part and written.has(Side, Normal) else ()))

    def _symbol(self, name: str) -> sp.Symbol:
        return sp.Symbol(name, real=None if np.iscomplexobj(self.constants.get(name, 0)) else True)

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

    def compile(
        self, components: Sequence[sp.Expr], name: str, box: np.ndarray, rule: Rule | None = None
    ) -> dict[str, Any]:
        """The `operators`, `sites` and `residual` of a `JetRegion` on `box`. Integrals need a `rule`."""
        jets = sorted(set().union(*(part.atoms(Jet) for part in components)), key=sp.default_sort_key)
        allowed = {*self.symbols, *NODES}
        if odd := [jet for jet in jets if jet.free_symbols - allowed or any(a.has(Jet) for a in jet.args)]:
            raise PinnionError(
                f"{name} evaluates a field at {odd[0].args}, which depends on more than the coordinates. "
                "Write such a term as a train.Residual."
            )
        sites = list(dict.fromkeys(self.site(jet) for jet in jets))
        atoms = {sp.Dummy("jet", real=True): (sites.index(self.site(j)), derivative(j.index), j.output) for j in jets}
        parts = [part.xreplace(dict(zip(jets, atoms, strict=True))) for part in components]
        parts, atoms = min((parts, atoms), gather_sums(parts, atoms), key=lambda pair: channels(pair[1]))
        names, normals = list(self.constants), sorted(sp.Tuple(*parts).atoms(Normal), key=sp.default_sort_key)
        nodes, weights = rule.on(depth(sp.Tuple(*components))) if rule else (np.zeros((0, 1)), np.ones(1))
        weight, total = sp.Dummy(real=True), sp.Function("_total")
        parts = [part.replace(Mean, lambda inner: total(weight * inner)) for part in parts]
        evaluate = self.numerals.compiled([*self.arguments, *atoms, *normals, *NODES[: len(nodes)], weight], parts)

        def residual(xp: ModuleType, x: Any, jets: Jets, constants: Constants, data: Mapping[str, Any]) -> list[Any]:
            given = [x[..., axis] for axis in range(len(self.box))] + [constants[name] for name in names]
            given += [jets[site][operator][..., output] for site, operator, output in atoms.values()]
            given += [data[NORMALS][..., self.coordinates.index(normal.coordinate)] for normal in normals]
            given += [row.reshape(-1, *[1] * (x.ndim - 1)).astype(x.dtype) for row in (*nodes, weights)]
            try:
                found = evaluate(xp, constants, *given)
            except (NameError, NotImplementedError) as error:
                raise PinnionError(
                    f"{name} uses a function that JAX does not have ({str(error).splitlines()[0]}). Give its values "
                    "as the data of a train.Residual."
                ) from None
            return [part - data[VALUES][..., i] for i, part in enumerate(found)] if VALUES in data else found

        return {
            "operators": tuple(sorted({operator for _, operator, _ in atoms.values()})),
            "sites": tuple(self._mover(site, box, nodes) for site in sites),
            "residual": residual,
        }

    def shown(self) -> Callable[[jax.Array, jax.Array, Constants], jax.Array]:
        """As `System.shown`."""
        uses = [self.field(name) for name, _ in self.outputs]
        parts = [part for use in uses for part in self.components(use, f"The ansatz of {use}")]
        jets = {jet: sp.Dummy("jet", real=True) for jet in sorted(sp.Tuple(*parts).atoms(Jet), key=sp.default_sort_key)}
        evaluate = self.numerals.compiled([*self.arguments, *jets.values()], [part.xreplace(jets) for part in parts])

        def fields(x: jax.Array, outputs: jax.Array, constants: Constants) -> jax.Array:
            given = [x[..., axis] for axis in range(len(self.box))] + [constants[name] for name in self.constants]
            found = evaluate(jnp, constants, *given, *(outputs[..., jet.output] for jet in jets))
            return jnp.stack(jnp.broadcast_arrays(*found), -1).astype(outputs.dtype)

        return fields

    def indicator(self, piece: int) -> Callable[[jax.Array], Any]:
        """Which points are in a piece."""
        sides = tuple(zip(self.cuts.levels, self.cuts.pieces[piece], strict=True))
        evaluate = compiled(self.symbols, [sp.Piecewise((1, self.condition(sides)), (0, True))])
        return lambda x: evaluate(jnp)(*x.T)[0] > 0

    def field(self, name: str) -> sp.Expr:
        return sp.Function(name)(*(self.symbols[axis] for axis in self.fields[name]))

    def _mover(self, site: Site, box: np.ndarray, nodes: np.ndarray) -> Callable[[ModuleType, Any], Any]:
        stays = [
            place == symbol or (place.is_number and low == high == complex(place))
            for place, symbol, (low, high) in zip(site, self.symbols, box, strict=True)
        ]
        if all(stays):
            return lambda xp, x: x
        evaluate = compiled([*self.symbols, *NODES[: len(nodes)]], site)

        def move(xp: ModuleType, x: Any) -> Any:
            moved, given = x, [*(x[..., i, None] for i in range(len(site))), *nodes[..., None, None].astype(x.dtype)]
            for axis, place in enumerate(evaluate(xp)(*given)):
                if not stays[axis]:
                    moved = xp.where(np.arange(len(site)) == axis, xp.asarray(place, x.dtype), moved)
            return moved

        return move
