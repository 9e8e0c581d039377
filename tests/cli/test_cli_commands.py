"""Each command but `train`, as a user meets it."""

import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.io

from pinnion import export, runtime
from support import small_programs
from support.commands import PINNION, finished, pinnion, refusal, run, started

COMMANDS = ["export", "solve", "train", "predict", "inspect", "verify", "plot", "rebuild", "devices"]
SCRIPT = """\
from pinnion import export

def model(x):
    return x[:, 0] - 2 * x[:, 1]

program = export.inference(model, {"x": export.rows(2)})
"""
FIXED_STEP = """\
import optax
from flax import nnx
from pinnion import export

def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()

model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
program = export.training(model, loss, optax.sgd(0.1), {"x": export.fixed(2, 2)}, {"y": export.fixed(2, 1)})
"""
# Runs the command as if the packages in its first argument were not installed.
WITHOUT = """\
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
from pinnion.cli import main
sys.exit(main())
"""
HEAVY = "jax,jaxlib,flax,optax,sympy,scipy,jinja2,iree.compiler,matplotlib,mpi4py"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())


@pytest.fixture(scope="module")
def difference(build):
    return small_programs.built(build, "difference")


@pytest.fixture(scope="module")
def several(build):
    def model(speed, count):
        return {"both": speed * count[:, None], "wave": speed[:, 0] + 1j * count}

    inputs = {"speed": export.rows(2), "count": export.rows(dtype="int32")}
    return build(export.inference(model, inputs), "several", ["cpu:host"])


@pytest.fixture(scope="module")
def supervised(build):
    return small_programs.built(build, "supervised")


def test_every_command_has_help():
    assert all(f"    {command} " in pinnion("--help").out for command in COMMANDS)
    for command in COMMANDS:
        assert f"usage: pinnion {command}" in pinnion(command, "--help").out
    assert "COMMAND" in pinnion(code=2).err
    assert pinnion("--version").out.startswith("pinnion 0.")


@pytest.mark.parametrize("option", ["--steps=-1", "--steps=1.5", "--threads=0", "--seconds=nan", "--batch-size=0"])
def test_a_senseless_number_is_refused(option):
    assert f"argument {option.partition('=')[0]}" in pinnion("train", "anything", option, code=2).err


@pytest.mark.slow
def test_export_shows_progress_before_it_imports_jax_and_in_plain_lines():
    Path("model.py").write_text(SCRIPT)
    with started(sys.executable, "-X", "importtime", *PINNION[1:], "export", "model.py", "--target", "cpu:host") as job:
        log = finished(job).err
    assert log.index("importing model.py") < log.index(" jax")
    assert "\r" not in log and "\x1b" not in log
    Path("in.csv").write_text("5,1\n")
    assert pinnion("predict", "artifacts/model", "in.csv").out == "y\n3.0\n"


@pytest.mark.parametrize(
    ("script", "name", "expected"),
    [
        ("x = 1\ny = 1 / (x - 1)\n", "", ['model.py", line 2', "y = 1 / (x - 1)", "ZeroDivisionError"]),
        ("def f(:\n", "", ['model.py", line 1', "SyntaxError"]),
        ("import no_such_package\n", "", ['model.py", line 1', "no_such_package"]),
        (SCRIPT.replace("x[:, 1]", "x.missing"), "", ["model.py:4", "x.missing"]),
        (SCRIPT, ":programme", ["defines no 'programme'", "model.py:program?"]),
        (SCRIPT, ":model", ["is a function, not a program"]),
        ("raise SystemExit(0)\n", "", ["exits when imported"]),
    ],
    ids=["running", "syntax", "import", "tracing", "name", "kind", "exit"],
)
def test_a_mistake_in_a_script_shows_its_line(script, name, expected):
    Path("model.py").write_text(script)
    message = refusal("export", f"model.py{name}", "--target", "cpu:host")
    assert all(part in message for part in expected), message
    assert "site-packages" not in message
    assert not Path("artifacts/model").exists()


def test_export_names_what_it_cannot_find():
    Path("model.py").write_text(SCRIPT)
    assert "no file absent.py" in refusal("export", "absent.py:program")
    assert "no file or module 'absent'" in refusal("export", "absent:program")
    assert "tpu" in refusal("export", "model.py", "--target", "tpu")
    assert "Traceback" in pinnion("export", "absent.py", "--traceback", code=1).err


@pytest.mark.parametrize("command", ["train", "inspect", "verify", "plot", "rebuild"])
def test_a_folder_that_is_no_artifact_is_refused_and_untouched(command):
    assert "is not an artifact" in refusal(command, ".")
    assert not list(Path().iterdir())


