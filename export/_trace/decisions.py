"""The comparisons, choices and branches that a function's arguments can move, and which sides a call of it reaches."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from pinnion.export.program.jaxprs import CALLS, scan_groups
from pinnion.export.program.user_code import users_line

Place = tuple[int, ...]  # an equation's number, after those of the equations and the bodies around it
Reached = dict[Place, jax.Array]  # a Boolean for each side

_ORDERINGS = ("lt", "le", "gt", "ge", "max", "min", "clamp")
_TESTS = ("eq", "ne", "is_finite")
_CHOICES = ("select_n", "cond")
_INEXACT = (
    *("exp", "exp2", "expm1", "log", "log1p", "pow", "cbrt", "rsqrt", "logistic", "tanh", "sinh", "cosh"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf", "erfc"),
)
_WRAPPERS = ("_where", "clip", "relu")  # JAX's functions that are nothing but a decision of their caller's
_JAX = os.path.dirname(jax.__file__) + os.sep
_FORMULAS = ("ops", "scipy", "nn", "numpy/reductions", "numpy/linalg", "numpy/indexing", "lax/slicing")  # in jax._src


class Decision(NamedTuple):
    sides: int
    line: str  # as `users_line` gives it; empty for a library's own
    limits: tuple[float, ...]  # the constants that it compares with
    exact: bool  # whether one side needs such a constant itself


class Decisions:
    """Those of a jaxpr that the `moved` arguments reach."""

    def __init__(self, jaxpr: ClosedJaxpr, moved: Sequence[bool]) -> None:
        self._jaxpr = jaxpr
        self.found: dict[Place, Decision] = {}
        self._inexact: set[Place] = set()
        self.may_not_end = False  # whether they decide how long a loop runs
        self.moved_results = self._follow(jaxpr, moved, (), None)

    def __call__(self, ulps: jax.Array, *arguments: jax.Array) -> tuple[list[jax.Array], Reached]:
        """The jaxpr's results, with each elementary function off by `ulps`, and the sides that any element reached."""
        self._ulps = ulps
        self._around = {place[:depth] for place in (*self.found, *self._inexact) for depth in range(len(place))}
        reached = {place: jnp.zeros(decision.sides, bool) for place, decision in self.found.items()}
        return self._evaluate(self._jaxpr, (), reached, *arguments)

    def _follow(self, closed: Any, moved: Sequence[bool], around: Place, wrapper: JaxprEqn | None) -> list[bool]:
        jaxpr: Jaxpr = getattr(closed, "jaxpr", closed)
        live = {id(v) for v, is_moved in zip(jaxpr.invars, moved, strict=True) if is_moved}
        compared: set[int] = set()
        for number, eqn in enumerate(jaxpr.eqns):
            if any(given := [id(atom) in live for atom in eqn.invars]):
                name, place = eqn.primitive.name, (*around, number)
                chooses = name in _CHOICES and given[0] and id(eqn.invars[0]) not in compared
                if (chooses or name in _ORDERINGS + _TESTS) and (decision := _decision(eqn, wrapper or eqn)):
                    self.found[place] = decision
                    compared.update(id(result) for result in eqn.outvars if result.aval.dtype == bool)  # type: ignore[attr-defined]
                self._inexact.update([place] * (name in _INEXACT))
                results = self._through(eqn, given, place, wrapper)
                live.update(id(variable) for variable, is_moved in zip(eqn.outvars, results, strict=True) if is_moved)
        return [id(atom) in live for atom in jaxpr.outvars]

    def _through(self, eqn: JaxprEqn, given: list[bool], place: Place, wrapper: JaxprEqn | None) -> list[bool]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS:
            body = params[CALLS[name]]
            wraps = getattr(body, "jaxpr", body).debug_info.func_name in _WRAPPERS
            return self._follow(body, given, place, (wrapper or eqn) if wraps else None)
        if name == "cond":
            each = [self._follow(body, given[1:], (*place, n), None) for n, body in enumerate(params["branches"])]
            return [given[0] or any(result) for result in zip(*each, strict=True)]
        if name not in ("scan", "while"):
            return [True] * len(eqn.outvars)
        if name == "scan":
            (constants, carry, along), body = scan_groups(given, params), params["jaxpr"]
        else:
            (tested, constants, carry), along, body = _while_groups(given, params), [], params["body_jaxpr"]
        for _ in range(len(carry) + 1):
            results = self._follow(body, constants + carry + along, place, None)
            if (after := [a or b for a, b in zip(carry, results, strict=False)]) == carry:
                break
            carry = after
        if name == "while" and Decisions(params["cond_jaxpr"], tested + carry).moved_results[0]:
            self.may_not_end, carry = True, [True] * len(carry)
        return carry + results[len(carry) :]

    def _evaluate(self, closed: Any, around: Place, reached: Reached, *arguments: Any) -> tuple[list[Any], Reached]:
        jaxpr, reached = getattr(closed, "jaxpr", closed), dict(reached)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for number, eqn in enumerate(jaxpr.eqns):
            name, place, operands = eqn.primitive.name, (*around, number), [read(atom) for atom in eqn.invars]
            if (name in CALLS and name != "jit") or place in self._around:
                results, reached = self._enter(eqn, place, reached, operands)
            else:
                with eqn.ctx.manager:
                    results = eqn.primitive.bind(*operands, **eqn.params)
                results = results if eqn.primitive.multiple_results else [results]
            if place in self._inexact:
                results = [_off_by(self._ulps, x) for x in results]
            if place in reached:
                sides = _sides(name, operands, results[0], self.found[place].sides)
                reached[place] |= jnp.stack([jnp.any(side) for side in sides])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars], reached

    def _enter(self, eqn: JaxprEqn, place: Place, reached: Reached, operands: list[Any]) -> tuple[list[Any], Reached]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS:
            return self._evaluate(params[CALLS[name]], place, reached, *operands)
        if name == "cond":
            branches = [partial(self._evaluate, body, (*place, n)) for n, body in enumerate(params["branches"])]
            return lax.switch(operands[0], branches, reached, *operands[1:])
        if name == "while":
            tested, constants, carry = _while_groups(operands, params)
            test = jaxpr_as_fun(params["cond_jaxpr"])

            def turn(held: tuple[list[Any], Reached]) -> tuple[list[Any], Reached]:
                new, after = self._evaluate(params["body_jaxpr"], place, held[1], *constants, *held[0])
                going = test(*tested, *held[0])[0]  # under `vmap`, each element of the batch stops by itself
                return [_where(going, a, b) for a, b in zip(new, held[0], strict=True)] if going.ndim else new, after

            return lax.while_loop(lambda held: test(*tested, *held[0])[0].any(), turn, (carry, reached))
        constants, carry, along = scan_groups(operands, params)

        def step(held: tuple[list[Any], Reached], slices: list[Any]) -> tuple[tuple[list[Any], Reached], list[Any]]:
            results, after = self._evaluate(params["jaxpr"], place, held[1], *constants, *held[0], *slices)
            return (results[: len(carry)], after), results[len(carry) :]

        (last, reached), stacked = lax.scan(step, (carry, reached), along, params["length"], params["reverse"])
        return last + stacked, reached


