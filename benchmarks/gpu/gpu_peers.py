"""JAX's and PyTorch's columns of `run.py`'s table: the same weights, points and steps, as a user would write them.

float32 products are in full precision, as pinnion's are: "highest" in JAX, and no TF32 in PyTorch. No peer reads a loss
back between steps, checks it for NaN, or adapts the terms' weights.
"""

import dataclasses
import functools
import importlib.util
import json
import math
import os

import numpy as np
from gpu_checks import CLOSE, layers_of, network, relu_reference, rows
from gpu_times import ARTIFACTS, COMPARED_STEPS, ROWS, batches, repeated, sample, seconds
from safetensors.numpy import load_file

RATE, VISCOSITY, ATTEMPTS = 1e-3, 0.01 / math.pi, 4
ON_THE_CPU = "PINNION_PEERS_ON_CPU" in os.environ  # to try this file with no GPU


def state_of(options, part):
    return load_file(options.folder / "artifacts" / "pinnion" / ARTIFACTS[part] / "state.safetensors")


def points_of(state):
    """The equation's points, and the conditions' in one array, which has the same number of each."""
    edges = [state[name] for name in sorted(state) if name.startswith("training/points/condition")]
    return state["training/points/interior"], np.stack(edges)


def step_record(options, part, column, step, wait):
    losses = [float(step()) for _ in range(COMPARED_STEPS)]
    return {"row": ROWS[part], "column": column, "answer": losses, "seconds": seconds(options, repeated(step, wait))}


def gauss_newton(options, state, xp, func, put, factorise, solve):
    """`train.GaussNewton`'s step on Poisson, and what it starts from. JAX and torch.func share `grad` and `vmap`."""
    scales = json.loads((options.folder / "peers" / "poisson" / "scales.json").read_text())
    layers, (interior, edges) = layers_of(state), points_of(state)
    shapes = [array.shape for layer in layers for array in layer]
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    sizes = np.repeat([scales[f"condition_{n + 1}"] for n in range(len(edges))], edges.shape[1])
    interior, edges = put(interior), put(np.column_stack([edges.reshape(-1, 2), sizes * math.sqrt(edges.shape[1])]))
    identity, factors = put(np.eye(ends[-1])), np.geomspace(0.25, 1, ATTEMPTS).tolist()

    def u(flat, x):
        arrays = [flat[a:b].reshape(shape) for a, b, shape in zip(ends, ends[1:], shapes, strict=False)]
        layers = list(zip(arrays[::2], arrays[1::2], strict=True))
        return network(layers, 2 * x - 1, xp.tanh)[0] * scales["amplitude"] + scales["offset"]

    def inside(flat, x):
        slope = func.grad(functools.partial(u, flat))
        laplacian = sum(func.grad(lambda x, axis=axis: slope(x)[axis])(x)[axis] for axis in (0, 1))
        source = 2 * math.pi**2 * xp.sin(math.pi * x[0]) * xp.sin(math.pi * x[1])
        return (-laplacian - source) / (scales["interior"] * math.sqrt(len(interior)))

    def on_edge(flat, point_and_scale):
        return u(flat, point_and_scale[:2]) / point_and_scale[2]

    def at_all_points(change, flat):
        terms = (inside, interior), (on_edge, edges)
        return xp.concatenate([func.vmap(change(term), (None, 0))(flat, x) for term, x in terms])

    def step(flat, damping):
        residuals, jacobian = at_all_points(lambda term: term, flat), at_all_points(func.grad, flat)
        normal, slope, loss = jacobian.T @ jacobian, residuals @ jacobian, residuals @ residuals
        shift = damping * xp.diagonal(normal).mean()
        factor, change, pull, tried = factorise(normal + shift * identity), 0 * flat, slope, []
        for _ in range(ATTEMPTS):
            change = change - solve(factor, pull + shift * change)
            residuals = at_all_points(lambda term: term, flat + change)
            pull = residuals @ jacobian
            tried.append((change, residuals @ residuals))
        promised = tried[0][0] @ (shift * tried[0][0] - slope)
        least, best, growth = loss, 0 * flat, 0 * loss + 1.5
        for (change, found), gain in zip(tried[::-1], factors[::-1], strict=True):
            growth = xp.where(loss - found > promised / 2, gain, growth)
            best, least = xp.where(found < least, change, best), xp.where(found < least, found, least)
        return flat + best, xp.clip(damping * xp.where(least < loss, growth, 4.0), 1e-15, 1e6), loss

    start = np.concatenate([array.ravel() for layer in layers for array in layer]), state["optimizer/damping"]
    return step, [put(array) for array in start]


