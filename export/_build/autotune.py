"""`build(..., tune=True)`: a short search for the settings that make a program fastest on this CPU."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.export._compile.tuning import METADATA, Settings
from pinnion.export.program.stages import Program
from pinnion.runtime import PinnionError
from pinnion.runtime.format import checks
from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.format.manifest import WORK
from pinnion.runtime.support.orphans import scratch_folder
from pinnion.runtime.support.progress import Progress
from pinnion.runtime.trial import open_module

_CHOICES: dict[str, tuple[Any, ...]] = {"tile_scale": (0.5, 2.0), "panel_kib": (8, 32), "aggressive_fusion": (True,)}
_LEAST_GAIN = 0.03  # anything less is within the noise
_SECONDS = 0.3  # for timing one stage

Calls = list[tuple[Callable[[], object], int]]  # for each stage, a call of its largest function, and its rows


def tuned(program: Program, build: Callable[[Program, Path], object]) -> Program:
    """`program` with the best settings, and every trial, in its metadata. One setting is varied at a time."""
    with Progress("tuning") as progress, scratch_folder() as folder:

        def calls(settings: Settings) -> Calls:
            progress.update(str(settings), now=True)
            with warnings.catch_warnings(action="ignore"):  # the last build gives those that hold for its settings
                build(_with(program, settings), Path(folder, "trial"))
            return _calls(Path(folder, "trial"))

        best, trials = Settings(), []
        fastest = calls(best)
        for name, values in _CHOICES.items():
            for value in values:
                settings = dataclasses.replace(best, **{name: value})
                try:
                    rival = calls(settings)
                except PinnionError:  # it fails its check vectors
                    trials.append({name: value, "speed": None})
                    continue
                speed = _speed(rival, fastest)
                trials.append({name: value, "speed": round(speed, 3)})
                if speed > 1 + _LEAST_GAIN:
                    best, fastest = settings, rival
                    break
    return _with(program, best, trials=trials)


def _with(program: Program, settings: Settings, **record: object) -> Program:
    tuning = {"settings": dataclasses.asdict(settings), **record}
    return dataclasses.replace(program, metadata={**program.metadata, METADATA: tuning})


def _calls(folder: Path) -> Calls:
    manifest = read_manifest(folder)
    module = open_module(folder, manifest, "cpu")
    context, device = module.acquire(), module.device
    calls: Calls = []
    largest = {stage.functions[-1].name for entry in manifest.staged for stage in entry.stages}
    for case in checks.first_of_each(checks.cases(folder, manifest, "cpu")):
        function = case.function
        if function.name in largest:
            inputs = dict(zip(function.inputs, case.inputs, strict=True))
            work = tuple(inputs.pop(WORK).tolist()) if WORK in inputs else (0, 1)
            slots = {slot: device.upload(array) for slot, array in inputs.items()}
            mapped = function.outputs if function.name in manifest.mapped() else ()
            into = {slot: device.allocate(manifest.slot(case.entry, slot), function.rows) for slot in mapped}
            call = functools.partial(context.call, function, slots, (function.rows, 0) if function.rows else work, into)
            calls.append((call, function.rows or 1))
    return calls


def _speed(rival: Calls, incumbent: Calls) -> float:
    """How many times as fast `rival` is, over all stages. The two take turns, so both meet the same disturbances."""
    ratios = []
    for pair in zip(rival, incumbent, strict=True):
        best, end, turns = [np.inf, np.inf], time.perf_counter() + _SECONDS, 0
        while turns < 3 or time.perf_counter() < end:
            turns += 1
            for side, (call, rows) in enumerate(pair):
                start = time.perf_counter()
                call()
                best[side] = min(best[side], (time.perf_counter() - start) / rows)
        ratios.append(best[1] / best[0])
    return statistics.geometric_mean(ratios)
