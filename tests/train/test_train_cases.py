"""The examples against the errors that the manual gives, and the set-ups that failed in other libraries."""

import re

import numpy as np
import pytest

from pinnion import runtime, train
from support import ROOT
from support.pinn_reference import InJax
from support.solving import error, quietly, within_tenfold

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def error_of(case, solution):
    if solution.unknowns:
        return max(abs(solution.unknowns[name] - rate) for name, rate in case.RATES.items())
    if hasattr(case, "reference"):
        xs, ts, expected = case.reference()
        return error(solution(*np.meshgrid(xs, ts, indexing="ij")), expected)
    points = np.random.default_rng(1).uniform(*case.problem.box.T, (2000, len(case.problem.coordinates))).T
    return error(solution(*points), case.exact(*points))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cosine", marks=slow),
        *(pytest.param(name, marks=exhaustive) for name in ("lotka_volterra", "bloch", "boundary_value", "poisson")),
        *(
            pytest.param(name, marks=exhaustive)
            for name in ("three_levels", "heat", "burgers", "schrodinger", "inverse")
        ),
    ],
)
def test_an_example_reaches_the_error_in_the_manual(example, device, name):
    """In the steps of its row there, to within the factor by which another processor's rounding can move it."""
    row = re.search(rf"^\| \[.*/{name}\.py\) \| (\S+) \|.* (\d+) \|$", (ROOT / "docs/performance.md").read_text(), re.M)
    case = example(name)
    solution = quietly(case.problem, steps=int(row[2]), device=device, **getattr(case, "options", {}))
    found = error_of(case, solution)
    assert solution.unknowns or within_tenfold(solution, found)
    assert found < 3 * float(row[1])
    assert all(found < float(bound) for bound in re.findall(r"error: below (\S+)", case.__doc__))


@exhaustive
def test_burgers_with_no_options(example, device):
    case = example("burgers")
    assert error_of(case, train.solve(case.problem, steps=200, device=device)) < 3e-2


@exhaustive
def test_schrodinger_over_a_short_time_with_no_options(example, device):
    case = example("schrodinger")
    problem = train.Problem(**case.statement, domain={case.x: (-5, 5), case.t: (0, np.pi / 10)})
    xs, ts, expected = case.reference()
    found = train.solve(problem, steps=100, device=device)(*np.meshgrid(xs, ts[:21], indexing="ij"))
    assert error(found, expected[:, :21]) < 1e-2


def test_the_examples_references_are_the_published_ones(example, shared_data):
    np.testing.assert_allclose(
        example("bloch").exact([2])[0], [0.52123838, 0.47876162, 0.2305253j, -0.2305253j], atol=1e-7
    )
    np.testing.assert_allclose(
        example("three_levels").exact([2])[0].diagonal(), [0.21338447, 0.17507363, 0.6115419], atol=1e-7
    )
    burgers, schrodinger = shared_data("burgers.npz"), shared_data("schrodinger.npz")
    xs, ts = np.meshgrid(burgers["x"], burgers["t"], indexing="ij")
    assert error(example("burgers").exact(xs.ravel(), ts.ravel()), burgers["u"].ravel()) < 1e-8
    assert error(example("schrodinger").reference()[2], schrodinger["h"][:, ::2]) < 1e-4


@pytest.mark.filterwarnings("error:.*IREE's kernels")
@pytest.mark.parametrize(
    ("name", "problem", "options"),
    [
        pytest.param("boundary_value", "problem", "reported", marks=exhaustive),
        pytest.param("cosine", "problem", "reported", marks=slow),
        pytest.param("cosine", "problem", "reported_random", marks=exhaustive),
        pytest.param("lotka_volterra", "problem", "reported", marks=exhaustive),
        pytest.param("three_levels", "problem", "reported", marks=exhaustive),
        pytest.param("bloch", "problem", "reported", marks=exhaustive),
        pytest.param("heat", "with_data", "reported", marks=exhaustive),
        pytest.param("boundary_value", "problem", None, marks=exhaustive),
        pytest.param("poisson", "problem", None, marks=exhaustive),
        pytest.param("burgers", "problem", "options", marks=exhaustive),
        pytest.param("schrodinger", "problem", "options", marks=exhaustive),
        pytest.param("inverse", "problem", None, marks=exhaustive),
    ],
)
@pytest.mark.usefixtures("few_tiles")
def test_a_case_compiles_for_every_target_and_follows_jax(example, build, stand_in, name, problem, options):
    case = example(name)
    given = {key: value for key, value in getattr(case, options or "", {}).items() if key not in ("steps", "callback")}
    program = train.program(getattr(case, problem), **given)
    path, reference = build(program, name, ["cpu:host", "cuda", "hip"]), InJax(program)
    expected = [reference.step()["loss"] for _ in range(3)]
    for device in ("cpu", "cuda", "hip"):
        net = runtime.load(path, device=device)
        losses = [net.step()["loss"] for _ in range(3)]
        assert losses == pytest.approx(expected, rel=1e-2 if "dtype" in given else 1e-7), device
