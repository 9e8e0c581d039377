"""Problems on shapes: where their terms hold, their points, and their solutions."""

import warnings

import numpy as np
import optax
import pytest
import sympy as sp
from hard_problems import errors
from shape_problems import SHAPES

from pinnion import runtime, train
from pinnion.runtime import PinnionError
from pinnion.train._geometry.poles import poles
from support.native_host import Host
from support.pinn_reference import InJax
from support.solving import error, quietly, residuals_of, within_tenfold

x, y, t, k = sp.symbols("x y t k")
u, v = sp.symbols("u v", cls=sp.Function)
U, (nx, ny) = u(x, y), train.normal(x, y)
LAPLACE, OUTWARD = U.diff(x, 2) + U.diff(y, 2), nx * U.diff(x) + ny * U.diff(y)
SQUARE, DISC = train.Box((-1, -1), (1, 1), name="edge"), train.Ball((0, 0), 0.3, name="hole")
PLATE = SQUARE - DISC
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def on_plate(*conditions, equations=(LAPLACE,), shape=PLATE, **more):
    return train.Problem(list(equations), list(conditions), {(x, y): shape}, **more)


def test_normals_point_out_of_the_final_domain():
    problem = on_plate(train.On("hole", OUTWARD + 1 / 0.3), train.On("edge", OUTWARD - 1 / (1 + y**2), where=nx > 0.5))
    assert max(residuals_of(problem, sp.log(x**2 + y**2) / 2).values()) < 1e-12


@pytest.mark.parametrize("points", [train.Grid(0.1), train.Sobol(200), train.Random(200), train.Adaptive(200)], ids=str)
def test_every_sampler_keeps_to_where_a_term_holds(points):
    conditions = {"upper": train.On("hole", OUTWARD, where=y > 0), "cut": u(0, y), "all": train.On(None, U)}
    state = train.program(train.Problem([LAPLACE], conditions, {(x, y): PLATE}), points=points).state
    inside, upper, cut, both = (state[f"training/points/{name}"] for name in ("interior", *conditions))
    assert len(inside) >= 200 and np.hypot(*inside.T).min() > 0.2999 and np.abs(inside).max() <= 1
    assert len(upper) >= 9 and upper[:, 1].min() > 0
    np.testing.assert_allclose(state["training/data/upper/normals"], -upper / 0.3, atol=1e-12)
    assert not cut[:, 0].any() and np.abs(cut[:, 1]).min() > 0.2999
    assert np.all(np.isclose(np.hypot(*both.T), 0.3) | np.isclose(np.abs(both).max(1), 1))


@pytest.mark.parametrize("points", [train.Random(64, every=1), train.Adaptive(64, every=1)], ids=str)
def test_points_that_move_stay_on_the_shape_with_their_normals(points):
    field = u(t, x, y)
    conditions = {"hole": train.On("hole", nx * field.diff(x) + ny * field.diff(y) - 1), "start": u(0, x, y) - x}
    problem = train.Problem([field.diff(t) - field.diff(x, 2)], conditions, {t: (0, 2), (x, y): PLATE})
    program = train.program(problem, network=train.MLP(4, 1), points=points, optimizer=optax.sgd(1e-3))
    (net := InJax(program)).step(), net.step()
    inside, hole, start = (net.state[f"training/points/{name}"] for name in ("interior", *conditions))
    assert np.mean(hole != program.state["training/points/hole"]) > 0.3 and np.ptp(hole[:, 0]) > 1.5
    assert np.hypot(*np.vstack([inside, start]).T[1:]).min() > 0.3 and not start[:, 0].any()
    np.testing.assert_allclose(net.state["training/data/hole/normals"], hole * [0, -1, -1] / 0.3, atol=1e-12)


def test_poles_are_at_reentrant_corners_and_in_round_holes():
    (corner, hole) = poles(SQUARE - train.Polygon([(0.5, 0), (2, -1.5), (2, 1.5)]) - DISC)
    np.testing.assert_allclose([*corner.centre, corner.power, *hole.centre], [0.5, 0, 2 / 3, 0, 0], atol=1e-3)
    assert not poles(SQUARE | DISC)


