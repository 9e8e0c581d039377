"""Which values get an array. The rest are computed inside the loop that reads them, and no element twice."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from . import _elementwise, _views
from ._graph import Op, Region, Value

_REPEATED = "repeated"  # stands for a reader that takes an element more than once, or out of step with its loops
_READ_ONCE = ("concatenate", "dynamic_update_slice", "reduce")
_LONGEST_CHAIN = 64  # Python's stack is as deep as the chain is long
_LONGEST_FREE_CHAIN = 6


@dataclass(frozen=True)
class Plan:
    ops: list[Op]  # those whose results are used
    stored: set[Value]
    uses: Counter[Value]


def plan(block: Region) -> Plan:
    # A reader is a loop, with the views that lie between it and the value.
    readers: defaultdict[Value, set[Hashable]] = defaultdict(set)
    chain: Counter[Value] = Counter()
    found, free = Plan([], set(), Counter(block.results)), _free(block)
    for place, value in enumerate(block.results):
        readers[value].add(place)
    for op in reversed(block.ops):
        if not any(found.uses[result] for result in op.results):
            continue
        found.ops.append(op)
        found.uses.update(op.operands)
        for value in op.captured():
            readers[value].add(_REPEATED)
            found.uses[value] += 2  # a region may run many times
        if op.name not in _elementwise.NAMES and op.name not in _views.RULES:
            for place, value in enumerate(op.operands):
                readers[value].add((op, place) if op.name in _READ_ONCE and value.shape else _REPEATED)
            continue
        (result,) = op.results
        mine, length = readers[result], chain[result] + 1
        costs = (op.name in _elementwise.NAMES and op.name != "convert") or op.name == "pad"
        costs &= bool(result.shape) or "int" not in result.dtype  # an index stays in view of `Index.recognise`
        if result not in free and (length > _LONGEST_CHAIN or (costs and (len(mine) > 1 or _REPEATED in mine))):
            found.stored.add(result)
            mine, length = {op}, 0
        for place, value in enumerate(op.operands):
            readers[value] |= _through(op, place, mine)
            chain[value] = max(chain[value], length)
    found.ops.reverse()
    return found


def _through(op: Op, place: int, readers: set[Hashable]) -> set[Hashable]:
    """The readers of an operand, given those of the result."""
    if _REPEATED in readers or len(readers) > 1:
        return {_REPEATED}
    if op.name in _elementwise.NAMES or _views.keeps_order(op):
        same_size = math.prod(op.operands[place].shape) == math.prod(op.results[0].shape)
        return readers if same_size else {_REPEATED}
    if op.name in ("slice", "dynamic_slice", "reverse", "transpose") and place == 0:
        return {(reader, op) for reader in readers}
    return {_REPEATED}


def _free(block: Region) -> set[Value]:
    """Values that follow from their position in a few steps, such as an identity matrix."""
    steps: dict[Value, int] = {}
    for op in block.ops:
        if op.name == "iota" or (op.name == "constant" and not any(op.attributes["value"].strides)):
            steps[op.results[0]] = 0
        elif op.name in ("add", "compare", "convert", "reshape", "broadcast_in_dim", "transpose", "slice"):
            count = 1 + max(steps.get(value, _LONGEST_FREE_CHAIN) for value in op.operands)
            if count <= _LONGEST_FREE_CHAIN:
                steps[op.results[0]] = count
    return set(steps)
