"""Finds the runs of a module's host code that can be fused, and replaces each by a dispatch into one new executable."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

from iree.compiler import ir, passmanager

from pinnion.export._kernels.expressions import BYTES, Affine, Argument, Buffer, Kernel, Unsupported
from pinnion.export._kernels.memory import lay_out, lifetimes, remove_copies
from pinnion.export._kernels.planner import Planner, callee, can_plan, hoist_constants, is_free, is_tensor
from pinnion.export._kernels.reader import nested, operations, read, within
from pinnion.export._kernels.steps import Block, Call
from pinnion.export._kernels.writer import Writer

from ._dispatch import Dispatch
from ._linalg import Routine
from ._loops import Loops, Machine
from ._printer import Callee, Printer

_KERNEL_STACK = 256 * 1024  # bytes
_SCRATCH_ON_STACK = 256 * 1024  # IREE would allocate it, and fill it with zeros, in every call
_CALLED = ("flow.executable", "flow.func")
_UNPLANNED = "an array that is empty, or whose shape or type is not known"
_AS_WRITTEN = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_INTERNAL = "llvm.linkage = #llvm.linkage<internal>"
_APART = f'{_INTERNAL}, llvm.passthrough = ["noinline"]'
# IREE's own way to LLVM has forty passes, for what these functions do not hold.
_TO_LLVM = (
    "builtin.module(func.func(convert-scf-to-cf),iree-convert-to-llvm,reconcile-unrealized-casts,"
    "llvm.func(iree-codegen-add-fast-math-flags))"
)

Coverage = dict[str, list[str]]  # by function, for each of its dispatches: why it keeps IREE's code, or nothing


class Executable:
    def __init__(self, module: ir.Module, machine: Machine) -> None:
        self.module, self.machine = module, machine
        self.name = f"{module.operation.attributes['sym_name'].value}_kernels"
        self.kernels: dict[str, Callee] = {}  # by the executable that each replaces
        self.analysed: dict[str, Kernel] = {}
        self.functions: dict[str, str] = {}  # names, by text
        self.called: set[str] = set()
        self.entries: dict[str, str] = {}  # the dispatches' functions, and a declaration of the body of each
        self.exports: list[str] = []
        self.refused: dict[str, str] = {}  # the executables that have no kernel, each with the reason
        self.coverage: Coverage = {}

    def take_over(self) -> None:
        top = list(operations(self.module.body))
        for op in top:
            if op.name == "flow.executable":
                self._add_kernel(op)
            elif op.name == "flow.func":
                self._add_routine(op)
        for op in top:
            if op.name in ("util.func", "util.initializer"):
                dispatches = len(_dispatched([op]))
                for block in op.regions[0].blocks:
                    hoist_constants(block, block)
                    _import_buffers(block)
                    self._fuse(block)
                if op.name == "util.func":  # one that was not inlined is named after its caller
                    kept = [self.refused.get(name, _UNPLANNED) for name in _dispatched([op]) if name != self.name]
                    found = self.coverage.setdefault(op.attributes["sym_name"].value.partition(".")[0], [])
                    found += kept + [""] * (dispatches - len(kept))
        exports = "\n".join(
            f"""stream.executable.export public @{name} workgroups() -> (index, index, index) {{
              %one = arith.constant 1 : index
              stream.return %one, %one, %one : index, index, index
            }}"""
            for name in self.exports
        )
        functions = "\n".join(self.entries.values())
        if self.entries:
            text = f"stream.executable private @{self.name} {{ {exports} builtin.module {{ {functions} }} }}"
            ir.InsertionPoint(next(op for op in top if op.name in _CALLED)).insert(ir.Operation.parse(text))
        left = set(_dispatched([op for op in top if op.name not in _CALLED]))
        for op in top:
            if op.name in _CALLED and op.attributes["sym_name"].value not in left:
                op.erase()

    def define_in(self, module: ir.Module) -> None:
        """Replaces the declarations that `take_over` left by their functions, in a later form of the same module."""
        used = "\n".join(f"func.func private @{n}{text}" for text, n in self.functions.items() if n in self.called)
        for executable in operations(module.body):
            if executable.name == "hal.executable" and executable.attributes["sym_name"].value == self.name:
                variant = next(iter(nested(executable)))
                (inner,) = (op for op in nested(variant) if op.name == "builtin.module")
                for declaration in [op for op in nested(inner) if _is_declaration_of(op, self.called)]:
                    declaration.erase()
                definitions = ir.Module.parse(used)  # named, since its operations do not keep it alive
                definitions.operation.attributes["hal.executable.target"] = variant.attributes["target"]
                passes = passmanager.PassManager.parse(_TO_LLVM)
                passes.enable_verifier(False)
                passes.run(definitions.operation)
                for function in list(operations(definitions.body)):
                    inner.regions[0].blocks[0].append(function)

    def _add_kernel(self, executable: ir.Operation) -> None:
        name = executable.attributes["sym_name"].value
        try:
            kernel = read(executable)
            loops = Loops(kernel, self.machine)
            for nest in kernel.nests:
                loops.write(nest)
        except Unsupported as reason:
            self.refused[name] = str(reason)
            return
        if sum(buffer.size * BYTES[buffer.type] + 64 for buffer in kernel.scratch) > _KERNEL_STACK:
            self.refused[name] = f"more than {_KERNEL_STACK >> 10} KiB of stack"
            return
        start = Writer("%t")
        for buffer, contents in kernel.scratch.items():
            start.allocate(buffer, contents)
        arguments = {a.name: "!llvm.ptr" if isinstance(a, Buffer) else a.type for a in kernel.arguments}
        types = list(arguments.values())
        # LLVM would inline every kernel that is called once, and its time grows faster than a function's size.
        is_loop = any(nest.sizes or nest.reduce for nest in kernel.nests)
        text = _function(arguments, _APART if is_loop else _INTERNAL, start.lines + loops.out.lines)
        # Dispatches that differ only in how they shape the same memory have the same text.
        self.kernels[name] = Callee(self.functions.setdefault(text, f"{name}_loops"), types)
        self.analysed[name] = kernel

    def _add_routine(self, function: ir.Operation) -> None:
        name, (result,) = function.attributes["sym_name"].value, function.attributes["function_type"].value.results
        routine = Routine(name, str(result.element_type), result.shape[0], self.machine)
        arguments = {buffer.name: "!llvm.ptr" for buffer in routine.arguments}
        own = self.functions.setdefault(_function(arguments, _APART, routine.out.lines), name)
        self.kernels[name] = Callee(own, list(arguments.values()), routine.scratch)

    def _fuse(self, block: ir.Block) -> None:
        for run in self._runs([op for op in operations(block) if not is_free(op)][:-1]):
            if _dispatched(run):
                self._replace(run)
        for op in operations(block):
            for region in op.regions:
                for inner in region.blocks:
                    self._fuse(inner)

    def _runs(self, ops: list[ir.Operation]) -> Iterator[list[ir.Operation]]:
        """A run ends at an operation that cannot be fused, or that gives a scalar which the host needs."""
        start = 0
        for end, op in enumerate([*ops, None]):
            if op is not None and can_plan(op, self.kernels):
                continue
            run, start = ops[start:end], end + 1
            needed = [value.owner.operation for value in _results(run) if not is_tensor(value)]
            if needed:
                cut = run.index(needed[0])
                yield from self._runs(run[:cut])
                yield from self._runs(run[cut + 1 :])
            elif run:
                yield run

    def _replace(self, run: list[ir.Operation]) -> None:
        inputs, results = _inputs(run), _results(run)
        call, planner, block = Dispatch(inputs, results), Planner(self.analysed), Block()
        planner.places |= {value: call.places[value] for value in inputs if is_tensor(value)}
        planner.scalars |= {value: Argument(str(value.type), name) for value, name in call.scalars.items()}
        planner.read(run, block)
        for value in results:
            block.copy(planner.place(value, block), call.places[value])
        for inner in block.nested():
            for step in inner.steps:
                if isinstance(step, Call) and (size := self.kernels[step.name].scratch):
                    step.writes.append(inner.new(step.writes[0].storage.type, size))
                    step.arguments.append(step.writes[-1])
        remove_copies(block)

        (offsets, size), printer = lay_out(lifetimes(block)), Printer(self.kernels, self.machine)
        scratch, name = Buffer("%scratch", size, "i8"), f"{self.name}_{len(self.exports)}"
        for storage, offset in offsets.items():
            printer.out.homes[storage] = Buffer(scratch.name, size, storage.type), Affine(offset // BYTES[storage.type])
        if size > _SCRATCH_ON_STACK:
            call.written.append(scratch)
        elif size:
            printer.out.allocate(scratch)
        printer.write(block)

        lines = ["%zero = arith.constant 0 : index"]
        lines += (line for buffer in call.read + call.written for line in _pointer_to_binding(buffer))
        scalars = {scalar: str(value.type) for value, scalar in call.scalars.items()}
        reads, writes = ({f"{b.name}_binding": "!stream.binding" for b in group} for group in (call.read, call.written))
        given = {b.name: "!llvm.ptr" for b in call.read + call.written} | scalars
        text = _function(given, _INTERNAL, printer.out.lines)
        body, types = self.functions.setdefault(text, f"{name}_body"), ", ".join(given.values())
        lines.append(f"func.call @{body}({', '.join(given)}) : ({types}) -> ()")
        self.entries[body] = f"func.func private @{body}({types}) attributes {{hal.import.static}}"
        self.entries[name] = f"func.func @{name}{_function(reads | scalars | writes, _AS_WRITTEN, lines)}"
        self.exports.append(name)
        self.called |= {body, *printer.called}
        call.put_in_place_of(run, f"@{self.name}::@{name}")


def _dispatched(ops: Sequence[ir.Operation]) -> list[str]:
    return [callee(op) for op in within(ops) if op.name in ("flow.dispatch", "flow.call")]


def _is_declaration_of(op: ir.Operation, names: Container[str]) -> bool:
    return op.name == "llvm.func" and op.attributes["sym_name"].value in names


def _function(arguments: Mapping[str, str], attributes: str, lines: Sequence[str]) -> str:
    """All of a function's text that follows its name."""
    signature = ", ".join(f"{name}: {type}" for name, type in arguments.items())
    return "\n".join([f"({signature}) attributes {{{attributes}}} {{", *lines, "return }"])


