"""A tight tolerance, which a correction meets, against exact solutions."""

import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import runtime, train
from support.solving import XS, YS, error, quietly

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("few_tiles")
def test_a_nonlinear_ode_keeps_its_digits_in_its_derivative_and_its_artifact(tmp_path):
    solution = quietly(
        train.ODE(lambda y, t: y * jnp.cos(t) - y * y * jnp.exp(-jnp.sin(t)), 1.0, (0, 3)), tolerance=1e-11
    )
    ts, exact = 3 * XS, np.exp(np.sin(3 * XS)) / (1 + 3 * XS)
    assert (solution.tried, solution.reason) == (("a correction",), "converged")
    assert error(solution(ts), exact) < 1e-11
    assert abs(solution(0.0) - 1) < 1e-14
    assert error(solution.derivative("t")(ts), exact * (np.cos(ts) - 1 / (1 + ts))) < 1e-10
    net = runtime.load(solution.build(tmp_path / "net", targets=["cpu:host"]))
    assert error(net(ts[:, None]), exact) < 1e-11
    net.fit(5)
    assert error(net(ts[:, None]), exact) < 1e-11


def test_poisson(example):
    case = example("poisson")
    solution = quietly(case.problem, tolerance=1e-11)
    assert solution.error / 10 < error(solution(XS, YS), case.exact(XS, YS)) < min(1e-11, 10 * solution.error)
