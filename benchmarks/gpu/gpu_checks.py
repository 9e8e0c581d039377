"""The parts of `run.py` that check results: the check vectors, the runtime's contract, and a PINN's training."""

import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gpu_times import load
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from pinnion import runtime

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
POISSON_ERROR, POISSON_STEPS = 1e-5, 500


def layers_of(state):
    """Each layer's kernel and bias. Their names sort in the layers' order."""
    kernels = sorted(name for name in state if name.startswith("params/") and name.endswith("/kernel"))
    return [(state[name], state[name.removesuffix("kernel") + "bias"]) for name in kernels]


def network(layers, x, activation):
    for kernel, bias in layers[:-1]:
        x = activation(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def relu_reference(net, x):
    return network(layers_of(net.state), x.astype(np.float64), lambda z: np.maximum(z, 0))


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def any_number_of_rows(options):
    net = load(options, "mlp")
    for count in (0, 1, 37, 1373, *[100_003] * (not options.small)):
        x = rows(count, 27)
        expected, on_device = relu_reference(net, x), net(net.put(x))
        assert isinstance(on_device, runtime.DeviceArray)
        assert_allclose(net(x), expected, **CLOSE)
        assert_allclose(np.asarray(on_device), expected, **CLOSE)


def results_outlive_later_calls_on_any_thread(options):
    net, inputs = load(options, "mlp"), [rows(100, 27, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: net(net.put(x)), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_allclose(np.asarray(result), relu_reference(net, x), **CLOSE)


def a_step_sums_over_all_its_rows(options):
    for count in (1, 33, 700 if options.small else 200_001):
        net, x, y = load(options, "trainer"), rows(count, 3), rows(count, 2, 1)
        expected = np.mean((network(layers_of(net.state), x.astype(np.float64), np.tanh) - y) ** 2)
        assert_allclose(net.step(net.put(x), y)["loss"], expected, **CLOSE)


def a_step_that_is_not_finite_keeps_the_state(options):
    supervised, pinn = load(options, "trainer"), load(options, "burgers")
    pinn.set_state({"training/weights/equation": np.nan})
    for net, call in (
        (supervised, lambda: supervised.step(rows(9, 3), np.full((9, 2), np.nan))),
        (pinn, lambda: pinn.fit(3)),
    ):
        before = net.state
        with np.testing.assert_raises_regex(runtime.PinnionError, "Step 1 is not finite"):
            call()
        assert_equal(net.state, before)


def a_checkpoint_resumes_with_the_same_bits(options):
    first, second = load(options, "burgers"), load(options, "burgers")
    first.fit(2)
    with tempfile.TemporaryDirectory() as folder:
        first.save(Path(folder, "run.safetensors"))
        second.restore(Path(folder, "run.safetensors"))
    assert first.fit(2) == [second.step() for _ in range(2)][-1]
    assert_equal(first.state, second.state)


def results_repeat(options):
    for name in ("poisson", "burgers"):
        first, second = load(options, name), load(options, name)
        assert first.fit(2 if options.small else 12) == second.fit(first.steps)
        assert_equal(first.state, second.state)
    net, x = load(options, "mlp"), rows(300, 27)
    assert_array_equal(net(x), net(x))


CHECKS = (
    any_number_of_rows,
    results_outlive_later_calls_on_any_thread,
    a_step_sums_over_all_its_rows,
    a_step_that_is_not_finite_keeps_the_state,
    a_checkpoint_resumes_with_the_same_bits,
    results_repeat,
)


def verify(options):
    def verified(name):
        net = load(options, name)
        errors = net.verify()
        return f"verify {name} ({net.target}): {len(errors)} functions, off by at most {max(errors.values()):.0e}"

    for path in sorted((options.folder / "artifacts" / options.contender).iterdir()):
        yield attempt(options, f"verify {path.name}", verified, path.name)


def checks(options):
    records = [attempt(options, check.__name__.replace("_", " "), check, options) for check in CHECKS]
    failures = [record for record in records if "failure" in record]
    yield from failures
    yield {"note": f"{options.contender}: {len(CHECKS) - len(failures)} of {len(CHECKS)} contract checks pass"}


def train(options):
    net, points = load(options, "poisson"), np.random.default_rng(0).random((200 if options.small else 10_000, 2))
    exact = np.sin(np.pi * points).prod(axis=1)

    def error():
        return np.linalg.norm(net(points) - exact) / np.linalg.norm(exact)

    wanted, start = error() / 2 if options.small else POISSON_ERROR, time.perf_counter()
    net.fit(POISSON_STEPS, lambda *_: error() < wanted, every=10)
    taken = "" if "stand-in" in runtime.devices()[net.device] else f" and {time.perf_counter() - start:.2f} s"
    outcome = f"{options.contender}: Poisson's error is {error():.1e} after {net.steps} steps{taken}"
    yield {"note" if error() < wanted else "failure": outcome}


def attempt(options, what, function, argument):
    try:
        return {"note": f"{options.contender}: {function(argument)}"}
    except Exception as error:
        traceback.print_exc()
        return {"failure": f"{options.contender}: {what}: {' '.join(str(error).split())[:300] or repr(error)}"}


def run(part, options):
    return {"verify": verify, "checks": checks, "train": train}[part](options)
