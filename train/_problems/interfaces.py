"""Finding the interfaces at which coefficients jump or deltas act, and the pieces that they leave of the domain."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.spatial import KDTree
from sympy.core.function import AppliedUndef

from pinnion.runtime import PinnionError
from pinnion.train._geometry.parts import Part
from pinnion.train._geometry.shapes import PointSet

from .domain import Normal, Side
from .jumps import Crossing, in_divergence_form, interface_levels
from .symbolic import SWITCHES, Cuts, Translator, field_uses, level_of

MOST_PIECES, _MOST_FOR_SOURCES = 32, 4
_PROBES, _LINE = 4096, 2**16


class Interface(NamedTuple):
    level: sp.Expr
    part: Part | None  # None for a plane across one coordinate


class Place(NamedTuple):
    box: np.ndarray
    part: Part | None


class Interfaces:
    """Of some equations.

    Attributes:
        equations: the same, with each flux inside its derivative.
        translator: the one that was given, with the `Cuts`.
        crossings: each place where two pieces meet, with its name.
        is_guess: whether a flux had to be told from what SymPy left of it.
    """

    def __init__(self, translator: Translator, equations: Mapping[str, sp.Expr]) -> None:
        self.translator, self.equations = translator, dict(equations)
        self.crossings: list[tuple[Crossing, Place, str]] = []
        self._box, self._whole, self._random = translator.box, translator.part or Part(), np.random.default_rng(0)
        self._numeric, self._found = functools.cache(translator.numeric), list[Interface]()
        self.is_guess = False
        switching = {name: translator.in_real_symbols(e) for name, e in equations.items() if e.has(*SWITCHES)}
        levels = []
        for name, written in switching.items():
            switching[name] = whole = in_divergence_form(translator, written, name, self._jumps)
            self.is_guess |= whole != written
            for level, is_delta in interface_levels(translator, whole, name).items():
                if level not in levels:
                    self._add(level, is_delta, name)
                    levels.append(level)
        levels += [level for name, whole in switching.items() for level in self._add_sources(whole, name, levels)]
        if levels:
            self.equations = {name: translator.in_real_symbols(e) for name, e in (self.equations | switching).items()}
            switches = sp.Tuple(*self.equations.values()).atoms(*SWITCHES)
            self._cut([*levels, *filter(self._is_on_planes, map(level_of, switches))])

    def _add_sources(self, whole: sp.Expr, name: str, known: Sequence[sp.Expr]) -> Iterator[sp.Expr]:
        """Other jumps need no interface, but fit far better with one. A few get it: in a shape, or beside a delay.

        Those in a plain box do not, since that would change the network under a checkpoint.
        """
        shifts = [(a - x) for use in field_uses(whole) for a in use.args for x in self.translator.symbols]
        has_delay = any(shift.is_number and shift != 0 for shift in shifts)
        for level in sorted(set(map(level_of, whole.atoms(*SWITCHES))) - set(known), key=sp.default_sort_key):
            axes, count = self.translator.axes_of(level), len(self._found)
            if axes and self._is_fixed(level) and (has_delay or axes <= set(self._whole.axes)):
                with contextlib.suppress(PinnionError):
                    self._add(level, False, name)
                    if len(self._found) <= _MOST_FOR_SOURCES:
                        yield level
                        continue
                del self._found[count:]

    def place_of(self, piece: int, part: Part | None) -> Place:
        """What of `part` is in this piece."""
        box, sides = self._box.copy(), self.translator.cuts.pieces[piece]
        for interface, is_above in zip(self._found, sides, strict=True):
            axes = self.translator.axes_of(interface.level)
            if interface.part is None:
                (axis,), place = axes, _place(interface)
                box[axis] = np.clip(box[axis], *((place, np.inf) if is_above else (-np.inf, place)))
            else:
                test = self._numeric((sp.Gt if is_above else sp.Le)(interface.level, 0))
                part = (part or Part()).where(test, axes)
        return Place(box, part)

    def _at(self, level: sp.Expr, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._numeric(level)(PointSet(x, x[:, 0], x))

    @functools.cached_property
    def _probes(self) -> np.ndarray:
        """Points of the domain, its boundary among them, so that a thin coating has some."""
        inner = self._whole.sample(self._box, _PROBES, self._random, gathered=True).x
        if self._whole.shape:
            return np.vstack([inner, replace(self._whole, kind="boundary").sample(self._box, _PROBES, self._random).x])
        return np.vstack([inner, list(itertools.islice(itertools.product(*self._box), _PROBES))])

    def _is_fixed(self, written: sp.Basic) -> bool:
        symbols = written.free_symbols - set(self.translator.symbols)
        return all(isinstance(symbol, Side) for symbol in symbols) and not written.has(AppliedUndef)

    def _zeros(self, level: sp.Expr) -> np.ndarray:
        """Pairs of points just on either side of where it changes sign inside the domain: (2, pairs, coordinates)."""
        axes, x = list(self.translator.axes_of(level)), self._probes
        if is_line := len(axes) == 1:
            x = np.repeat(x[:1], _LINE + 1, 0)
            x[:, axes[0]] = np.linspace(self._box[axes[0], 0], self._box[axes[0], 1], _LINE + 1)
            near = np.repeat(x[None, np.nanargmin(np.abs(self._at(level, x)))], 2 * _PROBES + 1, 0)  # for a thin layer
            near[:, axes[0]] += np.linspace(-1, 1, len(near)) * np.ptp(self._box[axes[0]]) / _LINE
            x = np.unique(np.vstack([x, np.clip(near, *self._box.T)]), axis=0)
        values = self._at(level, x)
        is_clear = np.abs(values) > 1e-12 * np.nanmax(np.abs(values))
        x, above = x[is_clear], values[is_clear] > 0
        if above.all() or not above.any():
            return np.zeros((2, 0, len(self._box)))
        if is_line:
            ends = np.stack([x[:-1], x[1:]])[:, above[:-1] != above[1:]]
        else:
            ends = np.stack([self._random.choice(x[own], _PROBES) for own in (above, ~above)])
        first = self._at(level, ends[0]) > 0
        for _ in range(60):
            middle = ends.mean(0)
            ends[1 * ((self._at(level, middle) > 0) != first), np.arange(len(middle))] = middle
        return ends if is_line else ends[:, self._whole.holds(ends[0])]

    def _jumps(self, coefficient: sp.Piecewise, level: sp.Expr) -> bool:
        """False only if it is plain that it does not."""
        numbers = {self.translator._symbol(k): v.item() for k, v in self.translator.constants.items() if not v.ndim}
        coefficient, level = coefficient.subs(numbers), level.subs(numbers)
        if not self._is_fixed(level) or level.has(Side) or not isinstance(coefficient, sp.Piecewise):
            return True
        ends = self._zeros(level)
        if not (ends.size and self._is_fixed(coefficient)) or all(value.is_number for value, _ in coefficient.args):
            return bool(ends.size)
        before, after = (
            self._at(coefficient, x) for x in ends + 1e-12 * np.sign(ends - ends[::-1]) * np.ptp(self._box, axis=1)
        )
        return not np.allclose(before, after, 1e-7, 1e-9 * np.abs(self._at(coefficient, self._probes)).max())

    def _is_on_planes(self, level: sp.Expr) -> bool:
        """Whether it switches only at planes that are interfaces already."""
        if not self._is_fixed(level) or level.has(Side) or len(self.translator.axes_of(level)) != 1:
            return False
        return all(map(self._is_known, self._planes(level)))

    def _planes(self, level: sp.Expr) -> list[Interface]:
        (axis,) = self.translator.axes_of(level)
        places = self._zeros(level)[0, :, axis]
        return [Interface(self.translator.symbols[axis] - float(f"{place:.14g}"), None) for place in places]

    def _is_known(self, plane: Interface) -> bool:
        (axis,) = self.translator.axes_of(plane.level)
        apart = [other.level - plane.level for other in self._found if other.part is None]
        return any(each.is_number and abs(each) < 1e-10 * np.ptp(self._box[axis]) for each in apart)

    def _add(self, level: sp.Expr, is_delta: bool, name: str) -> None:
        if not self._is_fixed(level):
            raise PinnionError(
                f"{name} has an interface at {level} = 0, which depends on more than the coordinates. Put it at a "
                "fixed place, or smooth the jump, as with sp.tanh."
            )
        axes = self.translator.axes_of(level)
        if isinstance(level, Side):
            assert self._whole.shape
            if any(other.level == -level for other in self._found):
                return
            if len(self._whole.shape.edge(level.region, 16, self._random).x):
                self._found.append(Interface(-level, replace(self._whole, kind="edge", name=level.region)))
        elif not (zeros := self._zeros(level)[0]).size:
            values = np.abs(self._at(level, self._probes))
            if is_delta and values.min() < 1e-6 * values.max():
                raise PinnionError(
                    f"{name} has a delta at {level} = 0, on the boundary of the domain. Write it as a condition there: "
                    "a flux, a force or an initial value."
                )
            if is_delta:
                warnings.warn(f"{name} has a delta at {level} = 0, outside the domain: it does nothing.", stacklevel=4)
        elif len(axes) == 1:
            self._found += [plane for plane in self._planes(level)[: MOST_PIECES + 1] if not self._is_known(plane)]
        else:
            is_plane = all(level.diff(x).is_number for x in self.translator.symbols)
            part = self._whole if is_plane else self._named(level, zeros, name)
            self._found.append(Interface(level, replace(part, onto=self._projection(level), bound=axes)))

    def _projection(self, level: sp.Expr) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
        slopes = [level.diff(x) for x in self.translator.symbols]

        def onto(x: np.ndarray) -> Sequence[np.ndarray]:
            with np.errstate(all="ignore"):
                for _ in range(6):
                    slope = np.stack([self._at(each, x) for each in slopes], 1)
                    size = np.linalg.norm(slope, axis=1, keepdims=True)
                    x = x - self._at(level, x)[:, None] * slope / size**2
                return x, slope / size

        return onto

    def _named(self, level: sp.Expr, zeros: np.ndarray, name: str) -> Part:
        """The edge of a region, or the boundary, that lies along the whole of a curved interface."""
        if (shape := self._whole.shape) and self.translator.axes_of(level) <= set(axes := self._whole.axes):
            size = np.ptp(zeros[:, axes], axis=0).max()
            for part in [
                *(replace(self._whole, kind="edge", name=each) for each in shape.regions),
                *(replace(self._whole, kind="boundary", name=each) for each in shape.boundaries),
            ]:
                try:
                    x = part.sample(self._box, _PROBES, self._random).x
                except PinnionError:
                    continue
                is_on = np.linalg.norm(self._projection(level)(x)[0] - x, axis=1).max() < 0.02 * size
                if is_on and KDTree(x[:, axes]).query(zeros[:, axes])[0].max() < 0.1 * size:
                    return part
        raise PinnionError(
            f"{name} has an interface at {level} = 0, which is no point, plane or named boundary. Name it in the "
            'domain, as in train.Box(...) | train.Ball(..., name="core"), or smooth the jump, as with sp.tanh. If '
            "the coefficient stands outside the derivatives, divide the equation by it."
        )

    def _sides(self, x: np.ndarray) -> np.ndarray:
        return np.array([self._at(each.level, x) > 0 for each in self._found], bool).reshape(-1, len(x)).T

    def _beside(self, interface: Interface, points: PointSet) -> list[np.ndarray]:
        """Points a little to each side of it. A shape's own test has some slack."""
        (axis, *_), is_slack = self.translator.axes_of(interface.level), self._whole.shape is not None
        normals = points.normals if interface.part else np.eye(len(self._box))[[axis]]
        step = normals * (1e-5 if is_slack else 1e-8) * (np.abs(normals) @ np.ptp(self._box, axis=1))[:, None]
        return [points.x - step, points.x + step]

    def _joins(self, interface: Interface, pair: Sequence[tuple[bool, ...]], points: PointSet) -> np.ndarray:
        both = zip(self._beside(interface, points), pair, strict=True)
        return np.all([(self._sides(x) == sides).all(1) for x, sides in both], 0)

    def _cut(self, levels: Sequence[sp.Expr]) -> None:
        inside, pairs = dict[tuple[bool, ...], np.ndarray](), dict[tuple[tuple[bool, ...], ...], Interface]()
        for interface in self._found:
            box = self._box.copy()
            if interface.part is None:
                box[list(self.translator.axes_of(interface.level))] = _place(interface)
            beside = self._beside(interface, (interface.part or self._whole).sample(box, _PROBES, self._random))
            kept = np.all([self._whole.holds(x) for x in beside], 0)
            found = [[tuple(sides) for sides in self._sides(x[kept]).tolist()] for x in beside]
            for pair, *places in zip(zip(*found, strict=True), *(x[kept] for x in beside), strict=True):
                # Where two interfaces cross, a step may pass both. That is no face.
                if pair[0] != pair[1] and pair not in pairs and pair[::-1] not in pairs and _is_common(pair, found):
                    pairs[pair], inside = interface, dict(zip(pair, places, strict=True)) | inside
        for x in self._probes[:_PROBES:8]:
            inside.setdefault(tuple(self._sides(x[None])[0].tolist()), x)
        if len(pieces := sorted(inside)) > MOST_PIECES:
            raise PinnionError(
                f"The interfaces cut the domain into over {MOST_PIECES} pieces. Smooth the coefficient, as with "
                "sp.tanh or a train.Table."
            )
        signs = [{level: 1 if self._at(level, inside[p][None])[0] > 0 else -1 for level in levels} for p in pieces]
        own = [interface.level for interface in self._found]
        cuts = Cuts(own, [*map(self.translator.axes_of, own)], pieces, signs)
        self.translator = replace(self.translator, cuts=cuts)
        for pair, interface in pairs.items():
            self.crossings.append(self._crossing(interface, pair))

    def _crossing(self, interface: Interface, pair: Sequence[tuple[bool, ...]]) -> tuple[Crossing, Place, str]:
        minus, plus = map(self.translator.cuts.pieces.index, pair)
        first, second = (self.place_of(piece, None).box for piece in (minus, plus))
        box = np.stack([np.maximum(first[:, 0], second[:, 0]), np.minimum(first[:, 1], second[:, 1])], 1)
        axes, part = self.translator.axes_of(interface.level), self.translator.part
        if curved := [self.translator.axes_of(each.level) for each in self._found if each.part]:
            test = functools.partial(self._joins, interface, pair)
            part = (interface.part or self._whole).where(test, frozenset().union(*curved))
        normal = [
            sp.S.Zero if at not in axes else Normal(f"n_{name}", real=True) if interface.part else sp.S.One
            for at, name in enumerate(self.translator.coordinates)
        ]
        where = ""
        if interface.part:
            where = f"the edge of {interface.part.name!r}" if interface.level.has(Side) else f"{interface.level} = 0"
        return Crossing(self.translator, minus, plus, normal), Place(box, part), where


def _place(plane: Interface) -> float:
    return 0 - float(plane.level.as_coeff_Add()[0])


def _is_common(pair: tuple[tuple[bool, ...], ...], found: Sequence[Sequence[tuple[bool, ...]]]) -> bool:
    """Whether its pieces differ by one interface, or else meet at more than a few stray points."""
    return sum(a != b for a, b in zip(*pair, strict=True)) == 1 or list(zip(*found, strict=True)).count(pair) > 8
