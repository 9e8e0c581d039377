"""Branches and loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import Graph

from .base import Ints, NotKnown, Unsupported, Value, converted, is_known, operation

Run = Callable[..., list[Value]]  # (graph, *inputs) gives the graph's outputs

_MOST_STEPS = 100_000  # that are counted while tracing


@operation("If")
def _if(condition: Value, *, run: Run, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    if is_known(condition):
        return tuple(run(then_branch if condition.item() else else_branch))
    try:
        return tuple(lax.cond(condition.reshape(()), lambda: run(then_branch), lambda: run(else_branch)))
    except TypeError as error:
        raise Unsupported("whose branches give different shapes, chosen by the values of the inputs") from error


@operation("Loop")
def _loop(limit: Value = None, going: Value = None, *start: Value, run: Run, body: Graph) -> tuple[Value, ...]:
    """The body takes the step, the condition and the carried values. It gives those two, then values to stack."""
    count = len(start)
    if going is None:  # the body's condition is then ignored
        body = body.giving([body.inputs[1], *body.outputs[1:]])
    going = np.array(True) if going is None else going
    steps = _steps(limit, going, start, run, body)
    if steps is None:
        return _until_done(limit, going, start, run, body)

    def step(carried: Sequence[Value], index: Value) -> tuple[list[Value], list[Value]]:
        results = run(body, index, np.array(True), *carried)
        return results[1 : 1 + count], results[1 + count :]

    if not any(isinstance(value, list) for value in start):
        with contextlib.suppress(NotKnown, TypeError):  # a body whose shapes change from step to step is unrolled
            last, stacked = lax.scan(step, list(start), converted(lax.iota(np.int32, steps), np.int64))
            return (*last, *stacked)
    carried, rows = list(start), []
    for index in range(steps):
        carried, row = step(carried, np.array(index, np.int64))
        rows.append(row)
    return (*carried, *map(jnp.stack, zip(*rows, strict=True)))


def _steps(limit: Value, going: Value, start: Sequence[Value], run: Run, body: Graph) -> int | None:
    """How often the loop runs, if that is known: found by running the part of it that the condition depends on."""
    if not (is_known(limit) and is_known(going)):
        return None
    values, places = [going, *start], {0}
    while True:
        part = body.giving(body.outputs[place] for place in sorted(places))
        if (read := {n for n, name in enumerate(body.inputs[1:]) if name in part.reads}) <= places:
            break
        places |= read
    most = None if limit is None else max(limit.item(), 0)
    for index in range(_MOST_STEPS):
        if not is_known(values[0]):
            return None
        if index == most or not values[0].item():
            return index
        for place, value in zip(sorted(places), run(part, np.array(index, np.int64), *values), strict=True):
            values[place] = value
    return None


def _until_done(limit: Value, going: Value, start: Sequence[Value], run: Run, body: Graph) -> tuple[Value, ...]:
    if len(body.outputs) > 1 + len(start) or any(isinstance(value, list) for value in start):
        raise NotKnown("that collects results for a number of steps which depends on the values of the inputs")
    most = np.iinfo(np.int32).max
    if limit is not None:
        most = min(limit.item(), most) if is_known(limit) else limit.reshape(())

    def step(state: list[Value]) -> list[Value]:
        going, *carried = run(body, *state)
        return [state[0] + 1, jnp.reshape(going, ()), *carried]

    first = [converted(jnp.zeros((), np.int32), np.int64), jnp.reshape(going, ()), *start]
    return tuple(lax.while_loop(lambda state: state[1] & (state[0] < most), step, first)[2:])


@operation("Scan")
def _scan(
    *values: Value,
    run: Run,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Value, ...]:
    if len(values) != len(body.inputs):
        raise Unsupported("of opset 8")
    count = len(values) - num_scan_inputs

    def step(carried: list[Value], now: list[Value]) -> tuple[list[Value], list[Value]]:
        results = run(body, *carried, *now)
        return results[:count], results[count:]

    def turned(x: Value, backwards: int) -> jax.Array:
        return jnp.flip(x, 0) if backwards else x

    given = itertools.zip_longest(values[count:], scan_input_axes, scan_input_directions, fillvalue=0)
    last, stacked = lax.scan(step, list(values[:count]), [turned(jnp.moveaxis(x, a, 0), back) for x, a, back in given])
    results = itertools.zip_longest(stacked, scan_output_axes, scan_output_directions, fillvalue=0)
    return (*last, *(jnp.moveaxis(turned(y, back), 0, axis) for y, axis, back in results))
