"""Two libraries, one that evaluates and one that trains, called through ctypes and from C, C++ and Fortran."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from pinnion import runtime
from pinnion.export._compile import cpus
from pinnion.runtime.format.checkpoint import _checksum, steps_taken
from support import ROOT
from support.native_host import SOURCES, Failure, Host, batch, closure, learner, linked, loss, network, run

ADAM = optax.adam(0.01)
BUSY = 13
WARNINGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")
KERNEL, BIAS = "params/layers/0/kernel", "params/layers/0/bias"


@pytest.fixture(scope="module")
def artifacts(build, require):
    require("cc")
    level = cpus.own_level().name.replace("-v4", "-v3")  # valgrind has no AVX-512
    return [build(make(), make.__name__, ["cpu:host", f"native:{level}"]) for make in (closure, learner)]


@pytest.fixture(scope="module")
def opened():
    return Host


@pytest.fixture
def net(artifacts, opened):
    return opened(artifacts[0])


@pytest.fixture
def trainee(artifacts, opened):
    return opened(artifacts[1])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_same_state(host, state):
    np.testing.assert_equal(host.state, state)


@nnx.jit
def derivatives_by_jax(model, x, tangent, cotangent):
    return jax.jvp(model, [x], [tangent])[1], jax.vjp(model, x)[1](cotangent)[0], jax.vmap(jax.jacobian(model))(x)


@nnx.jit
def step_by_jax(model, optimizer, x, y):
    optimizer.update(model, nnx.grad(lambda model: loss(model, x, y)[0].mean())(model))


def trained_by_jax(batches):
    model = network()
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    for x, y in batches:
        step_by_jax(model, optimizer, x, y)
    return model


# Evaluation


def test_each_entry_point_matches_jax(net):
    (x, w), v = batch(4500), batch(4500, 1)[0]
    tangent, cotangent, jacobian = derivatives_by_jax(network(), x, v, w)
    assert_close(net.evaluate("predict", x)["y"], network()(x))
    assert_close(net.evaluate("jvp", x, v)["y"], tangent)
    assert_close(net.evaluate("vjp", x, w)["x"], cotangent)
    assert_close(net.evaluate("jacobian", x)["jacobian"], jacobian)


def test_a_row_has_the_same_bits_in_any_batch(net):
    x, _ = batch(9000)
    whole = net.evaluate("predict", x)["y"]
    for rows in [*range(40), 127, 128, 129, 1372, 4097]:
        np.testing.assert_array_equal(net.evaluate("predict", x[rows : 2 * rows])["y"], whole[rows : 2 * rows])


@st.composite
def laid_out(draw, shape, on_gpu):
    """An array in any order, precision and alignment, with gaps and reversed axes; and the memory that it lies in."""
    dtype = np.dtype(draw(st.sampled_from(["float32", "float64"])))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    outer = [shape[axis] * abs(steps[axis]) + draw(st.sampled_from([0, 3])) for axis in order]
    shift = draw(st.sampled_from(range(0, 64, dtype.itemsize if on_gpu else 1)))
    memory = np.ndarray(outer, dtype, bytearray(np.prod(outer) * 8 + 64), shift)
    memory[...] = -7
    array = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return array[tuple(map(slice, shape))], memory


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(data=st.data(), rows=st.sampled_from([1, 3, 4, 7, 16, 150]), entry=st.sampled_from(["predict", "jacobian"]))
def test_any_layout_gives_the_packed_result(artifacts, opened, data, rows, entry):
    net, (x, _) = opened(artifacts[0]), batch(rows)
    (expected,) = net.evaluate(entry, x).values()
    (source, _), (result, memory) = (data.draw(laid_out(array.shape, opened is not Host)) for array in (x, expected))
    source[...] = x
    net.strided(entry, rows, source, result)
    np.testing.assert_array_equal(result, expected)
    assert (memory != -7).sum() == expected.size
    net.close()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(data=st.data(), rows=st.sampled_from([1, 2, 17, 600]))
def test_overlapping_arrays_give_the_right_answer_unless_an_output_meets_itself(artifacts, opened, data, rows):
    net, memory = opened(artifacts[0]), np.sin(np.arange(20000, dtype="float32"))
    strides = st.tuples(st.integers(-12, 12), st.sampled_from([1, 1, 2, 3, -1, rows]))
    first, second = data.draw(strides), data.draw(strides)
    places = [
        10000 + data.draw(st.integers(0, 12)) + np.moveaxis(np.indices((rows, size)), 0, -1) @ steps
        for size, steps in ((5, first), (4, second))
    ]
    x, y = (
        np.lib.stride_tricks.as_strided(memory[place[0, 0] :], place.shape, 4 * np.array(steps))
        for place, steps in zip(places, (first, second), strict=True)
    )
    expected = memory.copy()
    if np.unique(places[1]).size < y.size:
        with pytest.raises(Failure, match=r"ARGUMENT: .*two elements of 'y' in one place"):
            net.strided("predict", rows, x, y)
    else:
        expected[places[1]] = net.evaluate("predict", x.copy())["y"]
        net.strided("predict", rows, x, y)
    np.testing.assert_array_equal(memory, expected)
    net.close()


def test_outputs_that_overlap_are_refused(trainee):
    gradient = np.zeros(trainee.manifest.entries["apply"].inputs["gradient"].shape, "float32")
    with pytest.raises(Failure, match=r"ARGUMENT: .*outputs 'gradient' and 'count' that overlap"):
        trainee.gradient(3, *batch(3), gradient, gradient[-1:])


def test_wrong_arguments_are_named(net):
    x, y = batch(3)
    net.predict(0, None, None)
    with pytest.raises(Failure, match="SHAPE: predict was given -1 rows"):
        net.predict(-1, x, y)
    with pytest.raises(Failure, match="ARGUMENT: predict was given a null pointer for 'y'"):
        net.predict(3, x, None)
    with pytest.raises(Failure, match="ARGUMENT: predict was given a null pointer for 'x'"):
        net.predict_strided(3, None, None)
    with pytest.raises(Failure, match="ARGUMENT: predict cannot take 'x' as type 7"):
        net.predict_strided(3, np.array([x.ctypes.data, 7, 0, 0, 0]), np.array([y.ctypes.data, 0, 0, 0, 0]))


def test_the_self_test_finds_a_wrong_weight(net, tmp_path):
    net.verify()
    (tmp_path / "native").mkdir()
    (tmp_path / "manifest.json").write_bytes((net.artifact / "manifest.json").read_bytes())
    code = (net.artifact / "native/libclosure.so").read_bytes()
    checks = safetensors.numpy.load_file(net.artifact / "checks.safetensors")
    weights = next(checks[key] for key in net.manifest.checks["predict_1"].inputs if checks[key].shape == (5, 8))
    (tmp_path / "native/libclosure.so").write_bytes(code.replace(weights.tobytes(), (weights * 1.01).tobytes()))
    with pytest.raises(Failure, match=r"WRONG_ANSWER: predict_1 gives .* where JAX gave"):
        Host(tmp_path).verify()


# Training


def test_steps_follow_jax(trainee):
    batches = [batch(rows, rows) for rows in (1, 33, 20000)]
    losses = np.zeros(2)
    for x, y in batches:
        trainee.step(len(x), x, y, losses)
    per_row, metrics = loss(trained_by_jax(batches[:-1]), x, y)
    assert_close(losses, [per_row.mean(), metrics["largest"].mean()])
    assert_close(trainee.evaluate("predict", x)["y"], trained_by_jax(batches)(x))


def test_summed_halves_make_a_step(trainee):
    x, y = batch(100)
    parts = [trainee.evaluate("gradient", x[rows], y[rows]) for rows in (slice(0), slice(37), slice(37, None))]
    assert [part["count"] for part in parts] == [0, 37, 63]
    trainee.apply(sum(part["gradient"] for part in parts), 100)
    assert_close(trainee.read(KERNEL), trained_by_jax([(x, y)]).layers[0].kernel[...])


def test_a_step_that_is_not_finite_is_named_and_undone(trainee):
    x, y = batch(40)
    trainee.step(40, x, y, None)
    state, size = trainee.state, trainee.manifest.entries["apply"].inputs["gradient"].shape
    y[39] = np.inf
    with pytest.raises(Failure, match="NOT_FINITE: Step 2 is not finite: 'loss' is infinite, 'largest' is infinite"):
        trainee.step(40, x, y, None)
    with pytest.raises(Failure, match="NOT_FINITE: Step 2 is not finite: the gradient or the updated weights"):
        trainee.apply(np.full(size, np.nan, "float32"), 1)
    with pytest.raises(Failure, match="ARGUMENT: apply needs a 'count' of at least 1"):
        trainee.apply(np.ones(size, "float32"), -1)
    with pytest.raises(Failure, match="SHAPE: step was given 0 rows"):
        trainee.step(0, x, y, None)
    assert_same_state(trainee, state)
    trainee.step(39, x, y, None)
    assert trainee.read("training/step") == 2


def test_shared_handles_see_each_change_and_opened_ones_do_not(trainee, opened):
    x, y = batch(10)
    sharing, apart = opened(trainee.artifact, trainee), opened(trainee.artifact)
    first = trainee.state
    trainee.step(10, x, y, None)
    trained = trainee.evaluate("predict", x)
    trainee.close()
    np.testing.assert_equal(sharing.evaluate("predict", x), trained)
    assert_same_state(apart, first)
    assert np.abs(sharing.read(KERNEL) - first[KERNEL]).min() > 0


def test_a_handle_and_its_state_are_busy_during_another_threads_step(trainee):
    sharing, (x, y), count = Host(trainee.artifact, trainee), batch(1000), np.zeros(1, np.int64)
    waiting, deadline = {trainee, sharing}, time.monotonic() + 60

    def train():
        while waiting and time.monotonic() < deadline:
            with contextlib.suppress(Failure):
                trainee.step(len(x), x, y, None)

    (thread := threading.Thread(target=train)).start()
    while waiting and thread.is_alive():
        for host in list(waiting):
            if host.function("state_size")(host.handle, KERNEL.encode(), count.ctypes) == BUSY:
                waiting.remove(host)
    thread.join()
    assert not waiting and sharing.function("detail")(sharing.handle).startswith(b"Another thread")
    assert_same_state(sharing, trainee.state)


def test_state_by_name(trainee):
    count, values = np.zeros(1, np.int64), np.arange(8, dtype="float32")
    trainee.state_size(KERNEL, count)
    trainee.set_state_float(BIAS, values, 8)
    trainee.set_state("training/step", np.array(12.0), 1)
    state = trainee.state
    assert (count, state["training/step"], state[BIAS].tolist()) == (40, 12, values.tolist())
    with pytest.raises(Failure, match="NAME: The state has no 'bias'"):
        trainee.get_state_float("bias", values, 8)
    with pytest.raises(Failure, match=f"SHAPE: '{BIAS}' has 8 numbers, but the array given has 7"):
        trainee.set_state_float(BIAS, values, 7)
    for wrong in (0.5, 2.0**31, np.nan):
        with pytest.raises(Failure, match="ARGUMENT: 'training/step' holds integers"):
            trainee.set_state("training/step", np.array(wrong), 1)
    assert_same_state(trainee, state)


# Checkpoints


def test_checkpoints_pass_between_python_and_c(trainee, net, opened, tmp_path):
    x, y = batch(50)
    python = runtime.load(trainee.artifact)
    python.step(x, y)
    python.save(tmp_path / "python")
    trainee.restore(tmp_path / "python")
    assert_same_state(trainee, python.state)

    trainee.step(50, x, y, None)
    trainee.save(tmp_path / "c")
    python.restore(tmp_path / "c")
    assert_same_state(trainee, python.state)
    assert python.history["step"].tolist() == [1, 2]

    data = (tmp_path / "c").read_bytes()
    buffer = ctypes.create_string_buffer(len(data))
    trainee.save_buffer(buffer, len(data))
    assert buffer.raw == data
    net.restore_buffer(data, len(data))  # a program that only evaluates takes the weights
    assert_close(net.evaluate("predict", x)["y"], trained_by_jax([(x, y)] * 2)(x))

    resumed = opened(trainee.artifact)
    resumed.restore(tmp_path / "c")
    for host in (trainee, resumed):
        host.step(50, x, y, None)
    assert_same_state(resumed, trainee.state)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"format": "1", "crc32": "00000000"}])
def test_bfloat16_is_read_by_python_and_by_c(net, tmp_path, metadata):
    python = runtime.load(net.artifact)
    rounded = {name: (array + 1).astype(jax.numpy.bfloat16) for name, array in python.state.items()}
    rounded[BIAS] = python.state[BIAS] + 1
    data = safetensors.numpy.save(rounded, metadata)
    (tmp_path / "rounded").write_bytes(data)
    (tmp_path / "short").write_bytes(data[:-1])
    for host in (python, net):
        with pytest.raises((Failure, runtime.PinnionError), match="damaged"):
            host.restore(tmp_path / "short")
        host.restore(tmp_path / "rounded")
        assert_same_state(host, {name: array.astype("float32") for name, array in rounded.items()})


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_converted_checkpoint_is_not_called_damaged(net, tmp_path, dtype):
    python = runtime.load(net.artifact)
    converted = python.state | {KERNEL: python.state[KERNEL].astype(dtype)}
    (tmp_path / "converted").write_bytes(checkpoint(converted, crc32=_checksum(python.state)))
    message = f"converted after it was saved: its '{KERNEL}' is .*{dtype[-2:]}, where .*32. Use the original"
    for host in (python, net):
        with pytest.raises((Failure, runtime.PinnionError), match=message):
            host.restore(tmp_path / "converted")


def rewritten(data, **changes):
    """With the header as Python's json writes it, which escapes all but ASCII."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]) | changes).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def checkpoint(arrays, **metadata):
    return safetensors.numpy.save(arrays, {"format": "1", "crc32": _checksum(arrays)} | metadata)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda state: b"", "DAMAGED: .*no safetensors header"),
        (lambda state: b"time,value\n" * 100, "DAMAGED: .*no safetensors header"),
        (lambda state: checkpoint(state)[:-1], "DAMAGED: .*cut short"),
        (lambda state: checkpoint(state) + b"\0", "DAMAGED: .*longer than"),
        (lambda state: checkpoint(state)[:-1] + b"\x55", "DAMAGED: .*wrong checksum"),
        (lambda state: checkpoint(state).replace(b"shape", b"shade"), "DAMAGED: .*header cannot be read"),
        (lambda state: safetensors.numpy.save(state), "FOREIGN: .*not a pinnion checkpoint"),
        (lambda state: rewritten(checkpoint(state), __metadata__=None), "FOREIGN: .*not a pinnion checkpoint"),
        (lambda state: rewritten(checkpoint(state | {"aθ温𝜃": np.ones(1)})), "FOREIGN: .*also holds 'aθ温𝜃'"),
        (lambda state: checkpoint(state, format="2"), "FOREIGN: .*format 2, newer"),
        (lambda state: checkpoint(state | {'a "b"\x01': np.ones(1)}), "FOREIGN: .*also holds 'a \"b\"\x01'"),
        (lambda state: checkpoint({k: v for k, v in state.items() if k != BIAS}), f"FOREIGN: .*has no '{BIAS}'"),
        (lambda state: checkpoint(state | {KERNEL: np.ones((8, 5), "f")}), f"FOREIGN: .*shape or type for '{KERNEL}'"),
        (lambda state: checkpoint(state | {KERNEL: np.ones((5, 8), "i")}), f"FOREIGN: .*shape or type for '{KERNEL}'"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(net, tmp_path, make, message):
    state = net.state
    (tmp_path / "bad").write_bytes(make({name: array.astype("float32") + 1 for name, array in state.items()}))
    with pytest.raises(Failure, match=message):
        net.restore(tmp_path / "bad")
    assert_same_state(net, state)


def test_files_that_cannot_be_used_are_named(net, tmp_path):
    with pytest.raises(Failure, match=r"FILE: Cannot read .*absent: No such file"):
        net.restore(tmp_path / "absent")
    with pytest.raises(Failure, match=r"FILE: Cannot read .*Is a directory"):
        net.restore(tmp_path)
    with pytest.raises(Failure, match=r"FILE: Cannot write .*absent/file: No such file"):
        net.save(tmp_path / "absent/file")


SAVER = """
import ctypes, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv[2])] * 2)
library, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
library.learner_open(ctypes.byref(handle))
while True:
    if status := library.learner_save(handle, b"saved"):
        sys.exit(status)
    print(flush=True)
"""


def test_a_failed_or_killed_save_leaves_a_whole_file(trainee, tmp_path):
    trainee.save(tmp_path / "saved")
    whole = (tmp_path / "saved").read_bytes()
    command = [sys.executable, "-S", "-c", SAVER, trainee.artifact / "native/liblearner.so"]
    assert subprocess.run([*command, "1000"], cwd=tmp_path, timeout=60).returncode == 7  # as with a full disk
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [whole]
    for delay in np.linspace(0, 0.005, 10):
        with subprocess.Popen([*command, "1000000"], cwd=tmp_path, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        assert saver.returncode == -signal.SIGKILL
        assert (tmp_path / "saved").read_bytes() == whole


# From compiled programs


def c_host(artifacts, folder, *compiler):
    libraries = [word for artifact in artifacts for word in linked(artifact)]
    wrapped = "-Wl,--wrap=malloc,--wrap=calloc"
    run(*compiler, *WARNINGS, SOURCES / "host.c", "-x", "none", *libraries, wrapped, "-pthread", "-lm", folder=folder)


def test_a_million_calls_and_100_000_steps_from_c_take_no_memory(artifacts, tmp_path):
    c_host(artifacts, tmp_path, "cc", "-std=c99")
    assert run("./a.out", "1000000", "100000", folder=tmp_path).split() == ["0", "0"]
    assert steps_taken(tmp_path / "trained.safetensors") == 100_100


def test_from_cpp_under_address_sanitizer(artifacts, tmp_path, require):
    c_host(artifacts, tmp_path, require("c++"), "-std=c++11", "-fsanitize=address", "-x", "c++")
    assert run("./a.out", "100", "100", folder=tmp_path).split()[0] == "0"


@pytest.mark.slow
def test_under_valgrind(artifacts, tmp_path, require):
    c_host(artifacts, tmp_path, "cc", "-std=c99")
    valgrind = [require("valgrind"), "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]
    printed = run(*valgrind, "./a.out", "10", "10", folder=tmp_path, env=os.environ | {"UNDER_VALGRIND": "1"})
    assert printed.split()[0] == "0"


@pytest.mark.slow
def test_the_support_code_itself_under_sanitizers(build, tmp_path, monkeypatch):
    compiler = ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    monkeypatch.setenv("CC", " ".join(compiler))
    c_host([build(make(), make.__name__, ["native"]) for make in (closure, learner)], tmp_path, *compiler)
    assert run("./a.out", "100", "100", folder=tmp_path).split()[0] == "0"


def test_rows_along_several_axes_from_fortran(artifacts, tmp_path, require):
    include, module, library = linked(artifacts[1], "f90")
    flags = ["-std=f2008", "-fcheck=all", "-Wno-compare-reals", include]
    run(require("gfortran"), *WARNINGS, *flags, module, SOURCES / "fields.f90", library, folder=tmp_path)
    assert run("./a.out", folder=tmp_path).split() == ["passed"]


def test_from_fortran_with_traps_and_threads(artifacts, tmp_path, require):
    modules = [word for artifact in artifacts for word in linked(artifact, "f90")]
    flags = ["-std=f2008", "-fopenmp", "-fcheck=all", "-ffpe-trap=invalid,zero,overflow", "-Wno-compare-reals"]
    sources, libraries = ([word for word in modules if str(word).endswith(end)] for end in (".f90", ".a"))
    run(require("gfortran"), *WARNINGS, *flags, *sources, SOURCES / "host.f90", *libraries, folder=tmp_path)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    *shapes, not_finite = done.stdout.splitlines()
    assert shapes == [
        "predict needs 'x' with the shape (5, n), not (157, 5). For x(point, feature), pass points_first=.true.",
        "predict needs 'y' with the shape (4, 150), not (4, 149). Give every array the same number of points.",
        "predict needs 'x' with the shape (5, n), not (4, 150).",
        "predict needs 'x' with the shape (n, 5), not (5, 150). For x(feature, point), leave out points_first.",
    ]
    assert not_finite.startswith("Step 3 is not finite: 'loss' is nan")
    assert "closure: Cannot read the checkpoint absent.safetensors: No such file" in done.stderr

    *arrays, losses = np.split(np.fromfile(tmp_path / "results.bin", "float32"), 150 * np.cumsum([5, 4, 4, 5, 20]))
    x, y, *derivatives = (array.reshape(150, -1) for array in arrays)
    assert_close(y, network()(x))
    for found, expected in zip(derivatives, derivatives_by_jax(network(), x, x**2, y), strict=True):
        assert_close(found.ravel(), expected.ravel())
    assert_close(losses[0], loss(network(), x, x[:, :4])[0].mean())
    trained = runtime.load(artifacts[1])
    trained.restore(tmp_path / "trained.safetensors")
    assert_close(trained(x), trained_by_jax([(x, x[:, :4])] * 2)(x))


PLUGIN_HOST = """
#include <assert.h>
#include <dlfcn.h>
#include "closure.h"
#include "learner.h"

int main(void)
{
    void *plugin = dlopen("./plugin.so", RTLD_NOW);
    int (*predict)(closure_t *, int64_t, const float *, float *) = dlsym(plugin, "closure_predict");
    int (*close)(closure_t *) = dlsym(plugin, "closure_close");
    closure_t *net, *first, *next;
    float x[5] = {1}, ours[4], theirs[4];
    assert(predict != closure_predict && !closure_open(&net) && !closure_share(net, &first));
    assert(!closure_predict(net, 1, x, ours) && !predict(first, 1, x, theirs) && ours[3] == theirs[3]);
    assert(learner_verify((learner_t *)net) == LEARNER_ERROR_HANDLE && !close(first));
    for (int i = 0; i < USES; i++)
        assert(!closure_share(net, &next) && predict(first, 1, x, theirs) == CLOSURE_ERROR_HANDLE && !close(next));
}
"""


@pytest.mark.parametrize("uses", [10, pytest.param(1_100_000, marks=pytest.mark.slow)])  # more than a seat can count
def test_a_handle_works_in_a_plugins_copy_of_its_library_until_it_is_closed(artifacts, tmp_path, uses):
    (tmp_path / "main.c").write_text(PLUGIN_HOST.replace("USES", str(uses)))
    run("cc", "-shared", "-Wl,-u,closure_predict", *linked(artifacts[0]), "-lm", "-o", "plugin.so", folder=tmp_path)
    run("cc", "main.c", *linked(artifacts[0]), *linked(artifacts[1]), "-ldl", "-lm", folder=tmp_path)
    run("./a.out", folder=tmp_path)


def test_a_library_needs_only_libc_and_has_only_its_own_names(artifacts, require):
    native = artifacts[1] / "native"
    needed = re.findall(r"NEEDED.*\[(lib\w+)", run(require("readelf"), "-d", "liblearner.so", folder=native))
    assert set(needed) <= {"libc", "libm"}
    symbols = re.findall(r" (\w) (\S+)", run("nm", "liblearner.a", folder=native))
    assert all(name.startswith("learner_") for kind, name in symbols if kind in "TRDB")
    assert not [name for _, name in symbols if re.search("exit|abort|pthread|assert", name)]
    assert [name for kind, name in symbols if kind in "bB"] == ["seats"]  # the table of handles is all that is written
    sections = re.findall(r"^\.(?:data|tdata|tbss)\s+(\d+)", run("size", "-A", "liblearner.a", folder=native), re.M)
    assert set(sections) == {"0"}


def documented(language):
    page = (ROOT / "docs" / "embedding.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


@pytest.fixture
def project(artifacts, tmp_path):
    """The programs of docs/embedding.md, beside a copy of the artifact that they use."""
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "artifacts/closure").symlink_to(artifacts[0])
    (tmp_path / "ocean.c").write_text(documented("c")[0])
    (tmp_path / "ocean.f90").write_text(documented("fortran")[0].replace("x(27,", "x(5,").replace("y(3,", "y(4,"))
    return tmp_path


def test_the_documented_commands_link(project, require):
    require("gfortran")
    from_fortran, from_c = (run(f"{line.strip()} && ./ocean", shell=True, folder=project) for line in documented("sh"))
    assert np.isfinite(np.array(from_fortran.split(), float)).tolist() == [True] * 4
    assert from_c == ""


def test_pkg_config(project, require):
    environment = os.environ | {"PKG_CONFIG_PATH": "artifacts/closure/native"}
    flags = run(require("pkg-config"), "--cflags", "--libs", "closure", folder=project, env=environment)
    run("cc", "ocean.c", *flags.split(), folder=project)
    assert run("./a.out", folder=project) == ""


@pytest.mark.slow
def test_cmake(project, require):
    require("gfortran")
    (project / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(ocean C Fortran)
        add_executable(ocean ocean.f90)
        {documented("cmake")[0]}
        foreach(kind closure shared)
          add_executable(${{kind}} ocean.c)
          target_link_libraries(${{kind}} PRIVATE closure::${{kind}})
        endforeach()
        find_package(PkgConfig)
        pkg_check_modules(NET REQUIRED IMPORTED_TARGET closure)
        add_executable(by_pkg_config ocean.c)
        target_link_libraries(by_pkg_config PRIVATE PkgConfig::NET)
    """)
    environment = os.environ | {"PKG_CONFIG_PATH": str(project / "artifacts/closure/native")}
    run(require("cmake"), "-B", "build", folder=project, env=environment)
    run("cmake", "--build", "build", folder=project)
    assert [len(run(f"build/{name}", folder=project).split()) for name in ("ocean", "closure", "shared")] == [4, 0, 0]
    assert run("build/by_pkg_config", folder=project) == ""
