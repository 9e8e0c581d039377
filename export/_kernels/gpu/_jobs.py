"""What some blocks of a launch do. One launch runs several jobs side by side, each on blocks of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pinnion.export._kernels.expressions import BYTES, Affine, Argument, Buffer, Load, Node, Store, apply
from pinnion.export._kernels.memory import lay_out, lifetimes
from pinnion.export._kernels.steps import Access, Assign, Block, Loop, Place, Step, Storage

from ._threads import DEVICE, Tiling
from ._writer import SHARED, THREAD, THREADS, Gpu, ThreadWriter

BLOCK, LAST_ROW = Argument("index", "%block"), Argument("index", "%last_row")
WORK = Argument("i32", "%work0"), Argument("i32", "%work1")


class Job(Step):
    count = 1  # of blocks
    shared = 0  # bytes

    def write(self, out: ThreadWriter, block: Affine) -> None:
        """For the job's own block number `block`."""
        raise NotImplementedError


@dataclass(eq=False)
class Together(Step):
    """Steps that need no order among themselves: the jobs of a launch, or what a block does between two barriers."""

    steps: list[Step]

    def accesses(self) -> Iterable[Access]:
        return (access for step in self.steps for access in step.accesses())

    @property
    def blocks(self) -> list[Block]:
        return [block for step in self.steps for block in step.blocks]


class Spread(Job):
    """Nests, over as many blocks as they can use. Each thread does its item of one after another."""

    def __init__(self, steps: list[Assign]) -> None:
        self._steps, self._tilings = steps, [_spread(step) for step in steps]
        self.count = -(-max(tiling.items for tiling in self._tilings) // THREADS)

    @staticmethod
    def can_follow(step: Assign, earlier: Assign) -> bool:
        """Whether only one thread touches each element that the two have in common, as in `exp(x + 1)`."""
        mine, theirs = _spread(step).item, _spread(earlier).item
        if mine is None or theirs is None:
            return False
        kinds = (Load, Store), (Store, Load), (Store, Store)
        shifts = ((a - mine, b - theirs) for kind in kinds for a, b in step.meetings(earlier, *kind))
        return all(a == b and not a.terms for a, b in shifts)

    def accesses(self) -> Iterable[Access]:
        return (access for step in self._steps for access in step.accesses())

    def write(self, out: ThreadWriter, block: Affine) -> None:
        item = Affine.of(out.index(block * THREADS + THREAD))
        for tiling in self._tilings:
            with out.when(apply("<", item, tiling.items)):
                tiling.write(out, item)


def _spread(step: Assign) -> Tiling:
    return Tiling(step.nest, DEVICE, bool(step.rereads))


class Team(Job):
    """Each block runs all of `body`, whose steps are `Together`, with a barrier after each.

    The scratch that `body` owns is in the block's shared memory. What does not fit there is in its part of `area`.
    """

    def __init__(self, body: Block, gpu: Gpu) -> None:
        self._body, spans = body, lifetimes(body)
        self._near, self.shared = lay_out(spans, gpu.shared_bytes)
        self._far, self.far_bytes = lay_out({s: span for s, span in spans.items() if s not in self._near})
        self._area: Place | None = None

    def run_on(self, count: int, outer: Block) -> Team:
        """Settles the number of blocks, and takes their area from the scratch of `outer`."""
        self.count, self._area = count, outer.new("i8", count * self.far_bytes) if self._far else None
        return self

    def accesses(self) -> Iterable[Access]:
        inner = (access for step in self._body.steps for access in step.accesses())
        outer = [(place, writes) for place, writes in inner if place.root.storage not in self._own]
        return [*outer, *([(self._area, True)] if self._area else [])]

    @property
    def _own(self) -> set[Storage]:
        return {*self._near, *self._far}

    def write(self, out: ThreadWriter, block: Affine) -> None:
        for storage, offset in self._near.items():
            out.homes[storage] = Buffer(SHARED, 0, storage.type), Affine(offset // BYTES[storage.type])
        for storage, offset in self._far.items():
            assert self._area is not None
            (scratch, start), size = out.homes[self._area.storage], BYTES[storage.type]
            first = block * (self.far_bytes // size) + (start.constant + offset) // size
            out.homes[storage] = Buffer(scratch.name, 0, storage.type), first
        self._run(out)

    def _run(self, out: ThreadWriter) -> None:
        _write(out, self._body)


class Tiles(Team):
    """A team for each tile of `rows` rows, of `WORK[0]` in all. `arrays` have them all, and so many elements in a row.

    Within a tile, they seem to begin at its first row, and its last real row is `LAST_ROW`. They may be any
    part of a host's array, so they need only the alignment of their elements.
    """

    def __init__(self, body: Block, gpu: Gpu, rows: int, arrays: Mapping[Storage, int]) -> None:
        super().__init__(body, gpu)
        self._rows, self._arrays = rows, arrays

    def _run(self, out: ThreadWriter) -> None:
        rows = Affine.of(WORK[0].name)
        for first in out.loop(Affine.of(BLOCK.name) * self._rows, rows, self.count * self._rows):
            out.lines.append(f"{LAST_ROW.name} = arith.subi {out.index(rows + -1)}, {out.index(first)} : index")
            wide = out.emit(f"arith.extsi {out.index(first)} : index to i64")
            for storage, width in self._arrays.items():
                whole, _ = out.homes[storage]
                moved = f"llvm.getelementptr {whole.name}[{wide}] : (!llvm.ptr<1>, i64) -> !llvm.ptr<1>"
                tile = Buffer(out.emit(f"{moved}, !llvm.array<{width} x {whole.stored}>"), 0, whole.type)
                out.homes[storage] = tile, Affine()
                out.unaligned.add(tile)
            _write(out, self._body)


def _write(out: ThreadWriter, block: Block) -> None:
    for level in block.steps:
        assert isinstance(level, Together)
        for step in level.steps:
            with out.scope():
                if isinstance(step, Loop):
                    _loop(out, step)
                else:
                    assert isinstance(step, Assign)
                    tiling = Tiling(step.nest, THREADS, bool(step.rereads))
                    if tiling.items <= THREADS:
                        with out.when(apply("<", THREAD, tiling.items)):
                            tiling.write(out, THREAD)
                    else:
                        for item in out.loop(THREAD, tiling.items, THREADS):
                            tiling.write(out, item)
        out.barrier()


def _loop(out: ThreadWriter, loop: Loop) -> None:
    def test() -> Node:
        assert isinstance(loop.turns, Place)
        _write(out, loop.test)
        going = Argument("i1", out.scalar(loop.turns.load()))
        out.barrier()  # every thread has read it before any changes it
        return going

    for _ in out.loop(0, loop.turns) if isinstance(loop.turns, int) else out.repeat(test):
        _write(out, loop.body)
