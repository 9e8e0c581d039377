"""NNX modules, Linen modules and plain functions behind one interface: named state in, a callable out."""

from __future__ import annotations

import abc
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.format.slots import RANDOM

from .stages import Arrays, is_wide
from .trees import Lone, NamedTree, joined

try:
    from flax import linen, nnx
    from flax.core import unfreeze
except (ImportError, AttributeError) as error:  # Flax uses JAX's internals, and does not bound its version from above
    if isinstance(error, ModuleNotFoundError) and error.name == "flax":
        raise
    raise ImportError(f"This Flax does not import with JAX {jax.__version__}. Run: pip install -U flax") from error

Bound = tuple[Callable[..., Any], Callable[[], Arrays]]

_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}

_KEY, _COUNT = RANDOM + "key", RANDOM + "count"  # a Linen module's random stream


class Network(abc.ABC):
    state: dict[str, np.ndarray]
    params: NamedTree  # the trained weights, in the structure that the user's optimiser expects

    @abc.abstractmethod
    def bind(self, state: Arrays, training: bool) -> Bound:
        """The model as a callable, and a function that gives the state that calling it has changed."""

    def evaluate(self, state: Arrays, *inputs: jax.Array) -> Any:
        return self.bind(state, False)[0](*inputs)

    def random_state(self) -> dict[str, np.ndarray]:
        """What training needs beyond `state`. Each key is named "random/.../key"."""
        return {}


def require_imported(model: Any) -> None:
    if isinstance(model, str | os.PathLike):
        raise PinnionError("This is a path. Import the model first, with export.from_onnx or export.from_torch.")
    if any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        raise PinnionError("This is a PyTorch module. Import it first, with export.from_torch(model, example).")


def adapt(model: Any, variables: Any, inputs: Mapping[str, Array]) -> Network:
    require_imported(model)
    network: Network
    if isinstance(model, nnx.Module):
        if variables is not None:
            raise PinnionError("An NNX module holds its own weights. Leave out `variables`.")
        if isinstance(model, NamesItsArrays):
            require_own_places(inputs, model.inputs)
        network = _Nnx(model)
    elif isinstance(model, linen.Module):
        if not isinstance(variables, Mapping) or not all(isinstance(group, Mapping) for group in variables.values()):
            raise PinnionError("A Linen module needs its weights: give variables=model.init(key, x), whole.")
        network = _Linen(model, variables)
    elif callable(model) and not isinstance(model, type):
        network = _Function(model, variables)
    else:
        raise PinnionError(f"The model must be an NNX module, a Linen module or a JAX function, not {model!r}.")
    if not is_wide(inputs, network.params.initial):
        with jax.enable_x64(False):  # NumPy's float64 scales around a float32 network become float32, as in JAX
            network.state = {k: v.astype(jax.dtypes.canonicalize_dtype(v.dtype)) for k, v in network.state.items()}
    return network


def require_own_places(given: Iterable[str], own: Iterable[str]) -> None:
    """Inputs go to a model by position, and may be renamed. But one of its own names must not mean another input."""
    own = list(own)
    for name, meant in zip(given, own, strict=False):
        if name in own and name != meant:
            raise PinnionError(
                f"'{name}' is declared in the place of the model's input '{meant}'. "
                f"Declare the inputs in the model's order: {', '.join(own)}."
            )


class NamesItsArrays(nnx.Module):
    """A module that has names for its inputs. It gives an array or a dict, and has a name even for a lone array."""

    @property
    def inputs(self) -> Mapping[str, Array]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[str, ...]:
        raise NotImplementedError


class _Nnx(Network):
    def __init__(self, model: nnx.Module) -> None:
        self._outputs = model.outputs if isinstance(model, NamesItsArrays) else ()
        self._graph, state = nnx.split(model)
        variables = jax.tree.flatten_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))[0]
        groups = {path: self._group(variable) for path, variable in variables}
        self._tree = NamedTree(state, lambda path: joined(next(groups[p] for p in groups if path[: len(p)] == p), path))
        self.state = self._tree.initial
        self.params = NamedTree(nnx.to_pure_dict(nnx.state(model, nnx.Param)), "params")

    def evaluate(self, state: Arrays, *inputs: jax.Array) -> Any:
        result = super().evaluate(state, *inputs)
        return result if isinstance(result, Mapping) or not self._outputs else Lone({self._outputs[0]: result})

    @staticmethod
    def _group(variable: Any) -> str:
        kinds = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.RngState: "random"}
        return next((group for kind, group in kinds.items() if isinstance(variable, kind)), "buffers")

    def bind(self, state: Arrays, training: bool) -> Bound:
        model = nnx.merge(self._graph, self._tree.unflatten(state))
        model.train() if training else model.eval()

        def changes() -> Arrays:
            after = self._tree.flatten(nnx.state(model))
            return {
                k: v
                for k, v in after.items()
                if v is not state[k] and not (k.startswith(RANDOM) and k.endswith("/key"))
            }

        return model, changes


class _Linen(Network):
    def __init__(self, module: linen.Module, variables: Mapping[str, Any]) -> None:
        self._module, self._tree = module, NamedTree(unfreeze(dict(variables)), "")
        self.state = self._tree.initial
        self.params = NamedTree(unfreeze(variables.get("params", {})), "params")

    def random_state(self) -> dict[str, np.ndarray]:
        return {_KEY: np.zeros(2, np.uint32), _COUNT: np.zeros((), np.uint32)}

    def bind(self, state: Arrays, training: bool) -> Bound:
        # Linen has no modes, only the convention of a flag: either a field, or an argument of `__call__`.
        flags = {name: value == training for name, value in _IN_TRAINING.items()}
        arguments = {k: v for k, v in flags.items() if k in inspect.signature(type(self._module).__call__).parameters}
        fields: dict[str, Any] = {
            k: v for k, v in flags.items() if k in self._module.__dataclass_fields__ and k not in arguments
        }
        module, variables = self._module.clone(**fields), self._tree.unflatten(state)
        if training:
            key = jax.random.fold_in(jax.random.wrap_key_data(state[_KEY], impl="threefry2x32"), state[_COUNT])
            streams = {"params": key}  # Linen serves every stream that it is not given from this one
            bound = module.bind(variables, rngs=streams, mutable=[group for group in variables if group != "params"])
        else:
            bound = module.bind(variables)

        def changes() -> Arrays:
            after = self._tree.flatten(unfreeze(dict(bound.variables)))
            return {k: v for k, v in after.items() if v is not state[k]} | {_COUNT: state[_COUNT] + 1}

        return (_WithMode(bound, arguments) if arguments else bound), changes


class _WithMode:
    """A bound Linen module whose mode arguments have defaults."""

    def __init__(self, bound: linen.Module, mode: Mapping[str, bool]) -> None:
        self._bound, self._mode = bound, mode

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self._bound.__call__).bind_partial(*args, **kwargs).arguments
        return self._bound(*args, **kwargs, **{name: value for name, value in self._mode.items() if name not in given})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bound, name)


class _Function(Network):
    def __init__(self, function: Callable[..., Any], variables: Any) -> None:
        self._function, self._has_variables = function, variables is not None
        self.params = NamedTree(variables, "params")
        self.state = self.params.initial

    def bind(self, state: Arrays, training: bool) -> Bound:
        if self._has_variables:
            return functools.partial(self._function, self.params.unflatten(state)), dict
        return self._function, dict
