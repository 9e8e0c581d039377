"""A loaded artifact."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.runtime.format.slots import HIDDEN, value_slot

from ._devices.choosing import open_module
from ._devices.device_array import DeviceArray, download, upload
from ._devices.interface import Module
from ._execute import arguments, windows
from ._execute.arguments import Given
from ._execute.session import CALL_SECONDS, MOST_STEPS_A_CALL, Session
from ._execute.stages import Batch, Stages
from ._execute.tiles import Tiles
from ._execute.verify import Errors, verify, verify_once
from ._execute.workers import Workers
from .format import checkpoint
from .format.artifact import check_files, read_manifest
from .format.history import unpack
from .format.manifest import DTYPES, HISTORY, STATE, STEP, Array, Entry, Manifest
from .support.errors import PinnionError
from .support.pace import steps_within
from .support.ranks import Facts, Ranks


def load(path: str | os.PathLike[str], *, device: str = "cpu", threads: int = 1) -> Model:
    """Open an artifact on "cpu", "cuda", "hip" or "vulkan". It holds machine code: trust it as you would a library.

    "cuda:1" picks a GPU; without an index, each MPI rank takes one by its local rank. The first load of code that
    its build could not run, such as a GPU's, runs the check vectors. On the CPU, `threads` share each call's tiles.
    """
    threads = _count("threads", threads, 1)
    folder = Path(path)
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    state = checkpoint.read(folder / STATE, manifest)
    module = open_module(folder, manifest, device)
    if not module.target.checked:
        verify_once(folder, manifest, module)
    return Model(folder, manifest, module, threads if module.device.is_cpu else 1, state)


class Model:
    """An artifact on a device, as `load` gives it. Several threads may call it at once.

    Inputs go by position or by name, in any layout, and are never changed. Results are new NumPy arrays, or device
    arrays if an input is one, or the arrays given as `out`.
    """

    def __init__(
        self, path: Path, manifest: Manifest, module: Module, threads: int, state: Mapping[str, np.ndarray]
    ) -> None:
        self.path, self.manifest = path.absolute(), manifest
        shown = {name: array for name, array in manifest.state.items() if not name.startswith(HIDDEN)}
        self._shown = dataclasses.replace(manifest, state=shown)
        self._device = module.device
        self._workers = Workers(module, threads)
        self._session = Session(manifest, self._workers)
        self._session.write(state)
        self._tiles = {
            name: Tiles(self._workers, entry)
            for name, entry in manifest.entries.items()
            if entry.stages and entry.stages[0].kind == "map"
        }

    def __repr__(self) -> str:
        return f"<Model '{self.manifest.name}' on {self.device} ({self.target}): {', '.join(self.manifest.entries)}>"

    def __reduce__(self) -> Any:
        raise PinnionError("A loaded model cannot be pickled or copied. Call runtime.load in each process instead.")

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a GPU such as "cuda:0"."""
        return self._device.name

    @property
    def target(self) -> str:
        """Which of the artifact's modules is in use."""
        return self._workers.module.target.name

    # Evaluating

    def predict(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The model's output: an array, or a dict of them."""
        if len(args) == 1 and out is None and not kwargs and (tiles := self._tiles.get("predict")):
            result = tiles.directly(self._session.state, args[0])
            if result is not None:
                return result
        return self._evaluate("predict", args, kwargs, out)

    __call__ = predict

    def jvp(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Each output's tangent, from the inputs and then a tangent for each of them."""
        return self._evaluate("jvp", args, kwargs, out)

    def vjp(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Each input's cotangent, row by row, from the inputs and then a cotangent for each output."""
        return self._evaluate("vjp", args, kwargs, out)

    def jacobian(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Each row's Jacobian, of shape (n, *output, *input); `[output][input]` where there are several."""
        return self._evaluate("jacobian", args, kwargs, out)

    def call(self, entry: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Any entry point that does not train, by name, such as a PINN's "residual"."""
        if self._entry(entry).trains and entry != "backward":
            raise PinnionError(f"'{entry}' changes the state. Use the method {entry}().")
        return self._evaluate(entry, args, kwargs, out)

    def put(self, array: Any, dtype: Any = None) -> DeviceArray:
        """Copy an array to the model's device, from the host or by DLPack from the same GPU."""
        with self._device.lock:
            given = arguments.as_array(self._device, "array", array)
            name = np.dtype(dtype or given.dtype).name
            if name not in DTYPES:
                raise PinnionError(f"A device array cannot hold {name}. Use one of {', '.join(DTYPES)}.")
            if isinstance(given, DeviceArray) and given.dtype == name:
                return given
            given = arguments.checked(self._device, "array", np.asarray(given), Array(given.shape, name))
            return upload(self._device, np.asarray(given, name))

    def kernel(self, entry: str = "predict") -> Any:
        """`predict` or `jacobian` for one row, as a function for a Numba `@njit` loop. Needs the `inline` target."""
        from ._numba import kernels

        return kernels.kernel(self.path, self._session, entry)

    def flat_weights(self) -> np.ndarray:
        """The present weights, in the layout that the `inline` target's functions take."""
        from ._numba import kernels

        return kernels.flat_weights(self._session)

    # Training

    def step(self, /, *args: Any, comm: Any = None, **kwargs: Any) -> dict[str, float]:
        """Take one training step, and give the loss and metrics from before it. With `comm`, over all ranks' rows."""
        return self._session.train(*self._begin(args, kwargs, comm))

    def gradient(self, /, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        """The first half of `step`: one flat gradient, summed over the rows, and the number of rows."""
        with self._session.changing:  # it moves batch statistics and random streams on
            return self._evaluate("gradient", args, kwargs, None, keep_state=True)

    def backward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        """As `gradient`, but from the inputs and then a cotangent for each output of `predict`. It changes no state."""
        return self._evaluate("backward", args, kwargs, None)

    def apply(self, gradient: Any, count: Any) -> None:
        """The second half of `step`: update the weights from a summed gradient and its number of rows."""
        entry = self._entry("apply")
        inputs, _ = self._bind("apply", entry, (gradient, count), {})
        _count("count", np.asarray(inputs["count"]).item(), 1)
        self._session.train(entry, Batch(inputs))

    def fit(
        self,
        steps: float,
        callback: Callable[[int, dict[str, float]], Any] | None = None,
        every: float = 100,
        comm: Any = None,
    ) -> dict[str, float]:
        """Take `steps` more steps of a program that draws its own points, and give the last losses.

        `callback(step, losses)` runs whenever the step count is a multiple of `every`, and after the last step. It
        stops the run by returning true; with `comm`, on any one rank. If it changes the state, it must do so on all.
        """
        entry, batch, ranks = self._begin((), {}, comm, (steps, every))
        session, last, every, losses = self._session, self.steps + int(steps), int(every), {}
        most = MOST_STEPS_A_CALL if self._device.queues else 1  # steps that are queued one by one keep their own time
        while session.steps < last:
            pause = min(last, (session.steps // every + 1) * every) if callback is not None or ranks else last
            started, before = time.perf_counter(), session.steps
            losses = session.train(entry, batch, ranks, min(most, pause - before))
            if not self._device.queues:
                taken, elapsed = session.steps - before, time.perf_counter() - started
                most = steps_within(CALL_SECONDS, taken, elapsed, MOST_STEPS_A_CALL)
            if session.steps == pause:

                def stop(losses: dict[str, float] = losses) -> bool:
                    return callback is not None and bool(callback(session.steps, dict(losses)))

                if self._stop_together(ranks, stop, last) if ranks else stop():
                    break
        return losses

    # State

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the weights and all other state, by name."""
        return self._session.read(*self._shown.state)

    @property
    def steps(self) -> int:
        """How many training steps this state has had."""
        return self._session.steps

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The losses so far, by name, at the steps under "step": every early step, then 32 for each doubling."""
        reports = self._entry("step").reports
        state = self._session.read(HISTORY, STEP)
        return unpack(state[HISTORY], int(state[STEP]), reports)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some or all of the state, with no recompile. If any array is refused, none is replaced."""
        if not isinstance(state, Mapping):
            raise PinnionError(f"set_state takes a dict of arrays by name, like `state`, not {type(state).__name__}.")
        arrays = {}
        for name, value in state.items():
            if name not in self._shown.state:
                near = difflib.get_close_matches(str(name), self._shown.state, 4, 0)
                raise PinnionError(f"The model has no state named {name!r}. The nearest names are: {', '.join(near)}.")
            expected = self.manifest.state[name]
            with self._device.lock:
                arrays[name] = np.asarray(arguments.checked(self._device, name, value, expected), expected.dtype)
        self._session.write(arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state as a checkpoint, which appears whole or not at all."""
        checkpoint.write(path, self._shown, self.state)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Take the state from a checkpoint of this model."""
        self._session.write(checkpoint.read(path, self._shown))

    def verify(self) -> Errors:
        """Run the check vectors on this device, and raise if one fails. Gives each function's relative error.

        The result's attribute `finite` says, for each function, how many finite values were compared.
        """
        return verify(self.path, self.manifest, self._workers.module)

    def _entry(self, name: str) -> Entry:
        if name not in self.manifest.entries:
            remedy = "Export it with export.training or train.program"
            if "coordinates" in self.manifest.metadata and name in ("jvp", "vjp", "jacobian"):
                remedy = "For a PINN, give derivatives=True to solution.build or train.program, and load the artifact"
            elif name == "residual":
                remedy = (
                    "If there are SymPy equations or an ODE, the artifact of solution.build or train.program has it"
                )
            elif name == "jacobian" and any(key == "vjp" or e.axes for key, e in self.manifest.entries.items()):
                remedy = "That of a grid or a large field would be dense: use jvp or vjp, from derivatives=True"
            elif name in ("jvp", "vjp", "jacobian"):
                maker = "training" if "apply" in self.manifest.entries else "inference"
                remedy = f"Export it with export.{maker}(..., derivatives=True)"
            elif name == "backward":
                remedy = "Export it with export.training(..., derivatives=True)"
            elif "backward" in self.manifest.entries and "step" not in self.manifest.entries:
                remedy = "It has no loss: train it with backward and apply, or give export.training a loss"
            elif name == "predict":
                remedy = "For an equation's fields, call the solution, or load the artifact of solution.build"
            elif "step" in self.manifest.entries and name in ("gradient", "apply"):
                remedy = "Its step has no halves: use step(comm=...) to train on several ranks"
            has = ", ".join(self.manifest.entries)
            raise PinnionError(f"'{self.manifest.name}' has no entry point '{name}' (it has: {has}). {remedy}.")
        return self.manifest.entries[name]

    def _bind(
        self, name: str, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Given], int | None]:
        with self._device.lock:
            return arguments.bind(self._device, name, entry, args, kwargs)

    def _begin(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], comm: Any, fit: tuple[float, float] | None = None
    ) -> tuple[Entry, Batch, Ranks | None]:
        """Check the arguments of `step`, or the steps and `every` of `fit`, on every rank at once."""
        ranks = None if comm is None else Ranks(comm)
        inputs: dict[str, Given] = {}
        rows: int | None = None

        def check() -> None:
            nonlocal inputs, rows, fit
            entry = self._entry("step")
            if fit and entry.inputs:
                raise PinnionError(
                    f"fit() is for programs that draw their own points. Call step({', '.join(entry.inputs)}) instead."
                )
            if fit:
                fit = _count("steps", fit[0], 0), _count("every", fit[1], 1)
            if ranks and entry.inputs and all(stage.kind == "once" for stage in entry.stages):
                raise PinnionError("This program's optimiser cannot share a step between ranks. Leave out comm.")
            inputs, rows = self._bind("step", entry, args, kwargs)

        def describe() -> tuple[int, int, Facts]:
            check()
            call = f"fit({fit[0]}, every={fit[1]})" if fit else "step()"
            facts = {**self._session.fingerprint(), "another call": call}
            return 1 if rows is None else rows, self._workers.threads, facts

        if ranks is None:
            check()
        first_row, all_rows = ranks.join(describe, self._session.fresh_fingerprint) if ranks else (0, rows)
        if all_rows == 0:
            raise PinnionError("The batch has no rows, so it has no mean loss. Give step at least one row.")
        return self._entry("step"), Batch(inputs, rows, first_row), ranks

    def _stop_together(self, ranks: Ranks, stop: Callable[[], bool], last: int) -> bool:
        """Run `fit`'s callback on every rank. It may change the state, so the ranks are compared if they go on."""
        session = self._session
        stops, steps, facts = zip(*ranks.gather(lambda: (stop(), session.steps, session.fingerprint())), strict=True)
        if any(stops) or min(steps) >= last:
            return True
        ranks.compare(facts, session.fresh_fingerprint)
        return False

    def _evaluate(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, keep_state: bool = False
    ) -> Any:
        entry, device = self._entry(name), self._device
        inputs, rows = self._bind(name, entry, args, kwargs)
        if entry.axes:
            with device.lock:
                return arguments.structured(entry, windows.run(self._workers, entry, self._session.state, inputs, out))
        outputs: dict[str, Given] = {} if out is None else {**arguments.destinations(entry, out, rows or 0)}
        stay = out is None and any(isinstance(given, DeviceArray) for given in inputs.values())
        with device.lock:
            if name in self._tiles and rows is not None:
                for key, given in inputs.items():
                    if isinstance(given, DeviceArray):
                        if out is not None and device.is_cpu:
                            inputs[key] = np.asarray(given)
                    elif any(np.may_share_memory(given, output) for output in outputs.values()):
                        inputs[key] = given.copy()
                outputs = outputs or {key: self._empty(array, rows, stay) for key, array in entry.outputs.items()}
                self._tiles[name](self._session.state, inputs, rows, outputs)
                return arguments.structured(entry, outputs)
            slots = Stages(self._workers, entry).run(entry.stages, self._session.state, Batch(inputs, rows))
            if keep_state:
                self._session.commit(slots)
            for key, array in entry.outputs.items():
                held = slots[value_slot(key)]
                result = DeviceArray(device, held, array.shape, array.dtype) if stay else download(device, held, array)
                if out is None:
                    outputs[key] = result
                else:
                    np.copyto(outputs[key], result)  # type: ignore[arg-type]
            return arguments.structured(entry, outputs)

    def _empty(self, array: Array, rows: int, on_device: bool) -> Given:
        if not on_device:
            return np.empty(array.full_shape(rows), array.dtype)
        return DeviceArray(self._device, self._device.allocate(array, rows), array.full_shape(rows), array.dtype)


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= least:
        return int(float(value))
    raise PinnionError(f"{name} must be a whole number, at least {least}, not {value!r}.")
