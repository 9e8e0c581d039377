"""`pinnion train` loses nothing: not to a signal, a kill, a full disk, a NaN or another trainer."""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from pinnion import runtime
from pinnion.cli._training.batches import Batches
from pinnion.runtime.format.manifest import Array
from support import small_programs
from support.commands import (
    PINNION,
    assert_same_bits,
    finished,
    pinnion,
    refusal,
    run,
    started,
    state_of,
    steps_of,
    wait_until,
)

DATA = ["--data", "data.npz", "--batch-size", "7"]
FOREVER = ["--steps", "2000000000"]
NET, UNBROKEN = Path("net"), Path("unbroken")


@pytest.fixture
def fresh(build, tmp_path, monkeypatch):
    """Puts two copies of an artifact in the working folder, and gives the options that train them."""
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **small_programs.samples(30))

    def copy(name="supervised"):
        shutil.copytree(small_programs.built(build, name), NET)
        shutil.copytree(small_programs.built(build, name), UNBROKEN)
        return DATA if name == "supervised" else []

    return copy


def wait_for_training(process):
    assert any("step" in line for line in process.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["supervised", "decay_by_adam", "decay_by_gauss_newton"])
@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_run_in_pieces_has_the_bits_of_an_unbroken_one(fresh, name, threads):
    options = [*fresh(name), "--threads", threads]
    for steps in ["1", "+2", "11", "+69"]:
        pinnion("train", NET, *options, "--steps", steps)
    assert "Trained to step 80" in pinnion("train", UNBROKEN, *options, "--steps", 80).out
    assert_same_bits(NET, UNBROKEN)
    assert "at step 80 already" in pinnion("train", NET, *options, "--steps", 50).out
    assert_same_bits(NET, UNBROKEN)


def test_a_pinn_trains_and_predicts_by_its_coordinates_name(fresh):
    fresh("decay_by_gauss_newton")
    pinnion("train", NET, "--steps", 100)
    Path("in.csv").write_text("id;T (s)\n1;0,25\n2;0,75\n")
    header, *values = pinnion("predict", NET, "in.csv").out.split()
    assert header == "u"
    np.testing.assert_allclose(np.array(values, float), np.exp([-0.25, -0.75]), atol=1e-4)
    assert "draws its own points" in refusal("train", NET, *DATA)


def test_training_from_a_table_is_the_runtimes_step(fresh):
    fresh()
    data = small_programs.samples(30)
    np.savetxt("data.csv", np.hstack([data["y"], data["x"]]), delimiter=",", header="y,x0,x1")
    pinnion("train", NET, "--data", "data.csv", "--steps", 5, "--threads", 1)
    net = runtime.load(UNBROKEN)
    for _ in range(5):
        net.step(**data)
    net.save("expected.safetensors")
    assert_same_bits(NET, Path("expected.safetensors"))
    assert "Give --data, a file with x, y" in refusal("train", NET)
    np.savez("data.npz", x=data["x"], y=data["y"][1:])
    assert "'x' has 30, 'y' has 29" in refusal("train", NET, *DATA)


@pytest.mark.parametrize(
    ("array", "size", "steps"), [(Array((), "int32", True), 7, 4), (Array((4,), "int32"), None, 2)]
)
def test_ranks_see_each_row_once_in_a_pass(array, size, steps):
    batches = Batches({"x": np.arange(24)}, {"x": array}, size, seed=0)
    first, second = (
        np.concatenate([batches(step, rank, 3)["x"] for step in range(start, start + steps) for rank in range(3)])
        for start in (0, steps)
    )
    assert sorted(first) == sorted(second) == list(range(24))
    assert list(first) != list(second)


def test_a_time_limit_and_a_checkpoint_of_its_own(fresh):
    options = [*fresh(), "--checkpoint", "run.safetensors"]
    pinnion("train", NET, *options, "--seconds", 0.05)
    steps = steps_of(Path("run.safetensors"))
    assert steps > 0 == steps_of(NET)
    pinnion("train", NET, *options, "--steps", "+3")
    pinnion("train", UNBROKEN, *DATA, "--steps", steps + 3)
    assert_same_bits(Path("run.safetensors"), UNBROKEN)
    assert pinnion("predict", NET, "data.npz", *options[-2:]).out == pinnion("predict", UNBROKEN, "data.npz").out


