"""From a PyTorch module, script or exported program to a function that agrees with it."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import DTYPES

from . import exporting
from .comparison import Framework, Mismatch, attempt, compare, difference, made_up, tolerance
from .extras import first_line
from .from_onnx import function_of, runnable_shapes
from .function import Function, Guard, Input, WrongSize, declarations
from .graph import Graph, Node, read_graph
from .interpreter import Refused, require_supported
from .model import Imported, usable_names
from .rewriting import prepared
from .torch_inputs import guessed, input_names
from .tracing import flattened, traced
from .weights import compiled_in

_REMEDY = "Declare sizes that the model takes, or give export.from_torch an example of this size"
_ROWS = 3  # on which a model is tried

Arrays = Sequence[np.ndarray]


def from_module(module: torch.nn.Module, given: Sequence[Any]) -> Imported:
    with exporting.quietly():
        module = _copied(module)
    framework = _framework(module)
    if given:
        examples = [_array(example) for example in given]
        declared = None
    else:
        only, example = guessed(module, framework)
        examples, declared = [example], [only]
    outputs = _output_names(module, examples)
    names = input_names(module, len(examples))
    batched = [bool(x.ndim) and x.shape[:1] == examples[0].shape[:1] for x in examples]
    several = _like(examples, [(_ROWS, *x.shape[1:]) if b else x.shape for x, b in zip(examples, batched, strict=True)])
    by_row = any(batched) and _works_by_row(framework, several, batched)

    failure: Exception | None = None
    for traced_on, dynamic in _ways(examples, batched if by_row else None):
        try:
            function = _converted(module, traced_on, dynamic, names, outputs)
            shapes = [x.shape for x in examples]
            trials = [
                examples,
                _like(examples, shapes),
                [made_up(x.shape, x.dtype, 2 * n) for n, x in enumerate(examples)],
            ]
            compare(function, framework, "PyTorch", trials + [several] * by_row)
            _compare_larger(function, framework, examples)
        except (Mismatch, Refused, WrongSize, _NotExported) as error:
            failure = error
            continue
        if by_row:
            function.learn_squeezing(several)
        if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
            warnings.warn(
                "This TorchScript is frozen, so its weights have no names: they are compiled in, and cannot be trained "
                "or replaced. To keep them as state, save the model without torch.jit.freeze.",
                stacklevel=3,
            )
        declared = declared or [
            Input(name, (None, *x.shape[1:]) if by_row and b else x.shape, x.dtype)
            for name, x, b in zip(names, examples, batched, strict=True)
        ]
        return Imported(function, declarations(declared))
    assert failure
    raise failure


def from_program(program: torch.export.ExportedProgram, given: Sequence[Any]) -> Imported:
    with exporting.quietly():
        module = copy.deepcopy(program).module()
        try:
            model = exporting.from_program(program)
        except Exception as error:
            raise PinnionError(
                f"PyTorch cannot convert this exported program to ONNX: {first_line(error.__cause__ or error)}. "
                "Give export.from_torch the module itself, or TorchScript."
            ) from error
    function = function_of(model, "Declare sizes that the program takes, or export it again with dynamic_shapes")
    state, fixed = {*program.state_dict, *program.constants}, compiled_in(function.graph)
    floats = {name: x for name, x in function.graph.initializers.items() if x.dtype.kind in "fc" and name not in fixed}
    function.weights = {name: x for name, x in floats.items() if name in state}
    function.trained = _trained(dict(program.named_parameters()))

    def unflattened(*tensors: torch.Tensor) -> Any:
        args, kwargs = torch.utils._pytree.tree_unflatten(tensors, program.call_spec.in_spec)
        return module(*args, **kwargs)

    framework = _framework(unflattened)
    examples = [_array(x) for x in given or torch.utils._pytree.tree_leaves(program.example_inputs or ())]
    if not examples:
        shapes = runnable_shapes(function.inputs, framework, "PyTorch")
        examples = [made_up(shape, each.dtype, 1) for shape, each in zip(shapes, function.inputs, strict=True)]
    function.outputs = _output_names(unflattened, examples)
    others = [made_up(x.shape, x.dtype, 2 * n) for n, x in enumerate(examples)]
    compare(function, framework, "PyTorch", [examples, _like(examples, [x.shape for x in examples]), others])
    function.learn_squeezing(examples)
    return Imported(function, declarations(function.inputs))


class _NotExported(PinnionError):
    """PyTorch's exporter failed."""


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    """On the CPU. Running a module can change it, and weight_norm leaves tensors that `deepcopy` refuses."""
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().cpu().clone() for tensor in held}).cpu()


