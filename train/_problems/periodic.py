"""Recognising periodic conditions, which a periodic network meets by itself."""

from __future__ import annotations

import numpy as np

from .regions import JetRegion, Region, System, derivative


def periodic_conditions(system: System) -> dict[str, list[Region]]:
    """The coordinates along which every field is smoothly periodic, each with the conditions that say so."""
    found: dict[str, list[Region]] = {}
    equations = [r for r in system.regions if isinstance(r, JetRegion) and r.role == "equation"]
    for axis, name in enumerate(system.coordinates):
        on_faces = [r for r in system.regions if r.role == "condition" and not np.ptp(r.box[axis])]
        joined = [_joined(system, region, axis) for region in on_faces]
        order = max([1, *(i[axis] for region in equations for op in region.operators for i, _ in op)])
        is_whole = all(outputs is not None for outputs in joined) and sum(r.width for r in on_faces) >= order
        if is_whole and set().union(*filter(None, joined)) == set(range(system.outputs)):
            found[name] = on_faces
    return found


def _joined(system: System, region: Region, axis: int) -> set[int] | None:
    """The outputs whose values it joins across `axis`; or None if a periodic field need not meet it."""
    if not isinstance(region, JetRegion) or len(region.sites) != 2 or region.finer:
        return None
    random, constants = np.random.default_rng(0), system.unknowns | system.parameters
    x = region.uniform(random, 4)
    places = np.sort([site(np, x) for site in region.sites], 0)
    if not np.array_equal(places, np.where(np.arange(len(system.box)) == axis, system.box[axis, :, None, None], x)):
        return None
    same = {operator: random.uniform(1, 2, (4, system.outputs)) for operator in region.operators}
    value = derivative((0,) * len(system.box))

    def is_met(change: np.ndarray | float) -> bool:
        other = {operator: jet + change * (operator == value) for operator, jet in same.items()}
        return not np.any(region.residual(np, x, [same, other], constants, {}))

    if not is_met(0):
        return None
    return {output for output, unit in enumerate(np.eye(system.outputs)) if not is_met(unit)}
