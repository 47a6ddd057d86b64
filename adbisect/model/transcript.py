"""The calls that a program made into torch, as flat Python.

Each value is assigned once. Its name is a hint and a number, `scores__12`; the number goes when the result is written.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from adbisect.model.places import Place

VARIABLE = re.compile(r"\b[^\W\d]\w*__\d+\b")
UNNAMED = ("out", "total", "product", "part", "pieces", "outputs", "value", "saved")  # hints that say next to nothing


@dataclass(frozen=True)
class TensorFacts:
    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool = False
    device: str = "cpu"
    node: str | None = None  # the name of its grad_fn
    plain: bool = True  # dense, and of no subclass, so that torch.ones can stand in for it
    extremes: tuple[str, ...] = ()  # its least and greatest values, and "nan" if it holds one
    values: Any = None  # flat, where they are few enough to keep


@dataclass(frozen=True)
class Block:
    """A `with` statement in force."""

    code: str
    place: Place | None


@dataclass
class Statement:
    code: str  # an expression or a statement; for a definition, its header
    target: str | None = None
    # A "value" only matters if it is used. An "effect" may matter anyway, and a "setting" changes all that follows.
    # An "input" came from outside torch and has no code. A "part" only names a piece of another value.
    role: Literal["value", "part", "input", "effect", "setting", "assertion", "definition"] = "value"
    place: Place | None = None
    blocks: tuple[Block, ...] = ()
    body: list[Statement] = field(default_factory=list)
    raised: bool = False
    backward_passes: int = 0  # how many had ended before it


@dataclass
class Transcript:
    statements: list[Statement]
    facts: dict[str, TensorFacts]
