"""An artifact appears whole or not at all, and never at the cost of other work."""

import contextlib
import errno
import itertools
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

from pinnion import export, runtime
from pinnion.export._build import folder as _folder
from pinnion.runtime import PinnionError
from support import small_programs
from support.commands import PINNION, assert_same_bits, finished, pinnion, refusal, run, started, steps_of, wait_until

HOST = ["cpu:host"]
NET = Path("out/net")
SCRIPT = f"{small_programs.__file__}:difference"

# The command, killed just before its N-th change to the folder "out".
KILLED = """\
import os, signal, sys
from pinnion.cli import main

left = int(sys.argv.pop(1))

def count(event, arguments):
    global left
    if event in ("open", "os.mkdir", "os.rename", "os.link", "shutil.rmtree") and "/out/" in str(arguments[0]):
        if (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
sys.exit(main())
"""

# The command, with "compiler" for IREE's, killed just before it starts a process that has given text in its words.
WRAPPED = """\
import os, signal, sys
from pinnion.cli import main
from pinnion.export._compile import compiler

text = sys.argv.pop(1)

def kill(event, arguments):
    if event == "subprocess.Popen" and text and text in " ".join(map(str, arguments[1])):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
compiler.find_tool = lambda _: "./compiler"
sys.exit(main())
"""

watchers = []


@pytest.fixture(scope="module")
def at_each_file_operation():
    """Calls a function just before each operation on a file in "out". Python cannot remove such a hook again."""
    busy = threading.local()

    def hook(event, arguments):
        operation = event in ("open", "os.mkdir", "os.rename", "os.link", "shutil.rmtree")
        if watchers and operation and "/out/" in str(arguments[0]) and not getattr(busy, "now", False):
            busy.now = True
            try:
                watchers[0](event, arguments)
            finally:
                busy.now = False

    sys.addaudithook(hook)

    @contextlib.contextmanager
    def watch(function):
        watchers.append(function)
        try:
            yield
        finally:
            watchers.clear()

    return watch


@pytest.fixture(scope="module")
def original(build, tmp_path_factory):
    folder = shutil.copytree(small_programs.built(build, "supervised"), tmp_path_factory.mktemp("trained") / "net")
    net = runtime.load(folder)
    for _ in range(3):
        net.step(**small_programs.samples(9))
    net.save(folder / "state.safetensors")
    return folder


