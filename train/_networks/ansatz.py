"""The trial solution: a network, with the scaling around it and the unknown constants beside it."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from pinnion.export.independence import require_independent_rows
from pinnion.export.program.user_code import blamed
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.format.slots import HIDDEN, PARAMS, TRAINING
from pinnion.train._problems.regions import (
    NUMBERS,
    Constants,
    JetRegion,
    Operator,
    Region,
    Scales,
    System,
    derivative,
    of_constant,
)

from .kinds import fitted
from .networks import ByOperator, Weights

NETWORK, UNKNOWNS, PARAMETERS = PARAMS + "network/", PARAMS + "unknowns/", "parameters/"
BOX, OFFSET, AMPLITUDE, RESIDUAL_SCALES = "scales/box", "scales/offset", "scales/amplitude", TRAINING + "scales/"
WAVES = tuple(f"correction/{name}" for name in ("frequencies", "phases", "coefficients"))
Variables = dict[str, jax.Array]


class Ansatz:
    """*Variables* are what an optimiser moves: the state under "params/", with each unknown divided by its size.

    The box and the scales are its *frame*. That is state if it is `framed`. Otherwise it is among the `hidden` numbers,
    which are compiled in unless the state has them.
    """

    def __init__(self, system: System, network: Any, dtype: np.dtype, scaling: bool, seed: int, framed: bool) -> None:
        self.system, self.dtype, self.scaling, self._framed = system, dtype, scaling, framed
        self.box: Any = system.box
        self._waves: list[Any] = []  # a sum of sines that is added to the outputs, if the state has one
        self.scales = self.first_scales(system)
        middle, radius = system.box.mean(1), np.ptp(system.box, axis=1) / 2
        if not scaling:
            middle, radius = 0 * middle, radius**0
        self.network = fitted(network, system, middle, radius, seed)
        # Powers of two, so that dividing and multiplying again changes nothing.
        self._sizes = {
            UNKNOWNS + name: float(np.exp2(np.log2(np.abs(guess).max() or 1).round()))
            for name, guess in system.unknowns.items()
        }
        groups = {NETWORK: self.network.weights, UNKNOWNS: system.unknowns, PARAMETERS: system.parameters}
        self.state = {prefix + name: self.cast(v) for prefix, group in groups.items() for name, v in group.items()}
        self.trained = sorted(name for name in self.state if not name.startswith(PARAMETERS))
        self._require_independent_points()
        self._warn_of_kinks()
        frame = self.frame(system.box, self.scales)
        self.state |= frame if framed else {}
        operators = (op for region in system.regions if isinstance(region, JetRegion) for op in region.operators)
        self._sums = {op: f"{HIDDEN}sum_{at}" for at, op in enumerate(dict.fromkeys(operators)) if len(op) > 1}
        self.hidden = {name: np.array([c for _, c in op], dtype) for op, name in self._sums.items()}
        self.hidden[NUMBERS] = np.array(system.numbers or [0], dtype)
        self.hidden |= {} if framed else {HIDDEN + name: array for name, array in frame.items()}

    def first_scales(self, system: System) -> Scales:
        found = system.scales()
        if self.scaling:
            return found
        ones = {name: scale**0 for name, scale in found.residuals.items()}
        return Scales(found.offset * bool(system.held), found.amplitude**0, ones)

    def frame(self, box: np.ndarray, scales: Scales) -> dict[str, np.ndarray]:
        """As state."""
        residuals = {RESIDUAL_SCALES + r.name: scales.residuals[r.name] for r in self.system.regions}
        found = {BOX: box, OFFSET: scales.offset, AMPLITUDE: scales.amplitude} | residuals
        return {name: self.cast(array) for name, array in found.items()}

    def at(self, state: Mapping[str, Any]) -> Ansatz:
        """Itself, in the frame that `state` holds."""
        moved, where = copy.copy(self), "" if self._framed else HIDDEN
        moved._waves = [state[name] for name in WAVES if name in state]
        if not (self._framed or NUMBERS in state):
            return moved
        residuals = {region.name: state[where + RESIDUAL_SCALES + region.name] for region in self.system.regions}
        moved.box, moved.scales = state[where + BOX], Scales(state[where + OFFSET], state[where + AMPLITUDE], residuals)
        moved.network = self.network.with_sums({op: state.get(name) for op, name in self._sums.items()})
        moved.network = moved.network.over(moved.box) if self.scaling else moved.network
        return moved

    def box_of(self, region: Region) -> Any:
        return region.box_within(self.system.box, self.box)

    def _require_independent_points(self) -> None:
        weights = {name: array for name, array in self.state.items() if name.startswith(NETWORK)}

        def network(state: Weights, x: jax.Array) -> jax.Array:
            return self.network({name.removeprefix(NETWORK): array for name, array in state.items()}, x)

        points = Array((len(self.system.box),), self.dtype.name, rows=True)
        remedy = "A PINN's network must take each point by itself. To normalise, use LayerNorm or fixed scales"
        with blamed({"x": points}):
            require_independent_rows(network, weights, [points], "The network", derivatives=True, remedy=remedy)

    def cast(self, array: np.ndarray) -> np.ndarray:
        """In the program's precision, unless it holds whole numbers."""
        kinds = {"f": self.dtype, "c": np.result_type(self.dtype, np.complex64)}
        return array.astype(kinds.get(array.dtype.kind, array.dtype))

    def variables(self, state: Mapping[str, Any]) -> Variables:
        return {name: state[name] / self._sizes[name] if name in self._sizes else state[name] for name in self.trained}

    def stored(self, variables: Variables) -> Variables:
        """The inverse of `variables`."""
        return {name: value * self._sizes[name] if name in self._sizes else value for name, value in variables.items()}

    def weights(self, variables: Mapping[str, Any]) -> Weights:
        return {name: variables[NETWORK + name] for name in self.network.weights}

    def constants(self, state: Mapping[str, jax.Array], variables: Variables) -> Constants:
        unknowns = self.stored({name: variables[name] for name in self._sizes})
        return (
            {name: unknowns[UNKNOWNS + name] for name in self.system.unknowns}
            | {name: state[PARAMETERS + name] for name in self.system.parameters}
            | ({NUMBERS: state[NUMBERS]} if NUMBERS in state else {})
        )

    def outputs(self, weights: Weights, x: jax.Array) -> jax.Array:
        """The fields at points `x`, as real outputs."""
        value = derivative((0,) * x.shape[-1])
        return self.system.at_own_axes(lambda x: self.unscale(x, {value: self.network(weights, x)})[value], x)

    def unscale(self, x: jax.Array, jets: ByOperator) -> ByOperator:
        """From the network's derivatives to the fields'."""
        if self.system.held:  # the network times a ramp, by Leibniz's rule; there is one coordinate
            rise = self.cast(1 / (self.box[0, 1] - self.box[0, 0])) if self.scaling else 1.0
            ramp = (x - self.cast(self.box[0, 0])) * rise
            orders = {operator: operator[0][0][0] for operator in jets}
            jets = {
                operator: ramp * jets[operator] + n * rise * jets[derivative((n - 1,))] if n else ramp * jets[operator]
                for operator, n in orders.items()
            }
        offset, amplitude = self.cast(self.scales.offset), self.cast(self.scales.amplitude)
        shares = {op: of_constant(op) * (isinstance(offset, jax.Array) or bool(offset.any())) for op in jets}
        found = {
            op: amplitude * jet + shares[op] * offset if shares[op] else amplitude * jet for op, jet in jets.items()
        }
        return {op: jet + self._correction(x, op) for op, jet in found.items()} if self._waves else found

    def _correction(self, x: jax.Array, operator: Operator) -> jax.Array:
        frequencies, phases, coefficients = self._waves
        angles, found = x @ frequencies.T + phases, 0
        for index, c in self.network.terms(operator):
            factor = math.prod(frequencies[:, axis, None] ** n for axis, n in enumerate(index))
            wave = jnp.cos(angles) if sum(index) % 2 else jnp.sin(angles)
            found += wave @ ((-1) ** (sum(index) // 2) * c * factor * coefficients)
        return jnp.asarray(found)

    def flatten(self, variables: Mapping[str, jax.Array], leading: Sequence[int] = ()) -> jax.Array:
        """One real vector, after any `leading` axes."""
        return jnp.concatenate([part.reshape(*leading, -1) for part in jax.tree.leaves(self._reals(variables))], -1)

    def unflatten(self, flat: jax.Array) -> Variables:
        reals = ravel_pytree(self._reals(self.state))[1](flat)
        return {name: jax.lax.complex(*parts) if len(parts) == 2 else parts[0] for name, parts in reals.items()}

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(part.size for part in jax.tree.leaves(self._reals(self.state)))

    def _reals(self, variables: Mapping[str, Any]) -> dict[str, list[Any]]:
        trained = {name: variables[name] for name in self.trained}
        return {name: [v.real, v.imag] if jnp.iscomplexobj(v) else [v] for name, v in trained.items()}

    def _warn_of_kinks(self) -> None:
        order = max(region.order for region in self.system.regions)
        if order > 1 and self.network.is_piecewise_linear(self.weights(self.state)):
            warnings.warn(
                f"The network has a ReLU-like activation, whose second derivative is zero, but the problem has "
                f"derivatives of order {order}. Use a smooth one, such as tanh.",
                stacklevel=5,
            )
