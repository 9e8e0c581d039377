"""Problems on shapes, and with integrals, loads, interfaces and delays. `hard.py shapes` solves them."""

from pathlib import Path

import numpy as np
import sympy as sp
from hard_problems import Case

from pinnion import train

x, y, z, t, s, E = sp.symbols("x y z t s E")
u = sp.Function("u")


def laplacian(field):
    return sum(field.diff(coordinate, 2) for coordinate in field.args)


def case(problem, exact, figure, offset=0.0):
    def truth():
        points = problem.values().uniform(np.random.default_rng(7), 20_000).T
        return points, sp.lambdify(sp.symbols(problem.coordinates), exact)(*points)

    return Case(problem, truth, figure, offset)


def holed(shape, figure):
    r2 = x**2 + y**2
    exact = sp.log(r2 / 0.09) / 2 + x * (1 - 0.09 / r2)
    conditions = [train.On("edge", sp.Eq(u(x, y), exact)), train.On("hole", sp.Eq(u(x, y), exact))]
    return case(train.Problem([laplacian(u(x, y))], conditions, {(x, y): shape}), exact, figure)


def plate():
    return holed(train.Box((-1, -1), (1, 1), name="edge") - train.Ball((0, 0), 0.3, name="hole"), 1e-6)


def mesh():
    return holed(train.Mesh(Path(__file__).parents[1] / "examples/plate.msh"), 1e-3)


def l_shape():
    shape = train.Box((-1, -1), (1, 1), name="wall") - train.Box((0, -1), (1, 0), name="wall")
    angle = sp.atan2(-(x + y), y - x) + 3 * sp.pi / 4  # from 0 to 3π/2, with its cut outside the shape
    exact = (x**2 + y**2) ** sp.Rational(1, 3) * sp.sin(2 * angle / 3)
    problem = train.Problem([laplacian(u(x, y))], [train.On("wall", sp.Eq(u(x, y), exact))], {(x, y): shape})
    return case(problem, exact, 1e-3)


def cooled_ball():
    field = u(x, y, z)
    outward = sum(n * field.diff(coordinate) for n, coordinate in zip(train.normal(x, y, z), field.args, strict=True))
    domain = {(x, y, z): train.Ball((0, 0, 0), 1, name="surface")}
    problem = train.Problem([laplacian(field) + 1], [train.On("surface", outward + field)], domain)
    return case(problem, 1 / 2 - (x**2 + y**2 + z**2) / 6, 1e-6)


def two_materials():
    k = sp.Piecewise((1.38, x < 0.5), (400, True))
    conditions = [sp.Eq(u(0), 293.15), sp.Eq(400 * u(x).diff(x).subs(x, 1), 200)]
    rise = sp.Piecewise((200 * x / 1.38, x < 0.5), (100 / 1.38 + (x - 0.5) / 2, True))
    return case(train.Problem([(k * u(x).diff(x)).diff(x)], conditions, {x: (0, 1)}), 293.15 + rise, 1e-6, 293.15)


def point_load():
    slope, moment, shear = (u(x).diff(x, order) for order in (1, 2, 3))
    conditions = [u(0), slope.subs(x, 0), moment.subs(x, 4), shear.subs(x, 4)]
    problem = train.Problem([sp.Eq(1.68e6 * u(x).diff(x, 4), 5000 * sp.DiracDelta(x - 2))], conditions, {x: (0, 4)})
    return case(problem, 5000 / 1.68e6 / 6 * sp.Piecewise((x**2 * (6 - x), x < 2), (4 * (3 * x - 2), True)), 1e-6)


def volterra():
    equation = sp.Eq(u(t).diff(t) + 2 * u(t) + 5 * sp.Integral(u(s), (s, 0, t)), 1)
    return case(train.Problem([equation], [u(0)], {t: (0, 5)}), sp.exp(-t) * sp.sin(2 * t) / 2, 1e-6)


def square_well():
    conditions = [u(0), u(1), sp.Eq(sp.Integral(u(x) ** 2, (x, 0, 1)), 1)]
    problem = train.Problem([sp.Eq(-u(x).diff(x, 2) / 2, E * u(x))], conditions, {x: (0, 1)}, unknowns={E: 4})
    return Case(problem, None, 1e-8, measure=lambda solution: abs(solution.unknowns["E"] - np.pi**2 / 2))


def delay():
    equation = sp.Eq(u(t).diff(t), -sp.Piecewise((1, t < 1), (u(t - 1), True)))
    exact = sum((-1) ** n * sp.Max(t - n + 1, 0) ** n / sp.factorial(n) for n in range(1, 5)) + 1
    return case(train.Problem([equation], [sp.Eq(u(0), 1)], {t: (0, 4)}), exact, 1e-5)


SHAPES = {
    make.__name__: make
    for make in (plate, l_shape, cooled_ball, mesh, two_materials, point_load, volterra, square_well, delay)
}
