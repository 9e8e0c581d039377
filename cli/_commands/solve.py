"""`pinnion solve`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from pinnion.cli._scripts import Script
from pinnion.runtime import PinnionError
from pinnion.runtime.support.progress import Progress

DOUBTFUL = 3  # the exit code for an artifact that was written, but may be wrong


def run(options: argparse.Namespace) -> int:
    script = Script(options.problem, "problem")
    output, targets = options.output or script.default_output, options.target or ["cpu"]
    with Progress(f"importing {script.path}"):
        from pinnion import train
        from pinnion.export.for_device import require_buildable

        require_buildable(output, targets, options.overwrite)
        problem, defined = script.load()
    if not isinstance(problem, train.Problem | train.ODE):
        raise PinnionError(
            f"{script} is a {type(problem).__name__}, not a problem. Name a train.Problem or a train.ODE."
        )
    if not isinstance(scripted := defined.get(options.options) if options.options else {}, Mapping):
        raise PinnionError(f"{script.path} defines no dict '{options.options}'. Add one, or leave out --options.")
    flags = {name: getattr(options, name) for name in ("seconds", "tolerance", "march", "seed", "device", "threads")}
    flags["march"] = False if options.march == "no" else options.march
    solution = train.solve(problem, **{**scripted, **{name: flag for name, flag in flags.items() if flag is not None}})
    print(solution, flush=True)
    solution.build(output, targets=targets, derivatives=options.derivatives, overwrite=options.overwrite)
    print(f"Exported {output}")
    return 0 if solution.success else DOUBTFUL
