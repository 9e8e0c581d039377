"""The runtime as a guest of CUDA's and HIP's drivers, on their stand-ins, which run work only when it is waited for."""

import ctypes
import dataclasses
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from pinnion import export, runtime, train
from pinnion.runtime import PinnionError
from pinnion.runtime._devices import dlpack
from pinnion.runtime.format.artifact import read_manifest, write_manifest

pytestmark = pytest.mark.usefixtures("stand_in")

BAD_STEP = 8


@pytest.fixture(autouse=True)
def _no_earlier_models():
    """Unloading a model waits and frees, so one that is collected in the middle of a test would change its counts."""
    gc.collect()


@pytest.fixture(scope="module")
def doubler(build):
    program = export.inference(lambda w, x: w["gain"] * x, {"x": export.rows(3)}, variables={"gain": np.float32(2)})
    return build(program, targets=["cuda"])


@pytest.fixture(scope="module")
def through_iree(doubler, tmp_path_factory):
    return export.rebuild(shutil.copytree(doubler, tmp_path_factory.mktemp("iree") / "net"), kernels="iree")


@pytest.fixture(params=["doubler", "through_iree"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def net(doubler):
    return runtime.load(doubler, device="cuda")


@pytest.fixture(scope="module")
def trainer(build):
    program = export.training(
        lambda weights, x: x @ weights["kernel"],
        lambda model, x: ((model(x) - 1) ** 2).mean(-1),
        optax.sgd(0.1),
        {"x": export.rows(3)},
        {},
        variables={"kernel": np.zeros((3, 1), np.float32)},
    )
    return build(program, targets=["cuda"])


@pytest.fixture(scope="module")
def pinn(build):
    """Its learning rate is NaN in one step."""
    x, u = sp.Symbol("x"), sp.Function("u")
    problem = train.Problem([sp.Eq(u(x).diff(x), u(x))], [sp.Eq(u(0), 1)], domain={x: (0, 1)})
    optimizer = optax.sgd(lambda step: jnp.where(step + 1 == BAD_STEP, jnp.nan, 1e-2))
    options = {"network": train.MLP(4, 1), "points": train.Sobol(16), "dtype": "float32"}
    return build(train.program(problem, optimizer=optimizer, **options), targets=["cuda"])


@pytest.fixture
def cuda(stand_in):
    """The driver as a host program has it, with GPU 0 current."""
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert not driver.cuInit(0) + driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    assert not driver.cuCtxPushCurrent_v2(context)
    yield driver
    driver.cuCtxPopCurrent_v2(None)


def rows(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 3)).astype(np.float32)


def handle(make, *arguments):
    made = c_void_p()
    assert not make(byref(made), *arguments)
    return made


def in_use(cuda):
    free, total = c_size_t(), c_size_t()
    assert not cuda.cuMemGetInfo_v2(byref(free), byref(total))
    return total.value - free.value


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", f"import sys, os\nfrom pinnion import runtime\n{code}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)
    return done.stdout + done.stderr


def only(library, stand_in, folder):
    """A folder with just that name for a driver."""
    for name in (library, "libstand_in.so"):
        (folder / name).symlink_to(stand_in.folder() / name)
    return str(folder)


# The queue


def test_predict_on_device_rows_neither_waits_nor_allocates(net, stand_in):
    x = net.put(rows(1372))
    net(net(x))
    with stand_in.counted() as counts:
        y = net(net(x))
    assert (counts.queued, counts.waits, counts.allocations) == (2, 0, 0)
    assert_array_equal(np.asarray(y), 4 * rows(1372))


def test_the_host_may_change_its_array_as_soon_as_a_call_returns(net):
    x = rows(1_500_000)  # more than the pinned memory holds
    held = [net.put(x[:5]), net.put(x), net.put(x[5:9])]
    x[:] = 0
    for array, part in zip(held, (slice(5), slice(None), slice(5, 9)), strict=True):
        assert_array_equal(np.asarray(array), rows(1_500_000)[part])


def test_the_hosts_rows_take_bounded_memory(net, stand_in, cuda):
    x = rows(2_000_000)
    with stand_in.memory_limit(in_use(cuda) + x.nbytes):
        assert_array_equal(net(x), 2 * x)


def test_varying_sizes_share_the_pool(net, cuda):
    before = in_use(cuda)
    for n in range(1000, 2000, 7):
        net.put(rows(n))
    assert in_use(cuda) - before < 6 * rows(2000).nbytes


@pytest.mark.slow
def test_fit_waits_only_for_its_callback(pinn, stand_in):
    net, alone, seen = runtime.load(pinn, device="cuda"), runtime.load(pinn, device="cuda"), {}
    with stand_in.counted() as counts:
        net.fit(6, seen.__setitem__, every=3)
    assert (counts.waits, counts.copies, counts.fills) == (2, 2, 0)
    with stand_in.counted() as counts:
        losses = [alone.step() for _ in range(6)]
    assert counts.waits == 6
    assert seen == {3: losses[2], 6: losses[5]}
    assert_equal(net.state, alone.state)


