"""Physics-informed networks: from a differential equation to a program that IREE compiles and the runtime trains."""

from pinnion.train._gauss_newton import GaussNewton
from pinnion.train._lbfgs import LBFGS
from pinnion.train._networks import MLP
from pinnion.train._ode import ODE
from pinnion.train._points import Adaptive, Grid, Random, Sobol
from pinnion.train._problem import Observed, Problem, Residual
from pinnion.train._program import program
from pinnion.train._solution import Solution
from pinnion.train._solve import solve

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
    "program",
    "solve",
]
