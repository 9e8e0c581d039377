"""What `sooner.py` runs in each new process: the function named by the first argument. It prints the result as JSON.

`first_steps` and `for_cuda` also run on an earlier commit, so they keep to calls that every commit has.
"""

import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import sympy as sp

from pinnion import train

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


def cpu_seconds():
    """Since this process began, with its children's, whether they have ended or not."""
    import psutil

    return sum(os.times()[:4]) + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def poisson(constant=2, width=1):
    x, y = sp.symbols("x y")
    u, source = sp.Function("u"), constant * sp.pi**2 * sp.sin(sp.pi * x) * sp.sin(sp.pi * y)
    return train.Problem(
        equations=[sp.Eq(-u(x, y).diff(x, 2) - u(x, y).diff(y, 2), source)],
        conditions=[sp.Eq(u(0, y), 0), sp.Eq(u(width, y), 0), sp.Eq(u(x, 0), 0), sp.Eq(u(x, 1), 0)],
        domain={x: (0, width), y: (0, 1)},
    )


def relative(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def case(name):
    """A function that makes the problem, and one that gives a solution's error."""
    random = np.random.default_rng(0)
    if name == "poisson":
        points = random.random((10_000, 2)).T
        return poisson, lambda u: relative(u(*points), np.sin(np.pi * points).prod(0))
    import lotka_volterra

    ts = random.uniform(0, 3, 10_000)
    return lambda: lotka_volterra.problem, lambda u: relative(u(ts), lotka_volterra.exact(ts))


def first_step(constant, width):
    started, steps = cpu_seconds(), []

    def note(step, losses):
        steps.append((cpu_seconds(), losses["loss"]))

    train.solve(poisson(constant, width), steps=1, every=1, callback=note)
    ended, loss = steps[0]
    if not np.isfinite(loss):
        raise SystemExit(f"The first step's loss is {loss}.")
    return {"from process": ended, "from problem": ended - started}


def first_steps(*problems):
    return [first_step(*problem) for problem in problems]


def for_cuda():
    from pinnion import export

    problem, started = poisson(), cpu_seconds()
    with tempfile.TemporaryDirectory() as folder:
        export.build(train.program(problem), Path(folder, "poisson"), targets=["cuda"])
        return cpu_seconds() - started


def solve(name, tolerance=None):
    make, error_of = case(name)
    started = time.monotonic()
    solution = train.solve(make(), tolerance=tolerance)
    times = {"started": started, "ended": time.monotonic(), "training": solution.seconds}
    return times | {"steps": solution.steps, "error": error_of(solution)}


def elements():
    """Ever finer solvers of Poisson's equation. Quadrilaterals reach an error sooner than triangles."""
    import skfem
    from skfem.models.poisson import laplace

    source = skfem.LinearForm(lambda v, w: 2 * np.pi**2 * np.sin(np.pi * w.x).prod(0) * v)

    def on(edges):
        basis = skfem.Basis(skfem.MeshQuad.init_tensor(edges, edges), skfem.ElementQuadP(4), intorder=8)
        u = skfem.solve(*skfem.condense(laplace.assemble(basis), source.assemble(basis), D=basis.get_dofs()))
        return lambda *points: basis.interpolator(u)(np.array(points))

    for cells in range(4, 65, 2):
        yield f"scikit-fem, {cells} by {cells} quartic elements", lambda cells=cells: on(np.linspace(0, 1, cells + 1))


def runge_kutta():
    """Ever finer solvers of Lotka and Volterra's equations."""
    from lotka_volterra import RATES, f
    from scipy.integrate import solve_ivp

    def within(tolerance):
        options = {"dense_output": True, "rtol": tolerance, "atol": tolerance}
        found = solve_ivp(lambda t, u: f(u, t, **RATES), (0, 3), [1, 1], "DOP853", **options)
        return lambda ts: found.sol(ts).T

    for digits in range(4, 13):
        yield f"SciPy's DOP853, tolerances of 1e-{digits}", lambda digits=digits: within(10.0**-digits)


def classical(name, goal):
    """The coarsest solver whose error is within `goal`."""
    error_of = case(name)[1]
    for method, solver in elements() if name == "poisson" else runge_kutta():
        started = time.monotonic()
        u = solver()
        seconds = time.monotonic() - started
        if (error := error_of(u)) <= goal:
            return {"method": method, "seconds": seconds, "error": error}
    raise SystemExit(f"{method} did not reach {goal:.1e}.")


if __name__ == "__main__":
    if sys.argv[1] == "first_steps":
        warnings.simplefilter("ignore", UserWarning)  # that one step leaves a large error
    warnings.filterwarnings("error", ".*pinnion's kernels failed")
    print(json.dumps(globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))))
