"""A problem's terms, linearised about a trained network.

This is JAX on the host's CPU and shares no compiled code with training, so the estimate also checks the compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from pinnion.export.program.jaxprs import quickly
from pinnion.runtime.format.slots import OPTIMIZER, TRAINING, is_under
from pinnion.train._networks.ansatz import PARAMETERS, RESIDUAL_SCALES, Ansatz
from pinnion.train._problems.regions import FunctionRegion, JetRegion, Region

from .bases import Basis, Waves

State = Mapping[str, np.ndarray]

_SCANNED = 2**13  # points in one call


class Rows(NamedTuple):
    """A region's residuals, point after point, and how they change with the error.

    The error is the coefficients of a basis for each output, in units of its amplitude, and then the unknowns.
    """

    residuals: np.ndarray
    matrix: Any  # dense for `Waves`, and otherwise sparse


class Linearised:
    def __init__(self, ansatz: Ansatz, held: Sequence[JetRegion]) -> None:
        self.ansatz, system = ansatz, ansatz.system
        self.values = system.values()
        regions = [r for r in (*system.regions, *held, self.values) if isinstance(r, JetRegion)]
        self._operators = sorted({operator for region in regions for operator in region.operators})
        self.order = max(region.order for region in regions)
        self.unknowns = sum(value.size * (1 + np.iscomplexobj(value)) for value in system.unknowns.values())
        self._chunk = 128 if len(system.box) == 1 else 512
        self._jets = self._compiled(self._trace_jets)
        self._slopes = functools.cache(lambda region: self._compiled(functools.partial(self._trace_slopes, region)))
        self._frozen = functools.cache(
            lambda region: self._compiled(functools.partial(self._trace_frozen, region), _SCANNED)
        )
        self._on_waves = functools.cache(lambda region: self._compiled(functools.partial(self._trace_waves, region)))

    def rows(self, state: State, region: Region, basis: Basis, x: np.ndarray, data: State | None = None) -> Rows:
        """Any of its `data` that is left out is zero. Integrals take more nodes than in training."""
        amplitude = self.ansatz.at(state).scales.amplitude
        if isinstance(region, FunctionRegion):
            assert isinstance(basis, Waves)
            found, of_waves, of_unknowns = self._on_waves(region)(
                (self._read(state), basis.frequencies, basis.phases), (x, data or {})
            )
            parts = [(of_waves * amplitude[:, None]).reshape(found.size, -1), of_unknowns.reshape(found.size, -1)]
            return Rows(found.ravel().astype(float), np.hstack(parts).astype(float))
        assert isinstance(region, JetRegion)
        region, matrix = region.finer or region, None
        found, of_jets, of_unknowns = self.slopes(state, region, x, data)
        for place, slopes in zip(region.places(x), of_jets * amplitude, strict=True):
            columns, values = basis.at(place, region.operators)
            residual, output = np.nonzero(slopes.any((0, 1)))
            entries = np.einsum("onp,onl->npl", slopes[:, :, residual, output], values)
            if isinstance(basis, Waves):
                block = np.zeros((*slopes.shape[1:], basis.size))
                block[:, residual, output] = entries
                block = block.reshape(found.size, -1)
            else:
                counts = np.tile(np.bincount(residual, minlength=region.width), len(x)) * columns.shape[1]
                places = (output[:, None] * basis.size + columns[:, None]).ravel(), np.append(0, counts.cumsum())
                block = sparse.csr_array((entries.ravel(), *places), (found.size, len(amplitude) * basis.size))
            matrix = block if matrix is None else matrix + block
        if self.unknowns:
            parts = [matrix, of_unknowns.reshape(found.size, -1)]
            matrix = np.hstack(parts) if isinstance(basis, Waves) else sparse.hstack(parts, "csr")
        return Rows(found.ravel().astype(float), matrix)

    def slopes(self, state: State, region: JetRegion, x: np.ndarray, data: State | None = None) -> tuple[Any, ...]:
        """The residuals (points, width); and their derivatives, by the jets and by the unknowns.

        Those are (places, operators, points, width, outputs) and (points, width, unknowns).
        """
        state, wanted = self._read(state), [self._operators.index(operator) for operator in region.operators]
        jets = self._jets(state, np.concatenate(region.places(x)))[:, wanted]
        jets = np.stack(np.split(jets, region.place_count), 1)
        data = {**{key: np.zeros((len(x), *rows.shape[1:])) for key, rows in region.data.items()}, **(data or {})}
        found, of_jets, of_unknowns = self._slopes(region)(state, (x, jets, data))
        return found, of_jets.transpose(2, 3, 0, 1, 4).astype(float), of_unknowns

    def outputs(self, state: State, x: np.ndarray) -> np.ndarray:
        """The real outputs, (points, outputs)."""
        return self._jets(self._read(state), x)[:, self._operators.index(self.values.operators[0])].astype(float)

    def frozen(self, state: State, region: JetRegion, x: np.ndarray) -> np.ndarray:
        """A mixture of the residuals, with the fields held still. Only sources and coefficients make that vary."""
        untrained = {name: array for name, array in self.ansatz.state.items() if not name.startswith(PARAMETERS)}
        state = {**self._read(state), **untrained}
        somewhere = region.uniform(np.random.default_rng(0), region.place_count)
        jets = self._jets(state, somewhere)[:, [self._operators.index(operator) for operator in region.operators]]
        return self._frozen(region)((state, jets), x)

    def _compiled(self, fn: Callable[..., Any], chunk: int = 0) -> Callable[[Any, Any], Any]:
        """For any number of rows in the second argument."""
        compiled, chunk = quickly(fn), chunk or self._chunk

        def call(fixed: Any, rows: Any) -> Any:
            n = len(jax.tree.leaves(rows)[0])
            with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
                fixed, rows = jax.device_put(fixed), jax.tree.map(self.ansatz.cast, rows)
                chunks = np.minimum(np.arange(n + -n % chunk), n - 1).reshape(-1, chunk)
                found = [compiled(fixed, jax.tree.map(lambda leaf, at=at: leaf[at], rows)) for at in chunks]
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:n], *found)

        return call

    def _trace_jets(self, state: Any, x: jax.Array) -> jax.Array:
        ansatz = self.ansatz.at(state)
        jets = ansatz.unscale(x, ansatz.network.jets(ansatz.weights(state), x, self._operators))
        return jnp.stack([jets[operator] for operator in self._operators], 1)

    def _constants(self, state: Any, nudge: jax.Array) -> Any:
        """`nudge` is added to the unknowns' real numbers."""
        constants = dict(self.ansatz.constants(state, self.ansatz.variables(state)))
        for name, value in self.ansatz.system.unknowns.items():
            own, nudge = jnp.split(nudge, [value.size * (1 + np.iscomplexobj(value))])
            own = jax.lax.complex(own[0::2], own[1::2]) if np.iscomplexobj(value) else own
            constants[name] = constants[name] + own.reshape(value.shape)
        return constants

    def _residual(self, region: JetRegion, state: Any, jets: jax.Array, nudge: jax.Array, x: Any, data: Any) -> Any:
        by_site = [dict(zip(region.operators, jnp.moveaxis(site, -2, 0), strict=True)) for site in region.by_site(jets)]
        parts = region.residual(jnp, x, by_site, self._constants(state, nudge), data)
        return jnp.concatenate([jnp.ravel(part) for part in parts]).astype(x.dtype)

    def _trace_frozen(self, region: JetRegion, fixed: Any, x: jax.Array) -> jax.Array:
        nudge, data = jnp.zeros(self.unknowns, x.dtype), {key: 0 * rows[0] for key, rows in region.data.items()}
        state, jets = fixed
        shares = (
            np.random.default_rng(0).uniform(1, 2, region.width) / self.ansatz.at(state).scales.residuals[region.name]
        )
        return jax.vmap(lambda x: self._residual(region, state, jets, nudge, x, data))(x) @ self.ansatz.cast(shares)

    def _trace_slopes(self, region: JetRegion, state: Any, rows: Any) -> Any:
        def residual(jets: jax.Array, nudge: jax.Array, x: jax.Array, data: Any) -> Any:
            return (self._residual(region, state, jets, nudge, x, data),) * 2

        def at_point(x: jax.Array, jets: jax.Array, data: Any) -> Any:
            slopes, found = jax.jacrev(residual, (0, 1), has_aux=True)(jets, jnp.zeros(self.unknowns, x.dtype), x, data)
            return found, *slopes

        return jax.vmap(at_point)(*rows)

    def _trace_waves(self, region: FunctionRegion, fixed: Any, rows: Any) -> Any:
        state, frequencies, phases = fixed
        ansatz = self.ansatz.at(state)

        def residual(coefficients: jax.Array, nudge: jax.Array, x: jax.Array, data: Any) -> Any:
            def waves(at: jax.Array) -> jax.Array:
                return coefficients @ jnp.sin(frequencies @ at + phases).astype(x.dtype)

            def outputs(at: jax.Array) -> jax.Array:
                return ansatz.outputs(ansatz.weights(state), at[None])[0] + ansatz.system.at_own_axes(waves, at)

            return (region.residual(outputs, x, self._constants(state, nudge), data).astype(x.dtype),) * 2

        def at_point(x: jax.Array, data: Any) -> Any:
            zeros = jnp.zeros((ansatz.system.outputs, len(phases)), x.dtype), jnp.zeros(self.unknowns, x.dtype)
            slopes, found = jax.jacrev(residual, (0, 1), has_aux=True)(*zeros, x, data)
            return found, *slopes

        return jax.vmap(at_point)(*rows)

    def _read(self, state: State) -> State:
        """What the residuals depend on."""
        unused = TRAINING, OPTIMIZER
        kept = {k: v for k, v in state.items() if k.startswith(RESIDUAL_SCALES) or not is_under(k, unused)}
        return kept | self.ansatz.hidden
