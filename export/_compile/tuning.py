"""The choices that make a program fast and do not change its answers: tile sizes and CPU flags."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from jax.extend.core import ClosedJaxpr

from pinnion.export._kernels import cpu
from pinnion.export.program.jaxprs import nested
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Family, Kind

_CALL_OPERATIONS = 10e6  # enough arithmetic to hide the cost of a call from Python
_LOOP_CALLS = 5  # what a step costs when it cannot be in a compiled loop
_CACHE_BYTES = 1 << 18
_TILE_BYTES = 1 << 23  # of one array of a CPU's tile. Beyond this, more rows only lengthen the build and take memory
_LARGE_ROW_BYTES = _TILE_BYTES // 128
_GPU_BYTES = 1 << 29
_SHARED_BYTES = 1 << 15
BLOCK_SUMS_BYTES = 1 << 18  # each block that shares a stage has sums of its own, so they must be small

METADATA = "tuning"  # the key in a manifest's metadata


@dataclass(frozen=True)
class Settings:
    """What `build(..., tune=True)` searches, with the values that suit most programs."""

    tile_scale: float = 1.0  # on the rows in a CPU's largest tile
    panel_kib: int = 16  # how much of a matrix product's right operand is kept in the level 1 cache
    aggressive_fusion: bool = False  # IREE's; it breaks some loops ("does not dominate this use")

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> Settings:
        """Those recorded in a manifest, which may come from a later release, or be damaged."""
        try:
            given = metadata.get(METADATA, {}).get("settings", {})
            return Settings(**{k: type(v)(given.get(k, v)) for k, v in asdict(Settings()).items()})
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise PinnionError(f"The manifest's metadata has a damaged '{METADATA}'. Export it again.") from None


@dataclass(frozen=True)
class RowCost:
    operations: float
    widest: float  # the bytes of the largest intermediate array
    memory: float  # the bytes of them all
    given: float  # the bytes of the inputs
    weights: int  # how many there are, for all rows

    @property
    def is_large(self) -> bool:
        """Whether a tile of the usual number of rows would hold too many bytes, as it would for images."""
        return max(self.widest, self.given) > _LARGE_ROW_BYTES


def row_cost(jaxpr: ClosedJaxpr, rows: int) -> RowCost:
    """An estimate of what one row costs, from a jaxpr for `rows` of them. Any multiple is taken for the rows."""
    operations, sizes = 0, [rows]
    for inner, repeats in nested(jaxpr):
        for equation in inner.eqns:
            for aval in (variable.aval for variable in equation.outvars):
                shape = getattr(aval, "shape", ())
                depth = 1
                if equation.primitive.name == "dot_general":
                    left = equation.invars[0].aval.shape  # type: ignore[union-attr]
                    depth = 2 * math.prod(left[axis] for axis in equation.params["dimension_numbers"][0][0])
                operations += repeats * depth * math.prod(shape)
                if any(size % rows == 0 for size in shape):
                    sizes.append(math.prod(shape) * aval.dtype.itemsize)  # type: ignore[union-attr]
    given = sum(aval.size * aval.dtype.itemsize for aval in jaxpr.in_avals if aval.shape[:1] == (rows,))
    weights = sum(aval.size for aval in jaxpr.in_avals if aval.shape[:1] != (rows,))
    return RowCost(max(operations / rows, 1), max(sizes) / rows, sum(sizes) / rows, given / rows, weights)


def tiles(kind: Kind, family: Family, cost: RowCost, settings: Settings) -> list[tuple[int, int]]:
    """The (rows, tile) of each function of a stage over rows, smallest first. A CPU's first "map" tile is one row."""
    if family == "block":  # a few arrays must fit in shared memory. The small tile spreads few rows over many blocks
        if kind != "map" or 2 * cost.widest > _SHARED_BYTES or 256 * cost.given > _GPU_BYTES:
            return []
        largest = _power_of_two(_SHARED_BYTES / cost.widest, 2, 256)
        return [(rows, rows) for rows in (max(largest // 8, 1), largest)]
    if family == "gpu":
        largest = _power_of_two(_GPU_BYTES / max(cost.memory, cost.given * cost.is_large), 1, 65536)
        return [(rows, rows) for rows in sorted({min(64, largest), min(2048, largest), largest})]

    def scaled(rows: int) -> int:
        return max(int(min(rows, most) * settings.tile_scale), 1)

    most = _power_of_two(_TILE_BYTES / max(cost.widest, cost.given), 1, 128) if cost.is_large else 2048
    if kind == "sum":
        small, tile = min(32, most), scaled(_power_of_two(_CACHE_BYTES / 2 / cost.widest, 32, 256))
        return [(small, small), (32 * tile, tile)]
    # Rows share the reading of the weights, unless each uses them many times, as along a column.
    least = 16 if cost.operations > 32 * cost.weights > 0 else 128
    largest = scaled(_power_of_two(min(_CALL_OPERATIONS / cost.operations, _CACHE_BYTES / cost.widest), least, 2048))
    # More sizes mean less padding and fewer calls, but a longer compile.
    between = [128, 512] if largest >= 2048 else [128] if largest >= 512 else [64] if largest >= 256 else []
    return [(rows, rows) for rows in sorted({1, min(16, largest), *between, largest})]


def threads(jaxpr: ClosedJaxpr, tiles: int, is_looped: bool) -> int:
    """How many are worth waking for a stage that loops over `tiles`. One alone can stay in a compiled loop of steps."""
    least = _CALL_OPERATIONS * (_LOOP_CALLS if is_looped else 1)
    return max(min(tiles, int(tiles * row_cost(jaxpr, 1).operations / least)), 1)


def cpu_flags(settings: Settings, own_kernels: bool = True) -> list[str]:
    own = [f"{cpu.FLAG}{settings.panel_kib}", *fusion_flags(settings)] if own_kernels else []
    return [*own, "--iree-llvmcpu-stack-allocation-limit=1048576"]


def fusion_flags(settings: Settings) -> list[str]:
    """How IREE forms the dispatches that pinnion's own kernels are made from."""
    return [
        "--iree-opt-level=O2",
        f"--iree-dispatch-creation-enable-aggressive-fusion={str(settings.aggressive_fusion).lower()}",
        *quick_flags(),
    ]


def quick_flags() -> list[str]:
    """Together these halve the compiler's work. The check vectors still test what it gives."""
    return [f"--verify={str(bool(os.environ.get('PINNION_VERIFY_IR'))).lower()}", "--mlir-disable-threading"]


def _power_of_two(size: float, least: int, most: int) -> int:
    return 1 << int(math.log2(min(max(size, least), most)))
