"""The peer of `cases.py`: DeepXDE on PyTorch in float64, with Adam and then L-BFGS, in a process of its own.

It reads points.npy, and writes its solution there and its training time to result.npz.
"""

import os
import sys
import time

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
import torch


def on_boundary(x, flag):
    return flag


def poisson():
    def residual(x, u):
        laplacian = dde.grad.hessian(u, x, i=0, j=0) + dde.grad.hessian(u, x, i=1, j=1)
        return laplacian + 2 * np.pi**2 * torch.sin(np.pi * x).prod(1, keepdim=True)

    square = dde.geometry.Rectangle([0, 0], [1, 1])
    data = dde.data.PDE(square, residual, dde.icbc.DirichletBC(square, lambda x: 0, on_boundary), 384, 128)
    return data, [2, 24, 24, 1], 5000, 5000


def burgers():
    """The sizes and step counts are those of DeepXDE's own demonstration."""

    def residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=axis) for axis in (0, 1))
        return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)

    box = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(box, lambda x: 0, on_boundary),
        dde.icbc.IC(box, lambda x: -np.sin(np.pi * x[:, :1]), on_boundary),
    ]
    return dde.data.TimePDE(box, residual, conditions, 2540, 80, 160), [2, 20, 20, 20, 1], 15_000, 15_000


def with_adam(data, sizes):
    model = dde.Model(data, dde.nn.FNN(sizes, "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, verbose=0)
    return model


def seconds_on(threads, data, sizes):
    torch.set_num_threads(threads)
    model, started = with_adam(data, sizes), time.perf_counter()
    model.train(iterations=100, verbose=0)
    return time.perf_counter() - started


def main(name, seed):
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(int(seed))
    data, sizes, adam_steps, lbfgs_steps = {"poisson": poisson, "burgers": burgers}[name]()
    seconds_on(1, data, sizes)  # to warm up
    torch.set_num_threads(min({1, len(os.sched_getaffinity(0))}, key=lambda n: seconds_on(n, data, sizes)))
    dde.optimizers.set_LBFGS_options(maxiter=lbfgs_steps)
    model, started = with_adam(data, sizes), time.perf_counter()
    model.train(iterations=adam_steps, verbose=0)
    model.compile("L-BFGS", verbose=0)
    model.train(verbose=0)
    seconds = time.perf_counter() - started
    np.savez("result.npz", u=model.predict(np.load("points.npy"))[:, 0], seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
