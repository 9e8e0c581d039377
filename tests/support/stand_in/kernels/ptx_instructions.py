"""PTX's arithmetic, as C expressions of the operands {0}, {1}, ..., which have the instruction's type."""

import re

TYPE = re.compile(r"[usbf](8|16|32|64)|pred|bf16")

_ANY = {"mov": "{0}", "selp": "{2} ? {0} : {1}", "add": "{0} + {1}", "sub": "{0} - {1}", "neg": "-{0}"}
_FLOAT = _ANY | {
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "min": "LEAST({0}, {1})",
    "max": "GREATEST({0}, {1})",
    "min.NaN": "{0} != {0} || {1} != {1} ? {0} + {1} : LEAST({0}, {1})",
    "max.NaN": "{0} != {0} || {1} != {1} ? {0} + {1} : GREATEST({0}, {1})",
    "testp.finite": "__builtin_isfinite({0})",
    "testp.infinite": "!!__builtin_isinf({0})",
    "testp.number": "{0} == {0}",
    "testp.notanumber": "{0} != {0}",
}
_INTEGER = _ANY | {
    "mul.lo": "{0} * {1}",
    "mul.hi": "({wide}){0} * {1} >> {bits}",
    "mul.wide": "({wide}){0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mad.hi": "(({wide}){0} * {1} >> {bits}) + {2}",
    "mad.wide": "({wide}){0} * {1} + {2}",
    # A GPU does not trap on a division by zero, or of the least integer by -1.
    "div": "!{1} ? -1 : {signed} && {1} == -1 ? -{0} : {0} / {1}",
    "rem": "!{1} ? {0} : {signed} && {1} == -1 ? 0 : {0} % {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{1} < {bits} ? {0} << {1} : 0",
    "shr": "{1} < {bits} ? {0} >> {1} : {0} >> ({bits} - 1) >> 1",
    "shf.l.wrap": "((u64){1} << 32 | {0}) << ({2} & 31) >> 32",
    "shf.r.wrap": "((u64){1} << 32 | {0}) >> ({2} & 31)",
    "shf.l.clamp": "((u64){1} << 32 | {0}) << ({2} < 32 ? {2} : 32) >> 32",
    "shf.r.clamp": "((u64){1} << 32 | {0}) >> ({2} < 32 ? {2} : 32)",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {bits}) : {bits}",
    "brev": "reversed({0}, {bits})",
    "bfe": "extract({0}, {1}, {2}, {bits}, {signed})",
    "bfi": "insert({0}, {1}, {2}, {3})",
    "prmt": "permute({0}, {1}, {2})",
}
_PREDICATE = {"mov": "{0}", "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "!{0}"}
_COMPARISONS = {
    "setp.eq": "{0} == {1}",
    "setp.ne": "({0} < {1}) | ({0} > {1})",
    "setp.lt": "{0} < {1}",
    "setp.le": "{0} <= {1}",
    "setp.gt": "{0} > {1}",
    "setp.ge": "{0} >= {1}",
    "setp.lo": "{0} < {1}",
    "setp.ls": "{0} <= {1}",
    "setp.hi": "{0} > {1}",
    "setp.hs": "{0} >= {1}",
    "setp.equ": "!(({0} < {1}) | ({0} > {1}))",
    "setp.neu": "{0} != {1}",
    "setp.ltu": "!({0} >= {1})",
    "setp.leu": "!({0} > {1})",
    "setp.gtu": "!({0} <= {1})",
    "setp.geu": "!({0} < {1})",
    "setp.num": "!__builtin_isunordered({0}, {1})",
    "setp.nan": "__builtin_isunordered({0}, {1})",
}
# Operands that do not have the instruction's type, by position.
_OPERANDS = {"selp": {2: "pred"}, "shl": {1: "u32"}, "shr": {1: "u32"}, "bfe": {1: "u32", 2: "u32"}}
_OPERANDS["bfi"] = {2: "u32", 3: "u32"}
# An approximation is computed exactly, and subnormal numbers are kept.
_IGNORED = {"rn", "approx", "full", "ftz"}
_TO_INTEGRAL = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def bits(type: str) -> int:
    return 1 if type == "pred" else int(type.lstrip("usbf"))


def meaning(opcode: str) -> tuple[str, list[str], str]:
    """An instruction's expression, the types of its operands, and that of its result. KeyError if it is unknown."""
    parts = [part for part in opcode.split(".") if part not in _IGNORED]
    types = [part for part in parts if TYPE.fullmatch(part)]
    words = [part for part in parts if part not in types]
    if words[0] == "cvt" and len(types) == 2:
        return _conversion(*types, words[1:])
    if len(types) != 1 or types == ["bf16"]:
        raise KeyError(opcode)
    if "sat" in words and types[0][0] == "f":
        expression, operands, result = meaning(opcode.replace(".sat", ""))
        return _clamped(expression), operands, result
    if words[0] == "setp" and len(words) == 3:  # joined to another predicate
        expression, operands, result = meaning(".".join([*words[:2], *types]))
        return _PREDICATE[words[2]].format(f"({expression})", "{2}"), [*operands[:2], "pred"], result
    name, (type,) = ".".join(words), types
    table = _COMPARISONS if words[0] == "setp" else {"f": _FLOAT, "p": _PREDICATE}.get(type[0], _INTEGER)
    wide = f"{type[0]}{2 * bits(type)}"
    facts = {"wide": wide, "bits": bits(type), "signed": int(type[0] == "s"), "f": "f" * (type == "f32")}
    expression = table[name].format("{0}", "{1}", "{2}", "{3}", **facts)
    odd = {2: wide} if name == "mad.wide" else _OPERANDS.get(name, {})
    result = "pred" if words[0] in ("setp", "testp") else wide if "wide" in words else type
    return expression, [odd.get(place, type) for place in range(4)], "u32" if name in ("popc", "clz") else result


def _clamped(expression: str) -> str:
    return f"__builtin_fmin(__builtin_fmax({expression}, 0), 1)"


def _conversion(to: str, source: str, words: list[str]) -> tuple[str, list[str], str]:
    value = "{0}"
    if source == "bf16":
        value, source = "BITS(u32, f32, (u32){0} << 16)", "b16"
    for word in words:
        if word == "sat" and to[0] == "f":
            value = _clamped(value)
        elif word != "sat" or source[0] != "f":
            value = f"__builtin_{_TO_INTEGRAL[word]}({value})"
    if to == "bf16":
        return f"to_bfloat({value})", [source], "b16"
    if source[0] == "f" and to[0] != "f":
        limit = f"{'U' * (to[0] == 'u')}INT{bits(to)}"
        value = f"SATURATED({to}, {0 if to[0] == 'u' else limit + '_MIN'}, {limit}_MAX, {value})"
    return value, [source], to
