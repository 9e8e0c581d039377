"""One kernel of a module of LLVM IR for AMD's GPUs, as an object file for the host, and the C that calls it.

It is the IR that the code object was made from, so all is tested but LLVM's last step. Instructions are not counted.
"""

import itertools
import math
import re
import struct

import llvmlite.binding as llvm

_FUNCTION = re.compile(r"^define ([^@]*)@([\w.$]+)(\(.*?)\n(.*?)^\}", re.S | re.M)
_TYPE = r"(<\d+ x \w+>|\w+)"
_BUFFER = r"ptr addrspace\(7\)"
_C_TYPES = {"ptr": "void *", "i32": "uint32_t", "i64": "uint64_t"}


def translate(module: str, name: str) -> tuple[str, str]:
    """The kernel as LLVM IR for the host, and the C."""
    functions = {found[2]: found for found in _FUNCTION.finditer(module)}
    used = [name]
    for function in used:
        used += sorted({*re.findall(r"@([\w.$]+)", functions[function][4])} & functions.keys() - {*used})
    # What follows a function's parameters is attributes and metadata, which are the GPU's.
    heads = {name: re.sub(r"\) (local_unnamed_addr|unnamed_addr|#\d|!).*", ") {", functions[name][3]) for name in used}
    code = "\n".join(f"define {functions[name][1]}@{name}{heads[name]}\n{functions[name][4]}}}" for name in used)
    code = re.sub(
        r"\b(amdgpu_kernel|inreg) |, ![\w.]+ !\d+| #\d+$|^ *(fence |.*@llvm\.(assume|exp\w+\.noalias)).*",
        "",
        code,
        flags=re.M,
    )
    code, shared = _with_variables(code, module)
    code = _for_older_llvm(_with_intrinsics(_with_buffers(code)))
    code = re.sub(r" addrspace\(\d\)", "", code).replace("addrspacecast", "bitcast")

    types = re.findall(r"(?:^\(|, )(\w+)[^%]*%", heads[name])
    arguments = (
        f"({_C_TYPES[type]})(t->parameters[{i}]{' & t->untag' * (type == 'ptr')})" for i, type in enumerate(types)
    )
    group = re.search(r"#\d+", functions[name][3])[0]
    limit = re.search(rf'^attributes {group} .*"amdgpu-flat-work-group-size"="\d+,(\d+)"', module, re.M)
    cooperates = bool(re.search(r"@amdgcn_(s_barrier|wave|read|update|ds|ballot|mfma)", code))
    sizes = ", ".join("4" if type == "i32" else "8" for type in types)
    signature = f"{shared}, {limit[1] if limit else 1024}, {int(cooperates)}, {len(types)}, {{{sizes}}}"
    return code.replace(f"@{name}(", "@kernel("), (
        '#include "amdgpu.h"\n'
        f"const Signature signature = {{{signature}, shared_memory}};\n"
        f"void kernel();\nvoid run(Thread *thread) {{ t = thread; kernel({', '.join(arguments)}); }}\n"
    )


def to_object(code: str) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        "x86-64-v3", opt=1, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(
        f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{code}'
    )
    module.verify()
    return machine.emit_object(module)


