"""The calls that a library offers in C and Fortran, worked out from the manifest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from pinnion.export._targets.identifiers import Scope, comment
from pinnion.runtime.format.manifest import REPORT, Array, Entry, Manifest


class Status(NamedTuple):
    name: str
    internal: str  # its name in the support code
    message: str


# Numbered from 1. Programs test for these numbers, so new ones go at the end.
STATUSES = (
    Status(
        "HANDLE",
        "HANDLE_MISSING",
        "The handle is null, or was closed, perhaps through a copy. Open it first, and check that open succeeded.",
    ),
    Status(
        "ARGUMENT", "ARGUMENT", "An array is a null pointer, or has a wrong type or value. See the handle's detail."
    ),
    Status(
        "SHAPE", "SHAPE", "An array has the wrong shape or number of rows. The handle's detail gives the right one."
    ),
    Status("NAME", "NAME", "The state has no array of that name. The header lists the names."),
    Status(
        "MEMORY",
        "MEMORY",
        "There is not enough memory, on the host or the GPU, or 65,536 handles are open. Open fewer handles, raise the "
        "job's limit, or open the handle before another library reserves the GPU's memory.",
    ),
    Status(
        "CPU",
        "CPU",
        "This CPU lacks features that the library was built to use: {cpu}. "
        "Rebuild it on this machine, with `pinnion rebuild ARTIFACT --target native`.",
    ),
    Status(
        "FILE", "FILE_ACCESS", "The checkpoint's file cannot be read or written. Check the path and the free space."
    ),
    Status("DAMAGED", "DAMAGED", "The checkpoint is damaged. Copy it again, or use an earlier one."),
    Status("FOREIGN", "FOREIGN", "The checkpoint is of another model or format. Use one saved from this model."),
    Status(
        "NOT_FINITE", "NOT_FINITE", "A step gave NaN or infinity, and was undone. The handle's detail names the term."
    ),
    Status("WRONG_ANSWER", "WRONG_ANSWER", "The library disagrees with JAX on a check vector. Do not use it."),
    Status("KERNEL", "KERNEL", "A compiled kernel is missing or has failed. Build the library again."),
    Status(
        "BUSY",
        "BUSY",
        "Another thread is using this handle, or changing the state that it shares. Give each thread a handle of its "
        "own, with share, and change the state only while the others wait.",
    ),
    Status(
        "DEVICE",
        "DEVICE",
        "This library has no code for a device of that name. It takes {devices}. To add a kind of GPU, run "
        "`pinnion rebuild ARTIFACT --target cuda` or `--target hip`, and link again.",
    ),
    Status(
        "DRIVER",
        "DRIVER",
        "The GPU's driver is missing, too old or not working. It is libcuda.so.1 for CUDA 11.6 or later, and "
        "libamdhip64.so.6 or .7 for ROCm. Run on a node with a GPU, or add the driver's folder to LD_LIBRARY_PATH.",
    ),
    Status(
        "NO_GPU",
        "NO_GPU",
        "The driver has no such GPU, or another process holds it. Check the index, which starts at 0, that the job "
        "was given a GPU, and CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES.",
    ),
    Status(
        "ARCHITECTURE",
        "ARCHITECTURE",
        "The library has no kernels that this GPU and its driver can run. It has {targets}. Add this GPU's, as with "
        "`pinnion rebuild ARTIFACT --target cuda:sm_70` or `--target hip:gfx908`, and link again. Or update the "
        "driver: CUDA's must be 11.6 or later, and newer for kernels after sm_80.",
    ),
    Status(
        "POINTER",
        "POINTER",
        "An array is in the memory of another GPU than the handle's. Open a handle on each GPU, or copy the array.",
    ),
    Status(
        "CAPTURE",
        "CAPTURE",
        "A graph is being captured, and this call would have to wait, allocate, or use the host's memory or another "
        "stream. Make it outside the capture; or call set_stream first, and pass arrays that lie apart on the GPU.",
    ),
    Status(
        "GPU",
        "GPU",
        "The GPU's driver reported a failure, which may be of earlier work, the host's or the library's. Check that "
        "the stream is of this GPU and that the arrays hold all their rows, and then call verify in a new process.",
    ),
)

_OWN_CALLS = (
    *("open", "share", "close", "message", "detail", "verify", "save", "restore", "save_buffer", "restore_buffer"),
    *("state_size", "get_state", "set_state", "get_state_float", "set_state_float", "t", "array_t", "handle"),
    *("checkpoint_bytes", "loss_count", "eval", "eval_jacobian", "weights", "inline", "open_on", "set_stream", "wait"),
)
_OWN_PARAMETERS = ("net", "n", "stat", "errmsg", "points_first")

POINT_AXES = 3  # as in support/tables.h
_FORTRAN_RANK = 15

QUICK = "predict"  # the entry point of a host's inner loop: it gets the shortest paths, and the same bits in any batch
_SUMMARIES = {
    "predict": "Evaluate the model.",
    "jvp": "Each output's tangent, from the inputs and a tangent for each.",
    "vjp": "Each input's cotangent, from the inputs and a cotangent for each output.",
    "jacobian": "The derivative of each output with respect to each input.",
    "step": "Take one training step, and give the losses from before it. A step that is not finite is undone.",
    "gradient": "The first half of a step: the gradient, summed over the rows, and how many rows there were. Add up "
    "both over all ranks, and give the sums to apply.",
    "backward": "The weights' gradient, from the inputs and a cotangent for each output, summed over the rows, and how "
    "many rows there were. It changes no state. Give both, or their sums over several calls, to apply.",
    "apply": "The second half of a step: update the weights from a summed gradient and its count of rows.",
}

_SINGLE = {"float64": "float32", "complex128": "complex64"}
_DOUBLE = {single: double for double, single in _SINGLE.items()}


@dataclass(frozen=True)
class Parameter:
    """One array of a call, as the caller holds it."""

    stem: str  # of the name of its size
    name: str
    value: str  # which of the entry point's values it is
    array: Array
    output: bool
    optional: bool = False

    @property
    def remarks(self) -> str:
        """For its comment: its name in Python, if that is not plain from its own."""
        renamed = self.name not in (self.value, f"{self.value}_tangent", f"{self.value}_cotangent", "losses")
        return f"; '{comment(self.value)}' in Python" * renamed

    @property
    def rank(self) -> int:
        return len(self.array.shape) + self.array.rows

    @property
    def code(self) -> int:
        """Its type, as the library takes it."""
        return {"float32": 1, "float64": 2}.get(self.array.stored.dtype, 0)

    @property
    def by_value(self) -> bool:
        return not self.output and not self.array.rows and not self.array.stored.shape

    @property
    def c_type(self) -> str:
        dtype = self.array.stored.dtype
        element = {"float16": "uint16_t", "float32": "float", "float64": "double"}.get(dtype, f"{dtype}_t")
        return f"{element} " if self.by_value else f"{element} *" if self.output else f"const {element} *"

    @property
    def fortran_type(self) -> str:
        dtype = self.array.dtype
        if self.code:
            return f"{'complex' if dtype.startswith('complex') else 'real'}({self._fortran_kind})"
        return "logical(c_bool)" if dtype == "bool" else f"integer(c_int{dtype.lstrip('floatuin')}_t)"

    @property
    def fortran_nan(self) -> str:
        nan = f"nan_{self._fortran_kind}_"
        return "" if not self.code else f"({nan}, {nan})" if self.array.dtype.startswith("complex") else nan

    @property
    def fortran_shape(self) -> str:
        return f"({', '.join(reversed(self.array.labels))})" if self.rank else ""

    @property
    def _fortran_kind(self) -> str:
        return "c_float" if self.code == 1 else "c_double"


class Variant(NamedTuple):
    """One specific procedure of a generic Fortran call."""

    name: str
    parameters: tuple[Parameter, ...]
    point_axes: int  # along which its rows lie: none for one row
    in_c: str | None  # the end of the name of a C function that takes the same arrays, if they are packed

    def rank(self, parameter: Parameter) -> int:
        return len(parameter.array.shape) + parameter.array.rows * self.point_axes


@dataclass(frozen=True)
class Procedure:
    name: str
    label: str  # the entry point's own name
    parameters: tuple[Parameter, ...]
    reports: tuple[str, ...]
    sizes: tuple[str, ...]  # the names of the numbers that come before the arrays in C: the rows, or a grid's sizes

    @property
    def on_grid(self) -> bool:
        return any(parameter.array.extents for parameter in self.parameters)

    @property
    def quick(self) -> bool:
        return self.label == QUICK and not self.on_grid

    def counts_rows(self, parameter: Parameter) -> bool:
        """Whether `parameter` is the number of rows of a summed gradient, which must be at least 1."""
        return (self.label, parameter.value) == ("apply", "count")

    @property
    def summary(self) -> str:
        return _SUMMARIES.get(self.label, f"The entry point '{comment(self.label)}'.")

    @property
    def rows(self) -> bool:
        return any(parameter.array.rows for parameter in self.parameters)

    @property
    def has_strided(self) -> bool:
        return any(parameter.rank for parameter in self.parameters if parameter.value != REPORT)

    @property
    def in_c(self) -> dict[str, tuple[Parameter, ...]]:
        """The parameters of each typed C function, by the end of its name."""
        double = self._converted(_DOUBLE)
        return {"": self.parameters} | ({"_double": double} if double != self.parameters else {})

    @property
    def in_fortran(self) -> list[Variant]:
        batches = list(dict.fromkeys([self.parameters, self._converted(_SINGLE), self._converted(_DOUBLE)]))
        quick = self.quick and all(parameter.array.rows for parameter in self.parameters)
        twins = [next((end for end, same in self.in_c.items() if quick and same == batch), None) for batch in batches]
        spare = _FORTRAN_RANK - max((len(p.array.shape) for p in self.parameters if p.array.rows), default=0)
        forms = [
            (batch, axes, twin if axes < 2 else None)
            for axes in (range(min(POINT_AXES, spare) + 1) if self.rows else [1])
            for batch, twin in zip(batches, twins, strict=True)
        ]
        return [Variant(f"{self.name}_{i}_", *form) for i, form in enumerate(forms, 1)]

    def _converted(self, dtypes: dict[str, str]) -> tuple[Parameter, ...]:
        return tuple(
            p
            if p.value == REPORT
            else replace(p, array=replace(p.array, dtype=dtypes.get(p.array.dtype, p.array.dtype)))
            for p in self.parameters
        )


class Constant(NamedTuple):
    name: str
    value: int
    meaning: str


@dataclass(frozen=True)
class Interface:
    calls: tuple[Procedure, ...]
    constants: tuple[Constant, ...]
    axes: int  # the most that any array of a call has
    state_rank: int  # the most axes that any array of the state has

    @property
    def fortran_axes(self) -> int:
        return self.axes + POINT_AXES - 1

    @property
    def shapes(self) -> tuple[int, list[Parameter]] | None:
        """On a grid: which input of `predict` gives its sizes, and then that input and the outputs."""
        call = self.calls[0]
        number = next((n for n, p in enumerate(call.parameters) if len(p.array.extents) == len(call.sizes)), 0)
        return (number, [call.parameters[number], *(p for p in call.parameters if p.output)]) if call.on_grid else None


def describe(manifest: Manifest, prefix: str) -> Interface:
    names = Scope(_OWN_CALLS)
    reserved = (*_OWN_PARAMETERS, prefix, f"{prefix}_t", f"{prefix}_array_t")
    calls = tuple(procedure(names.add(label), label, entry, reserved) for label, entry in manifest.entries.items())

    constants: dict[str, Constant] = {}
    for call in calls:
        for p in call.parameters:
            if p.value == REPORT:
                constants.setdefault("", Constant("loss_count", len(call.reports), "how many losses a step gives"))
            elif p.array.shape and not p.array.extents and p.stem not in constants:
                meaning = f"elements in {'one row of ' * p.array.rows}{p.name}, of {call.name}"
                name = names.add(f"{p.stem}_size")[: 62 - len(prefix)]
                constants[p.stem] = Constant(name, math.prod(p.array.shape), meaning)
    return Interface(
        calls,
        tuple({constant.name: constant for constant in reversed(constants.values())}.values())[::-1],
        axes=max([2, *(parameter.rank for call in calls for parameter in call.parameters)]),
        state_rank=max([1, *(len(array.stored.shape) for array in manifest.state.values())]),
    )


def procedure(name: str, label: str, entry: Entry, reserved: tuple[str, ...] = ()) -> Procedure:
    training, sizes = entry.returns == "report", tuple(f"n{axis + 1}" for axis in range(len(entry.axes)))
    scope = Scope((*reserved, *sizes, *["losses"] * training))
    suffix = {"jvp": "_tangent", "vjp": "_cotangent"}.get(label, "")
    arrays = [(key, array, False) for key, array in entry.inputs.items()]
    arrays += [(key, array, True) for key, array in entry.outputs.items() if not training]
    words = scope.add_all([key + suffix * output for key, _, output in arrays])
    parameters = [Parameter(stem, word, *array) for (stem, word), array in zip(words, arrays, strict=True)]
    if training and entry.reports:
        losses = Array((len(entry.reports),), "float64")
        parameters.append(Parameter("losses", "losses", REPORT, losses, True, optional=True))
    return Procedure(
        name, label, tuple(parameters), entry.reports, sizes or ("n",) * any(p.array.rows for p in parameters)
    )
