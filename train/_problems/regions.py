"""What every kind of problem reduces to: named residual terms, each over a set of points."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, ModuleType
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.slots import HIDDEN
from pinnion.train._arguments import numbers
from pinnion.train._geometry.parts import Part
from pinnion.train._geometry.shapes import PointSet

from .derivatives import Index

Operator = tuple[tuple[Index, float], ...]  # a weighted sum of derivatives
Jets = Sequence[Mapping[Operator, Any]]  # for each site, each operator applied to all the real outputs (last axis)
Constants = Mapping[str, Any]  # the unknowns and parameters, by name

NUMBERS = HIDDEN + "numbers"  # among the constants, it stands in for a system's own
INTERIOR = "interior"  # the region that the equations share
VALUES, NORMALS, EMPHASIS = "values", "normals", "weights"  # among the data of a `JetRegion`


def uniform(random: np.random.Generator, box: np.ndarray, n: int) -> np.ndarray:
    return random.uniform(box[:, 0], box[:, 1], (n, len(box)))


def derivative(index: Index) -> Operator:
    return ((index, 1.0),)


def of_constant(operator: Operator) -> float:
    """What it gives for a field that is 1 everywhere."""
    return sum(c for index, c in operator if not any(index))


@dataclass(frozen=True, kw_only=True, eq=False)
class Region:
    """A set of points, and the terms that hold on it. Points are drawn from `box` unless `points` gives them.

    A region that is only a `part` of its box has each point's normal and `Part.emphasis` among its data.
    """

    name: str
    role: Literal["equation", "condition", "observation"]
    terms: Mapping[str, int]  # how many real residuals each term has at a point
    box: np.ndarray  # (coordinates, 2); both ends are equal for a coordinate that is fixed
    part: Part | None = None
    points: np.ndarray | None = None
    data: Mapping[str, np.ndarray]  # a row for each point, or one for all

    @property
    def width(self) -> int:
        return sum(self.terms.values())

    @property
    def is_interior(self) -> bool:
        """Whether it holds equations, at points that it was not given, and is no boundary."""
        return self.role == "equation" and self.points is None and not (self.part and self.part.is_surface)

    @property
    def order(self) -> int:
        """Of its highest derivative, as far as is known."""
        return 0

    def uniform(self, random: np.random.Generator, n: int) -> np.ndarray:
        return self.sample(random, n)[0]

    def sample(
        self, random: np.random.Generator, n: int, box: np.ndarray | None = None, gathered: bool = False
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Fresh points, and the data that belongs to their places."""
        box = self.box if box is None else box
        if self.part is None:
            return uniform(random, box, n), {}
        return (points := self.part.sample(box, n, random, gathered)).x, self.marks(points)

    def marks(self, points: PointSet) -> dict[str, np.ndarray]:
        if self.part is None:
            return {}
        emphasis = self.part.emphasis(points.x, self.order) if self.is_interior else np.ones(len(points.x))
        return {NORMALS: points.normals, EMPHASIS: emphasis}

    def holds(self, x: np.ndarray) -> np.ndarray:
        """Which of the points `x` are in it, if it is no surface."""
        slack = 1e-6 * np.ptp(self.box, axis=1)
        inside = ((self.box[:, 0] - slack <= x) & (x <= self.box[:, 1] + slack)).all(1)
        return inside & self.part.holds(x) if self.part else inside

    def box_within(self, whole: np.ndarray, moved: Any) -> Any:
        """Its box, when the ends of the `whole` domain are `moved`."""
        xp = jnp if isinstance(moved, jax.Array) else np
        low, high = self.box == whole[:, :1], self.box == whole[:, 1:]
        return xp.where(low, moved[:, :1], xp.where(high, moved[:, 1:], np.where(low | high, 0, self.box)))


