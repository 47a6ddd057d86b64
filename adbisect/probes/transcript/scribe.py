"""Writes the transcript: names values, spells arguments and adds statements."""

import contextlib
import keyword
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adbisect.model.transcript import Statement, TensorFacts, Transcript
from adbisect.probes import facts, private
from adbisect.probes.bytecode import assigned_names
from adbisect.probes.transcript import spelling
from adbisect.probes.transcript.ambient import Ambient, current_modes
from adbisect.probes.transcript.compaction import MOST_STATEMENTS, compact
from adbisect.probes.transcript.scopes import Known, Scope
from adbisect.probes.transcript.spelling import Unwritable
from adbisect.runner.session import Session

LONGEST_LIST = 512
RECENT_TENSORS = 1500
LARGEST_KEPT = 1 << 18  # elements
VALUE_BUDGET = 150_000


class Scribe:
    mode: TorchFunctionMode  # set by calls.install

    def __init__(self, session: Session, values: bool, stop_at: int | None) -> None:
        self.session, self.keeps_values, self.stop_at = session, values, stop_at
        self.ambient = Ambient(session.user)
        self.top = self.scope = Scope([], current_modes())
        self.facts: dict[str, TensorFacts] = {}
        self.error: BaseException | None = None
        self.backward_passes = 0
        self.last_truth: tuple[str, bool, Statement] | None = None
        self._inside_torch = False
        self._thread: int | None = threading.get_ident()
        self._numbers, self._calls = count(1), count(1)
        self._open: list[tuple[Scope, list[Statement]]] = []  # the calls that have begun and not ended
        self._raised: deque[tuple[BaseException, Statement]] = deque(maxlen=64)
        self._recent: deque[tuple[str, Tensor]] = deque(maxlen=RECENT_TENSORS)
        self._compact_at = MOST_STATEMENTS

    @property
    def listening(self) -> bool:
        return not self._inside_torch and threading.get_ident() == self._thread

    def give_up(self) -> None:
        self._thread = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._inside_torch = self._inside_torch, True
        try:
            with private.mode_lifted(self.mode):
                yield
        finally:
            self._inside_torch = before

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For the user's code that torch calls back. A device's backward pass does so from another thread."""
        before = self._inside_torch, self._thread
        self._inside_torch, self._thread = False, threading.get_ident()
        try:
            with contextlib.nullcontext() if private.mode_is_active(self.mode) else self.mode:
                yield
        finally:
            self._inside_torch, self._thread = before

    def fresh(self, hint: str) -> str:
        hint = re.sub(r"__+", "_", re.sub(r"\W", "_", re.sub(r"__\d+$", "", hint))).strip("_")
        usable = hint.isidentifier() and not keyword.iskeyword(hint)
        return f"{hint if usable else 'value'}__{next(self._numbers)}"

    def statement(self, code: str, role: Any = "value", target: str | None = None) -> Statement:
        place = self.session.user.place(sys._getframe(1))
        blocks = self.ambient.blocks(self.scope.modes)
        return Statement(code, target, role, place, blocks, backward_passes=self.backward_passes)

    def write(self, code: str, role: Any = "value", hint: str | None = None) -> str:
        """Adds a statement that no call stands behind. With a hint, its value gets a name, which is returned."""
        name = self.fresh(hint) if hint is not None else None
        self.scope.statements.append(self.statement(code, role, name))
        return name or ""

    def record(
        self,
        code: str,
        run: Callable[[], Any],
        hint: str,
        role: Any = "value",
        definitions: Sequence[Statement] = (),
    ) -> Any:
        """Makes the call that `code` spells, and writes it down with its result. To be called while paused."""
        scope = self.scope
        if scope is self.top:
            self._before_top_level_call()
        statement = self.statement(code, role)
        self._open.append((scope, [*definitions, statement]))
        number = next(self._calls)
        self.session.leave_crumb("statement", str(number))
        if number == self.stop_at:
            self.session.stop()
        try:
            result = run()
        except BaseException as error:
            statement.role = "effect"
            self._raised.append((error, statement))
            scope.statements += self._open.pop()[1]
            raise
        written = self._open.pop()[1]
        # A parameter keeps its name through a write, since its layer goes on using it.
        rewritten = role == "effect" and isinstance(result, torch.nn.Parameter) and scope.find(result)
        if _holds_values(result) and not rewritten:
            names = assigned_names(sys._getframe(1)) or ("",)
            statement.target = self.fresh(names[0].strip("_") or hint)
            self.bind(result, statement.target, names[1:])
        elif role == "value" and not definitions:
            return result
        else:
            statement.role = "setting" if role == "setting" else "effect"
        scope.statements += written
        return result

    def _before_top_level_call(self) -> None:
        self.top.statements += [Statement(switch, role="setting") for switch in self.ambient.changed_switches()]
        if len(self.top.statements) > self._compact_at:
            compact(self.top, self.facts)
            self._compact_at = len(self.top.statements) + MOST_STATEMENTS // 2

    def bind(self, value: Any, name: str, part_hints: Sequence[str] = (), scope: Scope | None = None) -> None:
        scope = scope or self.scope
        if isinstance(value, Tensor):
            self.facts[name] = facts.outline(value)
            if self.keeps_values and self.facts[name].plain and value.numel() <= LARGEST_KEPT:
                with private.unobserved():
                    self._recent.append((name, private.unwrapped(value).detach()))
        if isinstance(value, list | tuple | dict):
            hints = dict(enumerate(part_hints))
            for path, key, part in _parts(value):
                hint = hints.get(key, "").strip("_") or (key if isinstance(key, str) else name.rpartition("__")[0])
                scope.learn(part, whole=name, path=path, hint=hint.rpartition(".")[2])
        elif _holds_values(value):
            scope.learn(value, name=name)

    def spell(self, value: Any) -> str:
        """An expression for `value`, in terms of the names in scope. Raises Unwritable where there is none."""
        if isinstance(value, list | tuple | dict) and len(value) > LONGEST_LIST:
            raise Unwritable
        if type(value).__name__ == "PackedSequence":
            return f"torch.nn.utils.rnn.PackedSequence({', '.join(map(self.spell, value))})"
        if isinstance(value, list):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{self.spell(item)}, ' for item in value)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice({self.spell(value.start)}, {self.spell(value.stop)}, {self.spell(value.step)})"
        if name := self.name_of(value):
            return name
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            return self.take_as_input(torch.tensor(value.copy()), "array") + ".numpy()"
        if isinstance(value, Tensor):
            return self.take_as_input(value, "weight" if isinstance(value, torch.nn.Parameter) else "x")
        return spelling.constant(value)

    def spell_call(self, callee: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        keywords = {key: self.spell(value) for key, value in kwargs.items() if key != "generator"}
        return spelling.call(callee, [self.spell(value) for value in args], keywords)

    def name_of(self, value: Any) -> str | None:
        scope = self.scope
        stashed = scope.forward.own(value) if scope.forward and not scope.own(value) else None
        if stashed and scope.forward:
            return self._carry_through_ctx(value, stashed, scope.forward)
        known = scope.find(value)
        if known is None:
            return None
        if known.name is None:
            name = self.write(self._way_to(known), "part", known.hint)
            self.bind(value, name)
            return name
        recorded = self.facts.get(known.name)
        if recorded and (recorded.dtype, recorded.device) != (facts.dtype_name(value.dtype), value.device.type):
            return self.take_as_input(value, known.name.rpartition("__")[0])  # converted behind our back
        return known.name

    def _way_to(self, known: Known) -> str:
        whole = known.whole if isinstance(known.whole, str) else self.name_of(known.whole())
        if whole is None:
            raise Unwritable
        return whole + known.path

    def _carry_through_ctx(self, value: Any, known: Known, forward: Scope) -> str:
        attribute = self.fresh((known.name or "").rpartition("__")[0] or known.hint)
        ends_with_return = bool(forward.statements) and forward.statements[-1].code.startswith("return ")
        stash = Statement(f"ctx.{attribute} = {known.name or self._way_to(known)}", role="effect")
        forward.statements.insert(len(forward.statements) - ends_with_return, stash)
        name = self.write(f"ctx.{attribute}", "part", attribute.rpartition("__")[0])
        self.bind(value, name)
        return name

    def take_as_input(self, tensor: Tensor, hint: str) -> str:
        """Names a tensor that no recorded call made."""
        scope = self.scope if self.scope.in_function else self.top
        statement = self.statement("", "input", self.fresh(hint))
        assert statement.target
        scope.statements.append(statement if scope is self.scope else replace(statement, blocks=()))
        self.bind(tensor, statement.target, scope=scope)
        return statement.target

    def saw(self, error: BaseException) -> bool:
        return any(error is raised for raised, _ in self._raised)

    def report(self) -> None:
        with self.paused():
            for scope, begun in self._open:
                begun[-1].raised, begun[-1].role = self.stop_at is not None, "effect"
                scope.statements += begun
            for error, statement in self._raised:
                statement.raised = error is self.error
                statement.role = "effect" if statement.raised else "value"  # one that the program caught goes unused
            if self.keeps_values:
                self._add_values()
            self.session.emit("transcript", Transcript(self.top.statements, self.facts))

    def _add_values(self) -> None:
        alive = [(known.name, known.alive()) for known in self.top.known.values()]
        budget = VALUE_BUDGET
        for name, tensor in [*reversed(self._recent), *alive]:
            if name in self.facts and not self.facts[name].extremes and tensor is not None:
                self.facts[name] = facts.with_values(self.facts[name], tensor, max(16, min(budget, facts.MOST_VALUES)))
                budget -= len(self.facts[name].values or ())


def _holds_values(result: Any) -> bool:
    """Whether later calls may refer to `result` or to a part of it."""
    if isinstance(result, list | tuple | dict):
        return any(isinstance(part, Tensor) for _, _, part in _parts(result))
    if isinstance(result, Tensor | float):
        return True
    return type(result).__module__.startswith(("torch.nn.", "torch.optim", "torch.distributions", "torch.amp"))


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, list | tuple | dict):
            yield from _parts(item, f"{path}[{key!r}]")
        elif isinstance(item, Tensor):
            yield f"{path}[{key!r}]", key, item
