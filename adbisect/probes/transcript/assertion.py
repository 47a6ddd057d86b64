"""Writes the user's failing assertion into the transcript, with its own condition."""

import ast
import builtins
import contextlib
import copy
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from adbisect.model.assertions import condition_of, is_reference, references
from adbisect.model.failure import Failure, headline
from adbisect.model.transcript import Statement
from adbisect.probes.transcript.scribe import Scribe
from adbisect.probes.transcript.spelling import Unwritable
from adbisect.runner.describe import entries_of, failed_assertion, failing_expression, helper_arguments, look_up

_MODULES = {"torch": "torch", "numpy": "np", "math": "math"}
_UNITTEST = {
    "assertTrue": "{}", "assertFalse": "not ({})", "assertEqual": "({}) == ({})", "assertNotEqual": "({}) != ({})",
    "assertLess": "({}) < ({})", "assertLessEqual": "({}) <= ({})", "assertGreater": "({}) > ({})",
    "assertGreaterEqual": "({}) >= ({})", "assertIsNone": "({}) is None", "assertIsNotNone": "({}) is not None",
}  # fmt: skip


def record(scribe: Scribe, error: BaseException, failure: Failure) -> None:
    found = failed_assertion(error, scribe.session.user)
    condition = found and condition_of(found[0])
    if scribe.scope is not scribe.top:
        return
    if not found or condition is None:
        return _record_plain_error(scribe, error, failure)
    assertion, frame = found
    helper = condition.func if isinstance(assertion, ast.Expr) and isinstance(condition, ast.Call) else None
    if helper and isinstance(condition, ast.Call):
        condition = _with_results_of_calls(scribe, condition, helper_arguments(error, frame))
    if isinstance(condition, ast.Call) and getattr(helper, "attr", None) in _UNITTEST:
        text = _UNITTEST[getattr(helper, "attr", "")].format(*map(ast.unparse, condition.args))
        condition, helper = ast.parse(text, mode="eval").body, None
    negated = (
        isinstance(assertion, ast.If) and failure.place and failure.place.line > (assertion.body[-1].end_lineno or 0)
    )
    try:
        text = _translate(scribe, condition, frame)
    except Unwritable:
        if helper or not (text := _last_truth(scribe, assertion, bool(negated))):
            return
    if helper:
        code = text
    elif isinstance(assertion, ast.If):
        kind = type(error).__name__
        if not hasattr(builtins, kind):
            scribe.top.statements.append(Statement(f"class {kind}(Exception): pass", role="setting"))
        code = f"if {'not ' * bool(negated)}({text}): raise {kind}({headline(failure.message)[:60]!r})"
    else:
        code = f"assert {text}"
    scribe.top.statements.append(Statement(code, None, "assertion", failure.place, raised=True))


def _record_plain_error(scribe: Scribe, error: BaseException, failure: Failure) -> None:
    """Python itself stumbled over something from torch, as in `0.1 * weight.grad` where that is None."""
    entry = entries_of(error)[-1]
    if "'NoneType'" in failure.message and not scribe.saw(error) and (expression := failing_expression(entry)):
        with contextlib.suppress(Unwritable):
            code = _translate(scribe, expression, entry.tb_frame)
            scribe.top.statements.append(Statement(code, None, "assertion", failure.place, raised=True))


def _with_results_of_calls(scribe: Scribe, call: ast.Call, given: list[Any]) -> ast.Call:
    call = copy.copy(call)
    names = [scribe.name_of(value) if isinstance(value, Tensor) else None for value in given] + [None] * len(call.args)
    call.args = [
        ast.Name(name, ast.Load()) if name and any(isinstance(part, ast.Call) for part in ast.walk(arg)) else arg
        for arg, name in zip(call.args, names)
    ]
    return call


def _last_truth(scribe: Scribe, assertion: ast.stmt, negated: bool) -> str:
    """The tensor whose truth decided the condition, for conditions that call the user's own functions."""
    if scribe.last_truth is None:
        return ""
    name, truth, statement = scribe.last_truth
    if not statement.place or not assertion.lineno <= statement.place.line <= (assertion.end_lineno or 0):
        return ""
    for earlier in reversed(scribe.top.statements):
        if earlier.target == name:
            earlier.role = "assertion"
            break
    failed_when = isinstance(assertion, ast.If) and not negated
    return name if truth == failed_when else f"not {name}"


def _translate(scribe: Scribe, condition: ast.expr, frame: FrameType) -> str:
    condition = copy.deepcopy(condition)
    spelled: dict[ast.AST, str] = {}
    for call in ast.walk(condition):
        match call:
            case ast.Call(func=ast.Attribute(value=owner, attr="parameters")) if is_reference(owner):
                if isinstance(module := look_up(owner, frame), nn.Module):
                    spelled[call] = scribe.spell(list(module.parameters()))
                    spelled[owner] = ""
    for reference in references(condition):
        if reference not in spelled and (text := _spell_reference(scribe, reference, frame)):
            spelled[reference] = text

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return ast.parse(spelled[node], mode="eval").body if node in spelled else self.generic_visit(node)

    return ast.unparse(Replace().visit(condition))


def _spell_reference(scribe: Scribe, reference: ast.expr, frame: FrameType) -> str | None:
    """`model.head.weight.grad` becomes `weight__7.grad`. None leaves the reference as it is."""
    chain = [reference]
    while isinstance(chain[0], ast.Attribute | ast.Subscript):
        chain.insert(0, chain[0].value)
    try:
        values = [look_up(link, frame) for link in chain]
    except NameError:
        return None  # a comprehension's own variable
    for link, value in zip(chain, values):
        rest = ast.unparse(reference)[len(ast.unparse(link)) :]
        if isinstance(value, Tensor) and "[" not in rest:
            return scribe.spell(value) + rest
        if isinstance(value, ModuleType) and (package := value.__name__.partition(".")[0]) in _MODULES:
            return _MODULES[package] + value.__name__[len(package) :] + rest
    value = values[-1]
    if callable(value) and getattr(builtins, getattr(value, "__name__", ""), None) is value:
        return None
    if getattr(value, "__module__", "").startswith("torch.testing"):
        return f"torch.testing.{value.__name__}"
    return scribe.spell(value)
