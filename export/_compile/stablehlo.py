"""The artifact's StableHLO: each function in the form that stays readable, and all linked into a module."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from pinnion.runtime.format.manifest import Family, Function, Manifest


def write(folder: Path, function: Function, text: str) -> None:
    """Store a function as a portable artifact, which later StableHLO promises to read, without the author's paths."""
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        for op, name in itertools.product(module.body.operations, ("arg_attrs", "res_attrs")):
            if name in op.attributes:
                del op.attributes[name]
        version = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_4
        )
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        data = stablehlo.serialize_portable_artifact(module, version)
    (folder / function.file).parent.mkdir(exist_ok=True)
    (folder / function.file).write_bytes(data)


def read(folder: Path, function: Function) -> str:
    """One stored function, as a module whose `main` it is."""
    with mlir.make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, (folder / function.file).read_bytes())
        return str(module.operation.get_asm(enable_debug_info=False))


def keeping_nan(text: str) -> str:
    """A module whose maxima and minima are NaN if an operand is, though IREE drops it for AMD and older NVIDIA GPUs."""

    def mend(op: ir.Operation) -> ir.WalkResult:
        extremes = op.name in ("stablehlo.maximum", "stablehlo.minimum", "stablehlo.clamp")
        if extremes and isinstance(op.result.type.element_type, ir.FloatType):
            uses, result = [(use.owner, use.operand_number) for use in op.result.uses], op.result
            with ir.InsertionPoint.after(op), op.location:
                for operand in (operand for operand in op.operands if operand.type == result.type):
                    is_nan = stablehlo.compare(operand, operand, stablehlo.ComparisonDirectionAttr.get("NE"))
                    result = stablehlo.select(is_nan, operand, result)
            for owner, number in uses:
                owner.operands[number] = result
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        module.operation.walk(mend)
        return str(module.operation.get_asm(enable_debug_info=False))


def link(folder: Path, manifest: Manifest, family: Family, module_name: str = "module") -> str:
    """One module with all of a family's functions."""
    functions = {function.name: read(folder, function) for _, function in manifest.functions(family)}
    return join(functions, manifest.mapped(), module_name)


def join(functions: Mapping[str, str], in_place: Mapping[str, Function], module_name: str = "module") -> str:
    """Modules as `read` gives them, joined. Those `in_place` take a buffer for each result, and write it there."""
    parts = []
    for name, text in functions.items():
        body = text[text.index("\n") + 1 : text.rindex("}")]
        body = re.sub(r'@("[^"]*"|[\w$.]+)', lambda match, name=name: _renamed(match[1], name), body)  # type: ignore[misc]
        if name in in_place:
            storage = [
                f"%out{i}: !hal.buffer {{iree.abi.output = {i} : index}}" for i in range(len(in_place[name].outputs))
            ]
            signature = re.search(rf"func\.func public @{name}\(([^)]*)\)", body)
            assert signature is not None
            body = (
                body[: signature.start(1)]
                + ", ".join(filter(None, [signature[1], *storage]))
                + body[signature.end(1) :]
            )
        parts.append(body)
    return f"module @{module_name} {{\n{''.join(parts)}}}\n"


def _renamed(symbol: str, function: str) -> str:
    return f"@{function}" if symbol == "main" else f'@"{function}.{symbol.strip(chr(34))}"'
