"""Rows of `run.py` for one Adam step of a PINN. Every peer has the same weights, points and loss."""

import contextlib
import functools
import io
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun
from measuring import Row, require_agreement

from pinnion import train
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.tracing import trace

RATE, VISCOSITY, STEPS = 1e-3, 0.01 / np.pi, 5


def burgers_program():
    from burgers import problem

    options = {"network": train.MLP(64, 4), "points": train.Sobol(4096), "dtype": "float32", "scaling": False}
    return train.program(problem, optimizer=optax.adam(RATE), **options)


def heat_program():
    from heat import reported, with_data

    return train.program(with_data, scaling=False, **{key: value for key, value in reported.items() if key != "steps"})


def parts(state):
    """The layers, the equation's points and each other term's."""
    depth = sum(name.startswith("params/") for name in state) // 2
    layers = [[state[f"params/network/layer_{n}/{part}"] for part in ("kernel", "bias")] for n in range(depth)]
    points = {name.rpartition("/")[2]: x for name, x in state.items() if name.startswith("training/points/")}
    return layers, points.pop("interior"), list(points.values())


def operations(layers, rows):
    """Each weight is used once going forward and twice going back, for each row of each stacked derivative."""
    return 6 * rows * sum(kernel.size for kernel, _ in layers)


def field(layers, x):
    for kernel, bias in layers[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def jitted_step(loss, layers, optimizer):
    """A function that takes a step and gives the loss from before it. `loss` gets the layers and a random key."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry):
        layers, moments, key = carry
        key, own = jax.random.split(key)
        value, gradient = jax.value_and_grad(loss)(layers, own)
        changes, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(layers, changes), moments, key), value

    carry = jax.tree.map(jnp.array, (layers, optimizer.init(layers), jax.random.PRNGKey(0)))

    def call():
        nonlocal carry
        carry, value = step(carry)
        return float(value)

    return call


def nested_grad(layers, interior, edges):
    def loss(layers, _):
        def residual(point):
            u = functools.partial(field, layers)
            value, (u_x, u_t) = jax.value_and_grad(u)(point)
            return u_t + value * u_x - VISCOSITY * jax.grad(lambda point: jax.grad(u)(point)[0])(point)[0]

        x = np.stack(edges)  # the initial values are also zero at both ends
        misfit = field(layers, x) + np.sin(np.pi * x[..., 0])
        return jnp.mean(jax.vmap(residual)(interior) ** 2) + jnp.mean(misfit**2, 1).sum()

    return jitted_step(loss, layers, optax.adam(RATE))


def deepxde(layers, interior, edges):
    os.environ["DDE_BACKEND"] = "pytorch"
    with contextlib.redirect_stderr(io.StringIO()):  # its greeting
        import deepxde as dde
    import torch

    def residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=axis) for axis in (0, 1))
        return u_t + u * u_x - VISCOSITY * dde.grad.hessian(u, x, i=0, j=0)

    torch.set_num_threads(1)
    conditions = [dde.icbc.PointSetBC(x, -np.sin(np.pi * x[:, :1])) for x in edges]
    data = dde.data.PDE(dde.geometry.Rectangle([-1, 0], [1, 1]), residual, conditions, anchors=interior)
    network = dde.nn.FNN([2, *(len(bias) for _, bias in layers)], "tanh", "zeros")
    for linear, (kernel, bias) in zip(network.linears, layers, strict=True):
        linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    model = dde.Model(data, network)
    model.compile("adam", lr=RATE, verbose=0)
    batch = data.train_x, None, None
    return lambda: model.train_step(*batch), lambda: model.outputs_losses_train(*batch)[1].sum().item()


def own_graph(program):
    """The very function that IREE compiles for a step, under `jax.jit`."""
    program = with_bookkeeping(program)
    loop = trace(program, "step", ["cpu"]).functions["loop_gradient_update"]
    function = jax.jit(jaxpr_as_fun(loop.jaxpr))
    slots = {f"state/{name}": jnp.asarray(array) for name, array in program.state.items()}
    slots["work"] = jnp.array([1, 0])

    def call():
        slots.update(zip(loop.function.outputs, function(*map(slots.get, loop.function.inputs)), strict=True))
        return float(slots["value/report"][0])

    return call


def burgers(bench):
    net = bench.load("burgers", burgers_program)
    layers, interior, edges = start = parts(net.state)
    torch_step, torch_loss = deepxde(*start)
    peers = {
        "DeepXDE on PyTorch": torch_step,
        "nested `jax.grad` under `jax.jit`": nested_grad(*start),
        "our own graph under `jax.jit`": own_graph(burgers_program()),
    }
    losses = [net.step()["loss"] for _ in range(STEPS)]
    for peer, call in peers.items():
        found = [(torch_loss(), call())[0] if call is torch_step else call() for _ in range(STEPS)]
        require_agreement(f"The loss of {peer}", losses, found, 1e-4)
    ours, *theirs = bench.race(net.step, *peers.values())
    work = operations(layers, 3 * len(interior) + sum(map(len, edges)))
    for peer, seconds in zip(peers, theirs, strict=True):
        yield Row("Burgers, Adam step, 2-64x4-1, 4,096 points", peer, ours, seconds, work)


def heat(bench):
    from heat import exact, reported

    net, batch = bench.load("heat", heat_program), reported["batch"]
    layers, interior, others = parts(net.state)
    known = [(x, exact(*x.T).astype(np.float32)) for x in others]

    def loss(layers, interior, known):
        def along(f, axis):
            return lambda x: jax.jvp(f, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]

        u = functools.partial(field, layers)
        residual = along(u, 2)(interior) - along(along(u, 0), 0)(interior) - along(along(u, 1), 1)(interior)
        misfits = u(jnp.concatenate([x for x, _ in known])) - jnp.concatenate([values for _, values in known])
        shares = np.concatenate([np.full(len(x), 1 / len(x), np.float32) for x, _ in known])
        return jnp.mean(residual**2) + jnp.sum(shares * misfits**2)

    def loss_of_batch(layers, key):
        draws = jax.random.randint(key, (1 + len(known), batch), 0, 2**30)
        picked = [
            [jnp.asarray(array)[draw % len(array)] for array in arrays]
            for arrays, draw in zip([[interior], *known], draws, strict=True)
        ]
        return loss(layers, picked[0][0], picked[1:])

    require_agreement("The loss of JAX", net.call("losses")[0], jax.jit(loss)(layers, interior, known), 1e-4)
    ours, theirs = bench.race(net.step, jitted_step(loss_of_batch, layers, reported["optimizer"]))
    work = operations(layers, batch * (4 + len(known)))
    yield Row("2-D heat, Adam step, 3-128x3-1, batches of 128", "nested `jax.jvp` under `jax.jit`", ours, theirs, work)
