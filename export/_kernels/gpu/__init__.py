"""pinnion's own kernels for NVIDIA's and AMD's GPUs.

IREE's compiler is stopped once it has formed the dispatches, and `reader` and `planner` turn a function into steps, as
they do for a CPU. A "block" function then becomes one kernel, in which each block of threads runs all of it on a tile
of its own, in shared memory. Any other is spread over the device, in as few launches as its data allow (`_order`).
IREE takes the kernels on through LLVM, and the runtime launches them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from iree.compiler import ir

from pinnion.export._kernels.expressions import Kernel, Unsupported
from pinnion.export._kernels.reader import operations, read
from pinnion.runtime.format.launches import Kernels
from pinnion.runtime.format.manifest import Array, Function

from ._function import Source, plan
from ._module import Module, executable
from ._writer import Gpu

__all__ = ["Gpu", "Module", "add_functions", "executable"]


def add_functions(module: Module, flow: bytes, functions: Mapping[Function, Sequence[Array]], gpu: Gpu) -> Kernels:
    """Adds those of `functions` that it can, from IREE's `flow` form. Each comes with its inputs and outputs."""
    with ir.Context() as context:
        context.enable_multithreading(False)
        parsed = ir.Module.parse(flow)
        top = {op.attributes["sym_name"].value: op for op in operations(parsed.body)}
        kernels: dict[str, Kernel] = {}
        for name, op in top.items():
            if op.name == "flow.executable":
                with contextlib.suppress(Unsupported):
                    kernels[name] = read(op)
        fixed = {n: op for n, op in top.items() if op.name == "util.global" and "is_mutable" not in op.attributes}
        values = {n: op.attributes["initial_value"] for n, op in fixed.items() if "initial_value" in op.attributes}
        source, found = Source(gpu, kernels, values, module.constant), Kernels({}, {})
        for function, arrays in functions.items():
            try:
                planned = plan(top[function.name], function, arrays, source)
            except Unsupported as reason:
                found.left_to_iree[function.name] = str(reason)
            else:
                found.schedules[function.name] = module.add(function.name, *planned)
        return found
