"""The files of the inline target: which compilers take them, and what the build refuses."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import export
from pinnion.export._targets.inline import _maths
from pinnion.runtime import PinnionError
from support.inline_hosts import STRICT, call, inline_only, run

WEIGHTS = np.random.default_rng(0).normal(size=(3, 40)).astype("float32")


def varied(weights, x):
    """Has a table of constants, loops, an array on the stack, and calls to the maths library."""
    return jnp.sin(jnp.tanh(x @ weights)) @ WEIGHTS.T + jnp.sqrt(1 + x * x)


@pytest.fixture(scope="module")
def inline(build):
    program = export.inference(varied, {"x": export.rows(3)}, variables=WEIGHTS, derivatives=True)
    return inline_only(build, program, "varied") / "inline"


def test_two_units_of_c_and_cpp_link(inline, require, tmp_path):
    (tmp_path / "a.c").write_text('#include "varied_inline.h"\n#include "varied_inline.h"\nint unused;\n')
    (tmp_path / "b.cpp").write_text(
        '#include "varied_inline.h"\n#include <cstdio>\n'
        'int main() { float x[3] = {1, 2, 3}, y[3]; varied_eval(varied_weights, x, y); printf("%.9g", y[2]); }\n'
    )
    run(require("gcc"), "-std=c99", *STRICT, f"-I{inline}", "-c", "a.c", cwd=tmp_path)
    run(require("g++"), "-std=c++11", *STRICT, f"-I{inline}", "b.cpp", "a.o", cwd=tmp_path)
    assert float(run(tmp_path / "a.out")) == pytest.approx(float(varied(WEIGHTS, np.float32([1, 2, 3]))[2]), rel=1e-5)


OFFLOAD = {
    "c": """
        #include <stdio.h>
        #include "varied_inline.h"
        int main(void) {
          float x[24], y[24];
          const float *w = varied_weights;
          for (int i = 0; i < 24; ++i) x[i] = i * 0.125f;
          #pragma omp target teams distribute parallel for map(to: x, w[:VARIED_INLINE_WEIGHT_COUNT]) map(from: y)
          #pragma acc parallel loop copyin(x, w[:VARIED_INLINE_WEIGHT_COUNT]) copyout(y)
          for (int i = 0; i < 8; ++i) varied_eval(w, x + 3 * i, y + 3 * i);
          for (int i = 0; i < 24; ++i) printf("%.9g ", y[i]);
        }
    """,
    "f90": """
        include 'varied_inline.f90'
        program main
          use varied_inline
          real :: x(3, 8), y(3, 8)
          x = reshape([(i * 0.125, i = 0, 23)], shape(x))
          !$omp target teams distribute parallel do map(to: x, varied_weights) map(from: y)
          !$acc parallel loop copyin(x, varied_weights) copyout(y)
          do i = 1, 8
            call varied_eval(varied_weights, x(:, i), y(:, i))
          end do
          print *, y
        end program
    """,
}


@pytest.mark.parametrize("flag", ["-fopenmp", "-fopenacc"])
@pytest.mark.parametrize(("compiler", "suffix"), [("gcc", "c"), ("gfortran", "f90")])
def test_offload_directives_on_the_host(inline, compiler, suffix, flag, require, tmp_path):
    (tmp_path / f"main.{suffix}").write_text(OFFLOAD[suffix])
    run(require(compiler), flag, "-foffload=disable", f"-I{inline}", f"main.{suffix}", "-lm", cwd=tmp_path)
    expected = varied(WEIGHTS, np.arange(24, dtype="float32").reshape(8, 3) / 8)
    np.testing.assert_allclose(np.float32(run(tmp_path / "a.out").split()), expected.ravel(), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["nvcc", "-arch=sm_80", "-Werror=all-warnings", "-cubin"],
        ["hipcc", "--offload-arch=gfx90a", "-Wall", "-Werror", "-Wno-unused-command-line-argument", "--genco"],
    ],
    ids=["cuda", "hip"],
)
def test_gpu_compilers_take_it(inline, command, require, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    (tmp_path / "kernel.cu").write_text(
        '#include "varied_inline.h"\n__global__ void kernel(const float *w, const float *x, float *y) {\n'
        "  varied_eval(w, x, y);\n  varied_eval_jacobian(w, x, y + 3);\n}\n"
    )
    run(require(command[0]), *command[1:], f"-I{inline}", "kernel.cu", "-o", "kernel.bin", cwd=tmp_path)
    assert b"kernel" in (tmp_path / "kernel.bin").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-fopenmp", "-fopenacc"])
@pytest.mark.parametrize(("compiler", "suffix"), [("gcc", "c"), ("gfortran", "f90")])
def test_offload_directives_link_for_a_gpu(inline, compiler, suffix, flag, require, tmp_path):
    """The link fails if the GPU's code needs a function or a table that was not marked for it."""
    version = run(require(compiler), "-dumpversion").strip()
    require(f"{run(compiler, '-dumpmachine').strip()}-accel-nvptx-none-gcc-{version}")
    (tmp_path / f"main.{suffix}").write_text(OFFLOAD[suffix])
    offload = ["-foffload=nvptx-none", "-foffload-options=-lm -misa=sm_80", "-fcf-protection=none"]
    run(compiler, "-O2", flag, *offload, f"-I{inline}", f"main.{suffix}", "-lm", cwd=tmp_path)
    assert b".target sm_80" in (tmp_path / "a.out").read_bytes()


