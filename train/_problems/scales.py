"""The typical size of each field and of each residual, found from the problem alone.

Trial fields, constant or smooth, are put into the terms. A field's offset is the constant that its conditions ask
for, and its amplitude is the size at which it balances what drives it. Nothing here depends on the units.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.runtime import PinnionError

from .regions import FunctionRegion, JetRegion, Region, Scales, System, of_constant

SAMPLES = 64
Probe = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (offset, amplitude) -> residuals, (samples, width)


def estimate(system: System) -> Scales:
    probes = {region: probe(system, region) for region in system.regions}
    parts = 1 + system.is_complex
    fields = np.repeat(np.eye(len(system.axes)), parts, axis=1)  # which outputs are each field's
    owners = np.array(system.pieces or range(len(fields)))  # the pieces of a field share its offset and amplitude
    same_field = owners[:, None] == owners
    with np.errstate(all="ignore"):
        offset = _offsets(system, probes, np.kron(same_field, np.eye(parts)))
        amplitude = _amplitudes(probes, offset, fields, owners)
        amplitude = (same_field * amplitude).max(1) @ fields
        residuals = {region.name: _residual_scale(own, offset, amplitude) for region, own in probes.items()}
    return Scales(offset, amplitude, _least(system, residuals))


def _least(system: System, residuals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An equation has its least scale in every piece, since flux lost in a good conductor is missed in a poor one."""
    return {
        region.name: np.min([residuals[other.name] for other in system.regions if other.terms == region.terms], 0)
        for region in system.regions
    }


def around(system: System, offset: np.ndarray, amplitude: np.ndarray) -> Scales:
    """For fields whose sizes are known."""
    with np.errstate(all="ignore"):
        residuals = {r.name: _residual_scale(probe(system, r), offset, amplitude) for r in system.regions}
    return Scales(offset, amplitude, _least(system, residuals))


