"""pinnion's own loops for IREE's dispatches on a CPU.

IREE splits a program into dispatches, and schedules them. Its CPU code for a matrix product is far from the
processor's peak, and each dispatch, and each turn of a loop, costs microseconds in its runtime. So its compiler is
stopped once it has formed the dispatches. Each that `reader` understands becomes explicit loops over vectors
(`_loops`), and each run of those, with the copies and loops between them, becomes one dispatch (`_printer`). Usually
that is the whole function. The others keep IREE's code, and IREE takes everything on to LLVM.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence

from iree.compiler import ir

from pinnion.export._kernels.reader import operations
from pinnion.export._kernels.routines import without_routines

from ._executable import Coverage, Executable
from ._linalg import has_kernel
from ._loops import Machine

__all__ = ["FLAG", "Coverage", "compile"]

FLAG = "--pinnion-kernels-panel-kib="  # among the compiler's flags, with a number, it asks for these kernels

_PHASE = "executable-targets"


def compile(
    source: bytes, flags: Sequence[str], iree: Callable[[bytes, Sequence[str]], bytes]
) -> tuple[bytes, Coverage]:
    """What `iree` gives for `source`, but with these kernels; and what they cover. One of `flags` is `FLAG`."""
    panel_kib = next(int(flag.removeprefix(FLAG)) for flag in flags if flag.startswith(FLAG))
    flags = [flag for flag in flags if not flag.startswith(FLAG)]
    early = [*(flag for flag in flags if not flag.startswith("--compile-to=")), "--emit-mlir-bytecode"]
    with ir.Context() as context:
        context.enable_multithreading(False)
        source = without_routines(source.decode(), has_kernel).encode()
        module = ir.Module.parse(iree(source, [*early, "--compile-to=flow"]))
        machine = _machine("".join(map(_initial_value, operations(module.body))), panel_kib)
        executable = Executable(module, machine)
        executable.take_over()
        # The kernels are left out until they are needed, or each of IREE's passes over the host's code would walk them.
        module = ir.Module.parse(iree(_bytecode(module), [*early, "--compile-from=flow", f"--compile-to={_PHASE}"]))
        executable.define_in(module)
        return iree(_bytecode(module), [*flags, f"--compile-from={_PHASE}"]), executable.coverage


def _bytecode(module: ir.Module) -> bytes:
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
