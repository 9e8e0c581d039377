"""`pinnion solve`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from pinnion import runtime
from support.commands import pinnion, refusal

SCRIPT = """\
from pinnion import train

problem = train.ODE(lambda n, t: -n, 1.0, (0, 1))
hasty = {"steps": 1}
"""


@pytest.fixture(autouse=True)
def beside_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    Path("decay.py").write_text(SCRIPT)


@pytest.mark.slow
def test_the_error_is_printed_and_recorded_until_the_state_changes():
    printed = pinnion("solve", "decay.py", "-o", "decay", "--target", "cpu:host", "--tolerance", "1e-5").out
    ts = np.linspace(0, 1, 1000)
    error = np.linalg.norm(runtime.load("decay")(ts[:, None]) - np.exp(-ts)) / np.linalg.norm(np.exp(-ts))
    recorded = json.loads(pinnion("inspect", "decay", "--json").out)["solution"]
    assert recorded["success"] and recorded["error"] == pytest.approx(error, rel=0.2) and error < 1e-5
    assert (
        f"{recorded['error']:.1e}" in printed and f"error: {recorded['error']:.1e}" in pinnion("inspect", "decay").out
    )
    assert "holds trained state" in refusal("solve", "decay.py", "-o", "decay")
    pinnion("train", "decay", "--steps", "+1")
    assert "estimated error" not in pinnion("inspect", "decay").out


@pytest.mark.slow
def test_a_doubtful_answer_is_kept_with_its_warning():
    assert "may be wrong" in pinnion("solve", "decay.py", "--options", "hasty", "--target", "cpu:host", code=3).err
    assert "not to be trusted" in pinnion("inspect", "artifacts/decay").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "as in model.py:problem"),
        (["decay.py:ode"], "Did you mean decay.py:problem?"),
        (["decay.py:hasty"], "is a dict, not a problem"),
        (["decay.py", "--options", "careful"], "defines no dict 'careful'"),
        (["decay.py", "--march", "x"], "one of t"),
        (["decay.py", "--target", "tpu"], "tpu"),
        (["decay.py", "-o", "."], "is not an artifact"),
    ],
)
def test_a_mistake_is_refused_before_training(arguments, message):
    assert message in refusal("solve", *arguments)
