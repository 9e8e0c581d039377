"""The part of `run.py` that tries the library for C and Fortran, on the first GPU, beside its own CPU code."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from gpu_times import repeated, seconds
from numpy.testing import assert_allclose

MOST_GROWTH = 1024  # kilobytes of resident memory, which a driver may take for itself


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert not done.returncode, f"{command}: {done.stdout[-300:]}{done.stderr[-300:]}"
    return done.stdout


def opened(folder, device):
    """`call("predict", n, x, y)`, for a handle of the library in `folder`. An integer has 64 bits."""
    library, handle = ctypes.CDLL(str(folder / f"native/lib{folder.name}.so")), ctypes.c_void_p()
    status = library[f"{folder.name}_open_on"](ctypes.byref(handle), device.encode())
    assert not status, f"{folder.name}_open_on gave {status}"

    def call(name, *arguments):
        words = (ctypes.c_int64(each) if isinstance(each, int) else each.ctypes for each in arguments)
        status = getattr(library, f"{folder.name}_{name}")(handle, *words)
        assert not status, f"{folder.name}_{name} gave {status}"

    return call


def contracts(folder, maker, options):
    archives = "device.c closure/native/libclosure.a learner/native/liblearner.a -pthread -ldl -lm"
    shell(f"cc -Iclosure/native -Ilearner/native gpu_host.c {archives} -o from_c", folder)
    calls = 100 if options.small else 100_000
    growth = int(shell(f"./from_c {maker} {calls} {calls // 10}", folder))
    assert growth <= MOST_GROWTH, f"{calls:,} calls took {growth} KB"
    yield f"the contract holds from C, and {calls:,} calls take {growth} KB"
    if not shutil.which("gfortran"):
        yield "there is no gfortran, so Fortran is not tried"
        return
    modules = "closure/native/closure.f90 learner/native/learner.f90"
    shell(f"gfortran {modules} gpu_host.f90 {archives} -o from_fortran && ./from_fortran {maker}", folder)
    yield "the contract holds from Fortran"


def convection(folder, maker, options):
    shell("cc -shared -fPIC device.c -ldl -o device.so", folder)
    gpu, rows, expected = (
        ctypes.CDLL(str(folder / "device.so")),
        13 if options.small else 1372,
        np.load(folder / "y.npy"),
    )
    gpu.device_new.restype = ctypes.c_void_p
    gpu.device_start(maker.encode())
    net, x, y = opened(folder / "convection", maker), np.ones((rows, 61), "f"), np.zeros((rows, 148), "f")
    there = gpu.device_new(x.nbytes), gpu.device_new(y.nbytes)
    gpu.device_put(ctypes.c_void_p(there[0]), x.ctypes, ctypes.c_size_t(x.nbytes))
    taken = seconds(options, repeated(lambda: net("predict", rows, *there), lambda _: net("wait")))
    gpu.device_get(y.ctypes, ctypes.c_void_p(there[1]), ctypes.c_size_t(y.nbytes))
    assert_allclose(y, np.broadcast_to(expected, y.shape), atol=1e-5 * np.abs(expected).max())
    yield "the convection network is right" + f", in {taken * 1e6:.1f} µs for {rows:,} rows" * (not options.small)


def pinn(folder, maker, options):
    losses = np.zeros((2, 5, 32))
    for device, steps in zip((maker, "cpu"), losses, strict=True):
        net = opened(folder / "poisson", device)
        for step in steps:
            net("step", step)
    assert_allclose(*losses[:, :, 0], rtol=1e-6)
    yield "a PINN's steps follow the CPU's"


def has_compiler(program):
    offload = subprocess.getoutput("gfortran -print-prog-name=accel/nvptx-none/mkoffload")
    return shutil.which({"cuda": "nvcc", "hip": "hipcc"}.get(program, offload))


def ensembles(folder, maker, options):
    folder /= "lorenz96_gpu"
    net, X, U = opened(folder / "build/closure", "cpu"), 3 + 5 * np.sin(np.arange(1.0, 1025) ** 2), np.zeros((128, 8))

    def tendency(X):
        net("predict_double", X.size, X := X.reshape(U.shape), U)
        return (np.roll(X, 1, 1) * (np.roll(X, -1, 1) - np.roll(X, 2, 1)) - X + 18 - U).ravel()

    for _ in range(100):
        X = X + 0.005 * tendency(X + 0.0025 * tendency(X))
    for program in [] if options.small else [maker, *["openacc", "openmp"] * (maker == "cuda")]:
        if not has_compiler(program):
            yield f"there is no compiler here for the {program} example"
            continue
        shell(f"make build/{program} HIP_ARCH=native", folder)
        printed = re.findall(r"\d+\.\d+", shell(f"OMP_TARGET_OFFLOAD=mandatory build/{program}", folder))
        assert_allclose(np.array(printed, float), [X.mean(), X.std()], atol=2e-4)
        yield f"the {program} example follows the CPU"


def run(part, options):
    if not (options.folder / "library").is_dir():
        yield {"note": "library: it is not in this bundle"}
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(options.folder / "library", Path(scratch, "library"))
        for check in (contracts, convection, pinn, ensembles):
            try:
                yield from (
                    {"note": f"library: {note}"} for note in check(folder, options.device.partition(":")[0], options)
                )
            except AssertionError as error:
                yield {"failure": f"library, {check.__name__}: {error}"[:800]}
