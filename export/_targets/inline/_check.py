"""Runs the artifact's check vectors through the header."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pinnion.export._targets import toolchain
from pinnion.runtime import PinnionError
from pinnion.runtime.format import checks
from pinnion.runtime.format.flat_weights import Layout
from pinnion.runtime.format.manifest import Manifest
from pinnion.runtime.format.slots import input_slot, state_slot, value_slot
from pinnion.runtime.support.orphans import scratch_folder

from ._files import check_program
from ._routine import Routine


def check(folder: Path, manifest: Manifest, routines: Mapping[str, Routine], layout: Layout) -> None:
    try:
        compiler = toolchain.compiler()
    except PinnionError:
        if os.environ.get("CC", "").strip():
            raise
        message = (
            "No C compiler was found, so the inline header was not run on the check vectors. Set CC to have it run."
        )
        warnings.warn(message, stacklevel=2)
        return
    names = {manifest.entries[name].stages[0].functions[0]: name for name in routines}
    found = (*checks.cases(folder, manifest, "cpu"), *checks.cases(folder, manifest, "inline"))
    cases = [(names[case.function], case) for case in found if case.function in names]
    with scratch_folder() as scratch:
        (scratch / "check.c").write_text(check_program(manifest, routines))
        calls = (bytes([list(routines).index(name)]) + _given(case, routines[name], layout) for name, case in cases)
        (scratch / "given").write_bytes(b"".join(calls))
        include = f"-I{(folder / 'inline').absolute()}"
        toolchain.run([*compiler, "-std=c99", "-O1", include, "check.c", "-o", "check", "-lm"], scratch)
        toolchain.run([scratch / "check"], scratch)
        with (scratch / "results").open("rb") as results:
            for name, case in cases:
                expected = dict(
                    zip(case.function.outputs, zip(case.answers, case.tolerances, strict=True), strict=True)
                )
                for output in case.entry.outputs:
                    answer, allowed = expected[value_slot(output)]
                    result = np.frombuffer(results.read(answer.nbytes), answer.dtype).reshape(answer.shape)
                    if (error := checks.largest_error(result, answer)) > allowed:
                        raise PinnionError(
                            f"The inline header disagrees with JAX: '{output}' of '{name}' is off by {error:.3g}, "
                            f"where {allowed:.3g} is allowed. Use the 'native' target, or write that result with "
                            "other operations."
                        )


def _given(case: checks.Case, routine: Routine, layout: Layout) -> bytes:
    """A call's weights and inputs. What the function does not read is zero."""
    slots = dict(zip(case.function.inputs, case.inputs, strict=True))
    weights = layout.flatten({name: slots.get(state_slot(name), np.zeros(0)) for name in layout.offsets})
    arrays = [argument.array for argument in routine.arguments if not argument.written]
    inputs = [slots.get(input_slot(array.name), np.zeros(array.size, array.dtype)) for array in arrays]
    return b"".join(array.tobytes() for array in (weights, *inputs))
