"""The operation and the user's line at which the compiler fails. A crash does not say, so they are bisected for."""

from __future__ import annotations

import bisect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from pinnion.export._compile import compiler
from pinnion.export.program.user_code import users_line
from pinnion.runtime import PinnionError


def explain(
    error: compiler.CompileError, target: str, functions: Mapping[str, str], flags: Sequence[str]
) -> PinnionError:
    """The error to show for a module of `functions`, which have their source locations, that did not compile."""
    culprit = ""
    for name, text in functions.items():
        if _fails(text, flags):
            culprit = f": {_operation(text, flags)} in {name}"
            break
    return PinnionError(
        f"Cannot compile for {target}{culprit}. {error.cause}.\n"
        f"Write that step with other operations, or leave out this target. The full log is in {error.log}."
    )


def _fails(text: str, flags: Sequence[str]) -> bool:
    try:
        compiler.invoke(text, flags, log="bisection")
    except compiler.CompileError:
        return True
    return False


def _operation(text: str, flags: Sequence[str]) -> str:
    """The first operation such that the function, cut after it, does not compile; followed into calls."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module, name = ir.Module.parse(text), "main"
        while True:
            operations = list(_function(module, name).entry_block.operations)[:-1]
            if not operations:
                return "the signature"
            first = bisect.bisect_left(
                range(len(operations) - 1),
                True,
                key=lambda last, name=name: _fails(_cut(text, name, last), flags),  # type: ignore[misc]
            )
            operation = operations[first].operation
            if name == "main":
                caller = operation
            if operation.name != "func.call":
                where = _where(operation) or _where(caller)
                return f"'{operation.name.removeprefix('stablehlo.')}'{where}"
            name = operation.attributes["callee"].value


def _where(operation: Any) -> str:
    return users_line((file, int(line)) for file, line in re.findall(r'"([^"]+)":(\d+):', str(operation.location)))


def _function(module: ir.Module, name: str) -> Any:
    return ir.SymbolTable(module.operation)[name]


def _cut(text: str, name: str, last: int) -> str:
    """A module of one function's operations up to `last`, returning every value that a later one would have used."""
    module = ir.Module.parse(text)
    if name != "main":
        _function(module, "main").operation.erase()
    function = _function(module, name)
    function.attributes["sym_visibility"] = ir.StringAttr.get("public")
    operations = list(function.entry_block.operations)
    for operation in reversed(operations[last + 1 :]):
        operation.operation.erase()
    results = [result for operation in operations[: last + 1] for result in operation.results if not list(result.uses)]
    with ir.InsertionPoint(function.entry_block):
        func.ReturnOp(results)
    signature = ir.FunctionType.get(function.type.inputs, [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
    return str(module)
