"""Derivatives of a multilayer perceptron with respect to its coordinates, pushed forward together.

A *channel* is one derivative of a layer's values. A dense layer acts on every channel alike, so all of them are
stacked into one matmul; an activation mixes them by Faà di Bruno's formula. A weighted sum of derivatives, such as a
Laplacian, obeys the same rules, and so costs one channel instead of one for each of its terms.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Index = tuple[int, ...]  # the order of the derivative along each coordinate
Key = Index | str  # a channel: one derivative, or the name of a sum
Layer = tuple[jax.Array, jax.Array]  # kernel (inputs, outputs) and bias (outputs,)
Activation = Callable[[jax.Array], jax.Array]
Sums = Mapping[str, Mapping[Index, Any]]  # name -> derivative -> real coefficient: a scalar, or one for each point
Channels = dict[Key, jax.Array]


def closure(wanted: Iterable[Index]) -> list[Index]:
    """The derivatives that `wanted` depend on, themselves included, lowest order first."""
    found = {lower for index in wanted for lower in itertools.product(*(range(order + 1) for order in index))}
    return sorted(found, key=lambda index: (sum(index), index))


def push(
    layers: Sequence[Layer],
    activation: Activation,
    channels: Mapping[Index, jax.Array],
    wanted: Iterable[Index],
    sums: Sums | None = None,
) -> Channels:
    """The derivatives `wanted` of the network's outputs, and the weighted `sums`, each (points, outputs).

    `channels` holds the derivatives of the first layer's inputs, each (points, features), for the `closure` of all
    that `wanted` and `sums` name. `activation` is elementwise, and follows every layer but the last.
    """
    wanted, sums = list(wanted), sums or {}
    return dict(zip([*wanted, *sums], _forward(layers, activation, channels, wanted, sums)[0], strict=True))


def push_with_jacobian(
    layers: Sequence[Layer],
    activation: Activation,
    channels: Mapping[Index, jax.Array],
    wanted: Iterable[Index],
    sums: Sums | None = None,
) -> tuple[Channels, Callable[[Channels], list[Layer]]]:
    """What `push` gives, and a function for the rows of the Jacobian with respect to the weights.

    That function takes a cotangent for each result, and returns, for each layer, what `jax.vjp` would for each point
    alone: (points, inputs, outputs) and (points, outputs). Call it once for each residual that a point has.
    """
    wanted, sums = list(wanted), sums or {}
    keys: list[Key] = [*wanted, *sums]
    forward = functools.partial(_forward, layers, activation, channels, wanted, sums)
    shapes = jax.eval_shape(lambda: [x @ kernel for x, (kernel, _) in zip(forward()[1], layers, strict=True)])
    results, pull, inputs = jax.vjp(forward, [jnp.zeros_like(shape) for shape in shapes], has_aux=True)

    def jacobian(cotangents: Channels) -> list[Layer]:
        # The first channel is the value, the only one that a bias reaches.
        return [
            (_total(x[:, :, None] * g[:, None, :] for x, g in zip(xs, gs, strict=True)), gs[0])
            for xs, gs in zip(inputs, pull([cotangents[key] for key in keys])[0], strict=True)
        ]

    return dict(zip(keys, results, strict=True)), jacobian


def _forward(
    layers: Sequence[Layer],
    activation: Activation,
    channels: Mapping[Index, jax.Array],
    wanted: list[Index],
    sums: Sums,
    nudges: Sequence[jax.Array] | None = None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results, and each layer's stacked inputs. `nudges` are added to the layers' stacked outputs."""
    summed = [index for terms in sums.values() for index in terms]
    value = (0,) * len([*wanted, *summed][0])
    below = [lower for index in summed for lower in closure([index]) if lower != index]
    hidden: list[Key] = [*closure([value, *wanted, *below]), *sums]
    last: list[Key] = list(dict.fromkeys([value, *wanted, *sums]))
    sums = {name: {index: jnp.reshape(c, (-1, 1)) for index, c in terms.items()} for name, terms in sums.items()}

    now: Channels = dict(channels.items())
    for name, terms in sums.items():  # the value obeys another rule than its derivatives, and joins a sum last
        now[name] = _total(c * channels[index] * (index != value) for index, c in terms.items())
    inputs = []
    for depth, (kernel, bias) in enumerate(layers):
        keys = last if depth == len(layers) - 1 else hidden
        if depth:
            now = _activate(activation, now, value, keys, sums)
        x = jnp.stack([now[key] for key in keys])
        inputs.append(x)
        z = (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:2], -1)
        now = dict(zip(keys, z if nudges is None else z + nudges[depth], strict=True))
        now[value] += bias
    now |= {name: now[name] + terms[value] * now[value] for name, terms in sums.items() if value in terms}
    return [now[key] for key in [*wanted, *sums]], inputs


def _activate(activation: Activation, z: Channels, value: Index, keys: Sequence[Key], sums: Sums) -> Channels:
    """The channels `keys` of `activation(z)`."""
    along = _directional(activation, z[value])

    def nonlinear(index: Index) -> list[jax.Array]:
        parts = _partitions(index).items()
        return [count * along([z[block] for block in blocks]) for blocks, count in parts if len(blocks) > 1]

    def channel(key: Key) -> jax.Array:
        if key == value:
            return along([])
        if not isinstance(key, str):
            return _total([along([z[key]]), *nonlinear(key)])
        return _total([along([z[key]]), *(c * term for index, c in sums[key].items() for term in nonlinear(index))])

    return {key: channel(key) for key in keys}


def _directional(activation: Activation, z: jax.Array) -> Callable[[Sequence[jax.Array]], jax.Array]:
    """The derivative of `activation` at `z` along each of some directions in turn."""

    def nested(directions: Sequence[jax.Array], z: jax.Array) -> jax.Array:
        if not directions:
            return activation(z)
        return jax.jvp(functools.partial(nested, directions[1:]), (z,), (directions[0],))[1]

    if jnp.iscomplexobj(z):  # it need not be holomorphic, and then its derivative is not one number
        return lambda directions: nested(directions, z)
    derivative = functools.cache(lambda order: nested([jnp.ones_like(z)] * order, z))
    return lambda directions: functools.reduce(operator.mul, directions, derivative(len(directions)))


@functools.cache
def _partitions(index: Index) -> Counter[tuple[Index, ...]]:
    """The ways to share the differentiations of `index` among blocks, and how often each arises."""
    ways: list[list[Index]] = [[]]
    for axis, order in enumerate(index):
        unit = tuple(int(other == axis) for other in range(len(index)))
        for _ in range(order):
            joined = [
                [*way[:at], tuple(map(operator.add, block, unit)), *way[at + 1 :]]
                for way in ways
                for at, block in enumerate(way)
            ]
            ways = [[*way, unit] for way in ways] + joined
    return Counter(tuple(sorted(way)) for way in ways)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)
