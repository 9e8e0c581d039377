"""One model among Python threads and forked workers, and memory over long runs."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pinnion import runtime
from support import small_programs
from support.commands import run

FORKS = """\
import multiprocessing, sys
import numpy as np
from pinnion import runtime

def work(net):
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    net.step(x, x[:, :1])
    return net(x)

def in_worker(inherit):
    return work(inherited if inherit else runtime.load(sys.argv[1], threads=2))

inherited = runtime.load(sys.argv[1], threads=2)
inherited(np.zeros((100_000, 2)))  # its threads now exist, and a fork leaves them behind
with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
    results = pool.map_async(in_worker, [False, True] * 3, chunksize=1).get(120)
expected = work(inherited)
print(sum(np.array_equal(result, expected) for result in results))
"""

MEASURE = """\
import json, sys
import numpy as np
from pinnion import runtime

def memory(field):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))
"""

SOAK = f"""{MEASURE}
net, pinn = runtime.load(sys.argv[1]), runtime.load(sys.argv[2])
x, y = np.ones((3, 2), np.float32), np.ones((3, 1), np.float32)
calls, steps = int(sys.argv[3]), int(sys.argv[4])
sizes = []
for _ in range(10):
    for _ in range(calls // 10):
        net(x)
    for _ in range(steps // 10):
        net.step(x, y)
    pinn.fit(steps // 10, lambda step, losses: None, every=10)
    sizes.append(memory("VmRSS"))
assert net.steps == pinn.steps == steps
print(json.dumps(sizes))
"""

PEAKS = f"""{MEASURE}
net = runtime.load(sys.argv[1], threads=2)
x, y, out = (np.ones((2_000_000, width), np.float32) for width in (2, 1, 1))
peaks = []
for rows in (200_000, 2_000_000):
    net.step(x[:rows], y[:rows])
    net(x[:rows], out=out[:rows])
    peaks.append(memory("VmHWM"))
print(json.dumps(peaks))
"""


@pytest.fixture(scope="module")
def supervised(build):
    return small_programs.built(build, "supervised")


@pytest.fixture
def hasty_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("threads", [1, 2])
def test_python_threads_get_their_own_answers(supervised, hasty_switches, threads):
    net = runtime.load(supervised, threads=threads)
    batches = [small_programs.samples(rows, seed)["x"] for seed, rows in enumerate([1, 1, 5, 300, 20_000] * 2)]
    expected = [net(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        for result, answer in zip(pool.map(net, batches * 30), expected * 30, strict=True):
            np.testing.assert_array_equal(result, answer)


def test_threads_that_train_lose_no_step_and_readers_see_only_whole_ones(supervised, hasty_switches):
    net, alone, data = runtime.load(supervised), runtime.load(supervised), small_programs.samples(9)
    answers = {alone(data["x"]).tobytes()}
    for _ in range(100):
        alone.step(**data)
        answers.add(alone(data["x"]).tobytes())

    def step_and_read(_):
        net.step(**data)
        return net(data["x"]).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(step_and_read, range(100))) <= answers
    np.testing.assert_equal(net.state, alone.state)


def test_forked_workers_load_a_model_or_inherit_one(supervised):
    assert run(sys.executable, "-c", FORKS, supervised).out == "6\n"


@pytest.mark.parametrize(
    ("calls", "steps"), [(30_000, 2_000), pytest.param(1_000_000, 100_000, marks=pytest.mark.exhaustive)]
)
def test_memory_is_flat_over_a_soak(supervised, build, calls, steps):
    """The bound is a quarter of a byte for each call of the long soak."""
    pinn = small_programs.built(build, "decay_by_adam")
    sizes = json.loads(run(sys.executable, "-c", SOAK, supervised, pinn, calls, steps).out)
    assert sizes[-1] - sizes[1] <= 256 * 1024, sizes


def test_ten_times_the_rows_need_no_more_working_memory(supervised):
    """One float32 for each added row would be 7 MB."""
    few, many = json.loads(run(sys.executable, "-c", PEAKS, supervised).out)
    assert many - few < 2_000_000
