"""Boxes, balls, polygons and their joins, against exact measures, normals and the divergence theorem."""

import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import pi
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

from pinnion.runtime import PinnionError
from pinnion.train._geometry.primitives import Ball, Box, Polygon

SQUARE, CUBE = Box((-1, -1), (1, 1), name="edge"), Box((-1, -1, -1), (1, 1, 1), name="edge")
PLATE = SQUARE - Ball((0, 0), 0.3, name="hole")
L = SQUARE - Box((0, -1), (1, 0), name="notch")
STEP = Box((0, 0), (1, 1), name="tall") | Box((1, 0), (2, 0.5), name="low")
QUARTER = Ball((0, 0), 1, name="arc") & Box((0, 0), (2, 2))
PAIR = Ball((0, 0), 1) | Ball((1, 0), 1)
DART = Polygon([(0, 0), (0, 2), (1, 1), (2, 2), (2, 0), (0, 0)], name="dart")
FICHERA = CUBE - Box((0, 0, 0), (1, 1, 1))
PAIR_3D = Ball((0, 0, 0), 1) | Ball((1, 0, 0), 1)
# Each with its measure, and that of its boundary.
SHAPES = {
    "plate": (PLATE, 4 - 0.09 * pi, 8 + 0.6 * pi),
    "L": (L, 3, 8),
    "touching": (STEP, 1.5, 6),
    "overlapping": (Box((0, 0), (2, 1)) | Box((1, 0), (3, 1)), 3, 8),
    "rounded": (Box((0, 0), (0.1 + 0.2, 1)) - Box((0.1, 0), (0.3, 0.5)), 0.2, 2.6),
    "quarter": (QUARTER, pi / 4, 2 + pi / 2),
    "pair": (PAIR, 4 * pi / 3 + 3**0.5 / 2, 8 * pi / 3),
    "dart": (DART, 3, 6 + 8**0.5),
    "ring": (Ball((0, 0), 1) - Ball((0, 0), 0.999), pi * (1 - 0.999**2), 2 * pi * 1.999),
    "strip": (Polygon([(0, 0), (0.001, 0), (1.001, 1), (1, 1)]), 0.001, 0.002 + 8**0.5),
    "far apart": (Ball((0, 0), 1) | Ball((500, 500), 1), 2 * pi, 4 * pi),
    "tiny": (Box((0, 0), (2e-9, 2e-9)) - Ball((0, 0), 1e-9), 1e-18 * (4 - pi / 4), 1e-9 * (6 + pi / 2)),
    "ball": (Ball((1, 2, 3), 2), 32 * pi / 3, 16 * pi),
    "Fichera": (FICHERA, 7, 24),
    "bitten": (CUBE - Ball((1, 0, 0), 0.5), 8 - pi / 12, 24 + pi / 4),
}


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("case", SHAPES)
def test_rules_have_the_exact_measures_and_obey_the_divergence_theorem(case):
    shape, measure, surface = SHAPES[case]
    inner, outer = shape.quadrature(), shape.quadrature(boundary=True)
    assert_allclose(inner.weights.sum(), measure, 2e-6)
    assert_allclose(outer.weights.sum(), surface, 1e-8 if shape.dimension == 2 or case == "ball" else 1e-6)
    k = 3 / np.ptp(shape.bounds, axis=1).max()
    flux = outer.weights @ (np.sin(k * outer.x.sum(1)) * outer.normals[:, 1]) / k
    assert abs(inner.weights @ np.cos(k * inner.x.sum(1)) - flux) < 1e-5 * measure
    assert inner.weights.min() >= 0 and len(inner.x) < 5e5 and not inner.normals.any()


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("case", SHAPES)
def test_points_lie_where_they_should_and_weigh_as_the_whole(case, gathered, random):
    shape, measure, surface = SHAPES[case]
    inner, outer = shape.interior(1001, random, gathered=gathered), shape.boundary(None, 301, random, gathered)
    assert inner.x.shape == (1001, shape.dimension) and outer.x.shape == (301, shape.dimension)
    assert_allclose([inner.weights.sum(), outer.weights.sum()], [measure, surface], 1e-5)
    assert shape.contains(inner.x).all() and shape.contains(outer.x).all()
    size = np.ptp(shape.bounds, axis=1).max()
    step = 1e-5 * size * outer.normals
    assert shape.contains(outer.x - step).mean() > 0.98 and shape.contains(outer.x + step).mean() < 0.02
    assert_allclose(norm(outer.normals, axis=1), 1)
    for points, rule in (inner, shape.quadrature()), (outer, shape.quadrature(boundary=True)):
        assert_allclose(*(np.average(p.x, 0, p.weights) for p in (points, rule)), atol=0.03 * size)


