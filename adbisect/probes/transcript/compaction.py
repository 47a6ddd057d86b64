"""Keeps a long run's transcript short: old values become inputs, and old effects are forgotten."""

from collections.abc import Iterator
from dataclasses import replace

from adbisect.model.transcript import VARIABLE, Statement, TensorFacts
from adbisect.probes.transcript.scopes import Scope

MOST_STATEMENTS = 24_000


def compact(top: Scope, facts: dict[str, TensorFacts]) -> None:
    old, recent = top.statements[: -MOST_STATEMENTS // 2], top.statements[-MOST_STATEMENTS // 2 :]
    top.known = {key: known for key, known in top.known.items() if known.alive() is not None}
    needed = {name for statement in recent for name in _names(statement)}
    needed |= {name for known in top.known.values() for name in (known.name, known.whole) if isinstance(name, str)}
    kept = []
    for statement in reversed(old):
        if statement.role != "setting" and statement.target not in needed:
            continue
        if statement.target in facts and statement.role != "part":
            statement = replace(statement, code="", role="input")
        needed.update(_names(statement))
        kept.append(statement)
    top.statements[:] = [*reversed(kept), *recent]
    for name in facts.keys() - needed:
        del facts[name]


def _names(statement: Statement) -> Iterator[str]:
    yield from VARIABLE.findall(f"{statement.target} {statement.code}")
    for inner in statement.body:
        yield from _names(inner)
