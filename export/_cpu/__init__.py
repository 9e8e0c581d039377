"""Register-tiled CPU kernels for IREE's dispatches.

IREE splits a program into dispatches, schedules them and gives them memory. Its own CPU code for a dispatch is slow
to compile and, for a matrix product, far from the processor's peak. So between those two halves of the compiler,
each dispatch that `_reader` understands is replaced by explicit loops over vectors, which IREE hands on to LLVM. The
others keep IREE's code.
"""

from __future__ import annotations

import io
import re

from iree.compiler import ir

from ._expressions import BYTES, Buffer, Kernel, Unsupported
from ._loops import Loops, Machine
from ._reader import read

STACK_BYTES = 256 * 1024

_AS_WRITTEN = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_ALLOCATE = '"memref.alloca"() <{alignment = 64, operandSegmentSizes = array<i32: 0, 0>}>'

__all__ = ["STACK_BYTES", "rewrite"]


def rewrite(flow: bytes) -> bytes:
    """Takes and returns MLIR bytecode, as `iree-compile --compile-to=flow` gives it for one CPU."""
    with ir.Context():
        module = ir.Module.parse(flow)
        operations = [op.operation for op in module.body.operations]
        machine = _machine(next(str(op) for op in operations if "#hal.executable.target" in _initial_value(op)))
        for executable in (op for op in operations if op.name == "flow.executable"):
            try:
                replacement = _replacement(executable, machine)
            except Unsupported:
                continue
            ir.InsertionPoint(executable).insert(replacement)
            executable.erase()
        output = io.BytesIO()
        module.operation.write_bytecode(output)
        return output.getvalue()


def _initial_value(op: ir.Operation) -> str:
    is_device = op.name == "util.global" and str(op.attributes["type"].value) == "!hal.device"
    return str(op.attributes["initial_value"]) if is_device else ""


def _machine(device: str) -> Machine:
    width = re.search(r"native_vector_size = (\d+)", device)
    many = "+avx512f" in device or "x86_64" not in device
    return Machine(int(width[1]) if width else 16, 32 if many else 16)


def _replacement(executable: ir.Operation, machine: Machine) -> ir.Operation:
    export, inner, *_ = executable.regions[0].blocks[0].operations
    if inner.operation.name != "builtin.module" or len(inner.regions[0].blocks[0].operations) != 1:
        raise Unsupported
    kernel = read(inner.regions[0].blocks[0].operations[0].operation)
    loops = Loops(kernel, machine)
    for nest in kernel.nests:
        loops.write(nest)
    if sum(buffer.size * BYTES[buffer.type] + 64 for buffer in kernel.scratch) > STACK_BYTES:
        raise Unsupported
    name = export.attributes["sym_name"]
    workload = ", ".join(f"%w{n}: index" for n in range(len(export.regions[0].blocks[0].arguments)))
    arguments = ", ".join(
        f"{a.name}_binding: !stream.binding" if isinstance(a, Buffer) else f"{a.name}: {a.type}"
        for a in kernel.arguments
    )
    body = "\n".join([*_buffers(kernel), *loops.out.lines])
    return ir.Operation.parse(f"""
        stream.executable private @{executable.attributes["sym_name"]} {{
          stream.executable.export public @{name} workgroups({workload}) -> (index, index, index) {{
            %one = arith.constant 1 : index
            stream.return %one, %one, %one : index, index, index
          }}
          builtin.module {{
            func.func @{name}({arguments})
                attributes {{translation_info = {_AS_WRITTEN}}} {{
              {body}
              return
            }}
          }}
        }}""")


def _buffers(kernel: Kernel) -> list[str]:
    lines = ["%zero = arith.constant 0 : index"]
    for buffer in kernel.arguments:
        if isinstance(buffer, Buffer):
            name = buffer.name
            lines.append(f"{name} = stream.binding.subspan {name}_binding[%zero] : !stream.binding -> {buffer.memref}")
    for buffer, contents in kernel.scratch.items():
        name, vector = buffer.name, f"vector<{buffer.size}x{buffer.stored}>"
        lines.append(f"{name} = {_ALLOCATE} : () -> {buffer.memref}")
        if contents:
            lines.append(f"{name}_contents = arith.constant {contents} : {vector}")
            lines.append(f"vector.store {name}_contents, {name}[%zero] : {buffer.memref}, {vector}")
    return lines
