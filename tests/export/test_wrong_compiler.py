"""A compiler that is wrong, IREE or pinnion's own, is caught, and the right one is blamed."""

import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import export, runtime
from pinnion.export._compile import compiler, cpus
from pinnion.export._kernels.writer import Writer
from pinnion.export._targets.cpu import Cpu
from pinnion.export.program.stages import Entry, Program, Stage
from pinnion.runtime import PinnionError
from support.commands import pinnion
from support.native_host import Failure, Host

X = np.arange(4, dtype="float32")
PROGRAM = export.inference(lambda x: x * 3, {"x": export.fixed(4)})
FAULTS = {
    "wrong": lambda text: text.replace("arith.mulf", "arith.addf"),
    "unreadable": lambda text: text.replace("arith.mulf", "arith.unknown"),
    "crash": lambda text: {}[text] if "arith.mulf" in text else text,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINNION_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def spoil(monkeypatch):
    emit = Writer.emit
    return lambda fault: monkeypatch.setattr(Writer, "emit", lambda self, text: emit(self, FAULTS[fault](text)))


@pytest.mark.parametrize(
    ("fault", "why"), [("wrong", "a check"), ("unreadable", "to compile"), ("crash", "to compile")]
)
def test_a_build_goes_on_without_our_kernels(build, spoil, fault, why):
    spoil(fault)
    with pytest.warns(UserWarning, match=f"pinnion's kernels failed {why}, so it has IREE's") as warned:
        path = build(PROGRAM, targets=["cpu:host"])
    assert ("pinnion's kernels disagree with JAX" in str(warned[0].message)) == (fault == "wrong")
    np.testing.assert_array_equal(runtime.load(path)(X), X * 3)
    assert f"left to IREE: pinnion's kernels failed {why}" in pinnion("inspect", path).out


@pytest.mark.slow
def test_so_does_that_of_a_library(build, spoil, require):
    require("cc")
    spoil("wrong")
    with pytest.warns(UserWarning, match="failed a check") as warned:
        path = build(PROGRAM, targets=["native"])
    assert str(warned[-1].message).startswith("On native")
    Host(path).predict(X, y := np.zeros_like(X))
    np.testing.assert_array_equal(y, X * 3)


@pytest.mark.slow
def test_so_does_that_for_a_gpu(build, spoil, stand_in):
    spoil("crash")
    with pytest.warns(UserWarning, match="failed to compile") as warned:
        path = build(PROGRAM, targets=["cuda"])
    assert any(str(warning.message).startswith("On cuda") for warning in warned)
    np.testing.assert_array_equal(runtime.load(path, device="cuda")(X), X * 3)


def test_code_that_its_build_could_not_run_is_checked_when_it_is_opened(build, spoil, monkeypatch, require):
    require("cc")
    targets = ["cpu:host", f"native:{cpus.own_level().name}"]
    spoil("wrong")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="checks itself"):
        patch.setattr(cpus.Cpu, "runs_here", False)
        path = build(PROGRAM, targets=targets)
    with pytest.raises(PinnionError, match=r"pinnion's kernels disagree with JAX on cpu(.|\n)*pinnion rebuild"):
        runtime.load(path)
    with pytest.raises(Failure, match="WRONG_ANSWER"):
        Host(path)


@pytest.mark.slow
def test_the_vectors_catch_a_miscompile_beyond_a_threshold(build, monkeypatch):
    def model(x):
        square = x * x
        once = jnp.where(x < 5, square, 0)
        return {"a": square, "b": once, "c": jnp.where(x < 5, once, 0)}

    monkeypatch.setattr(compiler, "FLAGS", [flag for flag in compiler.FLAGS if "fuse-multi-use" not in flag])
    monkeypatch.delenv("PINNION_VERIFY_IR")
    with pytest.raises(PinnionError, match=r"IREE disagrees with JAX .* 'c' of predict"):
        build(export.inference(model, {"x": export.rows(8)}), targets=["cpu:host"])


@pytest.mark.parametrize(
    ("target", "message"),
    [("cpu:host", "as 3 workers"), pytest.param("native", "where JAX gave", marks=pytest.mark.slow)],
)
def test_a_split_stage_is_checked_as_several_workers(build, monkeypatch, require, target, message):
    def whole_for_each(call):
        return {"total": call.state["params/w"] * (call.work[0] + 1)}, {}

    if target == "native":
        require("cc")
        monkeypatch.setattr(Cpu, "check", lambda *_: None)
    program = Program({"params/w": X}, {"losses": Entry({}, [Stage("total", whole_for_each, "split")])})
    with pytest.raises(PinnionError, match=message):
        build(program, targets=[target])


def test_inspect_says_what_our_kernels_cover_and_verify_what_it_compared(build):
    def model(x):
        return {"total": jnp.zeros(1).at[x.astype(int) % 1].add(x), "root": jnp.sqrt(x - jnp.array([0, 0, 0, np.inf]))}

    path = build(export.inference(model, {"x": export.fixed(4)}, examples={"x": X}), targets=["cpu:host"])
    assert "dispatches; IREE has 1 with iree_linalg_ext.scatter" in pinnion("inspect", path).out
    assert "in 4 finite values" in pinnion("verify", path).out
