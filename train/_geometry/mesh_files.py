"""Reading a mesh file into points, cells by their corners, and named groups of cells."""

from __future__ import annotations

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pinnion.runtime import PinnionError
from pinnion.train._geometry.faceted import extra
from pinnion.train._geometry.topology import Block, components

_CORNERS = {"line": 2, "triangle": 3, "quad": 4, "tetra": 4, "pyramid": 5, "wedge": 6, "hexahedron": 8, "polygon": None}
_ALIASES = {"curve": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}
# Where meshio puts the numbers that each format gives its groups.
_TAGS = (
    *("gmsh:physical", "medit:ref", "nastran:ref", "tetgen:ref", "ugrid:ref", "netgen:index", "su2:tag"),
    *("avsucd:material", "cell_tags", "CellEntityIds"),
)


class Contents(NamedTuple):
    points: np.ndarray
    blocks: list[Block]
    groups: dict[str, list[Block]]
    point_sets: dict[str, np.ndarray]


def read(path: Path) -> Contents:
    mesh = _opened(path)
    points, blocks = np.asarray(mesh.points), {}
    for i, block in enumerate(mesh.cells):
        kind = block.type.lower().removeprefix("vtk_lagrange_").rstrip("0123456789")
        kind = _ALIASES.get(kind, kind)
        if kind == "vertex" or not len(block.data):
            continue
        if kind not in _CORNERS:
            raise PinnionError(f"{path} has cells of the type {block.type}. Mesh it with triangles or tetrahedra.")
        cells = np.asarray(block.data)[:, : _CORNERS[kind]].astype(np.int64)
        if cells.min() < 0 or cells.max() >= len(points):
            raise PinnionError(f"The cells of {path} use points that it does not have. Write it again.")
        blocks[i] = Block(kind, cells)
    if not any(block.rank > 1 for block in blocks.values()):
        raise PinnionError(
            f"{path} has no cells with an area or a volume. Mesh its surfaces or volumes. "
            "Gmsh saves them only if they are in a Physical group, once there is any such group."
        )
    if not np.isfinite(points).all():
        raise PinnionError(f"There is NaN or infinity in the points of {path}. Write it again.")
    points, numbers = _welded(_widened(points))
    blocks = {i: Block(kind, numbers[cells]) for i, (kind, cells) in blocks.items()}
    groups: dict[str, list[Block]] = {}
    for name, i, rows in _groups(mesh, blocks):
        if len(cells := blocks[i].cells[rows]):
            groups.setdefault(name, []).append(Block(blocks[i].kind, cells))
    point_sets = {name: numbers[np.asarray(rows, int)] for name, rows in mesh.point_sets.items()}
    return Contents(points, list(blocks.values()), groups, point_sets)


def _opened(path: Path) -> Any:
    meshio = extra("meshio")
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise PinnionError(f"The mesh {path} {fault}. Give the path of a mesh file, such as a .msh, .vtu or .stl.")
    if not path.stat().st_size:
        raise PinnionError(f"The mesh {path} is an empty file. Write it again.")
    meshio._mesh.topological_dimension.update(wedge15=3, pyramid13=3)  # it reads these, then fails to look them up
    said = io.StringIO()
    try:
        # meshio prints why it cannot read a file, and then exits.
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _read_stl(meshio, path) if path.suffix.lower() == ".stl" else meshio.read(path)
    except ImportError as error:
        raise PinnionError(f"Reading {path} needs {error.name}. Run: pip install {error.name}") from None
    except (Exception, SystemExit) as error:
        cause = said.getvalue() if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
        remedy = "Check that it is whole, and that its extension is that of a mesh format, such as .msh, .vtu or .stl"
        if "Incompatible cell data 'gmsh:physical'" in cause:
            remedy = "Some of its cells are in no Physical group. Save it without Mesh.SaveAll"
        raise PinnionError(f"Cannot read the mesh {path} ({' '.join(cause.split()):.200}). {remedy}.") from None


def _read_stl(meshio: Any, path: Path) -> Any:
    """meshio fails on a blank line, so it gets a text file without them."""
    if b"\0" in (data := path.read_bytes()):
        return meshio.read(path)
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(b"\n".join(line for line in data.splitlines() if line.strip()))
        return meshio.read(copy)


def _widened(points: np.ndarray) -> np.ndarray:
    """In float64. A float32 that stands for a short decimal becomes it, so that a face at 0.1 meets a Box's."""
    wide = points.astype(float)
    if points.dtype.itemsize == 4 and points.dtype.kind == "f":
        scale = 10 ** (5 - np.floor(np.log10(np.maximum(np.abs(wide), 1e-15))))
        short = np.rint(wide * scale) / scale
        return np.where(short.astype(np.float32) == points, short, wide)
    return wide


def _welded(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points, with one for all that coincide, and the new number of each."""
    pairs = KDTree(points, balanced_tree=False).query_pairs(1e-10 * np.ptp(points, axis=0).max(), output_type="ndarray")
    numbers = components(len(points), *pairs.T).astype(np.int64)
    return points[np.unique(numbers, return_index=True)[1]], numbers


def _groups(mesh: Any, blocks: dict[int, Block]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each group's name, with a block and some of its rows. A group with no name goes by its number."""
    for name, sets in mesh.cell_sets.items():
        for i, rows in enumerate(sets):
            if i in blocks and rows is not None and not name.startswith("gmsh:"):
                yield name, i, np.asarray(rows, int)
    names = {(int(tag[0]), int(tag[1])): name for name, tag in mesh.field_data.items() if np.shape(tag) == (2,)}
    for key in [key for key in _TAGS if key in mesh.cell_data][:1]:
        for i, block in blocks.items():
            tags = np.ravel(mesh.cell_data[key][i]).astype(int)
            for tag in np.unique(tags[tags != 0]).tolist():
                for name in getattr(mesh, "cell_tags", {}).get(tag) or [names.get((tag, block.rank), str(tag))]:
                    yield name, i, np.flatnonzero(tags == tag)
