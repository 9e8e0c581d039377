"""The peer of `sooner.py`: jinns on Poisson's equation in float64, by its natural gradient, in a process of its own.

It takes a number of steps, and prints its times and its error as JSON. Given an error too, it prints the fewest steps
that reach it. The seed, the boundary's weight, the points and the form of the Laplacian are the best of those tried.
"""

import json
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import jinns
import numpy as np
import optax

jax.config.update("jax_enable_x64", True)


class Poisson(jinns.loss.PDEStatio):
    def equation(self, x, u, params):
        return (jinns.loss.laplacian_rev(x, u, params) + 2 * jnp.pi**2 * jnp.sin(jnp.pi * x).prod())[None]


def solve(steps, keep_every_step):
    for_weights, for_points = jax.random.split(jax.random.key(1))
    layers = (eqx.nn.Linear, 2, 20), (jnp.tanh,), (eqx.nn.Linear, 20, 20), (jnp.tanh,), (eqx.nn.Linear, 20, 1)
    u, weights = jinns.nn.PINN_MLP.create(key=for_weights, eqx_list=layers, eq_type="PDEStatio")
    params = jinns.parameters.Params(nn_params=weights, eq_params={})
    loss = jinns.loss.LossPDEStatio(
        u=u,
        dynamic_loss=Poisson(),
        boundary_condition=jinns.loss.Dirichlet(),
        loss_weights=jinns.loss.LossWeightsPDEStatio(dyn_loss=1.0, boundary_loss=100.0),
        params=params,
    )
    search = optax.scale_by_backtracking_linesearch(15)  # its default, without the printing
    found = jinns.solve(
        n_iter=steps,
        init_params=params,
        data=jinns.data.CubicMeshPDEStatio(key=for_points, n=1024, nb=256, dim=2, min_pts=(0, 0), max_pts=(1, 1)),
        loss=loss,
        optimizer=jinns.optimizers.vanilla_ngd(gram_reg=1e-6, linesearch=search),
        tracked_params=jax.tree.map(lambda _: True, params) if keep_every_step else None,
        verbose=False,
    )
    return jax.jit(jax.vmap(u, (0, None))), found[6 if keep_every_step else 0]


def error_of(u, params):
    points = np.random.default_rng(0).random((10_000, 2))
    expected = np.sin(np.pi * points).prod(1)
    return float(np.linalg.norm(u(points, params)[:, 0] - expected) / np.linalg.norm(expected))


def fewest(steps, goal):
    u, course = solve(steps, keep_every_step=True)
    for step in range(steps):
        if error_of(u, jax.tree.map(lambda weights, step=step: weights[step], course)) <= goal:
            return {"steps": step + 1}
    raise SystemExit(f"jinns did not reach {goal} in {steps} steps.")


def timed(steps):
    compiles = []  # the longest is that of the training loop, which starts when it ends

    def note(event, seconds, **_):
        if "backend_compile" in event:
            compiles.append((seconds, time.monotonic()))

    jax.monitoring.register_event_duration_secs_listener(note)
    started = time.monotonic()
    u, params = solve(steps, keep_every_step=False)
    ended = time.monotonic()
    training = ended - max(compiles)[1]
    return {"started": started, "ended": ended, "training": training, "steps": steps, "error": error_of(u, params)}


if __name__ == "__main__":
    print(json.dumps((fewest if sys.argv[2:] else timed)(*map(json.loads, sys.argv[1:]))))
