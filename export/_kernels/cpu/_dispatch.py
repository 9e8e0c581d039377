"""The host's side of a fused run: one dispatch, whose bindings are flat tensors."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from pinnion.export._kernels.expressions import BYTES, Affine, Buffer
from pinnion.export._kernels.planner import described, is_tensor
from pinnion.export._kernels.reader import operations
from pinnion.export._kernels.steps import Place

_MOST_BINDINGS = 32  # IREE's limit for one dispatch; one is kept for scratch


class Dispatch:
    """Past the limit on bindings, the smallest tensors of each type share one."""

    def __init__(self, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> None:
        self.inputs, self.results = inputs, results
        self.scalars = {value: f"%in{number}" for number, value in enumerate(inputs) if not is_tensor(value)}
        tensors = sorted(filter(is_tensor, [*inputs, *results]), key=lambda value: -described(value)[1])
        alone = len(tensors)
        while alone + len({(value in results, described(value)[0]) for value in tensors[alone:]}) >= _MOST_BINDINGS:
            alone -= 1
        groups: dict[object, list[ir.Value]] = {value: [value] for value in tensors[:alone]}
        for value in tensors[alone:]:
            groups.setdefault((value in results, described(value)[0]), []).append(value)
        self.read: list[Buffer] = []
        self.written: list[Buffer] = []
        self.places: dict[ir.Value, Place] = {}
        self.buffers: dict[ir.Value, Buffer] = {}
        for number, group in enumerate(groups.values()):
            type, offset = described(group[0])[0], 0
            strides = [size + -size % (64 // BYTES[type]) * (len(group) > 1) for _, size in map(described, group)]
            buffer = Buffer(f"%tensor{number}", sum(strides), type)
            (self.written if group[0] in results else self.read).append(buffer)
            whole = Place.new(type, buffer.size, buffer)
            for value, stride in zip(group, strides, strict=True):
                self.places[value] = whole.part(Affine(offset), described(value)[1])
                self.buffers[value] = buffer
                offset += stride

    def put_in_place_of(self, run: list[ir.Operation], entry: str) -> None:
        def flat(item: Buffer | Place) -> str:
            return f"tensor<{item.size}x{item.type if isinstance(item, Buffer) else item.storage.type}>"

        lines, latest = [], dict[Buffer, str]()
        for number, value in enumerate(self.inputs):
            if place := self.places.get(value):
                buffer, name = self.buffers[value], f"%in{number}"
                lines.append(f"{name}_flat = flow.tensor.reshape {name} : {value.type} -> {flat(place)}")
                if place.size == buffer.size:
                    latest[buffer] = f"{name}_flat"
                    continue
                if buffer not in latest:
                    lines.append(f"{latest.setdefault(buffer, buffer.name)} = flow.tensor.empty : {flat(buffer)}")
                lines.append(f"{name}_at = arith.constant {place.offset.constant} : index")
                target = f"{latest[buffer]}[{name}_at] : {flat(place)} -> {latest[buffer]} as {flat(buffer)}"
                lines.append(f"{name}_added = flow.tensor.update {name}_flat, {target}")
                latest[buffer] = f"{name}_added"
        operands = ", ".join([*(latest[buffer] for buffer in self.read), *self.scalars.values()])
        types = ", ".join([*map(flat, self.read), *(str(value.type) for value in self.scalars)])
        signature = f"({types}) -> ({', '.join(map(flat, self.written))})"
        lines.append(f"{', '.join(b.name for b in self.written)} = flow.dispatch {entry}({operands}) : {signature}")
        for number, value in enumerate(self.results):
            place, name = self.places[value], f"%out{number}"
            buffer, part = self.buffers[value], f"[{name}_at for {name}_size]"
            lines += [
                f"{name}_at = arith.constant {place.offset.constant} : index",
                f"{name}_size = arith.constant {place.size} : index",
                f"{name}_flat = flow.tensor.slice {buffer.name}{part} : {flat(buffer)} -> {flat(place)}",
                f"{name} = flow.tensor.reshape {name}_flat : {flat(place)} -> {value.type}",
            ]
        arguments = ", ".join(f"%in{number}: {value.type}" for number, value in enumerate(self.inputs))
        names = ", ".join(f"%out{number}" for number in range(len(self.results)))
        types = ", ".join(str(value.type) for value in self.results)
        text = "\n".join([f"util.func @call({arguments}) -> ({types}) {{", *lines, f"util.return {names} : {types} }}"])

        function = ir.Operation.parse(text)
        block = function.regions[0].blocks[0]
        *body, end = operations(block)
        for op in body:
            op.move_before(run[-1])
        for old, new in zip([*block.arguments, *self.results], [*self.inputs, *end.operands], strict=True):
            old.replace_all_uses_with(new)
        function.erase()
        for op in reversed(run):
            op.erase()
