"""RNN, GRU and LSTM, as loops. The inputs' products are taken for all steps at once, before the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import Node

from .base import OPERATIONS, Unsupported, Value, operation

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}

States = tuple[Value, ...]


@operation("RNN", "GRU", "LSTM")
def _recurrent(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Value = None,
    *,
    node: Node,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    if input_forget:
        raise Unsupported("with input_forget")
    if layout:
        x, h, c = (None if value is None else value.swapaxes(0, 1) for value in (x, h, c))
    size, usual = r.shape[-1], _USUAL[node.kind]
    functions = _activations(activations or usual * len(w), activation_alpha, activation_beta, clip)
    zeros = jnp.zeros((len(w), x.shape[1], size), x.dtype)
    starts = [zeros if value is None else value for value in ((h, c) if node.kind == "LSTM" else (h,))]

    def one_way(d: int) -> tuple[Value, ...]:
        f, *others = functions[d * len(usual) : (d + 1) * len(usual)]
        back = r[d].T
        outer, inner = jnp.split(jnp.zeros(2 * w.shape[1], x.dtype) if bias is None else bias[d], 2)

        def rnn(given: Value, h: Value) -> States:
            return (f(given + h @ back + inner),)

        def gru(given: Value, h: Value) -> States:
            held = h @ back + inner if linear_before_reset else h @ back[:, : 2 * size] + inner[: 2 * size]
            keep, reset = jnp.split(f(given[:, : 2 * size] + held[:, : 2 * size]), 2, -1)
            if linear_before_reset:
                recalled = reset * held[:, 2 * size :]
            else:
                recalled = (reset * h) @ back[:, 2 * size :] + inner[2 * size :]
            return ((1 - keep) * others[0](given[:, 2 * size :] + recalled) + keep * h,)

        def lstm(given: Value, h: Value, c: Value) -> States:
            enter, leave, keep, new = jnp.split(given + h @ back + inner, 4, -1)
            if peepholes is not None:
                enter, keep = enter + peepholes[d, :size] * c, keep + peepholes[d, 2 * size :] * c
            c = f(keep) * c + f(enter) * others[0](new)
            leave = leave if peepholes is None else leave + peepholes[d, size : 2 * size] * c
            return f(leave) * others[1](c, bound=None), c

        cells: dict[str, Callable[..., States]] = {"RNN": rnn, "GRU": gru, "LSTM": lstm}
        start = tuple(jnp.asarray(state[d], x.dtype) for state in starts)
        return _scanned(cells[node.kind], x @ w[d].T + outer, start, lengths, d == 1 or direction == "reverse")

    y, *last = (jnp.stack(results) for results in zip(*map(one_way, range(len(w))), strict=True))
    return (y.transpose(2, 1, 0, 3), *(state.swapaxes(0, 1) for state in last)) if layout else (y.swapaxes(0, 1), *last)


def _scanned(cell: Callable[..., States], given: Value, start: States, lengths: Value, reverse: bool) -> States:
    """Every step's output, and then the last states. Beyond its length, a sequence gives zeros and keeps its states."""

    def step(states: States, now: tuple[Value, Value]) -> tuple[States, Value]:
        after = cell(now[0], *states)
        if lengths is None:
            return after, after[0]
        kept = tuple(jnp.where(now[1], new, old) for new, old in zip(after, states, strict=True))
        return kept, jnp.where(now[1], after[0], 0)

    live = None if lengths is None else (jnp.arange(len(given), dtype=np.int32)[:, None] < lengths)[..., None]
    last, outputs = lax.scan(step, start, (given, live), reverse=reverse)
    return outputs, *last


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: Any) -> list[Any]:
    """Each takes the next of `alphas` and of `betas`, if it has such a parameter."""
    kinds = {kind.lower(): kind for kind in OPERATIONS}
    numbers = {"alpha": list(alphas), "beta": list(betas)}

    def activation(name: str) -> Callable[..., jax.Array]:
        if name.lower() not in kinds:
            raise Unsupported(f"with the activation {name}")
        found = OPERATIONS[kinds[name.lower()]]
        given = {key: left.pop(0) for key, left in numbers.items() if left and key in found.parameters}
        return lambda x, bound=clip: found.function(x if bound is None else jnp.clip(x, -bound, bound), **given)

    return [activation(name) for name in names]
