"""The examples that put a network inside a kernel or a solver."""

import re
import sys

import numpy as np
import pytest

from pinnion import runtime
from support import ROOT
from support.inline_hosts import run

FOLDER = ROOT / "examples" / "own_kernel"


@pytest.fixture(scope="module")
def make(tmp_path_factory, require):
    folder = tmp_path_factory.mktemp("own_kernel")
    return lambda *goals: (
        run(require("make"), "-sC", FOLDER, f"BUILD={folder}", f"PYTHON={sys.executable}", *goals),
        folder,
    )


def diffuse(state):
    """The example's solution at 0.25 and 0.75, in NumPy."""
    u = 0.1 * np.sin(np.linspace(0, 2 * np.pi, 1001))
    for _ in range(500):
        hidden = np.tanh(u[1:-1, None] @ state["params/hidden/kernel"] + state["params/hidden/bias"])
        u[1:-1] += 0.2 * np.diff(u, 2) + 0.01 * (hidden @ state["params/out/kernel"] + state["params/out/bias"])[:, 0]
    return u[[250, 750]]


def printed(text):
    return np.array(re.findall(r"= (\S+), .* = (\S+)", text), float)


@pytest.mark.slow
def test_own_kernel_runs_in_each_language_and_takes_later_weights(make, require):
    require("g++"), require("gfortran"), require(module="numba")
    output, folder = make("run")
    net = runtime.load(folder / "reaction")
    np.testing.assert_allclose(printed(output), [diffuse(net.state)] * 3, atol=1e-4)
    assert output.splitlines()[0] in (FOLDER / "model.py").read_text()

    net.set_state({"params/out/bias": np.float32([0.25])})
    net.flat_weights().tofile(folder / "later.bin")
    np.testing.assert_allclose(printed(run(folder / "diffuse", folder / "later.bin")), [diffuse(net.state)], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goal", "compiler", "architecture"), [("cuda", "nvcc", b"sm_80"), ("hip", "hipcc", b"gfx90a")]
)
def test_own_kernel_compiles_for_gpus(make, goal, compiler, architecture, require, device):
    require(compiler)
    program = make(goal)[1] / f"diffuse_{goal}"
    assert architecture in program.read_bytes()
    if device.startswith(goal):
        np.testing.assert_allclose(
            printed(run(program)), [diffuse(runtime.load(program.parent / "reaction").state)], atol=1e-4
        )


@pytest.mark.exhaustive
def test_hybrid_solver_learns_its_closure_through_the_solver(example, device, tmp_path):
    untrained, trained = example("hybrid_solver").main(
        "cpu" if device == "vulkan" else device.partition(":")[0], tmp_path
    )
    assert trained < 0.01 < 0.2 < untrained
    targets = runtime.load(tmp_path / "hybrid_step").manifest.targets
    assert {target.backend for target in targets} == {"cpu", "cuda", "hip"}