def _decision(eqn: JaxprEqn, call: JaxprEqn) -> Decision | None:
    """`call` is the equation that the user wrote. A library's tests are for NaN and the like, and are left out."""
    name, dtype = eqn.primitive.name, eqn.invars[0].aval.dtype  # type: ignore[attr-defined]
    limits = [atom.val for atom in (*eqn.invars, *call.invars) if isinstance(atom, Literal)]
    line = _line(call, _FORMULAS if name in _ORDERINGS else (*_FORMULAS, "interpreters/ad"))
    if not isinstance(dtype, np.dtype) or dtype.kind == "c" or eqn.params.get("branches_platforms"):
        return None
    if dtype.kind == "i" and name == "clamp":
        line = ""  # JAX adds it to `switch`
    if name == "is_finite" or (name in _TESTS and eqn.invars[0] is eqn.invars[1]):
        limits = [np.nan]
    sides = {"clamp": 3, "select_n": len(eqn.invars) - 1, "cond": len(eqn.params.get("branches", ()))}.get(name, 2)
    constants = tuple(float(limit) for limit in limits if name not in _CHOICES and not np.ndim(limit))
    return Decision(sides, line, constants, name in _TESTS) if line or name in _ORDERINGS else None


def _line(eqn: JaxprEqn, formulas: Sequence[str]) -> str:
    """The user's line, unless another library or one of JAX's `formulas` made the equation."""
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if not frame.file_name.startswith(_JAX):
            return users_line([(frame.file_name, frame.line_num)])
        if frame.file_name.startswith(tuple(f"{_JAX}_src/{part}" for part in formulas)):
            break
    return ""


def _off_by(ulps: jax.Array, x: jax.Array) -> jax.Array:
    """A complex infinity stays as it is: times 1, it would be NaN."""
    return jnp.where(jnp.isfinite(x), x * (1 + ulps * float(jnp.finfo(x.dtype).eps)).astype(x.dtype), x)


def _sides(name: str, operands: Sequence[Any], result: Any, count: int) -> list[Any]:
    if name in _CHOICES:
        return [jnp.asarray(operands[0], np.int32) == side for side in range(count)]
    if name == "clamp":
        low, x, high = operands
        return [x < low, x == result, x > high]
    return [operands[0] < operands[1], operands[0] > operands[1]] if name in ("max", "min") else [result, ~result]


def _while_groups(operands: Sequence[Any], params: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """A loop's constants for its test, those for its body, and its carry."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def _where(going: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