def test_a_problem_prints_its_places():
    problem = on_plate(train.On("edge", U, where=x > 0), equations=[LAPLACE, train.On(None, U, where=y > 0)])
    assert str(problem).splitlines()[1:] == [
        "equation_2: u(x, y) = 0  for the domain where y > 0",
        "condition: u(x, y) = 0  for the boundary 'edge' where x > 0",
        "domain: (x, y) in Box((-1, -1), (1, 1), name='edge') - Ball((0, 0), 0.3, name='hole')",
    ]


def test_two_materials_as_two_equations_are_warned_of():
    with pytest.warns(UserWarning, match="other coefficients in other regions"):
        on_plate(equations=[train.On(None, LAPLACE, where=x > 0), train.On(None, 5 * LAPLACE, where=x <= 0)])
    with warnings.catch_warnings(action="error"):
        on_plate(equations=[train.On(None, LAPLACE, where=x > 0), train.On(None, LAPLACE - 1, where=x <= 0)])


def test_an_ansatz_holds_a_condition_on_a_curve():
    conditions = {"hole": train.On("hole", U), "edge": train.On("edge", U - 1)}
    problem = train.Problem([LAPLACE], conditions, {(x, y): PLATE}, ansatz={U: (x**2 + y**2 - 0.09) * U})
    assert list(problem.exact) == ["hole"]


MISTAKES = {
    "nothing of that name. It has 'edge', 'hole'": lambda: on_plate(train.On("wall", U)),
    "the domain has no shape": lambda: train.Problem([LAPLACE], [train.On("edge", U)], {x: (0, 1), y: (0, 1)}),
    "boundary 'hole' is empty": lambda: on_plate(train.On("hole", U), shape=SQUARE | DISC),
    "region 'hole' is empty": lambda: on_plate(equations=[train.On("hole", LAPLACE)]),
    "is empty. Check where": lambda: on_plate(shape=DISC - SQUARE),
    "condition .* holds at no point": lambda: on_plate(train.On("hole", U, where=x > 0.5)),
    "must be SymPy inequalities": lambda: on_plate(train.On("edge", U, where=sp.Eq(x, 1))),
    "may use only coordinates": lambda: on_plate(train.On("edge", U, where=x > k)),
    "uses the normal, but is on no boundary": lambda: on_plate(nx * u(1, y)),
    "uses n_t": lambda: on_plate(train.On("edge", train.normal(t)[0] * U)),
    "x = 0, y = 0 is not in its shape": lambda: on_plate(u(0, 0)),
    "x = 0.1, y = 0 is not in its shape": lambda: on_plate(observations=train.Observed(U, {x: 0.1, y: 0}, 1)),
    "is not in its shape": lambda: on_plate(sp.Integral(U, (x, -1, 1), (y, -1, 1))),
    "has 2 dimensions, but is given for x": lambda: train.Problem([U], [], {x: PLATE}),
    "Write their union": lambda: SQUARE + DISC,
    "may have one shape": lambda: train.Problem([U], [], {(x, y): PLATE, (t, k): PLATE}),
    "No equation holds around x = -": lambda: on_plate(equations=[train.On(None, LAPLACE, where=x > 0)]),
    "cannot march along x": lambda: train.solve(on_plate(u(-1, y), equations=[U.diff(x)]), march=x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(PinnionError, match=message):
        MISTAKES[message]()


IN_CI = ("mesh", "two_materials", "volterra", "delay")  # a mesh, a jump, an integral and a second site


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if name in IN_CI else exhaustive) for name in SHAPES if name != "plate"]
)
def test_a_case_reaches_its_figure(device, name):
    """Those on shapes would train on to a far smaller error, so they are told when to stop."""
    case = SHAPES[name]()
    options = {"tolerance": case.figure} if name in ("l_shape", "mesh", "delay") else {}
    solution = quietly(case.problem, seconds=600, device=device, **options)
    true, judged = errors(case, solution)
    assert judged < case.figure
    # A re-entrant corner makes the estimate too high, and so does the rounding in a fourth derivative.
    assert case.measure or true / 10 < solution.error < (100 if name in ("l_shape", "point_load") else 10) * true


