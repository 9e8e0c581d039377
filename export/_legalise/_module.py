"""The rewrites that are made on StableHLO, because JAX's lowering itself brings in what they mend."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager

from . import _elementwise

stablehlo.register_stablehlo_passes()


def finish(module: ir.Module) -> str:
    with module.context:
        PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        _elementwise.replace(module, _operations(module))
        return str(module.operation.get_asm(enable_debug_info=True))


def _operations(module: ir.Module) -> list[ir.Operation]:
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found
