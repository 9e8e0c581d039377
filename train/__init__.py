"""Physics-informed networks: from a differential equation to a program that IREE compiles and the runtime trains."""

from pinnion.runtime.support import garbage as _garbage

with _garbage.importing():
    from ._geometry.meshes import Mesh
    from ._geometry.points import Adaptive, Grid, Random, Sobol
    from ._geometry.primitives import Ball, Box, Polygon
    from ._networks.networks import MLP
    from ._optimisers.gauss_newton import GaussNewton
    from ._optimisers.lbfgs import LBFGS
    from ._problems.coefficients import Table
    from ._problems.domain import On, inside, normal
    from ._problems.given import Observed, Residual
    from ._problems.ode import ODE
    from ._problems.problem import Problem
    from ._solving.program import program
    from ._solving.solution import Solution
    from ._solving.solve import solve

__all__ = [
    "LBFGS",
    "MLP",
    "ODE",
    "Adaptive",
    "Ball",
    "Box",
    "GaussNewton",
    "Grid",
    "Mesh",
    "Observed",
    "On",
    "Polygon",
    "Problem",
    "Random",
    "Residual",
    "Sobol",
    "Solution",
    "Table",
    "inside",
    "normal",
    "program",
    "solve",
]
