"""Gives each of a schedule's allocations a fixed place in one scratch area, so that a call allocates nothing.

Two allocations share memory if neither can be in use when the other is made. An allocation in a loop may meet its own
results from earlier rounds. It then has spare copies, and takes one that no value in use points into.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pinnion.export._kernels.memory import first_fit

from ._hal import BasicBlock, Op, Value, unsupported

ALIGNMENT = 64  # kernels fault on less

ALLOCATIONS = ("hal.device.queue.alloca", "hal.allocator.allocate")

# These name a buffer without touching its contents, so they do not keep it in use.
_NOT_USES = ("hal.device.queue.dealloca", "hal.buffer.assert", "hal.buffer_view.assert")


@dataclass(frozen=True)
class Place:
    """Where an allocation lies: the first of `len(earlier) + 1` copies, each of `size` bytes."""

    offset: int
    size: int
    earlier: tuple[Value, ...]  # values that may still point to what this allocation gave in an earlier round

    @property
    def end(self) -> int:
        return self.offset + self.size * (len(self.earlier) + 1)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan(blocks: list[BasicBlock], *, reuse: bool = True) -> dict[Value, Place]:
    """A place for the result of each allocation. Without `reuse`, all keep their contents after the function ends."""
    pointees = origins(blocks)
    sizes: dict[Value, int] = {}
    earlier: dict[Value, tuple[Value, ...]] = {}
    rivals: dict[Value, set[Value]] = defaultdict(set)
    for op, in_use in _allocations(blocks):
        buffer = op.results[0]
        sizes[buffer] = aligned(max(1, _largest(op.operands[-1], blocks, set())))
        earlier[buffer] = tuple(sorted((v for v in in_use if buffer in pointees[v]), key=lambda v: v.name))
        for rival in set().union(*(pointees[v] for v in in_use)):
            rivals[buffer].add(rival)
            rivals[rival].add(buffer)

    places: dict[Value, Place] = {}
    for buffer in sorted(sizes, key=lambda v: -sizes[v]):
        taken = [(other.offset, other.end) for rival, other in places.items() if rival in rivals[buffer] or not reuse]
        offset = first_fit(sizes[buffer] * (len(earlier[buffer]) + 1), taken)
        places[buffer] = Place(offset, sizes[buffer], earlier[buffer])
    return places


def origins(blocks: list[BasicBlock]) -> dict[Value, set[Value]]:
    """For each buffer, the allocations and the function's arguments that it may point into."""
    found: dict[Value, set[Value]] = defaultdict(set, {argument: {argument} for argument in blocks[0].arguments})
    flows: list[tuple[Value, Value]] = []
    for op in (op for block in blocks for op in block.ops):
        if op.name in ALLOCATIONS:
            found[op.results[0]].add(op.results[0])
        flows += [(source, result) for source in _buffers(op.operands) for result in _buffers(op.results)]
        flows += [pair for edge in op.edges for pair in zip(edge.values, edge.target.arguments, strict=True)]
    while pending := [(source, result) for source, result in flows if not found[source] <= found[result]]:
        for source, result in pending:
            found[result] |= found[source]
    return found


def _allocations(blocks: list[BasicBlock]) -> Iterator[tuple[Op, set[Value]]]:
    """Each allocation, with the other buffers whose contents may be needed after it."""
    needed: dict[BasicBlock, set[Value]] = {block: set() for block in blocks}
    across: dict[Op, set[Value]] = {}
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            in_use: set[Value] = set()
            for op in reversed(block.ops):
                for edge in op.edges:
                    in_use |= needed[edge.target] | _buffers(edge.values)
                in_use -= set(op.results)
                if op.name in ALLOCATIONS:
                    across[op] = set(in_use)
                if op.name not in _NOT_USES:
                    in_use |= _buffers(op.operands)
            in_use -= set(block.arguments)
            changed |= in_use != needed[block]
            needed[block] = in_use
    yield from across.items()


def _largest(size: Value, blocks: list[BasicBlock], seen: set[Value]) -> int:
    """The largest that a size can be. Shapes are static, but branches and loops may hand on one of several sizes."""
    if size.constant is not None:
        return size.constant
    if size in seen:
        return 0
    choices: list[Value] = []
    for op in (op for block in blocks for op in block.ops):
        if op.name == "arith.select" and op.results[0] is size:
            choices += op.operands[1:]
        choices += [e.values[e.target.arguments.index(size)] for e in op.edges if size in e.target.arguments]
    if not choices:
        raise unsupported("an allocation whose size depends on the data")
    return max(_largest(choice, blocks, seen | {size}) for choice in choices)


def _buffers(values: list[Value]) -> set[Value]:
    return {value for value in values if value.kind == "buffer"}
