"""Writing the source files, and checking them."""

from __future__ import annotations

from pathlib import Path

from pinnion.export._compile import stablehlo
from pinnion.runtime import PinnionError
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.flat_weights import ENTRIES, Layout
from pinnion.runtime.format.manifest import STATE, BuiltTarget, Manifest

from ._check import check
from ._files import files
from ._graph import NotCovered
from ._routine import Routine, translate

# A GPU reserves a thread's stack for every thread that it can hold: on an A100 this much is 14 GB in all.
_MOST_STACK = 64 * 1024

_REMEDY = "Use the 'native' target, which runs any model from C and Fortran on the CPU"


def build(folder: Path, manifest: Manifest) -> BuiltTarget:
    if "predict" not in manifest.entries:
        raise PinnionError(
            f"The 'inline' target needs an entry point 'predict', and '{manifest.name}' has none. {_REMEDY}."
        )
    if manifest.entries["predict"].tiles:
        raise PinnionError(f"The 'inline' target evaluates one row, and '{manifest.name}' takes a grid. {_REMEDY}.")
    layout = Layout.of(manifest)
    routines = {name: _routine(folder, manifest, name, layout) for name in ENTRIES if name in manifest.entries}
    texts = files(manifest, routines, layout, layout.flatten(checkpoint.read(folder / STATE, manifest)))
    (folder / "inline").mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="ascii")
    check(folder, manifest, routines, layout)
    return BuiltTarget("inline", tuple(texts))


def _routine(folder: Path, manifest: Manifest, name: str, layout: Layout) -> Routine:
    entry = manifest.entries[name]
    function = entry.stages[0].functions[0]
    remedy = _REMEDY + (", or export without derivatives=True" if name == "jacobian" else "")
    try:
        routine = translate(stablehlo.read(folder, function), entry, function, layout)
    except NotCovered as error:
        raise PinnionError(
            f"The 'inline' target does not cover {error}, which '{name}' of '{manifest.name}' uses. {remedy}."
        ) from None
    if routine.stack > _MOST_STACK:
        raise PinnionError(
            f"One row of '{name}' of '{manifest.name}' needs {-(-routine.stack // 1024)} KiB of stack, too much for "
            f"a GPU thread: the 'inline' target allows {_MOST_STACK // 1024} KiB. {remedy}."
        )
    return routine
