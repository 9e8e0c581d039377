"""pinnion's columns of `run.py`'s table, and what its peers share with them."""

import time

import numpy as np

from pinnion import runtime

ROWS = {"gauss-newton": "Gauss-Newton step, Poisson", "adam": "Adam step, Burgers"}
ARTIFACTS = {"gauss-newton": "poisson", "adam": "burgers", "predict": "mlp"}
COMPARED_STEPS = 3  # their losses are a step's answer
SECONDS = 0.05  # for one run of calls


def load(options, name):
    return runtime.load(options.folder / "artifacts" / options.contender / name, device=options.device)


def batches(options):
    """Each row's name and its input."""
    for rows in (100, 137) if options.small else (1000, 1372, 10_000, 100_000, 1_000_000):
        yield f"predict, {rows:,} device rows", np.random.default_rng(0).standard_normal((rows, 27), np.float32)


def sample(y):
    """Rows from all over a result, the last among them."""
    return np.asarray(y)[np.linspace(0, len(y) - 1, 50).astype(int)].tolist()


def seconds(options, run):
    """For each call, at best. `run(count)` makes that many calls one after another, and then waits for the device."""

    def timed(count):
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    if options.small:
        return timed(2)
    run(2)
    count = min(max(int(SECONDS / timed(3)), 3), 1000)
    return min(timed(count) for _ in range(4))


def repeated(call, wait):
    def run(count):
        for _ in range(count):
            result = call()
        wait(result)

    return run


def run(part, options):
    net, column = load(options, ARTIFACTS[part]), options.contender
    if part == "predict":
        for row, x in batches(options):
            x = net.put(x)
            taken = seconds(options, repeated(lambda x=x: net(x), runtime.DeviceArray.wait))
            yield {"row": row, "column": column, "answer": sample(net(x)), "seconds": taken}
    else:
        losses = [net.step()["loss"] for _ in range(COMPARED_STEPS)]
        taken = seconds(options, lambda count: net.fit(count, every=2**30))
        yield {"row": ROWS[part], "column": column, "answer": losses, "seconds": taken}
