"""Evaluates a jaxpr, under a trace, with our rules in place of JAX's primitives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from pinnion.export.program.jaxprs import CALLS, linear_solve, scan_groups

from . import _complex, _conversions, _hyperbolic, _indexing, _linalg, _loops, _sorting, _windows
from ._refusals import REFUSED, Refusal

# A rule takes a primitive's real operands and its parameters. What it emits is final.
_RULES: dict[str, Callable[..., Any]] = {
    **_conversions.RULES,
    **_hyperbolic.RULES,
    **_indexing.RULES,
    **_linalg.RULES,
    **_windows.RULES,
    **_sorting.RULES,
}


class _Pair(NamedTuple):
    """A complex array. IREE's own complex types fail in too many operations and on too many targets."""

    real: Any
    imag: Any


def evaluate(closed: ClosedJaxpr | Jaxpr, *arguments: Any) -> list[Any]:
    jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, constants), *arguments], strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        dtype = getattr(atom.aval, "dtype", None)
        return _constant(np.asarray(atom.val, dtype) if isinstance(dtype, np.dtype) else atom.val)  # else a random key

    for eqn in jaxpr.eqns:
        traceback = eqn.source_info.traceback
        try:
            with source_info_util.user_context(traceback, name_stack=eqn.source_info.name_stack), eqn.ctx.manager:
                results = _apply(eqn, [read(atom) for atom in eqn.invars])
        except Refusal as refusal:
            refusal.lines += [(frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else [])]
            raise
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def is_wide(jaxpr: Jaxpr) -> bool:
    """Whether any value is of a type that JAX has only under `enable_x64`."""
    dtypes = set(_dtypes(jaxpr)).union(*map(_dtypes, _equations(jaxpr)))
    return any(str(dtype) in ("float64", "int64", "uint64", "complex128") for dtype in dtypes)


def _apply(eqn: JaxprEqn, operands: list[Any]) -> Any:
    name, params = eqn.primitive.name, eqn.params
    if refused := _refused(eqn):
        raise Refusal(*refused)
    if name in CALLS and name not in _CONTROL:
        return evaluate(params[CALLS[name]], *operands)
    if _is_joint(eqn):
        return evaluate(jax.make_jaxpr(partial(_loops.fold, **params))(*map(_array, eqn.invars)), *operands)
    if name in _CONTROL and any(map(_needs_rule, [eqn, *_inner(eqn)])):
        return _CONTROL[name](*operands, **params)
    if any(inner.primitive.name in _indexing.RULES or _refused(inner) for inner in _inner(eqn)):
        raise Refusal(f"indexing or linear algebra inside {name}", "Call the inner function directly")
    if _is_complex(eqn):
        return _apply_complex(eqn, operands)
    return _apply_real(eqn, operands, params)