# JAX


def jax_stepper(function, state):
    """`function` gives the next state and then the loss."""
    import jax

    jitted = jax.jit(lambda state: function(*state), donate_argnums=0)

    def step():
        nonlocal state
        *state, loss = jitted(state)
        return loss

    return step


def jax_adam(state):
    import jax
    import jax.numpy as jnp
    import optax

    layers, (interior, edges), optimizer = layers_of(state), points_of(state), optax.adam(RATE)

    def loss(layers):
        def u(x):
            return network(layers, x, jnp.tanh)[..., 0]

        def residual(x):
            value, (u_x, u_t) = jax.value_and_grad(u)(x)
            return u_t + value * u_x - VISCOSITY * jax.grad(lambda x: jax.grad(u)(x)[0])(x)[0]

        misfit = u(edges) + np.sin(np.pi * edges[..., 0])  # the initial values are also zero at both ends
        return jnp.mean(jax.vmap(residual)(interior) ** 2) + jnp.mean(misfit**2, 1).sum()

    def step(layers, moments):
        value, gradient = jax.value_and_grad(loss)(layers)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(layers, changes), moments, value

    return step, jax.tree.map(jnp.array, [layers, optimizer.init(layers)])


def jax_own_graph(options, part, state, platform):
    """The StableHLO that the bundle holds, in the place of the code of a function with the same signature."""
    import jax
    import jax.numpy as jnp

    arrays = [jnp.array(state[name]) for name in sorted(state)]
    loss = np.zeros((), state["training/history"].dtype)
    blank = jax.export.export(jax.jit(lambda *arrays: (*arrays, loss), keep_unused=True))(*arrays)
    code = (options.folder / "peers" / ARTIFACTS[part] / f"{platform}.mlirbc").read_bytes()
    return dataclasses.replace(blank, mlir_module_serialized=code).call, arrays


def on_jax(part, options):
    import jax
    import jax.numpy as jnp
    from jax.scipy.linalg import cho_solve

    state, wait = state_of(options, part), jax.block_until_ready
    jax.config.update("jax_enable_x64", part == "gauss-newton")
    if part == "predict":
        layers, function = jax.device_put(layers_of(state)), jax.jit(lambda w, x: network(w, x, jax.nn.relu))
        for row, x in batches(options):
            call = functools.partial(function, layers, jax.device_put(x))
            answer = sample(call())
            yield {"row": row, "column": "jax", "answer": answer, "seconds": seconds(options, repeated(call, wait))}
        return
    if part == "adam":
        users = jax_adam(state)
    else:
        users = gauss_newton(
            options, state, jnp, jax, jnp.array, jnp.linalg.cholesky, lambda f, b: cho_solve((f, True), b)
        )
    yield step_record(options, part, "jax", jax_stepper(*users), wait)
    own = jax_own_graph(options, part, state, jax.export.default_export_platform())
    yield step_record(options, part, "own graph", jax_stepper(*own), wait)


@functools.cache
def start_jax(device):
    os.environ["JAX_PLATFORMS"] = "cpu" if ON_THE_CPU else "rocm" if device.startswith("hip") else "cuda"
    import jax

    try:
        jax.config.update("jax_default_device", jax.devices()[int(device.partition(":")[2] or 0)])
    except (RuntimeError, AssertionError):
        return None
    jax.config.update("jax_default_matmul_precision", "highest")
    return jax.__version__


# PyTorch


def torch_put(array):
    import torch

    return torch.tensor(array, device="cpu" if ON_THE_CPU else "cuda")


def torch_wait(_):
    import torch

    if not ON_THE_CPU:
        torch.cuda.synchronize()


