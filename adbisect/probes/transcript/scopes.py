"""Which name each live object has in the transcript."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from adbisect.model.transcript import Statement
from adbisect.probes.transcript.ambient import Modes


@dataclass
class Known:
    """An object's name; or, until it is first used, the way to it from a named one."""

    alive: Callable[[], Any]
    name: str | None = None
    whole: Any = None  # a name, or a layer, whose name may change
    path: str = ""
    hint: str = ""


@dataclass(eq=False)
class Scope:
    """The top level, or the body of one callback."""

    statements: list[Statement]
    modes: Modes
    parent: "Scope | None" = None
    in_function: bool = False  # a method of a custom Function
    forward: "Scope | None" = None  # for a backward: the scope that filled its ctx
    known: dict[int, Known] = field(default_factory=dict)

    def learn(self, value: Any, **details: Any) -> None:
        alive = (lambda: value) if isinstance(value, float) else weakref.ref(value)
        self.known[id(value)] = Known(alive, **details)

    def own(self, value: Any) -> Known | None:
        known = self.known.get(id(value))
        return known if known and known.alive() is value else None

    def find(self, value: Any) -> Known | None:
        return self.own(value) or (self.parent.find(value) if self.parent else None)