def test_a_hole_has_exact_points_and_normals(random):
    x, _, normals = PLATE.boundary("hole", 64, random)
    assert_allclose(normals, -x / 0.3, atol=1e-14)
    assert_allclose(np.diff(np.sort(np.arctan2(*x.T))), 2 * pi / 64, 1e-2)
    x, _, normals = PLATE.boundary("edge", 64, random)
    assert_array_equal((x * normals).sum(1), 1)


def test_a_name_holds_on_what_survives():
    def measure(shape, name):
        return shape.quadrature(name, boundary=True).weights.sum()

    twice = Box((0, 0), (2, 1), name="a") | Box((1, 0), (3, 1), name="b")
    shared = Box((0, 0, 0), (2, 1, 1), name="a") | Box((1, 0, 0), (3, 1, 1), name="a")
    found = [measure(*pair) for pair in [(L, "edge"), (L, "notch"), (STEP, "low"), (twice, "b"), (shared, "a")]]
    assert_allclose([*found, measure(QUARTER, "arc")], [6, 2, 2.5, 5, 14, pi / 2])


def test_the_set_is_closed_and_has_no_seams_or_ghosts():
    assert L.contains([(0, 0), (0.5, 0), (1, 0), (1, 1), (-1 - 1e-7, 0.5), (0, -1)]).all()
    assert not L.contains([(1, -0.5), (0.5, -1), (1, -1), (-1.0001, 0), (np.nan, 0)]).any()
    assert STEP.contains([(1, 0.25), (1, 0), (1, 0.75)]).all()
    assert DART.contains(DART.vertices).all()
    assert FICHERA.contains([(1, 0.5, 0.5), (1, 1, 0), (0, 0, 0)]).tolist() == [False, True, True]
    assert L.contains(np.zeros((0, 2))).shape == (0,)


def test_bounds_are_tight():
    assert QUARTER.bounds.tolist() == [[0, 1], [0, 1]]
    assert (Ball((0, 0, 0), 1) & Box((0.6, -2, -2), (2, 2, 2))).bounds[0].tolist() == [0.6, 1]
    assert_allclose((Ball((0, 0), 1) & Ball((1, 0), 1)).bounds, [[0, 1], [-(0.75**0.5), 0.75**0.5]], atol=1e-8)


def test_any_first_part_is_even_and_the_generator_decides_all():
    x = PLATE.interior(4096, np.random.default_rng(1)).x
    assert_array_equal(x, pickle.loads(pickle.dumps(PLATE)).interior(4096, np.random.default_rng(1)).x)
    assert (x != PLATE.interior(4096, np.random.default_rng(2)).x).all()
    for n in 100, 1000, 4096:
        assert np.ptp(np.histogram2d(*x[:n].T, 2, [(-1, 1)] * 2)[0]) < n**0.5 / 2
    z = Ball((0, 0, 0), 1).boundary(None, 4096, np.random.default_rng(1)).x[:1024, 2]
    assert np.ptp(np.histogram(z, 4, (-1, 1))[0]) < 24


