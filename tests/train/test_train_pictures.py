"""Pictures of problems and solutions, and files for ParaView."""

import json
import subprocess
import sys
import warnings

import meshio
import numpy as np
import optax
import pytest
import shape_problems
import sympy as sp

from pinnion import train
from pinnion.runtime import PinnionError
from pinnion.runtime.plot import draw
from pinnion.train._problems.slicing import with_slices
from pinnion.train._solving.writing import write

x, y, z, t = sp.symbols("x y z t")
u, v = sp.Function("u"), sp.Function("v")
PLATE = train.Box((-1, -1), (1, 1), name="edge") - train.Ball((0, 0), 0.3, name="hole")


def on(domain):
    """A problem of which only the domain matters."""
    return train.Problem([u(*sp.flatten(domain)) - 1], [], domain)


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


def lines(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def pixels(axes):
    """The image, and each pixel's two coordinates."""
    image = axes.images[0].get_array()
    ends = axes.get_xlim(), axes.get_ylim()
    return image, *np.meshgrid(*(np.linspace(*each, n) for each, n in zip(ends, image.shape[::-1], strict=True)))


@pytest.fixture
def pictured(tmp_path):
    """The panels of a function that stands in for a solution."""

    def pictured(problem, fields, **held):
        plain = {"coordinates": problem.coordinates, "fields": problem.fields, "domain": problem.box.tolist()}
        metadata = json.loads(json.dumps(with_slices(problem, plain, held)))
        assert len(json.dumps(metadata)) < 20_000
        return panels(draw(metadata, {}, {"step": []}, fields, None, tmp_path / "u.png"))

    return pictured


@pytest.fixture
def cored():
    shape = train.Box((-1, -1), (1, 1), name="edge") | train.Ball((0, 0), 0.4, name="core")
    k = sp.Piecewise((10, train.inside("core")), (1, True))
    equations = [sum((k * u(x, y).diff(c)).diff(c) for c in (x, y)), train.On("core", v(x, y) - u(x, y))]
    seen = train.Observed(u(x, y), {x: [0.5, 0.7], y: 0.1}, [1, 2])
    return train.Problem(equations, [train.On("edge", u(x, y))], {(x, y): shape}, observations=seen)


def test_a_problem_shows_its_boundaries_and_points(tmp_path):
    found = panels(shape_problems.plate().problem.plot(tmp_path / "p.png", points=train.Sobol(300, boundary=40)))
    shape, points = lines(found["shape"]), lines(found["points"])
    assert list(shape) == ["edge", "hole"]
    assert len({line.get_color() for line in found["shape"].lines}) == 2
    assert list(points) == ["equation (300)", "condition_1 (40)", "condition_2 (40)"]
    np.testing.assert_allclose(np.hypot(*np.vstack([shape["hole"], points["condition_2 (40)"]]).T), 0.3)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_regions_interfaces_observations_and_own_points_are_drawn(cored, tmp_path):
    found = panels(cored.plot(tmp_path / "p.png", points=[[0, 0], [0.8, 0.8], [0.9, 0]]))
    for name in ("edge of core", "interface"):
        np.testing.assert_allclose(np.hypot(*lines(found["shape"])[name].T), 0.4, 1e-5)
    points = lines(found["points"])
    assert points["observation (2)"].tolist() == [[0.5, 0.1], [0.7, 0.1]]
    assert points["equation_2 (1)"].tolist() == [[0, 0]] and "equation_1 (3)" in points


@pytest.mark.parametrize(
    ("domain", "kinds"),
    [
        ({x: (0, 1)}, ["rectilinear"]),
        ({x: (0, 1), t: (0, 9)}, ["rectilinear"]),
        ({x: (0, 1), y: (0, 1), z: (0, 1), t: (0, 9)}, ["3d"]),
        ({t: (0, 9), (x, y): train.Box((0, 0), (5, 1))}, ["rectilinear", "3d"]),
        ({(x, y, z): train.Ball((0, 0, 0), 1), t: (0, 9)}, ["3d", "3d"]),
    ],
)
def test_any_domain_is_drawn(domain, kinds, tmp_path):
    assert [axes.name for axes in panels(on(domain).plot(tmp_path / "p.png")).values()] == kinds


def test_only_the_inside_is_evaluated_and_coloured(pictured):
    axes = pictured(on({t: (0, 2), (x, y): PLATE}), lambda at: at[:, 0] / np.hypot(*at.T[1:]))["u at t = 1"]
    image, xs, ys = pixels(axes)
    np.testing.assert_array_equal(image.mask, np.hypot(xs, ys) < 0.3)
    assert axes.images[0].get_clim() == pytest.approx((0.5**0.5, 1 / 0.3), 1e-2) and axes.get_aspect() == 1
    hole = min(lines(axes).values(), key=lambda curve: np.abs(curve).max())
    np.testing.assert_allclose(np.hypot(*hole.T), 0.3, atol=5e-4)


def test_a_field_is_blank_outside_its_region(cored, pictured, tmp_path):
    def fields(at):
        return {"u": at[:, 0], "v": at[:, 1]}

    found = pictured(cored, fields)
    image, xs, ys = pixels(found["v"])
    np.testing.assert_array_equal(image.mask, np.hypot(xs, ys) > 0.4)
    assert not np.ma.is_masked(pixels(found["u"])[0])
    mesh = meshio.read(write(cored, cored.box, fields, None, tmp_path / "u.vtu", {}))
    assert np.isnan(mesh.point_data["v"][np.hypot(*mesh.points.T[:2]) > 0.41]).all()
    assert np.isfinite(mesh.point_data["v"][np.hypot(*mesh.points.T[:2]) < 0.39]).all()


def test_three_slices_each_meet_the_shape(pictured):
    problem = on({(x, y, z): train.Ball((-2, 0, 0), 1) | train.Ball((2, 0, 0), 1)})
    found = pictured(problem, lambda at: at[:, 0])
    assert list(found)[:2] == ["u at z = 0", "u at y = 0"] and "u at x = 0" not in found
    images = [axes.images[0] for axes in found.values() if axes.images]
    assert len(images) == 3 and len({image.get_clim() for image in images}) == 1
    assert all(image.get_array().count() > 1e4 for image in images)
    image, ys, zs = pixels(pictured(problem, lambda at: at[:, 0], x=2.6)["u at x = 2.6"])
    np.testing.assert_array_equal(image.mask, np.hypot(ys, zs) > 0.8)
    with pytest.raises(PinnionError, match="Nothing of the shape is at x = 0"):
        pictured(problem, None, x=0)


def test_a_line_across_a_hole_has_a_gap(pictured):
    xs, values = pictured(on({(x, y): PLATE}), lambda at: at[:, 0], y=0)["u at y = 0"].lines[0].get_data()
    np.testing.assert_array_equal(values, np.where(np.abs(xs) < 0.3, np.nan, xs))


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ({"z": 0}, "Cannot hold z. The coordinates are x, y"),
        ({"x": 2}, "one number from -1 to 1"),
        ({"x": [0, 1]}, "one number from -1 to 1"),
        ({"x": 0.5, "y": 0.5}, "Every coordinate is held"),
    ],
)
def test_what_cannot_be_held(pictured, held, message):
    with pytest.raises(PinnionError, match=message):
        pictured(on({(x, y): PLATE}), None, **held)


