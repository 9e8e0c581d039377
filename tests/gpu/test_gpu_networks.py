"""Networks that run inside simulations, on the stand-in drivers against JAX, and compiled for every GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import export, runtime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*IREE's kernels")]

NETWORKS = {
    "pointwise": (lambda example: example("own_kernel/model").Reaction(), (1,), 13),
    "eddy stress": (lambda example: example("real_networks").eddy_stress(), (27,), 1372),
    "convection": (lambda example: example("real_networks").convection(), (61,), 16),
    "column RNN": (lambda example: example("column_rnn/model").net, (60, 10), 9),
    "Lorenz-96": (lambda example: example("real_networks").ReluNetwork((1, 16, 16, 1)), (1,), 8),
}
IN_CI = ("pointwise", "column RNN")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in IN_CI)) for name in NETWORKS]
)
def test_a_network_and_its_derivatives(name, example, build, stand_in, request):
    if name in IN_CI:
        request.getfixturevalue("few_tiles")
    make, shape, rows = NETWORKS[name]
    model, x = make(example), np.random.default_rng(0).normal(size=(rows, *shape)).astype("float32")
    derivatives = name in ("pointwise", "eddy stress")
    path = build(export.inference(model, {"x": export.rows(*shape)}, derivatives=derivatives), targets=["cuda", "hip"])
    for device in ("cuda", "hip"):
        net = runtime.load(path, device=device)
        np.testing.assert_allclose(net(x), model(jnp.asarray(x)), atol=1e-5)
        if derivatives:
            np.testing.assert_allclose(net.jacobian(x), jax.vmap(jax.jacobian(model))(x), atol=1e-5)
