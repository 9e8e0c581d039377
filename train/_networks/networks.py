"""What a problem needs of a network, and the built-in perceptron."""

from __future__ import annotations

import abc
import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from pinnion.export.program.jaxprs import nested
from pinnion.runtime import PinnionError
from pinnion.train._arguments import keep_count
from pinnion.train._geometry.poles import Pole, poles
from pinnion.train._problems.derivatives import Index, closure
from pinnion.train._problems.regions import Operator, System, derivative

from .jets import Key, push, push_with_jacobian

Weights = Mapping[str, jax.Array]
Stored = Mapping[str, np.ndarray]  # weights, outside a trace
ByOperator = dict[Operator, jax.Array]  # each (points, outputs)


@dataclass(frozen=True)
class MLP:
    """A perceptron with `depth` hidden layers of `width` units. Its derivatives take the fast path.

    Args:
        activation: an elementwise JAX function.
        fourier: how many random Fourier frequencies to add as features, for a solution with fine detail.
        wavelengths: how many wavelengths of a typical one of them span the domain.
        periodic: coordinates along which the solution is to be exactly periodic, over their intervals.
        complex_weights: for a complex problem, use complex weights in place of two real outputs for each field.
    """

    width: int = 20
    depth: int = 2
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    _: KW_ONLY
    fourier: int = 0
    wavelengths: float = 2.0
    periodic: Sequence[Any] = ()
    complex_weights: bool = False

    def __post_init__(self) -> None:
        keep_count(self, "width", "The width of an MLP")
        keep_count(self, "depth", "The depth of an MLP")
        keep_count(self, "fourier", "`fourier`", least=0)
        if not callable(self.activation):
            raise PinnionError(f"`activation` must be a function, such as jax.nn.sigmoid, not {self.activation!r}.")


def count_weights(mlp: MLP, system: System) -> int:
    width, periodic = mlp.width, len(set(_periodic(mlp)))
    features, parts = len(system.box) + periodic + 2 * mlp.fourier, 1 + mlp.complex_weights
    features += sum(1 + len(pole.centre) for pole in _poles(mlp, system))
    return parts * width * (features + 1 + (mlp.depth - 1) * (width + 1)) + (width + 1) * system.outputs


def _poles(mlp: MLP, system: System) -> list[Pole]:
    """None if it is to be periodic across the shape, since their features are not."""
    if not (system.part and system.part.shape):
        return []
    return (
        []
        if {system.coordinates[axis] for axis in system.part.axes} & set(_periodic(mlp))
        else poles(system.part.shape)
    )


def _periodic(mlp: MLP) -> list[str]:
    return [str(name) for name in (mlp.periodic if isinstance(mlp.periodic, list | tuple) else [mlp.periodic])]


class Network(abc.ABC):
    """A network fitted to a problem: from points (n, coordinates) to real outputs (n, outputs)."""

    weights: dict[str, np.ndarray]
    identity: str  # what, beside their shapes, gives the weights their meaning
    is_adjustable = False  # whether it has `with_inputs` and `with_outputs`
    periodic: tuple[int, ...] = ()  # the coordinates along which it is periodic, whatever its weights

    def __init__(self, middle: Any, radius: Any) -> None:
        self._middle, self._radius = middle, radius
        self._coefficients: Mapping[Operator, Any] = {}

    def with_sums(self, coefficients: Mapping[Operator, Any]) -> Self:
        """The same network, with arrays that stand in for the coefficients of some operators."""
        changed = copy.copy(self)
        changed._coefficients = coefficients
        return changed

    def terms(self, operator: Operator) -> list[tuple[Index, Any]]:
        held = self._coefficients.get(operator)
        return [(index, c if held is None else held[at]) for at, (index, c) in enumerate(operator)]

    def over(self, box: Any) -> Self:
        """The same network, stretched over another box."""
        moved = copy.copy(self)
        moved._middle, moved._radius = (box[:, 0] + box[:, 1]) / 2, (box[:, 1] - box[:, 0]) / 2
        return moved

    @abc.abstractmethod
    def __call__(self, weights: Weights, x: jax.Array) -> jax.Array: ...

    def jets(self, weights: Weights, x: jax.Array, operators: Sequence[Operator]) -> ByOperator:
        return {
            operator: jnp.asarray(
                sum(c * differentiate(lambda x: self(weights, x), i)(x) for i, c in self.terms(operator))
            )
            for operator in operators
        }

    def with_inputs(self, weights: Stored, gains: Any, shifts: Any) -> Stored:
        """Weights that give at the scaled coordinates z what these do at gains * z + shifts."""
        raise NotImplementedError

    def with_outputs(self, weights: Stored, gain: np.ndarray, shift: np.ndarray) -> Stored:
        """Weights that give gain * outputs + shift."""
        raise NotImplementedError

    def inheriting(self, weights: Stored) -> Stored:
        """Weights with which it gives what a network like it, and no wider, gives with these."""
        return weights

    def can_inherit(self, other: Network) -> bool:
        ours, theirs = ({name: array.shape for name, array in n.weights.items()} for n in (self, other))
        if self.identity != other.identity or ours.keys() != theirs.keys():
            return False
        return ours == theirs or (isinstance(self, Perceptron) and all(ours[name] >= theirs[name] for name in ours))

    def is_piecewise_linear(self, weights: Weights) -> bool:
        """Whether it has kinks, and nothing that curves."""
        return _has_only_kinks(jax.make_jaxpr(self)(weights, np.zeros((1, len(self._middle)), "float32")))

    def _scaled(self, x: jax.Array) -> jax.Array:
        return (x - self._middle.astype(x.dtype)) * (1 / self._radius).astype(x.dtype)


