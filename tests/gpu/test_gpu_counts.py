"""What a call asks of the driver. The stand-in's counts repeat exactly, so each has a bound.

"Serial" is the instructions of each launch's longest thread, summed: the part that no GPU can do in parallel.
"""

import gc

import numpy as np
import optax
import pytest

from pinnion import export, runtime, train
from support.pinn_reference import InJax

pytestmark = pytest.mark.filterwarnings("error:.*IREE's kernels")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def load(stand_in, build):
    gc.collect()  # a GPU waits when it unloads an earlier test's model
    return lambda program: runtime.load(build(program, targets=["cuda"]), device="cuda")


def assert_busy(counts):
    """Few launches are not bought with an idle device: most instructions are in launches of many blocks."""
    wide = sum(launch.instructions for launch in counts.launches if launch.blocks >= 100)
    assert wide > 0.8 * sum(launch.instructions for launch in counts.launches)


@slow
@pytest.mark.parametrize(
    ("name", "network"), [("poisson", None), pytest.param("heat", train.MLP(16, 3), marks=exhaustive)]
)
@pytest.mark.usefixtures("few_tiles")
def test_a_gauss_newton_step(load, stand_in, example, name, network):
    program = train.program(example(name).problem, network=network)
    net, reference = load(program), InJax(program)
    assert net.step() == pytest.approx(reference.step(), rel=1e-7)
    for step in range(2):
        with stand_in.counted() as counts:
            found = net.step()
        assert step or found == pytest.approx(reference.step(), rel=1e-7)
        assert counts.queued <= 300 and counts.waits == 1 and counts.serial <= 300_000, counts
        assert_busy(counts)
        net.set_state({"training/step": 10})  # the step in which the points move


@exhaustive
@pytest.mark.parametrize(
    ("name", "network"), [("burgers", train.MLP(64, 4)), ("heat", train.MLP(40, 3)), ("burgers", train.MLP(160, 4))]
)
def test_an_adam_step_inside_fit(load, stand_in, example, name, network):
    options = {"network": network, "optimizer": optax.adam(1e-3), "points": train.Random(2540), "dtype": "float32"}
    program = train.program(example(name).problem, **options)
    net, reference, steps = load(program), InJax(program), 3
    assert net.step() == pytest.approx(reference.step(), rel=1e-4)
    with stand_in.counted() as counts:
        found = net.fit(steps, every=1)  # with no callback, nothing is due
    assert found == pytest.approx([reference.step() for _ in range(steps)][-1], rel=1e-4)
    assert counts.queued <= 40 * steps and counts.serial <= 40_000 * steps, counts
    assert counts.waits == 1, counts  # for the losses that `fit` returns
    assert_busy(counts)


@slow
@pytest.mark.parametrize("sizes", [(27, 128, 128, 128, 128, 3), pytest.param((61, 100, 37, 148), marks=exhaustive)])
def test_predict_on_the_device(load, stand_in, example, sizes):
    networks, random = example("real_networks"), np.random.default_rng(0)
    scales = (random.uniform(1, 2, size) for size in (sizes[0], sizes[0], sizes[-1], sizes[-1]))
    model = networks.Scaled(networks.ReluNetwork(sizes), *scales)
    net, x = load(export.inference(model, {"x": export.rows(sizes[0])})), random.normal(size=(1372, sizes[0]))
    given = net.put(x, "float32")
    first = np.asarray(net(given))
    with stand_in.counted() as counts:
        y = net(given)
    (launch,) = counts.launches
    assert (counts.queued, counts.waits, counts.allocations) == (1, 0, 0)
    assert launch.blocks >= 100 and launch.written <= 1.01 * first.nbytes  # no activation reaches global memory
    np.testing.assert_array_equal(np.asarray(y), first)
    np.testing.assert_allclose(first, model(x), atol=1e-5)
    np.testing.assert_array_equal(net(np.tile(x, (7, 1)))[-1372:], first)  # in larger tiles
