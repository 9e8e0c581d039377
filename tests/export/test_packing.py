"""`predict` rearranges its weights once for each state, and never answers with those of an earlier one."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pinnion import export, runtime
from pinnion.export._trace.packing import with_packing
from pinnion.export._trace.tracing import trace
from pinnion.runtime.format.artifact import read_manifest
from support import inline_hosts
from support.native_host import Host, batch, loss, network

SIZES = 1, 3, 16, 700


class Crossed(nnx.Module):
    """It keeps its matrices as PyTorch does, and uses the first both rearranged and as it lies."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.first, self.last = (nnx.Param(random.normal(size=shape).astype("float32")) for shape in ((8, 5), (4, 8)))

    def __call__(self, x):
        return forward(jnp, self.first[...], self.last[...], x)


class Transposed(nnx.Module):
    def __init__(self, width):
        self.kernel = nnx.Param(np.ones((width, width), "float32"))

    def __call__(self, x):
        return x @ self.kernel[...].T


def forward(xp, first, last, x):
    return xp.tanh(x @ xp.concatenate([first[4:], first[:4]]).T + first[:, 0]) @ last.T


def expected(state, x):
    return forward(np, state["params/first"], state["params/last"], x.astype("float64"))


def packed(model, *shape):
    traced = with_packing(trace(export.inference(model, {"x": export.rows(*shape)}), "net", ("cpu",)))
    return traced.manifest.entries["predict"].packing is not None


@pytest.fixture(scope="module")
def artifact(build, require, device):
    require("cc")
    program = export.training(Crossed(), loss, optax.sgd(0.1), {"x": export.rows(5)}, {"y": export.rows(4)})
    path = build(program, targets=["cpu:host", "native", "inline", *{device.partition(":")[0]} - {"cpu"}])
    assert read_manifest(path).entries["predict"].packing
    return path


def test_only_copies_of_the_state_that_take_no_more_room_than_it_are_packed():
    class Repeated(Crossed):
        def __call__(self, x):
            return x @ jnp.concatenate([self.first[...]] * 3).T

    assert packed(Crossed(), 5)
    assert packed(Transposed(512), 512) and not packed(Transposed(1024), 1024)  # each handle in C has a copy
    assert not packed(network(), 5)
    assert not packed(Repeated(), 5)
    assert not packed(lambda x: x.T.T[:, ::-1], 5)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_python_answers_from_the_latest_state(artifact, device, tmp_path, threads):
    net = runtime.load(artifact, device=device, threads=threads)
    net.save(tmp_path / "first.safetensors")
    changes = [
        lambda: None,
        lambda: net.step(*batch(9)),
        lambda: net.set_state({"params/last": -net.state["params/last"]}),
        lambda: net.apply(*net.gradient(*batch(9))),
        lambda: net.restore(tmp_path / "first.safetensors"),
    ]
    for change in changes:
        change()
        for x, _ in map(batch, (*SIZES, 20_000)):
            np.testing.assert_allclose(net(x), expected(net.state, x), atol=2e-5)
        np.testing.assert_allclose(np.asarray(net(net.put(x))), expected(net.state, x), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", SIZES)
def test_every_handle_in_c_answers_from_the_latest_state(artifact, tmp_path, rows):
    owner, (x, _) = Host(artifact), batch(rows)
    sharer = Host(artifact, shared=owner)
    owner.save(tmp_path / "first.safetensors")
    changes = [
        lambda: None,
        lambda: owner.step(700, *batch(700), np.zeros(2, "float32")),
        lambda: sharer.set_state("params/last", -owner.read("params/last"), 32),
        owner.verify,  # which, like the next, writes over the handle's other values
        lambda: owner.evaluate("gradient", *batch(700)),
        lambda: owner.restore(tmp_path / "first.safetensors"),
    ]
    for change in changes:
        change()
        for host in owner, sharer:
            y = np.zeros((rows, 4), "float32")
            host.predict(rows, x, y)
            np.testing.assert_allclose(y, expected(owner.state, x), atol=2e-5)


@pytest.mark.slow
def test_inline_takes_the_weights_as_they_lie(artifact):
    x, _ = batch(7)
    (y,) = inline_hosts.call("c", artifact, x).values()
    np.testing.assert_allclose(y, expected(runtime.load(artifact).state, x), atol=2e-5)


@pytest.mark.slow
def test_a_gpu_is_added_by_rebuilding(build, stand_in):
    path = export.rebuild(build(export.inference(Crossed(), {"x": export.rows(5)}), targets=["cpu:host"]), ["cuda"])
    net, (x, _) = runtime.load(path, device="cuda"), batch(300)
    np.testing.assert_allclose(net(x), expected(net.state, x), atol=2e-5)
