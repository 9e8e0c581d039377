"""Problems that one network gets wrong, each with an answer found another way. `hard.py` solves them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import sympy as sp
from scipy.integrate import solve_bvp, solve_ivp
from scipy.optimize import brentq
from scipy.special import erf

from pinnion import train

x, y, t = sp.symbols("x y t")
u = sp.Function("u")
U = u(x, t)


class Case(NamedTuple):
    problem: Any
    truth: Callable[[], Any] | None  # gives the coordinates, and the values there with a column for each field
    figure: float | None  # the error to reach; None where a warning will do
    offset: float = 0.0  # taken from the field before it is judged
    measure: Callable[[Any], float] | None = None  # of a solution: the error that is judged, if not that of its fields


def errors(case, solution):
    """The worst field's true error: as `solution.error` defines it, and as the case is judged."""
    if case.measure:
        return [case.measure(solution)] * 2
    points, expected = case.truth()
    found = solution(*points)
    found = np.stack(list(found.values()), -1) if isinstance(found, dict) else found
    expected = expected.reshape(len(points[0]), -1)
    misfit = np.linalg.norm(found.reshape(expected.shape) - expected, axis=0)
    return [float(np.max(misfit / np.linalg.norm(expected - offset, axis=0))) for offset in (0, case.offset)]


def scattered(exact, *intervals):
    points = np.random.default_rng(0).uniform(*np.transpose(intervals), (20_000, len(intervals))).T
    return lambda: (points, exact(*points))


def integrated(f, u0, end, method="DOP853", kept=slice(None)):
    @functools.cache
    def truth():
        ts = np.linspace(0, end, 20_001)
        return [ts], solve_ivp(lambda t, u: f(u, t), (0, end), u0, method, ts, rtol=1e-12, atol=1e-22).y[kept].T

    return truth


def ode(f, u0, end, figure, method="DOP853"):
    return Case(train.ODE(f, u0, (0, end)), integrated(f, np.atleast_1d(u0), end, method), figure)


def periodic(low, high, order):
    return [sp.Eq(*(U.diff(x, n).subs(x, end) for end in (low, high))) for n in range(order)]


