"""What the rows of `run.py` share: timing rivals in turn, the core's peak, and a row of the table."""

import ctypes
import dataclasses
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from pinnion import export, runtime

# Twelve independent chains of multiply-adds keep every unit of a core busy.
PEAK = """
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vector __attribute__((vector_size(BYTES)));
float kept;
long multiply_add(long turns, float factor) {
    vector sums[12], by = (vector){0} + factor;
    for (int i = 0; i < 12; i++) sums[i] = by * (float)i;
    for (long turn = 0; turn < turns; turn++)
        #pragma GCC unroll 12
        for (int i = 0; i < 12; i++) sums[i] = sums[i] * by + by;
    for (int i = 0; i < 12; i++) for (int lane = 0; lane < BYTES / 4; lane++) kept += sums[i][lane];
    return turns * 12 * 2 * (BYTES / 4);
}
"""


@dataclasses.dataclass
class Row:
    work: str
    peer: str
    ours: float  # seconds
    theirs: float
    operations: float = 0  # in the matrix products
    dtype: str = "float32"

    @property
    def ratio(self):
        return self.theirs / self.ours


@dataclasses.dataclass
class Bench:
    device: str
    folder: Path
    data: Path
    seconds: float  # for each rival in each comparison
    notes: list[str] = dataclasses.field(default_factory=list)
    curves: dict[str, dict[int, float]] = dataclasses.field(default_factory=dict)  # name -> rows -> seconds

    def artifact(self, name, make_program):
        """One that is already in the folder is used again."""
        path = self.folder / self.device.replace(":", "") / name
        if not path.exists():
            backend = self.device.partition(":")[0]
            export.build(make_program(), path, targets=["cpu:host" if backend == "cpu" else backend])
        return path

    def load(self, name, make_program):
        return runtime.load(self.artifact(name, make_program), device=self.device)

    def race(self, *calls):
        """The seconds that each call takes: the best of many short turns, so that all meet the same disturbances."""
        repeats = []
        for call in calls:
            call()
            repeats.append(max(1, int(self.seconds / 50 / _timed(call, 1))))
        best, end, turns = np.full(len(calls), np.inf), time.perf_counter() + self.seconds * len(calls), 0
        while turns < 3 or time.perf_counter() < end:
            best, turns = np.minimum(best, list(map(_timed, calls, repeats))), turns + 1
        return best.tolist()

    def peak(self):
        """The core's float32 operations a second. In float64 it has half as many."""
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "peak.so")
            command = [
                "cc",
                "-O3",
                "-march=native",
                "-ffp-contract=fast",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                "-o",
                library,
            ]
            subprocess.run(command, input=PEAK, text=True, check=True)
            loop = ctypes.CDLL(str(library)).multiply_add
        loop.argtypes, loop.restype = (ctypes.c_long, ctypes.c_float), ctypes.c_long
        return loop(100_000, 0.5) / self.race(lambda: loop(100_000, 0.5))[0]


def _timed(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def require_agreement(what, ours, theirs, tolerance):
    error = np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) / np.linalg.norm(theirs)
    if not error <= tolerance:
        raise SystemExit(f"{what} differs from pinnion by {error:.1e}, so their times cannot be compared.")
