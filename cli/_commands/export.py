"""`pinnion export`."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import importlib
import inspect
import os
import sys
import types
from pathlib import Path
from typing import Any

from pinnion.cli._inputs import read_inputs
from pinnion.cli._training.batches import Batches
from pinnion.runtime import PinnionError
from pinnion.runtime.support.progress import Progress

from .inspect import description


def run(options: argparse.Namespace) -> None:
    script, colon, name = options.program.rpartition(":")
    if not (colon and name.isidentifier()):
        script, name = options.program, "program"
    if options.columns and not options.examples:
        raise PinnionError("--columns chooses among the columns of --examples. Give that too, or neither.")
    is_file = script.endswith(".py") or os.sep in script
    if is_file and not Path(script).is_file():
        raise PinnionError(f"There is no file {script}. Give a script and a name in it, as in model.py:program.")
    with Progress(f"importing {script}"):
        from pinnion import export
        from pinnion.export.program.inputs import conformed

        module = _import_file(Path(script)) if is_file else _import_module(script)
        program = _program(_attribute(module, name, script), f"{script}:{name}")
    if options.examples:
        entry = "step" if "step" in program.entries and program.entries["step"].inputs else "predict"
        examples = read_inputs(options.examples, program, entry, options.columns)
        inputs = program.entries[entry].inputs
        if entry == "step" and not any(array.rows for array in inputs.values()):
            batch = Batches(examples, inputs, None, 0)(0, 0, 1)  # the first that `pinnion train --data` takes
            examples = {name: values.reshape(inputs[name].shape) for name, values in batch.items()}
        program = dataclasses.replace(program, examples=conformed(examples, inputs))
    for line in description(program.metadata):
        print(line, flush=True)
    output = options.output or Path("artifacts", Path(script).stem if is_file else script.rpartition(".")[2])
    targets = options.target or ["cpu"]
    export.build(
        program, output, targets=targets, overwrite=options.overwrite, tune=options.tune, kernels=options.kernels
    )
    print(f"Exported {output}")


def _import_file(path: Path) -> types.ModuleType:
    """As `python FILE` would run it, beside its neighbours, but not as `__main__`."""
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_script")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise PinnionError(f"{path} exits when imported. Put its work under `if __name__ == '__main__':`.") from None
    return module


def _import_module(name: str) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    absent = PinnionError(f"There is no file or module '{name}'. Give a script and a name, as in model.py:program.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise absent
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise absent from None
        raise


def _attribute(module: types.ModuleType, name: str, script: str) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    ours = [key for key, value in vars(module).items() if type(value).__name__ in ("Program", "Problem", "ODE")]
    near = ours or difflib.get_close_matches(name, vars(module))
    remedy = f"Did you mean {script}:{near[0]}?" if near else f"Add `{name} = export.inference(...)`, or the like."
    raise PinnionError(f"{script} defines no '{name}'. {remedy}")


def _program(value: Any, place: str) -> Any:
    from pinnion.export.program.stages import Program

    if inspect.isfunction(value) and not _needs_arguments(value):
        value = value()
    if isinstance(value, Program):
        return value
    train = sys.modules.get("pinnion.train")  # a script that holds a problem has imported it
    if train and isinstance(value, train.Problem | train.ODE):
        return train.program(value)
    raise PinnionError(
        f"{place} is a {type(value).__name__}, not a program. "
        "Make one with export.inference(...), export.training(...) or train.program(...)."
    )


def _needs_arguments(function: types.FunctionType) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