@pytest.mark.parametrize(("size", "kind"), [(1, "line"), (2, "quad"), (3, "hexahedron")])
def test_a_box_is_written_as_a_grid(size, kind, tmp_path):
    problem = on({t: (0, 9)} | dict.fromkeys([x, y, z][:size], (1, 3)))
    mesh = meshio.read(write(problem, problem.box, lambda at: at.sum(1), None, tmp_path / "u.vtu", {"t": 5}))
    np.testing.assert_allclose(mesh.point_data["u"], 5 + mesh.points.sum(1))
    corners = mesh.points[mesh.cells_dict[kind]][..., :size]
    assert np.linalg.det(corners[:, [1, 3, 4][:size]] - corners[:, :1]).sum() == pytest.approx(2**size)


def test_names_stay_text_and_complex_fields_have_two_parts(tmp_path):
    name = 'φ "<a>" & b'
    problem = train.Problem([sp.Function(name)(x) - sp.I], [], {x: (0, 1)})
    mesh = meshio.read(write(problem, problem.box, lambda at: at[:, 0] + 2j, None, tmp_path / "u.vtu", {}))
    assert {key: values[-1] for key, values in mesh.point_data.items()} == {f"{name}_real": 1, f"{name}_imag": 2}


def test_a_failed_write_says_why_and_keeps_the_old_file(tmp_path, monkeypatch):
    problem, old = on({(x, y): PLATE, t: (0, 1)}), tmp_path / "u.vtu"
    old.write_text("old")

    def refused(path, message, **held):
        with pytest.raises(PinnionError, match=message):
            write(problem, problem.box, lambda at: at[:, 0], None, path, held)

    def full(mesh, path):
        path.write_text("half")
        raise OSError("No space left on device")

    refused(old, r"solution.write\(path, t=0.5\)")
    refused(old, "Cannot hold x", t=0, x=0)
    refused(tmp_path / "u.txt", "ends in .vtu", t=0)
    refused(tmp_path / "none" / "u.vtu", "Check the folder", t=0)
    monkeypatch.setattr(meshio.Mesh, "write", full)
    refused(old, "No space left", t=0)
    monkeypatch.setitem(sys.modules, "meshio", None)
    refused(old, r"pip install '\.\[mesh\]'", t=0)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.fixture(scope="module")
