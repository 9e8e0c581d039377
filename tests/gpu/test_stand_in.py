"""The stand-in CUDA driver shows each kind of mistake that it is there to show."""

import ctypes
import mmap
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64

import numpy as np
import pytest

from pinnion import export, runtime
from support import ROOT

MODULE = """
.version 7.6
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry kernel(.param .u64 data)
{
    .reg .pred %p<4>;
    .reg .b32 %r<16>;
    .reg .b64 %rd<8>;
    ld.param.u64 %rd0, [data];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    mov.u32 %r1, tile;
    mad.lo.u32 %r2, %r0, 4, %r1;
    BODY
    ret;
}
"""  # %r0 is the thread, %rd1 its word of `data`, and %r2 its word of `tile`
DOUBLE = "ld.global.f32 %r3, [%rd1]; add.rn.f32 %r3, %r3, %r3; st.global.f32 [%rd1], %r3;"
REVERSE = """ld.global.b32 %r3, [%rd1]; st.shared.b32 [%r2], %r3; bar.sync 0;
    mad.lo.s32 %r4, %r0, -4, %r1; ld.shared.b32 %r3, [%r4+252]; st.global.b32 [%rd1], %r3;"""
VALUES = np.arange(64, dtype=np.float32)


class Refused(Exception):
    pass


