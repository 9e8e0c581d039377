"""From a PyTorch module, script or exported program to a function that agrees with it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pinnion.runtime import PinnionError

from . import exported_programs, exporting
from .comparison import (
    Framework,
    Mismatch,
    all_made_up,
    attempt,
    compare,
    difference,
    made_up,
    runnable_shapes,
    tolerance,
)
from .extras import first_line
from .function import Function, Guard, Input, WrongSize, declarations
from .graph import Graph, Node, read_graph
from .interpreter import Refused, require_supported
from .model import Imported, usable_names
from .rewriting import CONSTANT, prepared
from .torch_inputs import as_array, fitted, guessed, in_order, input_names, shapes_wanted, taking_tensors
from .tracing import flattened, traced
from .weights import compiled_in

_REMEDY = "Declare sizes that the model takes, or give export.from_torch an example of this size"
_LITERAL = "lifted_tensor_"  # starts the name that torch.export gives to a torch.tensor(...)
_ROWS = 3  # on which a model is tried

Arrays = Sequence[np.ndarray]


def from_module(module: torch.nn.Module, given: Sequence[Any]) -> Imported:
    with exporting.quietly():
        module = _copied(getattr(module, "_orig_mod", module))  # from within torch.compile's wrapper
        runner, prefix = taking_tensors(module, len(given[0] if _declares(given) else given))
    if any(tensor.dtype == torch.bfloat16 for tensor in module.parameters()):
        raise PinnionError("The model's weights are bfloat16, which a program cannot have. Call model.float() first.")
    inputs, framework = None, _framework(runner)
    if not given:
        inputs, examples = guessed(module, framework)
    elif _declares(given):
        inputs, examples = fitted(in_order(given[0], module), module, framework)
    else:
        examples = [as_array(example) for example in given]
    names = list(inputs or input_names(module, len(examples)))
    function, batched = _function(runner, framework, examples, names, prefix)
    if not given and not all(batched):  # a sequence, say, and not the rows that were guessed
        raise shapes_wanted(names)
    if isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training"):
        warnings.warn(
            "This TorchScript is frozen, so its weights have no names: they are compiled in, and cannot be trained "
            "or replaced. To keep them as state, save the model without torch.jit.freeze.",
            stacklevel=3,
        )
    shown = [
        Input(name, (None, *x.shape[1:]) if b else x.shape, x.dtype)
        for name, x, b in zip(names, examples, batched, strict=True)
    ]
    return Imported(function, inputs or declarations(shown))


def from_program(program: torch.export.ExportedProgram, given: Sequence[Any]) -> Imported:
    if _declares(given):
        raise PinnionError("An exported program declares its own inputs. Give other declarations to export.inference.")
    inputs = exported_programs.inputs_of(program)
    with exporting.quietly():
        module, framework = (
            _copied(exported_programs.Scripted(program)),
            _framework(_copied(exported_programs.Flat(program))),
        )
    examples = [as_array(x) for x in given or torch.utils._pytree.tree_leaves(program.example_inputs or ())]
    if not examples:
        examples = all_made_up(runnable_shapes(inputs, framework, "PyTorch"), inputs, 1)
    function, _ = _function(module, framework, examples, [each.name for each in inputs], "body.", inputs)
    function.unmet = exported_programs.Conditions(program)
    function.remedy = "Declare sizes that the program takes, or export it again with dynamic_shapes"
    return Imported(function, declarations(function.inputs))


def _declares(given: Sequence[Any]) -> bool:
    return len(given) == 1 and isinstance(given[0], Mapping) and bool(given[0])


def _function(
    module: torch.nn.Module,
    framework: Framework,
    examples: Arrays,
    names: list[str],
    prefix: str,
    limits: Sequence[Input] = (),
) -> tuple[Function, list[bool]]:
    """The most general conversion of the module that agrees with `framework`, and which inputs are rows.

    `prefix` is taken off the weights' names. An axis that `limits` fixes stays fixed.
    """
    outputs = _output_names(module, examples)
    batched = [bool(x.ndim) and x.shape[:1] == examples[0].shape[:1] for x in examples]
    if limits:
        batched = [each.shape[:1] == (None,) for each in limits]
    several = _like(examples, [(_ROWS, *x.shape[1:]) if b else x.shape for x, b in zip(examples, batched, strict=True)])
    by_row = any(batched) and _works_by_row(framework, several, batched)
    others = [made_up(x.shape, x.dtype, 2 * n) for n, x in enumerate(examples)]
    trials = [examples, _like(examples, [x.shape for x in examples]), others, *[several] * by_row]
    failures: list[PinnionError] = []
    for traced_on, dynamic in _ways(examples, batched if by_row else None):
        for axes, each in zip(dynamic, limits, strict=False):
            axes[:] = [axis for axis in axes if each.shape[axis] is None]
        try:
            function = _converted(module, traced_on, dynamic, names, outputs, prefix)
            compare(function, framework, "PyTorch", trials, magnified=others)
            _compare_larger(function, framework, examples)
        except (Mismatch, Refused, WrongSize, _NotExported) as error:
            failures.append(error)
            continue
        if by_row:
            function.learn_squeezing(several)
        return function, [b and by_row for b in batched]
    raise failures[-1]


class _NotExported(PinnionError):
    """PyTorch's exporter failed."""


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    """On the CPU. Running a module can change it, and weight_norm leaves tensors that `deepcopy` refuses."""
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().cpu().clone() for tensor in held}).cpu()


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
            raise PinnionError(
                f"PyTorch cannot run the model on {given}: {first_line(error)}. Give inputs that it takes."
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
    """With a longer second axis, and then longer later ones, the import must agree or refuse."""
    for growth in ({1: 32}, {2: 32, 3: 64, 4: 32}):
        shapes = [
            tuple(n + min(n, 0 if each.shape[axis] else growth.get(axis, 0)) for axis, n in enumerate(x.shape))
            for x, each in zip(examples, function.inputs, strict=True)
        ]
        if shapes != [x.shape for x in examples] and attempt(framework, larger := _like(examples, shapes)) is not None:
            with contextlib.suppress(WrongSize):
                compare(function, framework, "PyTorch", [larger])


def _trained(parameters: dict[str, torch.Tensor]) -> set[str]:
    """Layers that are frozen stay so, unless all are."""
    return {name for name, tensor in parameters.items() if tensor.requires_grad} or set(parameters)


def _converted(
    module: torch.nn.Module,
    examples: Arrays,
    dynamic: Sequence[Sequence[int]],
    names: list[str],
    outputs: list[str],
    prefix: str,
) -> Function:
    try:
        with exporting.quietly():
            script, guards = traced(module, _tensors(examples))
            script_graph, weights = prepared(script, f"model.{prefix}", _tensors(examples))
            given = [*_tensors(examples), *weights.values()]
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
    arrays = {name: tensor.numpy(force=True) for name, tensor in weights.items() if name in graph.reads}
    fixed = compiled_in(graph) | {name for name in arrays if name.startswith((CONSTANT, _LITERAL))}
    graph = dataclasses.replace(graph, initializers={name: x for name, x in arrays.items() if name in fixed})
    inputs = [
        Input(name, tuple(None if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)
        for name, x, axes in zip(names, examples, dynamic, strict=True)
    ]
    state = {name: x for name, x in arrays.items() if name not in fixed}
    trained = {name.removeprefix(prefix) for name in _trained(dict(module.named_parameters()))}
    return Function(graph, inputs, outputs, state, trained, _REMEDY, guards)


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
