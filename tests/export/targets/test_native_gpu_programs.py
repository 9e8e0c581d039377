"""Programs that stretch the library on the stand-in GPUs, and the examples that use it."""

import os
import re
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from test_native_programs import MIXED, mixed

from pinnion import export, runtime, train
from support import ROOT
from support.native_device import Device, GpuHost
from support.native_host import SOURCES, Host, batch, learner, linked, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]

TARGETS, MAKERS = ["native", "cuda", "hip:gfx90a"], ("cuda", "hip")


def test_the_convection_network_gives_its_published_output(example, build, shared_data):
    data = shared_data("convection.npz")
    program = export.inference(example("real_networks").convection(data), {"x": export.rows(61)})
    artifact, y = build(program, "convection", TARGETS), data["y_for_ones"]
    for maker in MAKERS:
        found = GpuHost(artifact, device=maker).evaluate("predict", np.ones((3, 61)))["y"]
        np.testing.assert_allclose(found, np.tile(y, (3, 1)), atol=1e-5 * np.abs(y).max())


@pytest.mark.parametrize("target", ["cuda", pytest.param("hip:gfx90a", marks=pytest.mark.exhaustive)])
@pytest.mark.usefixtures("few_tiles")
def test_a_pinn_follows_its_cpu_run_through_every_optimiser(build, tmp_path, target):
    problem = train.ODE(lambda u, t: 1j * u, 1 + 0j, (0, 1))
    optimizer = [(optax.adam(1e-2), 12), (train.LBFGS(), 3), train.GaussNewton()]
    program = train.program(problem, network=train.MLP(6, 1), optimizer=optimizer, points=train.Adaptive(32))
    artifact, t = build(program, targets=["cpu:host", "native", target]), np.linspace(0, 1, 9)
    maker = target.partition(":")[0]
    python, net = runtime.load(artifact), GpuHost(artifact, device=maker)
    losses = np.zeros(len(net.manifest.entries["step"].reports))
    for step in range(30):
        net.step(losses)
        np.testing.assert_allclose(losses, list(python.step().values()), rtol=1e-5)
        if step == 13:  # the step count decides which optimiser is next
            python.save(tmp_path / "midway")
            (net := GpuHost(artifact, device=maker)).restore(tmp_path / "midway")
    np.testing.assert_allclose(net.evaluate("predict", t[:, None])["y"], np.exp(1j * t), atol=1e-3)


@pytest.mark.usefixtures("few_tiles")
def test_every_type_in_any_layout(build):
    artifact, random = build(export.inference(mixed, MIXED), targets=TARGETS), np.random.default_rng(0)
    z = random.normal(size=(2, 21, 2)).astype("float32").view("complex64")[..., 0].T
    index, mask = np.arange(42, dtype="int16")[::2], (random.random(21) < 0.5)[::-1]
    inputs = z, index, mask, np.float32(3), random.random((3, 21, 2), "f").transpose(1, 2, 0)
    for maker in MAKERS:
        found = GpuHost(artifact, device=maker).evaluate("predict", *inputs)
        np.testing.assert_equal(found, jax.tree.map(np.asarray, mixed(*inputs)))


