"""What every block would make alike from the weights, such as a transpose, is made once before they start."""

from __future__ import annotations

from collections.abc import Collection

from pinnion.export._kernels.expressions import Argument
from pinnion.export._kernels.steps import Assign, Block, Step, Storage

from ._order import users_of

_WORTH_A_LAUNCH = 4096  # elements read, or terms added


def hoist(body: Block, varying: Collection[Storage], outer: Block) -> None:
    """Moves such steps from `body` to `outer`. Of what `body` only reads, just `varying` differs between blocks."""
    accesses = [(place.root.storage, writes) for step in body.steps for place, writes in step.accesses()]
    common = {storage for storage, _ in accesses} - {storage for storage, writes in accesses if writes} - set(varying)
    made: dict[Storage, tuple[Block, list[Step]]] = {}
    _find(body, common, made)
    wanted: set[Storage] = set()
    for storage, (_, steps) in reversed(made.items()):
        if storage in wanted or any(map(_is_large, steps)):
            wanted |= {storage}.union(*(_touched(step, False) for step in steps))
    for storage, (block, steps) in made.items():
        if storage in wanted:
            block.owned.remove(storage)
            block.steps = [step for step in block.steps if step not in steps]
            outer.owned.append(storage)
            outer.steps += steps


def _find(block: Block, common: set[Storage], made: dict[Storage, tuple[Block, list[Step]]]) -> None:
    """Storage is common if all that writes it reads only what is common, and comes before all else that reads it."""
    users = users_of(block.steps)
    for step in block.steps:
        for inner in step.blocks:
            _find(inner, common, made)
        for storage in _touched(step, True).intersection(block.owned):
            own = [other for other in block.steps if other in users[storage]]
            writers, later = own[: own.index(step) + 1], own[own.index(step) + 1 :]
            complete = not any(storage in _touched(other, True) for other in later)
            if complete and all(_is_common(other, storage, common) for other in writers):
                common.add(storage)
                made[storage] = block, writers


def _is_common(step: Step, storage: Storage, common: set[Storage]) -> bool:
    plain = isinstance(step, Assign) and not any(isinstance(node, Argument) for node in step.nest.nodes)
    return plain and _touched(step, True) == {storage} and _touched(step, False) <= common | {storage}


def _is_large(step: Step) -> bool:
    assert isinstance(step, Assign)
    read = sum(place.size for place, writes in step.accesses() if not writes)
    return (
        step.nest.results * step.nest.terms if step.nest.reduce else min(read, step.nest.results)
    ) >= _WORTH_A_LAUNCH


def _touched(step: Step, written: bool) -> set[Storage]:
    return {place.root.storage for place, writes in step.accesses() if writes == written}
