"""Physics and a network compiled together: a diffusion stencil with a learned reaction term, as one time step.

The network is trained through eight unrolled steps of the solver, on small patches of the true solution; it never sees
the true reaction, u - u³. The step is then exported for CPU, CUDA and HIP, and runs on a large grid with the field
staying on the device.

    $ python examples/hybrid_solver.py [cpu | cuda | hip]
    error after 200 steps: 10 untrained, 0.003 trained
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pinnion import export, runtime

DT, DIFFUSIVITY, UNROLLED = 0.05, 1.0, 8
PATCH, GRID = (8, 8), (128, 128)


def time_step(u, reaction):
    neighbours = sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (-2, -1))
    return u + DT * (DIFFUSIVITY * (neighbours - 4 * u) + reaction(u))


class Solver(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(1, 8, bias_init=nnx.initializers.normal(1.5), rngs=rngs)
        self.out = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, u):
        return time_step(u, lambda u: self.out(jnp.tanh(self.hidden(u[..., None])))[..., 0])


def unroll(step, u, steps):
    return jax.lax.scan(lambda u, _: (step(u), None), u, length=steps)[0]


def truth(u, steps):
    return np.asarray(unroll(lambda u: time_step(u, lambda u: u - u**3), u, steps))


def loss(solver, start, end):
    return jnp.mean((unroll(solver, start, UNROLLED) - end) ** 2, axis=(1, 2))


def train(folder, device, steps=1500):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps), b2=0.99)
    program = export.training(Solver(), loss, optimizer, {"start": export.rows(*PATCH)}, {"end": export.rows(*PATCH)})
    trainer = runtime.load(
        export.build(program, f"{folder}/hybrid_training", targets=[device], overwrite=True), device=device
    )
    random = np.random.default_rng(0)
    start = (np.linspace(-1.2, 1.2, 32)[:, None, None] + random.normal(0, 0.2, (32, *PATCH))).astype("float32")
    end = truth(start, UNROLLED)
    for _ in range(steps):
        trainer.step(start, end)
    trainer.save(f"{folder}/hybrid.safetensors")


def error(net, steps=200):
    x, y = np.meshgrid(*(np.linspace(0, 2 * np.pi, n, endpoint=False) for n in GRID))
    start = np.where(np.sin(2 * x) * np.cos(y) > 0.2, 0.4, -0.4).astype("float32")
    u = net.put(start)
    for _ in range(steps):
        u = net(u)  # a device array in, a device array out
    exact = truth(start, steps)
    return np.linalg.norm(np.asarray(u) - exact) / np.linalg.norm(exact)


def main(device="cpu", folder="artifacts"):
    train(folder, device)
    program = export.inference(Solver(), {"u": export.fixed(*GRID)})
    artifact = export.build(program, f"{folder}/hybrid_step", targets=["cpu", "cuda", "hip"], overwrite=True)
    net = runtime.load(artifact, device=device)
    untrained = error(net)
    net.restore(f"{folder}/hybrid.safetensors")
    trained = error(net)
    print(f"error after 200 steps: {untrained:.0f} untrained, {trained:.3f} trained")
    return untrained, trained


if __name__ == "__main__":
    main(*sys.argv[1:2])
