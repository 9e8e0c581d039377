"""Users' names in generated source, and finding the C compiler."""

import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinnion import export
from pinnion.export._targets import toolchain
from pinnion.export._targets.identifiers import Scope, c_string, comment, fortran_module, prefix
from pinnion.runtime import PinnionError

AWKWARD = ["", "int", "X", "x", "2m", "a__b", "_", "θ", "温度", 'a"\\b', "*/ x /*", "a\nb", "??/", "%s", "é1", "a" * 99]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(AWKWARD)))
def test_identifiers_are_valid_and_distinct(names):
    scope = Scope(["N"])
    identifiers = [identifier for _, identifier in scope.add_all(names)]
    assert len({"n", "int", *identifiers}) == len(names) + 2
    for identifier in [*identifiers, *map(prefix, names)]:
        assert re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", identifier)
        assert len(identifier) <= 34


@pytest.mark.parametrize(
    ("name", "expected"),
    [("closure", "closure"), ("Eddy-stress.v2", "Eddy_stress_v2"), ("m", "m_net"), ("3d", "net_3d"), ("θv", "theta_v")],
)
def test_a_name_changes_as_little_as_it_can(name, expected):
    assert prefix(name) == expected


@pytest.mark.slow
def test_an_artifact_named_c_size_keeps_its_c_names_and_has_a_fortran_module(build, require):
    native = build(export.inference(lambda x: x + 1, {"x": export.rows()}), "c_size", ["native"]) / "native"
    assert "c_size_open(" in (native / "c_size.h").read_text()
    (native / "main.f90").write_text("use iso_c_binding\nuse c_size_net\ntype(c_size_net_t) n\ncall n%open()\nend\n")
    subprocess.check_call([require("gfortran"), "c_size.f90", "main.f90", "libc_size.a"], cwd=native)


@pytest.mark.parametrize(
    ("names", "expected"), [("T t q", "t_1 t_2 q"), ("y y", "y y_2"), ("T t t_2", "t_1 t_2_1 t_2_2"), ("T", "t")]
)
def test_no_keyword_argument_reads_as_another_input(names, expected):
    assert [keyword for _, keyword in Scope().add_all(names.split())] == expected.split()


def test_no_artifact_takes_a_name_from_iso_c_binding(tmp_path, require):
    (tmp_path / "main.f90").write_text("use iso_c_binding\nend\n")
    listing = subprocess.check_output([require("gfortran"), "-fdump-fortran-original", "main.f90"], cwd=tmp_path)
    names = set(re.findall(r"symtree: '(c_\w+)'", listing.decode()))
    assert {"c_long", "c_funptr"} < names
    for name in names | {name.removesuffix("_t") for name in names}:
        assert fortran_module(prefix(name)) == f"{name}_net"


def test_strings_and_comments_stay_text(tmp_path, require):
    require("cc")
    lines = "".join(f"/* {comment(name)} */ // {comment(name)}\nputs({c_string(name)});\n" for name in AWKWARD)
    (tmp_path / "main.c").write_text(f"#include <stdio.h>\nint main(void) {{\n{lines}}}\n")
    toolchain.run([*toolchain.compiler(), "-std=c99", "-Wall", "-Werror", "main.c"], tmp_path)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == "".join(f"{name}\n" for name in AWKWARD)


def test_cc_may_have_options(monkeypatch, require):
    require("cc")
    monkeypatch.setenv("CC", "cc -DNAME='a b'")
    assert toolchain.compiler()[1:] == ["-DNAME=a b"]


@pytest.mark.parametrize(("setting", "cause"), [("", "none was found"), ("no-such-cc -O", "CC=no-such-cc -O names no")])
def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path, setting, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", setting)
    with pytest.raises(PinnionError, match=f"{cause}.*apt install gcc"):
        toolchain.compiler()


def test_a_failed_compile_shows_the_compilers_words(tmp_path, require):
    require("cc")
    with pytest.raises(PinnionError, match=r"(?s)failed with status 1.*absent\.c"):
        toolchain.run([*toolchain.compiler(), "absent.c"], tmp_path)
