"""Reading a matrix that lies across the vectors, as PyTorch's weights do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pinnion.export._kernels.expressions import BYTES, Load, Node
from pinnion.export._kernels.writer import Position, Writer

SHUFFLE_BYTES = 16  # within these, a shuffle is quick on any processor


def transposed(nodes: Iterable[Node], counters: Iterable[str], along: str, lanes: int) -> tuple[Load, str] | None:
    """A load that would be gathered along the vectors, and the counter along which its elements are neighbours."""
    loads = [node for node in nodes if isinstance(node, Load) and BYTES[node.type] * min(lanes, 4) >= SHUFFLE_BYTES]
    gathered = [load for load in loads if not load.address.nodes and (load.address.stride(along) or 0) > 1]
    return next(((load, name) for name in counters for load in gathered if load.address.stride(name) == 1), None)


def turned(out: Writer, load: Load, depth: str, terms: list[Position]) -> list[Position]:
    """Neighbours along `depth`, each given `load`. Each lane's are read together, then transposed in registers."""
    count, lanes = len(terms), terms[0].lanes

    def shuffled(a: str, b: str, size: int, picks: Iterable[int]) -> str:
        type = f"vector<{size}x{load.type}>"
        return out.emit(f"vector.shuffle {a}, {b} {list(picks)} : {type}, {type}")

    def joined(parts: list[str]) -> str:
        half, size = len(parts) // 2, len(parts) // 2 * count
        return shuffled(joined(parts[:half]), joined(parts[half:]), size, range(2 * size)) if half else parts[0]

    rows = [out.value(load, replace(terms[0].lane(n), along=depth, lanes=count, picked=None)) for n in range(lanes)]
    vectors, half = [joined(rows[n::count]) for n in range(count)], count // 2
    picks = [n - n % count + n % count // 2 + n % 2 * lanes for n in range(lanes)]  # each `count` lanes are interleaved
    for _ in range(half.bit_length()):
        pairs = zip(vectors, vectors[half:], strict=False)
        vectors = [shuffled(a, b, lanes, (n + side for n in picks)) for a, b in pairs for side in (0, half)]
    return [at.giving({load: vector}) for at, vector in zip(terms, vectors, strict=True)]