class Driver:
    """`driver.MemFree(address)` calls cuMemFree, and raises the error's name."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name):
        def call(*arguments):
            wide = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
            if error := getattr(self.library, "cu" + name)(*wide):
                text = ctypes.c_char_p()
                self.library.cuGetErrorName(error, byref(text))
                raise Refused(text.value.decode())

        return call

    def new(self, name, *arguments):
        getattr(self, name)(byref(handle := c_uint64()), *arguments)
        return handle.value

    def use(self, device):
        self.CtxSetCurrent(self.new("DevicePrimaryCtxRetain", device))

    def upload(self, values):
        address = self.new("MemAlloc_v2", values.nbytes)
        self.MemcpyHtoD_v2(address, values.ctypes, values.nbytes)
        self.CtxSynchronize()
        return address

    def download(self, address, like=VALUES):
        self.MemcpyDtoH_v2((values := np.empty_like(like)).ctypes, address, like.nbytes)
        return values

    def kernel(self, body):
        module = self.new("ModuleLoadData", MODULE.replace("BODY", body).encode())
        return self.new("ModuleGetFunction", module, b"kernel")

    def launch(self, kernel, address, *, blocks=1, threads=64, shared=256, stream=0):
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(parameter := c_uint64(address)))
        self.LaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, shared, stream, parameters, None)
        parameter.value = 0  # the driver must have copied it

    def run(self, body, values=VALUES, **options):
        self.launch(self.kernel(body), address := self.upload(values), **options)
        return self.download(address, values)


@pytest.fixture
def cuda(stand_in):
    driver = Driver()
    driver.Init(0)
    driver.CtxPushCurrent_v2(driver.new("DevicePrimaryCtxRetain", 0))
    yield driver
    stand_in.recover()
    driver.CtxPopCurrent_v2(None)


@pytest.mark.parametrize("wait", ["none", "stream", "event", "context", "other stream", "free"])
def test_work_is_held_back_until_a_wait(cuda, wait):
    address, stream, event = cuda.upload(VALUES), cuda.new("StreamCreate", 1), cuda.new("EventCreate", 0)
    cuda.launch(cuda.kernel(DOUBLE), address, stream=stream)
    cuda.EventRecord(event, stream)
    {
        "none": lambda: None,
        "stream": lambda: cuda.StreamSynchronize(stream),
        "event": lambda: cuda.EventSynchronize(event),
        "context": cuda.CtxSynchronize,
        "other stream": lambda: cuda.StreamWaitEvent(0, event, 0),
        "free": lambda: cuda.MemFree_v2(cuda.new("MemAlloc_v2", 4)),
    }[wait]()
    np.testing.assert_array_equal(cuda.download(address), VALUES if wait == "none" else 2 * VALUES)


def test_the_null_stream_waits_for_blocking_streams(cuda):
    np.testing.assert_array_equal(cuda.run(DOUBLE, stream=cuda.new("StreamCreate", 0)), 2 * VALUES)


def test_pageable_memory_is_copied_at_once_and_pinned_memory_later(cuda):
    address, stream, pinned = (
        cuda.new("MemAlloc_v2", 256),
        cuda.new("StreamCreate", 1),
        cuda.new("MemHostAlloc", 256, 0),
    )
    view, pageable = np.ctypeslib.as_array((ctypes.c_float * 64).from_address(pinned)), VALUES.copy()
    cuda.MemcpyHtoDAsync_v2(address, pageable.ctypes, 256, stream)
    pageable[:] = 0
    cuda.MemcpyDtoHAsync_v2(pinned, address, 256, stream)
    assert np.isnan(view).all()
    cuda.MemcpyDtoHAsync_v2(pageable.ctypes, address, 256, stream)
    np.testing.assert_array_equal([view, pageable], [VALUES, VALUES])


def test_new_memory_holds_nan(cuda):
    assert np.isnan(cuda.download(cuda.new("MemAlloc_v2", 256))).all()
    assert np.isnan(cuda.run("ld.shared.b32 %r3, [%r2]; st.global.b32 [%rd1], %r3;")).all()


def test_a_missing_barrier_shows(cuda, stand_in):
    racy = []
    for order in ("forwards", "backwards", "shuffled"):
        with stand_in.order(order):
            np.testing.assert_array_equal(cuda.run(REVERSE), VALUES[::-1])
            racy.append(tuple(np.isnan(cuda.run(REVERSE.replace("bar.sync 0;", "")))))
    assert all(map(any, racy))
    assert racy[0] != racy[1]


def test_the_order_of_blocks_varies_by_default(cuda):
    last = {
        cuda.run("mov.u32 %r3, %ctaid.x; st.global.b32 [%rd0], %r3;", np.int32([0]), blocks=9)[0] for _ in range(60)
    }
    assert last > {0, 8}


def test_lanes_exchange_values(cuda):
    shuffle = "ld.global.b32 %r3, [%rd1]; shfl.sync.{} %r4|%p0, %r3, 3, 31, -1; st.global.b32 [%rd1], %r4;"
    lanes = np.arange(64)
    np.testing.assert_array_equal(cuda.run(shuffle.format("bfly.b32")), lanes ^ 3)
    np.testing.assert_array_equal(cuda.run(shuffle.format("idx.b32")), lanes // 32 * 32 + 3)
    np.testing.assert_array_equal(cuda.run(shuffle.format("down.b32")), np.where(lanes % 32 < 29, lanes + 3, lanes))


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("div.s32 %r3, -7, 2", -3),
        ("div.s32 %r3, -2147483648, -1", -(2**31)),
        ("rem.u32 %r3, -1, 10", 5),
        ("mul.hi.s32 %r3, -65536, 196608", -3),
        ("shl.b32 %r3, 1, 32", 0),
        ("shr.s32 %r3, -8, 40", -1),
        ("shr.u32 %r3, -8, 29", 7),
        ("bfe.s32 %r3, 0xE0, 4, 4", -2),
        ("bfi.b32 %r3, 5, 0xFFF, 4, 4", 0xF5F),
        ("prmt.b32 %r3, 0x00008011, 0x22, 0x2904", 0xFF1122),
        ("shf.l.wrap.b32 %r3, -1, 1, 36", 31),
        ("clz.b64 %r3, 1", 63),
        ("cvt.s32.s8 %r3, 0x1FE", -2),
        ("cvt.rni.s32.f32 %r3, 0f40200000", 2),
        ("cvt.rzi.s32.f32 %r3, 0f7F800000", 2**31 - 1),
        ("cvt.rzi.u32.f32 %r3, 0fC0200000", 0),
        ("min.f32 %r3, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.s32 %r3, 1, 2, %p0", 2),
        ("setp.eq.s32 %p0, 1, 1; setp.lt.and.s32 %p1, 1, 2, !%p0; selp.s32 %r3, 1, 2, %p1", 2),
        ("mov.b64 %rd2, {5, 6}; mov.b64 {_, %r3}, %rd2", 6),
    ],
)
def test_instructions_at_their_edges(cuda, instruction, expected):
    assert cuda.run(f"{instruction}; st.global.b32 [%rd0], %r3;", np.int32([0]), threads=1) == expected


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("ld.global.b32 %r3, [%rd1+8]; st.shared.b32 [%r2], %r3;", "ILLEGAL_ADDRESS", "out of bounds in global"),
        ("st.global.b32 [%rd1+4], %r0;", "ILLEGAL_ADDRESS", "out of bounds in global"),
        ("st.global.b32 [%rd1+-4], %r0;", "ILLEGAL_ADDRESS", "out of bounds in global"),
        ("st.shared.b32 [%r2+8], %r0;", "ILLEGAL_ADDRESS", "out of bounds in shared"),
        ("st.shared.b32 [%r2+-4], %r0;", "ILLEGAL_ADDRESS", "out of bounds in shared"),
        ("st.global.v2.b32 [%rd0+4], {%r0, %r0};", "MISALIGNED_ADDRESS", "misaligned or wild address in global"),
        ("st.shared.v4.b32 [tile+8], {%r0, %r0, %r0, %r0};", "MISALIGNED_ADDRESS", "misaligned address in shared"),
        ("setp.eq.u32 %p0, %r0, 5; @%p0 bra past; bar.sync 0; past:", "LAUNCH_FAILED", "not at the same barrier"),
    ],
)
def test_a_kernels_mistake_is_explained_and_sticks(cuda, capfd, body, error, message):
    cuda.launch(cuda.kernel(body), cuda.upload(VALUES[:63]), threads=63)
    for later in (cuda.CtxSynchronize, lambda: cuda.upload(VALUES)):
        with pytest.raises(Refused, match=error):
            later()
    assert message in capfd.readouterr().err


def test_an_unknown_instruction_is_an_error(cuda, capfd):
    with pytest.raises(Refused, match="INVALID_PTX"):
        cuda.run("add.rz.f32 %r3, %r0, %r0;")
    assert "unknown instruction: add.rz.f32" in capfd.readouterr().err


def test_much_shared_memory_must_be_asked_for(cuda):
    kernel, address = cuda.kernel("st.shared.b32 [%r2+98048], %r0;" + DOUBLE), cuda.upload(VALUES)
    with pytest.raises(Refused, match="INVALID_VALUE"):
        cuda.launch(kernel, address, shared=96 << 10)
    cuda.FuncSetAttribute(kernel, 8, 96 << 10)
    cuda.launch(kernel, address, shared=96 << 10)
    np.testing.assert_array_equal(cuda.download(address), 2 * VALUES)


def test_memory_runs_out(cuda, stand_in):
    with stand_in.memory_limit(1 << 40):
        cuda.MemGetInfo_v2(byref(free := c_uint64()), byref(total := c_uint64()))
    with stand_in.memory_limit(total.value - free.value + 1000):
        first = cuda.new("MemAlloc_v2", 600)
        with pytest.raises(Refused, match="OUT_OF_MEMORY"):
            cuda.new("MemAlloc_v2", 600)
        cuda.MemFree_v2(first)
        assert cuda.new("MemAlloc_v2", 600)


def test_each_device_has_its_own_context_and_memory(cuda, capfd):
    address, kernel = cuda.upload(VALUES), cuda.kernel(DOUBLE)
    cuda.use(1)
    np.testing.assert_array_equal(cuda.run(DOUBLE), 2 * VALUES)
    with pytest.raises(Refused, match="INVALID_VALUE"):
        cuda.download(address)
    with pytest.raises(Refused, match="INVALID_HANDLE"):
        cuda.launch(kernel, address)
    cuda.launch(cuda.kernel(DOUBLE), address)
    with pytest.raises(Refused, match="ILLEGAL_ADDRESS"):
        cuda.CtxSynchronize()
    assert "runs on device 1 with memory of device 0" in capfd.readouterr().err
    cuda.use(0)
    np.testing.assert_array_equal(cuda.download(address), VALUES)


def test_a_thread_with_no_context_is_refused(cuda):
    with ThreadPoolExecutor() as pool, pytest.raises(Refused, match="INVALID_CONTEXT"):
        pool.submit(cuda.MemFree_v2, cuda.upload(VALUES)).result()


def test_host_and_device_cannot_read_each_others_memory(cuda):
    assert cuda.upload(VALUES) >> 56  # beyond what the host can address
    pageable = np.frombuffer(mmap.mmap(-1, 256), np.float32)
    cuda.launch(cuda.kernel(DOUBLE), pageable.ctypes.data)
    with pytest.raises(Refused, match="ILLEGAL_ADDRESS"):
        cuda.CtxSynchronize()


def test_counts(cuda, stand_in):
    loop = "mov.u32 %r5, 0; again: add.u32 %r5, %r5, 1; setp.le.u32 %p0, %r5, %r0; @%p0 bra again;"
    with stand_in.counted() as counts:
        address = cuda.new("MemAlloc_v2", 256)
        cuda.MemsetD32Async(address, 0, 64, 0)
        cuda.launch(cuda.kernel(loop + DOUBLE), address, blocks=2)
        cuda.download(address)
    instructions = [10 + 3 * (thread + 1) for thread in range(64)]
    launch = stand_in.Launch("kernel", 2, 64, 256, max(instructions), 2 * sum(instructions), read=512, written=512)
    assert counts == stand_in.Counts([launch], copies=1, fills=1, waits=1, allocations=1)
    assert (counts.queued, counts.serial) == (3, 202)


def test_an_artifact_verifies_in_a_child_process(stand_in, build):
    folder = build(export.inference(lambda x: (x @ x.T).sum(), {"x": export.fixed(40, 64)}), targets=["cuda"])
    command = [sys.executable, ROOT / "tests/support/stand_in", sys.executable, "-m", "pinnion.cli", "verify", folder]
    done = subprocess.run([*command, "--device", "cuda:1"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search(r"stand-in: \d+ queued \([1-9]\d* launches", done.stderr)


def test_the_devices_are_there_for_a_test_that_asks(stand_in):
    assert {"cuda:0", "cuda:1"} <= {name.split()[0] for name in runtime.devices()}
    with stand_in.devices(0):
        assert not any(name.startswith("cuda") for name in runtime.devices())
