"""Walking a jaxpr and those inside it."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params


def nested(jaxpr: ClosedJaxpr | Jaxpr, repeats: int = 1) -> Iterator[tuple[ClosedJaxpr | Jaxpr, int]]:
    """The jaxpr and all those inside it, each with how often the scans around it run it."""
    yield jaxpr, repeats
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner, repeats * (equation.params["length"] if equation.primitive.name == "scan" else 1))
