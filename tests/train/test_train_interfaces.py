"""Jumps and deltas: an exact solution meets the conditions that are derived, and nothing less determines it."""

import warnings

import numpy as np
import pytest
import sympy as sp

from pinnion import train
from pinnion.runtime import PinnionError
from support.solving import XS, YS, error, quietly, residuals_of, within_tenfold

x, y, t, a = sp.symbols("x y t a")
u, v, q = sp.symbols("u v q", cls=sp.Function)
U, W, V, D, delta = u(x), u(x, y), v(x, y), sp.Derivative, sp.DiracDelta
LINE, SQUARE = {x: (0, 1)}, {x: (-1, 1), y: (-1, 1)}
CORED = {(x, y): train.Box((-1, -1), (1, 1), name="edge") | train.Ball((0, 0), 0.5, name="core")}
K, STEP, R2, S = sp.Piecewise((1, x < 0.5), (10, True)), 1 + 9 * sp.Heaviside(x - 0.5), x**2 + y**2, x - 0.5
RAMP = sp.Piecewise((1 + x, x < 0.5), (10 * (1 + x), True))


def diffusion(k):
    return (k * W.diff(x)).diff(x) + (k * W.diff(y)).diff(y)


def elastic(mu):
    shear = mu * (W.diff(y) + V.diff(x))
    return [D(2 * mu * W.diff(x), x) + D(shear, y), D(shear, x) + D(2 * mu * V.diff(y), y)]


