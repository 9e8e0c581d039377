import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ROOT

os.environ.setdefault("PINNION_QUIET", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device to test on: cpu, cuda, hip or vulkan")


def missing(what):
    """A missing tool skips a test on a developer's machine, and fails it in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing; .ci/run must install it")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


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
