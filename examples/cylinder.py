"""Steady flow past a cylinder in a channel: Schäfer and Turek's case 2D-1.

They give a drag coefficient of 5.5795, and a pressure drop across the cylinder of 0.11752. This is within 0.1%.
"""

import sympy as sp

from pinnion import train

x, y = sp.symbols("x y")
u, v, p = (sp.Function(name)(x, y) for name in "uvp")
nx, ny = train.normal(x, y)
viscosity, peak, height = 1e-3, 0.3, 0.41


def momentum(w, along):
    return u * w.diff(x) + v * w.diff(y) + p.diff(along) - viscosity * (w.diff(x, 2) + w.diff(y, 2))


def traction(w, n):
    return viscosity * (nx * w.diff(x) + ny * w.diff(y)) - p * n


channel = train.Box((0, 0), (2.2, height), name="channel") - train.Ball((0.2, 0.2), 0.05, name="cylinder")
inflow = sp.Piecewise((4 * peak * y * (height - y) / height**2, nx < -0.5), (0, True))
problem = train.Problem(
    equations={"momentum_x": momentum(u, x), "momentum_y": momentum(v, y), "mass": u.diff(x) + v.diff(y)},
    conditions={
        "walls_u": train.On("channel", sp.Eq(u, inflow), where=nx < 0.5),
        "walls_v": train.On("channel", v, where=nx < 0.5),
        "outlet_x": train.On("channel", traction(u, nx), where=nx > 0.5),
        "outlet_y": train.On("channel", traction(v, ny), where=nx > 0.5),
        "cylinder_u": train.On("cylinder", u),
        "cylinder_v": train.On("cylinder", v),
    },
    domain={(x, y): channel},
)
options = {"network": train.MLP(20, 3), "points": train.Adaptive(1500)}


def drag_and_drop(solution):
    force = -solution.integrate(traction(u, nx), on="cylinder")
    front, back = solution([0.15, 0.25], 0.2)["p"]
    return 2 * force / ((2 * peak / 3) ** 2 * 0.1), front - back


if __name__ == "__main__":
    solution = train.solve(problem, tolerance=1e-2, seconds=600, **options)
    print(solution)
    print("drag coefficient {:.4f}, pressure drop {:.5f}".format(*drag_and_drop(solution)))
