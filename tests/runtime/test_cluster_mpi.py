"""Two MPI ranks match one, and none is ever left waiting."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pinnion import export, runtime
from support import small_programs
from support.commands import PINNION, finished, pinnion, run, started, state_of, steps_of

OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",  # shared memory: nothing leaves this machine
}
MPIRUN = ["mpirun", "-n", "2"]

HOST = """\
import json, sys
import numpy as np
from mpi4py import MPI
from pinnion import runtime

comm = MPI.COMM_WORLD
rank, data, seen = comm.rank, np.load("data.npz"), {}
net = runtime.load("supervised")
for cut in (3, 290, 0, 300, 150):
    rows = slice(cut, None) if rank else slice(cut)
    seen[f"loss {cut}"] = net.step(data["x"][rows], data["y"][rows], comm=comm)["loss"]
net.save(f"rank{rank}.safetensors")

def attempt(name, task):
    try:
        task()
    except Exception as error:
        seen[name] = f"{type(error).__name__}: {error}"

attempt("shape", lambda: net.step(data["x"][:, : 2 - rank], data["y"], comm=comm))
attempt("nan", lambda: net.step(data["x"], data["y"] * (np.nan if rank else 1), comm=comm))
seen["steps"] = net.steps
net.set_state({name: array + rank for name, array in net.state.items() if name.startswith("params/")})
attempt("weights", lambda: net.step(data["x"], data["y"], comm=comm))

pinn = runtime.load("pinn")
pinn.fit(100, lambda step, losses: rank == 1 and step == 4, every=2, comm=comm)
seen["stopped"] = pinn.steps
attempt("callback", lambda: pinn.fit(100, lambda step, losses: 1 / (1 - rank) < 0, every=2, comm=comm))
attempt("fit", lambda: pinn.fit(2 + rank, comm=comm))
attempt("equation", lambda: runtime.load("other" if rank else "pinn").fit(2, comm=comm))
pinn.set_state({name: array + rank for name, array in pinn.state.items() if name.startswith("optimizer/")})
attempt("optimiser", lambda: pinn.fit(2, comm=comm))
json.dump(seen, open(f"rank{rank}.json", "w"))
"""

STATES = """\
import numpy as np
import pytest
from mpi4py import MPI
from pinnion import runtime

comm = MPI.COMM_WORLD
rank, net, pinn = comm.rank, runtime.load("normalised"), runtime.load("pinn")
data = {name: array[rank::2] for name, array in np.load("data.npz").items()}

def refused(difference):
    return pytest.raises(runtime.PinnionError, match=f"Rank 1 has {difference} than")

def step_after(changes):
    if rank == 0:
        net.set_state(changes)
    net.step(**data, comm=comm)

first = net.state
step_after({name: array + 1 for name, array in first.items() if name.startswith("random/")})
second = net.state
with refused("other weights"):  # though they are those of rank 1's last digest
    step_after({name: array for name, array in first.items() if name.startswith("params/")})
step_after(second)
step_after(net.state)  # as with save and restore; the ranks' statistics differ by now
with refused("other constant buffers"):
    step_after({"buffers/mean": np.ones(2)})

def double(*_):
    pinn.set_state({name: 2 * array for name, array in pinn.state.items() if name.startswith("params/")})

pinn.fit(4.0 if rank else 4, double, every=2e0, comm=comm)
pinn.fit(4, lambda *_: None if rank else pinn.set_state(pinn.state), every=2, comm=comm)
with refused("other weights"):
    pinn.fit(1e2, lambda *_: None if rank else double(), every=2, comm=comm)
assert pinn.steps == 10
for wrong in (2.5, np.inf, np.nan):
    with pytest.raises(runtime.PinnionError, match="whole number"):
        pinn.fit(wrong)
"""

# The command, with a fault on rank 1 alone, at a moment when rank 0 is waiting for it.
FAULTY = """\
import os, sys
from pinnion.cli import main
from pinnion.cli._training import batches

def fail(*_):
    raise MemoryError("this rank is out of memory")

if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    batches.Batches.__call__ = fail
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def workplace(require, tmp_path, monkeypatch):
    require("mpirun")
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **small_programs.samples(300))


@pytest.fixture(scope="module")
def supervised(build):
    return small_programs.built(build, "supervised")


@pytest.fixture(scope="module")
def decay_by_adam(build):
    return small_programs.built(build, "decay_by_adam")


@pytest.fixture(scope="module")
def decay_by_gauss_newton(build):
    return small_programs.built(build, "decay_by_gauss_newton")


def assert_close(path, other, tolerance):
    state, expected = state_of(Path(path)), state_of(Path(other))
    assert state["training/step"] == expected["training/step"] > 0
    for name in (name for name in state if name.startswith("params/")):
        np.testing.assert_allclose(state[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("supervised", ["--data", "data.npz", "--batch-size", 33], 1e-6),
        pytest.param("decay_by_adam", [], 1e-12, marks=pytest.mark.slow),
        pytest.param("decay_by_gauss_newton", [], 1e-7, marks=pytest.mark.slow),  # its linear solve magnifies rounding
    ],
)
def test_two_ranks_match_one_and_one_of_them_reports(request, name, options, tolerance):
    for copy in ("one", "two"):
        shutil.copytree(request.getfixturevalue(name), copy)
    pinnion("train", "one", *options, "--steps", 8, "--threads", 1)
    log = run(*MPIRUN, *PINNION, "train", "two", *options, "--steps", 8, "--mpi", env=OPEN_MPI)
    assert_close("two", "one", tolerance)
    assert log.out.count("Trained to step 8") == log.err.count("loading two") == 1


