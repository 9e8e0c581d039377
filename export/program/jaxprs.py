"""Walking a jaxpr and those inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn


def nested(jaxpr: ClosedJaxpr | Jaxpr, repeats: int = 1) -> Iterator[tuple[ClosedJaxpr | Jaxpr, int]]:
    """The jaxpr and all those inside it, each with how often the scans around it run it."""
    yield jaxpr, repeats
    for equation in jaxpr.eqns:
        for inner in _inner(equation):
            yield from nested(inner, repeats * (equation.params["length"] if equation.primitive.name == "scan" else 1))


def _inner(equation: JaxprEqn) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (
            item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, ClosedJaxpr | Jaxpr)
        )
