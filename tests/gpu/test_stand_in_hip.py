"""The stand-in HIP driver: what differs from CUDA's on the host, and AMD's kernels run from their LLVM IR."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import export, runtime

NO_BINARY_FOR_GPU = 209


@pytest.fixture
def hip(stand_in):
    library = ctypes.CDLL("libamdhip64.so")
    library.hipGetLastError()
    yield library
    library.hipSetDevice(0)


def test_each_thread_has_its_current_device(hip):
    def current():
        hip.hipGetDevice(byref(device := c_int()))
        return device.value

    hip.hipSetDevice(1)
    with ThreadPoolExecutor() as pool:
        assert (current(), pool.submit(current).result()) == (1, 0)


def test_memory_belongs_to_its_device(hip):
    hip.hipMalloc(byref(address := c_void_p()), c_size_t(4))
    assert hip.hipMemset(address, 0, c_size_t(4)) == 0
    hip.hipSetDevice(1)
    assert hip.hipMemset(address, 0, c_size_t(4)) == 1


def test_another_architecture_is_refused_until_the_error_is_read(hip):
    gfx942 = struct.pack("<16sHH28xI12x", b"\x7fELF", 3, 224, 0x4C)
    assert hip.hipModuleLoadData(byref(c_void_p()), gfx942) == NO_BINARY_FOR_GPU
    assert hip.hipDeviceSynchronize() == 0
    assert [hip.hipGetLastError(), hip.hipGetLastError()] == [NO_BINARY_FOR_GPU, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_run_from_their_ir(stand_in, build, dtype):
    def function(x):
        return jnp.tanh(x @ x.T / 50).sum(axis=0) + 0.1 * x.max()

    program = export.inference(function, {"x": export.fixed(64, 128, dtype=dtype)})
    net = runtime.load(build(program, targets=["hip:gfx1100", "hip:gfx90a"]), device="hip:1")
    x = np.random.default_rng(0).normal(size=(64, 128)).astype(dtype)
    with stand_in.counted() as counts:
        found = net(x)
    exact = np.tanh(x.astype(float) @ x.T / 50).sum(axis=0) + 0.1 * float(x.max())
    np.testing.assert_allclose(found, exact, rtol=0, atol=200 * np.finfo(dtype).eps)
    assert counts.launches
