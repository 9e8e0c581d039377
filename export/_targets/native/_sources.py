"""Writes a library's sources from their templates."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from pinnion.export._compile.cpus import Cpu
from pinnion.export._targets.identifiers import c_string, comment, fortran_module
from pinnion.runtime.format.checks import Case
from pinnion.runtime.format.manifest import Manifest

from . import _hal, _interface, _kernels, _processor, _schedule, _tables
from ._blob import Blob
from ._gpus import GpuCode

_TEMPLATES = Path(__file__).with_name("templates")
_SUPPORT = Path(__file__).with_name("support")
_FORTRAN_LINE = 132

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters.update(c_string=c_string, comment=comment)


def write(
    folder: Path,
    name: str,
    manifest: Manifest,
    cpu: Cpu,
    kernels: _kernels.Kernels,
    state: Mapping[str, np.ndarray],
    cases: Sequence[Case],
    gpus: Sequence[GpuCode],
) -> None:
    """The sources and public files of a library that has the functions of `cases`, and starts from `state`."""
    blob = Blob()
    signatures = {_kernels.symbol(name, case.function): _schedule.Signature.of(case) for case in cases}
    interface = _interface.describe(manifest, name)
    schedule = _schedule.translate(_hal.read(kernels.schedule), signatures, blob)
    lenient = {  # only for `predict`, where `_tiles` puts it to the test
        case.function.name
        for case in cases
        if case.entry is manifest.entries.get(_interface.QUICK)
        and _kernels.takes_any_alignment(name, schedule.called[_kernels.symbol(name, case.function)])
    }
    codes = [_tables.Code("INTERNAL(run_{})", cases, lenient)]
    codes += [
        _tables.Code(f"gpu{number}_run_{{}}", gpu.cases, gpu.any_rows, gpu.in_place, gpu.any_rows)
        for number, gpu in enumerate(gpus, 1)
    ]
    tables = _tables.lay_out(manifest, interface.calls, codes, state, blob)
    backends = sorted({gpu.target.backend for gpu in gpus})
    held = {
        "cpu": f"{cpu.name} ({', '.join(cpu.features)})",
        "devices": ", ".join(['"cpu"', *(f'"{backend}", "{backend}:INDEX"' for backend in backends)]),
        "targets": ", ".join(sorted(gpu.target.name for gpu in gpus)) or "none",
    }
    facts = {
        "name": name,
        "module": fortran_module(name),
        "is_checked": cpu.runs_here,
        "manifest": manifest,
        "functions": list(dict.fromkeys(case.function for code in codes for case in code.cases)),
        "codes": codes,
        "gpus": gpus,
        "images": [[blob.add(image) for image in gpu.images] for gpu in gpus],
        "constants": [blob.add(gpu.constants) for gpu in gpus],
        "held": held,
        "libraries": libraries(gpus),
        "interface": interface,
        "tables": tables,
        "schedule": schedule,
        "checkpoint": _tables.checkpoint(tables.states, manifest.identity, blob),
        "checks": [_tables.checks(code, target, tables, blob) for target, code in enumerate(codes)],
        "processor": _processor.describe(cpu.name, cpu.machine, cpu.features),
        "statuses": [status._replace(message=status.message.format(**held)) for status in _interface.STATUSES],
    }

    (folder / "internal").mkdir(exist_ok=True)  # apart, since the artifact's header may have any name
    for support in _SUPPORT.iterdir():
        shutil.copyfile(support, folder / "internal" / support.name)
    (folder / "blob.bin").write_bytes(blob.data)
    if kernels.code:
        (folder / "kernels.o").write_bytes(kernels.code)
    for source in ("model.h", "gpus.c"):
        (folder / "internal" / source).write_text(_render(source, facts))
    for source in ("schedule.c", "library.c", "checker.c"):
        (folder / source).write_text(_render(source, facts))
    (folder / f"{name}.h").write_text(_render("header.h", facts))
    (folder / f"{name}.f90").write_text(_fit_fortran(_render("module.f90", facts)))
    (folder / f"{name}Config.cmake").write_text(_render("package.cmake", facts))
    (folder / f"{name}.pc").write_text(_render("package.pc", facts))


def libraries(gpus: Sequence[GpuCode]) -> list[str]:
    """The parts of the C library to link with. Before glibc 2.34, `dlopen` is in one of its own."""
    return ["m", "dl"] if gpus else ["m"]


def _render(template: str, facts: Mapping[str, object]) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(facts)


def _fit_fortran(source: str) -> str:
    """Break the lines that are too long for standard Fortran. None has a string with a space in it."""
    lines = []
    for line in source.splitlines():
        if len(line) > _FORTRAN_LINE:
            margin = line[: len(line) - len(line.lstrip())]
            is_comment = line.lstrip().startswith("!")
            indent = margin + ("!     " if is_comment else "    ")
            parts = textwrap.wrap(line, _FORTRAN_LINE - 12, subsequent_indent=indent, break_long_words=False)
            line = ("\n" if is_comment else " &\n").join(parts)
        lines.append(line)
    return "\n".join(lines) + "\n"
