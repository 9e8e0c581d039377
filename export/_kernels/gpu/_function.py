"""Plans one function for a GPU: for the whole device, or as the work of each of many blocks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from pinnion.export._kernels.expressions import (
    BYTES,
    Affine,
    Kernel,
    Nest,
    Node,
    Partial,
    Reduce,
    Rewriter,
    Unsupported,
    apply,
    cast,
    constant,
)
from pinnion.export._kernels.memory import remove_copies
from pinnion.export._kernels.planner import Planner, callee, can_plan, described, hoist_constants, is_free, is_tensor
from pinnion.export._kernels.reader import operations, within
from pinnion.export._kernels.steps import ELEMENT, Assign, Block, Call, Copy, Place, Storage
from pinnion.runtime.format.manifest import WORK as WORK_SLOT
from pinnion.runtime.format.manifest import Array, Function

from . import _linalg
from ._hoisting import hoist
from ._jobs import BLOCK, LAST_ROW, WORK, Team, Tiles
from ._order import into_launches, within_a_block
from ._threads import DEVICE, prepared
from ._writer import THREADS, Gpu

_MOST_WORKERS = 512
_MOST_TILES = 1 << 16  # blocks; with more tiles, each takes several
_AREA_BYTES = 1 << 27  # for all the blocks of a team


@dataclass(frozen=True)
class Source:
    """What the functions of a module share."""

    gpu: Gpu
    kernels: Mapping[str, Kernel]  # the dispatches that could be read
    globals: Mapping[str, ir.Attribute]
    constant: Callable[[str, bytes], Place]


def plan(op: ir.Operation, function: Function, arrays: Sequence[Array], source: Source) -> tuple[Block, list[Storage]]:
    """Launches and the host's loops; and the storage of `arrays`, which are the inputs and then the outputs.

    Raises `Unsupported`, with the reason.
    """
    sizes = [math.prod(array.full_shape(function.rows)) for array in arrays]
    given = [Place.new(_type(array.dtype), size) for array, size in zip(arrays, sizes, strict=True)]
    inputs, outputs = given[: len(function.inputs)], given[len(function.inputs) :]
    outer = Block()
    body, workers = (Block(), min(function.workers, _MOST_WORKERS)) if "block" in function.families else (outer, 0)
    rows = {
        place: math.prod(a.shape)
        for place, a in zip(given, arrays, strict=True)
        if a.rows and place.size and body is not outer
    }
    inner = {place: place for place in given} | {place: body.new(place.storage.type, place.size) for place in rows}
    if workers:  # each block has sums of its own
        workers = max(1, min(workers, _AREA_BYTES // sum(p.size * BYTES[p.storage.type] for p in outputs)))
        inner |= {place: Place.new(place.storage.type, place.size) for place in outputs}
    if WORK_SLOT in function.inputs:
        work = inner[inputs[function.inputs.index(WORK_SLOT)]] = body.new("i32", 2)
        for number, value in enumerate(_work(workers)):
            body.fill(work.part(Affine(number), 1), value)

    body.steps += [_tile_copy(place, inner[place], rows[place], inwards=True) for place in inputs if place in rows]
    _read(op, [inner[place] for place in inputs], [inner[place] for place in outputs], body, source)
    body.steps += [_tile_copy(place, inner[place], rows[place], inwards=False) for place in outputs if place in rows]
    for block in list(body.nested()):
        _expand(block, DEVICE if body is outer else THREADS, source)
    remove_copies(body)
    for block in body.nested():
        block.steps = [Assign(step.nest) if isinstance(step, Copy) else step for step in block.steps]

    if body is not outer:
        widths = {place.storage: width for place, width in rows.items()}
        hoist(body, widths, outer)
        within_a_block(body)
        team = Team(body, source.gpu) if workers else Tiles(body, source.gpu, function.rows, widths)
        outer.steps.append(team.run_on(workers or max(1, min(_MOST_TILES, _AREA_BYTES // (team.far_bytes + 1))), outer))
        for place in outputs if workers else ():
            outer.steps += map(Assign, prepared(_total(inner[place], place, workers, outer), DEVICE, outer.new))
    buffers = [place.storage for place in given]
    scratch = (storage for block in (*outer.nested(), *body.nested()) for storage in block.owned)
    if any(storage.size >> 31 for storage in (*buffers, *scratch)):
        raise Unsupported("it has an array of over 2³¹ elements")
    into_launches(outer, source.gpu, set(buffers))
    return outer, buffers


def _read(op: ir.Operation, inputs: Sequence[Place], outputs: Sequence[Place], block: Block, source: Source) -> None:
    (top, *others), planner = op.regions[0].blocks, Planner(source.kernels)
    if others:
        raise Unsupported("its control flow is not structured")
    hoist_constants(top, top)
    *ops, end = operations(top)
    planner.places |= zip(top.arguments, inputs, strict=True)
    routines = {callee(call) for call in within(ops) if call.name == "flow.call"}
    for inner in ops:
        if len(inner.results) == 1 and _is_empty(
            (inner.operands if inner.name == "hal.tensor.export" else inner.results)[0]
        ):
            continue
        if inner.name in ("hal.tensor.import", "hal.tensor.export"):
            planner.places[inner.results[0]] = planner.place(inner.operands[0], block)
        elif not is_free(inner) and (values := _constant(inner, source)) is not None:
            planner.places[inner.results[0]] = source.constant(described(inner.results[0])[0], values)
        else:
            unknown = [each for each in within([inner]) if not can_plan(each, {*source.kernels, *routines})]
            if unknown:
                raise Unsupported(f"pinnion has no kernel for {_described(unknown[-1])}")
            planner.read([inner], block)
    for result, output in zip(end.operands, outputs, strict=True):
        if output.size:
            block.copy(planner.places[result], output)


def _is_empty(value: ir.Value) -> bool:
    return is_tensor(value) and 0 in value.type.shape


def _constant(op: ir.Operation, source: Source) -> bytes | None:
    if op.name == "util.global.load":
        value = source.globals.get(op.attributes["global"].value)
    else:
        value = op.attributes["value"] if op.name in ("arith.constant", "flow.tensor.constant") else None
    if not isinstance(value, ir.DenseElementsAttr) or described(op.results[0])[0] not in BYTES:
        return None
    return np.array(value).tobytes()


def _described(op: ir.Operation) -> str:
    """IREE names a dispatch after its main operation and its sizes."""
    if op.name == "flow.dispatch":
        return re.sub(r".*dispatch_\d+_?", "", op.attributes["entry_points"][0].value[-1]) or "one of its operations"
    return f"{op.name} of {', '.join(str(value.type) for value in op.results)}"


def _expand(block: Block, threads: int, source: Source) -> None:
    """Puts each call's nests in its place."""
    steps, block.steps = block.steps, []
    for step in steps:
        if not isinstance(step, Call):
            block.steps.append(step)
        elif step.name not in source.kernels:
            _linalg.expand(step, block)
        else:
            for nest in _inlined(source.kernels[step.name], step.arguments, block, source):
                block.steps += map(Assign, prepared(nest, threads, block.new))


