"""Mends a race in IREE's kernels for Vulkan.

IREE fuses a gather or a widening into the product, reduction or window that reads it. At sizes that it does not
vectorise, the threads then write that operand to shared memory, and read each other's parts with no barrier between.
Such a kernel is given one thread in each workgroup, which its loops allow.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from iree.compiler import ir

FLAG = "--pinnion-vulkan-without-races"
_PHASE = "executable-configurations"


def compile(source: bytes, flags: Sequence[str], iree: Callable[[bytes, Sequence[str]], bytes]) -> bytes:
    """What `iree` gives for `source`, but with no such race. One of `flags` is `FLAG`."""
    flags = [flag for flag in flags if flag != FLAG]
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(iree(source, [*flags, f"--compile-to={_PHASE}"]))
        module.operation.walk(_mend)
        return iree(module.operation.get_asm(enable_debug_info=True).encode(), [*flags, f"--compile-from={_PHASE}"])


def _mend(op: ir.Operation) -> ir.WalkResult:
    settings = str(op.attributes["translation_info"]) if "translation_info" in op.attributes else ""
    if "<BaseDistribute>" in settings and any(map(_reads_other_threads, op.regions[0].blocks[0].operations)):
        alone = re.sub(r"workgroup_size = \[[\d, ]+\]", "workgroup_size = [1, 1, 1]", settings)
        op.attributes["translation_info"] = ir.Attribute.parse(alone)
    return ir.WalkResult.ADVANCE


def _reads_other_threads(op: ir.OpView) -> bool:
    """Whether it reads an array that the kernel computes, other than element by element."""
    return _computes(op) and any(
        _computes(operand.owner) and not _is_pointwise(op, place) for place, operand in enumerate(op.operands)
    )


def _computes(op: ir.OpView | ir.Block) -> bool:
    name = "" if isinstance(op, ir.Block) else op.operation.name
    return name.startswith(("linalg.", "iree_linalg_ext.")) and name != "linalg.fill"


def _is_pointwise(op: ir.OpView, place: int) -> bool:
    if op.operation.name != "linalg.generic" or "reduction" in str(op.attributes["iterator_types"]):
        return False
    indices = op.attributes["indexing_maps"][place].value
    return bool(indices == ir.AffineMap.get_identity(indices.n_dims))
