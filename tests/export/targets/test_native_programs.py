"""Programs that stretch the native target: control flow, every type, awkward names, tile sizes and other CPUs."""

import ctypes
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pinnion import export, runtime, train
from pinnion.export._compile import tuning
from pinnion.export._targets.native import _hal, _memory, _processor, _schedule
from pinnion.export._targets.native._blob import Blob
from pinnion.runtime import PinnionError
from pinnion.runtime.support import processor
from support.native_host import Failure, Host, batch, linked, run

pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture(scope="module")
def compiler(require):
    return require("cc")


def test_loops_and_branches_match_jax(build, monkeypatch):
    plain = tuning.cpu_flags(
        tuning.Settings(), False
    )  # IREE's own kernels, which leave all control flow to the schedule
    monkeypatch.setattr(tuning, "cpu_flags", lambda *_: plain)
    table = np.linspace(-1, 1, 400, dtype="float32").reshape(20, 20)

    def model(x, turns):
        def turn(carry):  # each array takes the place of another, so last round's must outlive this one's
            i, a, b, c = carry
            inner = jax.lax.fori_loop(0, i % 3, lambda _, v: jnp.roll(v, 1) + a, c)
            branches = [lambda: inner @ table / 10, lambda: a[::-1] - b, lambda: a]
            return i + 1, b, c, jax.lax.switch(i % 3, branches) / 2

        _, a, b, c = jax.lax.while_loop(lambda carry: carry[0] < turns, turn, (0, x, x**2, jnp.ones(20)))
        sums = jax.lax.scan(lambda total, row: (total + row @ a, total), 0.0, table)[1]
        return {"a": a, "b": b, "c": c, "sums": sums, "same": x, "constant": table[0]}

    program = export.inference(model, {"x": export.fixed(20), "turns": export.fixed(dtype="int32")})
    net, x, reference = Host(build(program, targets=["native"])), table[3], jax.jit(model)
    for turns in (0, 1, 2, 3, 4, 11):
        found = net.evaluate("predict", x, turns)
        for name, expected in reference(x, turns).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=f"{name} after {turns}")


@pytest.mark.slow
def test_operations_that_cut_the_schedule_into_pieces_match_jax(build):
    def model(x, index, half):
        def turn(v, _):
            return jnp.sort(v).at[index].add(v[jnp.argmax(v)]) / 2, jnp.argmin(v)

        v, places = jax.lax.scan(turn, x, length=5)
        solved = jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(8), v)
        chosen = jax.lax.cond(v[0] > 0, lambda: jnp.cumsum(solved), lambda: jax.lax.top_k(solved, 8)[0])
        return {"chosen": chosen, "places": places, "spectrum": jnp.fft.fft(v), "half": half * jnp.float16([1, 2])}

    inputs = {"x": export.fixed(8), "index": export.fixed(3, dtype="int32"), "half": export.fixed(2, dtype="float16")}
    net = Host(build(export.inference(model, inputs), targets=["native"]))
    for sign in (1, -1):
        arguments = sign * np.linspace(1, 2, 8, dtype="float32"), np.int32([7, 0, 7]), np.float16([0.5, 3])
        found = net.evaluate("predict", *arguments)
        for name, expected in jax.jit(model)(*arguments).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4, err_msg=name)


def mixed(z, index, mask, scale, grid):
    return {"int": z * scale, "N": jnp.where(mask, index, -index), "size": ~mask, "θ*": grid.swapaxes(1, 2) * 2}


MIXED = {
    "n": export.rows(2, dtype="complex64"),
    "X": export.rows(dtype="int16"),
    "x": export.rows(dtype="bool"),
    '2m "T"); exit(1': export.fixed(),
    "a" * 100: export.rows(2, 3),
}

MIXED_IN_C = """
#include <complex.h>
#include <math.h>
#include <stdio.h>
#include "math_net.h"
int main(void) {
    float complex z[2] = {1 + 2 * I, 3}, scaled[2];
    float grid[6] = {0, 1, 2, 3, 4, 5}, turned[6];
    int16_t index = 7, signed_index;
    uint8_t mask = 0, opposite;
    math_net_t *net;
    int status = math_net_open(&net) || math_net_predict(net, 1, (float *)z, &index, &mask, 10, grid,
                                                         (float *)scaled, &signed_index, &opposite, turned);
    printf("%g %d %d %g", cimag(scaled[0]), signed_index, opposite, turned[1]);
    return status;
}
"""

MIXED_IN_FORTRAN = """
use, intrinsic :: iso_c_binding
use math_net
type(math_net_t) :: net
complex(8) :: z(3, 2) = (1, 2), scaled(3, 2)
real(8) :: grid(3, 2, 3) = 0, turned(3, 3, 2)
integer(2) :: index(5) = [1, 2, 3, 4, 5], signed(3)
logical(c_bool) :: mask(3) = [.true., .false., .true.], opposite(3)
z(3, 1) = (5, 6)
grid(2, 1, 3) = 4
call net%open()
call net%predict(z, index(::2), mask, 10d0, grid, scaled, signed, opposite, turned, points_first=.true.)
print *, nint(aimag(scaled(3, :))), signed, opposite, nint(turned(2, 3, 1))
end
"""


