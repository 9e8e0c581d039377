"""Small ONNX files from text, and ONNX Runtime's answers."""

import numpy as np


def normal(*shape):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), "float32")


def written(folder, graph, weights=None, opset=20, **options):
    """`graph` is in ONNX's text syntax. Each of `weights` is an array, or the shape of a random one."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net {graph}')
    for name, value in (weights or {}).items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(normal(*value) if type(value) is tuple else value, name)
        )
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def answers(path, *inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
