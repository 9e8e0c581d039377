"""A damaged artifact or checkpoint is refused by name, before any of its code runs."""

import dataclasses
import hashlib
import json
import os
import random
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

from pinnion import runtime
from pinnion.runtime import PinnionError
from pinnion.runtime._devices import hal_module
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import read_manifest, write_manifest
from support import small_programs
from support.commands import refusal


@pytest.fixture(scope="module")
def original(build):
    return small_programs.built(build, "supervised")


@pytest.fixture
def artifact(original, tmp_path):
    return shutil.copytree(original, tmp_path / "net")


@pytest.fixture
def no_code_runs(monkeypatch):
    monkeypatch.setattr(hal_module.HalModule, "__init__", lambda *_: pytest.fail("the artifact's code was loaded"))


def edit_manifest(folder, change):
    """As a faulty tool would: the manifest's own checksum is right."""
    path = folder / "manifest.json"
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps({**fields, "checksum": checksum}))


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "missing": lambda path, data: None,
    "empty": lambda path, data: path.write_bytes(b""),
    "truncated": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "extended": lambda path, data: path.write_bytes(data + b"0"),
    "altered": lambda path, data: path.write_bytes(flip(data, len(data) - 8)),
    "zeroed": lambda path, data: path.write_bytes(bytes(len(data))),
    "a folder": lambda path, data: path.mkdir(),
    "a pipe": lambda path, data: os.mkfifo(path),
    "a dangling link": lambda path, data: path.symlink_to("nowhere"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_refused_by_name(artifact, no_code_runs, damage):
    files = [path for path in artifact.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} >= {".json", ".safetensors", ".vmfb", ".mlirbc"}
    for path in files:
        data = path.read_bytes()
        path.unlink()
        DAMAGE[damage](path, data)
        with pytest.raises(PinnionError, match=re.escape(path.name)):
            runtime.load(artifact)
        assert path.name in refusal("inspect", artifact)
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        path.write_bytes(data)


def first_stage(fields):
    return fields["entries"]["predict"]["stages"][0]


def first_state(fields):
    return next(iter(fields["state"].values()))


def rename_module(name):
    def change(fields):
        fields["checksums"][name] = fields["checksums"].pop(fields["targets"][0]["files"][0])
        fields["targets"][0]["files"] = [name]

    return change


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rename_module("../other/cpu.vmfb"), "points outside"),
        (rename_module("/other/cpu.vmfb"), "points outside"),
        (lambda fields: first_stage(fields)["functions"][0].update(name="../../other"), "points outside"),
        (lambda fields: fields["checksums"].clear(), "no checksum"),
        (lambda fields: first_state(fields).update(shape=[10**9, 10**9]), "absurd size"),
        (lambda fields: first_state(fields).update(shape=[-1]), "absurd size"),
        (lambda fields: first_state(fields).update(dtype="object"), "unknown dtype"),
        (lambda fields: first_stage(fields)["functions"][0].update(rows=10**15), "absurd size"),
        (lambda fields: first_stage(fields)["functions"][0].update(rows=0), "absurd size"),
        (lambda fields: first_stage(fields).update(every=0), "absurd schedule"),
        (lambda fields: first_stage(fields).update(functions=[]), "no function"),
        (lambda fields: fields["entries"]["predict"].update(stages=[]), "no stages"),
        (lambda fields: fields["targets"][0].update(files=[]), "no files"),
        (lambda fields: fields["checks"].clear(), "no check vectors"),
        (lambda fields: fields.update(state=[]), "wrong type"),
        (lambda fields: fields.pop("entries"), "missing or unknown fields"),
        (lambda fields: fields.update(format=3, novelty={}), "format 3, newer than this pinnion's 2. Upgrade"),
    ],
)
def test_a_senseless_manifest_is_refused(artifact, no_code_runs, change, expected):
    edit_manifest(artifact, change)
    with pytest.raises(PinnionError, match=expected):
        runtime.load(artifact)


def test_a_manifest_too_large_to_read_is_never_written(artifact):
    manifest = read_manifest(artifact)
    with pytest.raises(PinnionError, match="over the limit of 64"):
        write_manifest(artifact, dataclasses.replace(manifest, metadata={"notes": "n" * (1 << 26)}))
    assert read_manifest(artifact) == manifest


def test_a_file_that_has_grown_absurdly_is_refused_unread(artifact, no_code_runs):
    for path in [next(artifact.rglob("*.vmfb")), artifact / "state.safetensors", artifact / "manifest.json"]:
        size = path.stat().st_size
        os.truncate(path, 1 << 40)  # sparse
        with pytest.raises(PinnionError, match=re.escape(path.name)):
            runtime.load(artifact)
        os.truncate(path, size)


def test_one_wrong_bit_never_changes_what_is_loaded(artifact):
    """Each is refused, or was in the white space."""
    expected = runtime.load(artifact)
    choose = random.Random(0)
    for name, span in [("manifest.json", None), ("state.safetensors", 1500), ("state.safetensors", None)]:
        data = (artifact / name).read_bytes()
        for at in choose.sample(range(span or len(data)), 60):
            (artifact / name).write_bytes(flip(data, at))
            try:
                net = runtime.load(artifact)
            except PinnionError as error:
                assert artifact.name in str(error)
            else:
                assert net.manifest == expected.manifest
                np.testing.assert_equal(net.state, expected.state)
        (artifact / name).write_bytes(data)


def test_a_refused_checkpoint_leaves_the_model_as_it_was(artifact, build, tmp_path):
    net, path = runtime.load(artifact), tmp_path / "run.safetensors"
    net.step(**small_programs.samples(5))
    before = net.state
    net.save(path)
    good = path.read_bytes()
    other = small_programs.built(build, "difference")
    for content, expected in [
        (good[:-4], "is damaged"),
        (flip(good, len(good) - 1), "wrong checksum"),
        (b"\xff" * 8 + good[8:], "is damaged"),
        (good.replace(b'"format":"1"', b'"format":"2"'), "format 2, newer"),
        (safetensors.numpy.save(before), "not a pinnion checkpoint"),
        ((other / "state.safetensors").read_bytes(), "another model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(PinnionError, match=rf"run\.safetensors.*{expected}"):
            net.restore(path)
        np.testing.assert_equal(net.state, before)
    with pytest.raises(PinnionError, match="is missing"):
        net.restore(tmp_path / "absent.safetensors")


def test_a_checkpoint_of_a_wider_network_or_another_equation_is_refused(artifact, tmp_path):
    edit_manifest(artifact, lambda fields: fields.update(identity="heat"))
    net, path = runtime.load(artifact), tmp_path / "run.safetensors"
    name = next(name for name in net.state if name.startswith("params/"))
    checkpoint.write(path, dataclasses.replace(net.manifest, identity="wave"), net.state)
    with pytest.raises(PinnionError, match="trained on a different problem"):
        net.restore(path)
    checkpoint.write(path, net.manifest, {**net.state, name: np.zeros(99, np.float32)})
    with pytest.raises(PinnionError, match=re.escape(f"its '{name}' is float32[99]")):
        net.restore(path)
