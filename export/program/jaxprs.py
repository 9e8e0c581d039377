"""Walking a jaxpr and those inside it, and running one in JAX."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

T = TypeVar("T")
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

# Primitives that only call a jaxpr, whatever they mean to differentiation or batching, and the parameter that holds it.
CALLS = {
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def nested(jaxpr: ClosedJaxpr | Jaxpr, repeats: int = 1) -> Iterator[tuple[ClosedJaxpr | Jaxpr, int]]:
    """The jaxpr and all those inside it, each with how often the scans around it run it."""
    yield jaxpr, repeats
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner, repeats * (equation.params["length"] if equation.primitive.name == "scan" else 1))


def scan_groups(operands: Sequence[T], params: Mapping[str, Any]) -> tuple[list[T], list[T], list[T]]:
    """A scan's constants, its carry, and the arrays that it runs along."""
    if "ft_in" in params:  # newer JAX
        constants, carried, _ = (len(group) for group in params["ft_in"].unpack())
    else:
        constants, carried = params["num_consts"], params["num_carry"]
    start = constants + carried
    return list(operands[:constants]), list(operands[constants:start]), list(operands[start:])


def linear_solve(operands: Sequence[Any], *, const_lengths: Any, jaxprs: Any) -> tuple[Any, ...]:
    """The jaxpr that a `custom_linear_solve` calls, and then its arguments."""
    start = const_lengths.matvec + const_lengths.vecmat
    return jaxprs.solve, *operands[start : start + const_lengths.solve], *operands[sum(const_lengths) :]


def fingerprint(*values: Any) -> str:
    """A digest of jaxprs, arrays and plain values. Two jaxprs that share one compute the same."""
    named = functools.cache(repr)

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(text, value))})"
        if isinstance(value, ClosedJaxpr):
            return text((value.jaxpr, value.consts))
        if isinstance(value, Jaxpr):
            return of_jaxpr(value)
        if isinstance(value, type) or not hasattr(value, "__array__"):
            return repr(value)
        is_key = not isinstance(value.dtype, np.dtype)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return f"{named(value.dtype)}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"

    @functools.cache
    def of_jaxpr(jaxpr: Jaxpr) -> str:
        numbers = {variable: at for at, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [named(a.aval) + text(np.asarray(a.val)) if isinstance(a, Literal) else numbers[a] for a in atoms]

        lines = [named(variable.aval) for variable in numbers]
        for each in jaxpr.eqns:
            name = each.primitive.name
            params = each.params[CALLS[name]] if name in CALLS else [*each.params.items()]
            lines.append(f"{name}{read(each.invars)}{text(params)}")
            numbers.update(zip(each.outvars, itertools.count(len(numbers))))
        return f"{{{';'.join(lines)};{read(jaxpr.outvars)}}}"

    return hashlib.sha256(text(values).encode()).hexdigest()


def quickly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit` with `quick_options`, for arrays. Functions with the same jaxpr share their code."""
    own: dict[Any, Any] = {}

    def call(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        if (kind := (tree, *((leaf.shape, leaf.dtype) for leaf in leaves))) not in own:
            traced = jax.jit(fn).trace(*arguments)
            own[kind] = _compiled(
                _Traced((kind, jax.tree.structure(traced.out_info), fingerprint(traced.jaxpr)), traced)
            )
        return own[kind](*arguments)

    return call


@dataclass(frozen=True)
class _Traced:
    key: Any
    traced: Any = field(compare=False)


@functools.lru_cache(64)
def _compiled(function: _Traced) -> Any:
    return function.traced.lower().compile(quick_options())


@functools.cache
def quick_options() -> dict[str, Any]:
    """XLA's options for a function that runs only a few times: it compiles five times sooner. Not every XLA has all."""
    nothing = jax.jit(lambda x: x).lower(0)

    def known(options: dict[str, Any]) -> bool:
        try:
            nothing.compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return _QUICK if known(_QUICK) else {name: value for name, value in _QUICK.items() if known({name: value})}
