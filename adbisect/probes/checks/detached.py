"""The graph is cut by accident, so that a parameter which an optimizer steps never gets a gradient."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from adbisect.model.failure import Failure
from adbisect.model.finding import Clue
from adbisect.model.places import Place, UserCode
from adbisect.probes import engine, private
from adbisect.probes.checks.base import Check, Collector, describe, inspected_values
from adbisect.probes.memory import memory_of
from adbisect.probes.operators import Op, Site, tensors_in
from adbisect.probes.tracer import FunctionCall, Tracer

WALKS_FOR_EACH_LINE = 8
MOST_CUTS = 16
_LOGGING = re.compile(
    r"print|\blog(ger|ging)?\.|\.log(_\w+)?\([\"'{]|wandb|writer|\.format\(|\bf[\"']|^\s*(if|while|assert) "
)
_WORDS = {
    "_local_scalar_dense": ("item", "item() or float()"), "detach": ("detach", "detach()"), "data": ("data", ".data"),
    "tolist": ("tolist", "tolist()"), "_to_copy": ("to", "a cast to integers"), "rebuilt": ("tensor", "torch.tensor()"),
    "freeze": ("freeze", "freezing these parameters"),
    "function": ("function", "a reentrant checkpoint or custom Function with no argument that requires grad"),
}  # fmt: skip
_FIXES = {
    "freeze": "leave a parameter that the loss depends on trainable",
    "function": "pass use_reentrant=False, or make an input require grad",
}
_NO_CUTS: frozenset["Cut"] = frozenset()


@dataclass(eq=False)
class Cut:
    """One line's way of taking a value out of the graph."""

    site: Site
    grad_was_off: bool
    sources: set[int] = field(default_factory=set)  # the leaves upstream, and the tensors cut, by identity
    walks: int = 0
    time: int = 0
    left_torch: bool = False  # as a number or an array, where no taint can follow
    reached_loss: bool = False


