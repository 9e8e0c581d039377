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
        PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        _elementwise.replace(module, _operations(module))
        PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        for number, operation in enumerate(_operations(module)):
            name = operation.name
            if name == _BARRIER:  # IREE merges barriers that look alike, and with them the arrays of `_loops.owned`
                operation.attributes["pinnion.id"] = ir.StringAttr.get(str(number))
            elif name == "stablehlo.while":
                _mend_loop(operation)
            elif name == "stablehlo.convert":
                _hide_widening(operation)
            elif name == "stablehlo.gather":
                _keep_slice_apart(operation)
            elif name == "stablehlo.fma":
                _unfuse(operation)
            elif name == "stablehlo.reverse":
                _reverse_as_signed(operation)
            elif name == "stablehlo.custom_call" or name.startswith("chlo."):
                _refuse(operation)
        return str(module.operation.get_asm(enable_debug_info=True))


def _operations(module: ir.Module) -> list[ir.Operation]:
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _mend_loop(loop: ir.Operation) -> None:
    test, body = (region.blocks[0] for region in loop.regions)
    end, changing = list(body.operations)[-1], []
    for n, start in enumerate(loop.operands):
        if body.arguments[n] != end.operands[n]:
            changing.append(n)
            continue
        # JAX carries a loop's bound along with its counter. IREE counts on the host only if it comes from outside.
        for value in (test.arguments[n], body.arguments[n], loop.results[n]):
            value.replace_all_uses_with(start)
    if _is_counted(test, body):
        # Without a fence, IREE may compute a loop's constant start in the same batch as the work after the loop, and
        # then reports a "circular dependency".
        _fence(loop, [n for n in changing if list(loop.results[n].uses)][:1])
    elif changing:
        # IREE drops the results of a while loop that are unused or repeated, and then crashes on having fewer results
        # than carried values, as in the line search of optax.lbfgs. Barriers keep every one distinct and in use.
        with ir.InsertionPoint(end), loop.location:
            distinct = stablehlo.OptimizationBarrierOp([end.operands[n] for n in changing])
        for n, value in zip(changing, distinct.results, strict=True):
            end.operands[n] = value
        _fence(loop, changing)


def _fence(loop: ir.Operation, which: list[int]) -> None:
    if which:
        with ir.InsertionPoint.after(loop), loop.location:
            barrier = stablehlo.OptimizationBarrierOp([loop.results[n] for n in which])
        for n, value in zip(which, barrier.results, strict=True):
            loop.results[n].replace_all_uses_except(value, barrier.operation)


def _is_counted(test: ir.Block, body: ir.Block) -> bool:
    """Whether the loop is `while i < n: i += constant`, which IREE makes a for loop."""
    steps = [operation for operation in test.operations if operation.name != "stablehlo.constant"]
    if len(steps) != 2 or steps[0].name != "stablehlo.compare":
        return False
    (counter, bound), arguments = steps[0].operands, list(test.arguments)
    upwards = "LT" in str(steps[0].attributes["comparison_direction"])
    if not upwards or counter not in arguments or bound in arguments or str(counter.type)[:8] != "tensor<i":
        return False
    n = arguments.index(counter)
    step = list(body.operations)[-1].operands[n].owner
    return (
        getattr(step, "name", None) == "stablehlo.add"
        and step.operands[0] == body.arguments[n]
        and getattr(step.operands[1].owner, "name", None) == "stablehlo.constant"
    )


def _hide_widening(convert: ir.Operation) -> None:
    """IREE moves a widening into the matrix product that follows it, as if signed: so True is -1, and 200 is -56.

    A maximum with 0 stands in its way. A mask is left for a multiplication, where 0 times NaN is 0, as in `jax.jit`.
    """
    old, array = convert.operands[0].type.element_type, convert.result.type
    if not (str(old).startswith("ui") or str(old) == "i1") or old.width >= array.element_type.width:
        return
    floating = isinstance(array.element_type, ir.FloatType)
    if uses := [use for use in convert.result.uses if not (floating and _only_multiplies(use.owner))]:
        with ir.InsertionPoint.after(convert), convert.location:
            zero = (ir.FloatAttr if floating else ir.IntegerAttr).get(array.element_type, 0)
            hidden = stablehlo.maximum(convert.result, stablehlo.constant(ir.DenseElementsAttr.get_splat(array, zero)))
        for owner, number in [(use.owner, use.operand_number) for use in uses]:
            owner.operands[number] = hidden


def _only_multiplies(user: ir.Operation) -> bool:
    if user.name == "stablehlo.broadcast_in_dim":
        return all(_only_multiplies(use.owner) for use in user.result.uses)
    return bool(user.name == "stablehlo.multiply")


def _keep_slice_apart(gather: ir.Operation) -> None:
    """On a GPU, IREE gathers from a slice of an array as if the slice's rows were next to each other."""
    source = gather.operands[0].owner
    while getattr(source, "name", None) in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
        source = source.operands[0].owner
    if getattr(source, "name", None) in ("stablehlo.slice", "stablehlo.dynamic_slice"):
        with ir.InsertionPoint(gather), gather.location:
            gather.operands[0] = stablehlo.OptimizationBarrierOp([gather.operands[0]]).results[0]


def _reverse_as_signed(reverse: ir.Operation) -> None:
    """IREE cannot reverse unsigned integers, which random keys are."""
    array = ir.RankedTensorType(reverse.result.type)
    if not str(array.element_type).startswith("ui"):
        return
    with ir.InsertionPoint(reverse), reverse.location:
        signed = ir.RankedTensorType.get(array.shape, ir.IntegerType.get_signless(array.element_type.width))
        bits = stablehlo.reverse(
            stablehlo.bitcast_convert(signed, reverse.operands[0]), reverse.attributes["dimensions"]
        )
        reverse.result.replace_all_uses_with(stablehlo.bitcast_convert(array, bits))
    reverse.erase()


def _unfuse(fma: ir.Operation) -> None:
    """Newer JAX has this operation, and IREE has not. It fuses the two again where the processor can."""
    a, b, c = fma.operands
    with ir.InsertionPoint(fma), fma.location:
        fma.result.replace_all_uses_with(stablehlo.add(stablehlo.multiply(a, b), c))
    fma.erase()


def _refuse(operation: ir.Operation) -> None:
    attributes = operation.attributes
    what = f"the custom call {attributes['call_target_name']}" if "call_target_name" in attributes else operation.name
    lines = [(file, int(line)) for file, line in re.findall(r'"([^"]+)":(\d+)', str(operation.location))]
    raise Refusal(what, "Write it in plain jax.numpy", lines)
