"""How a library asks the processor for the features that its kernels need. See `support/cpu.c`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

_EAX, _EBX, _ECX, _EDX = range(4)

# For each of CPUID's (leaf, subleaf, register), the bit of each feature.
_CPUID = {
    (1, 0, _ECX): {
        **{"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20},
        **{"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    },
    (7, 0, _EBX): {
        **{"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17},
        **{"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    },
    (7, 0, _ECX): {
        **{"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8},
        **{"avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14},
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16},
}

# The bits of XCR0 that say that the operating system saves these features' registers.
_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}

# The bits of Linux's AT_HWCAP and AT_HWCAP2 on AArch64.
_HWCAPS = ({"lse": 8, "fullfp16": 10, "dotprod": 20, "sve": 22}, {"sve2": 1, "i8mm": 13, "bf16": 14})


@dataclass(frozen=True)
class Processor:
    name: str
    needs: str  # the initializer of `needs` in C
    registers: int = 0


def describe(name: str, machine: str, features: Iterable[str]) -> Processor:
    needed = set(features)

    def mask(bits: dict[str, int]) -> int:
        return sum(1 << bit for feature, bit in bits.items() if feature in needed)

    if machine != "x86_64":
        return Processor(name, ", ".join(f"{mask(bits):#x}" for bits in _HWCAPS))
    leaves: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * 4, {(1, 0): [0] * 4})
    for (leaf, subleaf, register), bits in _CPUID.items():
        if mask(bits):
            leaves[leaf, subleaf][register] = mask(bits)
    rows = [f"{{{leaf:#x}, {sub}, {{{', '.join(map(hex, masks))}}}}}" for (leaf, sub), masks in leaves.items()]
    return Processor(name, ", ".join(rows), max(_REGISTERS.get(feature, 0) for feature in {"", *needed}))