def _size(type: str) -> int:
    element = re.search(r"\w+(?=[\]>]*$)", type)[0]
    width = {"double": 64, "ptr": 64, "float": 32, "half": 16, "bfloat": 16}.get(element) or int(element[1:])
    return -(-width * math.prod(map(int, re.findall(r"(\d+) x", type))) // 8)


def _with_variables(code: str, module: str) -> tuple[str, int]:
    """Adds the constants that it uses, and places its shared arrays, the dynamic one last. Gives their size too."""
    used = {*re.findall(r"@[\w.$]+", code)}
    places, dynamic, end = {}, [], 0
    for name, definition in re.findall(r"^(@[\w.$]+) = (.*)", module, re.M):
        if name not in used:
            continue
        if not (array := re.search(r"addrspace\(3\) global (\[.*\]|<.*>|\w+)", definition)):
            code += f"\n{name} = {definition}"
        elif size := _size(array[1]):
            places[name] = end = end + -end % 16
            end += size
        else:
            dynamic.append(name)
    if dynamic:
        end += -end % 16
        places |= dict.fromkeys(dynamic, end)
    for name, place in places.items():
        code = re.sub(rf"{re.escape(name)}(?![\w.$])", f"getelementptr (i8, ptr @shared_memory, i64 {place})", code)
    return f"{code}\n@shared_memory = external hidden global i8", end


def _with_buffers(code: str) -> str:
    """Each access through a buffer's pointer first asks the C for its address."""
    names = (f"%address.{number}" for number in itertools.count())

    def single(found: re.Match[str]) -> str:
        name, stores = next(names), int("store" in found[1])
        find = f"{name} = call ptr @buffer_address(ptr {found[3]}, i64 {_size(found[2])}, i32 {stores})"
        return f"{find}\n{found[1]}ptr {name}"

    def several(found: re.Match[str]) -> str:
        name, type = next(names), f"<{found[3]} x ptr>"
        return (
            f"store {type} {found[4]}, ptr @buffer_pointers, align 8\n"
            f"call void @buffer_addresses(i32 {found[3]}, i64 {_size(found[2])}, i32 {int('scatter' in found[1])})\n"
            f"{name} = load {type}, ptr @buffer_pointers, align 8\n{found[1]}{type} {name}"
        )

    value = r"(?: align \d+| nonnull)* (%[\w.$]+)"
    for before in (
        rf".* load {_TYPE}, ",
        rf" *store {_TYPE} .*, ",
        rf".* {_TYPE} @llvm.masked.load.*\(",
        rf".*@llvm.masked.store.*?\({_TYPE} .*, ",
    ):
        code = re.sub(rf"^({before}){_BUFFER}{value}", single, code, flags=re.M)
    for before in (r".* x (\w+)> @llvm.masked.gather.*\(", r".*@llvm.masked.scatter.*?\(<\d+ x (\w+)> .*, "):
        code = re.sub(rf"^({before})<(\d+) x {_BUFFER}>{value}", several, code, flags=re.M)
    return (
        f"{code}\n@buffer_pointers = external hidden global i8\n"
        "declare ptr @buffer_address(ptr, i64, i32)\ndeclare void @buffer_addresses(i32, i64, i32)"
    )


def _with_intrinsics(code: str) -> str:
    """AMD's intrinsics become calls of `amdgpu.h`. One that is not there fails to link."""
    sites, names = itertools.count(1), set()

    def call(found: re.Match[str]) -> str:
        names.add(name := "amdgcn_" + re.sub(r"\.p7.*", "", found[1]).replace(".", "_"))
        return f"@{name}(i32 {next(sites)}{found[2] or ', '}"

    code = re.sub(r"@llvm\.amdgcn\.([\w.]+)\((\))?", call, code)
    return "\n".join([code, *(f"declare void @{name}()" for name in sorted(names))])


def _for_older_llvm(code: str) -> str:
    """IREE's LLVM writes floats in forms that llvmlite's cannot read. It reads any as the bits of a double."""

    def literal(found: re.Match[str]) -> str:
        text = found[0]
        if not text.startswith("f0x"):
            value = float(text.replace("qnan", "nan").replace("snan", "nan").partition("(")[0])
            line = code[code.rfind("\n", 0, found.start()) + 1 : found.start()]
            type = ["double", *re.findall(r"\b(?:double|float|half)\b", line)][-1]
            form = {"double": ">d", "float": ">f", "half": ">e"}[type]
            data = struct.pack(form, value)
        else:
            data = bytes.fromhex(text[3:])
            form = {8: ">d", 4: ">f", 2: ">e"}[len(data)]
        return "0x" + struct.pack(">d", *struct.unpack(form, data)).hex()

    forms = r"f0x[\dA-F]+|[-+](?:inf|[qs]?nan(?:\(0x\w+\))?)|-?\d+\.\d+e[-+]\d+"
    return re.sub(rf"(?<= )(?:{forms})(?![\w.])", literal, code)
