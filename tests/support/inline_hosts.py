"""Loops over rows in C, Fortran and Numba that call an artifact's inline function, as a host would."""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pinnion import runtime
from pinnion.export._compile import tuning
from pinnion.export._targets.identifiers import prefix
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.format.flat_weights import Layout, llvm_file
from pinnion.runtime.format.manifest import STATE, to_stored

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
FUNCTIONS = {"predict": "eval", "jacobian": "eval_jacobian"}
TOOLS = {"c": "gcc", "fortran": "gfortran"}

_weights = []  # compiled loops hold their addresses


def run(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
    return done.stdout


def inline_only(build, program, name):
    """Builds the inline target alone, tracing no tile but the one that it uses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "tiles", lambda *_: [(1, 1)])
        return build(program, name, ["inline"])


def call(host, artifact, *inputs, entry="predict", flags=("-O2",)):
    """The outputs, by name, for inputs that all have rows."""
    manifest, rows = read_manifest(artifact), len(inputs[0])
    described = manifest.entries[entry]
    given = [np.ascontiguousarray(x, array.dtype) for x, array in zip(inputs, described.inputs.values(), strict=True)]
    outputs = {name: np.full((rows, *array.shape), 77).astype(array.dtype) for name, array in described.outputs.items()}
    arrays = [*given, *outputs.values()]
    if host == "numba":
        _numba(_kernel(artifact, manifest, entry), arrays)
        return outputs
    stem, arrays = prefix(manifest.name), [to_stored(array) for array in arrays]
    with tempfile.TemporaryDirectory() as folder:
        write = {"c": _c, "fortran": _fortran}[host]
        command = write(Path(folder), Path(artifact, "inline"), stem, f"{stem}_{FUNCTIONS[entry]}", arrays)
        # Linked on its own: -ffast-math would add code that makes this whole process flush subnormals.
        run(*command, *flags, "-fPIC", "-c", "-o", "rows.o", cwd=folder)
        run(command[0], "-shared", "rows.o", "-o", "rows.so", "-lm", cwd=folder)
        ctypes.CDLL(f"{folder}/rows.so").rows(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
    return outputs


def _c(folder, inline, stem, function, arrays):
    types = [{"float32": "float", "float64": "double"}.get(a.dtype.name, f"{a.dtype}_t") for a in arrays]
    parameters = ", ".join(f"{type} *restrict v{k}" for k, type in enumerate(types))
    row = ", ".join(f"v{k} + i * {a[0].size}" for k, a in enumerate(arrays))
    (folder / "rows.c").write_text(
        f'#include "{stem}_inline.h"\n'
        f"void rows({parameters}) {{\n"
        f"  for (long i = 0; i < {len(arrays[0])}; ++i) {function}({stem}_weights, {row}); }}\n"
    )
    return ["gcc", "-std=c99", *STRICT, "-Wfloat-conversion", "-Wshadow", "-Wdouble-promotion", f"-I{inline}", "rows.c"]


def _fortran(folder, inline, stem, function, arrays):
    names, join = [f"v{k}" for k in range(len(arrays))], ", &\n".join
    shapes = [[math.prod(a.shape[1:])] * (a.ndim > 1) + [len(a)] for a in arrays]
    lines = [f"include '{stem}_inline.f90'", f"subroutine rows({join(names)}) bind(c)", "use iso_c_binding"]
    lines += [f"use {stem}_inline", "implicit none", "integer :: i"]
    for name, a, shape in zip(names, arrays, shapes, strict=True):
        kinds = {"float32": "real(c_float)", "float64": "real(c_double)"}
        type = kinds.get(a.dtype.name, f"integer(c_int{a.itemsize * 8}_t)")
        lines.append(f"{type} :: {name}({', '.join(map(str, shape))})")
    row = [f"{name}({':, ' * (a.ndim > 1)}i)" for name, a in zip(names, arrays, strict=True)]
    lines += [
        f"do concurrent (i = 1:{len(arrays[0])})",
        f"call {function}({stem}_weights, {join(row)})",
        "end do",
        "end",
    ]
    (folder / "rows.f90").write_text("\n".join(lines) + "\n")
    lenient = ["-Wno-compare-reals", "-Wno-integer-division", "-Wno-unused-parameter", "-Wno-unused-dummy-argument"]
    return ["gfortran", "-std=f2008", *STRICT, *lenient, f"-I{inline}", "rows.f90"]


def _kernel(artifact, manifest, entry):
    if len(manifest.targets) > 1:
        return runtime.load(artifact).kernel(entry)
    from pinnion.runtime._numba import wrapper  # with no module to load, which spares these tests IREE's compile

    _weights.append(Layout.of(manifest).flatten(checkpoint.read(artifact / STATE, manifest)))
    return wrapper.function(
        manifest.name, manifest.entries[entry], (artifact / llvm_file(entry)).read_text(), _weights[-1]
    )


def _numba(kernel, arrays):
    import numba

    names = [f"v{k}" for k in range(len(arrays))]
    space = {"kernel": kernel}
    row = ", ".join(f"{name}[i]" for name in names)
    exec(f"def rows({', '.join(names)}):\n for i in range(len(v0)): kernel({row})", space)
    numba.njit(space["rows"])(*(array.reshape(len(array), -1) for array in arrays))