def test_commands_that_run_an_artifact_need_only_the_runtime(supervised):
    shutil.copytree(supervised, "net")
    np.savez("data.npz", **small_programs.samples(8))
    for command in [
        "devices",
        "inspect net",
        "verify net",
        "train net --data data.npz --steps 2",
        "predict net data.npz",
    ]:
        assert run(sys.executable, "-c", WITHOUT, HEAVY, *command.split()).out


@pytest.mark.parametrize(
    ("missing", "command", "remedy"),
    [
        (HEAVY, "export model.py", "pip install ."),
        (HEAVY, "rebuild net", "pip install ."),
        (HEAVY, "plot net", "pip install matplotlib"),
        (HEAVY, "train net --mpi", "pip install mpi4py"),
        ("bs4", "predict net model.py", "pip install beautifulsoup4"),
        ("netCDF4", "predict net data.nc", "pip install netCDF4"),
        ("safetensors", "devices", "pip install numpy safetensors"),
    ],
)
def test_a_missing_package_says_what_to_install(supervised, missing, command, remedy):
    Path("net").symlink_to(supervised)
    Path("model.py").write_text(SCRIPT)
    scipy.io.netcdf_file("data.nc", "w").close()
    message = run(sys.executable, "-c", WITHOUT, missing, *command.split(), code=1).err
    assert remedy in message and "Traceback" not in message


def test_the_choice_of_gpu_kernels_is_kept_and_shown():
    Path("double.py").write_text(
        "from pinnion import export\nprogram = export.inference(lambda x: 2 * x, {'x': export.fixed(4)})"
    )
    pinnion("export", "double.py", "-o", "net", "--target", "cuda:sm_80", "--kernels", "iree")
    pinnion("rebuild", "net")
    assert "cuda:sm_80 every function  left to IREE: IREE's kernels were asked for" in pinnion("inspect", "net").out
    pinnion("rebuild", "net", "--kernels", "pinnion")
    assert json.loads(pinnion("inspect", "net", "--json").out)["kernels"] == {"cuda:sm_80": {"predict": "all"}}


def test_examples_from_a_file_become_the_check_vectors():
    Path("net.py").write_text(SCRIPT.replace("x[:, 0] - 2 * x[:, 1]", "(1 - (x[:, 0] - 4321) ** 2) ** 0.5 + x[:, 1]"))
    Path("rows.csv").write_text("site,p,t\na,4321.5,280\nb,4320.75,290\n")
    pinnion("export", "net.py", "-o", "net", "--target", "cpu:host", "--examples", "rows.csv", "--columns", "p,t")
    kept = safetensors.numpy.load_file("net/checks.safetensors").values()
    assert any(array.shape[1:] == (2,) and {*map(tuple, array)} == {(4321.5, 280), (4320.75, 290)} for array in kept)
    assert "--examples" in refusal("export", "net.py", "-o", "net", "--columns", "p,t")


def test_examples_for_a_step_of_fixed_size_are_any_file_that_trains_it():
    Path("net.py").write_text(FIXED_STEP)
    np.savez("data.npz", **small_programs.samples(3))
    pinnion("export", "net.py", "-o", "net", "--target", "cpu:host", "--examples", "data.npz")
    kept = safetensors.numpy.load_file("net/checks.safetensors").values()
    rows = {*map(tuple, small_programs.samples(3)["x"])}
    assert any(array.shape == (2, 2) and {*map(tuple, array)} <= rows for array in kept)


def test_inspect_verify_devices_and_plot(supervised, device):
    shutil.copytree(supervised, "net")
    np.savez("data.npz", **small_programs.samples(8))
    pinnion("train", "net", "--data", "data.npz", "--steps", 3)
    text = pinnion("inspect", "net").out
    assert all(part in text for part in ["x: float32[n, 2]", "17 weights", "3 steps", "cpu:"]), text
    facts = json.loads(pinnion("inspect", "net", "--json").out)
    assert (facts["steps"], facts["weights"], list(facts["losses"])) == (3, 17, ["loss"])
    assert "agree with JAX on cpu" in pinnion("verify", "net").out
    assert "rebuild net --target hip" in refusal("verify", "net", "--device", "hip")
    assert device.partition(":")[0] in pinnion("devices").out
    pinnion("plot", "net")
    assert Path("net.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("5 1\n0.5 2\n", ""),
        ("X1;x0\n1;5\n2;0,5\n", ""),
        ("id,x[2],x[1]\n7,1,5\n8,2,0.5\n", ""),
        (",f_10,f_9\n0,1,5\n1,2,0.5\n", ""),
        ("lat,id,lon\n1,a,5\n2,b,0.5\n", "--columns LON,lat"),
        ("9 5 1\n9 0.5 2\n", "--columns 2-3"),
    ],
)
def test_predict_finds_the_columns(difference, text, options):
    Path("in.txt").write_text(text)
    assert pinnion("predict", difference, "in.txt", *options.split()).out == "y\n3.0\n-3.5\n"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("lat,lon\n1,5\n", "", "--columns lat,lon"),
        ("x0,x1,x2\n1,5,7\n", "", "--columns"),
        ("y0,y1\n1,5\n", "", "has 'y0', 'y1', but the model takes 'x0', 'x1'"),
        ("# y0 y1\n1,5\n", "", "line 1 has 'y0', 'y1', which are the model's outputs"),
        ("x1,x2,x3\n1,5,7\n", "", "--columns"),
        ("x0,x2\n1,5\n", "", "has 'x0', 'x2', but the model takes 'x0', 'x1'"),
        ("1 2 3\n", "", "has 3 column(s), but the model takes 2"),
        ("1 2 3\n", "--columns 3-4", "are 1 to 3"),
        ("1 2\n", "--columns a,b", "names no columns"),
        ("1 2\n1 x\n", "", "line 2, column 2"),
        ("1 2\n1 1e60\n", "", "row 2, which float32 cannot hold"),
        ("1 2j\n", "", "is complex"),
        ("1 2\n", "-o in.txt", "would be lost"),
        ("1 2\n", "-o out.xlsx", "Cannot tell what to write"),
        ("1 2\n", "-o absent/out.csv", "Cannot write"),
    ],
)
def test_predict_does_not_guess(difference, text, options, expected):
    Path("in.txt").write_text(text)
    assert expected in refusal("predict", difference, "in.txt", *options.split())
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("in.txt", text)]


