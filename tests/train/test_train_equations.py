"""Known functions, residuals without data, and counts written as floats, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy as sp
from scipy.interpolate import CubicSpline
from sympy.utilities.lambdify import implemented_function

from pinnion import runtime, train
from pinnion.runtime import PinnionError

x, y, k = sp.symbols("x y k")
u = sp.Function("u")
GRID = np.linspace(0, 1, 12) ** 1.5
XS = np.linspace(0, 1, 23)


def line(*equations, **more):
    return train.Problem(list(equations), [u(0), u(1)], {x: (0, 1)}, **more)


def value_of(known, points):
    """What the equation u + known = 0 leaves at `points`, where u is 1."""
    symbols = [x, y][: points.shape[1]]
    problem = train.Problem([u(*symbols) + known], [], dict.fromkeys(symbols, (0, 1)))
    assert problem.fields == ("u",)
    (region,) = problem.regions
    with jax.enable_x64():
        jets = [dict.fromkeys(region.operators, np.ones((len(points), 1)))]
        return np.asarray(region.residual(jnp, points, jets, problem.parameters, {})[0]) - 1


@pytest.mark.slow
def test_a_solution_uses_known_functions_and_float_counts_and_its_losses_follow_its_model(device):
    conductivity = train.Table(GRID, 1 + GRID**3)
    source = implemented_function("f", lambda x: 8 * jnp.power(x, 3) - 3 * x**2 + 2)
    problem = line((conductivity(x) * u(x).diff(x)).diff(x) + source(x))
    counts = {"steps": 1.0, "every": 5.0, "seed": 1.0, "threads": 1.0}
    points = train.Random(4e1, boundary=1.0, every=0.0)
    solution = train.solve(problem, network=train.MLP(8.0, 1.0, fourier=0.0), points=points, device=device, **counts)
    assert solution.losses["loss"] > 1e-3 < solution.held_out["equation"]
    solution.model.fit(100)
    with pytest.raises(PinnionError, match=r"no entry point 'predict'.*call the solution"):
        solution.model(np.ones((1, 1)))
    with pytest.raises(PinnionError, match=r"derivatives=True to solution\.build"):
        solution.model.jacobian(np.ones((1, 1)))
    with pytest.raises(PinnionError, match=r"no entry point 'residual'.*artifact of solution\.build"):
        solution.model.call("residual", np.ones((1, 1)))
    np.testing.assert_allclose(solution(XS), XS * (1 - XS), atol=1e-5)
    assert solution.held_out["equation"] < 1e-6
    assert f"{solution.losses['loss']:.1e}" in repr(solution)
    assert solution.losses["loss"] == pytest.approx(solution.model.step()["loss"], rel=1e-3, abs=0)


def test_an_implemented_function_is_evaluated_and_differentiated():
    f, same_name = implemented_function("f", jnp.sin), implemented_function("f", lambda a, b: a * b)
    found = value_of(f(2 * x).diff(x, 2) + f(1) + same_name(x, 3), XS[:, None])
    np.testing.assert_allclose(found, -4 * np.sin(2 * XS) + np.sin(1) + 3 * XS, atol=1e-14)


def test_a_known_function_of_fields_follows_the_chain_rule():
    def residual(f):
        region = line(f(x, u(x)).diff(x, 2) + f(1, u(x).diff(x)).diff(x)).regions[0]
        with jax.enable_x64():
            jets = [{operator: np.cos(n + XS[:, None]) for n, operator in enumerate(region.operators)}]
            return region.residual(jnp, XS[:, None], jets, {}, {})[0]

    found = residual(implemented_function("f", lambda a, b: jnp.exp(a * b) * b))
    np.testing.assert_allclose(found, residual(lambda a, b: sp.exp(a * b) * b), atol=1e-12)


@pytest.mark.parametrize(("places", "order"), [(12, 0), (12, 2), (5, 1), (3, 1), (2, 0)])
def test_a_table_is_exact_for_polynomials(places, order):
    grid, polynomial = np.linspace(0, 1, places) ** 1.5, np.polynomial.Polynomial([1, 2, -3, 4, 5][:places])
    found = value_of(train.Table(grid, polynomial(grid))(x).diff(x, order), XS[:, None])
    np.testing.assert_allclose(found, polynomial.deriv(order)(XS), rtol=1e-10)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_table_of_noise_passes_through_it_smoothly(order):
    values = np.random.default_rng(0).random(len(GRID))
    table = train.Table(GRID, values)(x).diff(x, order)
    before, after = (value_of(table, GRID[1:-1, None] + side) for side in (-1e-12, 1e-12))
    np.testing.assert_allclose(before, after if order else values[1:-1], rtol=1e-7)


def test_a_table_has_a_value_at_a_number():
    table = train.Table(GRID, np.exp(GRID))
    assert float(table(0.3)) == pytest.approx(np.exp(0.3), rel=1e-7)
    np.testing.assert_allclose(value_of(table(x) * table(0.3), XS[:, None]), np.exp(0.3 + XS), rtol=2e-6)


def test_a_table_has_an_axis_for_each_argument():
    def exact(a, b, c):
        return a**4 * b + b**3 * c**2 - c

    grids, points = [GRID, np.linspace(0, 1, 5), [0, 0.2, 1]], np.random.default_rng(0).random((9, 2))
    table = train.Table(grids, exact(*np.meshgrid(*grids, indexing="ij")))
    np.testing.assert_allclose(value_of(table(x, y, x * y), points), exact(*points.T, points.prod(1)), atol=1e-13)


def test_tables_values_are_parameters_by_name():
    first, second, named = (train.Table(GRID, n + GRID, name=name) for n, name in enumerate([None, None, "load"]))
    assert list(line(u(x) - first(x)).parameters) == ["table"]
    found = line(u(x) - second(x) - named(x) * first(x)).parameters
    assert {name: values[0] for name, values in found.items()} == {"table_1": 0, "table_2": 1, "load": 2}


@pytest.mark.slow
def test_a_host_changes_a_tables_values(build, device):
    problem = line(u(x).diff(x, 2) + train.Table(GRID, 2 + 0 * GRID, name="load")(x))
    net = runtime.load(build(train.program(problem, network=train.MLP(8, 1))), device=device)
    for values, exact in [(2 + 0 * GRID, XS * (1 - XS)), (6 * GRID, XS * (1 - XS**2))]:
        net.set_state({"parameters/load": values})
        net.fit(100)
        np.testing.assert_allclose(net(XS[:, None]), exact, atol=1e-5)


def test_a_table_keeps_its_edge_beyond_its_grid_and_warns():
    with pytest.warns(UserWarning, match=r"tabulated from 0\.25 to 0\.5, but x runs from 0 to 1"):
        found = value_of(train.Table([0.25, 0.5], [1, 3])(x), XS[:, None])
    np.testing.assert_allclose(found, np.interp(XS, [0.25, 0.5], [1, 3]))


def test_a_tables_values_are_part_of_the_identity():
    first, again, other = (line(u(x) - train.Table(GRID, v)(x)).identity() for v in (GRID, GRID.copy(), GRID[::-1]))
    assert first == again != other


def source(fn):
    return line(u(x).diff(x, 2) + implemented_function("f", fn)(x))


MISTAKES = {
    r"f does not run under jax\.jit.*train\.Table": lambda: source(CubicSpline(GRID, GRID)),
    r"gives complex128\[\] at a point": lambda: source(lambda x: 1j * x),
    r"gives float64\[2\] at a point": lambda: source(lambda x: jnp.stack([x, x])),
    "holds no field": lambda: line(implemented_function("f", jnp.sin)(x)),
    "takes real arguments": lambda: train.program(line(sp.I * u(x) + implemented_function("f", jnp.sin)(u(x)))),
    "must increase": lambda: train.Table(GRID[::-1], GRID),
    r"shape \(11,\), but a grid of \(12,\)": lambda: train.Table(GRID, GRID[1:]),
    "each of its 1 axes": lambda: train.Table(GRID, GRID)(x, y),
    "whole number, at least 1, not 2.5": lambda: train.Sobol(2.5),
    "whole number, at least 1, not inf": lambda: train.MLP(np.inf),
    "whole number, at least 1, not nan": lambda: train.LBFGS(np.nan),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(PinnionError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    "fn",
    [
        lambda u, point: u(point) - 2,
        lambda u, point, k: u(point) - k,
        lambda u, point, *, k: u(point) - k,
        lambda u, point, **named: u(point) - named["k"],
        lambda u, point, level=2: u(point) - level,
        lambda u, point, data: u(point) - 2 * (data is None),
        lambda u, point, data, k: u(point) - k,
        lambda *given: given[0](given[1]) - 2 * (given[2] is None),
    ],
)
def test_a_residual_needs_no_data(fn):
    region = line(train.Residual("r", fn, XS), parameters={k: 2.0}).regions[0]
    assert region.residual(lambda at: 10 * at, jnp.array([0.5]), {"k": 2.0}, {}).tolist() == [3]


@pytest.mark.parametrize("make", [train.Sobol, train.Random, train.Adaptive, train.MLP, train.LBFGS])
def test_a_count_may_be_written_as_a_float(make):
    assert repr(make(1e5)) == repr(make(np.float32(1e5))) == repr(make(100_000))
