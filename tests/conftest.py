import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ROOT
from support import stand_in as drivers

os.environ.setdefault("PINNION_QUIET", "1")
os.environ.setdefault("PINNION_VERIFY_IR", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device to test on: cpu, cuda, hip or vulkan")
    parser.addoption("--stand-in", action="store_true", help="run cuda and hip on the stand-in drivers, with no GPU")


def missing(what):
    """A missing tool skips a test on a developer's machine, and fails it in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing; .ci/run must install it")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def device(request):
    from pinnion import runtime

    name = request.config.getoption("--device")
    if name.startswith(("cuda", "hip")) and not any(found.startswith(name) for found in runtime.devices()):
        pytest.exit(f"There is no {name} device. Add --stand-in to test on the stand-in drivers.", returncode=4)
    return name


@pytest.fixture(scope="session")
def stand_in(request, require):
    """`support.stand_in`, activated. Only the tests that ask for it see its devices, as do their child processes."""
    if request.config.getoption("--device").startswith(("cuda", "hip")) and not request.config.getoption("--stand-in"):
        pytest.skip("a process cannot have both a real driver and its stand-in")
    if platform.machine() != "x86_64":
        missing("an x86-64 CPU")
    require("g++")
    try:
        drivers.activate()
    except OSError as error:
        missing(f"a process with no GPU driver ({error})")
    return drivers


@pytest.fixture(scope="session", autouse=True)
def _stand_in_for_all(request):
    """They are loaded before any test can load a real driver, whose name they would then not get."""
    option = request.config.getoption
    possible = shutil.which("g++") and platform.machine() == "x86_64"
    if option("--stand-in") or (possible and not option("--device").startswith(("cuda", "hip"))):
        request.getfixturevalue("stand_in")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A library cannot be unloaded, so a test that does not ask for the stand-ins finds them with no devices."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.config.getoption("--stand-in") or "stand_in" in item.fixturenames):
            if "STAND_IN_LOG" not in os.environ:  # which it is under `python tests/support/stand_in`
                patch.setenv("STAND_IN_DEVICES", "0")
        elif shutil.which("g++") and platform.machine() == "x86_64":
            for name, value in drivers.environment().items():
                patch.setenv(name, value)
        return (yield)


@pytest.fixture(scope="session")
def require():
    """require("gfortran") gives a program's path; require(module="numba") imports; require(device="vulkan") checks."""

    def find(program=None, *, module=None, device=None):
        if module:
            return importlib.import_module(module) if importlib.util.find_spec(module) else missing(module)
        if device:
            from pinnion import runtime

            return (
                device if any(name.startswith(device) for name in runtime.devices()) else missing(f"a {device} device")
            )
        return shutil.which(program) or missing(program)

    return find


@pytest.fixture(scope="session")
def shared_data():
    """Public data that the project does not ship, from $PINNION_DATA or ../shared/data."""

    def load(name):
        path = Path(os.environ.get("PINNION_DATA", ROOT.parent / "shared" / "data")) / name
        if not path.is_file():
            pytest.skip(f"needs {name}; set PINNION_DATA to its folder")
        return np.load(path)

    return load


@pytest.fixture(scope="session")
def build(tmp_path_factory, device):
    """Build into a new folder; by default for just the device under test."""
    from pinnion import export

    def run(program, name="net", targets=None):
        default = ["cpu:host" if device == "cpu" else device.partition(":")[0]]
        return export.build(
            program, tmp_path_factory.mktemp("artifact") / name, targets=default if targets is None else targets
        )

    return run


@pytest.fixture
def few_tiles(monkeypatch):
    """Builds compile the smallest tile of several rows, and a CPU's of one: for tests that are not about tiles."""
    from pinnion.export._compile import tuning

    def fewer(kind, family, *rest, tiles=tuning.tiles):
        return tiles(kind, family, *rest)[: None if kind == "sum" else 2 if family == "cpu" else 1]

    monkeypatch.setattr(tuning, "tiles", fewer)


@pytest.fixture(scope="session")
def example():
    """example("burgers") or example("column_rnn/model") imports that file of examples/."""

    def load(name):
        key = "example_" + name.replace("/", "_")
        if key not in sys.modules:
            path = ROOT / "examples" / f"{name}.py"
            spec = importlib.util.spec_from_file_location(key, path)
            sys.modules[key] = module = importlib.util.module_from_spec(spec)
            with pytest.MonkeyPatch.context() as patch:
                patch.syspath_prepend(path.parent)
                spec.loader.exec_module(module)
        return sys.modules[key]

    return load
