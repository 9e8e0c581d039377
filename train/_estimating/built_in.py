"""The conditions that a user's Flax module meets whatever its weights, and that a problem may therefore leave out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.train._networks.ansatz import Ansatz
from pinnion.train._networks.networks import Network, Perceptron
from pinnion.train._problems.regions import JetRegion, Jets, Operator, derivative, uniform


def built_in_conditions(ansatz: Ansatz, network: Network | None = None) -> list[JetRegion]:
    """A value or a normal slope that is fixed on a face, or is the same on two opposite faces."""
    network, box = network or ansatz.network, ansatz.system.box
    if isinstance(network, Perceptron):
        return []
    random, size = np.random.default_rng(0), len(box)
    x = np.broadcast_to(uniform(random, box, 4), (size, 2, 4, size))
    x = np.where(np.eye(size, dtype=bool)[:, None, None], box[:, :, None, None], x)  # on each end of each axis
    operators = [derivative(tuple(index)) for index in np.eye(size + 1, size, -1, int).tolist()]
    jets = jax.jit(lambda weights: network.jets(weights, jnp.reshape(x, (-1, size)), operators))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        first, second = (
            jets({name: w + random.normal(0, 0.1, w.shape) for name, w in network.weights.items()}) for _ in range(2)
        )
    found = []
    for axis, order in itertools.product(range(size), (0, 1)):
        operator = operators[order * (axis + 1)]
        change = (np.asarray(first[operator]) - np.asarray(second[operator])).reshape(size, 2, 4, -1)
        typical = np.abs(np.asarray(first[operators[0]])).max() / np.ptp(box[axis]) ** order + np.abs(change).max()
        for signs in [(1, 0), (0, 1), (1, -1)]:
            fixed = np.abs(np.tensordot(signs, change[axis], 1)).max(0) <= 1e-7 * typical
            found += [_condition(box, axis, operator, signs, np.flatnonzero(fixed))] * bool(fixed.any())
    return found


def expects_physical_coordinates(ansatz: Ansatz) -> bool:
    """Whether it would meet more conditions if its coordinates were not scaled."""
    unscaled = ansatz.network.over(np.tile([-1.0, 1.0], (len(ansatz.system.box), 1)))
    as_given, as_meant = (
        {(r.box.tobytes(), r.operators, len(r.sites)) for r in built_in_conditions(ansatz, network)}
        for network in (ansatz.network, unscaled)
    )
    return bool(as_meant - as_given)


def _condition(box: np.ndarray, axis: int, operator: Operator, signs: Sequence[int], outputs: np.ndarray) -> JetRegion:
    ends = [(sign, end) for sign, end in zip(signs, box[axis], strict=True) if sign]
    face = np.where(np.arange(len(box))[:, None] == axis, ends[0][1], box)

    def site(end: float, xp: ModuleType, x: Any) -> Any:
        return xp.where(np.arange(len(box)) == axis, end, x)

    def residual(xp: ModuleType, x: Any, jets: Jets, constants: Any, data: Any) -> list[Any]:
        return [sum(sign * at[operator][..., outputs] for (sign, _), at in zip(ends, jets, strict=True))]

    sites = tuple(functools.partial(site, end) for _, end in ends)
    parts: dict[str, Any] = {"operators": (operator,), "sites": sites, "residual": residual}
    return JetRegion(name="", role="condition", terms={"": len(outputs)}, box=face, data={}, **parts)