def _has_only_kinks(jaxpr: ClosedJaxpr) -> bool:
    used = {equation.primitive.name for inner, _ in nested(jaxpr) for equation in inner.eqns}
    curved = {
        "cos",
        "erf",
        "erfc",
        "exp",
        "expm1",
        "integer_pow",
        "log",
        "log1p",
        "logistic",
        "pow",
        "sin",
        "square",
        "tanh",
    }
    return bool(used & {"abs", "max", "min", "select_n"}) and not used & curved


def differentiate(fn: Callable[[jax.Array], Any], index: Index) -> Callable[[jax.Array], Any]:
    """A derivative of a function of independent rows, by nested `jvp`."""

    def along(fn: Callable[[jax.Array], Any], axis: int) -> Callable[[jax.Array], Any]:
        unit = np.arange(len(index)) == axis
        return lambda x: jax.jvp(fn, (x,), (jnp.broadcast_to(unit.astype(x.dtype), x.shape),))[1]

    for axis, order in enumerate(index):
        for _ in range(order):
            fn = along(fn, axis)
    return fn


class Perceptron(Network):
    """Its features are the scaled coordinates z that are not periodic; waves, sin(z @ frequencies + phases); and those
    of a shape's poles.
    """

    def __init__(self, mlp: MLP, system: System, middle: np.ndarray, radius: np.ndarray, seed: int) -> None:
        super().__init__(middle, radius)
        self._mlp, self.is_adjustable, size = mlp, not mlp.fourier, len(middle)
        names = _periodic(mlp)
        if stray := sorted(set(names) - set(system.coordinates)):
            raise PinnionError(f"`periodic` names {stray[0]}, which is in no domain: {', '.join(system.coordinates)}.")
        if mlp.complex_weights and not system.is_complex:
            raise PinnionError("`complex_weights` needs a complex problem: a complex u0, or sp.I in an equation.")
        random = np.random.default_rng(seed)
        periodic = np.isin(system.coordinates, names)
        self.periodic = tuple(np.flatnonzero(periodic).tolist())
        turns = random.normal(0, mlp.wavelengths, (size, mlp.fourier))
        turns = np.hstack([np.eye(size)[:, periodic], np.where(periodic[:, None], turns.round(), turns)])
        self._plain = np.eye(size)[:, ~periodic]
        self._frequencies = np.tile(2 * np.pi * turns * (radius / np.ptp(system.box, axis=1))[:, None], 2)
        self._phases = np.repeat([0, np.pi / 2], turns.shape[1])
        self._poles, self._axes = _poles(mlp, system), system.part.axes if system.part else ()

        activation = getattr(mlp.activation, "__name__", type(mlp.activation).__name__)
        self.identity = f"{activation} {self._frequencies.round(6).tolist()}"

        features = self._plain.shape[1] + len(self._phases) + len(self._poles) * (1 + len(self._axes))
        sizes = [features, *[mlp.width] * mlp.depth, system.outputs // (1 + mlp.complex_weights)]
        self.weights = {}
        for layer, shape in enumerate(itertools.pairwise(sizes)):
            # Biases spread the first layer's units over the domain. A small last layer starts near the offset.
            gain, spread = (1, 1) if layer == 0 else (0.1, 0) if layer == mlp.depth else (1, 0.3)
            for name, extent, limit in ("kernel", shape, gain * np.sqrt(3 / shape[0])), ("bias", shape[1:], spread):
                drawn = random.uniform(-limit, limit, extent)
                if mlp.complex_weights:  # mostly real, to start far from the poles of the activation
                    drawn = drawn + 0.2j * random.uniform(-limit, limit, extent)
                self.weights[f"layer_{layer}/{name}"] = drawn

    def __call__(self, weights: Weights, x: jax.Array) -> jax.Array:
        *hidden, (kernel, bias) = self._layers(weights)
        (h,) = self._features(x, [(0,) * x.shape[-1]]).values()
        for hidden_kernel, hidden_bias in hidden:
            h = self._mlp.activation(h @ hidden_kernel + hidden_bias)
        return real_outputs(h @ kernel + bias)

    def jets(self, weights: Weights, x: jax.Array, operators: Sequence[Operator]) -> ByOperator:
        pushed = push(*self._arguments(weights, x, operators))
        return {operator: real_outputs(pushed[_key(operator)]) for operator in operators}

    def jets_and_jacobian(
        self, weights: Weights, x: jax.Array, operators: Sequence[Operator]
    ) -> tuple[ByOperator, Callable[[ByOperator], dict[str, jax.Array]]]:
        """`jets`, and a function from their cotangents to each point's own gradient of the weights."""
        pushed, jacobian = push_with_jacobian(*self._arguments(weights, x, operators))
        jets, pullback = jax.vjp(
            lambda found: {op: real_outputs(found[op]) for op in operators}, {op: pushed[_key(op)] for op in operators}
        )

        def gradients(cotangents: ByOperator) -> dict[str, jax.Array]:
            layers = jacobian({_key(operator): found for operator, found in pullback(cotangents)[0].items()})
            return dict(zip(self.weights, itertools.chain(*layers), strict=True))

        return jets, gradients

    def with_inputs(self, weights: Stored, gains: Any, shifts: Any) -> Stored:
        kernel = weights["layer_0/kernel"]
        rows = np.pad(self._plain, ((0, 0), (0, len(kernel) - self._plain.shape[1])))
        stretched = kernel * (1 + (np.subtract(gains, 1) @ rows)[:, None])
        return {
            **weights,
            "layer_0/kernel": stretched,
            "layer_0/bias": weights["layer_0/bias"] + shifts @ rows @ kernel,
        }

    def inheriting(self, weights: Stored) -> Stored:
        found = {name: array.copy() for name, array in self.weights.items()}
        for name, old in weights.items():
            found[name][..., : old.shape[-1]] = 0  # the new units do not yet reach the old ones
            found[name][tuple(map(slice, old.shape))] = old[: len(found[name])]  # another shape may have fewer poles
        return found

    def with_outputs(self, weights: Stored, gain: np.ndarray, shift: np.ndarray) -> Stored:
        if self._mlp.complex_weights:
            gain, shift = gain[::2], shift[::2] + 1j * shift[1::2]
        kernel, bias = (f"layer_{self._mlp.depth}/{name}" for name in ("kernel", "bias"))
        return {**weights, kernel: gain * weights[kernel], bias: gain * weights[bias] + shift}

    def is_piecewise_linear(self, weights: Weights) -> bool:
        return _has_only_kinks(jax.make_jaxpr(self._mlp.activation)(np.zeros((1, 1))))

    def _arguments(self, weights: Weights, x: jax.Array, operators: Sequence[Operator]) -> tuple[Any, ...]:
        indices = closure(index for operator in operators for index, _ in operator)
        wanted = [key for key in map(_key, operators) if not isinstance(key, str)]
        sums = {
            key: {index: jnp.asarray(c, x.dtype) for index, c in self.terms(operator)}
            for operator in operators
            if isinstance(key := _key(operator), str)
        }
        return self._layers(weights), self._mlp.activation, self._features(x, indices), wanted, sums

    def _around(self, pole: Pole, x: jax.Array) -> jax.Array:
        return pole.features(x[:, self._axes[0] : self._axes[-1] + 1])

    def _layers(self, weights: Weights) -> list[tuple[jax.Array, jax.Array]]:
        return [(weights[f"layer_{i}/kernel"], weights[f"layer_{i}/bias"]) for i in range(self._mlp.depth + 1)]

    def _features(self, x: jax.Array, indices: Sequence[Index]) -> dict[Index, jax.Array]:
        """Those derivatives of the features."""
        z = self._scaled(x)
        return {index: self._derived(x, z, index) for index in indices}

    def _derived(self, x: jax.Array, z: jax.Array, index: Index) -> jax.Array:
        order, found = sum(index), []
        stretch = 1 / math.prod([self._radius[axis] ** n for axis, n in enumerate(index) if n])
        if self._plain.size:
            slope = (order == 1) * np.array(index) @ self._plain * stretch
            kept = z if self._plain.shape[1] == len(index) else _times(z, self._plain)
            found.append(jnp.broadcast_to(slope.astype(x.dtype), kept.shape) if order else kept)
        if self._phases.size:
            factor = np.prod(self._frequencies.T**index, axis=1) * stretch
            phases = self._phases + order * np.pi / 2
            found.append(factor.astype(x.dtype) * jnp.sin(_times(z, self._frequencies) + phases.astype(x.dtype)))
        found += [differentiate(functools.partial(self._around, pole), index)(x) for pole in self._poles]
        features = jnp.concatenate(found, -1)
        return features.astype(jnp.result_type(x, 1j)) if self._mlp.complex_weights else features


def _times(z: jax.Array, matrix: np.ndarray) -> jax.Array:
    """`z @ matrix` for a few coordinates, in elementwise operations that fuse with what follows."""
    return jnp.asarray(sum(z[:, axis, None] * row.astype(z.dtype) for axis, row in enumerate(matrix)))


def _key(operator: Operator) -> Key:
    return operator[0][0] if operator == derivative(operator[0][0]) else repr(operator)


def real_outputs(outputs: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(outputs):
        return outputs
    return jnp.stack([outputs.real, outputs.imag], -1).reshape(len(outputs), -1)
