"""Every release must rebuild and open these artifacts and their checkpoints. Never make them again.

`crossed` trains tanh(x @ w.T) by SGD at a rate of 0.1, with derivatives and packed weights. `smooth` averages three
neighbours along a periodic grid. `logistic` is a solution that marched in time. None has a target.
"""

import shutil

import numpy as np
import pytest

from pinnion import runtime
from support import ROOT
from support.commands import pinnion
from support.native_host import Host

FORMAT_2 = ROOT / "tests/fixtures/format_2"
W, X = np.arange(6.0).reshape(2, 3) / 10, np.array([[0.5, -1.0, 2.0], [0.25, -1.5, 1.0]])

pytestmark = pytest.mark.slow


@pytest.fixture
def rebuilt(tmp_path, device):
    def rebuild(name, *others):
        folder = shutil.copytree(FORMAT_2 / name, tmp_path / name)
        assert f"{name} (format 2)" in pinnion("inspect", folder).out
        pinnion("rebuild", folder, "--target", ",".join(["cpu:host" if device == "cpu" else device, *others]))
        return runtime.load(folder, device=device), folder

    return rebuild


def descended(w):
    """One step on the mean of the squared outputs."""
    y = np.tanh(X @ w.T)
    return w - 0.1 * (2 * y * (1 - y**2) / y.size).T @ X


def test_a_trainer_opens_and_trains_on(rebuilt, require):
    require("cc")
    net, folder = rebuilt("crossed", "native")
    assert net.manifest.entries["predict"].packing
    assert net(X) == pytest.approx(np.tanh(X @ W.T), abs=1e-6)
    assert net.jacobian(X) == pytest.approx(np.cosh(X @ W.T)[:, :, None] ** -2 * W, abs=1e-6)
    host = Host(folder)
    for each in net, host:
        each.restore(FORMAT_2 / "crossed_one_step.safetensors")
    assert host.read("params/w").reshape(2, 3) == pytest.approx(descended(W), abs=1e-6)
    net.step(X)
    assert net.steps == 2
    assert net(X) == pytest.approx(np.tanh(X @ descended(descended(W)).T), abs=1e-6)


def test_a_grid_opens(rebuilt):
    net, u = rebuilt("smooth")[0], np.random.default_rng(0).random(40_001)
    assert net(u) == pytest.approx((np.roll(u, 1) + u + np.roll(u, -1)) / 3, abs=1e-6)


def test_a_solution_in_slabs_opens_with_its_error(rebuilt):
    (net, folder), t = rebuilt("logistic"), np.linspace(0, 10, 41)
    assert net(t[:, None]) == pytest.approx(1 / (1 + 99 * np.exp(-t)), abs=1e-4)  # its tolerance
    assert "estimated error" in pinnion("inspect", folder).out
