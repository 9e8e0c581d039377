"""Differential equations on a box, written in SymPy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.train._arguments import interval, numbers

from . import exact, scales, symbolic
from .regions import INTERIOR, Constants, FunctionRegion, JetRegion, Scales, System, as_reals, check_points, named_by


@dataclass(frozen=True, eq=False)
class Observed:
    """Measured `values` of `expression`, a field or any expression in fields, at `points`.

    `points` maps each coordinate to a 1-D array, or to one number for all the values.
    """

    expression: sp.Expr
    points: Mapping[sp.Symbol | str, Any]
    values: Any
    _: KW_ONLY
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Residual:
    """A term that SymPy cannot say, over the user's own `points`, (n, coordinates).

    `fn(u, point, data)` is plain JAX for one point, and returns a number or a vector that should vanish. `u` maps a
    point to the field, or to a dict of several. `data` is this point's row of an array, or of each in a dict. With no
    data, `fn(u, point)` will do. `fn` also gets, by keyword, each unknown and parameter that it names.
    """

    name: str
    fn: Callable[..., Any]
    points: Any
    _: KW_ONLY
    data: Any = None


class Problem(System):
    """Equations inside a box, with conditions and observations. `print(problem)` shows it as understood.

    Args:
        equations, conditions: each is an `sp.Eq`, an expression that equals zero, or a `Residual`. A dict names them.
        domain: the interval of each coordinate. Their order is that of the columns of all points.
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
        domain: Mapping[sp.Symbol | str, tuple[Any, Any]] | None = None,
        *,
        unknowns: Mapping[sp.Symbol | str, Any] | None = None,
        parameters: Mapping[sp.Symbol | str, Any] | None = None,
        observations: Sequence[Observed] | Observed | None = None,
        fields: Sequence[sp.Expr] = (),
        ansatz: Mapping[sp.Expr, sp.Expr] | None = None,
    ) -> None:
        if not isinstance(domain, Mapping) or not domain:
            raise PinnionError("A problem needs a domain: an interval for each coordinate, as {x: (0, 1), t: (0, 2)}.")
        self.coordinates = tuple(map(str, domain))
        self.box = np.array([interval(ends, str(symbol)) for symbol, ends in domain.items()])
        self.unknowns, self.parameters = _constants(unknowns, "unknown"), _constants(parameters, "parameter")
        constants = self.unknowns | self.parameters
        _check_distinct([*self.coordinates, *self.unknowns, *self.parameters], "coordinates, unknowns and parameters")

        listed = _name(equations, "equation"), _name(conditions, "condition"), _name(observations, "observation")
        if not listed[0] and not listed[2]:
            raise PinnionError("A problem needs at least one equation, or observations to fit.")
        _check_distinct([INTERIOR, "loss", "step", *(name for group in listed for name, _ in group)], "terms")
        for name, given in listed[2]:
            if not isinstance(given, Observed):
                raise PinnionError(f"{name} must be a train.Observed(expression, points, values), not {given!r:.60}.")
        self._written = {name: given for group in listed for name, given in group}
        expressions = {
            name: symbolic.expression(given.expression if isinstance(given, Observed) else given, name)
            for name, given in self._written.items()
            if not isinstance(given, Residual)
        }
        self._ansatz = exact.read_ansatz(ansatz, self.coordinates)
        forms = {f"The ansatz of {field}": form for field, form in self._ansatz.items()}
        self._check_symbols(expressions | forms)
        if not all(isinstance(field, AppliedUndef) for field in fields):
            raise PinnionError(f"`fields` must be fields with their arguments, such as [u(x, y)], not {fields!r:.60}.")
        found = symbolic.find_fields([*fields, *expressions.values(), *forms.values()], self.coordinates)
        found = found or {"u": tuple(range(len(self.box)))}
        self.fields, self.axes = tuple(found), tuple(found.values())
        observed = [given.values for given in self._written.values() if isinstance(given, Observed)]
        self.is_complex = any(whole.has(sp.I) for whole in (expressions | forms).values()) or any(
            np.iscomplexobj(value) for value in [*constants.values(), *observed]
        )

        translator = symbolic.Translator(self.coordinates, self.box, found, constants, self.is_complex, self._ansatz)
        self._shown = translator.shown() if self._ansatz else super().shown
        conditions = [name for name, given in listed[1] if name in expressions and not isinstance(given, Observed)]
        plain = replace(translator, ansatz={})
        self.exact = {
            name: plain.face(plain.components(expressions[name], name))
            for name in conditions
            if self._ansatz and exact.is_held(translator, expressions[name], name)
        }
        parts = {name: translator.components(e, name) for name, e in expressions.items() if name not in self.exact}
        interior = {name: parts[name] for name, given in listed[0] if not isinstance(given, Residual | Observed)}
        self.regions = [self._jet_region(translator, INTERIOR, "equation", interior, self.box)] if interior else []
        for name, given in self._written.items():
            if isinstance(given, Residual):
                self.regions.append(self._function(name, given, name in dict(listed[0])))
            elif isinstance(given, Observed):
                self.regions.append(self._observed(translator, name, parts[name], given))
            elif name not in interior | self.exact:
                box = translator.face(parts[name])
                self.regions.append(self._jet_region(translator, name, "condition", {name: parts[name]}, box))
        self._all_terms = (*self.terms, *self.exact)

    def _check_symbols(self, expressions: Mapping[str, sp.Expr]) -> None:
        known = {*self.coordinates, *self.unknowns, *self.parameters}
        for name, whole in expressions.items():
            if stray := sorted({symbol.name for symbol in whole.free_symbols} - known):
                raise PinnionError(
                    f"{name} uses the symbol {stray[0]}, which is in no domain. Add it to `domain`, `unknowns` or "
                    "`parameters`, or put a number in its place."
                )
        used = {symbol.name for whole in expressions.values() for symbol in whole.free_symbols}
        for given in self._written.values():
            used |= set(named_by(given.fn, self.unknowns)) if isinstance(given, Residual) else set()
        if unused := sorted(set(self.unknowns) - used):
            raise PinnionError(f"The unknown {unused[0]} is in no equation or condition, so nothing can determine it.")

    def _jet_region(
        self,
        translator: symbolic.Translator,
        name: str,
        role: Literal["equation", "condition", "observation"],
        parts: Mapping[str, list[sp.Expr]],
        box: np.ndarray,
        observed: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> JetRegion:
        what = " or ".join(parts)
        compiled = translator.compile([part for term in parts.values() for part in term], what, box)
        terms = {term: len(components) for term, components in parts.items()}
        points, data = (observed[0], {"values": observed[1]}) if observed else (None, {})
        region = JetRegion(name=name, role=role, terms=terms, box=box, points=points, data=data, **compiled)
        corners = box.T if points is None else points
        for site in region.sites:
            check_points(site(np, corners), f"{what} ({self._describe(next(iter(parts)))})", self)
        return region

    def _observed(self, translator: symbolic.Translator, name: str, parts: list[sp.Expr], given: Observed) -> JetRegion:
        values = numbers(given.values, f"The values of {name}")
        if values.ndim > 1:
            raise PinnionError(
                f"The values of {name} have shape {values.shape}, which would broadcast against the field's "
                f"({values.size},). Give a 1-D array, with .ravel()."
            )
        values = np.atleast_1d(values)
        if not isinstance(given.points, Mapping):
            raise PinnionError(f"The points of {name} must be a dict from each coordinate to its values: {{x: xs}}.")
        columns = {str(key): numbers(v, f"The {key} of {name}", real=True) for key, v in given.points.items()}
        needed = {symbol.name for part in parts for symbol in part.free_symbols} & set(self.coordinates)
        if stray := sorted(set(columns) - set(self.coordinates)):
            raise PinnionError(f"{name} gives {stray[0]}, which is in no domain: {', '.join(self.coordinates)}.")
        if missing := sorted(needed - set(columns)):
            raise PinnionError(f"{name} does not say at which {missing[0]} it was observed. Add it to its points.")
        for key, column in columns.items():
            if column.shape not in ((), values.shape):
                raise PinnionError(
                    f"{name} has {len(values)} values, but its {key} has shape {column.shape}. Give 1-D arrays of the "
                    "same length."
                )
        filled = [columns.get(key, ends.mean()) for key, ends in zip(self.coordinates, self.box, strict=True)]
        points = check_points(np.stack([np.broadcast_to(column, values.shape) for column in filled], 1), name, self)
        reals = np.stack([values.real, values.imag], 1)[:, : len(parts)]
        return self._jet_region(translator, name, "observation", {name: parts}, self.box, (points, reals))

    def _function(self, name: str, given: Residual, is_equation: bool) -> FunctionRegion:
        points = check_points(given.points, name, self)
        is_dict = isinstance(given.data, Mapping)
        columns = given.data if is_dict else {} if given.data is None else {"values": given.data}
        data = {}
        for key, column in columns.items():
            found = numbers(column, f"The data of {name}")
            if found.shape[:1] != points.shape[:1]:
                raise PinnionError(
                    f"{name} has {len(points)} points, but its data{f' {key!r}' * is_dict} has shape {found.shape}. "
                    "Give a row for each point."
                )
            is_index = np.asarray(column).dtype.kind in "iu" and np.abs(found).max(initial=0) < 2**31
            data[str(key)] = found.astype(np.int32) if is_index else found

        def raw(outputs: Callable[..., Any], point: jax.Array, constants: Constants, row: Mapping[str, Any]) -> Any:
            def u(at: Any) -> Any:
                at = jnp.asarray(at, point.dtype)
                if at.size != point.size:
                    raise PinnionError(f"{name} calls u on shape {at.shape}, but u takes one point, {point.shape}.")
                at = at.reshape(point.shape)
                return self.present(self.shown(at, outputs(at), constants))

            own, named = row if is_dict else row.get("values"), named_by(given.fn, constants)
            takes_data = given.data is not None or _wants_third(given.fn, named)
            return jnp.asarray(given.fn(u, point, *[own] * takes_data, **named))

        with jax.enable_x64(), blamed({}):
            shape = jax.eval_shape(
                lambda *given: raw(lambda at: jnp.full(self.outputs, at.sum()), *given),
                points[0],
                self.unknowns | self.parameters,
                {key: column[0] for key, column in data.items()},
            )
        if sum(size > 1 for size in shape.shape) > 1 or shape.size == 0:
            raise PinnionError(
                f"{name} returns shape {shape.shape} for one point, but must return a number or a vector. A shape "
                "(n,) against (n, 1) broadcasts to (n, n): look for one in its data."
            )
        return FunctionRegion(
            name=name,
            role="equation" if is_equation else "condition",
            terms={name: shape.size * (1 + (shape.dtype.kind == "c"))},
            box=self.box,
            points=points,
            data=data,
            residual=lambda *given: as_reals(raw(*given)),
        )

    def scales(self) -> Scales:
        return scales.estimate(self)

    def shown(self, x: jax.Array, outputs: jax.Array, constants: Constants) -> jax.Array:
        return self._shown(x, outputs, constants)

    def present(self, outputs: jax.Array) -> jax.Array | dict[str, jax.Array]:
        values = self._fields(outputs)
        return values[..., 0] if len(self.fields) == 1 else {name: values[..., i] for i, name in enumerate(self.fields)}

    def _describe(self, term: str) -> str:
        given = self._written[term]
        if isinstance(given, Residual):
            return f"a function, at {len(given.points)} points"
        if isinstance(given, Observed):
            return f"{given.expression} = {np.size(given.values)} observed values"
        return f"{given.lhs} = {given.rhs}" if isinstance(given, sp.Eq) else f"{given} = 0"

    def __str__(self) -> str:
        lines = []
        for region in self.regions:
            places = [
                f"{name} = {low:g}" if low == high else f"{low:g} <= {name} <= {high:g}"
                for name, (low, high) in zip(self.coordinates, region.box, strict=True)
                if region.points is None
            ]
            lines += [
                f"{term}: {self._describe(term)}{'  for ' * bool(places)}{', '.join(places)}" for term in region.terms
            ]
        lines += [f"{term}: {self._describe(term)}  held by the ansatz" for term in self.exact]
        return "\n".join(lines + [f"ansatz: {field} -> {form}" for field, form in self._ansatz.items()])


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


def _wants_third(fn: Callable[..., Any], named: Constants) -> bool:
    """Whether `fn` has a third positional parameter, which neither a default nor one of the `named` fills."""
    return any(
        p.kind is p.VAR_POSITIONAL
        or (at == 2 and p.kind < p.KEYWORD_ONLY and p.default is p.empty and p.name not in named)
        for at, p in enumerate(inspect.signature(fn).parameters.values())
    )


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
