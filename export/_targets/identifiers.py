"""Users' names as they appear in generated C, C++, CUDA and Fortran: always text, never code."""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence

# Fortran allows 63 characters, and generated names join two of these or add a suffix.
_LONGEST = 30

_C_WORDS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if
    imaginary inline int linux long mutable namespace new noexcept noreturn not not_eq nullptr offsetof operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using vector virtual void volatile while xor xor_eq
    size_t ptrdiff_t wchar_t int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t
"""
# Fortran reserves no words, but a name hides the intrinsic that generated code calls.
_FORTRAN_WORDS = """
    achar allocated any associated character error_unit iachar integer is_contiguous iso_c_binding iso_fortran_env kind
    len len_trim logical max merge min null present product real reshape shape size transfer trim
    c_associated c_bool c_char c_double c_double_complex c_f_pointer c_float c_float_complex c_int c_int8_t c_int16_t
    c_int32_t c_int64_t c_intptr_t c_loc c_null_char c_null_ptr c_ptr c_size_t c_sizeof
"""
# An artifact's name also gives NAME.h, libNAME.a, NAME_t, a Fortran module and CMake targets, which must not clash.
_SYSTEM_WORDS = """
    alloca c cpuid ctype dl endian fcntl features fenv gcc gfortran gomp inttypes limits locale m malloc math memory mpi
    omp omp_lib pthread rt sched setjmp signal stdarg stdatomic stdbool stddef stdint stdio stdlib string strings
    threads time unistd util wchar iconv mq sem shm fortran shared
    blkcnt blksize caddr clock clockid cookie_io_functions daddr dev div error fexcept fpos fsid gid id ino int8 int16
    int32 int64 intmax intptr key ldiv lldiv loff max_align mbstate mode nlink off pid ptrdiff quad sigset ssize stack
    timer ucontext uid uint8 uint16 uint32 uint64 uintmax uintptr useconds wint
"""
_KEYWORDS = frozenset((_C_WORDS + _FORTRAN_WORDS).split())
# All that iso_c_binding gives a program, which may use it beside the module. A name's `_t` is left off.
_ISO_C_BINDING = re.compile(
    r"c_(alert|backspace|carriage_return|f_procpointer|f_strpointer|form_feed|funloc|funptr|(horizontal|vertical)_tab"
    r"|(float|float128|double|long_double)(_complex)?|long(_long)?|new_line|null_funptr|short|signed_char|size|ptrdiff"
    r"|u?int(_least|_fast)?(8|16|32|64|128)|u?intmax|intptr|unsigned(_char|_short|_long|_long_long)?)(_t)?|f_c_string"
)


def prefix(name: str) -> str:
    """What an artifact's files and symbols are called: its name, if that is safe to use."""
    word = _word(name, "net")
    return f"{word}_net" if word.lower() in _KEYWORDS or word.lower() in _SYSTEM_WORDS.split() else word


def fortran_module(prefix: str) -> str:
    """What a library's Fortran module is called, and with `_t`, its type."""
    return f"{prefix}_net" if _ISO_C_BINDING.fullmatch(prefix.lower()) else prefix


class Scope:
    """Hands out identifiers that differ from each other, from `reserved` and from keywords.

    They are in lower case, since Fortran ignores case and C's macros are mostly in upper case.
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_KEYWORDS, *(word.lower() for word in reserved)}

    def add(self, name: str) -> str:
        """A new identifier, as near to `name` as can be."""
        word = candidate = _word(name, "v").lower()
        count = 1
        while candidate in self._taken:
            count += 1
            candidate = f"{word}_{count}"
        self._taken.add(candidate)
        return candidate

    def add_all(self, names: Sequence[str]) -> list[tuple[str, str]]:
        """For each name, what `add` gives, and an identifier that cannot be read as another of the names.

        The second is for a keyword argument. So `T` and `t` are `t_1` and `t_2`, and `t=` does not compile.
        """
        words = {name: _word(name, "v").lower() for name in names}
        found = []
        for name, nearest in [(name, self.add(name)) for name in names]:
            misleads = any(word == nearest and other != name for other, word in words.items())
            found.append((nearest, self.add(f"{nearest}_1") if misleads else nearest))
        return found


def c_string(text: str) -> str:
    """A C string literal, with its quotes, that holds `text` as UTF-8."""
    plain = frozenset(range(32, 127)) - frozenset(b'"\\?')
    data = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'


def comment(text: str) -> str:
    """`text`, changed where needed so that it cannot end or extend a one-line comment in any of the languages."""
    return re.sub(r"[^ -~]|[*\\?&$]", "_", text)[:60]


def _word(text: str, filler: str) -> str:
    """Letters, digits and single underscores, starting with a letter. Text with none of them gets its checksum."""
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    word = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"[α-ωΑ-Ω]", _spell_greek, unaccented)))
    checksum = f"{zlib.crc32(text.encode(errors='surrogateescape')):08x}"
    if not word[:1].isalpha():
        word = f"{filler}_{word or checksum}"
    return word if len(word) <= _LONGEST else f"{word[: _LONGEST - 9].rstrip('_')}_{checksum}"


def _spell_greek(letter: re.Match[str]) -> str:
    return f"_{unicodedata.name(letter[0], '').rpartition(' ')[2].lower().replace('lamda', 'lambda')}_"
