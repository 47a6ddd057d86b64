"""A fresh tensor that stands in for a computed one."""

import ast
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adbisect.model.transcript import TensorFacts
from adbisect.reducer.syntax import changed, expression

_SPECIAL = {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}


@dataclass(frozen=True)
class Leaf:
    shape: tuple[int, ...]
    dtype: str = "float32"
    requires_grad: bool = False
    device: str = "cpu"
    fill: str = "1"
    values: tuple[Any, ...] | None = None  # flat; they take the place of `fill`
    cloned: bool = False  # in-place writes treat a leaf that requires grad differently
    hint: str = ""  # a better name than its variable's

    @classmethod
    def like(cls, facts: TensorFacts) -> "Leaf":
        is_index = "int" in facts.dtype
        return cls(facts.shape, facts.dtype, facts.requires_grad, facts.device, "0" if is_index else "1")

    def resized(self, shape: tuple[int, ...], from_end: bool = False) -> "Leaf":
        """With fewer elements. Recorded values keep their first ones, or their last."""
        if self.values is None:
            return replace(self, shape=shape)
        kept = np.array(self.values, dtype=object).reshape(self.shape)
        if len(shape) == len(self.shape):
            kept = np.asarray(kept[tuple(slice(-size, None) if from_end else slice(size) for size in shape)])
        flat = kept.reshape(-1).tolist()
        return replace(self, shape=shape, values=tuple((flat * math.prod(shape))[: math.prod(shape)]))

    def node(self) -> ast.expr:
        sizes = ", ".join(map(str, self.shape)) or "()"
        implied = {"float32"}
        if self.values is not None and self.values:
            numbers = np.array([_number(value, self.dtype) for value in self.values], dtype=object)
            start = "tensor(" + str(numbers.reshape(self.shape).tolist()).replace("'", "")
            implied |= {"int64", "bool"}
        elif self.fill in ("0", "1"):
            start = f"{'ones' if self.fill == '1' else 'zeros'}({sizes}"
        else:
            start = f"full({self.shape}, {_number(self.fill, self.dtype)}"
            implied |= {"int64"}
        options = [
            f", dtype=torch.{self.dtype}" * (self.dtype not in implied),
            f", device={self.device!r}" * (self.device != "cpu"),
            ", requires_grad=True" * self.requires_grad,
        ]
        return changed(expression(f"torch.{start}{''.join(options)}){'.clone()' * self.cloned}"), leaf=self)


def leaf_of(node: ast.AST | None) -> Leaf | None:
    return getattr(node, "leaf", None)


def _number(value: Any, dtype: str) -> str:
    if dtype == "bool" or "int" in dtype:
        return str(value)
    if str(value) in _SPECIAL:
        return _SPECIAL[str(value)]
    # The shortest digits that give the same number again.
    return repr(float(value) if dtype == "float64" else float(str(np.float32(value))))
