"""Every release must rebuild and open these artifacts and their checkpoints. Never make them again.

`tiny` is a 2-4-1 network with Adam, and `decay` is the PINN of `decay()`. Both were exported with no targets, and each
has a checkpoint after five steps. `miscompiled` holds a module in which IREE gives a wrong answer.
"""

import shutil

import numpy as np
import pytest
import sympy as sp

from pinnion import runtime, train
from support import ROOT
from support.commands import pinnion, refusal

FORMAT_1 = ROOT / "tests/fixtures/format_1"
X, Y = [[0.5, -1.0], [2.0, 0.25], [-1.5, 1.0]], [[2.5], [1.5], [-3.5]]


def test_format_1_rebuilds_opens_and_trains_on(tmp_path):
    """The numbers come from the same steps in Flax and Optax."""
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


def decay():
    t, u = sp.Symbol("t"), sp.Function("u")
    equation = sp.Eq(u(t).diff(t), -2 * u(t) + sp.sin(t))
    problem = train.Problem(equations=[equation], conditions=[sp.Eq(u(0), 3)], domain={t: (0, 2)})
    return train.program(problem, network=train.MLP(6, 1), points=train.Sobol(32))


def resume_decay(net):
    net.restore(FORMAT_1 / "decay_five_steps.safetensors")
    assert net.history["loss"] == pytest.approx([1.11385154, 0.13935863, 0.05737449, 0.0200624, 0.00582039], abs=1e-8)
    assert net([[0.5], [1.5]]) == pytest.approx([1.1990799580435927, 0.5660567745049918], abs=1e-12)
    net.fit(40)
    t = np.linspace(0, 2, 9)
    assert net(t[:, None]) == pytest.approx(3.2 * np.exp(-2 * t) + (2 * np.sin(t) - np.cos(t)) / 5, abs=1e-5)


@pytest.mark.slow
def test_a_pinn_of_format_1_rebuilds_and_trains_on(tmp_path, device):
    folder = shutil.copytree(FORMAT_1 / "decay", tmp_path / "decay")
    pinnion("rebuild", folder, "--target", "cpu:host" if device == "cpu" else device)
    resume_decay(runtime.load(folder, device=device))


@pytest.mark.slow
def test_a_pinn_exported_again_takes_its_old_checkpoint(build, device):
    resume_decay(runtime.load(build(decay()), device=device))


@pytest.mark.parametrize(
    ("name", "identity"),
    [
        ("poisson", "bfbec5af7e09e1d11980b3ae9961b34fbc035143f03ecaea9c3de7bc04835aff"),
        ("burgers", "9c920f946cc6dc157f11162871d4803a108f5d1363b3f26dd1d374005ebfa4bd"),
        ("bloch", "173b66d68657e5411df58643a91c1e4b78dcdd3c72c60d462a2a3744c4679001"),
        ("inverse", "5832c976affc1c07797dfb9aa9e7fa71a147b8a1e7bb9fbc9bc1dd605ed05395"),
        ("schrodinger", "cecc3113ad1b7cad3e22fdf2a78e53ea1c22c6b56ded5281b126548e737f5255"),
    ],
)
def test_a_pinn_keeps_its_identity(example, name, identity):
    """It hashes printed SymPy and estimated scales. If either changes, users' checkpoints are refused."""
    assert train.program(example(name).problem).identity == identity


def test_rebuilding_mends_a_miscompiled_module(tmp_path):
    """a = x * x, b = where(x < 5, a, 0), and c = where(x < 5, b, 0), for which IREE gave a."""
    folder = shutil.copytree(FORMAT_1 / "miscompiled", tmp_path / "miscompiled")
    x = np.tile(np.arange(8.0), (16, 1))
    assert runtime.load(folder)(x)["c"][0, 7] == 49  # so the fixture still shows the fault
    pinnion("rebuild", folder)
    np.testing.assert_array_equal(runtime.load(folder)(x)["c"], np.where(x < 5, x * x, 0))
