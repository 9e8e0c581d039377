"""Shapes from mesh files, against exact measures and normals."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import meshio
import numpy as np
import pytest
from numpy import pi
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

from pinnion.runtime import PinnionError
from pinnion.train._geometry import faceted
from pinnion.train._geometry.meshes import Mesh
from pinnion.train._geometry.primitives import Ball, Box
from support import ROOT

FIXTURES = ROOT / "tests/fixtures/meshes"
SQUARE = np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)], float)
HALVES = np.array([(0, 1, 2), (0, 3, 2)])
CUBE = np.vstack([SQUARE, np.add(SQUARE, (0, 0, 1))])
SIDES = np.array([(0, 1, 2, 3), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7)])
TRIANGLES = SIDES[:, HALVES].reshape(-1, 3)  # half of them face inwards


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def written(tmp_path):
    def write(name, points, cells, options=(), **data):
        meshio.Mesh(points, cells, **data).write(tmp_path / name, **dict(options))
        return tmp_path / name

    return write


def measure(shape, name=None, boundary=False):
    return shape.quadrature(name, boundary).weights.sum()


def test_the_plate(random):
    plate = Mesh(ROOT / "examples/plate.msh")
    assert (plate.boundaries, plate.regions) == (("edge", "hole"), ("plate",))
    assert plate.bounds.tolist() == [[-1, 1], [-1, 1]]
    assert_allclose([measure(plate), measure(plate, "hole", True)], [4 - 0.09 * pi, 0.6 * pi], 1e-4)
    x, _, normals = plate.boundary("hole", 128, random)
    assert_allclose(normals, -x / 0.3, atol=0.02)
    assert_allclose(np.diff(np.sort(np.arctan2(*x.T))), 2 * pi / 128, 1e-2)
    assert plate.contains(x).all() and np.isinf(plate.clearance(x)).all()
    assert norm(plate.interior(1000, random, gathered=True).x, axis=1).min() > 0.2999
    assert plate.edge("plate", 10, random).x.shape == (0, 2)


@pytest.mark.parametrize("file", ["layers.msh", "layers_22.msh"])
def test_gmsh_groups_in_2d(file, random):
    mesh = Mesh(FIXTURES / file, name="all")
    assert {name: round(measure(mesh, name), 9) for name in mesh.regions} == {
        "glass": 1,
        "copper": 1,
        "both": 2,
        "all": 2,
    }
    lengths = {name: round(measure(mesh, name, True), 9) for name in mesh.boundaries}
    assert lengths == {"left": 1, "seam": 1, "walls": 5, "7": 1, "all": 6}
    assert (mesh.boundary("left", 9, random).normals == (-1, 0)).all()
    assert abs(mesh.boundary("seam", 9, random).normals[:, 0].sum()) == 9
    x, weights, normals = mesh.edge("copper", 9, random)
    assert_allclose([*x[:, 0], *-normals[:, 0], weights.sum()], 1)
    assert (mesh.interior(100, random, "copper").x[:, 0] > 1).all()
    assert sorted(kind for kind, _ in mesh.cells()[1]) == ["quad", "triangle"]


def test_every_kind_of_cell_in_3d(random):
    mesh = Mesh(FIXTURES / "blocks.msh")
    assert {kind for kind, _ in mesh.cells()[1]} == {"hexahedron", "wedge", "pyramid", "tetra"}
    for name, height in ("lower", 0), ("upper", 1):
        x, weights, _ = mesh.quadrature(name)
        assert_allclose(weights @ (x[:, 0] * x[:, 2]), (height + 0.5) / 2)
    x, weights, normals = mesh.quadrature(boundary=True)
    assert_allclose([weights.sum(), *(weights @ (x * normals))], [10, 2, 2, 2])
    for name, normal in ("bottom", -1), ("top", 1):
        assert_allclose(mesh.boundary(name, 20, random).normals[:, 2], normal)
    assert_allclose(abs(mesh.boundary("seam", 20, random).normals[:, 2].sum()), 20)
    assert_allclose(mesh.edge("upper", 20, random).normals[:, 2], -1)
    grid = np.indices((7, 7, 11)).reshape(3, -1).T / 4 - 0.25
    assert_array_equal(pickle.loads(pickle.dumps(mesh)).contains(grid), ((grid >= 0) & (grid <= (1, 1, 2))).all(1))


@pytest.mark.parametrize(("file", "region", "axis"), [("layers.msh", "glass", 0), ("blocks.msh", "lower", 2)])
def test_indicators(file, region, axis, random, monkeypatch):
    mesh = Mesh(FIXTURES / file)
    x = np.vstack([mesh.interior(200, random).x, mesh.boundary(None, 200, random).x, mesh.cells()[0]])
    found = jax.jit(jax.vmap(mesh.indicator(region)))(jnp.asarray(x, jnp.float32))
    assert_array_equal(found, x[:, axis] <= 1 + 1e-9)
    monkeypatch.setattr(faceted, "MOST_FACETS", 10)
    with pytest.raises(PinnionError, match=f"'{region}'.*facets.*coarser"):
        mesh.indicator(region)


def test_meshes_join_with_other_shapes():
    bitten = Mesh(FIXTURES / "layers.msh") - Ball((1, 0), 0.5, name="bite")
    found = [measure(bitten, "glass"), *(measure(bitten, name, True) for name in ("seam", "walls", "bite"))]
    assert_allclose(found, [1 - pi / 16, 0.5, 4, pi / 2], 1e-6)
    bent = Mesh(FIXTURES / "blocks.msh") | Box((0, 0, 1), (2, 1, 2))
    assert_allclose([measure(bent, None, True), measure(bent, "top", True)], [14, 1])
    assert_allclose(bent.clearance([(0.7, 0.5, 0.6)]), 0.5, 1e-4)


@pytest.mark.parametrize(("binary", "size"), [(False, 1e-6), (True, 0.1)])
def test_a_surface_with_a_cavity(written, binary, size, random):
    points, cells = size * np.vstack([3 * CUBE, CUBE + 1]), [("triangle", np.vstack([TRIANGLES, TRIANGLES + 8]))]
    shell = Mesh(written("shell.stl", points, cells, {"binary": binary}), name="wall")
    assert_allclose([measure(shell) / size**3, measure(shell, "wall", True) / size**2], [26, 60])
    assert (abs(shell.interior(500, random).x / size - 1.5).max(1) > 0.5).all()
    assert_allclose(shell.clearance(size * np.array([(0.7, 0.6, 1.5)])), size / 2, 1e-3)
    half = shell - Box((0, 0, 0), size * np.array([3, 3, 1.5]))
    assert_allclose(measure(half, None, True) / size**2, 38)


def test_blank_lines_in_a_text_stl(written):
    path = written("cube.stl", CUBE, [("triangle", TRIANGLES)], {"binary": False})
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert_allclose(measure(Mesh(path), None, True), 6)


def test_a_quadratic_wedge_goes_by_its_corners(tmp_path):
    corners = CUBE[[0, 1, 3, 4, 5, 7]]
    nodes = "".join(f"{i} {x} {y} {z}\n" for i, (x, y, z) in enumerate([*corners, *[(9, 9, 9)] * 9], 1))
    elements = f"$Elements\n1\n1 18 2 1 1 {' '.join(map(str, range(1, 16)))}\n$EndElements\n"
    (tmp_path / "a.msh").write_text(f"$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$Nodes\n15\n{nodes}$EndNodes\n{elements}")
    assert_allclose(measure(Mesh(tmp_path / "a.msh")), 0.5)


def test_cell_sets_node_sets_and_numbers(written):
    cells = [("triangle", HALVES), ("line", [(1, 0)])]
    sets = {"cell_sets": {"half": [np.array([1]), np.array([], int)]}, "point_sets": {"top": np.array([2, 3])}}
    mesh = Mesh(written("square.inp", SQUARE, cells, **sets))
    assert_allclose([measure(mesh, "half"), mesh.quadrature("top", True).normals[:, 1].min()], [0.5, 1])
    mesh = Mesh(
        written("square.mesh", SQUARE[:, :2], cells, cell_data={"medit:ref": [np.array([1, 2]), np.array([5])]})
    )
    assert (mesh.regions, mesh.boundaries) == (("1", "2"), ("5",))


def test_the_text_follows_the_contents_and_not_the_path(written):
    cells = [("triangle", HALVES)]
    a, b, c = (
        str(Mesh(written(*pair, cells))) for pair in [("a.vtu", SQUARE), ("b.vtk", SQUARE), ("c.vtu", 2 * SQUARE)]
    )
    assert a == b != c


def test_bad_meshes_are_named(written):
    hanging = np.vstack([SQUARE, [(1, 0.5, 0), (2, 0.5, 0)]]), [("triangle", [*HALVES, (1, 5, 4), (4, 5, 2)])]
    overlapping = np.vstack([CUBE, CUBE + 0.5]), [("triangle", np.vstack([TRIANGLES, TRIANGLES + 8]))]
    mistakes = {
        "not closed: 3 edges": (CUBE, [("triangle", TRIANGLES[1:])]),
        "x-y plane": (SQUARE[:, ::-1], [("triangle", HALVES)]),
        "no cells with an area": (SQUARE, [("line", [(0, 1)])]),
        "NaN": (SQUARE * (1, np.nan, 1), [("triangle", HALVES)]),
        "without sharing their points": hanging,
        "overlap": overlapping,
    }
    for message, (points, cells) in mistakes.items():
        with pytest.raises(PinnionError, match=message):
            Mesh(written("bad.vtu", points, cells))


def test_bad_files_are_named_in_silence(tmp_path, capfd):
    whole = (FIXTURES / "layers.msh").read_bytes()
    with pytest.raises(PinnionError, match="does not exist"):
        Mesh(tmp_path / "none.msh")
    for name, data in {
        "a.msh": b"",
        "b.msh": b"words\n",
        "c.msh": whole[:2000],
        "d.txt": whole,
        "e.vtu": whole,
    }.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(PinnionError, match=f"Cannot read the mesh .*{name}" if data else "empty file"):
            Mesh(tmp_path / name)
    assert capfd.readouterr() == ("", "")


def test_the_extra_is_needed_only_for_a_mesh(monkeypatch):
    monkeypatch.setitem(sys.modules, "meshio", None)
    with pytest.raises(PinnionError, match=r"pip install '\.\[mesh\]'"):
        Mesh(FIXTURES / "layers.msh")


@pytest.mark.slow
def test_importing_loads_no_geometry_library():
    code = "import sys, pinnion.train._geometry.meshes; assert not {'igl', 'meshio', 'shapely'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
