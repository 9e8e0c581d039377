"""From a problem to a program."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.entries import row_entries
from pinnion.export.program.stages import Arrays, Entry, Program, Stage, StageCall
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.format.slots import HIDDEN, OPTIMIZER
from pinnion.train._arguments import count, numbers
from pinnion.train._geometry.points import Adaptive, Random, pool_size
from pinnion.train._networks.ansatz import OFFSET, Ansatz
from pinnion.train._networks.kinds import count_weights
from pinnion.train._networks.networks import MLP, differentiate
from pinnion.train._optimisers import adaptation
from pinnion.train._optimisers.gauss_newton import GaussNewton
from pinnion.train._optimisers.methods import SUMS, Method, Optax
from pinnion.train._optimisers.objective import (
    DATA,
    KEY,
    POINTS,
    POOLS,
    WEIGHTS,
    Group,
    Objective,
    Tile,
    data_of,
    packed,
)
from pinnion.train._problems.derivatives import Index
from pinnion.train._problems.initial import InitialValue
from pinnion.train._problems.regions import INTERIOR, VALUES, JetRegion, Region, System
from pinnion.train._problems.sampling import first_points, least_points, read_points
from pinnion.train._problems.scales import off_singular_faces
from pinnion.train._problems.slicing import with_slices

from .limits import require_room

RowFunction = Callable[[Arrays, jax.Array], Any]  # of the state, and of points (n, coordinates)


def program(
    problem: System,
    *,
    network: Any = None,
    optimizer: Any = None,
    points: Any = None,
    dtype: str = "float64",
    seed: int = 0,
    weights: Mapping[str, float] | None = None,
    balance: int | None = None,
    batch: int | None = None,
    scaling: bool = True,
    derivatives: bool = False,
) -> Program:
    """The program that trains a network on `problem`, and evaluates it. `export.build` compiles it.

    Args:
        network: a `train.MLP`, or a Flax module from (n, coordinates) to (n, fields).
        optimizer: `train.GaussNewton()` (the default), `train.LBFGS()` or any Optax transformation; or several in
            turn, each but the last with its number of steps: `[(optax.adam(1e-3), 2000), train.GaussNewton()]`.
        points: a `train.Grid`, `Random`, `Sobol` or `Adaptive`; or the equations' own points, (n, coordinates).
        weights: what terms count for in the loss, by name. The rest count for 1.
        balance: every so many steps, move the weights towards giving each term's gradient the same norm.
        batch: use only so many of each term's points in a step, chosen at random.
        scaling: whether to make coordinates, fields and residuals dimensionless.
        derivatives: whether to add the entry points `jvp`, `vjp` and `jacobian`, along the coordinates.
    """
    options: dict[str, Any] = {"weights": weights, "balance": balance, "batch": batch, "scaling": scaling}
    return Formulation(
        problem, network=network, optimizer=optimizer, points=points, dtype=dtype, seed=seed, **options
    ).whole(derivatives)


@dataclasses.dataclass(frozen=True)
class Phase:
    """An optimiser, and the steps that it takes."""

    method: Method
    first: int
    until: int | None


class Programs(abc.ABC):
    """What makes the programs that train and evaluate a solution."""

    problem: System
    dtype: np.dtype
    state: dict[str, np.ndarray]

    @abc.abstractmethod
    def training(self) -> dict[str, Entry]:
        """The entry points "step"; and "losses", which is the loss and each term's, with no step taken."""

    @abc.abstractmethod
    def fields(self, index: Index = ()) -> RowFunction:
        """The fields, or one derivative of them."""

    @abc.abstractmethod
    def residual(self) -> RowFunction | None:
        """The size of the equations' dimensionless residual, if they hold throughout the domain."""

    @abc.abstractmethod
    def unscaled(self, region: JetRegion) -> RowFunction:
        """The residuals of a region that is none of the problem's, at `packed` rows."""

    @abc.abstractmethod
    def program(self, entries: Mapping[str, Entry], state: Mapping[str, np.ndarray] | None = None) -> Program: ...

    def entry(self, name: str, fn: RowFunction, rows: int | None = None, columns: int = 0) -> dict[str, Entry]:
        """An entry point for any number of points, or for exactly `rows`, which compiles sooner."""
        shape, dtype = (columns or len(self.problem.coordinates),), self.dtype.name
        x = Array(shape, dtype, rows=True) if rows is None else Array((rows, *shape), dtype)
        entry = row_entries(fn, {"x": x}, False, self.state)["predict"]
        return {name: dataclasses.replace(entry, stages=[dataclasses.replace(entry.stages[0], name=name)])}

    def whole(self, derivatives: bool, state: Mapping[str, np.ndarray] | None = None) -> Program:
        x = Array((len(self.problem.coordinates),), self.dtype.name, rows=True)
        entries = row_entries(self.fields(), {"x": x}, derivatives, self.state) | self.training()
        residual = self.residual()
        whole = self.program(entries | (self.entry("residual", residual) if residual else {}), state)
        shown = {name: array for name, array in whole.state.items() if not name.startswith(HIDDEN)}
        return dataclasses.replace(whole, state=shown, metadata=with_slices(self.problem, whole.metadata, {}))


