"""Derivatives of a multilayer perceptron with respect to its coordinates, pushed forward together.

A *channel* is one derivative of a layer's values. A dense layer acts on every channel alike, so all of them are
stacked into one matmul; an activation mixes them by Faà di Bruno's formula. A weighted sum of derivatives, such as a
Laplacian, obeys the same rules, and so costs one channel instead of one for each of its terms.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.polynomial import Polynomial

from pinnion.train._problems.derivatives import Index, closure

Key = Index | str  # a channel: one derivative, or the name of a sum
Layer = tuple[jax.Array, jax.Array]  # kernel (inputs, outputs) and bias (outputs,)
Activation = Callable[[jax.Array], jax.Array]
Sums = Mapping[str, Mapping[Index, Any]]  # name -> derivative -> real coefficient: a scalar, or one for each point
Channels = dict[Key, jax.Array]

# Activations whose slope is (value - low) * (high - value).
_SLOPES: dict[Activation, tuple[int, int]] = {jnp.tanh: (-1, 1), jax.nn.sigmoid: (0, 1)}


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
    first, (_, hidden, last) = next(iter(channels.values())), _keys(wanted, sums)
    nudges = [
        [jnp.zeros((len(first), len(bias)), jnp.result_type(first, bias))] * len(own)
        for (_, bias), own in zip(layers, [*[hidden] * len(layers[1:]), last], strict=True)
    ]
    results, pullback, inputs = jax.vjp(forward, nudges, has_aux=True)

    def jacobian(cotangents: Channels) -> list[Layer]:
        # The first channel is the value, the only one that a bias reaches.
        return [
            (_total(x[:, :, None] * g[:, None, :] for x, g in zip(xs, gs, strict=True)), gs[0])
            for xs, gs in zip(inputs, pullback([cotangents[key] for key in keys])[0], strict=True)
        ]

    return dict(zip(keys, results, strict=True)), jacobian


def _keys(wanted: list[Index], sums: Sums) -> tuple[Index, list[Key], list[Key]]:
    """The value's channel; all those of a hidden layer; and those of the last."""
    summed = [index for terms in sums.values() for index in terms]
    value = (0,) * len([*wanted, *summed][0])
    below = [lower for index in summed for lower in closure([index]) if lower != index]
    return value, [*closure([value, *wanted, *below]), *sums], list(dict.fromkeys([value, *wanted, *sums]))


def _forward(
    layers: Sequence[Layer],
    activation: Activation,
    channels: Mapping[Index, jax.Array],
    wanted: list[Index],
    sums: Sums,
    nudges: Sequence[Sequence[jax.Array]] | None = None,
) -> tuple[list[jax.Array], list[list[jax.Array]]]:
    """The results, and the channels of each layer's inputs. `nudges` are added to those of its outputs."""
    value, hidden, last = _keys(wanted, sums)
    sums = {name: {index: jnp.reshape(c, (-1, 1)) for index, c in terms.items()} for name, terms in sums.items()}

    now: Channels = dict(channels.items())
    for name, terms in sums.items():  # the value obeys another rule than its derivatives, and joins a sum last
        now[name] = _total(c * channels[index] * (index != value) for index, c in terms.items())
    inputs = []
    for depth, (kernel, bias) in enumerate(layers):
        keys = last if depth == len(layers) - 1 else hidden
        if depth:
            now = _activate(activation, now, value, keys, sums)
        inputs.append([now[key] for key in keys])
        z = jnp.concatenate(inputs[-1]) @ kernel
        # The gradient of a split is one concatenation; that of slices is a padded copy for each.
        now = dict(zip(keys, jnp.split(z, len(keys)), strict=True))
        if nudges is not None:
            now = {key: now[key] + nudge for key, nudge in zip(keys, nudges[depth], strict=True)}
        now[value] += bias
    now |= {name: now[name] + terms[value] * now[value] for name, terms in sums.items() if value in terms}
    return [*(now[index] for index in wanted), *(now[name] for name in sums)], inputs


def _activate(activation: Activation, z: Channels, value: Index, keys: Sequence[Key], sums: Sums) -> Channels:
    """The channels `keys` of `activation(z)`."""
    indices = [index for key in keys for index in (sums[key] if isinstance(key, str) else [key])]
    along = _directional(activation, z[value], max(1, *map(sum, indices)))

    def nonlinear(index: Index) -> list[jax.Array]:
        parts = _partitions(index).items()
        terms = [(count, along([z[block] for block in blocks])) for blocks, count in parts if len(blocks) > 1]
        return [term if count == 1 else count * term for count, term in terms]

    def channel(key: Key) -> jax.Array:
        if key == value:
            return along([])
        if not isinstance(key, str):
            return _total([along([z[key]]), *nonlinear(key)])
        return _total([along([z[key]]), *(c * term for index, c in sums[key].items() for term in nonlinear(index))])

    return {key: channel(key) for key in keys}


def _directional(activation: Activation, z: jax.Array, order: int) -> Callable[[Sequence[jax.Array]], jax.Array]:
    """The derivative of `activation` at `z` along each of at most `order` directions in turn."""

    def nested(directions: Sequence[jax.Array], z: jax.Array) -> jax.Array:
        if not directions:
            return activation(z)
        return jax.jvp(functools.partial(nested, directions[1:]), (z,), (directions[0],))[1]

    if jnp.iscomplexobj(z):  # it need not be holomorphic, and then its derivative is not one number
        return lambda directions: nested(directions, z)
    derivatives = _derivatives(activation, order, z)
    return lambda directions: functools.reduce(operator.mul, directions, derivatives[len(directions)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivatives(activation: Activation, order: int, z: jax.Array) -> list[jax.Array]:
    """A real activation's value and its derivatives up to `order`."""
    if activation in _SLOPES:
        low, high = _SLOPES[activation]
        value = activation(z)
        slope, factor = (value - low) * (high - value), Polynomial([1])
        found = [value, slope]
        for _ in range(order - 1):  # each further one is the slope times a polynomial in the value
            factor = (factor * -Polynomial.fromroots([low, high])).deriv()
            found.append(slope * functools.reduce(lambda total, c: total * value + c, factor.coef[::-1].tolist()))
        return found
    if order == 0:
        return [activation(z)]
    lower, higher = jax.jvp(functools.partial(_derivatives.fun, activation, order - 1), (z,), (jnp.ones_like(z),))
    return [*lower, higher[-1]]


@_derivatives.defjvp
def _next_derivatives(activation: Activation, order: int, primals: Any, tangents: Any) -> Any:
    """One more derivative is all that a gradient needs, where JAX would go back through every operation."""
    found = _derivatives(activation, order + 1, *primals)
    return found[:-1], [derivative * tangents[0] for derivative in found[1:]]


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
