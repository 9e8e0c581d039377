"""The library on the stand-in GPUs: its contract on device pointers, and its manners as a guest."""

# ruff: noqa: F401, F811

import ctypes
import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from test_native_library import (
    WARNINGS,
    assert_close,
    net,
    test_a_bad_checkpoint_is_refused_and_changes_nothing,
    test_a_row_has_the_same_bits_in_any_batch,
    test_a_step_that_is_not_finite_is_named_and_undone,
    test_any_layout_gives_the_packed_result,
    test_bfloat16_is_read_by_python_and_by_c,
    test_checkpoints_pass_between_python_and_c,
    test_each_entry_point_matches_jax,
    test_outputs_that_overlap_are_refused,
    test_overlapping_arrays_give_the_right_answer_unless_an_output_meets_itself,
    test_shared_handles_see_each_change_and_opened_ones_do_not,
    test_state_by_name,
    test_steps_follow_jax,
    test_summed_halves_make_a_step,
    test_wrong_arguments_are_named,
    trainee,
)

from pinnion import export
from support.native_device import Device, GpuHost
from support.native_host import SOURCES, Failure, Host, batch, closure, learner, linked, network, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]


@pytest.fixture(scope="module")
def artifacts(build, require):
    require("cc")
    return [build(make(), make.__name__, ["cpu:host", "native", "cuda", "hip:gfx90a"]) for make in (closure, learner)]


@pytest.fixture(scope="module", params=["cuda", "hip"])
def maker(request):
    return request.param


@pytest.fixture(scope="module")
def opened(maker):
    return functools.partial(GpuHost, device=maker)


@pytest.fixture
def gpu(maker):
    return Device(maker)


def compiled(artifacts, folder, compiler, source, *flags):
    words = [word for artifact in artifacts for word in linked(artifact, *["f90"] * source.endswith("f90"))]
    first, archives = ([word for word in words if str(word).endswith(".a") == end] for end in (False, True))
    run("cc", "-c", SOURCES / "device.c", folder=folder)
    run(compiler, *WARNINGS, *flags, *first, SOURCES / source, "device.o", *archives, "-pthread", "-lm", folder=folder)


def test_from_c_and_100_000_calls_take_no_memory(artifacts, maker, stand_in, tmp_path):
    compiled(artifacts, tmp_path, "cc", "gpu_host.c", "-std=c99")
    allocations = []
    for calls in (["0", "0"], ["100000", "300"] if maker == "cuda" else ["1000", "100"]):
        with stand_in.counted() as counts:
            assert run("./a.out", maker, *calls, folder=tmp_path) == "0\n"
        allocations.append(counts.allocations)
    assert allocations[0] == allocations[1]


def test_from_fortran(artifacts, maker, tmp_path, require):
    flags = ["-std=f2008", "-fcheck=all", "-ffpe-trap=invalid,zero,overflow", "-Wno-compare-reals"]
    compiled(artifacts, tmp_path, require("gfortran"), "gpu_host.f90", *flags)
    assert run("./a.out", maker, folder=tmp_path) == ""


@pytest.mark.parametrize(("rows", "shift"), [(1, 0), (1372, 4), (70001, 8)])
def test_predict_on_contiguous_rows_is_one_launch_and_nothing_else(artifacts, gpu, stand_in, rows, shift):
    net, (x, _) = Host(artifacts[0], device=gpu.maker), batch(rows)
    there, result = gpu.new(x.nbytes + shift) + shift, gpu.new(16 * rows + shift) + shift
    gpu.put(there, x.ctypes.data, x.nbytes)
    with stand_in.counted() as counts:
        net.predict(rows, there, result)
    assert (len(counts.launches), counts.queued, counts.waits, counts.allocations) == (1, 1, 0, 0)
    assert_close(gpu.read(result, (rows, 4)), network()(x))


def test_a_call_waits_only_to_give_the_host_a_number(artifacts, gpu, stand_in):
    net, (x, y) = Host(artifacts[1], device=gpu.maker), batch(70001)
    x, y, doubles, spare = gpu.copy_of(x), gpu.copy_of(y), gpu.copy_of(x.astype(float)), gpu.new(x.nbytes * 2)
    calls = [
        (0, lambda: net.predict_double(70001, doubles, spare)),
        (0, lambda: net.predict(100, spare, spare)),
        (0, lambda: net.gradient(70001, x, y, spare, doubles)),
        (0, lambda: net.get_state("params/layers/0/bias", spare, 8)),
        (0, lambda: net.set_state("params/layers/0/bias", np.ones(8), 8)),
        (1, lambda: net.gradient(9, x, y, spare, np.zeros(1, "int32"))),
        (1, lambda: net.apply(spare, 9)),
        (1, lambda: net.step(9, x, y, np.zeros(2))),
    ]
    for number, (waits, call) in enumerate(calls):
        with stand_in.counted() as counts:
            call()
        assert (counts.waits, counts.allocations) == (waits, 0), number


