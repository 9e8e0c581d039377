"""What one network lacks, from one step of Newton's method in another basis.

The error e of a solution u nearly satisfies the linearised problem, with u's residuals as its sources. A slab starts
with the error at which the one before it ends.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import norm

from .bases import Basis, Splines, Waves
from .equations import Block, ErrorEquations
from .least_squares import Solver, normal_solver, orthogonal_solver
from .linearised import State

_MOST_COLUMNS = 6000
_UNEXPLAINED = 0.7  # of the residual. With more left over, and no convergence either, an estimate is a guess
_LEAST_RIDGE = 1e-9
_OBSERVED = 0.03  # what observations count for: the error is to obey the equations, and only fit them


@dataclass(frozen=True)
class Correction:
    """Its arrays of mean squares have one number for each field."""

    state: State
    basis: Basis
    coefficients: np.ndarray  # of the basis for each output, and then the unknowns' real numbers
    own: np.ndarray  # the same, had the slab before it been exact
    errors: np.ndarray  # mean squares
    own_errors: np.ndarray  # the same, for `own`
    sizes: np.ndarray  # the same, of the solution
    corrected_sizes: np.ndarray  # the same, with its error taken away
    scatters: np.ndarray  # the same, of what the observations' misfit leaves open
    variances: np.ndarray  # of the unknowns, for that reason
    left: float  # the share of the residual that it does not explain
    is_guess: bool


def correct(equations: ErrorEquations, state: State, before: Correction | None) -> Correction:
    """Splines are refined until they explain the residual, or the answer stays. Raises FloatingPointError for NaN."""
    basis, last, outputs = equations.first_basis(state), None, equations.system.outputs
    while True:
        found, x, squares = in_basis(equations, state, basis, before)
        if not isinstance(basis, Splines):
            return found
        is_line, own = len(basis.breaks) == 1, relative(found.own_errors, found.sizes)
        change = np.inf if last is None else max(np.divide(own, last), np.divide(last, own))
        found = replace(found, is_guess=found.is_guess and not change < 1.5)
        if found.left < (0.1 if is_line else 0.4) or own < 1e-12 or change < (1.02 if is_line else 1.3):
            return found
        basis, last = basis.refined(x, squares), own
        if basis.size * outputs > _MOST_COLUMNS * (max(outputs / 16, 1 / 8) if is_line else 1):
            return found


def passed_on(equations: ErrorEquations, slab: Correction) -> np.ndarray:
    """The mean squares of a slab's own error at its end."""
    fields = equations.fields(slab.state, slab.basis, at_end=True)
    return _mean_squares(equations, fields, fields.matrix @ slab.own)


def _mean_squares(equations: ErrorEquations, fields: Block, values: np.ndarray) -> np.ndarray:
    return equations.by_field(fields.sample.weights @ values.reshape(len(fields.sample.x), -1) ** 2)


def relative(errors: np.ndarray, sizes: np.ndarray) -> float:
    """The worst field's relative error, from mean squares."""
    return float(np.sqrt(np.max(errors / np.maximum(sizes, 1e-300))))


