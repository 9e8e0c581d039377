"""Rows of `run.py` for calling a network from Python: a NumPy array in, and a new one out."""

import functools
import itertools
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import real_networks
from measuring import Row, require_agreement

from pinnion import export, runtime

NETWORKS = {"eddy_stress": "eddy stress, 27-20-3", "convection": "convection, 61-128x4-148"}
BATCHES = (1, 16, 128, 1372, 10_000, 100_000)

FIRST_RESULT = """
import sys, numpy as np
from pinnion import runtime
print(runtime.load(sys.argv[1], device=sys.argv[2])(np.ones((1, 61), "float32")).sum())
"""
FIRST_RESULT_IN_JAX = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", sys.argv[1] + ".cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def network(arrays, x):
    x = (x - arrays[0]) / arrays[1]
    for kernel, bias in zip(arrays[4:-2:2], arrays[5:-2:2]):
        x = jax.nn.relu(x @ kernel + bias)
    return (x @ arrays[-2] + arrays[-1]) * arrays[2] + arrays[3]
print(np.asarray(jax.jit(network)(list(np.load(sys.argv[1]).values()), np.ones((1, 61), "float32"))).sum())
"""


class Real:
    """One of the real networks: its arrays, its artifact, and the same in each peer."""

    def __init__(self, bench, name):
        file = bench.data / f"{name}.npz"
        note = f"{file.name} was not found, so that network has random weights."
        if not file.is_file() and note not in bench.notes:
            bench.notes.append(note)
        self.model = model = getattr(real_networks, name)(np.load(file) if file.is_file() else None)
        scales = ("input_mean", "input_deviation", "output_deviation", "output_mean")
        self.scales = [np.array(getattr(model, scale)[...]) for scale in scales if hasattr(model, scale)]
        layers = getattr(model, "network", model).layers
        self.layers = [(np.array(layer.kernel[...]), np.array(layer.bias[...])) for layer in layers]
        self.features = len(self.layers[0][0])
        self.operations = 2 * sum(kernel.size for kernel, _ in self.layers)
        program = functools.partial(export.inference, model, {"x": export.rows(self.features)})
        self.path = bench.artifact(name if file.is_file() else f"random_{name}", program)
        self.net = runtime.load(self.path, device=bench.device)

    def inputs(self, rows):
        x = np.random.default_rng(0).standard_normal((rows, self.features), np.float32)
        return x * self.scales[1] + self.scales[0] if self.scales else x

    def onnx(self):
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        steps = [step for layer in self.layers for step in (("Gemm", *layer), ("Relu",))][:-1]
        scalings = list(zip(("Sub", "Div", "Mul", "Add"), self.scales, strict=False))
        nodes, weights = [], []
        for number, (operation, *arrays) in enumerate([*scalings[:2], *steps, *scalings[2:]]):
            own = [numpy_helper.from_array(array, f"w{number}_{index}") for index, array in enumerate(arrays)]
            nodes.append(helper.make_node(operation, [f"x{number}", *(w.name for w in own)], [f"x{number + 1}"]))
            weights += own
        ends = ("x0", self.features), (f"x{len(nodes)}", len(self.layers[-1][1]))
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width]) for name, width in ends)
        graph = helper.make_graph(nodes, "network", [x], [y], weights)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        run, outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run, [y.name]
        return lambda x: run(outputs, {"x0": x})[0]

    def torchscript(self):
        import torch

        torch.set_num_threads(1)
        layers = [(torch.from_numpy(kernel), torch.from_numpy(bias)) for kernel, bias in self.layers]
        scales = list(map(torch.from_numpy, self.scales))

        def network(x):
            x = (x - scales[0]) / scales[1] if scales else x
            for kernel, bias in layers[:-1]:
                x = torch.addmm(bias, x, kernel).relu_()
            x = torch.addmm(layers[-1][1], x, layers[-1][0])
            return torch.addcmul(scales[3], x, scales[2]) if scales else x

        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            traced = torch.jit.trace(network, torch.from_numpy(self.inputs(2)))
        return lambda x: traced(torch.from_numpy(x)).numpy()


def real(bench):
    """Both real networks beside ONNX Runtime and TorchScript, and at one row beside `jax.jit`."""
    from flax import nnx

    for name, title in NETWORKS.items():
        network = Real(bench, name)
        peers = {"ONNX Runtime": network.onnx(), "TorchScript": network.torchscript()}
        graph, state = nnx.split(network.model)
        jitted = jax.jit(lambda x, graph=graph, state=state: nnx.merge(graph, state)(x))
        for rows in BATCHES:
            x = network.inputs(rows)
            rivals = peers | ({"`jax.jit`": lambda x, jitted=jitted: np.asarray(jitted(x))} if rows == 1 else {})
            for peer, call in rivals.items():
                require_agreement(f"{peer} on {name}", network.net(x), call(x), 1e-5)
            ours, *theirs = bench.race(*(functools.partial(call, x) for call in (network.net, *rivals.values())))
            times, work = dict(zip(rivals, theirs, strict=True)), f"{title}, {rows:,} row{'s' * (rows > 1)}"
            peer, operations = min(peers, key=times.get), rows * network.operations
            yield Row(work, peer, ours, times[peer], operations)
            if rows == 1:
                yield Row(work, "`jax.jit`", ours, times["`jax.jit`"], operations)


def linear(bench):
    """The time for up to a million rows."""
    for name, title in NETWORKS.items():
        network = Real(bench, name)
        x = np.tile(network.inputs(1000), (1000, 1))
        curve = {10**power: bench.race(functools.partial(network.net, x[: 10**power]))[0] for power in range(7)}
        bench.curves[title] = curve
    return ()


def double(bench):
    """A tanh network in float64."""
    sizes, rows, random = (2, 64, 64, 64, 64, 1), 4096, np.random.default_rng(0)
    layers = [(random.normal(0, m**-0.5, (m, n)), random.normal(size=n)) for m, n in itertools.pairwise(sizes)]

    def network(x):
        for kernel, bias in layers[:-1]:
            x = jnp.tanh(x @ kernel + bias)
        return x @ layers[-1][0] + layers[-1][1]

    net = bench.load("double", lambda: export.inference(network, {"x": export.rows(2, dtype="float64")}))
    x, jitted = random.normal(size=(rows, 2)), jax.jit(network)
    with jax.enable_x64():
        require_agreement("JAX in float64", net(x), jitted(x), 1e-13)
        ours, theirs = bench.race(lambda: net(x), lambda: np.asarray(jitted(x)))
    operations = 2 * rows * sum(kernel.size for kernel, _ in layers)
    yield Row("float64 tanh, 2-64x4-1, 4,096 rows", "`jax.jit`", ours, theirs, operations, "float64")


def start(bench):
    """A whole new process that loads the convection network and prints one result."""
    network = Real(bench, "convection")
    arrays = bench.folder / "convection.npz"
    np.savez(arrays, *network.scales, *itertools.chain(*network.layers))

    # Both get Python's compiled files, as installed packages have, even if this checkout has none.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder / "pycache")}

    def run(script, *arguments):
        return float(subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment))

    calls = lambda: run(FIRST_RESULT, network.path, bench.device), lambda: run(FIRST_RESULT_IN_JAX, arrays)
    require_agreement("JAX's first result", *(call() for call in calls), 1e-4)
    yield Row("new process to first result", "JAX with a warm compilation cache", *bench.race(*calls))
