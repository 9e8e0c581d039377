"""The command line's grammar and its help. Importing this costs nothing."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_OVERVIEW = """\
example:
  pinnion export examples/burgers.py:program -o artifacts/burgers --target cpu --target cuda
  pinnion train artifacts/burgers --steps 2000
  pinnion predict artifacts/burgers points.csv -o values.csv

`pinnion COMMAND --help` describes a command."""

_TARGETS = "cpu, cpu:NAME, cuda, cuda:sm_XX, hip, hip:gfxXXX, vulkan, native, native:CPU or inline; may be repeated"
_KERNELS = ("pinnion", "iree")
_WHOSE = "whose kernels the cuda and hip targets run"
_DEVICES = "cpu, cuda, hip or vulkan; cuda:1 is the second (default: cpu)"
_DATA = "a .npy, .npz, NetCDF or HDF5 file, or a text table"


class Steps(NamedTuple):
    number: int
    more: bool  # on top of those already taken

    def __str__(self) -> str:
        return f"{'+' * self.more}{self.number}"


class Declaration(NamedTuple):
    name: str
    rows: bool
    shape: tuple[int | None, ...]  # without the rows; None for a size chosen at the call
    dtype: str | None


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="pinnion",
        description="Compile a Flax network or a PINN once, then train and run it with no JAX.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True, title="commands")

    def command(name: str, summary: str, details: str, *groups: Callable[[argparse.ArgumentParser], None]) -> None:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}")
        for add in groups:
            add(sub)
        sub.add_argument("--traceback", action="store_true", help="show Python's whole traceback for an error")

    command(
        "export",
        "compile a program, or a model's file, into an artifact",
        "The script is imported, so keep its own work under `if __name__ == '__main__'`.",
        *(_export, _output, _columns),
    )
    command(
        "solve",
        "solve a problem, estimate the error, and write the trained artifact",
        "The exit code is 3 if the artifact was written but its answer may be wrong.",
        *(_solve, _output, _threads),
    )
    command(
        "train",
        "train an artifact, from where the last run stopped",
        "The state is saved on a timer, at the end, and on a signal such as SIGINT, SIGTERM or SIGHUP.",
        *(_artifact, _train, _columns, _device, _threads, _checkpoint),
    )
    command(
        "predict",
        "evaluate an artifact on a data file",
        "Columns are found by the names of the inputs, or taken in order if the file names none.",
        *(_artifact, _predict, _columns, _device, _threads, _checkpoint),
    )
    command("inspect", "show an artifact's entry points, targets and state", "None of its code runs.", _artifact, _json)
    command(
        "verify",
        "compare an artifact's answers with JAX's",
        "Every compiled function runs on the stored check vectors. Do this once on each new GPU.",
        *(_artifact, _device),
    )
    command(
        "plot",
        "draw the losses, and a PINN's solution",
        "This needs Matplotlib.",
        *(_artifact, _plot, _device, _threads, _checkpoint),
    )
    command(
        "rebuild",
        "compile an artifact again, for a new target or a new IREE",
        "This works from the stored StableHLO, with no script, and keeps the trained state.",
        *(_artifact, _rebuild),
    )
    command("devices", "list the devices of this machine", "The first column is what --device takes.")
    return top


def _export(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "program",
        metavar="SCRIPT[:NAME] | MODEL",
        help="a Python file or module, and the name in it of a program, a problem, or a function that returns one "
        "(default: program); or an ONNX, TorchScript or .pt2 file",
    )
    sub.add_argument(
        "--input",
        action="append",
        type=_declaration,
        metavar="NAME=SHAPE[:DTYPE]",
        help="for a model's file, an input's shape: x=n,60,4 for rows, x=1,2,?,? for a grid, or only numbers for a "
        "fixed one; may be repeated",
    )
    sub.add_argument("--derivatives", action="store_true", help="for a model's file, add jvp, vjp and jacobian")
    sub.add_argument("--kernels", choices=_KERNELS, default="pinnion", help=f"{_WHOSE} (default: pinnion)")
    sub.add_argument("--examples", type=Path, metavar="FILE", help=f"real inputs, for the check vectors: {_DATA}")
    sub.add_argument("--tune", action="store_true", help="time several compiler settings here, and keep the fastest")


def _declaration(text: str) -> Declaration:
    found = re.fullmatch(r"(.+)=((?:n|\?|[1-9][0-9]*)(?:,(?:\?|[1-9][0-9]*))*)?(?::(\w+))?", text)
    sizes = found[2].split(",") if found and found[2] else []
    if not found or {"n", "?"} <= set(sizes):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a name and a shape, such as x=n,60,4 (rows), x=1,2,?,? (a grid) or x=8,3:float64 (fixed)"
        )
    shape = tuple(None if size == "?" else int(size) for size in sizes if size != "n")
    return Declaration(found[1], "n" in sizes, shape, found[3])


def _solve(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "problem",
        metavar="SCRIPT[:NAME]",
        help="a Python file or module, and the name in it of a problem, or of a function that returns one "
        "(default: problem)",
    )
    sub.add_argument("--tolerance", type=float, metavar="E", help="the relative error to aim for, and to warn above")
    sub.add_argument("--seconds", type=_seconds, metavar="S", help="train for at most S seconds (default: 60)")
    sub.add_argument(
        "--march", metavar="COORDINATE", help="solve in slabs along it, or never with 'no' (default: as needed)"
    )
    sub.add_argument("--seed", type=_natural, metavar="N", help="for the first weights and the points (default: 0)")
    sub.add_argument("--options", metavar="NAME", help="a dict in the script, with more arguments for train.solve")
    sub.add_argument("--device", help=f"where to train: {_DEVICES}")
    sub.add_argument("--derivatives", action="store_true", help="add the entry points jvp, vjp and jacobian")


def _output(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="the artifact (default: artifacts/SCRIPT)")
    sub.add_argument("--target", action="extend", type=_list, help=f"{_TARGETS} (default: cpu)")
    sub.add_argument("--overwrite", action="store_true", help="replace an artifact even if it has been trained")


def _artifact(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("artifact", type=Path, metavar="ARTIFACT", help="a folder that `pinnion export` made")


def _train(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--steps",
        type=_steps,
        metavar="[+]N",
        help="stop at step N, counting earlier runs, or with +N after N more (default: +1000, without --seconds)",
    )
    sub.add_argument("--seconds", type=_seconds, metavar="S", help="stop after S seconds of training")
    sub.add_argument(
        "--save-every", type=_seconds, default=60.0, metavar="S", help="seconds between saves (default: 60)"
    )
    sub.add_argument("--mpi", action="store_true", help="share each step among the ranks of mpirun or srun")
    sub.add_argument("--data", type=Path, metavar="FILE", help=f"a supervised model's inputs and labels: {_DATA}")
    sub.add_argument("--batch-size", type=_positive, metavar="N", help="rows of --data in a step (default: all)")
    sub.add_argument("--seed", type=_natural, default=0, metavar="N", help="for shuffling --data (default: 0)")


def _predict(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("input", type=Path, metavar="INPUT", help=_DATA)
    sub.add_argument(
        "-o", "--output", type=Path, help=".npy, .npz, .nc, .h5, .csv, .tsv, .txt or .dat (default: CSV, printed)"
    )


def _plot(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("-o", "--output", type=Path, help="a .png, .pdf or .svg file (default: ARTIFACT.png)")


def _rebuild(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--target", action="extend", type=_list, help=f"a target to add: {_TARGETS}")
    sub.add_argument("--kernels", choices=_KERNELS, help=f"{_WHOSE} (default: as it was built)")


def _json(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--json", action="store_true", help="print the same as JSON, for scripts")


def _columns(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--columns",
        type=_list,
        metavar="LIST",
        help="the file's columns in the order that the model takes them, by name or number: lon,lat or 2-28",
    )


def _device(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--device", default="cpu", help=_DEVICES)


def _threads(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--threads", type=_positive, metavar="N", help="CPU threads (default: the cores that are allowed)")


def _checkpoint(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--checkpoint", type=Path, metavar="FILE", help="use this file for the state, not the artifact's")


def _list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _natural(text: str) -> int:
    """Also in the forms 10_000 and 1e4."""
    if not re.fullmatch(r"\d+(_\d+)*([eE]\d)?", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    digits, _, exponent = text.lower().partition("e")
    return int(digits) * 10 ** int(exponent or 0)


def _positive(text: str) -> int:
    if (number := _natural(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def _steps(text: str) -> Steps:
    return Steps(_natural(text.removeprefix("+")), text.startswith("+"))


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print("pinnion", version("pinnion"))
        parser.exit()
