"""`pinnion inspect`."""

from __future__ import annotations

import argparse
import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import check_files, read_kernels, read_manifest
from pinnion.runtime.format.history import unpack
from pinnion.runtime.format.manifest import HISTORY, STATE, STEP, Array, BuiltTarget, Manifest
from pinnion.runtime.format.slots import PARAMS, is_under
from pinnion.runtime.format.verdict import current_verdict, stated_error


def run(options: argparse.Namespace) -> None:
    facts = _facts(options.artifact)
    print(json.dumps(facts, indent=2) if options.json else _text(facts))


def description(metadata: Mapping[str, Any]) -> list[str]:
    """A PINN's equations and conditions as they were understood, which SymPy can make differ from what was meant."""
    return [*metadata.get("problem", ()), *metadata.get("notes", ())]


def _facts(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    state = checkpoint.read(folder / STATE, manifest)
    steps, losses = int(state[STEP]) if STEP in state else None, {}
    if steps and "step" in manifest.entries:
        history = unpack(state[HISTORY], steps, manifest.entries["step"].reports)
        losses = {name: float(values[-1]) for name, values in history.items() if name != "step" and len(values)}
    return {
        "name": manifest.name,
        "format": manifest.format,
        "versions": manifest.versions,
        "entries": {
            name: {"inputs": _shapes(entry.inputs), "outputs": list(entry.reports) or _shapes(entry.outputs)}
            for name, entry in manifest.entries.items()
        },
        "targets": {target.name: list(target.files) for target in manifest.targets},
        "kernels": {target.name: found for target in manifest.targets if (found := _kernels(folder, manifest, target))},
        "state": _shapes(manifest.state),
        "weights": sum(math.prod(array.shape) for name, array in manifest.state.items() if is_under(name, PARAMS)),
        "steps": steps,
        "losses": losses,
        "solution": current_verdict(manifest.metadata, state),
        "metadata": manifest.metadata,
    }


def _kernels(folder: Path, manifest: Manifest, target: BuiltTarget) -> dict[str, str]:
    """How much of each function runs on pinnion's kernels, and why not the rest."""
    if target.why_iree:
        return {"every function": f"left to IREE: {target.why_iree}"}
    if target.backend in ("cuda", "hip"):
        kernels = read_kernels(folder, manifest, target)
        return dict.fromkeys(kernels.schedules, "all") | {
            name: f"left to IREE: {why}" for name, why in kernels.left_to_iree.items()
        }
    found = {}
    for each in target.coverage:
        left = ", ".join(f"{count} with {why}" for why, count in Counter(each.left_to_iree).items())
        total = each.own + len(each.left_to_iree)
        found[each.function] = f"{each.own} of {total} dispatches; IREE has {left}" if left else "all"
    return found


def _shapes(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {name: str(array) for name, array in arrays.items()}


def _counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + "s" * (number != 1)


def _merged(kernels: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """One line for a target whose functions are all covered, and else one for each function."""
    lines: dict[str, str] = {}
    for target, functions in kernels.items():
        whole = {target: "all of every function"} if set(functions.values()) == {"all"} else {}
        lines |= whole or {f"{target} {name}": share for name, share in functions.items()}
    return lines


def _text(facts: Mapping[str, Any]) -> str:
    def signature(items: Mapping[str, str] | list[str]) -> str:
        return ", ".join(items if isinstance(items, list) else (f"{name}: {kind}" for name, kind in items.items()))

    weights = {name: kind for name, kind in facts["state"].items() if is_under(name, PARAMS)}
    others = len(facts["state"]) - len(weights)
    size = _counted(facts["weights"], "weight") + f", and {_counted(others, 'other array')}" * bool(others)
    sections = {
        "entry points": {
            name: f"({signature(entry['inputs'])})" + f" -> {signature(entry['outputs'])}" * bool(entry["outputs"])
            for name, entry in facts["entries"].items()
        },
        "targets": {name: " ".join(files) for name, files in facts["targets"].items()}
        or {"none": "add one with `pinnion rebuild --target`"},
        **({"on pinnion's kernels": _merged(facts["kernels"])} if facts["kernels"] else {}),
        f"state ({size})": weights,
    }
    if facts["steps"] is not None:
        sections[f"training ({_counted(facts['steps'], 'step')})"] = {
            name: f"{loss:.6g}" for name, loss in facts["losses"].items()
        }
    sections["made with"] = facts["versions"]
    lines = [f"{facts['name']} (format {facts['format']})"]
    if described := description(facts["metadata"]):
        lines += ["", "problem", *(f"  {line}" for line in described)]
    if found := facts["solution"]:
        lines += ["", "solution", f"  {stated_error(found)}", *[f"  {found['warning']}"] * (not found["success"])]
    for title, rows in sections.items():
        width = max(map(len, rows), default=0)
        lines += ["", title, *(f"  {name:{width}}  {value}" for name, value in rows.items())]
    return "\n".join(lines)
