"""Walking a jaxpr and those inside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

T = TypeVar("T")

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