class Detached(Check):
    kind = "detached"

    def __init__(self, tracer: Tracer, collector: Collector) -> None:
        super().__init__(tracer, collector)
        self.cuts: dict[Site, Cut] = {}
        self.fed: set[int] = set()
        self.starving: dict[int, tuple[Tensor, Site]] = {}  # with the step that first went without their gradient
        self.outside: list[Cut] = []  # those that left torch since the last optimizer step or backward pass
        self.updated_by_hand: set[int] = set()
        self.failed_pass: tuple[BaseException, list[Tensor], list[Tensor]] | None = None
        self.used: set[int] = set()  # the leaves that took part in something since the last backward pass
        self.time = 0
        self.names: dict[int, str] = {}
        self.captured = False  # the running custom Function used a tensor that requires grad
        tracer.patches.wrap(torch, "tensor", self._rebuilt)
        for method in ("requires_grad_", "__setattr__"):
            tracer.patches.wrap(torch.nn.Parameter, method, self._may_freeze)

    @property
    def _in_plain_forward(self) -> bool:
        return not (self.tracer.passes or self.tracer.functions or self.tracer.transforms)

    def after(self, op: Op) -> None:
        if op.phase == "backward" or op.signature.reads_only_shape:
            return
        signature = op.signature
        if signature.written and not op.call:
            if self.starving and not self.tracer.optimizing:  # a target network follows its teacher like this
                self.updated_by_hand.update(id(memory_of(tensor)) for tensor in op.written)
            if self.tracer.optimizing or any(tensor.requires_grad for tensor in op.written):
                return
        carried = _NO_CUTS
        for tensor in op.inputs:
            if tensor.requires_grad and tensor.is_leaf:
                self.used.add(private.identity_of(tensor))
                self.captured = True
            if (cuts := memory_of(tensor).cuts) and (cuts[1] is None or not tensor.requires_grad):
                carried = carried | cuts[0] if carried else cuts[0]
        if signature.name == "_local_scalar_dense":
            self._leave(carried)
        cut_off = [each for each in op.outputs if not (op.call and (each.is_floating_point() or each.is_complex()))]
        if (cut_off or signature.name == "_local_scalar_dense") and not signature.is_view and self._in_plain_forward:
            tracked = [tensor for tensor in op.inputs if tensor.requires_grad]
            # With gradients on, a float result is connected even where no node was seen being made for it.
            cut_off = [each for each in cut_off if not (torch.is_grad_enabled() and each.is_floating_point())]
            if tracked and (cut_off or not op.outputs) and not self.tracer.optimizing:
                cut = self._cut(op.site, tracked)
                self._leave([cut] * (not op.outputs))
                for tensor in cut_off:
                    memory_of(tensor).cuts = (carried | {cut}, None)
        if carried and not signature.is_view:
            carried = (
                carried
                if len(carried) <= MOST_CUTS
                else frozenset(sorted(carried, key=lambda cut: cut.time)[-MOST_CUTS:])
            )
            for tensor in op.outputs:
                memory = memory_of(tensor)
                if memory.cuts is None or signature.written:
                    memory.cuts = (carried, None)

    def escapes(self, tensor: Tensor, how: str, result: Any) -> None:
        if not self._in_plain_forward or how == "from_numpy" or self.tracer.optimizing:
            return
        memory = memory_of(tensor)
        if tensor.requires_grad:
            cut = self._cut(self.tracer.site(how), [tensor])
            if how == "tolist":
                self._leave([cut])
            else:  # the result shares this storage, and differs only in not requiring grad
                memory.cuts = (frozenset([cut]), "shared")
        elif how in ("numpy", "tolist") and memory.cuts:
            self._leave(memory.cuts[0])

    def _rebuilt(self, build: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        result = build(data, *args, **kwargs)
        tracked = [tensor for tensor in tensors_in((data,)) if tensor.requires_grad]
        if tracked and not self.tracer.busy and self._in_plain_forward:
            memory_of(result).cuts = (frozenset([self._cut(self.tracer.site("rebuilt"), tracked)]), None)
        return result

    def _may_freeze(self, method: Any, parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
        before, result = parameter.requires_grad, method(parameter, *args, **kwargs)
        if before and not parameter.requires_grad and not self.tracer.busy:
            memory_of(parameter).cuts = (frozenset([self._cut(self.tracer.site("freeze"), [])]), "shared")
        return result

    def function_begins(self, call: FunctionCall) -> None:
        self.captured = False

    def function_ends(self, call: FunctionCall) -> None:
        """A Function's result requires grad only if an argument does, whatever parameters it used inside."""
        untracked = not any(tensor.requires_grad for tensor in tensors_in(call.args))
        if self.captured and untracked and call.tracks_gradients and self._in_plain_forward:
            cut = self._cut(call.site._replace(operator="function"), [])
            for tensor in tensors_in((call.result,)):
                memory_of(tensor).cuts = (frozenset([cut]), None)

    def _cut(self, site: Site, tensors: list[Tensor]) -> Cut:
        cut = self.cuts.get(site) or self.cuts.setdefault(
            site, Cut(site, not torch.is_grad_enabled() and site.operator not in _WORDS)
        )
        cut.time = self.time = self.time + 1
        cut.sources.update(
            private.identity_of(tensor) for tensor in tensors if tensor.is_leaf or cut.walks < WALKS_FOR_EACH_LINE
        )
        if cut.walks < WALKS_FOR_EACH_LINE:
            cut.walks += 1
            cut.sources.update(_leaves_under(tensors))
        return cut

    def _leave(self, cuts: Iterable[Cut]) -> None:
        self.outside = [*self.outside[-MOST_CUTS:], *cuts]

    def pass_begins(self, call: engine.Pass) -> None:
        roots = [root for root in call.roots if isinstance(root, Tensor)]
        for cut in self._cuts_in(roots):
            cut.reached_loss = True
        for cut in self.outside:
            cut.left_torch = True
        self.outside = []

    def _cuts_in(self, tensors: list[Tensor]) -> list[Cut]:
        marks = [(tensor, memory_of(private.unwrapped(tensor)).cuts) for tensor in tensors]
        return [
            cut for tensor, cuts in marks if cuts and (cuts[1] is None or not tensor.requires_grad) for cut in cuts[0]
        ]

    def pass_ends(self, call: engine.Pass) -> None:
        if call.error:
            self.failed_pass = (call.error, tensors_in(call.roots), tensors_in(call.inputs))
        elif not call.retains_graph:
            self.used = set()

    def optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        self.outside = []
        site = self.tracer.site("step")
        for tensor in (
            tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad
        ):
            key = private.identity_of(tensor)
            if tensor.grad is not None:
                self.fed.add(key)
                self.starving.pop(key, None)
            elif key not in self.fed and key not in self.starving:
                self.starving[key] = (tensor, site)
                self.names = self.names or _parameter_names(self.tracer.user, traceback.walk_stack(sys._getframe()))

    def finish(self) -> None:
        starved: dict[Cut, list[tuple[Tensor, Site]]] = {}
        for tensor, stepped in self.starving.values():
            hungry = tensor.grad is None and tensor.requires_grad
            if hungry and id(memory_of(tensor)) not in self.updated_by_hand and (cut := self._blame(tensor)):
                starved.setdefault(cut, []).append((tensor, stepped))
        for cut, found in starved.items():
            names, verb = self._listed([tensor for tensor, _ in found]), "get" if len(found) > 1 else "gets"
            self._report(
                cut,
                f"{names} never {verb} a gradient",
                Clue("the optimizer steps here, without one", found[0][1].place),
            )

    def _blame(self, tensor: Tensor) -> Cut | None:
        """The cut that a value from `tensor` passed on its way to a loss. A merely unused parameter has none."""
        cuts = [cut for cut in self.cuts.values() if private.identity_of(tensor) in cut.sources]
        traced = [cut for cut in cuts if cut.reached_loss]
        likely = [
            cut
            for cut in cuts
            if cut.left_torch and not cut.grad_was_off and not _LOGGING.search(self._text(cut.site.place))
        ]
        # A comparison is rarely the mistake while another cut is there to blame.
        return min(
            traced or likely,
            key=lambda cut: (cut.site.operator in ("gt", "lt", "ge", "le", "eq", "ne"), cut.time),
            default=None,
        )

    def _text(self, place: Place | None) -> str:
        return linecache.getline(os.path.join(self.tracer.user.root, place.file), place.line) if place else ""

    def program_fails(self, error: BaseException, failure: Failure) -> None:
        self.names = _parameter_names(self.tracer.user, traceback.walk_tb(error.__traceback__)) | self.names
        here = Clue("the error is raised here", failure.place)
        about_none = failure.condition is not None or "NoneType" in failure.message
        inspected = inspected_values(error, self.tracer.user) if about_none else []
        wanted = missing = [owner for value, owner in inspected if value is None and isinstance(owner, Tensor)]
        if self.failed_pass and self.failed_pass[0] is error:
            _, roots, inputs = self.failed_pass
            if "does not require grad and does not have a grad_fn" in failure.message:
                cuts = self._cuts_in([root for root in roots if not root.requires_grad])
                if cuts:
                    self._report(
                        max(cuts, key=lambda cut: cut.time), "the loss does not require grad", here, explains=True
                    )
            elif "not have been used in the graph" in failure.message:
                used = {node for root in roots for node in engine.graph_of([root.grad_fn])}
                leaves = _leaves_under(roots)
                wanted = [
                    each for each in inputs if each.grad_fn not in used and private.identity_of(each) not in leaves
                ]
                on_the_way = self._cuts_in(roots)
                for each in self.cuts.values():  # what reached an earlier loss explains nothing about this one
                    each.reached_loss = each in on_the_way
                touched = [each for each in wanted if not each.is_leaf or private.identity_of(each) in self.used]
                if wanted and not any(map(self._blame, touched)):
                    message = f"{self._listed(wanted)} took no part in computing what is differentiated here"
                    fix = "ask only for the tensors that were used, or pass allow_unused=True"
                    self.found(Site(failure.place, None, ""), "backward", message, fix, explains_failure=True)
                wanted = touched
        for tensor in wanted:
            if cut := self._blame(tensor):
                self._report(cut, f"no gradient reaches {self._listed([tensor])}", here, explains=True)
                return
        if missing and (failure.condition is None or "None" in failure.condition):
            self._explain_missing_gradient(missing[0], here)

    def _explain_missing_gradient(self, tensor: Tensor, here: Clue) -> None:
        name, site = self._listed([tensor]), Site(here.place, None, "")
        if not tensor.is_leaf:
            site = self.tracer.forward_of(tensor.grad_fn)[1]
            message = f"{name} is the result of {site.operator}, not a leaf, so its .grad stays None"
            fix = "compute the value first, and call requires_grad_() on the result"
        elif not tensor.requires_grad:
            message, fix = f"{name} does not require grad, so its .grad stays None", "unfreeze it, or skip it here"
        else:
            message = f"no backward pass has reached {name} since its .grad was cleared"
            fix = "read .grad between backward and zero_grad, and skip tensors that took no part"
        signature = f"{tensor.requires_grad} {tensor.is_leaf} {self.tracer.step > 1}"
        self.found(site, "forward", message, fix, clues=[here], signature=signature, explains_failure=True)

    def _listed(self, tensors: list[Tensor]) -> str:
        names = [self.names.get(private.identity_of(tensor)) or f"a {describe(tensor)} tensor" for tensor in tensors]
        return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)

    def _report(self, cut: Cut, consequence: str, clue: Clue, explains: bool = False) -> None:
        operator, words = _WORDS.get(cut.site.operator, (cut.site.operator, cut.site.operator))
        if cut.grad_was_off:
            operator, words, fix = "", "running with gradients off", "move this call out of no_grad"
        elif operator in ("item", "detach", "data", "tolist", "tensor"):
            fix = "keep the value a tensor of the graph; use torch.stack for lists, and torch's functions for numpy's"
        else:
            fix = _FIXES.get(operator, f"{operator} has no gradient; use a smooth stand-in, such as softmax for argmax")
        message = f"{words} cuts the graph, so {consequence}"
        self.found(cut.site, "forward", message, fix, operator=operator, clues=[clue], explains_failure=explains)


def _leaves_under(tensors: list[Tensor]) -> set[int]:
    nodes = engine.graph_of(tensor.grad_fn for tensor in tensors)
    return {private.identity_of(node.variable) for node in nodes if hasattr(node, "variable")}


def _parameter_names(user: UserCode, stack: Iterable[tuple[FrameType, int]]) -> dict[int, str]:
    """Names from the variables of the user's frames: `scorer.weight`."""
    names: dict[int, str] = {}
    for frame, _ in stack:
        variables = {**frame.f_globals, **frame.f_locals} if user.name(frame.f_code.co_filename) else {}
        for variable, value in variables.items():
            if isinstance(value, torch.nn.Module):
                names |= {private.identity_of(each): f"{variable}.{name}" for name, each in value.named_parameters()}
            elif isinstance(value, Tensor):
                names.setdefault(private.identity_of(value), variable)
    return names