@pytest.mark.slow
def test_a_queued_step_that_is_not_finite_keeps_the_good_ones(pinn):
    net, good = runtime.load(pinn, device="cuda"), runtime.load(pinn, device="cuda")
    with pytest.raises(PinnionError, match=f"Step {BAD_STEP} is not finite"):
        net.fit(20)
    good.fit(BAD_STEP - 1)
    assert net.steps == BAD_STEP - 1
    assert_equal(net.state, good.state)


@pytest.mark.slow
def test_sums_over_chunks_stay_on_the_device(trainer, stand_in):
    net = runtime.load(trainer, device="cuda")
    x = rows(2 * net.manifest.entries["step"].stages[0].functions[-1].rows + 5)
    with stand_in.counted() as counts:
        net.step(x)
    assert counts.waits == 1
    assert_allclose(net.state["params/kernel"][:, 0], 0.2 * x.mean(0, dtype=np.float64), atol=1e-6)


def test_one_row_is_padded_by_doubling(trainer, stand_in):
    net = runtime.load(trainer, device="cuda")
    x = net.put(rows(1))
    with stand_in.counted() as counts:
        gradient, _ = net.gradient(x)
    assert counts.copies <= 12
    assert_allclose(np.asarray(gradient), -2 * rows(1)[0])


@pytest.mark.slow
def test_only_a_loop_of_unknown_length_reads_back(build, stand_in):
    def halve(x):
        return x[::-1] / 2  # every block needs another's results, so each turn is launched by itself

    def loops(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, halve, jax.lax.fori_loop(0, 50, lambda _, x: halve(x), x))

    net = runtime.load(build(export.inference(loops, {"x": export.fixed(300_000)}), targets=["cuda"]), device="cuda")
    x = np.linspace(0, 1, 300_000, dtype=np.float32)
    waits = []
    for turns in (3, 5):
        given = net.put(x * np.float32(2 ** (50 + turns)))
        with stand_in.counted() as counts:
            y = net(given)
        waits.append(counts.waits)
        assert_array_equal(np.asarray(y), x[::-1])
    assert waits[0] + 2 == waits[1] < 50


def test_a_target_with_only_irees_module_runs(through_iree, tmp_path):
    path = shutil.copytree(through_iree, tmp_path / "net")
    manifest = read_manifest(path)
    targets = tuple(dataclasses.replace(target, files=target.files[:1]) for target in manifest.targets)
    write_manifest(path, dataclasses.replace(manifest, targets=targets, format=1))
    net = runtime.load(path, device="cuda")
    assert_array_equal(np.asarray(net(net.put(rows(70)))), 2 * rows(70))


# Other users of the GPU


def test_the_threads_context_is_left_as_it_was(either, cuda):
    before = handle(cuda.cuCtxGetCurrent).value
    net = runtime.load(either, device="cuda:1")
    assert_array_equal(net(rows(5)), 2 * rows(5))
    del net
    gc.collect()
    runtime.load(either, device="cuda:1")  # which unloads the first
    assert handle(cuda.cuCtxGetCurrent).value == before


def test_a_thread_with_no_context_calls_and_frees(either, cuda, stand_in):
    net = runtime.load(either, device="cuda:1")
    held = [net.put(rows(999))]

    def work():
        result = np.asarray(net(held.pop()))
        return result, handle(cuda.cuCtxGetCurrent).value

    with ThreadPoolExecutor(1) as pool:
        result, context = pool.submit(work).result()
    assert context is None
    assert_array_equal(result, 2 * rows(999))
    with stand_in.counted() as counts:
        net.put(rows(999))
    assert counts.allocations == 0


def test_an_input_by_dlpack_waits_for_its_producer(either, cuda):
    net, x = runtime.load(either, device="cuda"), rows(9)
    own, memory = handle(cuda.cuStreamCreate, 1), handle(cuda.cuMemAlloc_v2, c_size_t(x.nbytes))

    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream=None):
            if stream is not None:
                event = handle(cuda.cuEventCreate, 0)
                assert not cuda.cuEventRecord(event, own) + cuda.cuStreamWaitEvent(c_void_p(stream), event, 0)
            return dlpack.capsule(net._device, memory.value, x.shape, x.dtype)

    cuda.cuMemcpyHtoDAsync_v2(memory, c_void_p(x.ctypes.data), c_size_t(x.nbytes), own)
    y = net(Tensor())
    assert not cuda.cuMemFree_v2(memory)
    assert_array_equal(np.asarray(y), 2 * x)


def test_lent_memory_is_ready_and_is_not_reused_under_its_consumer(net, cuda):
    own, seen = handle(cuda.cuStreamCreate, 1), rows(777) * 0
    kept = handle(cuda.cuMemAlloc_v2, c_size_t(seen.nbytes))
    capsule, address, _ = dlpack.borrow(net._device, net(net.put(rows(777))), own.value)
    cuda.cuMemcpyDtoDAsync_v2(kept, c_void_p(address), c_size_t(seen.nbytes), own)
    del capsule  # as PyTorch does, with its own work still queued
    others = [net.put(rows(777, seed=1)).wait() for _ in range(8)]
    assert address in [other._memory[0] for other in others]
    cuda.cuMemcpyDtoHAsync_v2(c_void_p(seen.ctypes.data), kept, c_size_t(seen.nbytes), own)
    assert_array_equal(seen, 2 * rows(777))


