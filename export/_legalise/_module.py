"""The rewrites that are made on StableHLO, because JAX's lowering itself brings in what they mend."""

from __future__ import annotations

import re

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager

from . import _elementwise
from ._refusals import Refusal

stablehlo.register_stablehlo_passes()

_BARRIER = "stablehlo.optimization_barrier"


def finish(module: ir.Module) -> str:
    with module.context:
        operations = _run(module, "func.func(chlo-legalize-to-stablehlo)")
        if any(operation.name == _BARRIER for operation in operations):
            operations = _run(module, "inline{default-pipeline=}")  # so that each use of a barrier is marked apart
        for number, operation in enumerate(operations):
            if operation.name == _BARRIER:  # IREE merges barriers that look alike, and with them `_loops.owned` arrays
                operation.attributes["pinnion.id"] = ir.StringAttr.get(str(number))
            elif operation.name == "stablehlo.while":
                _forward_invariants(operation)
            elif operation.name == "stablehlo.custom_call" or operation.name.startswith("chlo."):
                _refuse(operation)
        _elementwise.replace(module, operations)
        return str(module.operation.get_asm(enable_debug_info=True))


def _run(module: ir.Module, pipeline: str) -> list[ir.Operation]:
    """Runs passes, and lists the operations that they leave."""
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _forward_invariants(loop: ir.Operation) -> None:
    """JAX carries a loop's bound along with its counter. IREE counts on the host only if the bound comes from outside."""
    test, body = (region.blocks[0] for region in loop.regions)
    returned = body.operations[len(body.operations) - 1].operands
    for start, tested, given, kept in zip(loop.operands, test.arguments, body.arguments, returned, strict=True):
        if given == kept:
            tested.replace_all_uses_with(start)
            given.replace_all_uses_with(start)


def _refuse(operation: ir.Operation) -> None:
    attributes = operation.attributes
    what = f"the custom call {attributes['call_target_name']}" if "call_target_name" in attributes else operation.name
    lines = [(file, int(line)) for file, line in re.findall(r'"([^"]+)":(\d+)', str(operation.location))]
    raise Refusal(what, "Write it in plain jax.numpy operations", lines)
