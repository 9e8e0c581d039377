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
_CACHE_BYTES = 1 << 18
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


def row_cost(jaxpr: ClosedJaxpr, rows: int) -> RowCost:
    """An estimate of what one row costs, from a jaxpr for `rows` of them."""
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
    return RowCost(max(operations / rows, 1), max(sizes) / rows, sum(sizes) / rows)


def tiles(kind: Kind, family: Family, cost: RowCost, settings: Settings) -> list[tuple[int, int]]:
    """The (rows, tile) of each function of a stage over rows, smallest first. A CPU's first "map" tile is one row."""
    if family == "block":  # a few arrays must fit in shared memory. The small tile spreads few rows over many blocks
        if kind != "map" or 2 * cost.widest > _SHARED_BYTES:
            return []
        largest = _power_of_two(_SHARED_BYTES / cost.widest, 2, 256)
        return [(rows, rows) for rows in (max(largest // 8, 1), largest)]
    if family == "gpu":
        largest = _power_of_two(_GPU_BYTES / cost.memory, 16, 65536)
        return [(rows, rows) for rows in sorted({min(64, largest), min(2048, largest), largest})]
    if kind == "sum":
        tile = int(_power_of_two(_CACHE_BYTES / 2 / cost.widest, 32, 256) * settings.tile_scale)
        return [(32, 32), (32 * tile, tile)]
    largest = _power_of_two(min(_CALL_OPERATIONS / cost.operations, _CACHE_BYTES / cost.widest), 128, 2048)
    largest = int(largest * settings.tile_scale)
    # More sizes mean less padding and fewer calls, but a longer compile.
    between = [128, 512] if largest >= 2048 else [128] if largest >= 512 else [64] if largest >= 256 else []
    return [(rows, rows) for rows in (1, 16, *between, largest)]


def cpu_flags(settings: Settings, own_kernels: bool = True) -> list[str]:
    own = [f"{cpu.FLAG}{settings.panel_kib}", *fusion_flags(settings)] if own_kernels else []
    return [*own, "--iree-llvmcpu-stack-allocation-limit=1048576"]


def fusion_flags(settings: Settings) -> list[str]:
    """How IREE forms the dispatches that pinnion's own kernels are made from."""
    return [
        "--iree-opt-level=O2",
        f"--iree-dispatch-creation-enable-aggressive-fusion={str(settings.aggressive_fusion).lower()}",
        # Together these halve the compiler's work. The check vectors still test what it gives.
        f"--verify={str(bool(os.environ.get('PINNION_VERIFY_IR'))).lower()}",
        "--mlir-disable-threading",
    ]


def _power_of_two(size: float, least: int, most: int) -> int:
    return 1 << int(math.log2(min(max(size, least), most)))
