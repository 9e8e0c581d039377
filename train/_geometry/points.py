"""Where the residuals are evaluated."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from pinnion.runtime import PinnionError
from pinnion.train._arguments import keep_count, numbers

from .parts import Part
from .shapes import PointSet


class Sampler(abc.ABC):
    """Gives the first points of a region."""

    def draw(self, box: np.ndarray, random: np.random.Generator, is_interior: bool) -> np.ndarray:
        """In the whole of `box`."""
        free = box[:, 0] < box[:, 1]
        if not free.any():
            return box[:, :1].T.copy()
        fractions = self._fractions(box, free, random, is_interior)
        points = np.tile(box[:, 0], (len(fractions), 1))
        points[:, free] += fractions * np.ptp(box, axis=1)[free]
        return points

    def draw_in(self, part: Part, box: np.ndarray, random: np.random.Generator, is_interior: bool) -> PointSet:
        return part.sample(box, self.size(box, is_interior, part), random, gathered=True)

    @abc.abstractmethod
    def size(self, box: np.ndarray, is_interior: bool, part: Part | None = None) -> int:
        """How many points it draws, at most."""

    @abc.abstractmethod
    def _fractions(
        self, box: np.ndarray, free: np.ndarray, random: np.random.Generator, is_interior: bool
    ) -> np.ndarray:
        """Points in the unit cube of the `free` coordinates."""


@dataclass(frozen=True)
class Grid(Sampler):
    """A regular grid, ends included, with a spacing of at most `step`: one number, or one for each coordinate."""

    step: float | Sequence[float]

    def __post_init__(self) -> None:
        if not (numbers(self.step, "The step of a Grid", real=True) > 0).all():
            raise PinnionError(f"The step of a Grid must be positive, not {self.step}.")

    def size(self, box: np.ndarray, is_interior: bool, part: Part | None = None) -> int:
        return math.prod(self._sizes(box))

    def draw_in(self, part: Part, box: np.ndarray, random: np.random.Generator, is_interior: bool) -> PointSet:
        """The grid's points that are in it; or on a surface, points as far apart."""
        x, steps = self.draw(box, random, is_interior), np.broadcast_to(self.step, len(box))
        cell = np.prod(steps[np.ptp(box, axis=1) > 0])
        if part.is_surface:
            cells = part.sample(box, 256, random).weights.sum() / cell * steps[part.tied].min()
            return part.sample(box, min(math.ceil(cells), len(x)), random)
        if not len(x := x[part.holds(x)]):
            raise PinnionError(f"No point of Grid({self.step}) is where a term holds. Take a smaller step.")
        return PointSet(x, np.full(len(x), cell), 0 * x)

    def _sizes(self, box: np.ndarray) -> list[int]:
        if np.shape(self.step) not in ((), (len(box),)):
            raise PinnionError(f"A Grid needs one step, or one for each of the {len(box)} coordinates: {self.step}.")
        sizes = [math.ceil(cells * (1 - 1e-9)) + 1 for cells in np.ptp(box, axis=1) / self.step if cells]
        if math.prod(sizes) > 1e8:
            raise PinnionError(f"Grid({self.step}) has {math.prod(sizes):.1e} points. Take a larger step.")
        return sizes

    def _fractions(
        self, box: np.ndarray, free: np.ndarray, random: np.random.Generator, is_interior: bool
    ) -> np.ndarray:
        sizes = self._sizes(box)
        axes = np.meshgrid(*(np.linspace(0, 1, size) for size in sizes), indexing="ij")
        return np.stack(axes, -1).reshape(-1, len(sizes))


@dataclass(frozen=True)
class _Counted(Sampler):
    n: int
    _: KW_ONLY
    boundary: int | None = None

    def __post_init__(self) -> None:
        for field in ("n", *["boundary"] * (self.boundary is not None)):
            if getattr(self, field) == 0:
                raise PinnionError(f"{self} would leave a term with no points. Ask for at least one.")
            keep_count(self, field, "The number of points")

    def size(self, box: np.ndarray, is_interior: bool, part: Part | None = None) -> int:
        is_surface = part is not None and part.is_surface
        if not (size := int(np.count_nonzero(np.ptp(box, axis=1))) - is_surface):
            return 1
        # A face has the interior's spacing, but a line is cheap, and gets half of it.
        on_face = min(self.n, round(self.n ** (size / len(box)) * (2 if size == 1 else 1)))
        faces = 3 if is_surface else 1  # a shape's boundary stands for several of a box
        return self.n if is_interior else min(self.n, faces * on_face) if self.boundary is None else self.boundary

    def _fractions(
        self, box: np.ndarray, free: np.ndarray, random: np.random.Generator, is_interior: bool
    ) -> np.ndarray:
        return self._spread(self.size(box, is_interior), int(free.sum()), random)

    def _spread(self, n: int, size: int, random: np.random.Generator) -> np.ndarray:
        """Any first part of these is evenly spread too. A line gets both its ends."""
        found = qmc.Sobol(size, scramble=size > 1, seed=random).random_base2(math.ceil(math.log2(n)))
        return (np.vstack([[1.0], found]) if size == 1 else found)[:n]