def test_an_array_of_another_gpu_or_with_gaps_is_refused(net, doubler):
    class Tensor:
        def __init__(self, place, capsule):
            self.__dlpack_device__, self.__dlpack__ = lambda: place, lambda stream: capsule()

    with pytest.raises(PinnionError, match="on another device than the model, which is on cuda:0"):
        net(Tensor((2, 1), rows(4).__dlpack__))
    with pytest.raises(PinnionError, match="Make it contiguous"):
        net(Tensor((2, 0), rows(4)[::2].__dlpack__))


# HIP


@pytest.fixture(scope="module", params=["pinnion", "iree"])
def for_hip(request, doubler, tmp_path_factory):
    """The stand-in is a gfx90a, so the module that is tried first is refused."""
    path = shutil.copytree(doubler, tmp_path_factory.mktemp("hip") / "net")
    return export.rebuild(path, ["hip:gfx90a", "hip:gfx1100"], kernels=request.param)


def test_hip_keeps_the_threads_device_and_is_left_with_no_error(for_hip):
    hip, current = ctypes.CDLL("libamdhip64.so.7"), c_int(-1)
    hip.hipSetDevice(0), hip.hipGetLastError()
    net = runtime.load(for_hip, device="rocm:1")
    assert (net.device, net.target) == ("hip:1", "hip:gfx90a")
    assert_array_equal(np.asarray(net(net.put(rows(70)))), 2 * rows(70))
    assert (hip.hipGetDevice(byref(current)), current.value, hip.hipGetLastError()) == (0, 0, 0)


def test_hips_versioned_library_is_enough(for_hip, stand_in, tmp_path, monkeypatch):
    monkeypatch.delenv("IREE_HIP_DYLIB_PATH", raising=False)
    code = "print(runtime.load(sys.argv[1], device='hip')([[1, 2, 3]]))"
    assert python(code, for_hip, LD_LIBRARY_PATH=only("libamdhip64.so.6", stand_in, tmp_path)) == "[[2. 4. 6.]]\n"


# Running out of memory


def test_running_out_of_memory_loses_nothing(trainer, stand_in, cuda):
    net = runtime.load(trainer, device="cuda")
    net.step(rows(9))
    before = net.state
    with stand_in.memory_limit(1), pytest.raises(PinnionError, match=r"cuda:0 has no memory .* fewer rows"):
        held = []
        while True:  # until the pool has nothing left either
            held.append(net.put(rows(9)))
            net.gradient(rows(9))
    assert_equal(net.state, before)
    assert np.isfinite(net.step(rows(9))["loss"])


def test_the_pool_is_given_up_before_memory_runs_out(net, stand_in, cuda):
    net.put(rows(500_000))
    with stand_in.memory_limit(in_use(cuda)):
        assert_array_equal(np.asarray(net.put(rows(300_000))), rows(300_000))


# Finding a GPU


@pytest.mark.parametrize(
    "name", ["OMPI_COMM_WORLD_LOCAL_RANK", "FLUX_TASK_LOCAL_ID", "PMI_LOCAL_RANK", "SLURM_LOCALID"]
)
def test_each_rank_takes_a_gpu_by_its_local_rank(doubler, name, monkeypatch):
    monkeypatch.setenv(name, "3")
    assert runtime.load(doubler, device="cuda").device == "cuda:1"
    assert runtime.load(doubler, device="cuda:0").device == "cuda:0"


def test_the_versioned_library_is_enough_for_our_kernels(doubler, through_iree, stand_in, tmp_path):
    folder = only("libcuda.so.1", stand_in, tmp_path)
    code = "print(runtime.load(sys.argv[1], device='cuda')([[1, 2, 3]]))"
    assert python(code, doubler, LD_LIBRARY_PATH=folder) == "[[2. 4. 6.]]\n"
    assert "It needs the name libcuda.so" in python(code, through_iree, LD_LIBRARY_PATH=folder)


def test_the_devices_command_says_why_a_back_end_is_unavailable():
    code = "from pinnion import cli; cli.main(['devices'])"
    assert "cuda:1    stand-in 1" in python(code)
    assert "No cuda device is available: cuInit gave CUDA_ERROR_NO_DEVICE" in python(code, STAND_IN_DEVICES="0")


def test_a_forked_child_is_told_what_to_do(doubler):
    code = """
net = runtime.load(sys.argv[1], device="cuda")
if not os.fork():
    for call in lambda: net([[1, 2, 3]]), lambda: runtime.load(sys.argv[1], device="cuda"):
        try:
            call()
        except runtime.PinnionError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(net([[1, 2, 3]]))
"""
    text = python(code, doubler)
    assert text.count("does not survive a fork") == 2 and "[[2. 4. 6.]]" in text
