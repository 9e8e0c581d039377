"""Two networks that run inside climate models, in Flax with their scaling.

    eddy_stress   27-20-3 ReLU, the ocean's eddy stress in MOM6 (m2lines/ANN-momentum-mesoscale, Apache-2.0)
    convection    61-128x4-148 ReLU, convection in CAM (m2lines/convection-parameterization-in-CAM, MIT)

Each takes its published weights as a loaded `.npz`, and has random weights of the same shapes without one.

    $ python examples/real_networks.py [FOLDER with eddy_stress.npz and convection.npz]
    eddy_stress: (1000, 27) -> (1000, 3)
    convection: (1000, 61) -> (1000, 148)
"""

import itertools
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from pinnion import export, runtime

OUTPUT_GROUPS = (30, 29, 29, 30, 30)  # the convection network's outputs are five profiles, each with one scale


class ReluNetwork(nnx.Module):
    def __init__(self, sizes, weights=None):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(m, n, rngs=rngs) for m, n in itertools.pairwise(sizes)])
        for layer, (kernel, bias) in zip(self.layers, weights or (), strict=weights is not None):
            layer.kernel[...], layer.bias[...] = jnp.asarray(kernel), jnp.asarray(bias)

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


class Scaled(nnx.Module):
    """A network between the scalings that it was trained with, so that the host passes physical units."""

    def __init__(self, network, input_mean, input_deviation, output_mean, output_deviation):
        self.network = network
        self.input_mean = nnx.Variable(jnp.asarray(input_mean, "float32"))
        self.input_deviation = nnx.Variable(jnp.asarray(input_deviation, "float32"))
        self.output_mean = nnx.Variable(jnp.asarray(output_mean, "float32"))
        self.output_deviation = nnx.Variable(jnp.asarray(output_deviation, "float32"))

    def __call__(self, x):
        y = self.network((x - self.input_mean[...]) / self.input_deviation[...])
        return y * self.output_deviation[...] + self.output_mean[...]


def eddy_stress(data=None):
    weights = None if data is None else [(data[f"A{i}"], data[f"b{i}"]) for i in range(2)]
    return ReluNetwork((27, 20, 3), weights)


def convection(data=None):
    sizes = (61, 128, 128, 128, 128, 148)
    if data is None:
        return Scaled(ReluNetwork(sizes), np.full(61, 0.5), np.full(61, 2), np.full(148, 0.1), np.full(148, 3))
    network = ReluNetwork(sizes, [(data[f"w{i}"].T, data[f"b{i}"]) for i in range(1, 6)])
    output_scales = (np.repeat(data[name], OUTPUT_GROUPS) for name in ("oscale_mean", "oscale_stnd"))
    return Scaled(network, data["fscale_mean"], data["fscale_stnd"], *output_scales)


if __name__ == "__main__":
    for make, features in ((eddy_stress, 27), (convection, 61)):
        name = make.__name__
        model = make(np.load(Path(sys.argv[1], f"{name}.npz")) if sys.argv[1:] else None)
        program = export.inference(model, {"x": export.rows(features)})
        net = runtime.load(export.build(program, f"artifacts/{name}", overwrite=True))
        x = np.ones((1000, features), "float32")
        print(f"{name}: {x.shape} -> {net(x).shape}")
