"""Register-tiled CPU kernels for IREE's dispatches.

IREE splits a program into dispatches, schedules them and gives them memory. Its own CPU code for a dispatch is slow
to compile and, for a matrix product, far from the processor's peak. So between those two halves of the compiler,
each dispatch that `_reader` understands is replaced by explicit loops over vectors, which IREE hands on to LLVM. The
others keep IREE's code.
"""

from __future__ import annotations

import functools
import hashlib
import io
import re
from pathlib import Path

from iree.compiler import ir

from ._executable import Executable
from ._loops import Machine

__all__ = ["FLAG", "InvalidModule", "rewrite", "version"]

InvalidModule = ir.MLIRError

FLAG = "--pinnion-kernels-panel-kib="  # among the compiler's flags, with a number, it asks for `rewrite`


@functools.cache
def version() -> str:
    """Changes with the code of this package, so that a cache never holds kernels from another release."""
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    ).hexdigest()


def rewrite(flow: bytes, panel_kib: int) -> bytes:
    """Takes and returns MLIR bytecode, as `iree-compile --compile-to=flow` gives it for one CPU."""
    with ir.Context():
        module = ir.Module.parse(flow)
        operations = [op.operation for op in module.body.operations]
        machine = _machine("".join(map(_initial_value, operations)), panel_kib)
        Executable(module, machine).take_over()
        output = io.BytesIO()
        module.operation.write_bytecode(output)
        return output.getvalue()


def _initial_value(op: ir.Operation) -> str:
    is_device = op.name == "util.global" and str(op.attributes["type"].value) == "!hal.device"
    return str(op.attributes["initial_value"]) if is_device else ""


def _machine(device: str, panel_kib: int) -> Machine:
    width = re.search(r"native_vector_size = (\d+)", device)
    many = "+avx512f" in device or "x86_64" not in device
    return Machine(int(width[1]) if width else 16, 32 if many else 16, 1024 * max(panel_kib, 1))
