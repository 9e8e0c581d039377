"""The target's files, from their templates."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pinnion.export._targets.identifiers import comment, prefix
from pinnion.runtime.format.flat_weights import Layout, llvm_file
from pinnion.runtime.format.manifest import Manifest

from ._printers import c, fortran, llvm
from ._printers.source import rows
from ._routine import Routine

_SUFFIXES = {"predict": "eval", "jacobian": "eval_jacobian"}
_SUMMARIES = (
    "The model's outputs for one row.",
    "The derivative of each output with respect to each input, for one row.",
)

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["comment"] = comment
_templates.globals.update(c=c, fortran=fortran, rows=rows, summaries=_SUMMARIES)


def files(manifest: Manifest, routines: Mapping[str, Routine], layout: Layout, weights: np.ndarray) -> dict[str, str]:
    """The text of each file, by its path in the artifact."""
    stem, named = prefix(manifest.name), _named(manifest, routines)
    shared: dict[str, Any] = {"name": manifest.name, "prefix": stem, "layout": layout, "weights": weights}
    header = {name: c.C(routine, stem) for name, routine in named.items()}
    module = {name: fortran.Fortran(routine, name) for name, routine in named.items()}
    helpers = {helper for source in module.values() for helper in source.helpers}
    return {
        f"inline/{stem}_inline.h": _render("inline.h", sources=header, state=manifest.state, **shared),
        f"inline/{stem}_inline.f90": _render("inline.f90", sources=module, helpers=helpers, **shared),
        **{llvm_file(entry): llvm.module(routine) for entry, routine in routines.items()},
    }


def check_program(manifest: Manifest, routines: Mapping[str, Routine]) -> str:
    return _render("check.c", prefix=prefix(manifest.name), routines=_named(manifest, routines))


def _named(manifest: Manifest, routines: Mapping[str, Routine]) -> dict[str, Routine]:
    return {f"{prefix(manifest.name)}_{_SUFFIXES[entry]}": routine for entry, routine in routines.items()}


def _render(template: str, /, **values: Any) -> str:
    return _templates.get_template(f"{template}.jinja").render(values)
