"""What the C and Fortran printers share: naming, grouping and layout."""

from __future__ import annotations

import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pinnion.export._targets.identifiers import Scope
from pinnion.export._targets.inline._code import Array, Assign, Expr, Statement, nodes
from pinnion.export._targets.inline._routine import Routine

_LONGEST_EXPRESSION = 1200  # characters; a longer one is given a name

# How tightly a piece of text holds together. LOOSE is always bracketed inside an operator.
LOOSE, SUM, PRODUCT, ATOM = range(4)
Text = tuple[str, int]

_ARITHMETIC = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}


def bracket(text: Text, least: int = ATOM) -> str:
    return text[0] if text[1] >= least else f"({text[0]})"


def infix(symbol: str, a: Text, b: Text) -> Text:
    return f"{bracket(a, SUM)} {symbol} {bracket(b, SUM)}", LOOSE


def rows(items: Iterable[str], width: int) -> list[str]:
    """The items with commas between them, in lines."""
    return [
        line.rstrip(",").replace("\0", " ") for line in _wrap(", ".join(i.replace(" ", "\0") for i in items), width)
    ]


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


class Source(ABC):
    """A routine's body as `lines`, and the names of everything that a template has to declare."""

    continuation: ClassVar[str]  # what ends a line that goes on

    def __init__(self, routine: Routine, scope: Scope, table_stem: str = "table") -> None:
        self.routine, self._scope = routine, scope
        self._counts: Counter[str] = Counter()
        arrays = [routine.weights, *(given.array for given in routine.arguments)]
        self.names = {a: name for a, (_, name) in zip(arrays, scope.add_all([a.name for a in arrays]), strict=True)}
        self.parameters = list(self.names.values())
        self.tables = [array for array in routine.reads() if array.values is not None]
        self.names |= {array: self._name(table_stem) for array in self.tables}
        self.names |= {array: self._name("a") for array in routine.locals}
        self.counters: dict[int, str] = {}  # by depth
        self.lines: list[str] = []
        self._block(routine.statements, 1)

    @abstractmethod
    def literal(self, value: Any, type: str) -> Text: ...

    @abstractmethod
    def element(self, array: Array, index: str) -> str: ...

    @abstractmethod
    def load(self, array: Array, element: str) -> Text: ...

    @abstractmethod
    def operation(self, node: Expr, *args: Text) -> Text:
        """Anything but + - * /, which this class prints."""

    @abstractmethod
    def define(self, name: str, type: str, value: str) -> str: ...

    @abstractmethod
    def store(self, array: Array, element: str, value: str) -> str: ...

    @abstractmethod
    def loop(self, counter: str, count: int) -> tuple[str, str]:
        """The lines before and after its body."""

    def expression(self, node: Expr, *args: Text) -> Text:
        if node.op == "constant":
            return self.literal(node.value, node.type)
        if node.op == "counter":
            return self.counters[node.data[0]], ATOM
        if node.op == "load":
            array = self._array(node)
            return self.load(array, self.element(array, args[0][0]))
        if node.op in _ARITHMETIC:
            symbol, level = _ARITHMETIC[node.op]
            return f"{bracket(args[0], level)} {symbol} {bracket(args[1], level + 1)}", level
        return self.operation(node, *args)

    def _array(self, load: Expr) -> Array:
        return self.routine.space.get(load.data[0], load.data[0])

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return self._scope.add(f"{stem}{self._counts[stem]}")

    def _line(self, text: str, depth: int) -> None:
        indent = "  " * min(depth, 8)
        self.lines.append(indent + f"{self.continuation}\n{indent}    ".join(_wrap(text, 112 - len(indent))))

    def _block(self, statements: Sequence[Statement], depth: int) -> None:
        for statement in statements:
            if isinstance(statement, Assign):
                self._assign(statement, depth)
                continue
            if (level := statement.counter.data[0]) not in self.counters:
                self.counters[level] = self._name("i")
            before, after = self.loop(self.counters[level], statement.count)
            self._line(before, depth)
            self._block(statement.body, depth + 1)
            self._line(after, depth)

    def _assign(self, assign: Assign, depth: int) -> None:
        needed = nodes(assign.needs())
        uses = Counter([*assign.needs(), *(arg for node in needed for arg in node.args)])
        early = set(assign.needs()) if len(assign.places) > 1 else set()  # a store must not change a later value
        texts: dict[Expr, Text] = {}
        for node in needed:
            texts[node] = text = self.expression(node, *(texts[arg] for arg in node.args))
            shared = uses[node] > 1 and node.op != "load" and node.type != "index"
            if node.args and (shared or node in early or len(text[0]) > _LONGEST_EXPRESSION):
                texts[node] = self._name("t"), ATOM
                self._line(self.define(texts[node][0], node.type, text[0]), depth)
        for place, value in zip(assign.places, assign.values, strict=True):
            array = self._array(place)
            self._line(self.store(array, self.element(array, texts[place.args[0]][0]), texts[value][0]), depth)
