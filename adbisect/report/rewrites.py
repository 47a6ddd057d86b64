"""Edits of the user's source that may mend a failure. Each says what a node would become, or None."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from adbisect.model.places import Place
from adbisect.reducer import syntax
from adbisect.reducer.reduce import Reduction

# Given a node and its text as the user wrote it. A newline in the result keeps the node's indentation.
Rewrite = Callable[[ast.AST, str], str | None]

_GUARDS = {
    "acos": ".clamp(-1 + 1e-6, 1 - 1e-6)", "asin": ".clamp(-1 + 1e-6, 1 - 1e-6)",
    "sqrt": ".clamp(min=1e-12)", "log": ".clamp(min=1e-12)",
}  # fmt: skip


@dataclass(frozen=True)
class Idea:
    title: str
    rewrite: Rewrite
    place: Place | None = None  # None applies it wherever it fits


def ideas(reduction: Reduction) -> Iterator[Idea]:
    failure, cause, suspect = reduction.baseline.failure, reduction.diagnosis.cause, reduction.suspect
    cures = {remedy.name: remedy.argument for remedy in reduction.diagnosis.cures}
    kind = cause.kind if cause else None
    if kind == "inplace" or "out_of_place" in cures:
        yield Idea("write to a copy", _out_of_place, suspect)
        yield Idea("use activations that are not in place", _keyword_off("inplace"))
    if failure.carried:
        yield Idea("detach the state when it is reset", _detached_write, suspect)
    if cause and kind == "uninit":
        yield Idea("allocate zeros", _in_callee(r"empty(?=(_like)?$)", "zeros"), cause.clues[0].place)
    if kind == "nonfinite":
        yield Idea("keep the operand inside the domain", _guarded, suspect)
    if cause and kind == "promotion" and (dtypes := cause.signature.split())[1:]:
        for clue in cause.clues[:1]:
            makers = "as_tensor|from_numpy|tensor"
            yield Idea(f"make the operand {dtypes[0]}", _followed_by(makers, f".to(torch.{dtypes[0]})"), clue.place)
    if counts := re.search(r"number of gradients \(expected (\d+), got (\d+)", failure.message):
        yield Idea("return one gradient for each argument", _padded(int(counts[1]) - int(counts[2])), suspect)
    if "deepcopy protocol" in failure.message:
        yield Idea(
            "use the parametrization", _in_callee(r"(?<=utils\.)(?=(weight|spectral)_norm)", "parametrizations.")
        )
    if cures.get("eval_mode") == "BatchNorm":
        yield Idea("keep no running statistics", _with_keyword(r"BatchNorm\dd", "track_running_stats=False"))
    for remedy, idea in {
        "allow_unused": Idea(
            "take zeros for unused inputs", _with_keyword("grad", "materialize_grads=True"), failure.place
        ),
        "reshape_for_view": Idea("use reshape", _in_callee(r"\.view$", ".reshape"), failure.place),
        "sum_first": Idea("sum the loss", _in_callee(r"\.backward$", ".sum().backward"), failure.place),
        "no_inference": Idea("use no_grad", _in_callee(r"inference_mode$", "no_grad")),
        "math_attention": Idea("switch the fused attention kernels off", _math_attention),
        "independent_draws": Idea("draw anew for each example", _with_keyword("vmap", 'randomness="different"')),
        "no_checkpoint": Idea("use the checkpoint that is not reentrant", _keyword_off("use_reentrant")),
        "no_compile": Idea("leave this model uncompiled", _uncompiled),
        "dense_gradients": Idea("use dense gradients", _keyword_off("sparse")),
        "find_unused": Idea(
            "let DDP look for unused parameters",
            _with_keyword("DistributedDataParallel|DDP", "find_unused_parameters=True"),
        ),
    }.items():
        if remedy in cures:
            yield idea


def _operand(node: ast.expr) -> str:
    """As it must be written before a dot."""
    plain = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return ast.unparse(node) if plain else f"({ast.unparse(node)})"


def _is_write(node: ast.AST) -> bool:
    return bool(re.fullmatch(r"[^_].*[^_]_", syntax.callee(node)))


def _out_of_place(node: ast.AST, text: str) -> str | None:
    match node:
        case ast.AugAssign(target=ast.Subscript(value=tensor)) | ast.Assign(targets=[ast.Subscript(value=tensor)]):
            return f"{ast.unparse(tensor)} = {_operand(tensor)}.clone()\n{text}"
        case ast.AugAssign(target=target, op=operator, value=value):
            return f"{ast.unparse(target)} = {ast.unparse(ast.BinOp(target, operator, value))}"
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=tensor)) as call) if _is_write(call):
            return f"{ast.unparse(tensor)} = {_operand(tensor)}.clone()\n{text}"
        case ast.Call() if _is_write(node):
            return text.replace(f".{syntax.callee(node)}(", f".{syntax.callee(node)[:-1]}(")
    return None


def _detached_write(node: ast.AST, text: str) -> str | None:
    name = syntax.callee(node)
    return text.replace(f".{name}(", f".detach_().{name}(") if _is_write(node) else None


def _guarded(node: ast.AST, text: str) -> str | None:
    guard = _GUARDS.get(syntax.callee(node).replace("arc", "a"))
    if not guard or not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return None
    if node.args:
        return f"{ast.unparse(node.func)}({_operand(node.args[0])}{guard})"
    return f"{_operand(node.func.value)}{guard}.{node.func.attr}()"


def _math_attention(node: ast.AST, text: str) -> str | None:
    switches = [f"torch.backends.cuda.enable_{kernel}_sdp(False)" for kernel in ("flash", "mem_efficient")]
    is_import = isinstance(node, ast.Import) and ast.unparse(node) == "import torch"
    return "\n".join([text, *switches]) if is_import else None


def _uncompiled(node: ast.AST, text: str) -> str | None:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.compile" and node.args:
        return ast.unparse(node.args[0])
    return None


def _padded(missing: int) -> Rewrite:
    return lambda node, text: text + ", None" * missing if isinstance(node, ast.Return) and missing > 0 else None


def _keyword_off(name: str) -> Rewrite:
    def rewrite(node: ast.AST, text: str) -> str | None:
        changed = re.sub(rf"""(^{name} ?= ?|["']{name}["']: ?)True\b""", r"\1False", text)
        return changed if isinstance(node, ast.keyword | ast.Dict) and changed != text else None

    return rewrite


def _followed_by(callees: str, suffix: str) -> Rewrite:
    return lambda node, text: text + suffix if re.fullmatch(callees, syntax.callee(node)) else None


def _with_keyword(callees: str, keyword: str) -> Rewrite:
    def rewrite(node: ast.AST, text: str) -> str | None:
        return f"{text[:-1].rstrip().rstrip(',')}, {keyword})" if re.fullmatch(callees, syntax.callee(node)) else None

    return rewrite


def _in_callee(pattern: str, replacement: str) -> Rewrite:
    def rewrite(node: ast.AST, text: str) -> str | None:
        changed = re.sub(pattern, replacement, text) if isinstance(node, ast.Attribute) else text
        return changed if changed != text else None

    return rewrite
