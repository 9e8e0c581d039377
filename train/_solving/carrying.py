"""Carrying what one network has learnt to another box, other scales, or a wider network."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pinnion.train._networks.ansatz import NETWORK, UNKNOWNS, Ansatz
from pinnion.train._networks.networks import Stored
from pinnion.train._optimisers.objective import POINTS, as_state, data_of
from pinnion.train._problems import scales

from .attempt import State, Trainer
from .program import Formulation

WARM_DAMPING = 1e-3


def placed(trainer: Trainer, box: np.ndarray, sizes: tuple[np.ndarray, np.ndarray] | None = None) -> State:
    """An untrained state on `box`, with this offset and amplitude, or those that the problem suggests there."""
    ansatz = trainer.formulation.ansatz
    part = ansatz.system.within(box)
    found = scales.around(part, *sizes) if sizes and ansatz.scaling else ansatz.first_scales(part)
    points = {name: x for name, x in trainer.untrained.items() if name.startswith(POINTS)}
    return trainer.untrained | ansatz.frame(box, found) | stretched(points, ansatz.system.box, box)


def carried(
    trainer: Trainer,
    source: Ansatz,
    state: State,
    box: np.ndarray,
    sizes: tuple[np.ndarray, np.ndarray] | None = None,
    seen: np.ndarray | None = None,
) -> State:
    """A state on `box` that gives what `state` gives on the box `seen`, by default the same. `source` trained that.

    Only an MLP can take new `sizes`, or look at a part of its box. Another network keeps its scales, and is stretched.
    """
    formulation, old = trainer.formulation, source.at(state)
    network = formulation.ansatz.network
    weights: Stored = {name: state[NETWORK + name] for name in source.network.weights}
    offset, amplitude = old.scales.offset, old.scales.amplitude
    if network.is_adjustable and old.scaling and formulation.ansatz.scaling:
        seen = box if seen is None else seen
        gains, shifts = np.array([np.ptp(seen, axis=1), 2 * (seen.mean(1) - old.box.mean(1))]) / np.ptp(old.box, axis=1)
        weights = old.network.with_inputs(weights, gains, shifts)
        if source.system.held:  # its ramp now rises over another length, from a start that is not to be chosen
            offset, amplitude = formulation.ansatz.scales.offset, amplitude * gains
            sizes = sizes and (offset, sizes[1])
        if sizes:
            weights = old.network.with_outputs(weights, amplitude / sizes[1], (offset - sizes[0]) / sizes[1])
            offset, amplitude = sizes
    elif source.system.held:
        offset = formulation.ansatz.scales.offset
    found = placed(trainer, box, (offset, amplitude))
    return (
        found
        | {NETWORK + name: array for name, array in network.inheriting(weights).items()}
        | {name: state[name] for name in found if name.startswith(UNKNOWNS) and name in state}
        | _adapted(formulation, old, state, box)
        | damped(trainer, WARM_DAMPING)
    )


def _adapted(formulation: Formulation, old: Ansatz, state: State, box: np.ndarray) -> State:
    """The points that training has moved, if they fit. Those of a shape fit only the same problem."""
    found: State = {}
    if (old.system.is_box and formulation.problem.is_box) or str(old.system) == str(formulation.problem):
        for region in formulation.adapted:
            if np.shape(state.get(name := POINTS + region.name, 0)) == formulation.state[name].shape:
                x = stretched({name: state[name]}, old.box, box)[name]
                found |= as_state(region, x, data_of(state, region))
    return found


def damped(trainer: Trainer, damping: float) -> State:
    return {name: np.asarray(damping) for name in trainer.untrained if name.endswith("/damping")}


def stretched(points: Mapping[str, np.ndarray], old: np.ndarray, new: np.ndarray) -> State:
    gains, same = np.ptp(new, axis=1) / np.ptp(old, axis=1), (old == new).all(1)
    return {name: np.where(same, x, new[:, 0] + (x - old[:, 0]) * gains) for name, x in points.items()}


def sizes_of(trainer: Trainer, state: State, x: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each output's mean, and how far its field varies, over the box or at `x`."""
    equations, parts = trainer.estimator.equations, 1 + trainer.formulation.problem.is_complex
    outputs = equations.linearised.outputs(state, state[POINTS + equations.inside.name] if x is None else x)
    return outputs.mean(0), np.repeat(2 * np.sqrt(equations.by_field(outputs.var(0))), parts)
