"""Quick versions of the cases of `benchmarks/cases.py`, and the set-ups that failed in other libraries."""

import numpy as np
import pytest

from pinnion import runtime, train
from support.pinn_reference import InJax

slow = pytest.mark.slow


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "steps", "bound"),
    [
        ("boundary_value", 40, 1e-6),
        ("bloch", 50, 1e-5),
        pytest.param("cosine", 50, 1e-6, marks=slow),
        pytest.param("lotka_volterra", 70, 1e-5, marks=slow),
        pytest.param("three_levels", 50, 1e-5, marks=slow),
        pytest.param("heat", 70, 5e-5, marks=slow),
        pytest.param("burgers", 200, 3e-2, marks=slow),
    ],
)
def test_the_defaults_reach_the_error(example, device, name, steps, bound):
    case = example(name)
    points = np.random.default_rng(1).uniform(*case.problem._box.T, (2000, len(case.problem.coordinates))).T
    assert error(train.solve(case.problem, steps=steps, device=device)(*points), case.exact(*points)) < bound


def test_the_rates_are_recovered(example, device):
    case = example("inverse")
    assert train.solve(case.problem, steps=60, device=device).unknowns == pytest.approx(case.RATES, abs=1e-4)


@slow
def test_schrodinger_over_a_short_time(example, device):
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


@slow
@pytest.mark.parametrize(
    ("name", "problem", "options"),
    [
        ("boundary_value", "problem", "reported"),
        ("cosine", "problem", "reported"),
        ("cosine", "problem", "reported_random"),
        ("lotka_volterra", "problem", "reported"),
        ("three_levels", "problem", "reported"),
        ("bloch", "problem", "reported"),
        ("heat", "with_data", "reported"),
        ("boundary_value", "problem", None),
        ("poisson", "problem", None),
        ("burgers", "problem", "options"),
        ("schrodinger", "problem", "options"),
        ("inverse", "problem", None),
    ],
)
def test_a_case_compiles_for_every_target_and_follows_jax(example, build, device, name, problem, options):
    case = example(name)
    given = {key: value for key, value in getattr(case, options or "", {}).items() if key not in ("steps", "callback")}
    program = train.program(getattr(case, problem), **given)
    net = runtime.load(build(program, name, ["cpu:host", "cuda", "hip:gfx90a"]), device=device)
    reference = InJax(program)
    for _ in range(3):
        assert net.step()["loss"] == pytest.approx(reference.step()["loss"], rel=1e-2 if "dtype" in given else 1e-7)
