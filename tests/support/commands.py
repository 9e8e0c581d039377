"""Running the `pinnion` command from tests."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from pinnion.cli import main

PINNION = [sys.executable, "-m", "pinnion.cli"]


def pinnion(*arguments, code=0):
    """Run the command in this process, which saves its imports."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            returned = exit.code
    assert returned == code, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def refusal(*arguments):
    """The message for a user's mistake."""
    message = pinnion(*arguments, code=1).err
    assert "pinnion: error: " in message and "Traceback" not in message, message
    return message


@contextlib.contextmanager
def started(*command, **options):
    """A process that does not outlive the test, and shows its progress."""
    env = {**os.environ, "PINNION_QUIET": "0", **options.pop("env", {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*map(str, command)], env=env, text=True, process_group=0, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()  # mpirun passes this on to its ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(process, code=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == code, out + err
    return SimpleNamespace(out=out, err=err)


def run(*command, code=0, **options):
    with started(*command, **options) as process:
        return finished(process, code)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def state_of(path):
    return safetensors.numpy.load((path / "state.safetensors" if path.is_dir() else path).read_bytes())


def steps_of(path):
    return int(state_of(path)["training/step"])


def assert_same_bits(path, other):
    state, expected = state_of(path), state_of(other)
    assert state.keys() == expected.keys()
    for name in state:
        np.testing.assert_array_equal(state[name], expected[name], err_msg=name, strict=True)