def test_any_names_are_safe(build, require):
    require("gcc"), require("gfortran")
    names = ["weights", "t1", "int", "sp", "X", "x", "sinf", "θ", "a1", "table1"]
    variables = {"*/ & \\": np.float32([2])}

    def model(variables, *inputs):
        return {
            "x": jnp.sin(jnp.stack(inputs, 1) @ np.arange(10, dtype="float32")),
            "min": inputs[0] * variables["*/ & \\"],
        }

    program = export.inference(model, dict.fromkeys(names, export.rows()), variables=variables)
    artifact, inputs = inline_only(build, program, "2nd model.v1"), np.random.default_rng(0).random((10, 4), "float32")
    for host in ("c", "fortran"):
        for name, result in call(host, artifact, *inputs).items():
            np.testing.assert_allclose(result, model(variables, *inputs)[name], atol=1e-5)


def _until_small(x):
    return jax.vmap(lambda x: jax.lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x))(x)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (_until_small, "a 'while' loop whose length is not fixed"),
        (lambda x: x.astype("float16").astype("float32"), "the type float16"),
        (lambda x: jax.lax.population_count(x.astype("int32")), "the operation 'popcnt'"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(model, named, tmp_path):
    with pytest.raises(PinnionError, match=f"{re.escape(named)}.*'native'"):
        export.build(export.inference(model, {"x": export.rows(4)}), tmp_path / "net", targets=["inline"])
    assert not list(tmp_path.iterdir())


def test_a_row_that_needs_too_much_stack_is_refused(build):
    wide = np.ones((1, 20_000), "float32")
    program = export.inference(lambda w, x: jnp.tanh(x @ w) @ w.T, {"x": export.rows(1)}, variables=wide)
    with pytest.raises(PinnionError, match=r"needs 79 KiB of stack.*'native'"):
        inline_only(build, program, "wide")


def test_layers_share_their_stack(build):
    def deep(w, x):
        for _ in range(10):
            x = jnp.tanh(x @ w)
        return x

    program = export.inference(deep, {"x": export.rows(64)}, variables=np.eye(64, dtype="float32"))
    assert (
        f"about {2 * 64 * 4} bytes of stack"
        in (inline_only(build, program, "deep") / "inline/deep_inline.h").read_text()
    )


@pytest.fixture
def tanh():
    return export.inference(jnp.tanh, {"x": export.rows(2)})


def test_the_build_catches_a_wrong_header(tanh, build, require, monkeypatch):
    require("gcc")
    monkeypatch.setattr(_maths, "_TANH_P", (1.001, *_maths._TANH_P[1:]))
    with pytest.raises(PinnionError, match="header disagrees with JAX: 'y' of 'predict'"):
        inline_only(build, tanh, "net")


def test_with_no_compiler_the_header_is_written_with_a_warning(tanh, build, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.warns(UserWarning, match="No C compiler"):
        assert (inline_only(build, tanh, "net") / "inline/net_inline.h").is_file()
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(PinnionError, match="CC=no-such-cc"):
        inline_only(build, tanh, "net")


def test_fixed_inputs_are_passed_whole(build, require, tmp_path):
    model = lambda u, dt: u + dt * jnp.roll(u, 1)  # noqa: E731
    inline = (
        inline_only(build, export.inference(model, {"u": export.fixed(3), "dt": export.fixed()}), "step") / "inline"
    )
    (tmp_path / "main.c").write_text(
        '#include "step_inline.h"\n#include <stdio.h>\nint main(void) { float u[] = {1, 2, 4}, dt = 0.5f, y[3];\n'
        'step_eval(step_weights, u, &dt, y); printf("%g %g %g", y[0], y[1], y[2]); }\n'
    )
    run(require("gcc"), *STRICT, f"-I{inline}", "main.c", cwd=tmp_path)
    assert run(tmp_path / "a.out") == "3 2.5 5"


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_one_program_uses_both_inline_and_native(build, require, tmp_path):
    program = export.inference(varied, {"x": export.rows(3)}, variables=WEIGHTS, derivatives=True)
    artifact = export.rebuild(build(program, "both", ["native"]), ["inline"])
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "both.h"
        #include "both_inline.h"
        int main(void) {
          float x[3] = {1, 2, 3}, a[3], b[3];
          both_t *net;
          if (both_open(&net) || both_predict(net, 1, x, a)) return 1;
          both_eval(both_weights, x, b);
          printf("%.9g %.9g", a[0], b[0]);
        }
    """)
    (tmp_path / "main.f90").write_text("""
        use both
        use both_inline
        type(both_t) :: net
        real :: x(3, 1) = reshape([1, 2, 3], [3, 1]), a(3, 1), b(3)
        call net%open()
        call net%predict(x, a)
        call both_eval(both_weights, x, b)
        print *, a(1, 1), b(1)
        end
    """)
    native, inline = artifact / "native", artifact / "inline"
    for command in (
        [require("gcc"), *STRICT, f"-I{native}", f"-I{inline}", "main.c"],
        [require("gfortran"), native / "both.f90", inline / "both_inline.f90", "main.f90"],
    ):
        run(*command, native / "libboth.a", "-lm", "-pthread", cwd=tmp_path)
        np.testing.assert_allclose(
            np.float32(run(tmp_path / "a.out").split()), varied(WEIGHTS, np.float32([1, 2, 3]))[0], 1e-5
        )
