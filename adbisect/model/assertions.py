"""Finds the condition behind an assertion that failed."""

import ast
from collections.abc import Iterator


def statements_at(tree: ast.AST, line: int) -> list[ast.stmt]:
    """The statements that span `line`, outermost first."""
    found = []
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            found = [child, *statements_at(child, line)]
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            found = statements_at(child, line) or found
    return found


def assertion_at(tree: ast.AST, line: int) -> ast.stmt | None:
    """The `assert`, the `if` around a `raise`, or the call of an assertion helper, at `line`."""
    chain = statements_at(tree, line)
    if chain and isinstance(chain[-1], ast.Raise):
        for outer in reversed(chain):
            if isinstance(outer, ast.If):
                return outer
            if isinstance(outer, ast.FunctionDef):
                break
    return chain[-1] if chain else None


def condition_of(assertion: ast.stmt) -> ast.expr | None:
    if isinstance(assertion, ast.Assert | ast.If):
        return assertion.test
    return assertion.value if isinstance(assertion, ast.Expr) else None


def references(node: ast.AST) -> Iterator[ast.expr]:
    """The longest chains such as `model.layers[0].weight` in `node`: what can be looked up without calling anything."""
    if isinstance(node, ast.expr) and is_reference(node):
        yield node
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        for part in (node.func.value, *node.args, *node.keywords):
            yield from references(part)
    else:
        for child in ast.iter_child_nodes(node):
            yield from references(child)


def is_reference(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant | ast.Name | ast.UnaryOp) and is_reference(node.value)
    return is_reference(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
