"""Compiling the library, and checking it."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from pinnion.export._compile import cpus
from pinnion.export._targets import identifiers
from pinnion.export._targets.base import Request
from pinnion.runtime.format import checkpoint, checks
from pinnion.runtime.format.manifest import STATE, BuiltTarget

from . import _gpus, _kernels, _sources, _tiles
from ._builder import LibraryBuilder
from ._interface import QUICK, describe


def build(request: Request, cpu: str | None) -> BuiltTarget:
    """Add native/ to the artifact, and check it. With no `cpu`, it needs only this one's level of instructions."""
    folder, manifest = request.folder, request.manifest
    target = cpus.named(cpu) if cpu else cpus.own_level()
    name = identifiers.prefix(manifest.name)
    staged = {f.name for entry in manifest.staged for stage in entry.all_stages for f in stage.functions}
    cases = [case for case in checks.cases(folder, manifest, "cpu") if case.function.name in staged]
    firsts = checks.first_of_each(cases)
    tiles = [case for case in firsts if case.entry is manifest.entries.get(QUICK) and case.function.rows]
    if not target.runs_here:
        slower = ", and predict takes one row at a time, so that its bits cannot depend on the batch" * bool(tiles)
        warnings.warn(
            f"This machine cannot run {target.name} code, so the native library checks itself whenever it is opened"
            f"{slower}. Rebuild it on such a machine.",
            stacklevel=7,
        )
        cases, firsts = _without(cases, tiles[1:]), _without(firsts, tiles[1:])

    gpus = _gpus.gather(request, describe(manifest, name).axes)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        builder = LibraryBuilder(Path(temporary), name, _sources.libraries(gpus))
        kernels = _kernels.compile_for(target.name, request, [case.function for case in firsts], name)
        state = checkpoint.read(folder / STATE, manifest)

        def make(cases: Sequence[checks.Case]) -> None:
            _sources.write(builder.folder, name, manifest, target, kernels, state, cases, gpus)
            builder.make()

        make(cases)
        if target.runs_here and tiles:
            kept = _tiles.that_agree(builder, manifest, tiles, state)
            if dropped := [case for case in tiles if case.function not in kept]:
                make(_without(cases, dropped))
        if target.runs_here:
            builder.check()

        (folder / "native").mkdir()
        files = [f"{name}.h", f"{name}.f90", f"lib{name}.a", f"lib{name}.so", f"{name}Config.cmake", f"{name}.pc"]
        for file in files:
            (builder.folder / file).rename(folder / "native" / file)
    paths = tuple(f"native/{file}" for file in files)
    facts = target.machine, target.features, kernels.flags, target.runs_here, kernels.coverage
    return BuiltTarget(f"native:{target.name}", paths, *facts)


def _without(cases: Sequence[checks.Case], dropped: Sequence[checks.Case]) -> list[checks.Case]:
    return [case for case in cases if case.function not in [other.function for other in dropped]]