@pytest.mark.slow
def test_every_type_and_awkward_names(build, tmp_path, require):
    artifact = build(export.inference(mixed, MIXED), "math", ["native"])
    random = np.random.default_rng(0)
    z = random.normal(size=(2, 21, 2)).astype("float32").view("complex64")[..., 0].T
    inputs = z, np.arange(21, dtype="int16"), random.random(21) < 0.5, np.float32(3), random.random((21, 2, 3), "f")
    np.testing.assert_equal(Host(artifact).evaluate("predict", *inputs), jax.tree.map(np.asarray, mixed(*inputs)))

    (tmp_path / "main.c").write_text(MIXED_IN_C)
    run("cc", "-Wall", "-Werror", "main.c", *linked(artifact), "-lm", folder=tmp_path)
    assert run("./a.out", folder=tmp_path) == "20 -7 1 6"
    assert re.search(r"x_1\(n\): int16; 'X' in Python.*\n.*x_2\(n\)", (artifact / "native/math_net.f90").read_text())
    (tmp_path / "main.f90").write_text(MIXED_IN_FORTRAN)
    _, module, library = linked(artifact, "f90")
    run(require("gfortran"), "-std=f2008", module, "main.f90", library, folder=tmp_path)
    assert " ".join(run("./a.out", folder=tmp_path).split()) == "60 20 1 -3 5 F T F 8"


@pytest.mark.slow
def test_artifacts_with_one_kernel_or_none_link_together(build, tmp_path, require):
    models = {"net": lambda x: 2 * x, "values": lambda x: 3 * x, "x": lambda x: x}
    artifacts = [build(export.inference(f, {"x": export.fixed(2)}), name, ["native"]) for name, f in models.items()]
    lines = [*(f"use {name}" for name in models), *(f"type({name}_t) :: my_{name}" for name in models)]
    lines.append("real :: a(2) = [1, 2], b(2)")
    lines += [f"call my_{name}%open(); call my_{name}%predict(a, b); print *, nint(b)" for name in models]
    (tmp_path / "main.f90").write_text("\n".join([*lines, "end"]))
    _, modules, libraries = zip(*(linked(artifact, "f90") for artifact in artifacts), strict=True)
    run(require("gfortran"), *modules, "main.f90", *libraries, folder=tmp_path)
    assert run("./a.out", folder=tmp_path).split() == ["2", "4", "3", "6", "1", "2"]


def differs_at_one_row(x):
    return x * (3.0000002 if len(x) == 1 else 3)


