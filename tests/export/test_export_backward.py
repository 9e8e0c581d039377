"""export.training with derivatives: the weights' gradient for the host's cotangents, against jax.grad."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from pinnion import export, runtime
from pinnion.cli import main
from pinnion.export._compile import tuning
from pinnion.runtime import PinnionError
from support.legalise_compare import normal
from support.native_host import Host

WEIGHTS = {"phase": (normal(2) + 1j * normal(2, seed=1)).astype("complex64"), "w": normal(3, 2)}
INPUTS = {"x": export.rows(3), "dt": export.fixed()}
SMALL = lambda weights, x: x * weights, None, optax.sgd(0.1), {"x": export.rows()}


def mixed(weights, x, dt):
    """Its gradient at a row of zeros is NaN, and its outputs are neither in order by name nor all of one kind."""
    hidden = jnp.log(abs(x @ weights["w"]) + x[:, :1] ** 2)
    return {"wave": weights["phase"] * jnp.exp(1j * dt * hidden), "most": x.argmax(1), "heat": dt * hidden.sum(1)}


def arguments(rows):
    wave = (normal(rows, 2) + 1j * normal(rows, 2, seed=1)).astype("complex64")
    return 2 + abs(normal(rows, 3)), np.float32(0.3), wave, normal(rows)


@jax.jit
def expected(x, dt, wave, heat):
    """In the real and imaginary parts of each weight, as the flat gradient has them."""

    def weighted(flat):
        phase = jax.lax.complex(flat[0:4:2], flat[1:4:2])
        outputs = mixed({"phase": phase, "w": flat[4:].reshape(3, 2)}, x, dt)
        return (outputs["wave"] * wave).real.sum() + outputs["heat"] @ heat

    return jax.grad(weighted)(np.concatenate([WEIGHTS["phase"].view("float32"), WEIGHTS["w"].ravel()]))


def assert_near(got, want):
    assert_allclose(got, want, atol=2e-5 * abs(want).max())


@pytest.fixture(scope="module")
def no_loss(build, device, require):
    require("cc")
    program = export.training(mixed, None, optax.sgd(0.1), INPUTS, variables=WEIGHTS, derivatives=True)
    with pytest.MonkeyPatch.context() as patch:  # every tile of backward, and one of each other entry point
        tiles = tuning.tiles
        patch.setattr(tuning, "tiles", lambda kind, *rest: tiles(kind, *rest)[: None if kind == "sum" else 1])
        return build(program, targets=["cpu:host" if device == "cpu" else device.partition(":")[0], "native"])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 37, 8500])  # a short tile, several tiles, and several calls
def test_backward_is_jaxs_gradient_in_python_with_threads_and_in_c(no_loss, device, rows):
    given = arguments(rows)
    results = [runtime.load(no_loss, device=device, threads=threads).backward(*given) for threads in (1, 3)]
    for gradient, count in [*results, Host(no_loss).evaluate("backward", *given).values()]:
        assert_near(gradient, expected(*given))
        assert count == rows


@pytest.mark.slow
def test_apply_takes_it_with_no_step_and_the_checkpoint_goes_to_c(no_loss, device, tmp_path):
    net, host, given = runtime.load(no_loss, device=device), Host(no_loss), arguments(37)
    assert list(net.manifest.entries) == ["predict", "jvp", "vjp", "jacobian", "apply", "backward"]
    gradient, count = net.call("backward", *given)
    net.apply(gradient, count)
    assert_near(net.state["params/w"], WEIGHTS["w"] - 0.1 * gradient[4:].reshape(3, 2) / 37)
    assert_near(net.state["params/phase"], WEIGHTS["phase"] - 0.1 * gradient[:4].view("complex64") / 37)
    net.save(tmp_path / "one.safetensors")
    host.restore(tmp_path / "one.safetensors")
    assert host.read("training/step") == net.steps == 1

    gradient, count = net.backward(*arguments(0))
    assert count == 0 and not gradient.any()
    with pytest.raises(PinnionError, match="Step 2 is not finite"):
        net.apply(gradient + np.nan, 1)


@pytest.mark.slow
def test_what_needs_a_loss_says_so(no_loss, device, capsys):
    net = runtime.load(no_loss, device=device)
    for call in net.step, net.gradient, lambda: net.fit(1), lambda: net.history:
        with pytest.raises(PinnionError, match="no loss: train it with backward and apply"):
            call()
    assert main(["inspect", str(no_loss)]) == 0
    assert "backward" in capsys.readouterr().out
    assert main(["train", str(no_loss)]) != 0
    assert "has no loss" in capsys.readouterr().err


def test_backward_is_of_evaluation_mode_and_changes_no_state(build, device):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    loss = lambda model, x: (model(x) ** 2).mean()  # noqa: E731
    program = export.training(model, loss, optax.sgd(0.1), {"x": export.fixed(4, 2)}, derivatives=True)
    net, (x, cotangent) = runtime.load(build(program), device=device), normal(2, 4, 2)
    before = net.state
    gradient, count = net.backward(x, y_cotangent=cotangent)
    for name, array in net.state.items():
        assert_array_equal(array, before[name], name)

    model.eval()
    weights, inputs = nnx.jit(nnx.grad(lambda model, x: (model(x) * cotangent).sum(), argnums=(0, 1)))(model, x)
    assert_near(gradient, ravel_pytree(weights)[0])
    assert_near(net.vjp(x, cotangent), inputs)
    assert count == 1
    assert net.step(x)["loss"] > 0 and net.steps == 1


def test_rows_that_mix_only_in_evaluation_mode_are_refused():
    class Centred(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            return linen.Dense(1)(x if train else x - x.mean(0))

    variables, loss = Centred().init(jax.random.key(0), normal(3, 2)), lambda model, x: model(x)
    with pytest.raises(PinnionError, match="The model mixes its rows"):
        export.training(Centred(), loss, optax.sgd(0.1), {"x": export.rows(2)}, variables=variables, derivatives=True)


@pytest.mark.parametrize(
    ("message", "given", "derivatives"),
    [
        ("Give a loss, or derivatives=True", SMALL, False),
        (r"Only a loss takes labels \(y\)", (*SMALL, {"y": export.rows()}), True),
        ("needs the loss's value", (*SMALL[:2], optax.lbfgs(), SMALL[3]), True),
    ],
)
def test_a_missing_loss_is_refused_where_one_is_needed(message, given, derivatives):
    with pytest.raises(PinnionError, match=message):
        export.training(*given, variables=np.float32(2), derivatives=derivatives)


def test_a_field_has_no_jacobian():
    def entries(size):
        inputs = {"u": export.fixed(size, size)}
        return export.training(jnp.multiply, None, optax.sgd(1), inputs, variables=1.0, derivatives=True).entries

    assert entries(32).keys() - entries(200).keys() == {"jacobian"}
    assert {"vjp", "backward", "apply"} < entries(200).keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*could miss a wrong answer")
def test_one_bare_array_is_weights_like_any_other(build, device, tmp_path, capsys):
    momentum = optax.GradientTransformation(jnp.zeros_like, lambda g, m, _: (-(g + m), g + m))
    decay, inputs, rate = lambda rate, u: -rate * u, {"u": export.rows()}, np.float32(0)
    path = build(export.training(decay, None, momentum, inputs, variables=rate, derivatives=True))
    net = runtime.load(path, device=device)
    with pytest.raises(PinnionError, match="Step 1 is not finite"):
        net.apply(np.float32([np.nan]), 1)
    net.apply(np.float32([2]), 1)
    assert (net.state["params"], net.state["optimizer"]) == (-2, 2)
    main(["inspect", str(path)])
    assert "state (1 weight, and " in capsys.readouterr().out

    net.save(tmp_path / "trained.safetensors")
    path = build(export.inference(decay, inputs, variables=rate), targets=["cpu:host", "native"])
    inference, host = runtime.load(path), Host(path)
    inference.restore(tmp_path / "trained.safetensors")
    host.restore(tmp_path / "trained.safetensors")
    assert inference.state["params"] == host.read("params") == -2