def in_basis(
    equations: ErrorEquations, state: State, basis: Basis, before: Correction | None = None
) -> tuple[Correction, np.ndarray, np.ndarray]:
    """Also gives the equations' points, and the squares of what is left there."""
    blocks, unknowns = equations.blocks(state, basis), equations.linearised.unknowns
    factors, ridge = _factors(blocks, basis, unknowns)
    if equations.system.part:  # a function that barely reaches into the shape is all but free
        ridge[: len(ridge) - unknowns] += _LEAST_RIDGE
    stack = np.vstack if isinstance(basis, Waves) else functools.partial(sparse.vstack, format="csr")
    matrix = sparse.diags_array(factors) @ stack([block.matrix for block in blocks])
    # On fine splines, a high derivative of a smooth error is tiny beside that of one spline.
    is_stiff = len(equations.system.box) == 1 and equations.linearised.order > 2
    solver = (orthogonal_solver if is_stiff else normal_solver)(matrix, ridge)

    pairs = [_sources(equations, block, before if block.region in equations.starts else None) for block in blocks]
    own_sources, carried = factors * np.concatenate(pairs, 1)
    roots = np.sqrt(np.concatenate([block.shares * (not block.is_observed) for block in blocks]))
    if not np.isfinite([own_sources, carried, roots]).all():  # in a box as short as rounding, a share may be negative
        raise FloatingPointError
    own = -solver.fit(own_sources)
    coefficients = own if before is None else own - solver.fit(carried)
    rests = [
        roots * (sources + matrix @ found) / max(norm(roots * sources), 1e-300)
        for sources, found in [(own_sources, own), (own_sources + carried, coefficients)]
    ]
    fields = equations.fields(state, basis)
    mean_squares = functools.partial(_mean_squares, equations, fields)
    edges, errors = np.cumsum([len(block.norms) for block in blocks])[:-1], fields.matrix @ coefficients
    scatters, variances = np.zeros(len(equations.system.axes)), np.zeros(unknowns)
    left = max(map(norm, rests))
    if any(block.is_observed for block in blocks):
        rest = own_sources + matrix @ own
        noise = np.concatenate([_noise(*pair, unknowns) for pair in zip(blocks, np.split(rest, edges), strict=True)])
        changes, variances = _scatter(matrix, solver, noise, unknowns)
        scatters, left = np.mean([mean_squares(fields.matrix @ c) for c in changes], 0), norm(roots * rest)
        left /= max(norm(np.sqrt(np.concatenate([block.shares for block in blocks])) * own_sources), 1e-300)
    found = Correction(
        state,
        basis,
        coefficients,
        own,
        errors=mean_squares(errors),
        own_errors=mean_squares(fields.matrix @ own),
        sizes=mean_squares(fields.residuals),
        corrected_sizes=mean_squares(fields.residuals + errors),
        scatters=scatters,
        variances=variances,
        left=left,
        is_guess=left > _UNEXPLAINED,
    )
    squares = zip(blocks, np.split(rests[0] ** 2 + rests[1] ** 2, edges), strict=True)
    inside = [
        (b.sample.x, own.reshape(len(b.sample.x), -1).sum(1)) for b, own in squares if b.region in equations.interiors
    ]
    x, left_there = map(np.concatenate, zip(*inside, strict=True))
    return found, x, left_there


def _sources(equations: ErrorEquations, block: Block, before: Correction | None) -> np.ndarray:
    """A block's own residuals, and those that the error `before` it adds."""
    if before is None:
        return np.stack([block.residuals * (block.region not in equations.held), 0 * block.residuals])
    ending = equations.linearised.rows(before.state, block.region, before.basis, block.sample.x, block.sample.data)
    return np.stack([block.residuals - ending.residuals, -(ending.matrix @ before.coefficients)])


def _factors(blocks: Sequence[Block], basis: Basis, unknowns: int) -> tuple[np.ndarray, np.ndarray]:
    """What each row is multiplied by; and a ridge for each column, which keeps the error from fitting noise."""
    ridge = np.zeros(blocks[0].matrix.shape[1])
    if not any(block.is_observed for block in blocks):
        return 1 / np.concatenate([block.norms for block in blocks]), ridge
    others = [block.norms * block.in_loss for block in blocks if not block.is_observed]
    weak = _OBSERVED / (np.median(np.concatenate(others or [np.ones(1)])) or 1)
    ridge[: len(ridge) - unknowns] = weak * 1e-3 / np.sqrt(basis.size)
    return np.concatenate([weak * block.in_loss if block.is_observed else 1 / block.norms for block in blocks]), ridge


def _noise(block: Block, rest: np.ndarray, unknowns: int) -> np.ndarray:
    """The misfit of observations is taken for noise, of one size within each term."""
    return np.full(len(rest), block.is_observed * norm(rest) / np.sqrt(max(len(rest) - unknowns, 1)))


def _scatter(matrix: Any, solver: Solver, noise: np.ndarray, unknowns: int) -> tuple[list[np.ndarray], np.ndarray]:
    """What a few draws of `noise` do to the coefficients, and the variances that it gives the unknowns."""
    draws = noise * np.random.default_rng(0).standard_normal((8, len(noise)))
    units = np.eye(unknowns, matrix.shape[1], matrix.shape[1] - unknowns)
    variances = np.array([norm(noise * (matrix @ solver.inverse(unit))) ** 2 for unit in units])
    return [solver.fit(draw) for draw in draws], variances