def differs_by_place(x):
    return x * jnp.where((jnp.arange(len(x)) == 100)[:, None], 3.0000002, 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model may mix its rows")
@pytest.mark.parametrize("model", [differs_at_one_row, differs_by_place])
def test_tile_sizes_that_change_the_bits_are_dropped(build, model):
    net = Host(build(export.inference(model, {"x": export.rows(5)}), targets=["native"]))
    net.verify()
    kept = "16, 128" if model is differs_at_one_row else "1, 16."
    assert f"the same bits: {kept}" in (net.artifact / "native/net.h").read_text()
    for rows in (1, 2, 17, 128, 5000):
        x, _ = batch(rows)
        np.testing.assert_array_equal(net.evaluate("predict", x)["y"], 3 * x)


@pytest.mark.slow
@pytest.mark.skipif(
    processor.machine() != "x86_64" or "xop" in processor.features(), reason="needs an x86 CPU without XOP"
)
def test_a_cpu_that_lacks_features_gets_a_status(build):
    with pytest.warns(UserWarning, match="cannot run bdver2 code, so the native library checks itself"):
        artifact = build(export.inference(lambda x: 2 * x, {"x": export.rows()}), targets=["native:bdver2"])
    library, handle = ctypes.CDLL(str(artifact / "native/libnet.so")), ctypes.c_void_p(1)
    library.net_message.restype = ctypes.c_char_p
    message = library.net_message(library.net_open(ctypes.byref(handle))).decode()
    assert message.startswith("This CPU lacks features")
    assert "bdver2" in message and "xop" in message
    assert handle.value is None


def test_each_feature_that_a_target_may_need_is_asked_for():
    asked = [feature for bits in (*_processor._CPUID.values(), *_processor._HWCAPS) for feature in bits]
    assert sorted(asked) == sorted(processor.FEATURES)


def test_rebuilding_takes_the_trained_state_and_keeps_the_identity(build, tmp_path):
    program = export.inference(lambda w, x: w["k"] * x, {"x": export.fixed(1)}, variables={"k": np.float32(2)})
    python = runtime.load(build(dataclasses.replace(program, identity="one problem")))
    (name,) = python.state
    python.set_state({name: np.float32(5)})
    python.save(python.path / "state.safetensors")
    net = Host(export.rebuild(python.path, ["native"]))
    assert net.evaluate("predict", [3])["y"] == 15
    assert not any(b"/tmp" in file.read_bytes() for file in (python.path / "native").iterdir())

    runtime.load(build(dataclasses.replace(program, identity="another"))).save(tmp_path / "other")
    with pytest.raises(Failure, match=r"FOREIGN: .*trained on a different problem"):
        net.restore(tmp_path / "other")


def test_without_a_compiler_the_error_says_what_to_install(build, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(PinnionError, match="apt install gcc"):
        build(export.inference(lambda x: 2 * x, {"x": export.fixed(2)}), targets=["native"])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [export.rows, lambda *shape: export.fixed(300, *shape)])
@pytest.mark.usefixtures("few_tiles")
def test_statistics_and_random_streams_move_as_in_python(build, shape):
    rngs = nnx.Rngs(0)
    normalise = [] if shape(5).rows else [nnx.BatchNorm(4, rngs=rngs)]
    model = nnx.Sequential(nnx.Linear(5, 4, use_bias=False, rngs=rngs), *normalise, nnx.Dropout(0.3, rngs=rngs))

    def loss(model, x, y):
        return ((model(x) - y) ** 2).mean(-1 if shape(5).rows else None)

    program = export.training(model, loss, optax.sgd(0.1), {"x": shape(5)}, {"y": shape(4)})
    artifact = build(program, targets=["cpu:host", "native"])
    python, net, rows = runtime.load(artifact), Host(artifact), [20000] * shape(5).rows
    for seed in range(3):
        x, y = batch(*rows or [300], seed)
        python.step(x, y)
        net.step(*rows, x, y, None)
    for name, expected in python.state.items():
        np.testing.assert_allclose(net.read(name), expected, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_a_pinn_changes_optimiser_and_points_as_in_python(build):
    problem = train.ODE(lambda u, t: 1j * u, 1 + 0j, (0, 1))
    optimizer = [(optax.adam(1e-2), 12), (train.LBFGS(), 3), train.GaussNewton()]
    program = train.program(problem, network=train.MLP(6, 1), optimizer=optimizer, points=train.Adaptive(32))
    artifact = build(program, targets=["cpu:host", "native"])
    python, net = runtime.load(artifact), Host(artifact)
    losses = np.zeros(len(net.manifest.entries["step"].reports))
    for _ in range(30):
        net.step(losses)
        np.testing.assert_allclose(losses, list(python.step().values()), rtol=1e-6)
    t = np.linspace(0, 1, 9)
    np.testing.assert_allclose(net.evaluate("predict", t[:, None])["y"], np.exp(1j * t), atol=1e-3)


# The translator


def schedule(body):
    return _hal.read(
        f"module {{ util.func @f(%a: !hal.buffer, %allocator: !hal.allocator) {{ {body}\nutil.return }} }}"
    )


def test_an_unknown_operation_is_refused():
    module = schedule("%n = hal.buffer.length<%a : !hal.buffer> : index")
    with pytest.raises(PinnionError, match=r"cannot translate 'hal\.buffer\.length'"):
        _schedule.translate(module, {"f": _schedule.Signature(1, [])}, Blob())


def test_memory_is_reused_once_its_contents_are_dead():
    constants = "%size = arith.constant 100 : index\n%zero = arith.constant 0 : i32\n%any = arith.constant 0 : i64"
    allocate = "%b{} = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%zero) usage(%zero) : "
    allocate += "!hal.buffer{{%size}}"
    use = "%n{0} = hal.buffer.load<%b{0} : !hal.buffer>[%size] : i32"
    lines = [constants, allocate.format(0), allocate.format(1), use.format(0), allocate.format(2), use.format(1)]
    places = _memory.plan(schedule("\n".join(lines)).functions["f"])
    offsets = [places[buffer].offset for buffer in sorted(places, key=lambda value: value.name)]
    assert sorted(offsets) == [0, 0, 128]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dense<[[1.500000e+00, 0xFF800000]]> : tensor<1x2xf32>", np.float32([1.5, -np.inf])),
        ("dense<-2> : tensor<3xi16>", np.int16([-2, -2, -2])),
        ("dense<(1.0,2.0)> : tensor<2xcomplex<f64>>", np.array([1 + 2j, 1 + 2j])),
        ("dense<[true, false]> : tensor<2xi1>", np.uint8([1, 0])),
        ('dense<"0x003C0040"> : tensor<2xf16>', np.float16([1, 2])),
        ("dense<> : tensor<0xf32>", np.zeros(0)),
        ("#util.composite<3xi8, [\n dense<7> : tensor<ui8>,\n dense<0> : vector<2xi8>,\n]>", np.uint8([7, 0, 0])),
        ("#util.byte_pattern<1> : tensor<2xi16>", np.int16([257, 257])),
    ],
)
def test_constants_are_read_exactly(text, expected):
    assert _hal._data(text) == expected.tobytes()
