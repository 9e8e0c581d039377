"""Differential equations, written in SymPy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from pinnion.runtime import PinnionError
from pinnion.train._arguments import numbers
from pinnion.train._geometry.parts import EmptyPart, Part

from . import drawing, exact, scales, symbolic
from .coefficients import find_tables
from .domain import On, read_domain
from .given import Observed, Residual, function_region, observed_place
from .interfaces import Interfaces
from .jumps import warn_of_materials
from .placing import check_words, jet_region, known_symbols, part_of
from .regions import (
    INTERIOR,
    Constants,
    JetRegion,
    Region,
    Scales,
    System,
    named_by,
)

_GUESSED = (
    "note: k u'' is read as (k u')', for a Piecewise k. If the flux has other terms, write sp.Derivative(flux, x)"
)


class Problem(System):
    """Equations inside a domain, with conditions and observations. `print(problem)` shows it as understood.

    Args:
        equations, conditions: each is an `sp.Eq`, an expression that equals zero, an `On` or a `Residual`. A dict names
            them.
        domain: the interval of each coordinate, or a shape for some: `{(x, y): plate, t: (0, 1)}`. Their order is that
            of the columns of all points.
        unknowns: constants to be found, each with its first guess.
        parameters: known constants that can change after compiling, as the state "parameters/NAME".
        observations: `Observed` values to fit.
        fields: fields that only a `Residual` uses, such as `[u(x, y), p(x, y)]`. With none at all, there is one, "u".
        ansatz: for a field, an expression that meets conditions exactly, in which the field stands for the network's
            output: `{u(x, t): 300 + x * (1 - x) * u(x, t)}`. The conditions that it meets need no training.
    """

    def __init__(
        self,
        equations: Any,
        conditions: Any = (),
        domain: Mapping[Any, Any] | None = None,
        *,
        unknowns: Mapping[sp.Symbol | str, Any] | None = None,
        parameters: Mapping[sp.Symbol | str, Any] | None = None,
        observations: Sequence[Observed] | Observed | None = None,
        fields: Sequence[sp.Expr] = (),
        ansatz: Mapping[sp.Expr, sp.Expr] | None = None,
    ) -> None:
        self.coordinates, self.box, self.part = read_domain(domain)
        self.unknowns, self.parameters = _constants(unknowns, "unknown"), _constants(parameters, "parameter")
        listed = _name(equations, "equation"), _name(conditions, "condition"), _name(observations, "observation")
        if not listed[0] and not listed[2]:
            raise PinnionError("A problem needs at least one equation, or observations to fit.")
        _check_distinct([INTERIOR, "loss", "step", *(name for group in listed for name, _ in group)], "terms")
        for name, given in listed[2]:
            if not isinstance(given, Observed):
                raise PinnionError(f"{name} must be a train.Observed(expression, points, values), not {given!r:.60}.")
        self._written = {name: given for group in listed for name, given in group}
        expressions = {
            name: symbolic.expression(_sympy_of(given), name)
            for name, given in self._written.items()
            if not isinstance(given, Residual)
        }
        self._ansatz = exact.read_ansatz(ansatz, self.coordinates)
        translator = self._read_fields(expressions, fields)
        symbolic_terms = [[n for n, given in group if not isinstance(given, Residual | Observed)] for group in listed]
        parts = {name: self._part(translator, name, name in symbolic_terms[0]) for name in self._written}
        for name, whole in expressions.items():
            check_words(translator, whole, parts[name], name)
        inner = [name for name in symbolic_terms[0] if not (part := parts[name]) or not part.is_surface]
        interfaces = Interfaces(translator, {name: expressions[name] for name in inner})
        self._translator = translator = interfaces.translator
        self._is_guess = interfaces.is_guess
        owners = tuple(self.fields.index(name) for name, _ in translator.outputs)
        self.axes = tuple(translator.fields[name] for name, _ in translator.outputs)
        self.pieces = owners if len(translator.cuts.pieces) > 1 else ()
        self._shown = translator.shown() if self._ansatz or self.pieces else super().shown

        plain = replace(translator, ansatz={})
        self.exact = {
            name: plain.face(plain.components(expressions[name], name))
            for name in symbolic_terms[1]
            if self._ansatz and exact.is_held(translator, expressions[name], name, parts[name])
        }
        self._joins: dict[str, tuple[str, str]] = {}  # each interface's conditions and place, as text
        main = [name for name in inner if parts[name] is None]
        self.regions = self._inside(interfaces, INTERIOR, main, self.part) if main else []
        for name, given in self._written.items():
            if isinstance(given, Residual):
                self.regions.append(function_region(self, name, given, name in dict(listed[0])))
            elif isinstance(given, Observed):
                components = translator.components(expressions[name], name)
                self.regions.append(self._region({name: components}, **observed_place(self, name, components, given)))
            elif name in inner and name not in main:
                self.regions += self._inside(interfaces, name, [name], parts[name])
            elif name not in (*main, *self.exact):
                self.regions.append(self._condition(name, expressions[name], parts[name]))
        self.regions += self._interfaces(interfaces, {name: parts[name] for name in inner})
        self.numbers = tuple(translator.numerals)
        self._all_terms = (*self.terms, *self.exact)
        _check_distinct([*self._written, *self._joins], "terms and interfaces")
        self._find_limits({name: expressions[name] for name in inner})
        if not self.pieces:
            warn_of_materials({name: (self._written[name], expressions[name]) for name in inner if name not in main})

    def _read_fields(self, expressions: Mapping[str, sp.Expr], fields: Sequence[sp.Expr]) -> symbolic.Translator:
        written = {**expressions, **{f"The ansatz of {field}": form for field, form in self._ansatz.items()}}
        tables = find_tables(written.values())
        names = [*self.coordinates, *self.unknowns, *self.parameters, *tables.values()]
        _check_distinct(names, "coordinates, unknowns, parameters and tables")
        self._check_symbols(written)
        self.parameters |= {name: table._values for table, name in tables.items()}
        if not all(isinstance(field, AppliedUndef) for field in fields):
            raise PinnionError(f"`fields` must be fields with their arguments, such as [u(x, y)], not {fields!r:.60}.")
        found = symbolic.find_fields([*fields, *written.values()], self.coordinates)
        found, constants = found or {"u": tuple(range(len(self.box)))}, self.unknowns | self.parameters
        self.fields = tuple(found)
        observed = [given.values for given in self._written.values() if isinstance(given, Observed)]
        self.is_complex = any(whole.has(sp.I) for whole in written.values()) or any(
            np.iscomplexobj(value) for value in [*constants.values(), *observed]
        )
        return symbolic.Translator(
            self.coordinates, self.box, found, constants, self.is_complex, self._ansatz, self.part, tables
        )

    def _check_symbols(self, expressions: Mapping[str, sp.Expr]) -> None:
        used = set().union(*(known_symbols(self, whole, name) for name, whole in expressions.items()))
        for given in self._written.values():
            used |= set(named_by(given.fn, self.unknowns)) if isinstance(given, Residual) else set()
        if unused := sorted(set(self.unknowns) - used):
            raise PinnionError(f"The unknown {unused[0]} is in no equation or condition, so nothing can determine it.")

    def _part(self, translator: symbolic.Translator, name: str, is_equation: bool) -> Part | None:
        """None unless the term is an `On`."""
        return part_of(translator, on, is_equation, name) if isinstance(on := self._written[name], On) else None

    def _region(self, parts: Mapping[str, list[sp.Expr]], **place: Any) -> JetRegion:
        what = f"{' or '.join(parts)} ({self._describe(next(iter(parts)))})"
        return jet_region(self, self._translator, parts, what, **{"data": {}} | place)

    def _inside(self, interfaces: Interfaces, name: str, terms: Sequence[str], part: Part | None) -> list[Region]:
        """The regions of equations that hold in `part`: one for each piece."""
        found, cuts = list[Region](), self._translator.cuts
        for piece in range(len(cuts.pieces)):
            own = replace(self._translator, piece=piece)
            parts = {term: own.components(interfaces.equations[term], term) for term in terms}
            place = interfaces.place_of(piece, part)._asdict() | {"name": name + f"/{len(found) + 1}" * bool(found)}
            try:
                region = self._region(parts, role="equation", **place)
            except EmptyPart:
                if found or piece + 1 < len(cuts.pieces):
                    continue
                raise
            found.append(replace(region, within=self._translator.indicator(piece) if name == INTERIOR else None))
        return found

    def _condition(self, name: str, whole: sp.Expr, part: Part | None) -> JetRegion:
        components = self._translator.components(whole, name)
        box, part = self._translator.face(components), part or self.part
        if part and part is not self.part:
            box[part.tied] = self.box[part.tied]
        elif part and not np.ptp(box[part.tied], axis=1).any():
            part = None
        return self._region({name: components}, name=name, role="condition", box=box, part=part)

    def _interfaces(self, interfaces: Interfaces, equations: Mapping[str, Part | None]) -> list[Region]:
        found = list[Region]()
        for crossing, (box, part), where in interfaces.crossings:
            conditions = []
            for term, limited in equations.items():
                share = 1.0
                if limited:
                    share = limited.holds((part or Part()).sample(box, 256, np.random.default_rng(0)).x).mean()
                own = crossing.conditions(interfaces.equations[term], term) if share else []
                if own and share < 1:
                    raise PinnionError(f"{term} holds on only a part of an interface. Let it hold on all of it.")
                conditions += own
            if conditions:
                name = f"interface_{len(found) + 1}" if len(interfaces.crossings) > 1 else "interface"
                self._joins[name] = ", ".join(map(crossing.describe, conditions)), where
                components = [part for each in conditions for part in self._translator.real_parts(each, name)]
                found.append(self._region({name: components}, name=name, role="condition", box=box, part=part))
        return found

    def _find_limits(self, equations: Mapping[str, sp.Expr]) -> None:
        """A field that is only in equations with regions of their own has no meaning outside those."""
        self.limits, uses = {}, {name: {use.name for use in symbolic.field_uses(e)} for name, e in equations.items()}
        for at, (field, _) in enumerate(self._translator.outputs):
            terms = {name for name in equations if field in uses[name]}
            if terms and all(isinstance(self._written[name], On) for name in terms):
                self.limits[at] = [region for region in self.regions if terms & set(region.terms)]
        if self.limits:
            x = self.values().uniform(np.random.default_rng(0), 4096)
            if len(bare := x[~self.governed(x).any(1)]):
                place = ", ".join(
                    f"{name} = {value:.3g}" for name, value in zip(self.coordinates, bare[0], strict=True)
                )
                raise PinnionError(f"No equation holds around {place}. Add one there, or make the domain smaller.")

    def plot(self, path: str | os.PathLike[str] | None = None, *, points: Any = None) -> Any:
        """Draw the shape, its named places and each term's points. Gives the Matplotlib figure, and saves it to `path`.

        Args:
            points: as for `train.program`.
        """
        return drawing.draw(self, self._joins, path, points)

    def scales(self) -> Scales:
        return scales.estimate(self)

    def shown(self, x: jax.Array, outputs: jax.Array, constants: Constants) -> jax.Array:
        return self._shown(x, outputs, constants)

    def present(self, outputs: jax.Array) -> jax.Array | dict[str, jax.Array]:
        values, names = self._fields(outputs), [name for name, _ in self._translator.outputs]
        return (
            values[..., 0] if len(self.fields) == 1 else {name: values[..., names.index(name)] for name in self.fields}
        )

    def _describe(self, term: str) -> str:
        if term not in self._written:
            return self._joins[term][0]
        given = self._written[term]
        if isinstance(given, Residual):
            return f"a function, at {len(given.points)} points"
        if isinstance(given, Observed):
            return f"{given.expression} = {np.size(given.values)} observed values"
        given = _sympy_of(given)
        return f"{given.lhs} = {given.rhs}" if isinstance(given, sp.Eq) else f"{given} = 0"

    def _places(self, term: str, region: Region) -> list[str]:
        box, shaped = self.box if region.role == "equation" else region.box, self.part.axes if self.part else ()
        places = [
            f"{name} = {low:g}" if low == high else f"{low:g} <= {name} <= {high:g}"
            for axis, (name, (low, high)) in enumerate(zip(self.coordinates, box, strict=True))
            if axis not in shaped or low == high
        ]
        if isinstance(on := self._written.get(term), On):
            assert region.part
            kind = "the boundary" if region.part.is_surface else "the region" if on.name else "the domain"
            return [kind + f" {on.name!r}" * bool(on.name) + f" where {on.where}" * (on.where is not None), *places]
        return [*filter(None, self._joins.get(term, ("", ""))[1:]), *places]

    def __str__(self) -> str:
        lines = []
        for term in self.terms[: len(self.terms) - len(self.exact)]:
            region = next((r for r in self.regions if term in r.terms), None)  # a periodic network may have met it
            places = self._places(term, region) if region and region.points is None else []
            lines.append(f"{term}: {self._describe(term)}{'  for ' * bool(places)}{', '.join(places)}")
        lines += [_GUESSED] * self._is_guess
        if self.part:
            lines.append(
                f"domain: ({', '.join(self.coordinates[axis] for axis in self.part.axes)}) in {self.part.shape}"
            )
        lines += [f"{term}: {self._describe(term)}  held by the ansatz" for term in self.exact]
        return "\n".join(lines + [f"ansatz: {field} -> {form}" for field, form in self._ansatz.items()])


def _sympy_of(given: Any) -> Any:
    return given.expression if isinstance(given, Observed) else given.equation if isinstance(given, On) else given


def _name(given: Any, kind: str) -> list[tuple[str, Any]]:
    """Each term with its name: its own, its key in a dict, or its kind and number."""
    if isinstance(given, Mapping):
        return [(str(name), term) for name, term in given.items()]
    terms = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    return [
        (str(term.name), term)
        if isinstance(term, Residual | Observed) and term.name
        else (f"{kind}_{number}" if len(terms) > 1 else kind, term)
        for number, term in enumerate(terms, 1)
    ]


def _constants(given: Mapping[Any, Any] | None, kind: str) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping | None):
        raise PinnionError(f"`{kind}s` must be a dict from each symbol to a number, as {{k: 1.0}}, not {given!r:.60}.")
    found = {str(key): numbers(value, f"The {kind} {key}") for key, value in (given or {}).items()}
    if arrays := [name for name, value in found.items() if value.ndim]:
        raise PinnionError(f"The {kind} {arrays[0]} must be one number. For one that varies, use a field.")
    return found


def _check_distinct(names: Sequence[str], what: str) -> None:
    if twice := [name for at, name in enumerate(names) if name in names[:at]]:
        raise PinnionError(f"The name {twice[0]!r} is already taken: {what} each need a name of their own.")
