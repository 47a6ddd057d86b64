"""A program as a value: its syntax trees, its text, its size, and where each statement came from."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from adbisect.model.assertions import statements_at
from adbisect.model.places import Place
from adbisect.reducer import syntax
from adbisect.reducer.leaves import leaf_of
from adbisect.runner.request import Launch, Request

STANDALONE = Launch("repro.py")
_ALWAYS_BOUND = {*dir(builtins), "__file__", "__class__", "__path__"}
_TOKEN = re.compile(
    r"""#[^\n]*|([A-Za-z]{0,2}(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*")"""
    r"|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?j?|\w+|\.\.\.|->|(?:\*\*|//|<<|>>|[-+*/%@&|^<>=!:])=?|\S)",
    re.DOTALL,
)
_INTEGER = re.compile(r"(?<![\w.])\d{1,18}(?![\w.])")


def count_tokens(text: str) -> int:
    """As Python's tokenizer counts, without comments and layout, but fast enough for every candidate."""
    return sum(map(bool, _TOKEN.findall(text)))


@dataclass(frozen=True, eq=False)
class Program:
    trees: dict[str, ast.Module]
    launch: Launch = STANDALONE
    data: dict[str, str] = field(default_factory=dict)  # the real files that it reads, by the names it gives them
    flat: bool = False  # a transcript: one file, in which each name is assigned once
    cheap_leaves: bool = True  # see `size`

    @property
    def tree(self) -> ast.Module:
        return self.trees[self.launch.entry]

    @cached_property
    def texts(self) -> dict[str, str]:
        return {file: ast.unparse(tree) + "\n" for file, tree in self.trees.items()}

    @cached_property
    def key(self) -> str:
        return repr((self.texts, self.launch, sorted(self.data)))

    @cached_property
    def tokens(self) -> int:
        return sum(map(count_tokens, self.texts.values()))

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The one order of the search. Until the last passes, a fresh leaf counts as less than any operation."""
        values = [getattr(node, "value", None) for node in self.statements()] if self.flat and self.cheap_leaves else []
        discount = sum(count_tokens(ast.unparse(value)) - 2 for value in values if value and leaf_of(value))
        text = re.sub(r"__\d+", "", "".join(self.texts.values()))
        magnitude = sum(map(int, _INTEGER.findall(text)))
        digits = sum(map(len, re.findall(r"\.\d+", text)))
        return (
            self.tokens - discount,
            self.tokens,
            len(re.findall("cuda|mps|xpu", text)),
            magnitude,
            digits,
            len(self.trees) + len(self.data),
        )

    @cached_property
    def undefined(self) -> frozenset[tuple[str, str]]:
        """Names that a file reads and binds nowhere."""
        return frozenset(
            (file, name)
            for file, tree in self.trees.items()
            for name in set(syntax.names_read(tree)) - syntax.names_bound(tree) - _ALWAYS_BOUND
        )

    def statements(self) -> Iterator[ast.stmt]:
        for tree in self.trees.values():
            yield from syntax.statements(tree)

    def editable(self) -> list[ast.stmt]:
        return [node for node in self.statements() if not syntax.marks(node).pinned]

    def edited(self, edits: syntax.Edits) -> "Program":
        return self.mapped(lambda tree: syntax.rewrite(tree, edits))

    def mapped(self, change: Callable[[ast.Module], ast.Module]) -> "Program":
        return replace(self, trees={file: change(tree) for file, tree in self.trees.items()})

    def request(self, **options: Any) -> Request:
        return Request(self.launch, self.texts, self.data, **options)

    def origins_at(self, place: Place | None) -> tuple[Place, ...]:
        """Where the statement at `place` in this program's text came from."""
        if place is None or place.file not in self.trees:
            return (place,) if place else ()
        printed = ast.parse(self.texts[place.file])
        chain = statements_at(printed, place.line)
        for node, original in zip(syntax.statements(printed), syntax.statements(self.trees[place.file])):
            if chain and node is chain[-1]:
                return syntax.marks(original).origins
        return ()

    @property
    def origins(self) -> list[Place]:
        return list(dict.fromkeys(place for node in self.statements() for place in syntax.marks(node).origins))