def spectral(symbol, nonlinear, start, low, high, end, modes, steps):
    """u_t = symbol(k) u + nonlinear(u, k) for Fourier modes, by Runge-Kutta with an integrating factor."""
    xs, k = np.linspace(low, high, modes, endpoint=False), 2 * np.pi * np.fft.rfftfreq(modes, (high - low) / modes)
    h, now, kept = end / steps, np.fft.rfft(start(xs)), [start(xs)]
    half = np.exp(h / 2 * symbol(k))

    def slope(modes):
        return h * nonlinear(np.fft.irfft(modes), k)

    for step in range(1, steps + 1):
        a = slope(now)
        b = slope(half * (now + a / 2))
        c = slope(half * now + b / 2)
        now = half**2 * (now + a / 6) + half * (b + c) / 3 + slope(half**2 * now + half * c) / 6
        kept += [np.fft.irfft(now)] * (step % (steps // 100) == 0)
    every = modes // 512
    points = np.meshgrid(xs[::every], np.linspace(0, end, 101))
    return [axis.ravel() for axis in points], np.array(kept)[:, ::every].ravel()


@functools.cache
def allen_cahn_reference(refined=1):
    def reaction(u, k):
        return np.fft.rfft(-5 * u**3)

    def start(xs):
        return xs**2 * np.cos(np.pi * xs)

    return spectral(lambda k: 5 - 1e-4 * k**2, reaction, start, -1, 1, 1, 16384 * refined, 500 * refined)


@functools.cache
def korteweg_de_vries_reference(refined=1):
    def start(xs):
        return np.cos(np.pi * xs)

    return spectral(lambda k: 0.0025j * k**3, _advection, start, -1, 1, 1, 512 * refined, 10_000 * refined)


def _advection(u, k):
    return -0.5j * k * np.fft.rfft(u**2)


def growth(start, end, as_ode):
    def exact(ts):
        return 1 / (1 + (1 / start - 1) * np.exp(-ts))

    if as_ode:
        return Case(train.ODE(lambda n, t: n * (1 - n), start, (0, end)), scattered(exact, (0, end)), 1e-6)
    problem = train.Problem([u(t).diff(t) - u(t) * (1 - u(t))], [u(0) - start], {t: (0, end)})
    return Case(problem, scattered(exact, (0, end)), 1e-6)


def epidemic(u, t):
    caught = 0.5 * u[0] * u[1] / 7.9e6
    return [-caught, caught - 0.33 * u[1], 0.33 * u[1]]


def lotka_volterra(u, t):
    return [1.5 * u[0] - u[0] * u[1], u[0] * u[1] - 3 * u[1]]


def robertson(u, t):
    back, onward = 1e4 * u[1] * u[2] - 0.04 * u[0], 3e7 * u[1] ** 2
    return [back, -back - onward, onward]


def forced_oscillator():
    def f(u, t):
        return [u[1], 0.53 * np.cos(t) - 0.2 * (u[0] ** 2 - 1) * u[1] + u[0] - u[0] ** 3]

    w = u(t)
    equation = sp.Eq(w.diff(t, 2) + 0.2 * (w**2 - 1) * w.diff(t) - w + w**3, 0.53 * sp.cos(t))
    problem = train.Problem([equation], [u(0) - 0.1, w.diff(t).subs(t, 0) + 0.2], {t: (0, 50)})
    return Case(problem, integrated(f, [0.1, -0.2], 50, kept=slice(1)), 1e-3)


def fast_bloch(rho, t):
    a, b, c, d = rho
    population, coherence = 100j * (c - d) + b, -c / 2 - 100j * (b - a)
    return [population, -population, coherence, coherence.conj()]


def convection():
    conditions = [U.subs(t, 0) - sp.sin(x), *periodic(0, 2 * sp.pi, 1)]
    problem = train.Problem([U.diff(t) + 80 * U.diff(x)], conditions, {x: (0, 2 * sp.pi), t: (0, 1)})
    return Case(problem, scattered(lambda xs, ts: np.sin(xs - 80 * ts), (0, 2 * np.pi), (0, 1)), 1e-4)


def allen_cahn():
    equation = sp.Eq(U.diff(t), 1e-4 * U.diff(x, 2) + 5 * U - 5 * U**3)
    conditions = [u(x, 0) - x**2 * sp.cos(sp.pi * x), *periodic(-1, 1, 2)]
    return Case(train.Problem([equation], conditions, {x: (-1, 1), t: (0, 1)}), allen_cahn_reference, 1e-3)


def korteweg_de_vries():
    equation = U.diff(t) + U * U.diff(x) + 0.0025 * U.diff(x, 3)
    conditions = [u(x, 0) - sp.cos(sp.pi * x), *periodic(-1, 1, 3)]
    return Case(train.Problem([equation], conditions, {x: (-1, 1), t: (0, 1)}), korteweg_de_vries_reference, 1e-4)


def battery():
    diffusivity, radius, flux = 1e-14, 8.5e-6, 1.5e-5

    def exact(rs, ts):
        """Crank's series for a sphere with a constant flux through its surface."""
        roots = np.array([brentq(lambda a: np.tan(a) - a, n * np.pi, (n + 0.4999) * np.pi) for n in range(1, 400)])
        z, time = rs / radius, diffusivity * ts / radius**2
        modes = np.sinc(np.outer(z, roots) / np.pi) * np.exp(-np.outer(time, roots**2)) / (roots * np.sin(roots))
        return 25_000 + flux * radius / diffusivity * (3 * time + z**2 / 2 - 0.3 - 2 * modes.sum(1))

    slope = U.diff(x)
    equation = sp.Eq(U.diff(t), diffusivity * (x**2 * slope).diff(x) / x**2)
    conditions = [u(x, 0) - 25_000, slope.subs(x, 0), diffusivity * slope.subs(x, radius) - flux]
    problem = train.Problem([equation], conditions, {x: (0, radius), t: (0, 3600)})
    return Case(problem, scattered(exact, (0, radius), (0, 3600)), 1e-3, 25_000)


def drained_layer():
    conditions = [u(x, 0) - 1, u(0, t), U.diff(x).subs(x, 10)]
    problem = train.Problem([U.diff(t) - 0.0486 * U.diff(x, 2)], conditions, {x: (0, 10), t: (0, 1)})
    return Case(problem, scattered(lambda zs, ts: erf(zs / np.sqrt(0.1944 * ts)), (0, 10), (0.02, 1)), 1e-3)


def boundary_value(f, ends, guess, xs):
    @functools.cache
    def truth():
        found = solve_bvp(f, ends, xs, guess(xs), tol=1e-9, max_nodes=200_000)
        assert found.success
        return [places := np.linspace(xs[0], xs[-1], 20_001)], found.sol(places)[0]

    return truth


def blasius(length, figure):
    f, slope = u(x), u(x).diff(x)
    conditions = [u(0), slope.subs(x, 0), slope.subs(x, length) - 1]
    truth = boundary_value(
        lambda _, f: [f[1], f[2], -f[0] * f[2] / 2],
        lambda a, b: [a[0], a[1], b[1] - 1],
        lambda xs: [xs, np.tanh(xs), np.exp(-xs)],
        np.linspace(0, length, 500),
    )
    return Case(train.Problem([f.diff(x, 3) + f * f.diff(x, 2) / 2], conditions, {x: (0, length)}), truth, figure)


def far_guess():
    def exact(ts):
        return 1 / (1e-3 + 2.564e-15 * 7.8e8 * ts)

    def f(d, t, a):
        return -2.564e-15 * a * d**2

    ts = np.linspace(0, 2000, 21)
    problem = train.ODE(f, 1000.0, (0, 2000), unknowns={"a": 1.0}, observations=(ts, exact(ts)))
    return Case(problem, scattered(exact, (0, 2000)), None)


def unscaled_well():
    energy = sp.Symbol("E")
    problem = train.Problem([u(x).diff(x, 2) / 2 + energy * u(x)], [u(0), u(1)], {x: (0, 1)}, unknowns={energy: 4.0})
    return Case(problem, None, None)


def no_conditions():
    return Case(train.Problem([u(x).diff(x, 2) + sp.pi**2 * sp.sin(sp.pi * x)], [], {x: (0, 1)}), None, None)


# From users' reports to DeepXDE and NeuralPDE.jl.
REPORTED = {
    "growth": lambda: growth(0.01, 10, True),
    "growth_long": lambda: growth(1e-6, 25, True),
    "growth_sympy": lambda: growth(0.01, 10, False),
    "growth_long_sympy": lambda: growth(1e-6, 25, False),
    "epidemic": lambda: ode(epidemic, [7.9e6 - 10, 10, 0], 150, 1e-6),
    "lotka_volterra_long": lambda: ode(lotka_volterra, [1.0, 1.0], 30, 1e-6),
    "robertson": lambda: ode(robertson, [1.0, 0, 0], 40, 1e-5, "Radau"),
    "robertson_long": lambda: ode(robertson, [1.0, 0, 0], 1e5, 1e-5, "Radau"),
    "forced_oscillator": forced_oscillator,
    "fast_bloch": lambda: ode(fast_bloch, np.array([1, 0, 0, 0], complex), 7, 1e-4),
    "convection": convection,
    "allen_cahn": allen_cahn,
    "korteweg_de_vries": korteweg_de_vries,
    "battery": battery,
    "drained_layer": drained_layer,
    "blasius": lambda: blasius(10, 1e-6),
    "blasius_far": lambda: blasius(100, None),
    "far_guess": far_guess,
    "unscaled_well": unscaled_well,
    "no_conditions": no_conditions,
}


def van_der_pol(u, t):
    return [u[1], 100 * (1 - u[0] ** 2) * u[1] - u[0]]


def lorenz(u, t):
    return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]]