@slow
def test_the_plate_reaches_its_figure_and_integrates(example, device):
    solution = quietly(example("plate").problem, seconds=600, device=device)
    true = errors(SHAPES["plate"](), solution)[0]
    assert true < 1e-6 and within_tenfold(solution, true)
    assert max(solution.held_out.values()) < 1e-11
    assert solution.integrate(OUTWARD, on="hole") == pytest.approx(-2 * np.pi, rel=1e-6)
    assert solution.integrate(1) == pytest.approx(4 - 0.09 * np.pi, rel=1e-8)
    assert solution.integrate(1, x=0) == pytest.approx(1.4, rel=1e-4)
    assert solution.integrate(1, on="edge", where=nx > 0.5) == pytest.approx(2)
    assert solution.integrate(1, where=abs(x - 0.7) < 0.005) == pytest.approx(0.02, rel=1e-2)
    np.testing.assert_allclose(solution.integrate([nx * x, ny * x]), [4 - 0.09 * np.pi, 0], atol=1e-9)
    with pytest.raises(PinnionError, match="must be a SymPy expression"):
        solution.integrate("u")
    with pytest.raises(PinnionError, match=r"holds v\(x, y\), but the solution's fields are u\(x, y\)"):
        solution.integrate(v(x, y))
    with pytest.warns(UserWarning, match="1 of the 2 points are outside the domain, the first at x = 0.1, y = 0"):
        solution([0.1, 0.3], 0)


@slow
def test_a_hole_with_no_condition_is_warned_of(device):
    with pytest.warns(
        UserWarning, match=r"The boundary around \(-?0\.[0-3]\d*, -?0\.[0-3]\d*\) has too few conditions"
    ):
        solution = train.solve(on_plate(train.On("edge", U), equations=[LAPLACE + 1]), steps=30, device=device)
    assert solution.error == np.inf


@exhaustive
def test_the_cylinder_has_the_published_drag(example, device):
    case = example("cylinder")
    solution = quietly(case.problem, steps=100, tolerance=1e-2, device=device, **case.options)
    np.testing.assert_allclose(case.drag_and_drop(solution), [5.5795, 0.11752], rtol=1e-2)


@slow
@pytest.mark.parametrize(
    ("name", "hip"),
    [("plate", []), *(pytest.param(name, ["hip:gfx90a"], marks=exhaustive) for name in ("plate", "cylinder"))],
)
@pytest.mark.usefixtures("few_tiles")
def test_a_shape_trains_from_c_and_on_the_stand_in_gpu(example, build, stand_in, name, hip):
    """The second step moves the points. The HIP code is only compiled."""
    program = train.program(example(name).problem, network=train.MLP(5, 1), points=train.Adaptive(48, every=1))
    artifact = build(program, name, ["native", "cuda", *hip])
    reference, net, host = InJax(program), runtime.load(artifact, device="cuda"), Host(artifact)
    for _ in range(3):
        expected, losses = reference.step()["loss"], np.zeros(16)
        host.step(losses)
        np.testing.assert_allclose([net.step()["loss"], losses[0]], expected, rtol=1e-6)


@exhaustive
def test_a_disc_marches_in_time(device):
    field, exact = u(x, y, t), sp.exp(-2 * t) * sp.cos(x) * sp.cos(y)
    gap = field - exact
    conditions = [gap.subs(t, 0), train.On("rim", nx * gap.diff(x) + ny * gap.diff(y) + gap)]
    domain = {(x, y): train.Ball((0, 0), 1, name="rim"), t: (0, 1)}
    problem = train.Problem([field.diff(t) - field.diff(x, 2) - field.diff(y, 2)], conditions, domain)
    solution = quietly(problem, march=t, tolerance=1e-4, device=device)
    points = problem.values().uniform(np.random.default_rng(0), 4000).T
    found = error(solution(*points), sp.lambdify((x, y, t), exact)(*points))
    assert found < 1e-4 and within_tenfold(solution, found) and len(solution.slabs) > 2


@exhaustive
def test_fields_in_regions_of_their_own(device):
    V = v(x, y)
    equations = [train.On("right", V.diff(x, 2) + V.diff(y, 2)), train.On(None, LAPLACE, where=x < 0)]
    conditions = [train.On("edge", U - x * y, where=x < 0), train.On("edge", V - x * y, where=x > 0)]
    conditions += [(U - V).subs(x, 0), (U - V).diff(x).subs(x, 0)]
    problem = on_plate(*conditions, equations=equations, shape=SQUARE | train.Box((0, -1), (1, 1), name="right"))
    solution = quietly(problem, tolerance=1e-5, device=device)
    assert solution(0.2, 0.3)["v"] == pytest.approx(0.06, rel=1e-4)