class Formulation(Programs):
    """A problem with every choice made: its state, and each of its entry points. See `program`."""

    def __init__(
        self,
        problem: System,
        *,
        network: Any = None,
        optimizer: Any = None,
        points: Any = None,
        dtype: str = "float64",
        seed: int = 0,
        weights: Mapping[str, float] | None = None,
        balance: int | None = None,
        batch: int | None = None,
        scaling: bool = True,
        framed: bool = False,
    ) -> None:
        if not isinstance(problem, System):
            raise PinnionError(f"The problem must be a train.Problem or a train.ODE, not {problem!r:.60}.")
        self.problem, self.phases = problem, _phases(optimizer)
        self.notes: list[str] = []
        with jax.enable_x64():
            self.network = network = MLP() if network is None else network
            seed = count(seed, "`seed`", least=0)
            self._require_room(network, points, _precision(dtype), batch)
            self.ansatz = ansatz = Ansatz(problem, network, _precision(dtype), scaling, seed, framed)
            self.dtype = ansatz.dtype
            self.state = ansatz.state | _weights(problem, weights or {}, ansatz.dtype)
            self.state[KEY] = np.random.SeedSequence(seed).generate_state(1)[0, ...]
            self._place_points(points, np.random.default_rng([seed, 1]))
            self._sizes = {region.name: len(self.state[POINTS + region.name]) for region in problem.regions}
            self._step = self._step_entry(balance, batch)

    def with_waves(self, waves: Mapping[str, np.ndarray]) -> Formulation:
        """The same, with a correction among its state."""
        changed = copy.copy(self)
        changed.state = {**self.state, **waves}
        return changed

    def _require_room(self, network: Any, points: Any, dtype: np.dtype, batch: int | None) -> None:
        weights = count_weights(network, self.problem)
        points = self.default_points(weights) if points is None else points
        require_room(self.problem, weights, points, [phase.method for phase in self.phases], dtype, batch)

    def _place_points(self, points: Any, random: np.random.Generator) -> None:
        points = self.default_points(self.ansatz.size) if points is None else points
        self.sampler, own = read_points(points, self.problem)
        self.drawn: list[Region] = []  # the regions whose points are ours to choose
        self.given: list[Region] = []  # and those whose points are the user's own
        for region in self.problem.regions:
            x, marks = first_points(self.problem, region, self.sampler, own, random)
            if region.points is not None or (own is not None and region.is_interior):
                self.given.append(region)
            elif np.ptp(region.box, axis=1).any() and VALUES not in region.data:
                self.drawn.append(region)
                if region.is_interior and not region.part:
                    x = off_singular_faces(self.problem, region, self.ansatz.scales, x)
            self.state[POINTS + region.name] = self.ansatz.cast(x)
            for key, rows in {**region.data, **marks}.items():
                self.state[f"{DATA}{region.name}/{key}"] = self.ansatz.cast(np.resize(rows, (len(x), *rows.shape[1:])))

    def default_points(self, weights: int) -> Random | Adaptive:
        coordinates = len(self.problem.coordinates)
        n = least_points(coordinates)
        if self.phases[-1].method._stochastic:
            return Random(n)
        # Twice as many residuals as weights, or the network fits only its points. A line is densely covered anyway.
        enough = 2 * weights // self.problem.regions[0].width
        return Adaptive(max(n, enough) if coordinates > 1 and enough <= 8192 else n)

    def _objective(self, method: Method, batch: int | None = None) -> Objective:
        most = np.inf if batch is None else count(batch, "`batch`")
        sizes = {name: int(min(size, most)) for name, size in self._sizes.items()}
        return Objective(self.ansatz, sizes, pooled=method._pooled, tile=method._tile)

    def _step_entry(self, balance: int | None, batch: int | None) -> Entry:
        stages: list[Stage] = []
        loops = []
        for number, phase in enumerate(self.phases, 1):
            several = len(self.phases) > 1
            objective = self._objective(phase.method, batch)
            plan = phase.method._plan(objective, f"{OPTIMIZER}{number}/" if several else OPTIMIZER)
            self.state |= plan.state
            self.notes += [plan.note] if plan.note else []
            before = self._resampling(phase.method, objective)
            before += [] if balance is None else adaptation.balance(objective, count(balance, "`balance`"))
            own = [
                dataclasses.replace(
                    s, name=s.name + f"_{number}" * several, first=phase.first + s.first, until=phase.until
                )
                for s in [*before, *plan.stages]
                if phase.until is None or phase.first + s.first < phase.until
            ]
            stages += own
            # A stage that already gives the losses saves compiling another.
            first = own[-len(plan.stages)]
            self._sums = Stage(first.name, first.fn, "split") if first.kind == "split" and batch is None else None
            loops += [[stage.name for stage in own if stage.every == 1]] if plan.loops else []
        return Entry({}, stages, "report", reports=("loss", *self.problem.terms), loops=loops)

    def _resampling(self, method: Method, objective: Objective) -> list[Stage]:
        sampler, stages = self.sampler, []
        if isinstance(sampler, Random) and self.drawn:
            every = int(method._stochastic) if sampler.every is None else sampler.every
            stages = adaptation.draw(self.ansatz, self.drawn, every) if every else []
        elif isinstance(sampler, Adaptive) and any(region.is_interior for region in self.drawn):
            stages = adaptation.adapt(objective, self.drawn, sampler.every or method._adapt_every)
        for region in self.drawn:
            if stages and region.part:
                n = pool_size(self._sizes[region.name])
                pool = packed(*region.sample(np.random.default_rng(int(self.state[KEY])), n, gathered=True))
                self.state[POOLS + region.name] = self.ansatz.cast(pool)
        return stages

    @property
    def adapted(self) -> list[Region]:
        """The regions whose points training moves to the residual."""
        return self.drawn if isinstance(self.sampler, Adaptive) else []

    def losses(self, call: StageCall, shared: bool = True) -> jax.Array:
        return self._objective(self.phases[-1].method).value(call, self.ansatz.variables(call.state), shared=shared)

    def training(self) -> dict[str, Entry]:
        stage = self._sums or Stage("losses", lambda call: ({SUMS: self.losses(call)}, {}), "split")
        return {"step": self._step, "losses": Entry({}, [stage], outputs=[SUMS])}

    def fields(self, index: Index = ()) -> RowFunction:
        def fn(state: Arrays, x: jax.Array) -> Any:
            ansatz = self.ansatz.at(state)
            constants = ansatz.constants(state, ansatz.variables(state))

            def shown(x: jax.Array) -> jax.Array:
                return self.problem.shown(x, ansatz.outputs(ansatz.weights(state), x), constants)

            return self.problem.present(differentiate(shown, index)(x))

        return fn

    def handover(self, marching: InitialValue, before: Arrays, state: Arrays) -> Arrays:
        """The changes to a slab's `state` that make it start where the slab `before` it ends."""
        ansatz, variables = self.ansatz.at(before), self.ansatz.variables(before)
        end = ansatz.box[marching.axis, 1]
        if self.problem.held:
            return {OFFSET: ansatz.outputs(ansatz.weights(before), end.reshape(1, 1))[0]}
        changes = {}
        for region in marching.starts:
            x = jnp.where(np.arange(len(ansatz.box)) == marching.axis, end, state[POINTS + region.name])
            name, data = f"{DATA}{region.name}/{VALUES}", data_of(state, region)
            tile = Tile(x, jnp.ones((len(x), 1), bool), 0 * state[name], [data | {VALUES: jnp.zeros_like(state[name])}])
            found = Group(self.ansatz, [region], [len(x)]).residuals(before, variables, tile)
            changes[name] = found * ansatz.scales.residuals[region.name]
        return changes

    def residual(self) -> RowFunction | None:
        pieces = [r for r in self.problem.regions if isinstance(r, JetRegion) and (r.within or r.name == INTERIOR)]

        def fn(state: Arrays, x: jax.Array) -> jax.Array:
            found = None
            for piece in pieces:
                own = Group(self.ansatz, [piece], [1]).squares(state, x, True)
                found = jnp.where(piece.within(x), own, found) if piece.within and found is not None else own
            assert found is not None
            return jnp.sqrt(found)

        return fn if pieces else None

    def unscaled(self, region: JetRegion) -> RowFunction:
        return functools.partial(Group(self.ansatz, [region], [1]).anywhere, belongs=True)

    def program(self, entries: Mapping[str, Entry], state: Mapping[str, np.ndarray] | None = None) -> Program:
        problem, scales = self.problem, self.ansatz.scales
        sizes = [
            f"{size:.6g}" for sizes in (scales.offset, scales.amplitude, *scales.residuals.values()) for size in sizes
        ]
        equations = next((region for region in problem.regions if region.role == "equation"), problem.regions[0])
        metadata = {
            "coordinates": list(problem.coordinates),
            "fields": list(problem.fields),
            "domain": problem.box.tolist(),
            "problem": str(problem).splitlines(),
            "notes": self.notes,
        } | ({} if equations in self.drawn else {"geometry": POINTS + equations.name})
        identity = hashlib.sha256(
            " ".join([problem.identity(), self.ansatz.network.identity, *sizes]).encode()
        ).hexdigest()
        pieces = [region for region in problem.regions if region.terms == equations.terms]
        rows = zip(*(self.state[POINTS + region.name] for region in pieces), strict=False)
        examples = {"x": np.concatenate(list(rows)) if pieces[1:] else self.state[POINTS + equations.name]}
        state = {**(self.state if state is None else state), **self.ansatz.hidden}
        return Program(state, entries, identity, metadata, examples=examples)


