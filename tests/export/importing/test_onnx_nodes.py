"""ONNX's own tests of single nodes, for every operation that is claimed."""

import collections
import functools
import itertools
import re
import warnings

import jax
import numpy as np
import pytest

from pinnion.export._importing.graph import read_graph
from pinnion.export._importing.interpreter import Refused, evaluate
from pinnion.export._importing.operations import OPERATIONS
from pinnion.export._importing.operations.aten import PREFIX
from pinnion.export._importing.weights import compiled_in
from pinnion.export.program.jaxprs import quick_options
from support import ROOT

KINDS = sorted(kind for kind in OPERATIONS if "::" not in kind and kind != "Erfc")  # which only Keras writes

# The tests that must be refused, and the reason that the message must give.
REFUSED = {
    r"attention.*(past|padded_kv|nonpad|ext_cache)": "Attention with (a cache|left_window_size)",
    r"attention.*window": "Attention with left_window_size",
    r"attention.*qk_matmul": "Attention with its optional outputs",
    r"batchnorm.*training_mode|training_dropout(?!_zero)": "in training mode",
    r"maxpool_with_argmax": "MaxPool with its optional outputs",
    r"resize_tf_crop": "Resize with tf_crop_and_resize",
    r"scan_sum": "Scan of opset 8",
    r"scatter.*_mean": "with the reduction mean",
}
# Compared with ONNX Runtime, and not with their test's answer.
OTHER_ANSWERS = {
    # The test counts a window's overhang as padding. ONNX Runtime and PyTorch do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
# ONNX has no node tests of these. test_onnx_files.py covers them.
UNTESTED = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceLength"}


@pytest.fixture(scope="module")
def cases(require):
    """Those that need only claimed operations, and types that a program can have, by their last operation."""
    require(module="onnx")
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]
    found = collections.defaultdict(list)
    for case in every:
        graph, arrays = read_graph(case.model), jax.tree.leaves(jax.tree.map(array, case.data_sets[0]))
        plain = all(x.dtype.isbuiltin == 1 and x.dtype.kind in "biufc" for x in arrays)
        if plain and all(node.kind in OPERATIONS for node in graph.walk()):
            found[graph.nodes[-1].kind].append(case)
    return found


def array(value):
    import onnx

    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case):
    graph, (inputs, wanted) = read_graph(case.model), jax.tree.map(array, case.data_sets[0])
    values = dict(zip(graph.inputs, inputs, strict=True))
    known = compiled_in(graph) | set(graph.inputs[:2] if graph.nodes[-1].kind == "Loop" else ())
    function = jax.jit(lambda traced: evaluate(graph, values | traced), compiler_options=quick_options())
    run = functools.partial(function, {name: value for name, value in values.items() if name not in known})
    with jax.enable_x64():
        if reason := next((text for names, text in REFUSED.items() if re.match(f"test_({names})", case.name)), None):
            with pytest.raises(Refused, match=reason):
                run()
            return
        found = run()
    if case.name in OTHER_ANSWERS:
        import onnxruntime

        wanted = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, values)
    for y, want in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        # The answers for DFT are from float64, and ask a float32 sum of large terms that cancel to be within 1e-7.
        atol = np.finfo("float32").eps * np.abs(want).max() if "dft" in case.name else case.atol
        np.testing.assert_allclose(y, want, case.rtol, atol, err_msg=case.name, strict=True)


@pytest.mark.slow
def test_onnxs_tests_of_every_operation(cases):
    assert set(KINDS) - cases.keys() == UNTESTED
    for case in itertools.chain(*cases.values()):
        check(case)


def test_the_manual_lists_the_operations():
    section = (ROOT / "docs/importing.md").read_text().partition("\n## Operations\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| [a-zA-Z][^|]* \| (`.*`) \|$", section, re.MULTILINE)
    listed = [name for cell in cells for name in re.findall(r"`(\w+)`", cell)]
    assert sorted(listed) == sorted(
        [*KINDS, "Erfc", *(k.removeprefix(PREFIX) for k in OPERATIONS if k.startswith(PREFIX))]
    )
