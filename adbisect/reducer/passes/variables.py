"""Writes a constant where its name stood, and a called function's body where the call stood."""

import ast
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

from adbisect.reducer import syntax
from adbisect.reducer.gate import Proposal
from adbisect.reducer.program import Program
from adbisect.reducer.search import Knowledge


def inline_constants(program: Program, knowledge: Knowledge) -> Iterator[Proposal]:
    """Also `cfg.width`, where the project gives `width` one constant value."""
    nodes = [node for tree in program.trees.values() for node in ast.walk(tree)]
    values: dict[str, set[str]] = {}
    for node in nodes:
        for name, value in _bindings(node):
            if isinstance(value, ast.Constant):
                values.setdefault(name, set()).add(repr(value.value))
    in_formula = {
        id(part) for node in program.statements() if syntax.marks(node).pinned for part in syntax.own_nodes(node)
    }
    for name, known in values.items():
        reads = [
            node for node in nodes
            if getattr(node, "id", getattr(node, "attr", None)) == name
            and isinstance(getattr(node, "ctx", None), ast.Load) and id(node) not in in_formula
        ]  # fmt: skip
        if len(known) == 1 and reads and min(known) != "Ellipsis":
            edits: dict[ast.AST, syntax.Replacement] = {node: syntax.expression(min(known)) for node in reads}
            constants = [node for node in program.editable() if syntax.target_of(node) == name]
            edits |= {node: None for node in constants if isinstance(getattr(node, "value", None), ast.Constant)}
            yield Proposal(name, partial(program.edited, edits))


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        yield getattr(target, "id", getattr(target, "attr", "")), node.value
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value
    elif isinstance(node, ast.arguments):
        yield from ((arg.arg, value) for arg, value in zip(reversed(node.args), reversed(node.defaults)))


def inline_functions(program: Program, knowledge: Knowledge) -> Iterator[Proposal]:
    for tree in program.trees.values():
        reads = syntax.read_counts([tree])
        functions = {node.name: node for node in syntax.statements(tree) if _is_simple_function(node)}
        for site in syntax.statements(tree):
            for call in syntax.own_nodes(site):
                if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or syntax.marks(site).pinned:
                    continue
                function = functions.get(call.func.id)
                if isinstance(function, ast.FunctionDef) and reads[function.name] == 1:
                    yield Proposal(syntax.identity(call), partial(_inlined, program, site, call, function))


def _is_simple_function(node: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    if not isinstance(node, ast.FunctionDef) or node.decorator_list or node.args.vararg or node.args.kwarg:
        return False
    exits = [part for part in ast.walk(node) if isinstance(part, ast.Return | ast.Yield | ast.Global | ast.Nonlocal)]
    return exits in ([], [node.body[-1]])


def _inlined(program: Program, site: ast.stmt, call: ast.Call, function: ast.FunctionDef) -> Program | None:
    names = [arg.arg for arg in function.args.args]
    given = dict(zip(reversed(names), reversed(function.args.defaults))) | dict(zip(names, call.args))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if site in syntax.statements(function) or any(isinstance(value, ast.Starred) for value in call.args):
        return None
    used = Counter(read for node in function.body for read in syntax.names_read(node))
    body: list[ast.stmt] = [
        syntax.changed(ast.Assign([ast.Name(name, ast.Store())], value), marks=syntax.marks(site), lineno=0)
        for name, value in given.items()
        if used[name] and getattr(value, "id", None) != name
    ]
    *steps, last = function.body
    if not isinstance(last, ast.Return) or last.value is None:
        rest = (
            []
            if isinstance(site, ast.Expr) and site.value is call
            else [syntax.rewrite(site, {call: ast.Constant(None)})]
        )
        return program.edited({function: None, site: [*body, *steps, *[last][isinstance(last, ast.Return) :], *rest]})
    origins = (*syntax.marks(last).origins, *syntax.marks(site).origins)
    merged = syntax.marked(syntax.rewrite(site, {call: last.value}), origins=origins, pinned=syntax.marks(last).pinned)
    return program.edited({function: None, site: [*body, *steps, merged]})
