"""The GPU kernel that copies, converts, pads and fills arrays of any layout. `support/gpu_queue.c` launches it.

Its parameters are the addresses `to` and `from`; the bytes of an element of each; `bits`; the numbers of elements and
of threads; and for each axis, outermost first, its size and its two strides in bytes. Elements of different widths are
a float and a double. With a `from` of no width, each element gets the low bytes of `bits`.
"""

from __future__ import annotations

NAME, THREADS = "move", 256

_POINTER = "!llvm.ptr<1>"


def kernel(axes: int) -> tuple[list[str], str]:
    """Its parameters and its body, in MLIR."""
    parameters = [f"%to: {_POINTER}", f"%from: {_POINTER}", "%to_width: i32", "%from_width: i32", "%bits: i64"]
    parameters += ["%count: i64", "%step: i64"]
    parameters += [f"%{part}{i}: i64" for i in range(axes) for part in ("size", "to_by", "from_by")]
    lines = [
        *(f"%c{n} = arith.constant {n} : i32" for n in (1, 2, 4, 8)),
        f"%threads = arith.constant {THREADS} : i64",
        "%wide_block = arith.extui %block : i32 to i64",
        "%wide_thread = arith.extui %thread : i32 to i64",
        "%before = arith.muli %wide_block, %threads : i64",
        "%first = arith.addi %before, %wide_thread : i64",
        "scf.for %element = %first to %count step %step : i64 {",
    ]
    rest, at = "%element", {"to": "%to", "from": "%from"}
    for i in reversed(range(axes)):
        index = f"%index{i}" if i else rest
        if i:
            lines += [f"%rest{i} = arith.divui {rest}, %size{i} : i64", f"{index} = arith.remui {rest}, %size{i} : i64"]
        for side, pointer in at.items():
            at[side], offset = f"%{side}_at{i}", f"%{side}_offset{i}"
            lines.append(f"{offset} = arith.muli {index}, %{side}_by{i} : i64")
            lines.append(f"{at[side]} = llvm.getelementptr {pointer}[{offset}] : ({_POINTER}, i64) -> {_POINTER}, i8")
        rest = f"%rest{i}"

    value = "%bits"
    for width in (1, 2, 4, 8):
        type = f"i{8 * width}"
        load = f"%loaded = llvm.load {at['from']} : {_POINTER} -> {type}\n{_cast('%wide', '%loaded', type, 'i64')}"
        lines.append(f"%from{width} = arith.cmpi eq, %from_width, %c{width} : i32")
        lines.append(f"%to{width} = arith.cmpi eq, %to_width, %c{width} : i32")
        lines.append(_either(f"%read{width}", f"%from{width}", load, value))
        value = f"%read{width}"
    widen = """%low = arith.trunci %read8 : i64 to i32
        %single = arith.bitcast %low : i32 to f32
        %double = arith.extf %single : f32 to f64
        %wide = arith.bitcast %double : f64 to i64"""
    narrow = """%double = arith.bitcast %read8 : i64 to f64
        %single = arith.truncf %double : f64 to f32
        %low = arith.bitcast %single : f32 to i32
        %wide = arith.extui %low : i32 to i64"""
    lines += ["%widens = arith.andi %from4, %to8 : i1", _either("%widened", "%widens", widen, value)]
    lines += ["%narrows = arith.andi %from8, %to4 : i1", _either("%value", "%narrows", narrow, "%widened")]
    for width in (1, 2, 4, 8):
        type = f"i{8 * width}"
        store = f"{_cast('%cut', '%value', 'i64', type)}\nllvm.store %cut, {at['to']} : {type}, {_POINTER}"
        lines.append(f"scf.if %to{width} {{\n{store}\n}}")
    return parameters, "\n".join([*lines, "}"])


def _either(result: str, condition: str, making_wide: str, otherwise: str) -> str:
    yes, no = f"{making_wide}\nscf.yield %wide : i64", f"scf.yield {otherwise} : i64"
    return f"{result} = scf.if {condition} -> i64 {{\n{yes}\n}} else {{\n{no}\n}}"


def _cast(result: str, value: str, old: str, new: str) -> str:
    operation = "bitcast" if old == new else "extui" if new == "i64" else "trunci"
    return f"{result} = arith.{operation} {value} : {old} to {new}"
