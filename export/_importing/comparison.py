"""Comparing an imported model with its own framework, before it is accepted."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pinnion.export.program.jaxprs import quick_options
from pinnion.runtime import PinnionError

from .extras import first_line
from .function import Function, Input

Framework = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-6}  # by a float's bytes, as a share of an output's largest value
_FULL_DOUBLE = 1e-11
_GROSS = 5e-2
# Sizes to try for a dynamic first axis, and for any other, until the model takes them.
_SIZES = (3, 32), (3, 64), (3, 3), (1, 32), (2, 96), (1, 128), (1, 224), (1, 256), (1, 1)


class Mismatch(PinnionError):
    """The import does not give the framework's answers."""


def made_up(shape: Sequence[int], dtype: np.dtype, seed: int, example: np.ndarray | None = None) -> np.ndarray:
    """Values like the example's; or else of order one, positive for an odd seed, and with integers of 0 and 1."""
    rng = np.random.default_rng([seed, *shape])
    if example is not None and example.size:
        values = np.pad(example, [(0, max(n - m, 0)) for n, m in zip(shape, example.shape, strict=True)] or 0, "wrap")
        values = values[tuple(map(slice, shape))]
        if dtype.kind in "fc":
            return np.asarray(values * rng.uniform(0.8, 1.2, shape) + (values == 0) * rng.random(shape), dtype)
        return np.asarray(rng.permuted(values, axis=-1) if values.ndim else values, dtype)
    if dtype.kind not in "fc":
        return np.asarray(rng.random(shape) < 0.8 if seed % 2 == 0 else np.ones(shape), dtype)
    real, imaginary = rng.uniform(0.25, 1, (2, *shape)) if seed % 2 else rng.normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real, dtype)


def all_made_up(shapes: Sequence[Sequence[int]], inputs: Sequence[Input], seed: int) -> list[np.ndarray]:
    return [
        made_up(shape, each.dtype, seed + 2 * n) for n, (shape, each) in enumerate(zip(shapes, inputs, strict=True))
    ]


def runnable_shapes(inputs: Sequence[Input], framework: Framework, name: str) -> list[tuple[int, ...]]:
    """Sizes for the dynamic axes, at which the framework runs the model."""
    tried = dict.fromkeys(
        tuple(tuple(size or (other if axis else first) for axis, size in enumerate(each.shape)) for each in inputs)
        for first, other in _SIZES
    )

    for shapes in tried:
        if attempt(framework, all_made_up(shapes, inputs, 1)) is not None:
            return list(shapes)
    try:
        framework(all_made_up(shapes := next(iter(tried)), inputs, 1))
    except Exception as error:
        raise PinnionError(
            f"{name} cannot run the model on inputs of shape {' and '.join(map(str, shapes))}, nor at other sizes: "
            f"{first_line(error)}. Export it again with fixed sizes on all axes but the first."
        ) from error
    return list(shapes)


def compare(
    function: Function,
    framework: Framework,
    name: str,
    trials: Sequence[Sequence[np.ndarray]],
    magnified: Sequence[np.ndarray] = (),
) -> None:
    """Raises unless the two agree on every trial. A trial on which the framework itself fails is passed over.

    `magnified` is also tried at a hundred times its size, where limits set in. The model is not meant for such values,
    and may lose its precision on them, so only a gross difference counts.
    """
    compiled, compared = jax.jit(function.__call__, compiler_options=quick_options()), False
    large = [np.asarray(100 * x) if x.dtype.kind in "fc" else x for x in magnified]
    for inputs in filter(None, [*trials, large]):
        if (wanted := attempt(framework, inputs)) is None:
            continue
        if inputs is large and not all(np.isfinite(want).all() for want in wanted):
            continue
        with jax.enable_x64(function.is_wide):
            found = [np.asarray(y) for y in compiled(function.weights, *inputs)]
        for place, (output, y, want) in enumerate(zip(function.outputs, found, wanted, strict=True)):
            if y.shape != want.shape:
                raise _mismatch(name, output, inputs, f"has shape {y.shape} in place of {want.shape}")
            error, compared = difference(y, want), compared or not want.size or bool(np.isfinite(want).any())
            allowed = _GROSS if inputs is large else tolerance(y, *inputs)
            if error > allowed and error > allowed + 30 * _sensitivity(framework, inputs, place, want):
                where = " at values near 100" * (inputs is large)
                raise _mismatch(name, output, inputs, f"differs by {error:.1e} of its largest value{where}")
            if allowed == _TOLERANCES[8] and _FULL_DOUBLE < error < allowed and name == "PyTorch":
                warnings.warn(
                    f"'{output}' agrees with PyTorch to only {error:.0e}. Its exporter may have rounded a constant.",
                    stacklevel=2,
                )
    if not compared:
        raise Mismatch(
            f"{name} gives no finite answer on made-up inputs, so the import cannot be checked. "
            "Check the weights for NaN, and give from_torch an example of real inputs."
        )


def attempt(framework: Framework, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The framework's answer, or None if the model does not take these inputs."""
    try:
        return framework(inputs)
    except PinnionError:
        raise
    except Exception:
        return None


def tolerance(*arrays: np.ndarray) -> float:
    """That of the least precise floats among these."""
    return max((_TOLERANCES[x.real.dtype.itemsize] for x in arrays if x.dtype.kind in "fc"), default=_TOLERANCES[4])


def difference(found: np.ndarray, wanted: np.ndarray) -> float:
    """The largest, as a share of the largest value. For integers, such as an argmax, the share that differ."""
    if wanted.dtype.kind not in "fc":
        return float(np.mean(found != wanted)) if wanted.size else 0.0
    finite = np.isfinite(wanted)
    if not np.isfinite(found[finite]).all():
        return np.inf
    error, scale = (float(np.abs(x).max(initial=0)) for x in (found[finite] - wanted[finite], wanted[finite]))
    return error / scale if scale else error


def _sensitivity(framework: Framework, inputs: Sequence[np.ndarray], place: int, wanted: np.ndarray) -> float:
    """How far the framework's own answer moves when the inputs move by a rounding error."""
    nudged = [np.asarray(x * (1 + 2 * np.finfo(x.dtype).eps), x.dtype) if x.dtype.kind in "fc" else x for x in inputs]
    return min(difference(framework(nudged)[place], wanted), 1e-3)


def _mismatch(name: str, output: str, inputs: Sequence[np.ndarray], fault: str) -> Mismatch:
    shapes = " and ".join(str(x.shape) for x in inputs)
    return Mismatch(
        f"The imported model does not give {name}'s answer: on inputs of shape {shapes}, '{output}' {fault}. "
        "Look for a tensor that is changed in place through a view, or state that is kept from call to call. "
        "If there is none, this is a fault in pinnion: please report it."
    )
