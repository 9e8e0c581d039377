"""Recognising an initial-value problem, which can be solved a slab of time after another."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass

import numpy as np

from pinnion.runtime import PinnionError

from .regions import VALUES, JetRegion, System


@dataclass(frozen=True)
class InitialValue:
    """A slab starts where the one before it ends: each initial condition's residual is continuous between them."""

    system: System  # whose initial conditions each have data, which is taken from their residuals
    axis: int  # of time
    starts: tuple[JetRegion, ...]  # those conditions; none if the outputs start at their offsets


def initial_value(system: System, axis: int) -> InitialValue:
    """Raises if the problem does not evolve along `axis`."""
    name, (low, high) = system.coordinates[axis], system.box[axis]

    def refusal(why: str) -> PinnionError:
        return PinnionError(f"This problem cannot march along {name}: {why}. Leave `march` out.")

    if system.unknowns:
        raise refusal("its unknowns belong to the whole span")
    if held := [term for term, box in system.exact.items() if box[axis].tolist() != [low, high]]:
        raise refusal(f"its ansatz holds {held[0]}, which later slabs could not take over")
    starts, others, order = [], [], 0
    for region in system.regions:
        terms = " or ".join(region.terms)
        if not isinstance(region, JetRegion) or region.points is not None:
            raise refusal(f"{terms} has points of its own")
        if region.part and axis in region.part.tied:
            raise refusal(f"where {terms} holds depends on {name}")
        x = region.uniform(np.random.default_rng(0), 4)
        stays = (region.places(x)[..., axis] == x[:, axis]).all()
        if stays and region.box[axis].tolist() == [low, low]:
            starts.append(dataclasses.replace(region, data={**region.data, VALUES: np.zeros((1, region.width))}))
        elif stays and region.box[axis].tolist() == [low, high]:
            order = max([order, *(i[axis] for op in region.operators for i, _ in op if region.role == "equation")])
        else:
            raise refusal(f"{terms} holds neither at {name} = {low:g} alone, nor at each {name} by itself")
        others.append(starts[-1] if region.box[axis, 1] == low else region)
    if not order:
        raise refusal(f"no equation has a derivative along {name}")
    if sum(region.width for region in (*starts, *system.held)) < order:
        raise refusal(f"it is of order {order} in {name}, and needs as many conditions at {name} = {low:g}")
    restarting = copy.copy(system)
    restarting.regions = list(others)
    return InitialValue(restarting, axis, tuple(starts))


def find_time(system: System) -> InitialValue | None:
    """Where several coordinates would do, it takes "t", or else the last."""
    for axis in sorted(range(len(system.box)), key=lambda axis: (system.coordinates[axis] != "t", -axis)):
        try:
            return initial_value(system, axis)
        except PinnionError:
            continue
    return None