@pytest.mark.parametrize(
    "name", ["SIGINT", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SIGTERM", "SIGUSR1", "SIGXCPU"))]
)
def test_a_signal_saves_the_run(fresh, name):
    number = signal.Signals[name]
    fresh("decay_by_adam")
    with started(*PINNION, "train", NET, *FOREVER) as process:
        wait_for_training(process)
        process.send_signal(number)
        report = finished(process, 128 + number).out
    assert steps_of(NET) > 0
    assert f"Stopped by {number.name} at step {steps_of(NET)}," in report
    pinnion("train", UNBROKEN, "--steps", steps_of(NET))
    assert_same_bits(NET, UNBROKEN)


def test_a_terminal_that_closes_saves_the_run(fresh):
    fresh("decay_by_adam")
    ours, theirs = os.openpty()
    on_terminal = ["sh", "-c", f'exec env --default-signal=HUP "$@" >{os.ttyname(theirs)} 2>&1', "sh"]
    with started(*on_terminal, *PINNION, "train", NET, *FOREVER) as process:
        with open(ours, "rb", buffering=0) as screen:
            wait_until(lambda: select.select([screen], [], [], 0)[0] and b"step" in screen.read(4096), process)
        os.close(theirs)
        process.send_signal(signal.SIGHUP)
        finished(process, 128 + signal.SIGHUP)
    assert steps_of(NET) > 0


@pytest.mark.slow
def test_under_nohup_the_run_goes_on(fresh):
    with started("nohup", *PINNION, "train", NET, *fresh(), "--seconds", 0.5) as process:
        wait_for_training(process)
        process.send_signal(signal.SIGHUP)
        assert "Trained to" in finished(process).out


def test_a_log_gets_plain_lines_with_each_loss_the_rate_and_the_time_left(fresh):
    log = run(*PINNION, "train", NET, *fresh(), "--steps", 20).err
    assert re.search(r"step 1/20, \S+ steps/s, \S+ left, loss \d", log), log
    assert "\r" not in log and "\x1b" not in log


@pytest.mark.slow
def test_kill_9_at_many_moments(fresh):
    """With a save after each few steps, most kills fall inside one."""
    options = [*fresh(), "--threads", 1]
    for delay in np.random.default_rng(0).uniform(0, 0.03, 12):
        before = steps_of(NET)
        with started(*PINNION, "train", NET, *options, *FOREVER, "--save-every", 0) as process:
            wait_until(lambda before=before: steps_of(NET) > before, process)
            time.sleep(delay)
            process.kill()
        assert runtime.load(NET).steps > before
    (NET / ".state.safetensors.0123abcd.partial").write_bytes(b"as a kill inside a save leaves it")
    last = steps_of(NET) + 5
    for artifact in (NET, UNBROKEN):
        pinnion("train", artifact, *options, "--steps", last)
    assert_same_bits(NET, UNBROKEN)
    assert sorted(path.name for path in NET.iterdir()) == sorted(path.name for path in UNBROKEN.iterdir())


def test_a_step_that_is_not_finite_keeps_the_steps_before_it(fresh):
    fresh()
    data = small_programs.samples(30)
    batches = Batches({"row": np.arange(30)}, {"row": Array((), "int32", True)}, 7, seed=0)
    data["y"][batches(3, 0, 1)["row"][0]] = 1e30  # its square overflows
    np.savez("data.npz", **data)
    assert "Step 4 is not finite: 'loss' is inf" in refusal("train", NET, *DATA, "--steps", 100)
    pinnion("train", UNBROKEN, *DATA, "--steps", 3)
    assert_same_bits(NET, UNBROKEN)


def test_a_save_that_is_cut_short_leaves_the_old_state(fresh):
    with_small_files = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh"]
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # Python's own files would be cut short too
    message = run(*with_small_files, *PINNION, "train", NET, *fresh(), "--steps", 3, code=1, env=env).err
    assert "Cannot write net/state.safetensors" in message and "Traceback" not in message
    assert_same_bits(NET, UNBROKEN)
    assert not list(Path().rglob("*.partial"))


def test_on_a_full_disk_the_run_is_saved_elsewhere(fresh):
    fresh()
    Path("disk").mkdir()
    in_own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mount -t tmpfs -o size=4m none disk"
    if not shutil.which("unshare") or subprocess.run([*in_own_mounts, mount], capture_output=True).returncode:
        pytest.skip("this system lets no user mount a small disk")
    script = f"""{mount}; cp -r net disk; cat /dev/zero >disk/filler 2>/dev/null || true
        "$@" || status=$?; cp -r disk/net after; exit $status"""
    message = run(*in_own_mounts, script, "sh", *PINNION, "train", "disk/net", *DATA, "--steps", 3, code=1).err
    assert "No space left on device" in message and "Traceback" not in message
    assert_same_bits(Path("after"), UNBROKEN)
    pinnion("train", UNBROKEN, *DATA, "--steps", 3)
    assert_same_bits(Path(re.search(r"state is in (.*): give", message)[1]), UNBROKEN)


def test_nothing_else_writes_an_artifact_while_it_trains(fresh):
    fresh()
    with started(*PINNION, "train", NET, *DATA, *FOREVER) as process:
        wait_for_training(process)
        script = f"{small_programs.__file__}:supervised"
        for command in (["train", NET, *DATA], ["rebuild", NET], ["export", script, "-o", NET, "--overwrite"]):
            assert f"in use by process {process.pid}" in refusal(*command)
        pinnion("train", NET, *DATA, "--steps", 2, "--checkpoint", "mine.safetensors")
        process.terminate()
        finished(process, 143)
    pinnion("train", NET, *DATA, "--steps", "+1")


def test_state_that_changed_behind_a_run_is_kept_and_so_is_the_runs(fresh):
    """As when the file system has no locks."""
    fresh()
    pinnion("train", UNBROKEN, *DATA, "--steps", 2, "--seed", 1)
    with started(*PINNION, "train", NET, *DATA, *FOREVER) as process:
        wait_for_training(process)
        shutil.copy(UNBROKEN / "state.safetensors", NET)
        process.terminate()
        message = finished(process, 1).err
    assert "Another process changed net/state.safetensors" in message
    assert_same_bits(NET, UNBROKEN)
    assert state_of(Path(re.search(r"state is in (.*): give", message)[1]))["training/step"] > 0