def _array(example: Any) -> np.ndarray:
    try:
        array = example.numpy(force=True) if isinstance(example, torch.Tensor) else np.asarray(example)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.name not in DTYPES or not hasattr(example, "dtype") or not array.size:
        raise PinnionError(
            f"An example must be a tensor or an array that is not empty, of one of {', '.join(DTYPES)}. Give one for "
            "each input, as in from_torch(model, x, h), and wrap a model that takes anything else in a module."
        )
    return array.copy()


def _tensors(arrays: Arrays) -> list[torch.Tensor]:
    return [torch.from_numpy(x.copy()) for x in arrays]


def _framework(module: Any) -> Framework:
    def run(inputs: Arrays) -> list[np.ndarray]:
        with exporting.quietly(), torch.no_grad(), torch.random.fork_rng([]), torch.jit.optimized_execution(False):
            return [y.numpy(force=True).copy() for y in flattened(module(*_tensors(inputs))).values()]

    return run


def _output_names(module: Any, examples: Arrays) -> list[str]:
    """This also refuses a model that has no one answer for the examples."""

    def run() -> dict[str, torch.Tensor]:
        return {name: y.clone() for name, y in flattened(module(*_tensors(examples))).items()}

    with exporting.quietly(), torch.no_grad(), torch.random.fork_rng([]), torch.jit.optimized_execution(False):
        try:
            first, second = run(), run()
        except PinnionError:
            raise
        except Exception as error:
            given = " and ".join(f"{x.dtype}{list(x.shape)}" for x in examples)
            reason = str(error).strip().rpartition("\n")[2].rstrip(".")
            raise PinnionError(
                f"PyTorch cannot run the model on {given}: {reason}. Give inputs that it takes."
            ) from error
        parts = module.modules() if isinstance(module, torch.nn.Module) else ()
        if any(getattr(part, "training", False) for part in parts):
            module.eval()
            if not _same(first, third := run()) and _same(third, run()):
                raise PinnionError(
                    "The model is in training mode, where its answer is another. Call model.eval() before you "
                    "import or save it."
                )
    if not _same(first, second):
        raise PinnionError(
            "The model gives a different answer at each call. If it has dropout, call model.eval() before you trace "
            "or export it. Take any other noise, or state that it keeps, as an input."
        )
    return usable_names(first)


