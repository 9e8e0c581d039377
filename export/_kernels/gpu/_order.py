"""Puts steps in the order that their data needs and no more, so that there are few barriers and few launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from pinnion.export._kernels.expressions import BYTES, Unsupported
from pinnion.export._kernels.steps import Assign, Block, Loop, Place, Step, Storage

from ._jobs import Job, Spread, Team, Together
from ._writer import THREADS, Gpu

# What one block does in about the time of a launch: so many results for each thread, and so many terms in all.
_RESULTS, _TERMS = 4, 128
_MOST_PARAMETERS = 500  # addresses; a kernel's parameters may take 4 KiB
_IN_A_LOOP = 16  # times as much, since each turn would cost launches


def within_a_block(block: Block) -> None:
    """Groups the steps into `Together`s, each as early as it can be, unless waiting would save memory."""
    steps, before = block.steps, _dependencies(block.steps)
    levels: dict[Step, int] = {}
    for step in steps:
        levels[step] = max((levels[other] + 1 for other in before[step]), default=0)
        for inner in step.blocks:
            within_a_block(inner)
    users, owned = users_of(steps), set(block.owned)
    latest = dict.fromkeys(steps, max(levels.values(), default=0))
    for step in reversed(steps):
        touched = {(place.root.storage, writes): place.size for place, writes in step.accesses()}
        taken = sum(size * BYTES[s.type] for (s, writes), size in touched.items() if writes and s in owned)
        dying = [s for s, writes in touched if not writes and s in owned]
        kept = (s for s in dying if all(levels[user] < latest[step] for user in users[s] if user is not step))
        if taken > sum(s.size * BYTES[s.type] for s in kept):
            levels[step] = latest[step]
        for other in before[step]:
            latest[other] = min(latest[other], levels[step] - 1)
    block.steps = [Together([step for step in steps if levels[step] == n]) for n in sorted(set(levels.values()))]


def into_launches(block: Block, gpu: Gpu, given: set[Storage]) -> None:
    """Groups the steps into `Together`s of jobs, and loops of those for the host to run.

    A large step gets many blocks, and so must end before the next begins, unless each thread needs only its own
    results. Small ones follow each other in one block.
    Each of the function's `given` inputs and outputs that a launch uses is a parameter, and those are limited.
    """

    def fit(some: Iterable[Step]) -> bool:
        used = (place.root.storage for step in some for place, _ in step.accesses())
        return len(given) <= _MOST_PARAMETERS or len(given.intersection(used)) <= _MOST_PARAMETERS

    def follows(step: Step, other: Step) -> bool:
        if step in small or other in small:
            return {step, other} <= small
        return isinstance(step, Assign) and isinstance(other, Assign) and Spread.can_follow(step, other)

    steps, before = block.steps, _dependencies(block.steps)
    small = {step for step in steps if _is_small(step)}
    launches: dict[Step, int] = {}
    chains: dict[Step, set[Step]] = {}
    for step in steps:
        launches[step] = max((launches[other] for other in before[step]), default=0)
        latest = [other for other in before[step] if launches[other] == launches[step]]
        chain = {step}.union(*(chains[other] for other in latest))
        if latest and not (all(follows(step, other) for other in latest) and fit(chain)):
            launches[step], chain = launches[step] + 1, {step}
        chains |= dict.fromkeys(chain, chain)
    users, places, block.steps = users_of(steps), {step: place for place, step in enumerate(steps)}, []
    for number in sorted(set(launches.values())):
        jobs: list[Step] = []
        for step in (step for step in steps if launches[step] == number):
            body = Block(sorted(chains[step], key=places.__getitem__))
            if step is not body.steps[0]:
                continue
            if step in small:
                body.owned = [s for s in block.owned if s in users and users[s] <= chains[step]]
                within_a_block(body)
                jobs.append(Team(body, gpu).run_on(1, block))
            elif isinstance(step, Loop):
                for inner in step.blocks:
                    into_launches(inner, gpu, given)
                block.steps.append(step)
            else:
                jobs.append(Spread(cast(list[Assign], body.steps)) if isinstance(step, Assign) else step)
        while jobs:
            count = len(jobs)
            while not fit(jobs[:count]):
                count //= 2
            if not count:
                raise Unsupported(f"one of its operations uses over {_MOST_PARAMETERS} arrays")
            block.steps.append(Together(jobs[:count]))
            jobs = jobs[count:]


def _is_small(step: Step, scale: int = 1) -> bool:
    if isinstance(step, Assign):
        results = -(-step.nest.results // THREADS)
        return results <= _RESULTS * scale and results * step.nest.terms <= _TERMS * scale
    inner = (inner for block in step.blocks for inner in block.steps)
    return not isinstance(step, Job) and all(_is_small(each, _IN_A_LOOP) for each in inner)


def _dependencies(steps: list[Step]) -> dict[Step, set[Step]]:
    """The earlier steps that each must follow."""
    seen: defaultdict[Storage, list[tuple[Step, Place, bool]]] = defaultdict(list)
    before: dict[Step, set[Step]] = {}
    for step in steps:
        accesses = {(place.root, writes) for place, writes in step.accesses()}
        before[step] = {
            other
            for place, writes in accesses
            for other, theirs, wrote in seen[place.storage]
            if (writes or wrote) and place.overlaps(theirs)
        }
        for place, writes in accesses:
            seen[place.storage].append((step, place, writes))
    return before


def users_of(steps: list[Step]) -> dict[Storage, set[Step]]:
    users: dict[Storage, set[Step]] = {}
    for step in steps:
        for place, _ in step.accesses():
            users.setdefault(place.root.storage, set()).add(step)
    return users
