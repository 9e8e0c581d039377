"""Every release must rebuild and open this artifact and its checkpoint. Never make them again.

The artifact is a 2-4-1 network with Adam, exported with no targets. The checkpoint is its state after five steps.
The numbers below come from the same steps in Flax and Optax.
"""

import shutil
from pathlib import Path

import pytest
from commands import pinnion, refusal

from pinnion import runtime

FORMAT_1 = Path(__file__).parent / "format_1"
X, Y = [[0.5, -1.0], [2.0, 0.25], [-1.5, 1.0]], [[2.5], [1.5], [-3.5]]


def test_format_1_rebuilds_opens_and_trains_on(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "tiny", tmp_path / "tiny")
    assert "tiny (format 1)" in pinnion("inspect", folder).out
    assert "pinnion rebuild" in refusal("verify", folder)
    pinnion("rebuild", folder, "--target", "cpu:host")
    net = runtime.load(folder)
    assert net.verify()
    assert net(X)[:, 0] == pytest.approx([0.5671569, 0.9166854, 0.5106225], abs=1e-6)
    net.restore(FORMAT_1 / "five_steps.safetensors")
    assert net.history["step"].tolist() == [1, 2, 3, 4, 5]
    assert net.history["loss"] == pytest.approx([1.3503802, 1.2970706, 1.2457808, 1.1963483, 1.1486913], abs=1e-5)
    net.step(X, Y)  # right only if Adam's moments and count came back too
    assert net.steps == 6
    assert net(X)[:, 0] == pytest.approx([0.6672265, 0.8926163, 0.0527677], abs=1e-6)
