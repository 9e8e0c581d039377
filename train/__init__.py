"""Physics-informed networks: from a differential equation to a program that IREE compiles and the runtime trains."""

from ._geometry.points import Adaptive, Grid, Random, Sobol
from ._networks.networks import MLP
from ._optimisers.gauss_newton import GaussNewton
from ._optimisers.lbfgs import LBFGS
from ._problems.coefficients import Table
from ._problems.ode import ODE
from ._problems.problem import Observed, Problem, Residual
from ._solving.program import program
from ._solving.solution import Solution
from ._solving.solve import solve

__all__ = [
    "LBFGS",
    "MLP",
    "ODE",
    "Adaptive",
    "GaussNewton",
    "Grid",
    "Observed",
    "Problem",
    "Random",
    "Residual",
    "Sobol",
    "Solution",
    "Table",
    "program",
    "solve",
]
