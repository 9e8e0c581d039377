"""One kernel of a PTX module, as C for one thread. Registers are local variables, and a barrier is a call."""

import itertools
import math
import re
from collections import Counter

from ptx_instructions import TYPE, bits, meaning

_FUNCTION = re.compile(r"\.(entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*\(([^)]*)\)([^{;]*)\{(.*?)^\}", re.S | re.M)
_VARIABLE = re.compile(
    r"\.(shared|global|const|local|param)\s+(?:\.align (\d+)\s+)?\.(\w+)\s+(?:\.ptr[^,]*?\s)??([\w$]+)"
    r"(?:\[(\d*)\])?\s*(?:=\s*([^;]*))?(?:[;,]|$)"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:|[^;]+;)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_SPECIAL = re.compile(r"%(tid|ntid|ctaid|nctaid)\.([xyz])")


class Untranslatable(Exception):
    pass


def to_c(module: str, name: str) -> str:
    module = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", module, flags=re.M)
    kernel = _Kernel(module)
    kernel.define(name)
    _, _, _, parameters, directives, _ = kernel.functions[name]
    sizes = [str(_size(variable)) for variable in _VARIABLE.findall(parameters.strip())]
    if any(int(size) > 8 for size in sizes):
        raise Untranslatable("a parameter of more than 8 bytes")
    if sum(map(int, sizes)) > 4096:
        raise Untranslatable("its parameters take more than 4 KiB")
    limit = re.search(r"\.(?:max|req)ntid([\d,\s]+)", directives)
    threads = math.prod(map(int, limit[1].split(","))) if limit else 1024
    dynamic = -(-kernel.shared // 16) * 16 if kernel.has_dynamic else kernel.shared
    signature = f"{dynamic}, {threads}, {int(kernel.sites > 0)}, {len(sizes)}, {{{', '.join(sizes)}}}"
    head = [
        '#include "ptx.h"',
        f"enum {{ dynamic_shared = {dynamic} }};",
        f"const Signature signature = {{{signature}}};",
    ]
    return "\n".join([*head, *kernel.definitions])


def _size(variable: tuple[str, ...]) -> int:
    _, _, type, _, length, _ = variable
    return bits(type) // 8 * int(length or 1)


def _identifier(name: str) -> str:
    return "_" + re.sub(r"\W", "_", name)


def _array(variable: tuple[str, ...]) -> str:
    _, _, type, name, length, values = variable
    return f"_Alignas(16) {type} {_identifier(name)}[{length or 1}]" + (
        f" = {{{values.strip('{}')}}};" if values else ";"
    )


class _Kernel:
    """What a kernel and the functions that it calls have in common. Only what they use is defined."""

    def __init__(self, module: str) -> None:
        self.functions = {found[2]: found for found in _FUNCTION.findall(module)}
        self.variables = {found[3]: found for found in _VARIABLE.findall(_FUNCTION.sub("", module))}
        self.addresses: dict[str, str] = {}
        self.definitions: list[str] = []
        self.shared = self.sites = 0
        self.has_dynamic = False

    def define(self, name: str) -> None:
        if name not in self.addresses:
            self.addresses[name] = _identifier(name)
            self.definitions.append(_Function(self, name).text)

    def address(self, name: str) -> str:
        if name not in self.addresses:
            space, alignment, type, _, length, _ = variable = self.variables[name]
            if space != "shared":
                self.definitions.append(f"static {_array(variable)}")
                self.addresses[name] = f"(u64){_identifier(name)}"
            elif not length and type == "b8":
                self.has_dynamic, self.addresses[name] = True, "dynamic_shared"
            else:
                self.shared += -self.shared % int(alignment or bits(type) // 8)
                self.addresses[name] = str(self.shared)
                self.shared += _size(variable)
        return self.addresses[name]

    def site(self) -> int:
        self.sites += 1
        return self.sites


class _Function:
    def __init__(self, kernel: _Kernel, name: str) -> None:
        kind, result, _, parameters, _, body = kernel.functions[name]
        self.kernel = kernel
        self.counts: Counter[str] = Counter()  # of the basic block so far
        self.declared: dict[str, str] = {}  # the type of a register, or of all that have a prefix
        self.tables: dict[str, list[str]] = {}  # for indexed branches, by the label before each
        self.label = ""
        self.registers: dict[str, str] = {}  # the C type of each that is used
        # A register has only a width. C is much faster if those that hold floats are declared as such.
        arithmetic = re.findall(r"\b(?:add|sub|mul|fma|div|neg|selp)[.\w]*\.f(?:32|64)\s([^;]*);", body)
        self.floats = set(re.findall(r"%\w+", " ".join(arithmetic)))

        names = [found[3] for text in (result.strip("() \n"), parameters.strip()) for found in _VARIABLE.findall(text)]
        if kind == "entry":
            self.addresses = {name: f"(u64)(t->parameters + {place})" for place, name in enumerate(names)}
            head, start = "void run(Thread *t)", "t->instructions = t->read = t->written = 0;"
        else:
            self.addresses = {name: _identifier(name) for name in names}
            arguments = "".join(f", u64 {argument}" for argument in self.addresses.values())
            head, start = f"static void {_identifier(name)}(Thread *t{arguments})", ""
        lines = [self.statement(text.rstrip(";").strip()) for text in _STATEMENT.findall(body.strip())]
        variables = [f"{type} {_identifier(register)};" for register, type in self.registers.items()]
        end = "end: t->instructions += instructions, t->read += read, t->written += written;"
        self.text = "\n".join([head + " {", "BEGIN;", start, *variables, *lines, self.tally(), end, "}"])

    def tally(self) -> str:
        counts, self.counts = self.counts, Counter()
        return "".join(f"{counter} += {count}; " for counter, count in counts.items())

    def statement(self, text: str) -> str:
        if text in "{}":
            return text
        if text.endswith(":"):
            self.label = text[:-1]
            return f"{self.tally()}{_identifier(text[:-1])}:;"
        if text.startswith("."):
            return self.declaration(text)
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        self.counts["instructions"] += 1
        words = opcode.split(".")
        before = self.tally() if guard or words[0] in ("bra", "brx", "ret", "exit") else ""
        try:
            code = self.instruction(words, [operand.strip() for operand in _OPERAND.findall(rest)])
        except (KeyError, ValueError, IndexError):
            raise Untranslatable(f"unknown instruction: {' '.join(text.split())}") from None
        if guard:
            code = f"if ({negated}{self.get(guard, 'pred')}) {{ {self.tally()}{code} }}"
        return before + code

    def declaration(self, text: str) -> str:
        if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S):
            for name in registers[2].split(","):
                self.declared[name.strip().partition("<")[0]] = registers[1]
        elif variables := _VARIABLE.findall(text):
            space, _, _, name, _, _ = variables[0]
            if space != "shared":
                self.addresses[name] = f"(u64){_identifier(name)}"
                return _array(variables[0])
            self.kernel.variables[name] = variables[0]
        elif text.startswith(".branchtargets"):
            self.tables[self.label] = text.replace(",", " ").split()[1:]
        elif not text.startswith(".pragma"):
            raise Untranslatable(f"unknown directive: {text}")
        return ""

    def register(self, name: str) -> tuple[str, str] | None:
        """A register's variable and its type. Names that inner scopes use again are told apart by their width."""
        declared = self.declared.get(name) or self.declared.get(name.rstrip("0123456789"))
        if not declared:
            return None
        type = declared if declared[0] in "pf" else f"{'f' if name in self.floats else 'u'}{bits(declared)}"
        self.registers[f"{name}_{type}"] = type
        return _identifier(f"{name}_{type}"), type

    def get(self, operand: str, type: str) -> str:
        if operand.startswith("!"):
            return f"!{self.get(operand[1:], type)}"
        if register := self.register(operand):
            return _reinterpreted(*register, type)
        if special := _SPECIAL.fullmatch(operand):
            return f"({type})t->{special[1]}[{'xyz'.index(special[2])}]"
        if operand == "%laneid":
            return f"({type})t->laneid"
        if operand[:2] in ("0f", "0F", "0d", "0D"):
            return _reinterpreted(f"0x{operand[2:]}u", f"u{4 * len(operand[2:])}", type)
        if re.fullmatch(r"-?(\d+|0[xX][\da-fA-F]+)U?", operand):
            return f"({type}){operand.rstrip('U')}ull"
        return f"({type}){self.addresses.get(operand) or self.kernel.address(operand)}"

    def set(self, operand: str, type: str, value: str) -> str:
        if operand == "_":
            return ""
        if not (register := self.register(operand)):
            raise KeyError(operand)
        variable, held = register
        return f"{variable} = {_reinterpreted(f'({type})({value})', type, held)};"

    def instruction(self, words: list[str], operands: list[str]) -> str:
        type = words[-1]
        match words:
            case ["bra", *_]:
                return f"goto {_identifier(operands[0])};"
            case ["brx", "idx", *_]:
                cases = (f"case {n}: goto {_identifier(label)};" for n, label in enumerate(self.tables[operands[1]]))
                return f"switch ({self.get(operands[0], 'u32')}) {{ {' '.join(cases)} default: t->trap(); }}"
            case ["ret" | "exit"]:
                return "goto end;"
            case ["trap"]:
                return "t->trap();"
            case ["bar" | "barrier", "sync"] | ["barrier", "sync", "aligned"] if operands == ["0"]:
                return f"t->barrier({self.kernel.site()});"
            case ["bar", "warp", "sync"]:
                return f"t->exchange({self.kernel.site()}, 0);"
            case ["membar" | "fence", *_]:
                return ""
            case ["shfl", "sync", mode, "b32"]:
                return self.shuffle(mode, *operands)
            case ["call", *_]:
                (name,) = (operand for operand in operands if not operand.startswith("("))
                self.kernel.define(name)
                names = re.findall(r"[\w$]+", " ".join(operand for operand in operands if operand != name))
                return f"{_identifier(name)}({', '.join(['t', *(self.addresses[name] for name in names)])});"
            case ["cvta", *_]:
                shift = "" if "shared" not in words else " - (u64)shared" if "to" in words else " + (u64)shared"
                return self.set(operands[0], type, self.get(operands[1], type) + shift)
            case ["ld" | "ldu" | "st", *_] if TYPE.fullmatch(type):
                return self.access(words, operands)
            case ["mov", _] if "{" in operands[0] + operands[1]:
                return self.pack(type, *operands)
        expression, types, result = meaning(".".join(words))
        values = itertools.starmap(self.get, zip(operands[1:], types, strict=False))
        return self.set(operands[0], result, expression.format(*(f"({value})" for value in values)))

    def shuffle(self, mode: str, results: str, value: str, lane: str, clamp: str, _members: str) -> str:
        result, _, in_range = results.partition("|")
        return (
            f"{{ int lane = source_lane(shfl_{mode}, t->laneid, {self.get(lane, 'u32')}, {self.get(clamp, 'u32')}); "
            f"const Exchange *all = t->exchange({self.kernel.site()}, {self.get(value, 'u32')}); "
            f"{self.set(result.strip(), 'u32', 'all->values[lane < 0 ? t->laneid : lane]')} "
            f"{self.set(in_range.strip() or '_', 'pred', 'lane >= 0')} }}"
        )

    def pack(self, type: str, result: str, source: str) -> str:
        parts = _elements(result if "{" in result else source)
        width = bits(type) // len(parts)
        if "{" in result:
            whole = self.get(source, type)
            return " ".join(self.set(part, f"u{width}", f"{whole} >> {i * width}") for i, part in enumerate(parts))
        shifted = (f"({type}){self.get(part, f'u{width}')} << {i * width}" for i, part in enumerate(parts))
        return self.set(result, type, " | ".join(shifted))

    def access(self, words: list[str], operands: list[str]) -> str:
        stores, type = words[0] == "st", words[-1]
        place, values = operands if stores else reversed(operands)
        base, _, offset = place.strip("[]").replace(" ", "").partition("+")
        elements = _elements(values)
        width = bits(type) // 8
        size = width * len(elements)
        address = f"({self.get(base, 'u32' if 'shared' in words else 'u64')} + {offset or 0})"
        if {"param", "local", "const"} & {*words}:
            pointer = f"(char *){address}"
        else:
            pointer = f"{'SHARED' if 'shared' in words else 'GLOBAL'}({address}, {size.bit_length() - 1})"
            if "shared" not in words:
                self.counts["written" if stores else "read"] += size
        moves = []
        for index, element in enumerate(elements):
            register = self.register(element)
            held = register[1] if register and bits(register[1]) == bits(type) else type
            cell = f"(({held} *)p)[{index}]"
            moves.append(f"{cell} = {self.get(element, held)};" if stores else self.set(element, held, cell))
        return f"{{ char *p = {pointer}; {' '.join(moves)} }}"


def _elements(operand: str) -> list[str]:
    return [element.strip() for element in operand.strip("{}").split(",")]


def _reinterpreted(value: str, source: str, to: str) -> str:
    """The same bits as another type. An integer is cut or extended to its width."""
    if source == to:
        return value
    if source[0] == "f":
        value = f"BITS({source}, u{bits(source)}, {value})"
    return f"BITS(u{bits(to)}, {to}, {value})" if to[0] == "f" else f"({to}){value}"
