"""A solution on cells that fill its domain, as a file for ParaView."""

from __future__ import annotations

import html
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.plot import AtPoints
from pinnion.runtime.support.files import write_atomically
from pinnion.train._geometry.faceted import extra
from pinnion.train._problems.regions import System
from pinnion.train._problems.slicing import holding, limits

_CORNERS = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]])
_GRIDS = {1: ("line", 1000), 2: ("quad", 200), 3: ("hexahedron", 40)}  # a box's cells, and how many to a side


def write(
    problem: System,
    box: np.ndarray,
    fields: AtPoints,
    residual: AtPoints | None,
    path: str | os.PathLike[str],
    held: Mapping[str, Any],
) -> Path:
    if not isinstance(path, str | os.PathLike) or (suffix := Path(path).suffix.lower()) not in (".vtu", ".vtk"):
        raise PinnionError(f"Cannot write {path}: give the name of a file that ends in .vtu, or in .vtk.")
    meshio = extra("meshio", "Writing a solution needs meshio")

    box = holding(problem, box, held)
    free = np.flatnonzero(np.ptp(box, axis=1))
    points, cells = _cells(problem, box, free.tolist())
    x = np.tile(box[:, 0], (len(points), 1))
    x[:, free] = points
    data = _data(problem, x, fields, residual)
    # meshio writes names as they are: into XML, or between spaces.
    escaped = {
        html.escape(name).encode("ascii", "xmlcharrefreplace").decode() if suffix == ".vtu" else quote(name): values
        for name, values in data.items()
    }
    mesh = meshio.Mesh(np.pad(points, ((0, 0), (0, 3 - len(free)))), cells, escaped)
    try:
        with tempfile.TemporaryDirectory() as folder:
            mesh.write(draft := Path(folder, f"draft{suffix}"))
            write_atomically(Path(path), draft.read_bytes())
    except OSError as error:
        raise PinnionError(f"Cannot write {path}: {error}. Any earlier file is unchanged.") from None
    return Path(path)


def _cells(problem: System, box: np.ndarray, free: list[int]) -> tuple[np.ndarray, list[Any]]:
    """Points in the `free` coordinates, and blocks of cells."""
    part, names = problem.part, problem.coordinates
    axes = part.axes if part else free[:3]
    if extra := [axis for axis in free if axis not in axes]:
        example = ", ".join(f"{names[axis]}={box[axis].mean():g}" for axis in extra)
        kept = "the shape's coordinates" if part else "at most three coordinates"
        raise PinnionError(f"A file has {kept}. Hold the rest, as in solution.write(path, {example}).")
    if part and part.shape:
        if cut := [names[axis] for axis in axes if axis not in free]:
            raise PinnionError(f"Cannot hold {cut[0]}: a file has the whole shape. Slice it in ParaView.")
        return part.shape.cells()
    size = len(free)
    kind, n = _GRIDS[size]
    nodes, strides = np.indices([n + 1] * size).reshape(size, -1).T, (n + 1) ** np.arange(size)[::-1]
    cells = np.flatnonzero((nodes < n).all(1))[:, None] + _CORNERS[: 2**size, :size] @ strides
    return box[free, 0] + nodes / n * np.ptp(box[free], axis=1), [(kind, cells)]


def _data(problem: System, x: np.ndarray, fields: AtPoints, residual: AtPoints | None) -> dict[str, np.ndarray]:
    found, masks, data = fields(x), limits(problem, x), dict[str, np.ndarray]()
    for name, values in found.items() if isinstance(found, dict) else [(problem.fields[0], found)]:
        values = values.reshape(len(x), -1) if values.ndim > 1 else values
        parts = {f"{name}_real": values.real, f"{name}_imag": values.imag} if problem.is_complex else {name: values}
        data |= {key: np.where(masks.get(name, True), part, np.nan) for key, part in parts.items()}
    if residual:
        data["residual" if "residual" not in data else "dimensionless_residual"] = residual(x)
    return data