def _inlined(kernel: Kernel, arguments: Sequence[Place | Node], block: Block, source: Source) -> list[Nest]:
    places = {
        buffer: source.constant(buffer.type, contents) if contents else block.new(buffer.type, buffer.size)
        for buffer, contents in kernel.scratch.items()
    }
    nodes: dict[Node, Node] = {}
    for parameter, argument in zip(kernel.arguments, arguments, strict=True):
        (nodes if isinstance(argument, Node) else places)[parameter] = argument  # type: ignore[index,assignment]
    rewriter = Rewriter(
        nodes=nodes, buffers={buffer: (place.storage, place.offset) for buffer, place in places.items()}
    )
    return [rewriter.nest(nest) for nest in kernel.nests]


def _work(workers: int) -> tuple[Node, Node]:
    """The slot `work`. Each worker that the host knows of is so many blocks."""
    if not workers:
        return WORK
    first, everyone = (apply("muli", value, constant("i32", workers)) for value in WORK)
    return apply("addi", first, cast(BLOCK, "i32")), everyone


def _tile_copy(whole: Place, tile: Place, width: int, *, inwards: bool) -> Assign:
    """A short tile is padded with its last row, and that row is what its padding gives back."""
    row, column = Affine.of("row"), Affine.of("column")
    real = Affine.of(apply("minsi", row, LAST_ROW)) * width + column
    store = tile.store(row * width + column, whole.load(real)) if inwards else whole.store(real, tile.load(real))
    return Assign(Nest({"row": tile.size // width, "column": width}, (store,)))


def _total(part: Place, total: Place, workers: int, outer: Block) -> Nest:
    """Gives each block a `part` of its own in `outer`'s scratch. The nest adds them, in order."""
    type, pitch = part.storage.type, part.size + -part.size % 16
    parts, partial = outer.new(type, workers * pitch), Partial(type, frozenset(["element", "worker"]))
    part.storage.home = parts.part(Affine.of(BLOCK) * pitch, part.size)
    update = apply("addf" if type[0] == "f" else "addi", partial, parts.load(Affine.of("worker") * pitch + ELEMENT))
    return Nest(
        {"element": part.size},
        (total.store(ELEMENT, Reduce(type, {"worker": workers}, constant(type, 0), partial, update)),),
    )


def _type(dtype: str) -> str:
    type = f"{'f' if dtype[0] == 'f' else 'i'}{8 * np.dtype(dtype).itemsize}"
    if type not in BYTES:
        raise Unsupported(f"pinnion has no kernels for {dtype}")
    return type