def test_predict_writes_the_same_bits_in_every_format(difference):
    x = small_programs.samples(300)["x"]
    np.save("in.npy", np.asfortranarray(x))
    readers = {
        "y.npy": np.load,
        "y.npz": lambda path: np.load(path)["y"],
        "y.h5": lambda path: h5py.File(path)["y"][:],
        "y.nc": lambda path: runtime.read_table(path)["y"],
        "y.CSV": lambda path: np.loadtxt(path, np.float32, skiprows=1),
        "y.txt": lambda path: np.loadtxt(path, np.float32),
    }
    for name, read in readers.items():
        pinnion("predict", difference, "in.npy", "-o", name)
        np.testing.assert_array_equal(read(name), x[:, 0] - 2 * x[:, 1], strict=True)
    np.save("in.npy", x.T)
    assert "has shape (2, 300), but the model takes float32[n, 2]" in refusal("predict", difference, "in.npy")


def test_predict_takes_a_lone_array_unless_its_name_says_otherwise(difference):
    for name in ("x", "features"):
        np.savez("in.npz", **{name: [[5, 1]]})
        assert pinnion("predict", difference, "in.npz").out == "y\n3.0\n"
    np.savez("in.npz", y=[[5, 1]])
    assert "has 'y', but the model takes" in refusal("predict", difference, "in.npz")


def test_predict_does_not_pair_the_axes_of_a_grid(difference):
    with scipy.io.netcdf_file("grid.nc", "w") as file:
        for name in ("x0", "x1"):
            file.createDimension(name, 2)
            file.createVariable(name, "f8", [name])[:] = [1, 2]
    assert "along (x0) and (x1), which make no rows" in refusal("predict", difference, "grid.nc")


def test_predict_warns_of_a_skipped_row(difference):
    Path("in.csv").write_text("x0,x1\n,\n5,1\n")
    assert pinnion("predict", difference, "in.csv").err.startswith("pinnion: warning: in.csv, line 2 is skipped")


def test_a_name_in_a_header_is_never_a_formula(build):
    np.save("in.npy", [2.0])
    net = build(export.inference(lambda x: {"=1+1": x}, {"x": export.rows()}), targets=["cpu:host"])
    assert pinnion("predict", net, "in.npy").out == "'=1+1\n2.0\n"
    assert "NetCDF cannot hold the output '=1+1'" in refusal("predict", net, "in.npy", "-o", "out.nc")


def test_predict_with_several_inputs_and_outputs(several):
    expected = "both0,both1,wave_re,wave_im\n1.5,6.0,0.5,3.0\n"
    Path("in.csv").write_text("Count,speed1,speed0\n3,2,0.5\n")
    np.savez("in.npz", count=[3], speed=[[0.5, 2]])
    assert pinnion("predict", several, "in.csv").out == pinnion("predict", several, "in.npz").out == expected
    pinnion("predict", several, "in.csv", "-o", "out.h5")
    assert {name: h5py.File("out.h5")[name][:].tolist() for name in ("both", "wave")} == {
        "both": [[1.5, 6]],
        "wave": [0.5 + 3j],
    }
    assert "holds one array" in refusal("predict", several, "in.csv", "-o", "out.npy")
    Path("in.csv").write_text("0.5,2,3.5\n")
    assert "3.5 in row 1, which int32 cannot hold" in refusal("predict", several, "in.csv")