def kepler(u, t):
    pull = -((u[0] ** 2 + u[1] ** 2) ** -1.5)
    return [u[2], u[3], pull * u[0], pull * u[1]]


def oregonator(u, t):
    return [
        77.27 * (u[1] + u[0] * (1 - 8.375e-6 * u[0] - u[1])),
        (u[2] - (1 + u[0]) * u[1]) / 77.27,
        0.161 * (u[0] - u[2]),
    ]


def switched_circuit():
    def exact(ts):
        return np.where(ts < 1, 1 - np.exp(-5 * ts), (1 - np.exp(-5)) * np.exp(-5 * (ts - 1)))

    return Case(train.ODE(lambda q, t: 5 * (jnp.where(t < 1, 1, 0) - q), 0.0, (0, 3)), scattered(exact, (0, 3)), 1e-5)


def string():
    def exact(xs, ts):
        return np.sin(np.pi * xs) * np.cos(2 * np.pi * ts) + np.sin(3 * np.pi * xs) * np.cos(6 * np.pi * ts) / 2

    conditions = [u(x, 0) - sp.sin(sp.pi * x) - sp.sin(3 * sp.pi * x) / 2, U.diff(t).subs(t, 0), u(0, t), u(1, t)]
    problem = train.Problem([U.diff(t, 2) - 4 * U.diff(x, 2)], conditions, {x: (0, 1), t: (0, 2)})
    return Case(problem, scattered(exact, (0, 1), (0, 2)), 1e-3)