@pytest.mark.slow
def test_a_host_steps_with_unequal_rows_and_every_rank_hears_of_a_failure(supervised, decay_by_adam, build):
    Path("other").symlink_to(build(small_programs.decay_by_adam(rate=2), targets=["cpu:host"]))
    Path("supervised").symlink_to(supervised)
    Path("pinn").symlink_to(decay_by_adam)
    run(*MPIRUN, sys.executable, "-c", HOST, env=OPEN_MPI)
    net = runtime.load(supervised)
    losses = [net.step(**np.load("data.npz"))["loss"] for _ in range(5)]
    net.save("one.safetensors")
    assert_close("rank0.safetensors", "one.safetensors", 1e-6)
    assert_close("rank0.safetensors", "rank1.safetensors", 0)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    for seen in (first, second):
        np.testing.assert_allclose([seen[key] for key in seen if key.startswith("loss")], losses, rtol=1e-5)
        assert "float32[n, 2]" in seen["shape"]
        assert "Step 6 is not finite" in seen["nan"]
        assert "Rank 1 has other weights" in seen["weights"]
        assert "another call than rank 0 (fit(3, every=100), not fit(2, every=100))" in seen["fit"]
        assert "Rank 1 has another program" in seen["equation"]
        assert "other points, observations or optimiser state" in seen["optimiser"]
        assert "ZeroDivisionError" in seen["callback"]
        assert (seen["steps"], seen["stopped"]) == (5, 4)
    assert "Rank 1 failed" in first["shape"]


class Normalised(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.mean = nnx.Variable(jnp.zeros(2))
        self.layers = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    def __call__(self, x):
        return self.layers(x - self.mean[...])


def test_ranks_are_refused_just_when_the_state_that_they_must_share_differs(decay_by_adam, build):
    def loss(model, x, y):
        return jnp.mean((model(x) - y) ** 2)

    program = export.training(
        Normalised(), loss, optax.sgd(0.1), {"x": export.fixed(150, 2)}, {"y": export.fixed(150, 1)}
    )
    Path("normalised").symlink_to(build(program, targets=["cpu:host"]))
    Path("pinn").symlink_to(decay_by_adam)
    run(*MPIRUN, sys.executable, "-m", "mpi4py", "-c", STATES, env=OPEN_MPI)


@pytest.mark.parametrize("through_mpirun", [False, True])
def test_a_signal_to_one_rank_or_to_mpirun_stops_both_at_one_step(decay_by_adam, through_mpirun):
    number = signal.SIGUSR1 if through_mpirun else signal.SIGTERM
    for copy in ("one", "two"):
        shutil.copytree(decay_by_adam, copy)
    leave_pid = ["sh", "-c", 'echo $$ >pid$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    with started(*MPIRUN, *leave_pid, *PINNION, "train", "two", "--steps", "2e9", "--mpi", env=OPEN_MPI) as job:
        assert any("step" in line for line in job.stderr)
        os.kill(job.pid if through_mpirun else int(Path("pid1").read_text()), number)
        report = finished(job, 128 + number).out
    steps = steps_of(Path("two"))
    assert report.count(f"Stopped by {number.name} at step {steps},") == 1
    pinnion("train", "one", "--steps", steps)
    assert_close("two", "one", 1e-9)


@pytest.mark.slow
def test_an_error_on_one_rank_ends_both(supervised):
    shutil.copytree(supervised, "net")
    train = ["train", "net", "--mpi", "--data"]
    ranks = ["mpirun", "-n", 1, *PINNION, *train, "data.npz", ":", "-n", 1, *PINNION, *train, "absent.npz"]
    message = run(*ranks, env=OPEN_MPI, code=1).err
    assert message.count("Cannot read absent.npz") == 1 and "Traceback" not in message
    message = run(*MPIRUN, sys.executable, "-c", FAULTY, *train, "data.npz", env=OPEN_MPI, code=1).err
    assert "rank 1: pinnion: error: MemoryError: this rank is out of memory" in message
    assert runtime.load("net").steps == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "difference"),
    [(["--steps", 300], "another --steps than rank 0 (300, not 2000)"), (["--data", "other.npz"], "other --data")],
)
def test_ranks_with_other_options_are_refused_at_the_start(supervised, options, difference):
    shutil.copytree(supervised, "net")
    np.savez("other.npz", **small_programs.samples(300, seed=1))
    rank = ["-n", 1, *PINNION, "train", "net", "--mpi", "--data", "data.npz", "--steps", 2000]
    assert run("mpirun", *rank, ":", *rank, *options, env=OPEN_MPI, code=1).err.count(difference) == 1
    assert steps_of(Path("net")) == 0


@pytest.mark.slow
def test_a_task_that_srun_did_not_join_to_the_others_is_refused(decay_by_adam):
    shutil.copytree(decay_by_adam, "net")
    train, in_a_step = [*PINNION, "train", "net", "--steps", 1, "--mpi"], OPEN_MPI | {"SLURM_STEP_NUM_TASKS": "4"}
    assert "4 tasks were started (SLURM_STEP_NUM_TASKS)" in run(*train, env=in_a_step, code=1).err
    run("mpirun", "-n", 1, *train, env=in_a_step)  # a world of one on purpose