@pytest.fixture(autouse=True)
def trained(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    shutil.copytree(original, NET)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def which_is(folder):
    """ "old" or "new", for a whole artifact."""
    net = runtime.load(folder)
    if "step" in net.manifest.entries:
        assert net.steps == 3
        return "old"
    assert net([[5, 1]]) == 3
    return "new"


def test_export_never_replaces_what_is_not_an_artifact():
    Path("thesis").mkdir()
    Path("thesis/manifest.json").write_text('{"format": 1}')
    Path("notes").write_text("mine")
    before = contents(Path())
    for path in ("thesis", "notes", ".", "out"):
        assert "is not an artifact, so it is left alone" in refusal("export", SCRIPT, "-o", path, "--overwrite")
    assert contents(Path()) == before


def test_export_discards_trained_state_only_when_asked():
    before = contents(NET)
    assert "holds trained state (3 steps)" in refusal("export", SCRIPT, "-o", NET)
    assert contents(NET) == before
    (NET / "manifest.json").write_text("{")
    assert "may hold trained state" in refusal("export", SCRIPT, "-o", NET)
    pinnion("export", SCRIPT, "-o", NET, "--target", *HOST, "--overwrite")
    pinnion("export", SCRIPT, "-o", NET, "--target", *HOST)
    assert which_is(NET) == "new"


def test_weights_that_were_set_by_hand_count_as_trained(build):
    shutil.copy(small_programs.built(build, "supervised") / "state.safetensors", NET)
    _folder.require_replaceable(NET, overwrite=False)
    net = runtime.load(NET)
    net.set_state({name: array + 1 for name, array in net.state.items() if name.startswith("params/")})
    net.save(NET / "state.safetensors")
    assert "holds trained state" in refusal("export", SCRIPT, "-o", NET)


def test_the_users_files_in_an_artifact_stay_and_stale_ones_go():
    (NET / "native").mkdir()
    (NET / "native/driver.f90").write_text("mine")
    with open(NET / "slurm.log", "w") as log:
        export.build(small_programs.difference(), NET, targets=[], overwrite=True)
        log.write("still open")
    assert (NET / "native/driver.f90").read_text() == "mine"
    assert (NET / "slurm.log").read_text() == "still open"
    assert not (NET / "modules").exists()
    assert not list(NET.glob("stablehlo/*gradient*"))


def test_rebuild_keeps_the_state_and_mends_a_module(original, monkeypatch):
    next(NET.rglob("*.vmfb")).write_bytes(b"from another IREE")
    assert "pinnion rebuild" in refusal("verify", NET)
    monkeypatch.chdir(NET)
    pinnion("rebuild", ".")
    assert_same_bits(Path(), original)
    x = small_programs.samples(50)["x"]
    np.testing.assert_array_equal(runtime.load(".")(x), runtime.load(original)(x))
    damaged = next(Path("stablehlo").iterdir())
    damaged.write_bytes(b"")
    assert damaged.name in refusal("rebuild", ".")


def test_rebuild_adds_a_target():
    pinnion("export", SCRIPT, "-o", NET, "--target", *HOST, "--overwrite")
    assert "cuda:sm_80" in pinnion("rebuild", NET, "--target", "cuda").out
    assert [target.backend for target in runtime.load(NET).manifest.targets] == ["cpu", "cuda"]
    assert which_is(NET) == "new"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_at_every_moment_of_an_export_one_whole_artifact_is_there(at_each_file_operation, monkeypatch, can_exchange):
    """A copy of the folder is what kill -9 would leave at that moment. NFS cannot exchange two folders."""
    if not can_exchange:
        monkeypatch.setattr(_folder, "_exchange", lambda *_: False)
    moments, numbers = [], itertools.count()  # the compiler's thread opens files too
    with at_each_file_operation(lambda *_: moments.append(shutil.copytree("out", Path(f"moment{next(numbers)}")))):
        export.build(small_programs.difference(), NET, targets=HOST, overwrite=True)
    gaps = [moment for moment in moments if not (moment / "net").exists()]
    assert len(moments) > 20 and len(gaps) == (0 if can_exchange else 1)
    assert {which_is(moment / "net") for moment in moments if moment not in gaps} == {"old", "new"}
    for gap in gaps:
        assert "which is the earlier artifact" in refusal("inspect", gap / "net")
        assert "holds trained state" in refusal("export", SCRIPT, "-o", gap / "net", "--target", *HOST)
        assert os.listdir(gap) == ["net"] and which_is(gap / "net") == "old"


@pytest.mark.parametrize(
    "moment",
    [
        12,
        *(
            pytest.param(n, marks=pytest.mark.slow if n in (5, 28) else pytest.mark.exhaustive)
            for n in (1, 5, 20, 28, 36)
        ),
    ],
)
def test_kill_9_of_an_export(moment):
    export_again = ["export", SCRIPT, "-o", NET, "--target", *HOST, "--overwrite"]
    run(sys.executable, "-c", KILLED, moment, *export_again, code=-signal.SIGKILL)
    assert which_is(NET) in ("old", "new")
    pinnion(*export_again)
    assert os.listdir("out") == ["net"] and which_is(NET) == "new"


def export_with_compiler(script, killed_before=""):
    """`script` stands in for IREE's compiler, which it can run as "$iree"."""
    Path("compiler").write_text(f"#!/bin/sh\niree={shlex.quote(find_tool('iree-compile'))}\n{script}\n")
    Path("compiler").chmod(0o755)
    os.mkdir("tmp")
    env = {"TMPDIR": os.path.abspath("tmp"), "PINNION_CACHE": "cache"}
    arguments = ["export", SCRIPT, "-o", NET, "--target", "native", "--overwrite"]
    return started(sys.executable, "-c", WRAPPED, killed_before, *arguments, env=env)


def assert_cleared_up(compiler_ended):
    deadline = time.monotonic() + 30
    while (found := (compiler_ended(), os.listdir("tmp"), os.listdir("out"))) != (True, [], ["net"]):
        assert time.monotonic() < deadline, found
        time.sleep(0.01)
    assert which_is(NET) == "old"


@pytest.mark.slow
def test_a_killed_export_leaves_no_compiler_and_no_scratch(require):
    """Asked to write into a scratch folder, this compiler reads its input, as IREE's does, and then never ends."""
    require("cc")
    stuck = "cat >/dev/null; exec 3>alive; echo >&3; exec sleep 600"
    script = f'case "$*" in *output-path=*) {stuck};; *) exec "$iree" "$@";; esac'
    os.mkfifo("alive")
    with open(os.open("alive", os.O_NONBLOCK), "rb", buffering=0) as alive, export_with_compiler(script) as process:
        wait_until(alive.read, process)
        assert len(os.listdir("out")) == 2 and len(os.listdir("tmp")) == 1
        process.kill()
        assert_cleared_up(lambda: alive.read() == b"")


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["kill -9", "rm -rf -- {here}/tmp/"])
def test_a_kill_just_before_a_guard_starts_leaves_nothing(require, guard):
    require("cc")
    with export_with_compiler('"$iree" "$@"; touch ended', guard.format(here=Path.cwd())) as process:
        finished(process, -signal.SIGKILL)
        assert_cleared_up(Path("ended").exists)


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_leaves_the_earlier_artifact(at_each_file_operation):
    before, program, room = contents(NET), small_programs.difference(), 0

    def fill(event, arguments):
        nonlocal left
        writes = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
        if writes and (left := left - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    while True:
        left = room
        try:
            with at_each_file_operation(fill):
                export.build(program, NET, targets=HOST, overwrite=True)
            break
        except PinnionError as error:
            assert "No space left on device" in str(error)
        assert os.listdir("out") == ["net"] and contents(NET) == before
        room += 1
    assert room > 6 and which_is(NET) == "new"


def test_two_builds_into_one_folder_leave_one_of_them_whole(at_each_file_operation):
    """Both are made to wait until each has written all its files."""
    both = threading.Barrier(2, timeout=300)

    def meet(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".partial/manifest.json") and arguments[1] == "w":
            both.wait()

    def build(factor):
        program = export.inference(lambda x: factor * x, {"x": export.rows()})
        export.build(program, "out/twice", targets=HOST)

    with at_each_file_operation(meet), ThreadPoolExecutor(2) as pool:
        list(pool.map(build, (2, 3)))
    net = runtime.load("out/twice")
    assert net.verify() and net([1]) in (2, 3)
    assert sorted(os.listdir("out")) == ["net", "twice"]


@pytest.mark.slow
def test_two_commands_export_into_one_folder():
    command = [*PINNION, "export", SCRIPT, "-o", NET, "--target", *HOST, "--overwrite"]
    with started(*command) as first, started(*command) as second:
        finished(first), finished(second)
    assert os.listdir("out") == ["net"] and which_is(NET) == "new"


def test_state_that_is_saved_during_a_rebuild_is_kept(at_each_file_operation):
    net = runtime.load(NET)
    net.step(**small_programs.samples(9))

    def save(event, arguments):
        if str(arguments[0]).endswith(".partial/manifest.json"):
            net.save(NET / "state.safetensors")

    with at_each_file_operation(save):
        assert "changed while it was being rebuilt" in refusal("rebuild", NET)
    assert steps_of(NET) == 4


def test_a_save_goes_through_a_link_keeps_the_mode_and_spares_a_pipe():
    net = runtime.load(NET)
    Path("run").touch(0o600)
    Path("latest").symlink_to("run")
    net.save("latest")
    assert Path("latest").is_symlink() and steps_of(Path("run")) == 3
    assert Path("run").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    for path in ("pipe", "out", "."):
        with pytest.raises(PinnionError, match="Give the name of a file"):
            net.save(path)