def _apply_real(eqn: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> Any:
    if rule := _RULES.get(eqn.primitive.name):
        return rule(*operands, **params)
    return eqn.primitive.bind(*operands, **params)


def _apply_complex(eqn: JaxprEqn, operands: list[Any]) -> Any:
    name, params = eqn.primitive.name, eqn.params
    if name in _Pair._fields:
        return getattr(operands[0], name)
    if name == "complex":
        return _Pair(*jnp.broadcast_arrays(*operands))
    if name in _complex.LINEAR and params.get("update_jaxpr") is None:
        parts = [
            _apply_real(eqn, [x[n] if isinstance(x, _Pair) else x for x in operands], _complex.part(params, n))
            for n in range(2)
        ]
        if not eqn.primitive.multiple_results:
            return _Pair(*parts)
        return [
            _Pair(a, b) if _complex_type(_array(v).dtype) else a for v, a, b in zip(eqn.outvars, *parts, strict=True)
        ]
    if name not in _complex.RULES:
        raise Refusal(f"{name} of complex numbers", "Write it in terms of their real and imaginary parts")
    shapes = tuple(map(_array, eqn.invars))
    results = evaluate(_expansion(name, shapes, tuple(params.items())), *operands)
    return results if eqn.primitive.multiple_results else results[0]


@lru_cache(maxsize=1024)
def _expansion(name: str, shapes: tuple[Any, ...], params: tuple[tuple[str, Any], ...]) -> ClosedJaxpr:
    return jax.make_jaxpr(partial(_complex.RULES[name], **dict(params)))(*shapes)


def _jit(*operands: Any, jaxpr: ClosedJaxpr, **_: Any) -> list[Any]:
    return jax.jit(partial(evaluate, jaxpr))(*operands)  # never cached: two calls must not share `_loops.owned` arrays


def _cond(index: Any, *operands: Any, branches: tuple[ClosedJaxpr, ...], **params: Any) -> list[Any]:
    if platforms := params.get("branches_platforms"):  # lax.platform_dependent: JAX's answer is the CPU's
        return evaluate(next(b for b, p in zip(branches, platforms, strict=True) if not p or "cpu" in p), *operands)
    return lax.switch(index, [partial(evaluate, branch) for branch in branches], *operands)


def _while(*operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> list[Any]:
    start = cond_nconsts + body_nconsts

    def test(carry: list[Any]) -> Any:
        return evaluate(cond_jaxpr, *operands[:cond_nconsts], *carry)[0]

    def body(carry: list[Any]) -> list[Any]:
        return evaluate(body_jaxpr, *operands[cond_nconsts:start], *carry)

    return _loops.while_loop(test, body, list(operands[start:]), batched=bool(cond_jaxpr.out_avals[0].shape))


def _scan(*operands: Any, jaxpr: Any, length: int, **params: Any) -> list[Any]:
    constants, carry, xs = scan_groups(operands, params)
    num_carry = len(carry)
    # IREE would move a transposition of the weights into the loop, and so make it in every turn.
    weights = {id(eqn.invars[1]) for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"}
    constants = [
        lax.optimization_barrier(x) if id(variable) in weights else x
        for x, variable in zip(constants, jaxpr.jaxpr.invars, strict=False)
    ]

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(jaxpr, *constants, *carry, *xs)
        return results[:num_carry], results[num_carry:]

    if _loops.stacks_much(jaxpr.out_avals[num_carry:], length):
        carry, ys = _loops.scan_in_place(body, carry, xs, length, params["reverse"])
    else:
        loops = any(eqn.primitive.name in ("scan", *_linalg.RULES) for eqn in _equations(jaxpr.jaxpr))  # as in `_jit`
        carry, ys = lax.scan(body, carry, xs, length, params["reverse"], 1 if loops else params["unroll"] or True)
    return [*carry, *ys]


_CONTROL: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "custom_linear_solve": lambda *operands, **params: evaluate(*linear_solve(operands, **params)),
    "jit": _jit,
    "scan": _scan,
    "while": _while,
}


def _needs_rule(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in _conversions.RULES and all(jnp.issubdtype(dtype, jnp.floating) for dtype in _dtypes(eqn)):
        return False
    named = name in _RULES or name in ("scan", "cond", "custom_linear_solve")
    return named or _is_joint(eqn) or _is_complex(eqn) or bool(_refused(eqn))


def _is_joint(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reduce" and len(eqn.outvars) > 1


def _refused(eqn: JaxprEqn) -> tuple[str, str] | None:
    name = eqn.primitive.name
    if name.startswith("random_") and any("rbg" in str(dtype) for dtype in _dtypes(eqn)):
        name = "rng_bit_generator"
    return REFUSED.get(name)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        yield from _inner(eqn)


def _inner(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(eqn.params):
        yield from _equations(jaxpr)


def _dtypes(part: Jaxpr | JaxprEqn) -> list[Any]:
    return [atom.aval.dtype for atom in [*part.invars, *part.outvars] if hasattr(atom.aval, "dtype")]


def _array(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)


def _is_complex(eqn: JaxprEqn) -> bool:
    return any(map(_complex_type, _dtypes(eqn)))


def _complex_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def _constant(value: Any) -> Any:
    if _complex_type(getattr(value, "dtype", None)):
        return _Pair(np.asarray(value).real.copy(), np.asarray(value).imag.copy())
    return value
