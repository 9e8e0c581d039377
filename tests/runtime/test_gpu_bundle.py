"""`make gpu-bundle`, at a small size, and its script on the stand-in CUDA driver."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("stand_in")]


def write(folder, *parts):
    subprocess.run([sys.executable, ROOT / "benchmarks/gpu/gpu_bundle.py", "--small", "-o", folder, *parts], check=True)
    return folder


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write(tmp_path_factory.mktemp("bundle"), "burgers", "mlp", "--no-iree")


def run(folder, *arguments, **variables):
    command = [sys.executable, "run.py", "--small", "--patience", "900", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def test_every_part_passes_and_agrees_with_jax_and_gives_no_times(tmp_path):
    done = run(write(tmp_path, "poisson", "burgers", "mlp", "trainer", "library"), PINNION_PEERS_ON_CPU="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("6 of 6 contract checks pass") == 2
    assert len(re.findall(r"^(Gauss-Newton|Adam) step.*(\| +ran ?){4}", done.stdout, re.MULTILINE)) == 2
    assert "no times are given" in done.stdout and "shared bytes" in done.stdout
    assert done.stdout.count("library: the contract holds") == 2 and "a PINN's steps follow" in done.stdout


def test_a_peer_with_no_gpu_is_left_out(bundle):
    done = run(bundle, "predict", "--no-iree")
    assert done.returncode == 0 and "jax has no GPU here" in done.stdout, done.stdout + done.stderr


def test_a_part_that_fails_does_not_stop_the_rest(bundle):
    state = bundle / "artifacts" / "pinnion" / "burgers" / "state.safetensors"
    hidden = state.rename(bundle / "hidden")
    done = run(bundle, "adam", "predict", "--no-iree", "--no-peers")
    hidden.rename(state)
    assert done.returncode == 1
    assert "FAILED adam" in done.stdout and "predict, 137 device rows" in done.stdout
