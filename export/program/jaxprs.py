"""Walking a jaxpr and those inside it, and running one in JAX."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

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
