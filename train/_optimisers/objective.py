"""The loss, tile by tile: its value, its gradient, and the rows of its Jacobian.

Regions of the same form are pooled into a *group*, whose tiles go through the network together. Each row of a tile
then takes the residual of the region that it belongs to. So few distinct kernels are compiled, whatever the number
of conditions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.stages import StageCall
from pinnion.runtime.format.manifest import STEP, Family
from pinnion.runtime.format.slots import RANDOM, TRAINING
from pinnion.train._geometry import points
from pinnion.train._networks.ansatz import NETWORK, UNKNOWNS, Ansatz, Variables
from pinnion.train._networks.networks import ByOperator, Perceptron
from pinnion.train._problems.regions import EMPHASIS, NORMALS, Constants, FunctionRegion, JetRegion, Region

POINTS, DATA, WEIGHTS, KEY = TRAINING + "points/", TRAINING + "data/", TRAINING + "weights/", RANDOM + "key"
POOLS = TRAINING + "pools/"  # points of a shape to draw from, each row with its normal and its emphasis
State = Mapping[str, jax.Array]
Sum = TypeVar("Sum")

GPU_TILE, BLOCK_TILE = 65536, 8
_FEW_SITES = 8  # more are the nodes of an integral


class Tile(NamedTuple):
    """Some rows of a group."""

    x: jax.Array
    belongs: jax.Array  # (rows, regions): which of the group's regions each row is of; padding is of none
    weight: jax.Array  # (rows, width): what each squared residual counts for in the loss
    data: Sequence[Mapping[str, jax.Array]]  # for each region


@dataclass(frozen=True)
class Group:
    ansatz: Ansatz
    regions: Sequence[Region]
    sizes: Sequence[int]  # how many points of each are used in a step

    @property
    def width(self) -> int:
        return self.regions[0].width

    def _at(self, state: State) -> Group:
        return Group(self.ansatz.at(state), self.regions, self.sizes)

    def residuals(self, state: State, variables: Variables, tile: Tile) -> jax.Array:
        """The dimensionless residuals, (rows, width)."""
        group = self._at(state)
        ansatz, first = group.ansatz, self.regions[0]
        weights, constants = ansatz.weights(variables), ansatz.constants(state, variables)
        if isinstance(first, FunctionRegion):

            def at_point(row: Tile) -> jax.Array:
                found = first.residual(lambda x: ansatz.outputs(weights, x[None])[0], row.x, constants, row.data[0])
                return jnp.where(row.belongs[0], group._scaled(first, found), 0)

            return jax.vmap(at_point)(tile)
        places = self._places(tile)
        jets = ansatz.network.jets(weights, places, self._operators)
        return jax.vmap(group._at_point, (None, 0, 0))(constants, group._by_site(places, jets), tile)

    def linearise(self, state: State, variables: Variables, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """`residuals`, and the Jacobian of those times the roots of their weights, (width, rows, flat variables)."""
        factor, group = jnp.sqrt(tile.weight), self._at(state)
        ansatz, rows = group.ansatz, len(tile.x)
        if not (isinstance(self.regions[0], JetRegion) and isinstance(ansatz.network, Perceptron)):

            def at_point(row: Tile, factor: jax.Array) -> tuple[jax.Array, Variables]:
                alone = jax.tree.map(lambda leaf: leaf[None], row)
                found, pullback = jax.vjp(lambda variables: self.residuals(state, variables, alone)[0], variables)
                return found, jax.vmap(pullback)(jnp.diag(factor))[0]

            found, gradients = jax.vmap(at_point, out_axes=(0, 1))(tile, factor)
            return found, ansatz.flatten(jax.tree.map(jnp.conj, gradients), (self.width, rows))

        places = self._places(tile)
        jets, of_weights = ansatz.network.jets_and_jacobian(ansatz.weights(variables), places, self._operators)
        unknowns = {name: value for name, value in variables.items() if name.startswith(UNKNOWNS)}

        def from_jets(jets: ByOperator, unknowns: Variables) -> jax.Array:
            def at_point(unknowns: Variables, *row: Any) -> jax.Array:
                return group._at_point(ansatz.constants(state, unknowns), *row)

            return jax.vmap(at_point)(unknowns, group._by_site(places, jets), tile)

        copies = {name: jnp.broadcast_to(value, (rows, *value.shape)) for name, value in unknowns.items()}
        found, pullback = jax.vjp(from_jets, jets, copies)

        def component(unit: Any) -> jax.Array:
            of_jets, gradients = pullback(factor * unit)
            for name, gradient in of_weights(of_jets).items():
                sites = len(places) // rows
                gradients[NETWORK + name] = (
                    functools.reduce(jnp.add, jnp.split(gradient, sites))
                    if sites <= _FEW_SITES
                    else gradient.reshape(sites, rows, *gradient.shape[1:]).sum(0)
                )
            return ansatz.flatten(jax.tree.map(jnp.conj, gradients), (rows,))

        units = np.eye(self.width, dtype=ansatz.dtype)
        return found, component(1)[None] if self.width == 1 else jax.vmap(component)(units)

    def squares(self, state: State, x: jax.Array, belongs: Any) -> jax.Array:
        """The squared residual, as for `anywhere`."""
        return jnp.sum(self.anywhere(state, x, belongs) ** 2, 1)

    def anywhere(self, state: State, rows: jax.Array, belongs: Any) -> jax.Array:
        """The residuals at any points, or `packed` rows, of regions with no other data. `belongs` is as in a `Tile`."""
        x, marks = unpacked(rows, len(self.ansatz.box))
        data = [
            {
                k: marks[k] if k in marks and r.part else jnp.zeros((len(x), *v.shape[1:]), x.dtype)
                for k, v in r.data.items()
            }
            for r in self.regions
        ]
        belongs = jnp.broadcast_to(belongs, (len(x), len(self.regions)))
        tile = Tile(x, belongs, jnp.ones((len(x), self.width), x.dtype), data)
        return self.residuals(state, self.ansatz.variables(state), tile)

    def losses(self, state: State, tile: Tile, residuals: jax.Array) -> jax.Array:
        """A tile's part of the loss, and then of each term's mean square."""
        squares = jnp.where(tile.belongs[:, :, None], residuals[:, None] ** 2, 0).sum(0)
        shares = jnp.concatenate([self._weights(state)[None], self._shares])
        return jnp.where(shares != 0, shares * squares, 0).sum((1, 2))

    @property
    def _shares(self) -> np.ndarray:
        """What each squared residual counts for in each term's mean, (terms, regions, width)."""
        owners = np.array([np.repeat(list(region.terms), list(region.terms.values())) for region in self.regions])
        shares = [(owners == term) / np.array(self.sizes)[:, None] for term in self.ansatz.system.terms]
        return np.array(shares, self.ansatz.dtype)

    def _weights(self, state: State) -> jax.Array:
        """The same for the loss, (regions, width)."""
        weights = jnp.stack([state[WEIGHTS + term] for term in self.ansatz.system.terms])
        return jnp.sum(weights[:, None, None] * self._shares, 0)

    def tiles(self, state: State, rows: int, *, gathered: bool = False) -> tuple[int, Callable[[Any], Tile]]:
        """How many tiles of `rows` there are, and a function that gives one.

        A tile is cut from a pool of all the points. A worker that has few tiles takes each `gathered`, with no pool.
        """
        total = sum(self.sizes)
        tiles = -(-total // rows)
        starts, weights = np.cumsum([0, *self.sizes], dtype=np.int32), self._weights(state)
        chosen = [self._chosen(state, region, size) for region, size in zip(self.regions, self.sizes, strict=True)]

        def pooled(array: jax.Array, before: int) -> jax.Array:
            after = tiles * rows - before - len(array)
            ends = [jnp.broadcast_to(array[:1], (n, *array.shape[1:])) for n in (before, after)]
            pool = jnp.concatenate([piece for piece in (ends[0], array, ends[1]) if len(piece)])
            return pool.reshape(tiles, rows, *array.shape[1:])

        if not gathered:
            x = pooled(jnp.concatenate([x for x, _ in chosen]), 0)
            data = [
                {k: pooled(v, int(start)) for k, v in own.items()}
                for (_, own), start in zip(chosen, starts, strict=False)
            ]

        def tile(index: Any) -> Tile:
            row = index * rows + jnp.arange(rows, dtype=jnp.int32)
            belongs = (row[:, None] >= starts[:-1]) & (row[:, None] < starts[1:])
            weight = jnp.where(belongs[:, :, None], weights, 0).sum(1)
            if gathered:
                xs, own = zip(
                    *(_rows_of(arrays, row - start) for arrays, start in zip(chosen, starts, strict=False)), strict=True
                )
                for start, later in zip(starts[1:], xs[1:], strict=False):
                    xs = (jnp.where(row[:, None] < start, xs[0], later),)
                return Tile(xs[0], belongs, weight, own)
            pick = functools.partial(
                jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
            )
            return Tile(pick(x), belongs, weight, jax.tree.map(pick, data))

        return tiles, tile

    def _chosen(self, state: State, region: Region, size: int) -> tuple[jax.Array, dict[str, jax.Array]]:
        """A region's points and data, or this step's batch of them."""
        whole = state[POINTS + region.name], data_of(state, region)
        if size == len(whole[0]):
            return whole
        stream = self.ansatz.system.regions.index(region)
        return points.from_pool(state[KEY], [state[STEP], stream, 1], whole, size)

    @property
    def _jet_regions(self) -> list[JetRegion]:
        return [region for region in self.regions if isinstance(region, JetRegion)]

    @property
    def _operators(self) -> list[Any]:
        return sorted({operator for region in self._jet_regions for operator in region.operators})

    def _places(self, tile: Tile) -> jax.Array:
        """Every site of every row, site after site."""
        places = []
        for movers in zip(*(region.sites for region in self._jet_regions), strict=True):
            place = tile.x
            for at, move in enumerate(movers):
                if (moved := move(jnp, tile.x)) is not tile.x:
                    place = jnp.where(tile.belongs[:, at, None], moved, place)
            places.append(place.reshape(-1, place.shape[-1]))
        return jnp.concatenate(places)

    def _by_site(self, places: jax.Array, jets: ByOperator) -> list[ByOperator]:
        region, fields = self._jet_regions[0], self.ansatz.unscale(places, jets)
        sites = [region.by_site(jet.reshape(region.place_count, -1, jet.shape[-1])) for jet in fields.values()]
        return [
            {op: jnp.moveaxis(jet, -2, 0) for op, jet in zip(fields, own, strict=True)}
            for own in zip(*sites, strict=True)
        ]

    def _at_point(self, constants: Constants, jets: Sequence[ByOperator], row: Tile) -> jax.Array:
        found = jnp.zeros(self.width, self.ansatz.dtype)
        unknowns = {name: constants[name] for name in self.ansatz.system.unknowns}
        for at, region in enumerate(self._jet_regions):
            mine, read = row.belongs[at], [{op: site[op] for op in region.operators} for site in jets]
            # Another region's residual may be NaN here. Selecting its inputs too keeps that out of the gradient.
            own_jets, own_unknowns = jax.tree.map(
                lambda leaf, mine=mine: jnp.where(mine, leaf, jax.lax.stop_gradient(leaf)), (read, unknowns)
            )
            parts = region.residual(jnp, row.x, own_jets, {**constants, **own_unknowns}, row.data[at])
            own = self._scaled(region, jnp.concatenate([jnp.ravel(part) for part in parts]))
            found = jnp.where(mine, own * row.data[at][EMPHASIS] if region.part else own, found)
        return found

    def _scaled(self, region: Region, residual: jax.Array) -> jax.Array:
        """A region that is none of the problem's keeps its units."""
        scale = self.ansatz.scales.residuals[region.name] if region.name else np.ones(1)
        return residual.astype(self.ansatz.dtype) * self.ansatz.cast(1 / scale)


class Objective:
    """The loss is the sum over terms of weight * (mean over points of the squared residual).

    With `pooled`, regions share a group even if some need fewer derivatives than the others. That wastes a little
    arithmetic in the network and saves compiling, which suits an optimiser whose time goes elsewhere.
    """

    def __init__(self, ansatz: Ansatz, sizes: Mapping[str, int], *, pooled: bool, tile: int) -> None:
        self.ansatz, self.sizes, self.terms, self._tile = ansatz, sizes, ansatz.system.terms, tile
        alike: dict[Any, list[Region]] = {}
        for region in ansatz.system.regions:
            form: Any = region
            if isinstance(region, JetRegion):
                form = (region.spans, region.width, pooled or region.operators)
            alike.setdefault(form, []).append(region)
        self.groups = [Group(ansatz, same, [sizes[region.name] for region in same]) for same in alike.values()]

    def rows(self, group: Group, family: Family) -> int:
        """The points in a tile: an even number of equal tiles, so that two workers share them fairly."""
        if family == "block":
            return BLOCK_TILE
        total, most = sum(group.sizes), GPU_TILE if family == "gpu" else self._tile
        most = max(most // -(-getattr(group.regions[0], "place_count", 1) // _FEW_SITES), 16)
        tiles = 1 if total <= most else 2 * -(-total // (2 * most))
        return min(total, 16 * -(-total // (16 * tiles)))

    def total(self, call: StageCall, of_tile: Callable[[Group, Tile], Sum], *, shared: bool = True) -> Sum:
        """The sum of `of_tile` over this worker's tiles, or over all of them if the work is not `shared`."""
        total: Any = None
        before, in_loops, in_blocks = np.int32(0), 0, call.family == "block"
        for group in self.groups:
            tiles, tile = group.tiles(call.state, self.rows(group, call.family), gathered=in_blocks)
            # Each group starts at another worker, so that small ones do not all fall to the first.
            first = (
                jnp.mod(call.work[0] - before, call.work[1])
                if in_blocks
                else jax.lax.rem(call.work[0] + before, call.work[1])
            )
            share, looped = (first, call.work[1]) if shared else (0, 1), tiles > 1 or in_blocks
            total = _add_tiles(total, functools.partial(of_tile, group), tile, tiles, *share, looped=looped)
            before, in_loops = before + tiles, in_loops + tiles * looped
        call.workers = max(in_loops, 1)  # every worker works out a tile that is in no loop
        return total

    def value(self, call: StageCall, variables: Variables, *, shared: bool = True) -> jax.Array:
        """The `losses`."""

        def of_tile(group: Group, tile: Tile) -> jax.Array:
            return group.losses(call.state, tile, group.residuals(call.state, variables, tile))

        return self.total(call, of_tile, shared=shared)

    def value_and_gradient(
        self, call: StageCall, variables: Variables, *, shared: bool = True
    ) -> tuple[jax.Array, Variables]:
        """The `losses`, and the direction in which the loss rises fastest."""

        def of_tile(group: Group, tile: Tile) -> tuple[jax.Array, Variables]:
            residuals, pullback = jax.vjp(lambda variables: group.residuals(call.state, variables, tile), variables)
            (gradient,) = pullback(2 * tile.weight * residuals)
            return group.losses(call.state, tile, residuals), jax.tree.map(jnp.conj, gradient)

        return self.total(call, of_tile, shared=shared)


def packed(x: Any, marks: Mapping[str, Any]) -> Any:
    """Points of a shape as rows that also hold their normals and their emphasis. Those of a box have neither."""
    xp = np if isinstance(x, np.ndarray) else jnp
    normals, emphasis = marks.get(NORMALS, xp.zeros_like(x)), marks.get(EMPHASIS, xp.ones_like(x[:, 0]))
    return xp.concatenate([x, normals, emphasis[:, None]], 1)


def unpacked(rows: jax.Array, coordinates: int) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The inverse of `packed`. It takes bare points too."""
    if rows.shape[1] == coordinates:
        return rows, {NORMALS: jnp.zeros_like(rows), EMPHASIS: jnp.ones(len(rows), rows.dtype)}
    return rows[:, :coordinates], {NORMALS: rows[:, coordinates:-1], EMPHASIS: rows[:, -1]}


def data_of(state: Mapping[str, Any], region: Region) -> dict[str, Any]:
    return {key: state[f"{DATA}{region.name}/{key}"] for key in region.data}


def as_state(region: Region, x: Any, marks: Mapping[str, Any]) -> dict[str, Any]:
    """A region's points, with what belongs to their places."""
    return {POINTS + region.name: x} | {f"{DATA}{region.name}/{k}": v for k, v in marks.items() if region.part}


def _rows_of(arrays: Any, rows: jax.Array) -> Any:
    """Those rows of each array, or the nearest that it has."""
    return jax.tree.map(lambda array: jnp.take(array, rows, 0, mode="clip"), arrays)


def _add_tiles(
    total: Any,
    of_tile: Callable[[Tile], Any],
    tile: Callable[[Any], Tile],
    tiles: int,
    first: Any,
    stride: Any,
    *,
    looped: bool,
) -> Any:
    """`total`, which may be None, plus `of_tile` for the tiles `first`, `first + stride` and so on."""
    if not looped:  # no loop and no select, so that a GPU need not read a condition back
        found = jax.tree.map(
            lambda leaf: leaf * jnp.maximum(1 - first, 0).astype(leaf.dtype), of_tile(tile(np.int32(0)))
        )
        return found if total is None else jax.tree.map(jnp.add, total, found)
    one = jax.jit(of_tile, inline=True)  # traced once, for both its shapes and the loop
    if total is None:
        total = jax.tree.map(jnp.zeros_like, one.eval_shape(tile(np.int32(0))))

    def add(turn: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, one(tile(first + turn * stride)))

    # Counted in ones, since IREE carries two copies of every sum through a loop of any other form.
    turns = jax.lax.div(jnp.asarray(tiles - first + stride - 1, jnp.int32), jnp.asarray(stride, jnp.int32))
    return jax.lax.fori_loop(np.int32(0), turns, add, total)
