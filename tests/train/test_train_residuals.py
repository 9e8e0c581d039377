"""The residuals, their Jacobian and the scaling, against SymPy and against nested differentiation. JAX runs these."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp
from flax import linen

from pinnion import train
from pinnion.export.program.jaxprs import quick_options
from pinnion.train._networks.networks import Network
from pinnion.train._optimisers.objective import Objective
from pinnion.train._problems.regions import derivative
from pinnion.train._solving.program import Formulation

x, y, t, k = sp.symbols("x y t k")
u, v, c = sp.Function("u"), sp.Function("v"), sp.Function("c")
U, V = u(x, y), v(x, y)
SQUARE = {x: (1, 2), y: (-1, 3)}
EXACT = {u: sp.Lambda((x, y), sp.sin(x * y) + x**5), v: sp.Lambda((x, y), sp.exp(x - y)), c: sp.Lambda(x, 1 + x**2)}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def quickly(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile(quick_options())(*arguments)


@pytest.mark.parametrize(
    "written",
    [
        U.diff(x, 4) + 2 * U.diff(x, 2, y, 2) + U.diff(y, 4) - x,
        ((1 + x * y) * U.diff(x)).diff(x) + ((1 + U**2) * U.diff(y)).diff(y),
        sp.Derivative(c(x) * U.diff(x), x) + U.diff(x, y) * V,
        U.diff(y) + U * U.diff(x) - k * U.diff(x, 2) + 3 * V.diff(y) + V.diff(x, 2),
        x * (U.diff(x, 2) + U.diff(y, 2)) + U.diff(x, 2) ** 2,
        sp.Max(U, 2) + abs(V - 1) + sp.Piecewise((U, x < 1.5), (V, True)) + 10**30 * sp.Float(1e-30) * U,
        U.diff(x).subs(x, 2) + 3 * u(2, y) - y,
        U.diff(y).subs(y, -1) + U.diff(x).subs(y, -1),
        U.diff(x).subs(x, 1) - U.diff(x).subs(x, 2),
        U.diff(x, y).subs({x: 1, y: 3}),
        u(3 - x, y).diff(x) - U,
    ],
    ids=str,
)
def test_a_residual_is_what_sympy_gives(written):
    problem = train.Problem([U + V + c(x)], [written], SQUARE, parameters={k: 0.3})
    region = problem.regions[1]
    points = np.random.default_rng(0).uniform(*region.box.T, (7, 2))
    fields = [EXACT[c](x), EXACT[u](x, y), EXACT[v](x, y)]

    def at(expression, points):
        return np.broadcast_to(sp.lambdify((x, y), expression)(*points.T), len(points))

    def applied(operator, points):
        return np.stack([at(sum(a * f.diff((x, i), (y, j)) for (i, j), a in operator), points) for f in fields], 1)

    jets = [{operator: applied(operator, site(np, points)) for operator in region.operators} for site in region.sites]
    (found,) = region.residual(np, points, jets, problem.parameters, {})
    expected = written.subs(k, 0.3)
    for field, exact in EXACT.items():
        expected = expected.replace(field, exact)
    np.testing.assert_allclose(found, at(expected.doit(), points), rtol=1e-12)


def test_a_laplacian_is_one_channel():
    (operator,) = train.Problem([U.diff(x, 2) + U.diff(y, 2) - 1], [], SQUARE).regions[0].operators
    assert operator == (((0, 2), 1.0), ((2, 0), 1.0))


def test_a_fields_arguments_need_not_be_in_the_domains_order():
    problem = train.Problem([u(t, x).diff(t) - u(t, x).diff(x, 2)], [u(0, x), u(t, 2)], {x: (1, 2), t: (0, 5)})
    assert [region.box.tolist() for region in problem.regions[1:]] == [[[1, 2], [0, 0]], [[2, 2], [0, 5]]]


@pytest.mark.parametrize(
    "network",
    [
        train.MLP(5, 2, activation=jax.nn.sigmoid),
        train.MLP(5, 1, fourier=3, periodic=[y]),
        train.MLP(5, 1, complex_weights=True),
    ],
)
def test_the_fast_derivatives_are_those_of_nested_jvp(network):
    ansatz = Formulation(train.Problem([sp.I * U], [], SQUARE), network=network).ansatz
    operators = [derivative((0, 0)), derivative((2, 1)), (((0, 1), 1.0), ((2, 0), -0.5))]
    points, weights = np.random.default_rng(0).uniform(1, 2, (4, 2)), ansatz.weights(ansatz.state)
    fast, nested = quickly(
        lambda *given: (ansatz.network.jets(*given, operators), Network.jets(ansatz.network, *given, operators)),
        weights,
        points,
    )
    for operator in operators:
        np.testing.assert_allclose(fast[operator], nested[operator], rtol=1e-10, atol=1e-13)


def test_periodic_features_are_exactly_periodic():
    formulation = Formulation(train.Problem([U], [], SQUARE), network=train.MLP(fourier=4, periodic=[y]))
    low, high, middle = quickly(
        formulation.fields(), formulation.state, np.array([[1.3, -1], [1.3, 3], [1.3, 1]])
    ).tolist()
    assert low == pytest.approx(high, abs=1e-14)
    assert abs(low - middle) > 1e-3


class Small(linen.Module):
    outputs: int

    @linen.compact
    def __call__(self, z):
        return linen.Dense(self.outputs)(jnp.sin(linen.Dense(3)(z)))


POINTS = np.random.default_rng(0).uniform(1, 2, (5, 2))
JACOBIANS = {
    "periodic, with an unknown and a singular coefficient": (
        train.Problem([U.diff(x) / (x - 1) + k * U**2], [u(1, y) - k, u(x, -1) - u(x, 3)], SQUARE, unknowns={k: 3}),
        train.MLP(3, 1),
    ),
    "complex weights": (
        train.ODE(lambda u, t, k: k * u.conj() * u[::-1], [1j, 2], (0, 1), unknowns={"k": 1j}),
        train.MLP(3, 1, complex_weights=True),
    ),
    "a Flax module and a function": (
        train.Problem([U.diff(x) - V], [train.Residual("f", lambda u, p, d: u(p)["v"] * p, POINTS)], SQUARE),
        Small(2),
    ),
}


@pytest.mark.parametrize("case", JACOBIANS)
def test_the_jacobian_is_that_of_forward_differentiation(case):
    problem, network = JACOBIANS[case]
    formulation = Formulation(
        problem, network=network, points=train.Random(6, boundary=3), weights={problem.terms[0]: 2.0}
    )
    ansatz, state = formulation.ansatz, formulation.state

    def both(state):
        variables, pairs = ansatz.variables(state), []
        for group in Objective(ansatz, formulation._sizes, pooled=True, tile=16).groups:
            tile = group.tiles(state, 16)[1](0)

            def weighted(flat, group=group, tile=tile):
                return (jnp.sqrt(tile.weight) * group.residuals(state, ansatz.unflatten(flat), tile)).T

            pairs.append((group.linearise(state, variables, tile)[1], jax.jacfwd(weighted)(ansatz.flatten(variables))))
        return pairs

    for found, expected in quickly(both, state):
        assert np.abs(expected).max() > 1e-2
        np.testing.assert_allclose(found, expected, atol=1e-12, equal_nan=False)


def rod(length, seconds, cold, rise):
    """Heat conduction with a source, a Robin end and a flux field, in any units."""
    q, diffusivity = sp.Function("q"), length**2 / seconds
    return train.Problem(
        [
            sp.Eq(u(x, t).diff(t) + q(x, t).diff(x), 3 * rise / seconds),
            sp.Eq(q(x, t), -diffusivity * u(x, t).diff(x)),
        ],
        [
            sp.Eq(u(x, 0), cold + rise * x / length),
            sp.Eq(u(0, t), cold),
            sp.Eq(-length * u(x, t).diff(x).subs(x, length), 2 * (u(length, t) - cold)),
        ],
        {x: (0, length), t: (0, seconds)},
    )


def test_scales_follow_the_units():
    plain, si = rod(1, 1, 0, 1).scales(), rod(1e-3, 50.0, 300.0, 0.1).scales()
    units = np.array([1e-3 / 50 * 0.1, 0.1])
    np.testing.assert_allclose(si.offset, [0, 300] + units * plain.offset, rtol=1e-7)
    np.testing.assert_allclose(si.amplitude, units * plain.amplitude, rtol=1e-2)
    np.testing.assert_allclose(si.residuals["interior"], plain.residuals["interior"] * [0.1 / 50, units[0]], rtol=1e-2)


@pytest.mark.parametrize(
    ("points", "sizes"),
    [
        (train.Grid(0.5), [3 * 9, 9, 1]),
        (train.Grid([0.3, 2]), [5 * 3, 3, 1]),
        (train.Sobol(100), [100, 20, 1]),
        (train.Random(100, boundary=7), [100, 7, 1]),
        (POINTS, [5, 4, 1]),
    ],
)
def test_points_lie_where_their_terms_hold(points, sizes):
    state = train.program(train.Problem([U], [u(2, y), u(1, 3)], SQUARE), points=points).state
    inside, edge, corner = (state[f"training/points/{name}"] for name in ("interior", "condition_1", "condition_2"))
    assert [len(inside), len(edge), len(corner)] == sizes
    assert ((inside >= (1, -1)) & (inside <= (2, 3))).all()
    assert (edge[:, 0] == 2).all()
    assert len(set(edge[:, 1])) == len(edge)
    assert corner.tolist() == [[1, 3]]


def test_making_a_program_leaves_jax_in_single_precision():
    with jax.enable_x64(False):
        program = train.program(train.Problem([U], [], SQUARE), optimizer=optax.adam(1e-3))
        assert jnp.ones(1).dtype == np.float32
    assert {array.dtype.name for array in program.state.values() if array.dtype.kind == "f"} == {"float64"}
