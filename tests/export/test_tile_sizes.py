"""Tiles are chosen by their bytes."""

import numpy as np
import optax
import pytest
from flax import nnx

from pinnion import export, runtime
from pinnion.export._trace.tracing import trace


def tiles(program, entry="predict", family="cpu"):
    stage = trace(program, "net", ("cpu", "gpu")).manifest.entries[entry].stages[0]
    return [function.tile for function in stage.functions if family in function.families]


def trainer(model, *shape):
    def loss(model, x):
        return (model(x) ** 2).reshape(len(x), -1).mean(1)

    return export.training(model, loss, optax.sgd(0.1), {"x": export.rows(*shape)}, {})


@pytest.mark.slow
def test_tiles_are_chosen_by_their_bytes():
    rngs = nnx.Rngs(0)
    small, images = trainer(nnx.Linear(27, 20, rngs=rngs), 27), trainer(nnx.Conv(2, 64, (3, 3), rngs=rngs), 60, 80, 2)
    assert (tiles(small), tiles(small, "step")) == ([1, 16, 128, 512, 2048], [32, 256])
    assert (tiles(images), tiles(images, "step")) == ([1, 4], [4, 4])
    assert tiles(export.inference(lambda x: x.sum(1), {"x": export.rows(10**6)}), family="gpu") == [64, 128]


@pytest.mark.slow
def test_large_weights_are_not_taken_for_large_rows():
    assert tiles(trainer(nnx.Linear(1300, 1300, rngs=nnx.Rngs(0)), 1300), "step") == [32, 32]


@pytest.mark.slow
def test_tiles_of_one_row_give_jaxs_answers(build, device, monkeypatch):
    monkeypatch.setattr("pinnion.export._compile.tuning._TILE_BYTES", 1)
    monkeypatch.setattr("pinnion.export._compile.tuning._LARGE_ROW_BYTES", 1)
    model, rows = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), np.random.default_rng(0).random((35, 3), "float32")
    net = runtime.load(build(trainer(model, 3)), device=device)
    np.testing.assert_allclose(net(rows), model(rows), atol=1e-6)
    assert net.step(rows)["loss"] == pytest.approx(float(np.mean(model(rows) ** 2)), rel=1e-5)
