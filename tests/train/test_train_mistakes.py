"""Mistakes in a problem are caught by name, before anything is compiled."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp
from flax import nnx

from pinnion import train
from pinnion.runtime import PinnionError

x, t, k = sp.symbols("x t k")
u = sp.Function("u")
HEAT = sp.Eq(u(x, t).diff(t), u(x, t).diff(x, 2))
BOX = {x: (0, 1), t: (0, 2)}
XS = np.linspace(0, 1, 5)


def heat(*conditions, equation=HEAT, domain=BOX, **more):
    return train.Problem([equation], [sp.Eq(u(x, 0), x), *conditions], domain, **more)


def observed(points, values):
    return heat(observations=[train.Observed(u(x, t), points, values)])


def function(fn, points=((0.5, 1.0),), **more):
    return heat(train.Residual("wall", fn, points, **more))


def decay(f=lambda u, t: -u, u0=(1.0, 2.0), span=(0, 1), **more):
    return train.ODE(f, u0, span, **more)


MISTAKES = {
    "condition_2 uses the symbol k, which is in no domain": lambda: heat(sp.Eq(u(0, t), k)),
    "equation uses the symbol t, which is in no domain": lambda: heat(domain={x: (0, 1)}),
    r"condition_2 is just True.*diff\(x\)\.subs\(x, 1\)": lambda: heat(sp.Eq(u(1, t).diff(x), 0)),
    r"condition_2 is just False.*sp\.Eq\(a, b\), not a == b": lambda: heat(u(1, t) == 0),
    r"condition_2, .* holds no field.*\.subs": lambda: heat(sp.Eq(u(1, t).diff(x), sp.sin(t))),
    "condition_2 holds no field once": lambda: heat(sp.Derivative(u(1, t), x)),
    r"condition_2 \(u\(3, t\) = 0\) is outside the domain: it has x = 3": lambda: heat(sp.Eq(u(3, t), 0)),
    "outside the domain: it has t = -1": lambda: heat(equation=u(x, t).diff(t) - u(x, t - 1)),
    "condition_2 must be one scalar sp.Eq": lambda: heat(u(0, t) > 0),
    "has 1 arguments, but u has 2": lambda: heat(sp.Eq(u(0), 0)),
    "depends on more than the coordinates": lambda: heat(sp.Eq(u(k, t), 0), unknowns={k: 0.5}),
    r"interval of t, \(2, 0\), is reversed": lambda: heat(domain={x: (0, 1), t: (2, 0)}),
    r"interval of x, \(1, 1\), is empty": lambda: heat(domain={x: (1, 1), t: (0, 2)}),
    "NaN or infinity in the interval of x": lambda: heat(domain={x: (0, np.inf), t: (0, 2)}),
    "needs a domain": lambda: train.Problem([HEAT]),
    "needs at least one equation": lambda: train.Problem([], [], BOX),
    "unknown k is in no equation": lambda: heat(unknowns={k: 1.0}),
    "name 'x' is already taken": lambda: heat(unknowns={x: 1.0}),
    "name 'loss' is already taken": lambda: train.Problem({"loss": HEAT}, [], BOX),
    r"observation has 4 values, but its x has shape \(5,\)": lambda: observed({x: XS, t: 1}, XS[:4]),
    r"NaN or infinity in the values of observation, first at index \[1\]": lambda: observed(
        {x: XS[:2], t: 1}, [0, np.nan]
    ),
    r"shape \(5, 1\), which would broadcast": lambda: observed({x: XS, t: 1}, XS[:, None]),
    "observation has no points": lambda: observed({x: [], t: []}, []),
    "does not say at which t": lambda: observed({x: XS}, XS),
    "observation is outside the domain": lambda: observed({x: XS + 1, t: 1}, XS),
    "wall has no points": lambda: function(lambda u, p, d: u(p), np.zeros((0, 2))),
    r"points of wall have shape \(2, 5\)": lambda: function(lambda u, p, d: u(p), [XS, XS]),
    "wall has 1 points, but its data": lambda: function(lambda u, p, d: u(p), data=XS),
    r"wall returns shape \(2, 2\).*broadcasts": lambda: function(
        lambda u, p, d: jax.grad(u)(p) - d, data=np.ones((1, 2, 1))
    ),
    "Tracing failed at .*test_train_mistakes": lambda: function(lambda u, p, d: np.sin(u(p))),
    r"f returns shape \(2, 1\), but u0 has shape \(2,\)": lambda: decay(lambda u, t: u[:, None]),
    "u0 is real": lambda: decay(lambda u, t: 1j * u),
    "f does not take rate": lambda: decay(unknowns={"rate": 1}),
    r"interval of t, \(1, 0\), is reversed": lambda: decay(span=(1, 0)),
    r"5 times and this u0 need \(5, 2\)": lambda: decay(observations=(XS, np.ones((2, 5)))),
    "no points. Ask for at least one": lambda: train.Sobol(0),
    "step of a Grid must be positive": lambda: train.Grid(0),
    "Take a larger step": lambda: train.program(heat(), points=train.Grid(1e-6)),
    "width of an MLP": lambda: train.MLP(0, 2),
    "`periodic` names k": lambda: train.program(heat(), network=train.MLP(periodic=[k])),
    "needs a complex problem": lambda: train.program(heat(), network=train.MLP(complex_weights=True)),
    "needs 1 real outputs": lambda: train.program(heat(), network=nnx.Linear(2, 3, rngs=nnx.Rngs(0))),
    "computes in float32": lambda: train.program(heat(), network=nnx.Linear(2, 1, dtype="float32", rngs=nnx.Rngs(0))),
    "An optimiser must be": lambda: train.program(heat(), optimizer="adam"),
    "each optimiser but the last": lambda: train.program(heat(), optimizer=[optax.adam(1), train.GaussNewton()]),
    "the terms are equation, condition": lambda: train.program(heat(), weights={"pde": 2}),
    "'float32' or 'float64'": lambda: train.program(heat(), dtype="float16"),
    "function that JAX does not have": lambda: train.solve(heat(sp.Eq(u(0, t), sp.besselk(0, t + 1)))),
    r"needs at least .*B of memory.*optax\.adam": lambda: train.program(
        heat(), network=train.MLP(512, 3), points=train.Sobol(2**17)
    ),
    "`seconds` must be a positive": lambda: train.solve(heat(), seconds=0),
    "no option 'optimiser'": lambda: train.solve(heat(), optimiser=optax.adam(1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(PinnionError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu, lambda z: jnp.maximum(z, 0)])
def test_relu_is_warned_of_under_second_derivatives_only(activation):
    with pytest.warns(UserWarning, match="ReLU"):
        train.program(heat(), network=train.MLP(activation=activation))
    with warnings.catch_warnings(action="error"):
        train.program(decay(), network=train.MLP(activation=activation))


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.softplus, jax.nn.gelu, lambda z: jax.nn.relu(z) ** 3])
def test_a_curved_activation_is_not_warned_of(activation):
    with warnings.catch_warnings(action="error"):
        train.program(heat(), network=train.MLP(activation=activation))


def test_conditions_are_printed_as_understood():
    robin_gone_wrong = sp.Eq(u(1, t).diff(x) + 2 * u(1, t), 3)
    assert str(heat(robin_gone_wrong)).splitlines()[1:] == [
        "condition_1: u(x, 0) = x  for 0 <= x <= 1, t = 0",
        "condition_2: 2*u(1, t) = 3  for x = 1, 0 <= t <= 2",
    ]


def test_gauss_newton_states_its_memory():
    (note,) = train.program(heat()).metadata["notes"]
    assert "MB of memory" in note
    with pytest.raises(PinnionError, match="may use 1 MB"):
        train.program(heat(), optimizer=train.GaussNewton(memory=1e6))