def test_clearance_is_the_distance_to_what_is_reentrant(random):
    x = random.uniform(-1, 1, (50, 2))
    for shape, corners in (L, [(0, 0)]), (STEP, [(1, 0.5)]), (DART, [(1, 1)]):
        assert_allclose(shape.clearance(x), norm(x - corners, axis=1), atol=1e-5)
    assert_allclose(PAIR.clearance(x), np.hypot(x[:, 0] - 0.5, abs(x[:, 1]) - 0.75**0.5), atol=1e-5)
    angles = np.arange(16) * pi / 8
    for shape in PLATE, QUARTER, SQUARE - Polygon(0.5 * np.stack([np.cos(angles), np.sin(angles)], 1)):
        assert np.isinf(shape.clearance(x)).all()
    assert_allclose(FICHERA.clearance([(-0.3, -0.4, 0.5), (0.7, 0, 0)]), [0.5, 0], atol=1e-4)
    x = random.uniform(-1, 1, (50, 3))
    assert_allclose(PAIR_3D.clearance(x), np.hypot(x[:, 0] - 0.5, norm(x[:, 1:], axis=1) - 0.75**0.5), atol=1e-4)
    assert np.isinf(SHAPES["bitten"][0].clearance(x)).all()


@pytest.mark.parametrize("shape", [L, FICHERA], ids=["corner", "edges"])
def test_points_gather_by_decades_at_corners(shape, random):
    for points in shape.interior(2000, random, gathered=True), shape.boundary(None, 2000, random, True):
        assert np.histogram(shape.clearance(points.x[1::2]), [0, 1e-3, 1e-2, 1e-1])[0].min() > 100
        assert (shape.clearance(points.x[::2]) < 1e-2).mean() < 0.03


@pytest.mark.parametrize(
    "shape",
    [
        SQUARE - Ball((0, 0), 0.01),
        SQUARE | Ball((0, 0), 0.01, name="core"),
        Box((-1, -1), (-0.05, 1)) | Box((-0.1, -0.005), (0.1, 0.005)) | Box((0.05, -1), (1, 1)),
        Polygon([(0.01, 0), (2, 0), (2, 2), (0, 2), (0, 0.01)]),
    ],
    ids=["hole", "inclusion", "neck", "short side"],
)
def test_points_gather_at_small_features(shape, random):
    assert (norm(shape.interior(1000, random, gathered=True).x, axis=1) < 0.1).mean() > 0.15


def test_a_plain_shape_stays_even_and_a_small_part_gets_its_share(random):
    for shape in SQUARE, CUBE, PLATE, Polygon([(0, 0), (1, 0), (0, 1)]):
        assert np.ptp(shape.interior(100, random, gathered=True).weights) == 0
        assert np.ptp(shape.boundary(None, 100, random, gathered=True).weights) == 0
    holes = SQUARE - Ball((0.5, 0), 0.1, name="holes") - Ball((-0.5, 0), 0.001, name="holes")
    x, weights, _ = holes.boundary("holes", 400, random, gathered=True)
    assert (x[:, 0] < 0).mean() > 0.2
    assert_allclose(weights[x[:, 0] < 0].sum(), 0.002 * pi, 0.1)