def _phases(optimizer: Any) -> list[Phase]:
    def method(given: Any) -> Method:
        if isinstance(given, Method):
            return given
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise PinnionError(
                "An optimiser must be train.GaussNewton(), train.LBFGS() or an Optax transformation such as "
                f"optax.adam(1e-3), not {given!r:.60}."
            )
        return Optax(given)

    if optimizer is None or not isinstance(optimizer, list | tuple) or hasattr(optimizer, "init"):
        return [Phase(GaussNewton() if optimizer is None else method(optimizer), 0, None)]
    pairs = [isinstance(given, list | tuple) and not hasattr(given, "init") and len(given) == 2 for given in optimizer]
    if not pairs or pairs[-1] or not all(pairs[:-1]):
        raise PinnionError(
            "Give each optimiser but the last its number of steps, and the last none: "
            "[(optax.adam(1e-3), 2000), train.GaussNewton()]."
        )
    ends = [0, *itertools.accumulate(count(steps, "An optimiser's number of steps") for _, steps in optimizer[:-1])]
    methods = [method(given) for given in [*(pair[0] for pair in optimizer[:-1]), optimizer[-1]]]
    return [Phase(*phase) for phase in zip(methods, ends, [*ends[1:], None], strict=True)]


def _precision(dtype: Any) -> np.dtype:
    for known in map(np.dtype, ("float32", "float64")):
        if dtype is not None and any(
            dtype is alias or dtype == alias for alias in (known.name, getattr(jnp, known.name), known.type)
        ):
            return known
    raise PinnionError(f"`dtype` must be 'float32' or 'float64', not {dtype!r}. A complex problem needs no other.")


def _weights(problem: System, given: Mapping[str, float], dtype: np.dtype) -> dict[str, np.ndarray]:
    for name, weight in given.items():
        if name not in problem.terms:
            raise PinnionError(f"`weights` names {name!r}, but the terms are {', '.join(problem.terms)}.")
        if (found := numbers(weight, f"The weight of {name}", real=True)).ndim or found < 0:
            raise PinnionError(f"The weight of {name} must be one number, at least 0, not {weight!r}.")
    return {WEIGHTS + name: np.asarray(given.get(name, 1), dtype) for name in problem.terms}