@dataclass(frozen=True, kw_only=True, eq=False)
class JetRegion(Region):
    """Terms whose derivatives are known beforehand, so that they can be pushed through the network together.

    A site is a place where the fields are evaluated: the point itself, or the far side for a periodic condition.
    Within an integral it is a place for each node, and its points and its jets have a first axis for those.
    `residual(xp, x, jets, constants, data)` gives a list of arrays, `width` numbers in all for each point;
    `xp` is `numpy` or `jax.numpy`.
    """

    operators: tuple[Operator, ...]
    sites: tuple[Callable[[ModuleType, Any], Any], ...]  # (xp, points) -> points
    residual: Callable[[ModuleType, Any, Jets, Constants, Mapping[str, Any]], Sequence[Any]]
    finer: JetRegion | None = None  # the same, with more nodes for its integrals
    within: Callable[[jax.Array], Any] | None = None  # which points are in it, if it has the problem's main equations

    @property
    def order(self) -> int:
        return max(sum(index) for operator in self.operators for index, _ in operator)

    @functools.cached_property
    def spans(self) -> tuple[tuple[int, int], ...]:
        """Where each site begins among the `places`, and how many nodes it has: 0 outside an integral."""
        nodes = [len(found) * (found.ndim == 3) for found in (site(np, self.box[:, :1].T) for site in self.sites)]
        return tuple(zip(np.cumsum([0, *np.maximum(nodes, 1)]).tolist(), nodes, strict=False))

    @property
    def place_count(self) -> int:
        return sum(max(nodes, 1) for _, nodes in self.spans)

    def places(self, x: np.ndarray) -> np.ndarray:
        """Everywhere that the fields are evaluated for the points `x`: (places, points, coordinates)."""
        return np.concatenate([site(np, x).reshape(-1, *x.shape) for site in self.sites])

    def by_site(self, at_places: Any) -> list[Any]:
        return [at_places[first : first + nodes] if nodes else at_places[first] for first, nodes in self.spans]


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionRegion(Region):
    """Terms that are given the fields as a function: `residual(outputs, point, constants, data)` is (width,)."""

    residual: Callable[[Callable[[jax.Array], jax.Array], jax.Array, Constants, Mapping[str, Any]], jax.Array]


@dataclass(frozen=True)
class Scales:
    """Typical sizes, which make a problem dimensionless: output = offset + amplitude * network."""

    offset: np.ndarray  # for each real output
    amplitude: np.ndarray
    residuals: Mapping[str, np.ndarray]  # by region, for each real residual