INCLUSION = (x / 2, x * (1 - 0.125 / R2))  # a disc of conductivity 3 in a uniform field
# The equations, the domain, each field on each piece, and how many conditions each interface has.
EXACT = {
    "piecewise": ([(K * U.diff(x)).diff(x)], LINE, (10 * S, S), 2),
    "heaviside": ([(STEP * U.diff(x)).diff(x)], LINE, (10 * S, S), 2),
    "explicit": ([D(U.diff(x) / STEP, x)], LINE, (S, 10 * S), 2),
    "varying": ([(RAMP * U.diff(x)).diff(x)], LINE, (10 * sp.log((1 + x) / 1.5), sp.log((1 + x) / 1.5)), 2),
    "nonlinear": ([D(K * U.diff(x) ** 3, x)], LINE, (10 ** (1 / 3) * S, S), 2),
    "layer": (
        [(sp.Piecewise((4, abs(S) < 1e-4), (1, True)) * U.diff(x)).diff(x)],
        LINE,
        (4 * S + 3e-4, S, 4 * S - 3e-4),
        2,
    ),
    "source": ([U.diff(x, 2) + 6 * delta(2 * x - 1)], LINE, (2 * S, -S), 2),
    "spring": ([U.diff(x, 2) - 3 * U * delta(S)], LINE, (2 + S, 2 + 7 * S), 2),
    "flux_field": ([q(x) + U.diff(x), q(x).diff(x) - delta(S)], LINE, (0 * x, 1 + 0 * x, 0 * x, -S), 2),
    "impulse": ([U.diff(x) + U - 2 * delta(S)], LINE, (sp.exp(-S), 3 * sp.exp(-S)), 1),
    "stepped_beam": ([(K * U.diff(x, 2)).diff(x, 2)], LINE, (10 * (S**2 + S**3), S**2 + S**3), 4),
    "heaviside_beam": ([(STEP * U.diff(x, 2)).diff(x, 2)], LINE, (10 * (S**2 + S**3), S**2 + S**3), 4),
    "tapered_beam": (
        [(RAMP * U.diff(x, 2)).diff(x, 2)],
        LINE,
        [k * ((1 + x) * sp.log((1 + x) / 1.5) - S) for k in (10, 1)],
        4,
    ),
    "moment": (
        [((1 + x) * U.diff(x, 2)).diff(x, 2) - delta(S, 1)],
        LINE,
        (0 * x, (1 + x) * sp.log((1 + x) / 1.5) - S),
        4,
    ),
    "load": ([U.diff(x, 2) + 3 * sp.SingularityFunction(x, 0.5, -1)], LINE, (2 * S, -S), 2),
    "gravity": ([D(K * (U.diff(x) + 1), x)], LINE, (9 * S, 0 * S), 2),
    "film": (
        [D(sp.Piecewise((2, abs(x - 0.3) < 1e-6), (1, True)) * U.diff(x), x)],
        LINE,
        (2 * x - 0.6 + 1e-6, x - 0.3, 2 * x - 0.6 - 1e-6),
        2,
    ),
    "heater": (
        [diffusion(1) + sp.Piecewise((4, train.inside("core")), (0, True))],
        CORED,
        (0.25 - R2, -sp.log(4 * R2) / 4),
        2,
    ),
    "plane": ([diffusion(K)], SQUARE, (10 * S * y + y, S * y + y), 2),
    "oblique": ([diffusion(sp.Piecewise((1, x + y < 0), (3, True)))], SQUARE, (4 * x + 2 * y, 2 * x), 2),
    "mixed": ([W.diff(x, y) + W.diff(x) - delta(x)], SQUARE, (0 * x, 1 + sp.exp(-y)), 1),
    "elastic": (elastic(K), SQUARE, (y + 10 * S, y + S, 19 * S, S), 4),
    "circle": ([diffusion(sp.Piecewise((3, R2 < 0.25), (1, True)))], CORED, INCLUSION, 2),
    "region": ([diffusion(sp.Piecewise((3, train.inside("core")), (1, True)))], CORED, INCLUSION, 2),
    "ring_source": ([diffusion(1) - delta(sp.sqrt(R2) - 0.5)], CORED, (0 * x, sp.log(4 * R2) / 4), 2),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_solution_meets_the_interface_conditions(name):
    equations, domain, exact, count = EXACT[name]
    with warnings.catch_warnings(action="error"):
        problem = train.Problem(equations, [], domain)
    joins = [region for region in problem.regions if region.role == "condition"]
    assert joins and {region.width for region in joins} == {count}
    assert max(residuals_of(problem, *exact).values()) < 1e-9
    assert residuals_of(problem, *exact[:-1], exact[-1] + 1)[joins[-1].name] > 0.1


@pytest.mark.parametrize(
    "equation",
    [
        U.diff(x, 2) + K,
        STEP * U.diff(x, 2) + 1,
        U.diff(x, 2) + K * U.diff(x),
        K * U.diff(x) - 1,
        (sp.Piecewise((1, x < 0.5), (2 * x, True)) * U.diff(x)).diff(x),
        (sp.Piecewise((1, x < 5), (2, True)) * U.diff(x)).diff(x),
    ],
    ids=str,
)
def test_what_needs_no_interface_gets_none(equation):
    with warnings.catch_warnings(action="error"):
        assert train.Problem([equation], [], LINE).is_box


def test_crossing_planes_cut_a_checkerboard():
    problem = train.Problem([diffusion(sp.Piecewise((5, (x < 0) & (y < 0)), (1, True)))], [], SQUARE)
    faces = sorted(region.box.tolist() for region in problem.regions if region.role == "condition")
    assert faces == [[[-1, 0], [0, 0]], [[0, 0], [-1, 0]], [[0, 0], [0, 1]], [[0, 1], [0, 0]]]


def test_an_interface_is_printed_as_understood():
    assert str(train.Problem([(K * U.diff(x)).diff(x)], [], LINE)).splitlines()[1:] == [
        "interface: u(+) - u(-) = 0, 10*u_x(+) - u_x(-) = 0  for x = 0.5",
        "note: k u'' is read as (k u')', for a Piecewise k. If the flux has other terms, write sp.Derivative(flux, x)",
    ]
    assert "u(+) - u(-) = 0, " in str(train.Problem(EXACT["region"][0], [], CORED))


def test_a_mass_that_jumps_in_time_is_taken_as_written():
    with pytest.warns(UserWarning, match="taken as written"):
        assert train.Problem([K.subs(x, t) * u(t).diff(t, 2) - 1], [], {t: (0, 1)}).is_box


def test_a_kink_at_a_parameter_is_no_interface():
    k = sp.Piecewise((1, x < a), (1 + x - a, True))
    assert train.Problem([(k * U.diff(x)).diff(x)], [], LINE, parameters={a: 0.4}).is_box


def test_on_an_interface_a_coefficient_is_of_the_side_of_its_field():
    flux = train.Observed(K * U.diff(x), {x: 0.5}, 10)
    region = train.Problem([(K * U.diff(x)).diff(x)], [], LINE, observations=flux).regions[2]
    slopes = [dict.fromkeys(region.operators, np.array([[10.0, 1.0]]))]
    assert region.residual(np, region.points, slopes, {}, region.data) == [0]


REFUSED = {
    "no point, plane or named boundary": ([diffusion(sp.Piecewise((3, R2 < 0.25), (1, True)))], [], SQUARE),
    "no point, plane or named boundary. Name": ([diffusion(1) - delta(R2 - 0.1)], [], CORED),
    "product of deltas": ([diffusion(1) - delta(x) * delta(y)], [], SQUARE),
    "on the boundary of the domain": ([U.diff(x, 4) - delta(x - 1)], [], LINE),
    "depends on more than the coordinates": ([U.diff(x, 2) - delta(U - 1)], [], LINE),
    "flux is not known": ([each.doit() for each in elastic(K)], [], SQUARE),
    "so the flux is not": ([(K * (U.diff(x) - v(x))).diff(x), v(x) - x], [], LINE),
    "multiplies a delta by a jump": ([(U.diff(x) / STEP).diff(x)], [], LINE),
    "not linear in what its delta": ([(U.diff(x) ** 3).diff(x) - delta(S)], [], LINE),
    "no derivative across its delta": ([U - delta(S)], [], LINE),
    "Only an equation may": ([diffusion(1)], [u(x, 1) - delta(x)], SQUARE),
    "'interface' is already taken": ([U.diff(x, 2) - delta(S)], {"interface": u(0)}, LINE),
    "over 32 pieces": ([(sp.Piecewise((1, sp.sin(200 * x) > 0), (2, True)) * U.diff(x)).diff(x)], [], LINE),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_interface_that_cannot_be_had_is_refused(message):
    with pytest.raises(PinnionError, match=message):
        train.Problem(*REFUSED[message])


@pytest.mark.parametrize(
    ("equation", "message"),
    [(W.diff(y, 2) - K**2 * W.diff(x, 2), "taken as written"), (diffusion(1) - delta(x - 2), "outside the domain")],
)
def test_a_doubtful_interface_is_warned_of(equation, message):
    with pytest.warns(UserWarning, match=message):
        assert train.Problem([equation], [], SQUARE).is_box


@pytest.mark.slow
def test_an_inclusion_is_solved_and_its_flux_integrated(device):
    k, exact = (
        sp.Piecewise((3, train.inside("core")), (1, True)),
        sp.Piecewise((x / 2, R2 < 0.25), (INCLUSION[1], True)),
    )
    problem = train.Problem([diffusion(k)], [train.On("edge", W - exact)], CORED)
    solution = quietly(problem, tolerance=1e-4, device=device)
    found = error(solution(2 * XS - 1, 2 * YS - 1), sp.lambdify((x, y), exact)(2 * XS - 1, 2 * YS - 1))
    assert found < 1e-4 and within_tenfold(solution, found)
    assert solution.integrate(k * W.diff(x), where=train.inside("core")) == pytest.approx(1.5 * np.pi / 4, rel=1e-4)


@pytest.mark.exhaustive
def test_two_layers_march_in_time(device):
    mode = sp.exp(-t) * sp.Piecewise((2 * sp.sin(x), x < 0), (sp.sin(x / 2), True))
    k, field = sp.Piecewise((1, x < 0), (4, True)), u(x, t)
    conditions = [(field - mode).subs(*face) for face in [(t, 0), (x, -1), (x, 1)]]
    problem = train.Problem([field.diff(t) - (k * field.diff(x)).diff(x)], conditions, {x: (-1, 1), t: (0, 1)})
    solution = quietly(problem, march=t, tolerance=1e-4, device=device)
    found = error(solution(2 * XS - 1, YS), sp.lambdify((x, t), mode)(2 * XS - 1, YS))
    assert found < 1e-4 and within_tenfold(solution, found)