def off_singular_faces(system: System, region: Region, scales: Scales, x: np.ndarray) -> np.ndarray:
    """Points on a face where the terms have no value, as 1/r has none at 0, move half a spacing inside."""

    def has_values(box: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            found = probe(system, dataclasses.replace(region, box=box))(scales.offset, scales.amplitude)
        return bool(np.isfinite(found).all(1).any())

    x, lengths = x.copy(), np.ptp(region.box, axis=1)
    for axis in np.flatnonzero(lengths) if isinstance(region, JetRegion) else ():
        for end, inward in zip(region.box[axis], (0.5, -0.5), strict=True):
            face = np.where(np.arange(len(lengths))[:, None] == axis, end, region.box)
            if (on_face := x[:, axis] == end).any() and not has_values(face) and has_values(region.box):
                x[on_face, axis] += inward * lengths[axis] / len(x) ** (1 / np.count_nonzero(lengths))
    return x


def probe(system: System, region: Region) -> Probe:
    """Residuals for fields that are `offset + amplitude * sin(k . x + phase)`, with another k at each point."""
    random = np.random.default_rng(0)
    size, outputs = len(system.box), system.outputs
    if region.points is None:
        rows, (x, marks) = np.zeros(SAMPLES, int), region.sample(random, SAMPLES)
    else:
        rows = np.linspace(0, len(region.points) - 1, SAMPLES).round().astype(int)
        x, marks = region.points[rows], {}
    data = {key: column[rows] for key, column in region.data.items()} | marks
    k = random.uniform(2, 4, (SAMPLES, outputs, size)) * random.choice([-1, 1], (SAMPLES, outputs, size))
    k /= np.ptp(system.box, axis=1)
    phase = random.uniform(0, 2 * np.pi, (SAMPLES, outputs)) - k @ system.box.mean(1)
    constants = system.unknowns | system.parameters

    if isinstance(region, FunctionRegion):

        def at_point(offset: jax.Array, amplitude: jax.Array, k: jax.Array, phase: jax.Array, *row: Any) -> jax.Array:
            def trial(at: jax.Array) -> jax.Array:
                return offset + amplitude * jnp.sin(k @ at + phase)

            return region.residual(functools.partial(system.at_own_axes, trial), row[0], constants, row[1])

        compiled = jax.jit(jax.vmap(at_point, (None, None, 0, 0, 0, 0)))

        def call(offset: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
            with jax.enable_x64():
                return np.asarray(compiled(offset, amplitude, k, phase, x, data))

        return call

    assert isinstance(region, JetRegion)
    angles = [np.einsum("nod,...nd->...no", k, site(np, x)) + phase for site in region.sites]
    waves = [
        {
            operator: sum(c * np.prod(k**index, -1) * np.sin(angle + sum(index) * np.pi / 2) for index, c in operator)
            for operator in region.operators
        }
        for angle in angles
    ]

    def evaluate(offset: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
        jets = [{op: of_constant(op) * offset + amplitude * wave for op, wave in site.items()} for site in waves]
        parts = region.residual(np, x, jets, constants, data)
        found = np.column_stack([part if np.ndim(part) else np.full(SAMPLES, part) for part in parts])
        if np.iscomplexobj(found):
            raise PinnionError(f"{' or '.join(region.terms)} is complex, but the problem is real. Write it with sp.I.")
        return found

    return evaluate


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _offsets(system: System, probes: dict[Region, Probe], shared: np.ndarray) -> np.ndarray:
    """For each output, the mean of the values asked for by the conditions that are linear in it and hold no other."""
    zero, units = np.zeros(system.outputs), np.eye(system.outputs)
    asked: list[list[float]] = [[] for _ in units]
    for region, probe in probes.items():
        if region.role == "equation":
            continue
        base = probe(zero, zero)
        step = 2.0**40  # so large that no size of `base` can hide its effect in rounding
        slopes = np.array([(probe(step * unit, zero) - base) / step for unit in units])
        for column in range(region.width):
            (held,) = np.nonzero(slopes[:, :, column].any(1))
            if len(held) == 1:
                slope, again = slopes[held[0], :, column], probe(-2 * step * units[held[0]], zero)[:, column]
                if np.allclose((base[:, column] - again) / (2 * step), slope, rtol=1e-3, atol=0):
                    asked[held[0]].append(-(slope @ base[:, column]) / (slope @ slope))
    asked = [[value for output in np.flatnonzero(row) for value in asked[output]] for row in shared]
    return np.array([np.mean(values) if values else 0.0 for values in asked])


def _amplitudes(probes: dict[Region, Probe], offset: np.ndarray, fields: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Fields that a term drives directly come first, and then those that they drive in turn."""
    units, found = np.eye(len(fields)), np.zeros(len(fields))
    columns, noise, is_weak = [], [], []
    for region, probe in probes.items():
        columns += [functools.partial(_column, probe, column, offset, fields) for column in range(region.width)]
        is_weak += [region.role == "condition" and region.part is not None] * region.width
        # Rounding leaves a little of a condition that the offset meets exactly; that drives nothing.
        rounding = probe(offset * (1 + 1e-15), 0 * offset) - probe(offset, 0 * offset)
        noise += [1e3 * _rms(column) for column in rounding.T]
    # A residual holds a field if taking that one away changes it. All are large, so that no product of them vanishes.
    large = np.full(len(fields), 1e9)
    holds = [
        [f for f, unit in enumerate(units) if not np.array_equal(fn(large), fn(large * (1 - unit)))] for fn in columns
    ]
    while not found.all():
        alone: dict[int, list[float]] = {}
        coupled: dict[int, list[float]] = {}
        on_boundaries: dict[
            int, list[float]
        ] = {}  # a traction ties the pressure to a viscous stress, and that is small
        for fn, held, floor, weak in zip(columns, holds, noise, is_weak, strict=True):
            base = fn(found)
            for f in held:
                if not found[f] and _rms(base) > floor and (size := _balance(fn, found, units[f], base)):
                    (alone if len(set(owners[held])) == 1 else on_boundaries if weak else coupled).setdefault(
                        f, []
                    ).append(size)
        # A weak coupling would ask for a huge amplitude, so there the smallest is believed.
        sizes = {f: max(v) for f, v in alone.items()} or {f: min(v) for f, v in (on_boundaries | coupled).items()}
        if not sizes:
            first = int(np.argmin(found))
            sizes = {first: float(np.abs(offset * fields[first]).max()) or 1.0}
        found[list(sizes)] = list(sizes.values())
    return found


def _column(probe: Probe, column: int, offset: np.ndarray, fields: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
    return probe(offset, amplitude @ fields)[:, column]


def _balance(fn: Callable[..., np.ndarray], found: np.ndarray, unit: np.ndarray, base: np.ndarray) -> float | None:
    """The amplitude at which one more field changes a residual by as much as it already is."""
    low, high, size = -30.0, 30.0, _rms(base)
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (middle, high) if _rms(fn(found + 10**middle * unit) - base) < size else (low, middle)
    return 10**low if low > -30 and high < 30 else None


def _residual_scale(probe: Probe, offset: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
    """How much each residual changes when the fields vary by their amplitudes."""
    change = probe(offset, amplitude) - probe(offset, amplitude / 2)
    usable = np.isfinite(change)
    size = 2 * np.sqrt(np.sum(np.where(usable, change, 0) ** 2, 0) / np.maximum(usable.sum(0), 1))
    return np.where(size > 0, size, 1.0)
