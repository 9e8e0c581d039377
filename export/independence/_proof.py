"""Runs a jaxpr on `Origins` in place of values."""

from __future__ import annotations

import itertools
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

from ._axes import ELEMENTWISE, MOVES, indices, kept_axes, shape_of, worked_axes
from ._origins import Operation, Origins, combined, culprit_of, moved

_EXACT_TURNS = 3  # of a loop, before each element is taken to reach all of its row


class Proof:
    """For a function that was traced with `rows` rows. The flags are `require_independent_rows`'s."""

    def __init__(self, rows: int, noisy: bool, derivatives: bool) -> None:
        self._rows, self._noisy, self._derivatives = rows, noisy, derivatives
        self._at = Operation("", ())
        self.doubt: Operation | None = None  # the first that it could not follow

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
        return replace(found, counted=any(map(self._counts_rows, found.shape)) and np.unique(found.recipe).size > 1)

    def _counts_rows(self, size: int) -> bool:
        return size > 1 and size % self._rows == 0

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
        if result.is_mixed and self._may_keep_apart(eqn, operands):
            self.doubt = self.doubt or self._at
            result = combined(name, [operand for operand in aligned if not operand.is_mixed], shape)
            return replace(combined(name, [], shape) if result.is_mixed else result, counted=False)
        if result.is_mixed and not any(operand.is_mixed for operand in operands):
            result = result if name in ELEMENTWISE and result.culprit else replace(result, culprit=self._at)
        if name == "iota":
            result = replace(result, counted=self._counts_rows(shape[params["dimension"]]))
        if self._noisy and name.startswith("random_"):
            return result
        return result.differing_along(worked_axes(eqn, kept, len(shape)))

    def _may_keep_apart(self, eqn: JaxprEqn, operands: list[Origins]) -> bool:
        """Whether it may choose one row where it seems to take several: by a mask, an index or a group of channels."""
        groups = eqn.params.get("feature_group_count", 1) * eqn.params.get("batch_group_count", 1)
        where = operands[indices(eqn.primitive.name)]
        by_index = bool(where) and not any(each.has_rows for each in where) and not operands[0].is_mixed
        return by_index or self._counts_rows(groups) or any(operand.counted for operand in operands)

    def _cond(self, operands: list[Origins], *, branches: Sequence[ClosedJaxpr], **_: Any) -> list[Origins]:
        index, *given = operands
        results = zip(*(self.run(branch, *given) for branch in branches), strict=True)
        return [combined("cond", [index, *each], each[0].shape) for each in results]

    def _while(self, operands: list[Origins], *, cond_jaxpr: Any, body_jaxpr: Any, **params: Any) -> list[Origins]:
        first, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def turn(carry: list[Origins]) -> list[Origins]:
            (going,) = self.run(cond_jaxpr, *operands[:first], *carry)  # after `jax.vmap`, one for each leading index
            if going.is_mixed and not any(each.is_mixed for each in carry):  # the rows that are done may be masked
                self.doubt, going = self.doubt or self._at, combined("", [], ())
            kept = {axis: axis for axis in range(len(going.shape))}
            after = self.run(body_jaxpr, *operands[first:start], *carry)
            return [combined("while", [each, going.keeping(kept, len(each.shape))], each.shape) for each in after]

        return _after_any_turns(turn, operands[start:], "while")

    def _scan(self, operands: list[Origins], *, jaxpr: ClosedJaxpr, length: int, **params: Any) -> list[Origins]:
        constants, carry, xs = scan_groups(operands, params)
        if length != 1 and not any(0 in x.row_axes for x in xs):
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
        passes_rows_on = any(each.has_rows for each in carry)
        return [replace(each, culprit=each.culprit or self._at) if passes_rows_on else each for each in (*carry, *ys)]

    def _with_derivative(self, eqn: JaxprEqn, operands: list[Origins], results: list[Origins]) -> list[Origins]:
        """A user's own rule may mix rows where the function does not. Its results then count as mixed."""
        on_rows = any(operand.has_rows for operand in operands)
        varied = [n for n, atom in enumerate(eqn.invars) if _is_inexact(atom) and operands[n].has_rows == on_rows]
        varying = [n for n, var in enumerate(eqn.outvars) if _is_inexact(var)]
        avals = [atom.aval for atom in eqn.invars], [eqn.outvars[n].aval for n in varying]

        def pull_back(given: list[jax.Array], cotangents: list[jax.Array]) -> Any:
            def function(*own: jax.Array) -> list[jax.Array]:
                inputs = dict(enumerate(given)) | dict(zip(varied, own, strict=True))
                found = eqn.primitive.bind(*inputs.values(), **eqn.primitive.get_bind_params(eqn.params))
                return [found[n] for n in varying]

            return jax.vjp(function, *(given[n] for n in varied))[1](cotangents)

        def transposed(given: list[jax.Array], cotangents: list[jax.Array]) -> Any:
            return jax.linear_transpose(partial(pull_back, given), cotangents)(pull_back(given, cotangents))

        backward = _traced(pull_back, *avals)
        if backward is None:  # if the program needs it, tracing that will say why
            return results
        if not on_rows:  # it is given a tile's sum, so it must be linear, as a clipped gradient is not
            if eqn.primitive.name == "custom_vjp_call" and _traced(transposed, *avals) is None:
                self.doubt = self.doubt or self._at
            return results
        self._derivatives = False
        pulled = self.run(backward, *operands, *(results[n] for n in varying))
        self._derivatives = True
        wrong = [each for n, each in zip(varied, pulled, strict=True) if not each.is_from(operands[n])]
        everywhere = [replace(each.keeping({}, 0), culprit=each.culprit or self._at) for each in wrong]
        how = " ".join(each.digest for each in pulled)
        return [combined(how, [result, *everywhere], result.shape) for result in results]


def _after_any_turns(turn: Callable[[list[Origins]], list[Origins]], carry: list[Origins], how: str) -> list[Origins]:
    """Origins only grow, so this ends. Any recipe that is carried may reach any result in a later turn."""
    for count in itertools.count(1):
        after = [combined("", pair, pair[0].shape) for pair in zip(carry, turn(carry), strict=True)]
        after = [each.spread_within_rows() for each in after] if count > _EXACT_TURNS else after
        if all(map(Origins.adds_nothing_to, after, carry)):
            break
        carry = after
    how = " ".join([how, *(each.digest for each in after)])
    return [combined(how, [each], each.shape) for each in after]


def _traced(function: Callable[..., Any], *avals: Any) -> ClosedJaxpr | None:
    try:
        return jax.make_jaxpr(function)(*avals)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return None


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))
