"""`pinnion train`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator

from pinnion import runtime
from pinnion.cli._inputs import read_inputs
from pinnion.cli._parser import Steps
from pinnion.cli._training.batches import Batches
from pinnion.cli._training.job import Processes
from pinnion.cli._training.saving import Saver
from pinnion.runtime import Model, PinnionError
from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.format.manifest import STATE
from pinnion.runtime.support.locks import sole_writer
from pinnion.runtime.support.pace import steps_within
from pinnion.runtime.support.progress import Progress, TrainingProgress
from pinnion.runtime.support.ranks import Facts, digest, require_same

_DEFAULT_STEPS = Steps(1000, more=True)
_LAST_STEP = 2**31 - 1  # the count is an int32
_BETWEEN_LOOKS = 0.1  # seconds between looks at the clock and for signals; mpirun kills one second after it warns
# Ctrl-C; a scheduler's warnings and its end; a terminal that closed; the soft limit on CPU time.
_STOPS = (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)
_SAME_ON_ALL_RANKS = ("steps", "seconds", "save_every", "batch_size", "seed")

Advance = Callable[[int], dict[str, float]]


def run(options: argparse.Namespace) -> int:
    job = Processes(options.mpi)
    with job.ending_together(options.traceback), _caught_signals() as signals, contextlib.ExitStack() as held:
        path = options.checkpoint or options.artifact / STATE
        with Progress(f"loading {options.artifact}", quiet=job.rank > 0):
            job.everywhere(lambda: _check_trains(options))
            job.on_first(lambda: held.enter_context(sole_writer(path)))
            saver = Saver(path)
            net, advance = _open(options, job)
        saver.skip(net)
        first, last = net.steps, _last_step(options, net.steps)
        try:
            losses, stopped_by = _train(net, advance, last, options, job, saver, signals)
        except Exception:  # as when a step is not finite: the good ones before it are kept
            if job.rank == 0:
                saver.save(net)
            raise
        # No rank leaves before this is done, since a launcher kills them all when one exits with a signal's code.
        job.on_first(lambda: saver.save(net))
        job.on_first(lambda: _say(_summary(net, first, losses, stopped_by, options), stopped_by))
        return 128 + stopped_by if stopped_by else 0


def _check_trains(options: argparse.Namespace) -> None:
    entries = read_manifest(options.artifact).entries
    step = entries.get("step")
    if step is None and "backward" in entries:
        raise PinnionError(
            f"{options.artifact} has no loss, so only a host that calls backward and apply can train it. "
            "To train it here, give export.training a loss."
        )
    if step is None:
        raise PinnionError(f"{options.artifact} only evaluates. Export it with export.training or train.program.")
    if step.inputs and options.data is None:
        raise PinnionError(f"{options.artifact} learns from data. Give --data, a file with {', '.join(step.inputs)}.")
    if not step.inputs and (options.data or options.batch_size or options.columns):
        raise PinnionError(
            f"{options.artifact} draws its own points, and takes no --data, --columns or --batch-size. "
            "Observations go into the problem, before it is exported."
        )


def _open(options: argparse.Namespace, job: Processes) -> tuple[Model, Advance]:
    """The model, and a function that takes some steps with it."""
    threads = options.threads or job.cores()
    net: Model
    batches: Batches | None = None

    def open_here() -> Facts:
        nonlocal net, batches
        data = {}
        net = runtime.load(options.artifact, device=options.device, threads=threads)
        if options.checkpoint and options.checkpoint.exists():
            net.restore(options.checkpoint)
        if options.data:
            data = read_inputs(options.data, net.manifest, "step", options.columns)
            batches = Batches(data, net.manifest.entries["step"].inputs, options.batch_size, options.seed)
        return {
            **{f"another --{name.replace('_', '-')}": str(getattr(options, name)) for name in _SAME_ON_ALL_RANKS},
            "another step count": net.steps,
            "other --data or --columns": digest(data.values() if job.size > 1 else ()),
        }

    def advance(steps: int) -> dict[str, float]:
        if batches is None:
            return net.fit(steps, every=_LAST_STEP, comm=job.comm)
        for _ in range(steps):
            losses = net.step(*batches(net.steps, job.rank, job.size).values(), comm=job.comm)
        return losses

    require_same(job.everywhere(open_here))
    return net, advance


def _last_step(options: argparse.Namespace, first: int) -> int:
    if options.steps is None and options.seconds is not None:
        return _LAST_STEP
    steps = options.steps or _DEFAULT_STEPS
    return min(steps.number + first * steps.more, _LAST_STEP)


def _train(
    net: Model,
    advance: Advance,
    last: int,
    options: argparse.Namespace,
    job: Processes,
    saver: Saver,
    signals: list[int],
) -> tuple[dict[str, float], int]:
    """The last losses, and the signal that stopped the run, or 0. Ranks go by rank 0's clock and by anyone's signal."""
    steps = None if last == _LAST_STEP else last - net.steps
    seconds = math.inf if options.seconds is None else options.seconds
    losses: dict[str, float] = {}
    start, saved, count, before = time.monotonic(), 0.0, 0, 0.0
    with TrainingProgress(
        steps, first=net.steps, seconds=options.seconds, quiet=job.rank > 0 or last <= net.steps
    ) as show:
        while True:
            looks = job.everywhere(lambda: (time.monotonic() - start, max(signals, default=0)))
            now, stopped_by = looks[0][0], max(number for _, number in looks)
            if net.steps >= last or now >= seconds:
                return losses, 0
            if stopped_by:
                return losses, stopped_by
            if now - saved >= options.save_every:
                job.on_first(lambda: saver.save(net))
                saved = now
            count, before = steps_within(_BETWEEN_LOOKS, count, now - before, min(4 * count, last - net.steps)), now
            losses = advance(count)
            show(net.steps, losses)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """The signals that have asked for a stop. A second Ctrl-C does not wait."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    earlier = {stop: signal.signal(stop, note) for stop in _STOPS if not (stop == signal.SIGHUP and under_nohup)}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _say(text: str, stopped_by: int) -> None:
    try:
        print(text, flush=True)
    except OSError:
        if not stopped_by:
            raise
        for stream in (sys.stdout, sys.stderr):  # the terminal is gone, which must not change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _summary(net: Model, first: int, losses: dict[str, float], stopped_by: int, options: argparse.Namespace) -> str:
    place = options.checkpoint or options.artifact
    if net.steps == first and not stopped_by:
        return f"{place} is at step {first} already. To go further, give a larger --steps, or one such as +1000."
    outcome = f"Stopped by {signal.Signals(stopped_by).name} at" if stopped_by else "Trained to"
    lines = [f"{outcome} step {net.steps}, and saved in {place}."]
    width = max(map(len, losses), default=0)
    lines += [f"  {name:{width}}  {value:.6g}" for name, value in losses.items()]
    embedded = [target.backend for target in net.manifest.targets if target.backend in ("native", "inline")]
    if embedded and not options.checkpoint:
        lines.append(
            f"The weights compiled into {' and '.join(f'{name}/' for name in embedded)} are the earlier ones, "
            f"until you run: pinnion rebuild {shlex.quote(str(options.artifact))}"
        )
    return "\n".join(lines)
