"""Choosing a device and a module, and what the runtime imports."""

import os
import subprocess
import sys

import numpy as np
import pytest

from pinnion import export, runtime
from pinnion.runtime import PinnionError
from pinnion.runtime.format.history import ROWS, row_of, unpack
from pinnion.runtime.support import processor


@pytest.fixture(scope="module")
def path(build):
    return build(export.inference(lambda x: 2 * x, {"x": export.fixed(2)}), targets=["cpu", "cuda"])


def test_the_runtime_imports_neither_jax_nor_the_compiler(path):
    code = (
        "import sys; from pinnion import runtime; net = runtime.load(sys.argv[1]); net.verify();"
        "print(net([1, 2]), [name for name in ('jax', 'flax', 'sympy', 'iree.compiler') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[2. 4.] []\n", "")


def test_the_best_module_that_can_run_is_taken(path, monkeypatch):
    best = runtime.load(path)
    modules = [target for target in best.manifest.targets if target.backend == "cpu"]
    assert best.target == modules[0].name
    monkeypatch.setattr(processor, "features", lambda: frozenset(modules[-1].features))
    baseline = runtime.load(path)
    assert baseline.target == modules[-1].name
    assert list(baseline([1, 2])) == [2, 4]


@pytest.mark.skipif(processor.machine() != "x86_64", reason="only x86-64's baseline needs features")
def test_a_missing_cpu_feature_is_named(path, monkeypatch):
    monkeypatch.setattr(processor, "features", frozenset)
    with pytest.raises(PinnionError, match=r"x86-64-v2 needs .*sse4\.2.*pinnion rebuild"):
        runtime.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "hip"}, r"no hip target \(it has: cpu:.*cuda:sm_80\).*--target hip"),
        ({"device": "cuda:99"}, "No cuda device is available|There is no device cuda:99"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"threads": 0}, "threads must be a whole number"),
    ],
)
def test_a_missing_device_or_target_is_an_error(path, options, message):
    with pytest.raises(PinnionError, match=message):
        runtime.load(path, **options)


def test_more_models_start_no_more_threads(path):
    runtime.load(path)
    before = set(os.listdir("/proc/self/task"))
    nets = [runtime.load(path) for _ in range(3)]
    assert [list(net([1, 2])) for net in nets] == [[2, 4]] * 3
    assert set(os.listdir("/proc/self/task")) <= before


@pytest.mark.parametrize("steps", [0, 1, 63, 64, 65, 127, 128, 5000])
def test_the_history_names_the_step_of_each_row(steps):
    history = np.full((ROWS, 1), np.nan)
    for step in range(1, steps + 1):
        history[row_of(step)] = step
    unpacked = unpack(history, steps, ["loss"])
    assert list(unpacked["step"]) == list(unpacked["loss"]) == list(history[~np.isnan(history)])