def test_a_region_is_the_part_in_the_shape_and_its_edge_the_interface(random):
    shape = (SQUARE | Ball((1, 0), 0.5, name="core")) & SQUARE
    assert_allclose(shape.quadrature("core").weights.sum(), pi / 8, 1e-6)
    x = shape.interior(200, random, "core").x
    assert (norm(x - (1, 0), axis=1) < 0.5).all() and (x[:, 0] < 1).all()
    assert shape.contains([(0.5, 0), (1, 0), (0, 0), (1.2, 0)], "core").tolist() == [True, True, False, False]
    x, weights, normals = shape.edge("core", 50, random)
    assert_allclose(normals, 2 * (x - (1, 0)), atol=1e-12)
    assert_allclose(weights.sum(), pi / 2)
    x, weights, normals = STEP.edge("low", 10, random)
    assert (x[:, 0] == 1).all() and (normals == (-1, 0)).all() and weights.sum() == pytest.approx(0.5)
    assert PLATE.edge("edge", 10, random).x.shape == (0, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_indicators_agree_inside_and_on_the_boundary(dtype, random):
    shape = Box((0, 0), (3, 3)) | DART | Ball((2, 0), 0.5, name="two") | Box((2.5, 2), (3, 3), name="two")
    x = np.vstack([shape.interior(300, random).x, shape.boundary(None, 300, random).x, DART.vertices])
    with jax.enable_x64(dtype is np.float64):
        for region in shape.regions:
            found = jax.jit(jax.vmap(shape.indicator(region)))(jnp.asarray(x, dtype))
            assert_array_equal(found, shape.contains(x, region))


@pytest.mark.parametrize("case", ["plate", "dart", "Fichera"])
def test_cells_fill_the_shape(case):
    shape, measure, _ = SHAPES[case]
    points, [(_, cells)] = shape.cells()
    volumes = np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]) / (2 if shape.dimension == 2 else 6)
    assert volumes.min() >= 0 and volumes.sum() == pytest.approx(measure, 1e-4)


def test_the_text_tells_shapes_apart():
    assert str(PLATE) == "Box((-1, -1), (1, 1), name='edge') - Ball((0, 0), 0.3, name='hole')"
    a, b, c = (Ball((i, 0), 2) for i in range(3))
    many = [functools.reduce(operator.or_, [Ball((i, 0), 1) for i in [*range(50), last]]) for last in (50, 51)]
    long = [Polygon(np.stack([np.arange(50), np.arange(50) ** power], 1)) for power in (2, 3)]
    texts = {str(shape) for shape in [a - b - c, a - (b - c), (a | b) - c, a | (b - c), *many, *long]}
    assert len(texts) == 8 and max(map(len, texts)) < 300


MISTAKES = {
    "no boundary named 'hoel'.*'edge', 'hole'": lambda: PLATE.quadrature("hoel", boundary=True),
    "no region named 'core'.*Give one of its parts": lambda: PAIR.indicator("core"),
    r"Ball.* - Box.* is empty": lambda: (Ball((0, 0), 1) - SQUARE).bounds,
    r"Box.* & Box.* is empty": lambda: (SQUARE & Box((1, 0), (2, 1))).bounds,
    r"Ball.* & Ball.* is empty": lambda: (Ball((0, 0, 0), 1) & Ball((2, 0, 0), 1)).bounds,
    "boundary 'in' is empty": lambda: (SQUARE | Ball((0, 0), 0.5, name="in")).quadrature("in", boundary=True),
    "region 'hole' is empty": lambda: PLATE.quadrature("hole"),
    r"crosses itself.*\(0.5, 0.5\)": lambda: Polygon([(0, 0), (1, 1), (1, 0), (0, 1)]),
    "three vertices that are not on one line": lambda: Polygon([(0, 0), (1, 1), (2, 2)]),
    r"\(x, y\) pairs": lambda: Polygon([(0, 0, 0), (1, 0, 0), (0, 1, 0)]),
    "is in 2-D and .* is in 3-D": lambda: SQUARE | CUBE,
    "same dimension": lambda: Box((0, 0), (1, 1, 1)),
    "lowest corner": lambda: Box((0, 1), (1, 0)),
    "two or three numbers": lambda: Box(0, 1),
    "NaN or infinity in the centre": lambda: Ball((0, np.nan), 1),
    "one positive number": lambda: Ball((0, 0), 0),
    "name of a Ball": lambda: Ball((0, 0), 1, name=3),
    r"shape \(n, 2\)": lambda: SQUARE.contains([0, 0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(PinnionError, match=message):
        MISTAKES[message]()