def fisher_front():
    front = (1 + sp.exp(x / sp.sqrt(6) - 5 * t / 6)) ** -2
    conditions = [(U - front).subs(*face) for face in [(t, 0), (x, -20), (x, 80)]]
    problem = train.Problem([U.diff(t) - U.diff(x, 2) - U * (1 - U)], conditions, {x: (-20, 80), t: (0, 8)})
    return Case(problem, scattered(sp.lambdify((x, t), front), (-20, 80), (0, 8)), 1e-3)


def soliton():
    pulse = sp.exp(sp.I * (2 * x - 3 * t / 2)) / sp.cosh(x - 2 * t)
    conditions = [(U - pulse).subs(*face) for face in [(t, 0), (x, -6), (x, 12)]]
    equation = sp.I * U.diff(t) + U.diff(x, 2) / 2 + abs(U) ** 2 * U
    problem = train.Problem([equation], conditions, {x: (-6, 12), t: (0, 3)})
    return Case(problem, scattered(sp.lambdify((x, t), pulse), (-6, 12), (0, 3)), 1e-3)


def boundary_layer():
    problem = train.Problem([u(x).diff(x) - u(x).diff(x, 2) / 500 - 1], [u(0), u(1)], {x: (0, 1)})
    return Case(problem, scattered(lambda xs: xs - np.exp(500 * (xs - 1)), (0, 1)), 1e-5)


def helmholtz():
    mode, w = sp.sin(sp.pi * x) * sp.sin(4 * sp.pi * y), u(x, y)
    equation = w.diff(x, 2) + w.diff(y, 2) + w - (1 - 17 * sp.pi**2) * mode
    problem = train.Problem([equation], [u(-1, y), u(1, y), u(x, -1), u(x, 1)], {x: (-1, 1), y: (-1, 1)})
    return Case(problem, scattered(sp.lambdify((x, y), mode), (-1, 1), (-1, 1)), 1e-3)


# Others of the same kinds.
FURTHER = {
    "van_der_pol": lambda: ode(van_der_pol, [2.0, 0], 200, 1e-4, "Radau"),
    "lorenz": lambda: ode(lorenz, [1.0, 1, 1], 20, 1e-4),
    "kepler": lambda: ode(kepler, [0.2, 0, 0, 3], 10 * np.pi, 1e-5),
    "oregonator": lambda: ode(oregonator, [1.0, 2, 3], 360, 1e-4, "Radau"),
    "switched_circuit": switched_circuit,
    "string": string,
    "fisher_front": fisher_front,
    "soliton": soliton,
    "boundary_layer": boundary_layer,
    "helmholtz": helmholtz,
}
CASES = REPORTED | FURTHER
