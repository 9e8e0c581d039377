"""Long reductions in parts: these fill a vector or a GPU, and a sum of them rounds less."""

from __future__ import annotations

import math
from collections.abc import Callable

from .expressions import (
    Affine,
    Apply,
    Buffer,
    Load,
    Nest,
    Partial,
    Reduce,
    Rewriter,
    Store,
    constant,
    ordered,
    row_major,
)

_SUMS = ("arith.addf", "arith.addi")
_IDEMPOTENT = tuple(f"arith.{name}" for name in ("andi", "ori", "maximumf", "minimumf", "maxsi", "minsi"))


def can_split(reduce: Reduce) -> bool:
    """Whether its terms may be taken in any order."""
    update = reduce.update
    if not isinstance(update, Apply) or update.name not in (*_SUMS, *_IDEMPOTENT):
        return False
    others = [operand for operand in update.operands if operand is not reduce.partial]
    return len(others) == 1 and reduce.partial not in ordered(others)


def in_parts(nest: Nest, parts: int, allocate: Callable[[int, str], Buffer]) -> list[Nest]:
    """Nests that do the same, with the longest axis of the reduction dealt out among `parts`, in a fixed order."""
    reduce = nest.reduce
    assert reduce is not None and isinstance(reduce.update, Apply)
    type, name = reduce.type, reduce.update.name
    axis = max(reduce.sizes, key=reduce.sizes.__getitem__)
    turns, left = divmod(reduce.sizes[axis], parts)
    part, results = f"{axis}p{len(nest.sizes)}", math.prod(nest.sizes.values())
    sums = allocate((parts + bool(left)) * results, type)
    first = row_major(nest.sizes.values(), map(Affine.of, nest.sizes))
    own = first + Affine.of(part) * results

    def some(count: int, at: Affine, from_zero: bool) -> Reduce:
        moved = Rewriter({axis: at}).node(reduce)
        assert isinstance(moved, Reduce)
        initial = constant(type, 0) if from_zero else moved.initial
        return Reduce(type, {**reduce.sizes, axis: count}, initial, moved.partial, moved.update)

    dealt = some(turns, Affine.of(axis) * parts + Affine.of(part), name in _SUMS)
    nests, initial = [Nest({part: parts, **nest.sizes}, (Store(sums, own, dealt),))], reduce.initial
    if left:
        rest = some(left, Affine.of(axis) + turns * parts, False)
        nests.append(Nest(nest.sizes, (Store(sums, first + parts * results, rest),)))
        initial = Load(type, sums, first + parts * results)
    partial = Partial(type, frozenset([part, *nest.sizes]))
    total = Reduce(type, {part: parts}, initial, partial, Apply(type, name, (partial, Load(type, sums, own))))
    return [*nests, Rewriter(nodes={reduce: total}).nest(nest)]