def _same(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> bool:
    return a.keys() == b.keys() and _agree(*([y.numpy(force=True) for y in each.values()] for each in (a, b)))


def _agree(found: Arrays, wanted: Arrays) -> bool:
    return all(a.shape == b.shape and difference(a, b) <= tolerance(b) for a, b in zip(found, wanted, strict=True))


def _like(examples: Arrays, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    return [made_up(shape, x.dtype, n, x) for n, (x, shape) in enumerate(zip(examples, shapes, strict=True))]


def _works_by_row(framework: Framework, several: Arrays, batched: Sequence[bool]) -> bool:
    """Whether some rows alone give what they give among more. Exporting goes on to prove it."""
    some = [x[1:] if b else x for x, b in zip(several, batched, strict=True)]
    whole, part = attempt(framework, several), attempt(framework, some)
    if whole is None or part is None or any(y.shape[:1] != (_ROWS,) for y in whole):
        return False
    return _agree(part, [y[1:] for y in whole])


def _ways(examples: Arrays, batched: Sequence[bool] | None) -> Iterator[tuple[Arrays, list[list[int]]]]:
    """Inputs to trace on, and their dynamic axes, from the most general. The exporter needs some sizes to be fixed."""
    for keep in (lambda axis: True, lambda axis: axis != 1, lambda axis: axis == 0):
        yield examples, [list(filter(keep, range(x.ndim))) for x in examples]
    if batched:  # Python reads the number of rows, so the graph takes one, and is mapped over them
        one = [x[:1] if b else x for x, b in zip(examples, batched, strict=True)]
        yield one, [list(range(1, x.ndim)) for x in examples]
        yield one, [[] for _ in examples]
    else:
        yield examples, [[] for _ in examples]


def _compare_larger(function: Function, framework: Framework, examples: Arrays) -> None:
    """At another size along the axes after the channels, the import must agree or refuse."""
    shapes = [
        [
            size + min(size, 16 * axis) if axis > 1 and not want else size
            for axis, (size, want) in enumerate(zip(x.shape, each.shape, strict=True))
        ]
        for x, each in zip(examples, function.inputs, strict=True)
    ]
    larger = _like(examples, shapes)
    if any(x.ndim > 2 for x in examples) and attempt(framework, larger) is not None:
        try:
            compare(function, framework, "PyTorch", [larger])
        except WrongSize:
            return


def _trained(parameters: dict[str, torch.Tensor]) -> set[str]:
    """Layers that are frozen stay so, unless all are."""
    return {name for name, tensor in parameters.items() if tensor.requires_grad} or set(parameters)


def _converted(
    module: torch.nn.Module, examples: Arrays, dynamic: Sequence[Sequence[int]], names: list[str], outputs: list[str]
) -> Function:
    try:
        with exporting.quietly():
            script, guards = traced(module, _tensors(examples))
            script_graph, weights = prepared(script, "model.")
            pairs = {name: torch.view_as_real(w) if w.is_complex() else w for name, w in weights.items()}
            given = [*_tensors(examples), *pairs.values()]
            slots = [f"pinnion_{n}_" for n in range(len(given))]
            model = exporting.from_script(
                script_graph, dict(zip(slots, given, strict=True)), dict(zip(slots, dynamic, strict=False))
            )
    except PinnionError:
        raise
    except Exception as error:
        raise _NotExported(
            f"PyTorch cannot convert the model to ONNX: {first_line(error)}. Simplify that part of it, or save it with "
            "torch.export.save and import the .pt2."
        ) from error
    graph = _named(read_graph(model, decimal=True), slots, list(weights))
    graph, guards = _guarded(graph, guards)
    require_supported(graph)
    arrays = {name: tensor.numpy(force=True) for name, tensor in pairs.items() if name in graph.reads}
    fixed = compiled_in(graph)
    graph = dataclasses.replace(graph, initializers={name: x for name, x in arrays.items() if name in fixed})
    inputs = [
        Input(name, tuple(None if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)
        for name, x, axes in zip(names, examples, dynamic, strict=True)
    ]
    state = {name: x for name, x in arrays.items() if name not in fixed}
    return Function(graph, inputs, outputs, state, _trained(dict(module.named_parameters())), _REMEDY, guards)


def _named(graph: Graph, slots: Sequence[str], weights: Sequence[str]) -> Graph:
    """The last of `slots` are not inputs after all, but come from weights of these names."""
    count = len(slots) - len(weights)
    copies = [Node("Identity", (name,), (slot,), {}, 0) for name, slot in zip(weights, slots[count:], strict=True)]
    return Graph((*copies, *graph.nodes), tuple(slots[:count]), graph.outputs, graph.initializers)


def _guarded(graph: Graph, guards: Sequence[Guard]) -> tuple[Graph, list[Guard]]:
    """Refuses a model whose Python read the data. Of the other guards, those that read the inputs' sizes stay."""
    count, kept = len(graph.outputs) - len(guards), {}
    for name, guard in zip(graph.outputs[count:], guards, strict=True):
        if graph.sources([name]).intersection(graph.inputs):
            raise PinnionError(
                f"The model's Python reads the values of its inputs{guard.where}, so tracing would keep what the "
                "example gave. Use torch.where, or import torch.jit.script(model), which keeps branches and loops."
            )
        if graph.giving([name]).reads.intersection(graph.inputs):
            kept[name] = guard
    return graph.giving([*graph.outputs[:count], *kept]), list(kept.values())