def torch_adam(state, capturable):
    import torch

    layers = [[torch_put(array).requires_grad_() for array in layer] for layer in layers_of(state)]
    weights = [array for layer in layers for array in layer]
    interior, edges = map(torch_put, points_of(state))
    optimizer = torch.optim.Adam(weights, RATE, fused=True, capturable=capturable)
    initial = -torch.sin(math.pi * edges[..., 0])

    def step():
        x = interior.detach().requires_grad_()
        u = network(layers, x, torch.tanh)[:, 0]
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        residual = slope[:, 1] + u * slope[:, 0] - VISCOSITY * curve[:, 0]
        loss = (residual**2).mean() + ((network(layers, edges, torch.tanh)[..., 0] - initial) ** 2).mean(1).sum()
        optimizer.zero_grad()
        loss.backward(inputs=weights)
        optimizer.step()
        return loss.detach()

    return step


def torch_gauss_newton(options, state):
    import torch

    def solve(factor, vector):
        halfway = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(factor.T, halfway, upper=True)[:, 0]

    function, held = gauss_newton(
        options, state, torch, torch.func, torch_put, lambda matrix: torch.linalg.cholesky_ex(matrix).L, solve
    )

    def step():
        *new, loss = function(*held)
        for old, value in zip(held, new, strict=True):
            old.copy_(value)
        return loss

    return step


def captured(call):
    """`call` as a CUDA graph, and the results of the calls that must come before a capture."""
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        first = [call() for _ in range(COMPARED_STEPS - 1)]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return lambda: graph.replay() or result, first


def shared_with_torch(options):
    """Both ways, with the input still being written on one of PyTorch's streams when pinnion is called."""
    import torch

    from pinnion import runtime

    net, x = runtime.load(options.folder / "artifacts" / "pinnion" / "mlp", device=options.device), rows(5001, 27)
    values, tensor, busy = torch_put(x), torch_put(0 * x), torch_put(np.zeros((4096, 4096), np.float32))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            busy = busy @ busy
        result = torch.from_dlpack(net(tensor.copy_(values)))
    net(net.put(0 * x)).wait()  # must not be given the memory that PyTorch holds
    assert result.is_cuda
    np.testing.assert_allclose(result.cpu().numpy(), relu_reference(net, x), **CLOSE)
    return {"note": "pinnion: DLPack to and from PyTorch passes"}


def on_torch(part, options):
    import torch

    if part == "checks":
        yield from [] if ON_THE_CPU else [shared_with_torch(options)]
        return
    state = state_of(options, part)
    if part == "predict":
        layers = [(torch_put(kernel.T.copy()), torch_put(bias)) for kernel, bias in layers_of(state)]

        @torch.inference_mode()
        def forward(x):
            for kernel, bias in layers[:-1]:
                x = torch.nn.functional.linear(x, kernel, bias).relu_()
            return torch.nn.functional.linear(x, *layers[-1])

        for row, x in batches(options):
            eager = functools.partial(forward, torch_put(x))
            for column, call in [("torch", eager), *([] if ON_THE_CPU else [("replay", captured(eager)[0])])]:
                taken = seconds(options, repeated(call, torch_wait))
                yield {"row": row, "column": column, "answer": sample(call().cpu()), "seconds": taken}
        return

    def fresh(capturable):
        return torch_adam(state, capturable) if part == "adam" else torch_gauss_newton(options, state)

    yield step_record(options, part, "torch", fresh(False), torch_wait)
    if not ON_THE_CPU:
        step = fresh(True)  # it holds the tensors that the graph works on
        replay, first = captured(step)
        losses, taken = [float(loss) for loss in (*first, replay())], seconds(options, repeated(replay, torch_wait))
        yield {"row": ROWS[part], "column": "replay", "answer": losses, "seconds": taken}


@functools.cache
def start_torch(device):
    import torch

    torch.set_float32_matmul_precision("highest")
    if not ON_THE_CPU:
        if not torch.cuda.is_available():
            return None
        torch.cuda.set_device(int(device.partition(":")[2] or 0))
    return torch.__version__


def run(part, options):
    name = options.contender
    start, parts = {"jax": (start_jax, on_jax), "torch": (start_torch, on_torch)}[name]
    installed = importlib.util.find_spec(name) is not None
    version = installed and start(options.device)
    if part == options.parts[0]:
        absent = "has no GPU here" if installed else "is not installed"
        yield {"note": f"{name} {version}{', on the CPU' * ON_THE_CPU}" if version else f"{name} {absent}: left out"}
    if version:
        yield from parts(part, options)
