"""Records the functions that torch calls back, as nested definitions: transforms, checkpoints, closures and hooks."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adbisect.model.places import Place
from adbisect.model.transcript import Statement
from adbisect.probes import private
from adbisect.probes.bytecode import return_line
from adbisect.probes.patches import Patches
from adbisect.probes.transcript import spelling
from adbisect.probes.transcript.ambient import current_modes
from adbisect.probes.transcript.scopes import Scope
from adbisect.probes.transcript.scribe import Scribe
from adbisect.probes.transcript.spelling import Unwritable

# These take a function and return one: grad(f)(x).
_TRANSFORMS = {"torch.func": "grad grad_and_value vmap jacrev jacfwd hessian functionalize", "torch": "vmap"}
# These take a function and its arguments at once: checkpoint(f, x).
_CALLERS = {
    "torch.func": "vjp jvp",
    "torch.autograd": "gradcheck gradgradcheck",
    "torch.autograd.functional": "vjp jvp jacobian hessian vhp hvp",
    "torch.utils.checkpoint": "checkpoint",
}


class Callback:
    """A function whose first call is recorded as the body of a definition."""

    def __init__(self, scribe: Scribe, function: Any, name: str | None = None, method: bool = False) -> None:
        self.scribe, self.function, self.method = scribe, function, method
        own_name = getattr(function, "__name__", "f")
        self.name = name or scribe.fresh(own_name if own_name.isidentifier() and own_name != "wrapper" else "f")
        self.definition = Statement(f"def {self.name}(*args):", self.name, "definition")
        self.scope = Scope(self.definition.body, scribe.scope.modes, scribe.scope, in_function=method)
        self.recorded = False
        self.decorators = ""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.recorded:
                return function(*args, **kwargs)
            self.recorded = True
            self.definition.body.clear()
            with scribe.paused():
                return self._record(args, kwargs)

        self.wrapper = functools.wraps(function)(wrapper) if method else wrapper

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scribe, outer = self.scribe, self.scribe.scope
        self.scope.modes, scribe.scope = current_modes(), self.scope
        try:
            self._write_header(args, kwargs)
            try:
                with scribe.resumed():
                    result = self.function(*args, **kwargs)
            except Exception:
                self.scope.statements.append(Statement(f"return {self._stand_in(args)}", role="effect"))
                raise
            if result is not None:
                code = f"return {spell_or_none(scribe, result)}"
                self.scope.statements.append(Statement(code, None, "effect", self._exit()))
            return result
        finally:
            scribe.scope = outer

    def _stand_in(self, args: tuple[Any, ...]) -> str:
        """What a body returns if it fails first, so that the reproducer is valid apart from its failure."""
        if self.name == "backward":
            return "None, " * len(args[0].needs_input_grad)
        tensor = next((leaf for leaf in private.leaves(args) if isinstance(leaf, Tensor)), None)
        return "0.0" if tensor is None else self.scribe.spell(tensor) + ".sum()" * (not self.method)

    def _write_header(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hints: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            hints = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = []
        for value, hint in zip(args, [*hints, *["x"] * len(args)]):
            names.append("ctx" if isinstance(value, private.FUNCTION_CONTEXT) else self.scribe.fresh(hint))
            if not isinstance(value, float | nn.Module):
                self.scribe.bind(value, names[-1])
        for name, value in kwargs.items():
            self.scribe.bind(value, name)
        self.definition.code = f"{self.decorators}def {self.name}({', '.join([*names, *kwargs])}):"

    def _exit(self) -> Place | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        file = code and self.scribe.session.user.name(code.co_filename)
        if not code or not file:
            return None
        own = {line for _, _, line in code.co_lines()}
        ran = [each.place.line for each in self.scope.statements if each.place and each.place.line in own]
        line = return_line(code, ran[-1] if ran else 0)
        return Place(file, line) if line else None


def spell_or_none(scribe: Scribe, value: Any) -> str:
    """For an argument that only the callback reads, which has its own copy of every constant."""
    try:
        return scribe.spell(value)
    except Unwritable:
        return "None"


def install(scribe: Scribe, patches: Patches) -> None:
    for table, around in ((_TRANSFORMS, _transform), (_CALLERS, _caller)):
        for module, names in table.items():
            for name in names.split():
                callee = "torch.vmap" if name == "vmap" else f"{module}.{name}"
                patches.wrap(importlib.import_module(module), name, partial(around, scribe, callee))
    patches.wrap(torch, "compile", partial(_compile, scribe))


def register_hook(scribe: Scribe, register: Any, name: str, tensor: Tensor, hook: Any) -> Any:
    callback = Callback(scribe, hook)
    code = f"{scribe.spell(tensor)}.{name}({callback.name})"
    return scribe.record(code, partial(register, tensor, callback.wrapper), "handle", "effect", [callback.definition])


def _transform(scribe: Scribe, callee: str, transform: Any, function: Any, *options: Any, **keywords: Any) -> Any:
    if not scribe.listening:
        return transform(function, *options, **keywords)
    made_at = scribe.statement("").place

    def transformed(*args: Any, **kwargs: Any) -> Any:
        if not scribe.listening:
            return transform(function, *options, **keywords)(*args, **kwargs)
        with scribe.paused():
            callback = Callback(scribe, function)
            settings = {key: spell_or_none(scribe, value) for key, value in keywords.items()}
            maker = spelling.call(callee, [callback.name, *(spell_or_none(scribe, each) for each in options)], settings)
            made = Statement(maker, scribe.fresh(f"{callee.rpartition('.')[2]}_fn"), place=made_at)
            arguments = {key: spell_or_none(scribe, value) for key, value in kwargs.items()}
            code = spelling.call(made.target or "", [spell_or_none(scribe, each) for each in args], arguments)
            run = partial(transform(callback.wrapper, *options, **keywords), *args, **kwargs)
            return scribe.record(code, run, "out", definitions=[callback.definition, made])

    transformed.__name__ = f"{callee.rpartition('.')[2]}_fn"
    return transformed


def _caller(scribe: Scribe, callee: str, caller: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if not scribe.listening:
        return caller(function, *args, **kwargs)
    with scribe.paused():
        callback = Callback(scribe, function)
        keywords = {key: spell_or_none(scribe, value) for key, value in kwargs.items() if not callable(value)}
        code = spelling.call(callee, [callback.name, *(spell_or_none(scribe, each) for each in args)], keywords)
        run = partial(caller, callback.wrapper, *args, **kwargs)
        result = scribe.record(code, run, "out", definitions=[callback.definition])
        if callee == "torch.func.vjp":
            pullback = f"{scribe.scope.statements[-1].target}[1]"
            return result[0], partial(_pull_back, scribe, pullback, result[1]), *result[2:]
        return result


def _pull_back(scribe: Scribe, callee: str, pullback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not scribe.listening:
        return pullback(*args, **kwargs)
    with scribe.paused():
        return scribe.record(scribe.spell_call(callee, args, kwargs), partial(pullback, *args, **kwargs), "gradients")


def _compile(scribe: Scribe, compile_: Any, model: Any = None, **options: Any) -> Any:
    """The call is written as compiled and run eagerly, since a compiler would trace the recorder."""
    if model is None:
        return partial(_compile, scribe, compile_, **options)
    compiled = _transform(scribe, "torch.compile", lambda function, **_: function, model, **options)
    if not isinstance(model, nn.Module):
        return functools.wraps(model)(lambda *args, **kwargs: compiled(*args, **kwargs))

    class Compiled(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self._modules["_orig_mod"] = model

        def __getattr__(self, name: str) -> Any:
            return model if name == "_orig_mod" else getattr(model, name)

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

    return Compiled()
