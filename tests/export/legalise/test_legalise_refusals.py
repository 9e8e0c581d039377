"""What cannot be compiled is refused at export: by name, with the user's line and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from pinnion import export
from pinnion.export import _legalise
from pinnion.runtime import PinnionError

CASES = {
    "eigh.*power iteration": lambda x: jnp.linalg.eigh(x)[0],
    "eig .*outside": lambda x: jnp.linalg.eigvals(x).real,
    "svd.*cho_solve": lambda x: jnp.linalg.pinv(x),
    "qr .*cho_solve": lambda x: jnp.linalg.qr(x)[1],
    "pure_callback.*no Python": lambda x: jax.pure_callback(np.sin, x, x),
    "io_callback.*no Python": lambda x: io_callback(np.sin, x, x),
    r"jax\.debug\..*no Python": lambda x: (jax.debug.print("{}", x), x)[1],
    "tridiagonal_solve.*Thomas": lambda x: lax.linalg.tridiagonal_solve(x[0], x[1], x[2], x),
    "asin of complex numbers.*real and imaginary": lambda x: jnp.arcsin(1j * x).real,
    "rbg.*threefry2x32": lambda x: x + jax.random.uniform(jax.random.key(0, impl="rbg")),
    "eigh.*outside": lambda x: lax.map(jax.jit(jax.grad(lambda a: jnp.linalg.eigvalsh(a)[0])), x[None]),
}


@pytest.mark.parametrize("message", CASES)
def test_the_refusal_names_the_operation_the_line_and_a_remedy(message, tmp_path):
    function = CASES[message]
    with pytest.raises(PinnionError, match=message) as caught:
        export.build(export.inference(function, {"x": export.fixed(6, 6)}), tmp_path / "net")
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert not (tmp_path / "net").exists()


def test_what_no_result_needs_is_not_refused():
    jaxpr = jax.make_jaxpr(lambda x: (jnp.linalg.eigh(x), x + 1)[1])(np.eye(3, dtype=np.float32))
    assert "stablehlo.add" in _legalise.lower(jaxpr)