def solution(device):
    problem = on({(x, y): PLATE})
    options = {"network": train.MLP(6, 1), "optimizer": optax.sgd(0.01), "points": train.Sobol(64)}
    with warnings.catch_warnings(action="ignore"):
        return train.solve(problem, steps=3, device=device, threads=1, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*outside the domain")
@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
def test_a_solution_is_read_back(solution, suffix, tmp_path):
    mesh = meshio.read(solution.write(tmp_path / f"u{suffix}"))
    corners = mesh.points[mesh.cells_dict["triangle"]][..., :2]
    assert np.linalg.det(corners[:, 1:] - corners[:, :1]).sum() / 2 == pytest.approx(4 - 0.09 * np.pi, 1e-4)
    inner = np.hypot(*mesh.points.T[:2]) > 0.3
    for name, function in [("u", solution), ("residual", solution.residual)]:
        np.testing.assert_allclose(mesh.point_data[name][inner], function(*mesh.points[inner].T[:2]), atol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*outside the domain")
@pytest.mark.usefixtures("few_tiles")
def test_a_solution_and_its_artifact_give_the_same_masked_picture(solution, tmp_path):
    image, xs, ys = pixels(panels(solution.plot(tmp_path / "u.png"))["u"])
    np.testing.assert_array_equal(image.mask, np.hypot(xs, ys) < 0.3)
    np.testing.assert_allclose(image.compressed(), solution(xs[~image.mask], ys[~image.mask]), atol=1e-12)
    script = (
        "import sys, numpy; from pinnion import runtime; from pinnion.runtime.plot import plot;"
        "figure = plot(runtime.load(sys.argv[1], threads=1), sys.argv[2] + '.png');"
        "numpy.save(sys.argv[2], figure.axes[0].images[0].get_array().filled(numpy.nan));"
        "assert not {'jax', 'scipy', 'shapely'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, solution.build(tmp_path / "net"), tmp_path / "image"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "image.npy"), image.filled(np.nan), atol=1e-10)
