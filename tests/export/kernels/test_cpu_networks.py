"""The two real networks against their published outputs, and the measured search."""

import subprocess
import sys

import numpy as np
import pytest

from pinnion import export, runtime
from pinnion.export._build import autotune

WITHOUT_JAX = """
import sys, numpy as np
from pinnion import runtime
np.save(sys.argv[2], runtime.load(sys.argv[1], device=sys.argv[3])(np.load(sys.argv[2])))
assert not {"jax", "jaxlib", "flax"} & set(sys.modules)
"""


@pytest.mark.parametrize("name", ["eddy_stress", "convection"])
def test_published_outputs_with_no_jax(name, shared_data, example, build, device, tmp_path):
    data = shared_data(f"{name}.npz")
    x, y = (data["x_test"], data["y_test"]) if name == "eddy_stress" else (np.ones(61), data["y_for_ones"])
    model = getattr(example("real_networks"), name)(data)
    path, file = build(export.inference(model, {"x": export.rows(len(x))})), tmp_path / "rows.npy"
    np.save(file, np.tile(x, (300, 1)))
    subprocess.run([sys.executable, "-c", WITHOUT_JAX, path, file, device], check=True)
    assert (np.linalg.norm(np.load(file) - y, axis=1) < 1e-5 * np.linalg.norm(y)).all()


def test_every_way_through_the_tiles_gives_the_same_bits(example, build):
    model = example("real_networks").eddy_stress()
    net = runtime.load(build(export.inference(model, {"x": export.rows(27)}), targets=["cpu:host"]))
    x = np.random.default_rng(0).normal(size=(5000, 27)).astype(np.float32)
    x[7] = np.nan
    whole = net(x=x)
    np.testing.assert_allclose(whole, model(x), atol=1e-5)
    for rows in (0, 1, 2, 9, 16, 17, 100, 128, 700, 1372, 2048, 2049, 4095, 5000):
        np.testing.assert_array_equal(net(x[:rows]), whole[:rows], strict=True)
    np.testing.assert_array_equal(net(np.asfortranarray(x[:9], "float64")), whole[:9], strict=True)


@pytest.mark.slow
def test_tuning_is_recorded_and_outlasts_a_rebuild(example, tmp_path, monkeypatch):
    speeds = iter([0.9, 1.2, 1.5, 1.01])  # a test cannot rely on a clock, so the times are taken and then ignored
    measure = autotune._speed
    monkeypatch.setattr(autotune, "_speed", lambda *rivals: measure(*rivals) and next(speeds))
    model = example("real_networks").eddy_stress()
    program = export.inference(model, {"x": export.rows(27)})
    path = export.rebuild(export.build(program, tmp_path / "net", targets=["cpu:host"], tune=True))
    net = runtime.load(path)
    tuning = net.manifest.metadata["tuning"]
    assert tuning["settings"] == {"tile_scale": 2.0, "panel_kib": 8, "aggressive_fusion": False}
    assert [trial["speed"] for trial in tuning["trials"]] == [0.9, 1.2, 1.5, 1.01]
    assert max(function.rows for _, function in net.manifest.functions("cpu")) == 4096
    assert "--pinnion-kernels-panel-kib=8" in net.manifest.targets[0].flags
    x = np.ones((5000, 27), np.float32)
    np.testing.assert_allclose(net(x), model(x), atol=1e-5)