def _pointer_to_binding(buffer: Buffer) -> list[str]:
    name, memref = buffer.name, f"memref<{buffer.size}x{buffer.stored}>"
    return [
        f"{name}_memref = stream.binding.subspan {name}_binding[%zero] : !stream.binding -> {memref}",
        f"{name}_index = memref.extract_aligned_pointer_as_index {name}_memref : {memref} -> index",
        f"{name}_address = arith.index_cast {name}_index : index to i64",
        f"{name} = llvm.inttoptr {name}_address : i64 to !llvm.ptr",
    ]


def _import_buffers(block: ir.Block) -> None:
    """Has each call check its arguments' sizes, but not their shapes too. The runtime has done that, and it is slow."""
    for op in list(operations(block)):
        if op.name == "hal.tensor.import" and str(op.operands[0].type) == "!hal.buffer_view":
            results, place = [ir.Type.parse("!hal.buffer")], ir.InsertionPoint(op)
            buffer = ir.Operation.create("hal.buffer_view.buffer", results, [op.operands[0]], loc=op.location, ip=place)
            op.operands[0] = buffer.result


def _inputs(run: Sequence[ir.Operation]) -> list[ir.Value]:
    ops = list(within(run))
    defined = {value for op in ops for value in op.results}
    defined |= {value for op in ops for region in op.regions for block in region.blocks for value in block.arguments}
    used = dict.fromkeys(value for op in ops for value in op.operands if value not in defined)
    return [value for value in used if isinstance(value.owner, ir.Block) or not is_free(value.owner.operation)]


def _results(run: Sequence[ir.Operation]) -> list[ir.Value]:
    inside = set(within(run))
    return [value for op in run for value in op.results if any(use.owner.operation not in inside for use in value.uses)]