@dataclass(frozen=True)
class Sobol(_Counted):
    """`n` fixed, evenly scattered points for the equations, and `boundary` for each condition."""


@dataclass(frozen=True, kw_only=True)
class Random(_Counted):
    """`n` uniform points for the equations and `boundary` for each condition, drawn afresh `every` so many steps.

    By default that is every step of an Optax optimiser, and never for Gauss-Newton and L-BFGS. 0 is never.
    """

    every: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every:
            keep_count(self, "every", "`every`", least=0)

    def _spread(self, n: int, size: int, random: np.random.Generator) -> np.ndarray:
        return random.random((n, size))

    def draw_in(self, part: Part, box: np.ndarray, random: np.random.Generator, is_interior: bool) -> PointSet:
        n = self.size(box, is_interior, part)
        x, weights, normals = part.sample(box, pool_size(n), random, gathered=True)
        rows = random.choice(len(x), n, replace=False)
        return PointSet(x[rows], weights[rows] * len(x) / n, normals[rows])


@dataclass(frozen=True, kw_only=True)
class Adaptive(_Counted):
    """Like `Sobol`, but `every` so many steps half of each term's points move to where its residual is large.

    By default that is every 10 steps of Gauss-Newton, and every 100 of another optimiser.
    """

    every: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            keep_count(self, "every", "`every`")


CANDIDATES = 8


def pool_size(n: int) -> int:
    """Compiled code knows a shape by a pool of so many of its points, from which it draws `n` at a time."""
    return max(min(16 * n, 2**15), 2 * n)


def uniform(key: jax.Array, streams: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Numbers in (0, 1) that depend only on `key`, the whole numbers `streams`, and their place in the array."""
    return ((bits(key, streams, shape) >> 9).astype(dtype) + 0.5) * 2.0**-23


def bits(key: jax.Array, streams: Sequence[Any], shape: tuple[int, ...]) -> jax.Array:
    # A hash of a counter fuses into whatever uses it. Threefry is several dispatches, and slow to compile.
    for stream in streams:
        key = _mix(key + jnp.asarray(stream).astype(jnp.uint32) + np.uint32(0x9E3779B9))
    return _mix(_mix(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + key) ^ key)


@functools.partial(jax.jit, inline=True)  # traced once for each shape
def _mix(x: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def scatter(key: jax.Array, streams: Sequence[Any], box: Any, like: jax.Array) -> jax.Array:
    """Uniform points in `box`, or each in its own."""
    low, size = box[..., 0].astype(like.dtype), (box[..., 1] - box[..., 0]).astype(like.dtype)
    return low + size * uniform(key, streams, like.shape, like.dtype)


def from_pool(key: jax.Array, streams: Sequence[Any], pool: Any, n: int) -> Any:
    """The same `n` rows of each of its arrays, drawn with replacement."""
    rows = jax.lax.rem(bits(key, streams, (n,)), np.uint32(len(jax.tree.leaves(pool)[0]))).astype(jnp.int32)
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), pool)


def move_to_residual(
    key: jax.Array,
    streams: Sequence[Any],
    fresh: Callable[[Sequence[Any]], jax.Array],
    x: jax.Array,
    squares: Callable[[jax.Array], jax.Array],
    at_once: bool,
) -> jax.Array:
    """Each point competes with a few fresh ones, and wins in proportion to its squared residual.

    Repeated, this draws from a density proportional to the squared residual, with no sort.
    `at_once` takes all the rivals through the network together, as suits a GPU.
    """

    def contender(turn: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        rival = jnp.where(turn == 0, x, fresh([*streams, turn, 0]))
        size = squares(rival)
        return rival, jnp.where(size < jnp.inf, size, 0), uniform(key, [*streams, turn, 1], size.shape, size.dtype)

    def compete(best: tuple[jax.Array, jax.Array], found: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        rival, size, chance = found
        total = best[1] + size
        return jnp.where((chance * total < size)[:, None], rival, best[0]), total

    start, turns = (x, jnp.zeros(len(x), x.dtype)), np.int32(CANDIDATES + 1)
    if at_once:
        return functools.reduce(
            compete, zip(*jax.vmap(contender)(np.arange(turns, dtype=np.int32)), strict=True), start
        )[0]
    return jax.lax.fori_loop(np.int32(0), turns, lambda turn, best: compete(best, contender(turn)), start)[0]