class System(abc.ABC):
    """What networks, samplers and optimisers know of a `Problem` or an `ODE`.

    A complex field is two real outputs, side by side. Interfaces cut a field into pieces, each with outputs of its own.
    """

    coordinates: tuple[str, ...]
    fields: tuple[str, ...] = ("u",)
    unknowns: dict[str, np.ndarray]
    parameters: dict[str, np.ndarray]
    numbers: tuple[float, ...] = ()  # those that its terms were written with
    box: np.ndarray  # the two ends of each coordinate
    part: Part | None = None  # the domain, if a shape makes it less than the box
    axes: tuple[tuple[int, ...], ...]  # for each scalar field or piece of one, the coordinates that it depends on
    pieces: tuple[int, ...] = ()  # which field each is of, if there are interfaces
    limits: Mapping[int, Sequence[Region]] = MappingProxyType({})  # for those that only equations in regions hold
    is_complex: bool
    regions: list[Region]
    held: Sequence[JetRegion] = ()  # initial conditions that need no training: the outputs start at their offsets
    exact: Mapping[str, np.ndarray] = MappingProxyType({})  # the conditions that an ansatz meets, with their boxes
    _all_terms: tuple[str, ...] = ()  # if some have no region, because they hold whatever the weights

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the residual terms, as losses and weights use them."""
        return self._all_terms or tuple(dict.fromkeys(name for region in self.regions for name in region.terms))

    @property
    def is_box(self) -> bool:
        """Whether it has no shape, no interface and no term that is limited to a part of its box."""
        return not (self.part or self.pieces or any(region.part for region in self.regions))

    @property
    def outputs(self) -> int:
        """How many real numbers the network gives at a point."""
        return len(self.axes) * (1 + self.is_complex)

    def governed(self, x: np.ndarray) -> np.ndarray:
        """For each point and output, whether an equation says anything of it there."""
        found = np.ones((len(x), len(self.axes)), bool)
        for at, regions in self.limits.items():
            found[:, at] = np.any([region.holds(x) for region in regions], 0)
        return np.repeat(found, 1 + self.is_complex, 1)

    def within(self, box: np.ndarray) -> Self:
        """The same terms, on a part of the domain."""
        part = copy.copy(self)
        part.box, part.regions = box, [dataclasses.replace(r, box=r.box_within(self.box, box)) for r in self.regions]
        return part

    def without(self, met: Sequence[Region]) -> Self:
        """For a network that meets some conditions by itself. Their losses are reported as 0."""
        rest = copy.copy(self)
        rest._all_terms, rest.regions = self.terms, [region for region in self.regions if region not in met]
        return rest

    def shown(self, x: jax.Array, outputs: jax.Array, constants: Constants) -> jax.Array:
        """The fields' real parts, from the outputs at the points `x`. Each piece shows the whole of its field."""
        return outputs

    def values(self) -> JetRegion:
        """A region whose residuals are the fields' real parts."""
        kinds, value = list(dict.fromkeys(self.axes)), derivative((0,) * len(self.box))
        sites = np.repeat([kinds.index(axes) for axes in self.axes], 1 + self.is_complex)

        def fields(xp: ModuleType, x: Any, jets: Jets, constants: Constants, data: Any) -> list[jax.Array]:
            outputs: Any = sum((sites == at) * site[value] for at, site in enumerate(jets))
            return [self.shown(x, outputs, constants)]

        return JetRegion(
            name="",
            role="observation",
            terms={"": self.outputs},
            box=self.box,
            part=self.part,
            data={},
            operators=(value,),
            sites=tuple(functools.partial(self._seen_by, axes) for axes in kinds),
            residual=fields,
        )

    def identity(self) -> str:
        """Text that differs between problems, so that one's checkpoint is not taken for another's."""
        return str(self)

    @abc.abstractmethod
    def scales(self) -> Scales:
        """Estimates of the sizes of the outputs and the residuals."""

    @abc.abstractmethod
    def present(self, outputs: jax.Array) -> jax.Array | dict[str, jax.Array]:
        """The real outputs (last axis) in the form that the user knows."""

    def _fields(self, outputs: jax.Array) -> jax.Array:
        """The real outputs as one number for each field."""
        return jax.lax.complex(outputs[..., 0::2], outputs[..., 1::2]) if self.is_complex else outputs

    def at_own_axes(self, outputs: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`outputs(x)`, but each field sees the middle of any coordinate that it does not depend on."""
        result = None
        for axes in dict.fromkeys(self.axes):
            found = outputs(self._seen_by(axes, jnp, x))
            mine = np.repeat([own == axes for own in self.axes], 1 + self.is_complex)
            result = found if result is None else jnp.where(mine, found, result)
        assert result is not None
        return result

    def _seen_by(self, axes: tuple[int, ...], xp: ModuleType, x: Any) -> Any:
        seen = np.isin(np.arange(len(self.box)), axes)
        return x if seen.all() else xp.where(seen, x, self.box.mean(1).astype(x.dtype))


def as_reals(values: jax.Array) -> jax.Array:
    """A flat real vector, with the two parts of a complex number side by side."""
    return jnp.stack([values.real, values.imag], -1).ravel() if jnp.iscomplexobj(values) else values.ravel()


def named_by(fn: Callable[..., Any], constants: Constants) -> dict[str, Any]:
    """Those of `constants` that `fn` takes by keyword."""
    parameters = inspect.signature(fn).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in constants.items() if name in parameters or (takes_any and name != NUMBERS)}


def check_points(points: Any, what: str, system: System) -> np.ndarray:
    """`points` as (n, coordinates), with at least one, all inside the domain."""
    found, size = numbers(points, f"The points of {what}", real=True), len(system.coordinates)
    if found.size == 0:
        raise PinnionError(f"{what} has no points. Give it at least one, or leave it out.")
    if found.ndim == 1 and size == 1:
        found = found[:, None]
    if found.ndim != 2 or found.shape[1] != size:
        raise PinnionError(
            f"The points of {what} have shape {found.shape}, but must be (n, {size}): "
            f"a column for each of {', '.join(system.coordinates)}."
        )
    for name, column, (low, high) in zip(system.coordinates, found.T, system.box, strict=True):
        slack = 1e-6 * (high - low)  # points may have been held in float32
        if (outside := column[(column < low - slack) | (column > high + slack)]).size:
            raise PinnionError(
                f"{what} is outside the domain: it has {name} = {outside[0]:g}, but {name} runs from {low:g} to "
                f"{high:g}. Move it, or widen the domain."
            )
    if system.part and len(outside := found[~system.part.holds(found)]):
        place = ", ".join(f"{system.coordinates[axis]} = {outside[0, axis]:g}" for axis in system.part.axes)
        raise PinnionError(f"{what} is outside the domain: {place} is not in its shape. Move it, or change the shape.")
    return found
