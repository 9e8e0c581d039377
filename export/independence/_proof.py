"""Runs a jaxpr on `Origins` in place of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from pinnion.export.program.jaxprs import CALLS, linear_solve, scan_groups

from ._axes import ELEMENTWISE, MOVES, kept_axes, shape_of
from ._origins import Operation, Origins, combined, culprit_of, moved

_UPDATES = ("scatter", "dynamic_update_slice")


class Proof:
    """For a function that was traced with `rows` rows, a prime. The flags are `require_independent_rows`'s."""

    def __init__(self, rows: int, noisy: bool, derivatives: bool) -> None:
        self._rows, self._noisy, self._derivatives = rows, noisy, derivatives
        self._at = Operation("", ())
        self.doubt: Operation | None = None  # one that it cannot follow
        self.loose: Operation | None = None  # one that may keep rows apart where they seem to mix, as a mask can

    def run(self, closed: ClosedJaxpr | Jaxpr, *arguments: Origins) -> list[Origins]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constant, constants), *arguments], strict=True)
        )

        def read(atom: Any) -> Origins:
            return self._constant(atom.val) if isinstance(atom, Literal) else values[atom]

        caller = self._at
        for eqn in jaxpr.eqns:
            frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
            self._at = Operation(eqn.primitive.name, (*((f.file_name, f.line_num) for f in frames), *caller.lines))
            values.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))), strict=True))
        self._at = caller
        return list(map(read, jaxpr.outvars))

    def _constant(self, value: Any) -> Origins:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = np.asarray(jax.random.key_data(value)).sum(-1)
        found = Origins.of_values(np.asarray(value))
        if any(map(self._counts_rows, found.shape)) and found.recipe.min() < found.recipe.max():
            self.loose = self.loose or self._at
        return found

    def _counts_rows(self, size: int) -> bool:
        return size > 0 and size % self._rows == 0

    def _apply(self, eqn: JaxprEqn, operands: list[Origins]) -> list[Origins]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS:
            results = self.run(params[CALLS[name]], *operands)
            custom = self._derivatives and name in ("custom_jvp_call", "custom_vjp_call")
            return self._with_derivative(eqn, operands, results) if custom else results
        if name == "custom_linear_solve":
            return self.run(*linear_solve(operands, **params))
        if name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(operands, **params)
        if name in MOVES:
            return self._moved(eqn, operands)
        return [self._combined(eqn, operands, shape_of(var)) for var in eqn.outvars]

    def _moved(self, eqn: JaxprEqn, operands: list[Origins]) -> list[Origins]:
        name, move, culprit = eqn.primitive.name, partial(MOVES[eqn.primitive.name], **eqn.params), culprit_of(operands)
        results = moved(move if eqn.primitive.multiple_results else lambda *parts: [move(*parts)], operands)
        if not culprit and name in ("concatenate", "pad", "rev", "slice", "split"):
            given, made = operands[0], results[0]
            resized = [axis for axis, size in enumerate(given.shape) if made.shape[axis] != size]
            culprit = self._at if {*resized, *eqn.params.get("dimensions", ())} & {*given.row_axes} else None
        if not culprit and name == "reshape" and len(results[0].row_axes) > 1:
            culprit = self._at
        return [replace(result, culprit=culprit) for result in results]

    def _combined(self, eqn: JaxprEqn, operands: list[Origins], shape: tuple[int, ...]) -> Origins:
        name, params = eqn.primitive.name, eqn.params
        if (kept := kept_axes(eqn)) is None:
            self.doubt = self.doubt or self._at
            return combined(name, [], shape)
        aligned = [operand.keeping(axes, len(shape)) for operand, axes in zip(operands, kept, strict=True)]
        result = combined(f"{name} {params.get('y')}", aligned, shape)  # `y` is the exponent of `integer_pow`

        # Along the axes that it works on, its elements are made in different ways.
        passed = {axis for axes in kept[name.startswith(_UPDATES) :] for axis in axes.values()}
        worked = [params["dimension"]] if name == "iota" else [a for a in range(len(shape)) if a not in passed]
        if name not in ELEMENTWISE and not name.startswith(("empty", *["random_"] * self._noisy)):
            result = result.differing_along(worked)

        if name == "iota" and self._counts_rows(shape[params["dimension"]]):
            self.loose = self.loose or self._at
        if result.is_mixed and not any(operand.is_mixed for operand in operands):
            indices = operands[1:2] if name.startswith(("gather", "scatter")) else operands[1 + ("update" in name) :]
            by_count = name.startswith(("gather", "scatter", "dynamic")) and not any(i.has_rows for i in indices)
            if by_count or params.get("feature_group_count", 1) * params.get("batch_group_count", 1) % self._rows == 0:
                self.loose = self.loose or self._at
            if not (name in ELEMENTWISE and result.culprit):
                result = replace(result, culprit=self._at)
        return result

    def _cond(self, operands: list[Origins], *, branches: Sequence[ClosedJaxpr], **_: Any) -> list[Origins]:
        index, *given = operands
        results = zip(*(self.run(branch, *given) for branch in branches), strict=True)
        return [combined("cond", [index, *each], each[0].shape) for each in results]

    def _while(self, operands: list[Origins], *, cond_jaxpr: Any, body_jaxpr: Any, **params: Any) -> list[Origins]:
        first, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def turn(carry: list[Origins]) -> list[Origins]:
            (going,) = self.run(cond_jaxpr, *operands[:first], *carry)  # after `jax.vmap`, one for each leading index
            if going.is_mixed and not any(each.is_mixed for each in carry):  # the rows that are done may be masked
                self.loose = self.loose or self._at
            kept = {axis: axis for axis in range(len(going.shape))}
            after = self.run(body_jaxpr, *operands[first:start], *carry)
            return [combined("while", [each, going.keeping(kept, len(each.shape))], each.shape) for each in after]

        return _after_any_turns(turn, operands[start:], "while")

    def _scan(self, operands: list[Origins], *, jaxpr: ClosedJaxpr, length: int, **params: Any) -> list[Origins]:
        constants, carry, xs = scan_groups(operands, params)
        if not any(0 in x.row_axes for x in xs):
            slices = [x.keeping({axis + 1: axis for axis in range(len(x.shape) - 1)}, len(x.shape) - 1) for x in xs]
            slices = [each.to(x.shape[1:]) for each, x in zip(slices, xs, strict=True)]
            ys = [combined("", [], aval.shape) for aval in jaxpr.out_avals[len(carry) :]]
            after = _after_any_turns(
                lambda both: self.run(jaxpr, *constants, *both[: len(carry)], *slices), [*carry, *ys], str(length)
            )
            return [*after[: len(carry)], *(y.to((length, *y.shape)).differing_along([0]) for y in after[len(carry) :])]

        order, steps, before = slice(None, None, -1 if params["reverse"] else 1), [], carry
        for step in range(length)[order]:
            results = self.run(jaxpr, *constants, *carry, *(x.map(itemgetter((step, ...))) for x in xs))
            carry = results[: len(before)]
            steps.append(results[len(before) :])
        ys = [moved(lambda *parts: [np.stack(parts)], each)[0] for each in zip(*steps[order], strict=True)]
        return [result if result.culprit else replace(result, culprit=self._at) for result in (*carry, *ys)]

    def _with_derivative(self, eqn: JaxprEqn, operands: list[Origins], results: list[Origins]) -> list[Origins]:
        """A user's own rule may mix rows where the function does not. Its results then count as mixed."""
        varied = [n for n, atom in enumerate(eqn.invars) if _is_inexact(atom) and operands[n].has_rows]
        varying = [n for n, var in enumerate(eqn.outvars) if _is_inexact(var)]

        def pull_back(given: list[jax.Array], cotangents: list[jax.Array]) -> Any:
            def function(*own: jax.Array) -> list[jax.Array]:
                inputs = dict(enumerate(given)) | dict(zip(varied, own, strict=True))
                found = eqn.primitive.bind(*inputs.values(), **eqn.primitive.get_bind_params(eqn.params))
                return [found[n] for n in varying]

            return jax.vjp(function, *(given[n] for n in varied))[1](cotangents)

        try:
            backward = jax.make_jaxpr(pull_back)([a.aval for a in eqn.invars], [eqn.outvars[n].aval for n in varying])
        except (NotImplementedError, TypeError, ValueError):  # if the program needs it, tracing that will say why
            return results
        self._derivatives = False
        pulled = self.run(backward, *operands, *(results[n] for n in varying))
        self._derivatives = True
        wrong = [each for n, each in zip(varied, pulled, strict=True) if not each.is_from(operands[n])]
        everywhere = [replace(each.keeping({}, 0), culprit=each.culprit or self._at) for each in wrong]
        return [combined("", [result, *everywhere], result.shape) if wrong else result for result in results]


def _after_any_turns(turn: Callable[[list[Origins]], list[Origins]], carry: list[Origins], how: str) -> list[Origins]:
    """Origins only grow, so this ends, mostly in the second turn."""
    while True:
        after = [combined(how, pair, pair[0].shape) for pair in zip(carry, turn(carry), strict=True)]
        if all(map(Origins.adds_nothing_to, after, carry)):
            return after
        carry = after


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))
