"""The embedding examples, each built and run by its own Makefile."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy

from pinnion import export, runtime
from support import ROOT
from support.native_host import Host, linked, run

MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "self,vader",
}


PINN_IN_FORTRAN = """
use heat
type(heat_t) :: net
real(8) :: losses(heat_loss_count), kappa, u
call net%open()
do i = 1, 4
  call net%step()
end do
call net%step(losses)
call net%get_state("params/unknowns/kappa", kappa)
call net%predict([0.5d0, 0.25d0], u)
print *, losses, kappa, u
end
"""


@pytest.fixture
def make(tmp_path, require):
    def in_a_copy(name, *tools, goals=(), **environment):
        for tool in ("make", "cc", *tools):
            require(tool)
        shutil.copytree(ROOT / "examples" / name, tmp_path, ignore=shutil.ignore_patterns("build"), dirs_exist_ok=True)
        flags = "FFLAGS=-O2 -fcheck=bounds -ffpe-trap=invalid,zero,overflow"
        return run(
            "make", "-s", f"PYTHON={sys.executable}", flags, *goals, folder=tmp_path, env=os.environ | environment
        )

    return in_a_copy


def number(label, printed):
    return float(re.findall(rf"{label} +(-?[\d.]+(?:[eE]-?\+?\d+)?)", printed)[-1])


@pytest.mark.exhaustive
def test_the_hybrid_lorenz96_model_beats_simpler_closures(make, tmp_path):
    printed = make("lorenz96", "gfortran")
    assert number("network", printed) < 0.8 * number("linear closure", printed) < number("no closure", printed)
    assert number("differ by", printed) < 1e-3
    assert (tmp_path / "build/forecast_error.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_two_ranks_train_as_one_does_on_cpus_and_on_gpus(make, tmp_path, stand_in):
    printed = make("online_training", "mpifort", "mpirun", goals=("run", "gpus"), ACC_DEVICE_TYPE="host", **MPI)
    assert number("training,", printed) < 0.1 * number("error", printed)
    one = safetensors.numpy.load_file(tmp_path / "build/one_rank.safetensors")
    for other in ("two_ranks", "two_gpus"):
        two = safetensors.numpy.load_file(tmp_path / f"build/{other}.safetensors")
        assert one["training/step"] == two["training/step"] == 500
        for name in (name for name in one if name.startswith("params/")):
            np.testing.assert_allclose(two[name], one[name], atol=1e-4)


@pytest.mark.slow
def test_a_fortran_solver_trains_its_closure_through_its_own_adjoint(make):
    printed = make("adjoint_training", "gfortran")
    assert number("differ by", printed) < 1e-8
    assert number("training,", printed) < 2e-3 * number("loss", printed)
    assert number("error is", printed) < 0.15


@pytest.mark.slow
def test_a_c_solver_recovers_its_diffusivity(make, tmp_path, require):
    assert number("diffusivity", make("heat_inverse")) == pytest.approx(0.07, rel=0.01)

    (tmp_path / "main.f90").write_text(PINN_IN_FORTRAN)
    _, module, library = linked(tmp_path / "build/heat", "f90")
    run(require("gfortran"), "-std=f2008", "-Wall", "-Werror", module, "main.f90", library, folder=tmp_path)
    python = runtime.load(tmp_path / "build/heat")
    expected = [*python.fit(5).values(), python.state["params/unknowns/kappa"], *python([[0.5, 0.25]])]
    np.testing.assert_allclose(np.array(run("./a.out", folder=tmp_path).split(), float), expected, rtol=1e-6)


@pytest.mark.slow
def test_the_column_rnn_under_openmp_matches_jax(make, example):
    printed = make("column_rnn", "gfortran", OMP_NUM_THREADS="3")
    column, level, variable = np.ogrid[1:1001, 1:61, 1:11]
    expected = example("column_rnn/model").net(np.sin(0.001 * column * variable + 0.1 * level).astype("float32"))
    assert number("mean heating", printed) == pytest.approx(np.asarray(expected, float).mean(), abs=2e-6)
    assert number("one call:", printed) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eddy_stress", "convection"])
def test_published_networks_give_their_published_outputs(name, example, build, shared_data, require):
    require("cc")
    data = shared_data(f"{name}.npz")
    x, y = (data["x_test"], data["y_test"]) if name == "eddy_stress" else (np.ones(61), data["y_for_ones"])
    x, model = np.atleast_2d(x), getattr(example("real_networks"), name)(data)
    net = Host(build(export.inference(model, {"x": export.rows(x.shape[1])}), name, ["native"]))
    np.testing.assert_allclose(net.evaluate("predict", x)["y"], np.atleast_2d(y), atol=1e-5 * np.abs(y).max())


@pytest.mark.exhaustive
def test_the_benchmark_runs_and_its_methods_agree(tmp_path, require):
    require("gfortran")
    printed = run(sys.executable, ROOT / "benchmarks/fortran.py", folder=tmp_path)
    assert len(re.findall(r"^ +(?:1|16|1372) +[\d.]+x", printed, re.M)) == 12
