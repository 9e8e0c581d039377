"""The five models of examples/training: each follows Flax for five steps and learns, and does the first on a GPU."""

import numpy as np
import pytest
from flax import nnx

from pinnion import runtime
from support.legalise_gpu import assert_sound

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
MODELS = ["simple_rnn", "conv_mixer", "hyper_net", "ddim", "resnet"]


def each_model(*in_ci):
    cases = [pytest.param(name, marks=slow if name in in_ci else exhaustive) for name in MODELS]
    return pytest.mark.parametrize("name", cases)


def flax_steps(module, batches):
    """The reports and the trained model, from the loop that Flax's own guide gives."""
    model = nnx.clone(module.model)
    optimizer = nnx.Optimizer(model, module.optimizer, wrt=nnx.Param)

    def loss(model, *batch):
        result = module.loss(model, *batch)
        return result if isinstance(result, tuple) else (result, {})

    @nnx.jit
    def step(model, optimizer, *batch):
        (value, metrics), gradient = nnx.value_and_grad(loss, has_aux=True)(model, *batch)
        optimizer.update(model, gradient)
        return {"loss": value, **metrics}

    return [step(model, optimizer, *batch) for batch in batches], model


def assert_follows_flax(net, module, batches):
    """Gives the first loss."""
    expected, model = flax_steps(module, batches)
    for batch, report in zip(batches, expected, strict=False):
        assert net.step(*batch) == pytest.approx({key: float(value) for key, value in report.items()}, rel=1e-4)
    for group, kind in {"params": nnx.Param, "batch_stats": nnx.BatchStat}.items():
        for path, variable in nnx.to_flat_state(nnx.state(model, kind)):
            key = "/".join([group, *map(str, path)])
            np.testing.assert_allclose(net.state[key], variable[...], rtol=1e-3, atol=1e-4, err_msg=key)
    model.eval()
    inputs = batches[0][: len(net.manifest.entries["predict"].inputs)]
    np.testing.assert_allclose(net(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    return expected[0]["loss"]


@each_model("conv_mixer", "resnet")
def test_it_follows_flax_and_learns(name, example, build, device):
    module, random = example(f"training/{name}"), np.random.default_rng(0)
    net = runtime.load(build(module.program, name), device=device)
    batches = [module.batch(random) for _ in range(module.STEPS)]
    first = assert_follows_flax(net, module, batches[:5])
    last = [net.step(*batch) for batch in batches[5:]][-5:]
    assert np.mean([report["loss"] for report in last]) < 0.3 * first
    for metric in last[0].keys() - {"loss"}:
        assert np.mean([report[metric] for report in last]) > 0.95


@each_model("simple_rnn")
def test_it_follows_flax_on_the_stand_in(name, example, build, stand_in):
    module, random = example(f"training/{name}"), np.random.default_rng(0)
    net = runtime.load(build(module.program, name, ["cuda"]), device="cuda")
    assert_follows_flax(net, module, [module.batch(random) for _ in range(3)])


@exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_80", "hip:gfx90a", "hip:gfx942", "hip:gfx1100"])
@pytest.mark.parametrize("name", MODELS)
def test_it_compiles_for_a_gpu(name, target, example, tmp_path):
    assert_sound(example(f"training/{name}").program, target, tmp_path)
