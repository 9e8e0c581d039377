"""The runtime's contract again, on the stand-in CUDA driver, with pinnion's kernels and with IREE's."""

import pytest
from test_runtime_contract import *  # noqa: F403

from pinnion import export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]


@pytest.fixture(scope="module")
def where():
    return "cuda"


@pytest.fixture(scope="module", params=["pinnion", pytest.param("iree", marks=pytest.mark.exhaustive)])
def build(request, tmp_path_factory):
    def run(program, targets):
        return export.build(
            program, tmp_path_factory.mktemp("artifact") / "net", targets=targets, kernels=request.param
        )

    return run
