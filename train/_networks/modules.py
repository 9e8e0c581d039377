"""Any Flax module, as a network."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.models import adapt, linen, nnx
from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.format.slots import PARAMS
from pinnion.train._problems.regions import System

from .networks import Network, Weights, real_outputs


def count_weights(network: Any, system: System) -> int:
    weights: Any = nnx.state(network, nnx.Param) if isinstance(network, nnx.Module) else None
    if isinstance(network, linen.Module):
        with blamed({"x": Array((len(system.box),), "float64", rows=True)}):
            weights = jax.eval_shape(network.init, jax.random.key(0), np.zeros((3, len(system.box)))).get("params")
    return sum(np.size(leaf) * (1 + np.iscomplexobj(leaf)) for leaf in jax.tree.leaves(weights))


class FlaxNetwork(Network):
    """An NNX or Linen module that maps (n, coordinates) to (n, fields)."""

    def __init__(self, module: Any, system: System, middle: np.ndarray, radius: np.ndarray, seed: int) -> None:
        super().__init__(middle, radius)
        if not isinstance(module, nnx.Module | linen.Module):
            raise PinnionError(f"`network` must be a train.MLP, or a Flax NNX or Linen module, not {module!r:.60}.")
        self.identity = type(module).__name__
        example, fields = np.zeros((3, len(middle))), len(system.axes)
        inputs = {"x": Array(example.shape[1:], "float64", rows=True)}
        with blamed(inputs):
            variables = (
                jax.jit(module.init)(jax.random.key(seed), example) if isinstance(module, linen.Module) else None
            )
            self._module = adapt(module, variables, inputs)
            self.weights = {name.removeprefix(PARAMS): w for name, w in self._module.params.initial.items()}
            found = jax.eval_shape(self._apply, self.weights, example)
        is_complex = found.dtype.kind == "c"
        if (
            found.shape[:1] != (3,)
            or found.size * (1 + is_complex) != 3 * system.outputs
            or is_complex > system.is_complex
        ):
            need = (
                f"{fields} complex outputs or {2 * fields} real ones" if system.is_complex else f"{fields} real outputs"
            )
            need += ": one for each piece that interfaces make of each field" * bool(system.pieces)
            raise PinnionError(
                f"The network maps 3 points to {found.dtype}{list(found.shape)}, but each point needs {need}."
            )

    def __call__(self, weights: Weights, x: jax.Array) -> jax.Array:
        outputs = real_outputs(self._apply(weights, self._scaled(x)).reshape(len(x), -1))
        if outputs.dtype.itemsize < x.dtype.itemsize:
            raise PinnionError(
                f"The network computes in {outputs.dtype}, but the program is {x.dtype}. Leave `dtype` out of its "
                "layers, or pass dtype='float32'."
            )
        return outputs.astype(x.dtype)

    def _apply(self, weights: Weights, z: jax.Array) -> jax.Array:
        state = {name: jnp.asarray(array) for name, array in self._module.state.items() if not name.startswith(PARAMS)}
        return self._module.bind(state | {PARAMS + name: w for name, w in weights.items()}, False)[0](z)
