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
from pinnion.train._arguments import numbers

from .derivatives import Index

Operator = tuple[tuple[Index, float], ...]  # a weighted sum of derivatives
Jets = Sequence[Mapping[Operator, Any]]  # for each site, each operator applied to all the real outputs (last axis)
Constants = Mapping[str, Any]  # the unknowns and parameters, by name

INTERIOR = "interior"  # the region that the equations share


def uniform(random: np.random.Generator, box: np.ndarray, n: int) -> np.ndarray:
    return random.uniform(box[:, 0], box[:, 1], (n, len(box)))


def derivative(index: Index) -> Operator:
    return ((index, 1.0),)


def of_constant(operator: Operator) -> float:
    """What it gives for a field that is 1 everywhere."""
    return sum(c for index, c in operator if not any(index))


@dataclass(frozen=True, kw_only=True, eq=False)
class Region:
    """A set of points, and the terms that hold on it. Points are drawn from `box` unless `points` gives them."""

    name: str
    role: Literal["equation", "condition", "observation"]
    terms: Mapping[str, int]  # how many real residuals each term has at a point
    box: np.ndarray  # (coordinates, 2); both ends are equal for a coordinate that is fixed
    points: np.ndarray | None = None
    data: Mapping[str, np.ndarray]  # a row for each point

    @property
    def width(self) -> int:
        return sum(self.terms.values())

    def uniform(self, random: np.random.Generator, n: int) -> np.ndarray:
        return uniform(random, self.box, n)

    def box_within(self, whole: np.ndarray, moved: Any) -> Any:
        """Its box, when the ends of the `whole` domain are `moved`."""
        xp = jnp if isinstance(moved, jax.Array) else np
        return xp.where(
            self.box == whole[:, :1], moved[:, :1], xp.where(self.box == whole[:, 1:], moved[:, 1:], self.box)
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class JetRegion(Region):
    """Terms whose derivatives are known beforehand, so that they can be pushed through the network together.

    A site is a place where the fields are evaluated: the point itself, or the far side for a periodic condition.
    `residual(xp, x, jets, constants, data)` gives a list of arrays, `width` numbers in all for each point;
    `xp` is `numpy` or `jax.numpy`.
    """

    operators: tuple[Operator, ...]
    sites: tuple[Callable[[ModuleType, Any], Any], ...]  # (xp, points) -> points
    residual: Callable[[ModuleType, Any, Jets, Constants, Mapping[str, Any]], Sequence[Any]]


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

    A complex field is two real outputs, side by side.
    """

    coordinates: tuple[str, ...]
    fields: tuple[str, ...] = ("u",)
    unknowns: dict[str, np.ndarray]
    parameters: dict[str, np.ndarray]
    box: np.ndarray  # the two ends of each coordinate
    axes: tuple[tuple[int, ...], ...]  # for each scalar field, the coordinates that it depends on
    is_complex: bool
    regions: list[Region]
    held: Sequence[JetRegion] = ()  # initial conditions that need no training: the outputs start at their offsets
    exact: Mapping[str, np.ndarray] = MappingProxyType({})  # the conditions that an ansatz meets, with their boxes
    _all_terms: tuple[str, ...] = ()  # if some have no region, because they hold whatever the weights

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the residual terms, as losses and weights use them."""
        return self._all_terms or tuple(name for region in self.regions for name in region.terms)

    @property
    def outputs(self) -> int:
        """How many real numbers the network gives at a point."""
        return len(self.axes) * (1 + self.is_complex)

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
        """The fields' real parts, from the outputs at the points `x`."""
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
    return {name: value for name, value in constants.items() if takes_any or name in parameters}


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
    return found