def test_more_rows_than_are_staged_at_once(artifacts, opened, maker):
    (x, y), net, on_cpu = batch(70001), opened(artifacts[1]), Host(artifacts[1])
    expected, found = on_cpu.evaluate("predict", x)["y"], np.zeros((4, len(x))).T
    net.strided("predict", len(x), np.asfortranarray(x, float), found)
    assert_close(found, expected)
    assert_close(Host(artifacts[1], device=maker).evaluate("predict", x)["y"], expected)
    ours, theirs = (host.evaluate("gradient", x, y) for host in (net, on_cpu))
    assert ours["count"] == len(x)
    assert_close(ours["gradient"] / len(x), theirs["gradient"] / len(x))
    net.strided("predict", len(x), x, x[::-1, :4])
    assert_close(x[::-1, :4], expected)


def test_the_hosts_device_is_used_and_left_current(artifacts, gpu):
    x, _ = batch(3)
    first = gpu.copy_of(x), gpu.new(48)
    gpu.select(1)
    second = gpu.copy_of(x), gpu.new(48)
    current, named = Host(artifacts[0], device=gpu.maker), Host(artifacts[0], device=f"{gpu.maker}:0")
    current.predict(3, *second)
    named.predict(3, *first)
    with pytest.raises(Failure, match=rf"POINTER: 'x' is in the memory of {gpu.maker}:1, but .* Open a handle on each"):
        named.predict(3, *second)
    named.close()
    assert (gpu.current(), gpu.last_error()) == (1, 0)
    assert_close(gpu.read(second[1], (3, 4)), network()(x))
    gpu.select(0)
    assert_close(gpu.read(first[1], (3, 4)), network()(x))


def test_a_graph_follows_the_work_before_it_or_is_refused(artifacts, gpu):
    net, (x, _), first, second = Host(artifacts[0], device=gpu.maker), batch(3), gpu.stream(), gpu.stream()
    there, result = gpu.copy_of(x), gpu.new(48)
    net.set_state("params/layers/2/bias", np.full(4, 100.0), 4)
    net.set_stream(first)
    gpu.begin_capture(first)
    net.set_stream(first)
    net.predict(3, there, result)
    gpu.replay(gpu.end_capture(first), first)
    net.wait()
    assert_close(gpu.read(result, (3, 4)), network()(x) + 100)

    net.predict(3, there, result)
    gpu.begin_capture(second)
    with pytest.raises(Failure, match=r"CAPTURE: .*before the capture begins"):
        net.set_stream(second)
    gpu.end_capture(second)


def test_a_graph_gets_nothing_of_a_call_that_is_refused(artifacts, gpu, stand_in):
    net, (x, y), stream = Host(artifacts[0], device=gpu.maker), batch(3), gpu.blocking_stream()
    there = gpu.copy_of(x)
    gpu.begin_capture(stream)
    with pytest.raises(Failure, match=r"CAPTURE: .*call set_stream first"):
        net.predict(3, there, there)
    net.set_stream(stream)
    with stand_in.counted() as counts, pytest.raises(Failure, match=r"CAPTURE: .*host's memory"):
        net.predict(3, there, y)
    with pytest.raises(Failure, match="CAPTURE"):
        Host(artifacts[0], device=gpu.maker)
    gpu.end_capture(stream)
    assert not counts.launches


def test_an_error_that_hips_host_has_yet_to_ask_for_is_kept(artifacts):
    gpu = Device("hip")
    error = ctypes.CDLL("libamdhip64.so.7").hipSetDevice(9)
    Host(artifacts[0], device="rocm").evaluate("predict", batch(3)[0])
    assert gpu.last_error() == error != 0


def test_each_want_of_memory_is_a_status_and_all_is_given_back(artifacts, gpu, stand_in):
    held, failures = stand_in.activate().stand_in_held, 0
    before, used = held(), stand_in.used(gpu.maker)
    for size in 4 ** np.arange(4, 17):
        with stand_in.memory_limit(used + size):
            try:
                Host(artifacts[1], device=f"{gpu.maker}:0").close()
            except Failure as failure:
                assert re.match("MEMORY: .*on the host or the GPU", str(failure))
                failures += 1
        assert (held(), gpu.last_error()) == (before, 0)
    assert 2 < failures < 13


