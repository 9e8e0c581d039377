"""Problems on shapes, and with integrals, loads, interfaces and delays. Each has its exact solution."""

from pathlib import Path

import numpy as np
import sympy as sp

from pinnion import train

x, y, z, t, s, E = sp.symbols("x y z t s E")
u = sp.Function("u")


def laplacian(field):
    return sum(field.diff(coordinate, 2) for coordinate in field.args)


def holed(shape):
    r2 = x**2 + y**2
    exact = sp.log(r2 / 0.09) / 2 + x * (1 - 0.09 / r2)
    conditions = [train.On("edge", sp.Eq(u(x, y), exact)), train.On("hole", sp.Eq(u(x, y), exact))]
    return train.Problem([laplacian(u(x, y))], conditions, {(x, y): shape}), exact


def plate():
    return holed(train.Box((-1, -1), (1, 1), name="edge") - train.Ball((0, 0), 0.3, name="hole"))


def mesh():
    return holed(train.Mesh(Path(__file__).parents[1] / "examples/plate.msh"))


def l_shape():
    shape = train.Box((-1, -1), (1, 1), name="wall") - train.Box((0, -1), (1, 0), name="wall")
    angle = sp.atan2(-(x + y), y - x) + 3 * sp.pi / 4  # from 0 to 3π/2, with its cut outside the shape
    exact = (x**2 + y**2) ** sp.Rational(1, 3) * sp.sin(2 * angle / 3)
    return train.Problem([laplacian(u(x, y))], [train.On("wall", sp.Eq(u(x, y), exact))], {(x, y): shape}), exact


def cooled_ball():
    field = u(x, y, z)
    outward = sum(n * field.diff(coordinate) for n, coordinate in zip(train.normal(x, y, z), field.args, strict=True))
    domain = {(x, y, z): train.Ball((0, 0, 0), 1, name="surface")}
    problem = train.Problem([laplacian(field) + 1], [train.On("surface", outward + field)], domain)
    return problem, 1 / 2 - (x**2 + y**2 + z**2) / 6


def two_materials():
    k = sp.Piecewise((1.38, x < 0.5), (400, True))
    conditions = [sp.Eq(u(0), 293.15), sp.Eq(400 * u(x).diff(x).subs(x, 1), 200)]
    rise = sp.Piecewise((200 * x / 1.38, x < 0.5), (100 / 1.38 + (x - 0.5) / 2, True))
    return train.Problem([(k * u(x).diff(x)).diff(x)], conditions, {x: (0, 1)}), 293.15 + rise


def point_load():
    slope, moment, shear = (u(x).diff(x, order) for order in (1, 2, 3))
    conditions = [u(0), slope.subs(x, 0), moment.subs(x, 4), shear.subs(x, 4)]
    problem = train.Problem([sp.Eq(1.68e6 * u(x).diff(x, 4), 5000 * sp.DiracDelta(x - 2))], conditions, {x: (0, 4)})
    return problem, 5000 / 1.68e6 / 6 * sp.Piecewise((x**2 * (6 - x), x < 2), (4 * (3 * x - 2), True))


def volterra():
    equation = sp.Eq(u(t).diff(t) + 2 * u(t) + 5 * sp.Integral(u(s), (s, 0, t)), 1)
    return train.Problem([equation], [u(0)], {t: (0, 5)}), sp.exp(-t) * sp.sin(2 * t) / 2


def square_well():
    conditions = [u(0), u(1), sp.Eq(sp.Integral(u(x) ** 2, (x, 0, 1)), 1)]
    problem = train.Problem([sp.Eq(-u(x).diff(x, 2) / 2, E * u(x))], conditions, {x: (0, 1)}, unknowns={E: 4})
    return problem, sp.sqrt(2) * sp.sin(sp.pi * x)


def delay():
    equation = sp.Eq(u(t).diff(t), -sp.Piecewise((1, t < 1), (u(t - 1), True)))
    exact = sum((-1) ** n * sp.Max(t - n + 1, 0) ** n / sp.factorial(n) for n in range(1, 5)) + 1
    return train.Problem([equation], [sp.Eq(u(0), 1)], {t: (0, 4)}), exact


def true_error(solution, problem, exact, offset=0):
    """Relative L2, on points that training never saw, after taking away `offset`. An eigenfunction has either sign."""
    points = problem.values().uniform(np.random.default_rng(7), 20_000).T
    found, expected = solution(*points) - offset, sp.lambdify(sp.symbols(problem.coordinates), exact - offset)(*points)
    found *= np.sign(found @ expected) if problem.unknowns else 1
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
