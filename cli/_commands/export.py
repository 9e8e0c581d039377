"""`pinnion export`."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import Any

from pinnion.cli._inputs import read_inputs
from pinnion.cli._model_files import ModelFile
from pinnion.cli._scripts import Script
from pinnion.cli._training.batches import Batches
from pinnion.runtime import PinnionError
from pinnion.runtime.support.progress import Progress

from .inspect import description


def run(options: argparse.Namespace) -> None:
    if options.columns and not options.examples:
        raise PinnionError("--columns chooses among the columns of --examples. Give that too, or neither.")
    source = ModelFile(options.program) if ModelFile.is_one(options.program) else Script(options.program, "program")
    if isinstance(source, Script) and (options.input or options.derivatives):
        raise PinnionError(
            "--input and --derivatives are for an ONNX or PyTorch file. In a script, give them to export.inference."
        )
    with Progress(f"importing {source.path}"):
        from pinnion import export
        from pinnion.export.program.inputs import conformed

        if isinstance(source, ModelFile):
            program = source.program(options.input or [], options.derivatives)
        else:
            program = _program(source.load()[0], str(source))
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
    output = options.output or source.default_output
    targets = options.target or ["cpu"]
    export.build(
        program, output, targets=targets, overwrite=options.overwrite, tune=options.tune, kernels=options.kernels
    )
    print(f"Exported {output}")


def _program(value: Any, place: str) -> Any:
    from pinnion.export.program.stages import Program

    if isinstance(value, Program):
        return value
    train = sys.modules.get("pinnion.train")  # a script that holds a problem has imported it
    if train and isinstance(value, train.Problem | train.ODE):
        return train.program(value)
    raise PinnionError(
        f"{place} is a {type(value).__name__}, not a program. "
        "Make one with export.inference(...), export.training(...) or train.program(...)."
    )