@pytest.mark.parametrize("name", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:1x", "cpu:0", "vulkan", "cu"])
def test_a_wrong_name_gets_the_right_ones(artifacts, name):
    library, handle = ctypes.CDLL(str(artifacts[0] / "native/libclosure.so")), ctypes.c_void_p(1)
    library.closure_message.restype = ctypes.c_char_p
    message = library.closure_message(library.closure_open_on(ctypes.byref(handle), name.encode()))
    assert b'It takes "cpu", "cuda", "cuda:INDEX", "hip", "hip:INDEX".' in message and handle.value is None


def test_a_gpu_that_is_not_there(artifacts, maker, stand_in):
    with pytest.raises(Failure, match=r"NO_GPU: .*Check the index"):
        Host(artifacts[0], device=f"{maker}:2")
    with stand_in.devices(0), pytest.raises(Failure, match=r"NO_GPU: .*was given a GPU"):
        Host(artifacts[0], device=maker)


OPENER = """
import ctypes, sys
library, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
library.closure_message.restype = ctypes.c_char_p
print(library.closure_message(library.closure_open_on(ctypes.byref(handle), sys.argv[2].encode())).decode())
"""


def test_with_no_driver_it_links_and_serves_the_cpu_and_says_what_is_missing(artifacts, maker, tmp_path, require):
    library = artifacts[0] / "native/libclosure.so"
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run(require("readelf"), "-d", library, folder=tmp_path))
    assert set(needed) <= {"libc", "libm", "libdl"}
    for name in ("libcuda.so.1", "libamdhip64.so.7", "libamdhip64.so.6"):  # which hide any real ones, and cannot load
        (tmp_path / name).write_text("not a library")
    opening = functools.partial(run, sys.executable, "-S", "-c", OPENER, library, folder=tmp_path)
    assert opening("cpu", env={"LD_LIBRARY_PATH": "."}) == "Success.\n"
    assert re.match("The GPU's driver is missing.*LD_LIBRARY_PATH", opening(maker, env={"LD_LIBRARY_PATH": "."}))


def test_kernels_for_other_gpus_are_named(build):
    program = export.inference(lambda x: 2 * x, {"x": export.fixed(2)})
    artifact = build(program, targets=["native", "cuda:sm_120", "hip:gfx942"])
    for maker in ("cuda", "hip"):
        with pytest.raises(Failure, match=r"ARCHITECTURE: .*It has cuda:sm_120, hip:gfx942. Add .*pinnion rebuild"):
            Host(artifact, device=maker)
    assert not Device("hip").last_error()
    export.rebuild(artifact, ["cuda:sm_75"])
    (renamed := artifact.with_name("again")).symlink_to(artifact)  # a library is loaded once for each path
    assert Host(renamed, device="cuda").evaluate("predict", [1, 2])["y"].tolist() == [2, 4]


def test_only_the_first_handle_on_a_gpu_runs_the_check_vectors_and_they_find_a_wrong_weight(
    artifacts, maker, stand_in, tmp_path
):
    manifest, code = Host(artifacts[0]).manifest, (artifacts[0] / "native/libclosure.so").read_bytes()
    checks = safetensors.numpy.load_file(artifacts[0] / "checks.safetensors")
    weights = next(checks[key] for key in manifest.checks["predict_1"].inputs if checks[key].shape == (5, 8))
    for name, factor in (("right", 1), ("wrong", 1.01)):
        (tmp_path / name / "native").mkdir(parents=True)
        (tmp_path / name / "manifest.json").write_bytes((artifacts[0] / "manifest.json").read_bytes())
        (tmp_path / name / "native/libclosure.so").write_bytes(
            code.replace(weights.tobytes(), (weights * factor).tobytes())
        )
    for index, is_first in ((0, True), (0, False), (1, True)):
        with stand_in.counted() as counts:
            Host(tmp_path / "right", device=f"{maker}:{index}").close()
        assert bool(counts.launches) == is_first
        with pytest.raises(Failure, match="WRONG_ANSWER"):
            Host(tmp_path / "wrong", device=f"{maker}:{index}")
    detail = Host(tmp_path / "wrong", device="cpu").function("detail")(None)
    assert b"predict" in detail


def test_a_fault_in_queued_work_is_reported_by_the_next_wait(artifacts, gpu, stand_in):
    net = Host(artifacts[0], device=gpu.maker)
    net.predict(100_000, gpu.new(20), gpu.new(16))
    try:
        with pytest.raises(Failure, match=rf"GPU: On {gpu.maker}:0, 'wait' gave .*\(700\).*hold all their rows"):
            net.wait()
        with pytest.raises(Failure, match="GPU"):
            net.close()
        assert b"(700)" in net.function("detail")(None)
    finally:
        stand_in.recover()