def test_a_scalar_of_the_hosts_can_be_captured(build):
    program = export.inference(lambda x, dt: x + dt * jnp.sin(x), {"x": export.fixed(50), "dt": export.fixed()})
    net, gpu = Host(build(program, targets=TARGETS[:2]), device="cuda"), Device("cuda")
    there, stream = gpu.copy_of(x := np.linspace(0, 3, 50, dtype="float32")), gpu.stream()
    net.set_stream(stream)
    gpu.begin_capture(stream)
    net.strided("predict", None, x, dt := np.array(0.25), x, addresses=[there, dt.ctypes.data, there])
    graph, dt[...] = gpu.end_capture(stream), np.nan
    for _ in range(3):
        gpu.replay(graph, stream)
        x = x + 0.25 * np.sin(x)
    net.wait()
    np.testing.assert_allclose(gpu.read(there, 50), x, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*runs on IREE's kernels")
def test_functions_that_are_left_to_iree_match_jax(build):
    table = np.linspace(-1, 1, 64, dtype="float32").reshape(8, 8)

    def model(x, index, half):
        def turn(v):
            return v.at[index].add(v @ table[:, :3]) / 2

        v = jax.lax.while_loop(lambda v: jnp.abs(v).max() > 0.1, lambda v: turn(v) / 2, x)
        return {"sums": jnp.cumsum(v), "half": half * jnp.float16([1, 2]), "same": x}

    inputs = {"x": export.fixed(8), "index": export.fixed(3, dtype="int32"), "half": export.fixed(2, dtype="float16")}
    artifact = build(export.inference(model, inputs), targets=TARGETS)
    arguments = np.linspace(1, 2, 8, dtype="float32"), np.int32([7, 0, 7]), np.float16([0.5, 3])
    for maker in MAKERS:
        found = GpuHost(artifact, device=maker).evaluate("predict", *arguments)
        for name, expected in jax.jit(model)(*arguments).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


def with_dropout_and_statistics():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(5, 4, use_bias=False, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    model.layers.append(nnx.Dropout(0.3, rngs=rngs))
    shapes = {"x": export.fixed(100, 5)}, {"y": export.fixed(100, 4)}
    return export.training(model, lambda model, x, y: ((model(x) - y) ** 2).mean(), optax.sgd(0.1), *shapes)


@pytest.mark.parametrize(
    ("make", "kernels"),
    [pytest.param(learner, "iree", marks=pytest.mark.exhaustive), (with_dropout_and_statistics, "pinnion")],
)
def test_training_follows_the_cpu(tmp_path, make, kernels):
    artifact = export.build(make(), tmp_path / "net", targets=TARGETS[:2], kernels=kernels)
    cpu, gpu = Host(artifact), GpuHost(artifact)
    for seed in range(3):
        x, y = batch(100, seed)
        for host in (cpu, gpu):
            host.step(*[100] * (make is learner), x, y, None)
    for name, expected in cpu.state.items():
        np.testing.assert_allclose(gpu.read(name), expected, rtol=1e-4, atol=1e-6, err_msg=name)
    np.testing.assert_allclose(*(host.evaluate("predict", x)["y"] for host in (gpu, cpu)), atol=1e-5)


@pytest.mark.usefixtures("few_tiles")
def test_gfortran_hands_the_device_addresses_to_the_examples_calls(build, tmp_path, require):
    """It ignores `use_device` for a variable of the enclosing program, and on the host nothing shows that."""
    native = build(export.inference(jnp.tanh, {"x": export.rows()}), "closure", ["native", "cuda"]) / "native"
    source = ROOT / "examples/lorenz96_gpu/ensemble_openacc.f90"
    flags = ["-c", "-fopenacc", "-foffload=disable", "-fdump-tree-omplower=lowered"]
    run(require("gfortran"), *flags[:-1], native / "closure.f90", folder=tmp_path)
    run("gfortran", *flags, source, folder=tmp_path)
    (region,) = re.findall(r"oacc_host_data(.*?)GOACC_data_end", (tmp_path / "lowered").read_text(), re.S)
    assert "predict" in region and "CHAIN" not in region


def test_the_lorenz96_ensembles_build_and_follow_the_cpu(tmp_path, require):
    for tool in ("make", "g++", "gfortran", "nvcc", "hipcc"):
        require(tool)
    for name in ("lorenz96", "lorenz96_gpu"):
        shutil.copytree(ROOT / "examples" / name, folder := tmp_path / name, ignore=shutil.ignore_patterns("build"))
    run("make", "-s", f"PYTHON={sys.executable}", "programs", folder=folder)

    net, X = runtime.load(folder / "build/closure"), 3 + 5 * np.sin(np.arange(1.0, 1025) ** 2).reshape(128, 8)

    def tendency(X):
        return np.roll(X, 1, 1) * (np.roll(X, -1, 1) - np.roll(X, 2, 1)) - X + 18 - net(X.ravel()).reshape(X.shape)

    for _ in range(100):
        X = X + 0.005 * tendency(X + 0.0025 * tendency(X))

    # The stand-ins cannot run the makers' runtimes or GCC's. So the C++ gets a runtime of ours, and keeps its fields on
    # the device; the Fortran's directives run on the host, and only the network on the device.
    (folder / "hip").mkdir()
    for header in ("cuda_runtime.h", "hip/hip_runtime.h"):
        shutil.copy(SOURCES / "gpu_runtime.h", folder / header)
    source = folder / "ensemble.cu"
    source.write_text(re.sub(r"(\w+)<<<(.*)>>>", r"launch(\1, \2)", source.read_text()))
    run("cc", "-c", SOURCES / "device.c", folder=folder)
    for maker, words in (("cuda", ["ensemble.cu"]), ("hip", ["-DAS_HIP", "ensemble.hip"])):
        libraries = ["-xnone", "device.o", *linked(folder / "build/closure")]
        run("g++", "-I.", f"-I{SOURCES}", "-xc++", *words, *libraries, "-o", f"build/{maker}", folder=folder)
    on_host = os.environ | {"ACC_DEVICE_TYPE": "host", "OMP_TARGET_OFFLOAD": "disabled", "OMP_NUM_THREADS": "1"}
    for program in ("cuda", "hip", "openacc", "openmp"):
        printed = re.fullmatch(r"mean (\S+), deviation (\S+)\n", run(f"build/{program}", folder=folder, env=on_host))
        np.testing.assert_allclose(np.array(printed.groups(), float), [X.mean(), X.std()], atol=2e-4, err_msg=program)
