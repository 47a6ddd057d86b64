"""Run-time switches that each take one ingredient out of any program.

reducer/twins.py says when each is worth trying and how it is put into words.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from adbisect.model.failure import forward_name, node_name
from adbisect.probes import plain_transforms, private
from adbisect.probes.patches import Patches
from adbisect.runner.session import Session

_patches = Patches()
_in_force = contextlib.ExitStack()
REMEDIES: dict[str, Callable[[str], None]] = {}


def attach(session: Session, names: list[list[str]]) -> None:
    for name, argument in names:
        REMEDIES[name](argument)


def remedy(switch: Callable[[str], None]) -> Callable[[str], None]:
    REMEDIES[switch.__name__] = switch
    return switch


def _around_calls(around: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return around(func, args, kwargs or {})

    _in_force.enter_context(Mode())


def _around_operators(around: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return around(func, args, kwargs or {})

    _in_force.enter_context(Mode())


def _on_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if not any(isinstance(leaf, Tensor) for leaf in private.leaves(tree)):
        return tree  # mapping would turn a torch.Size into a tuple
    return private.map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _name(func: Any) -> str:
    name = str(getattr(func, "__name__", ""))
    return str(getattr(func.__self__, "__name__", "")) if name == "__get__" else name.partition(".")[0]


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0) if tensor.is_floating_point() and not tensor.isfinite().all() else tensor


@remedy
def clone_result(node: str) -> None:
    def cloned(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.grad_fn and node_name(tensor.grad_fn.name()) == node else tensor

    _around_calls(lambda func, args, kwargs: _on_tensors(cloned, func(*args, **kwargs)))
    _patches.wrap_classmethod(torch.autograd.Function, "apply", lambda apply, *args: _on_tensors(cloned, apply(*args)))


@remedy
def copy_saved(_: str) -> None:
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
    _in_force.enter_context(hooks)


@remedy
def no_step(_: str) -> None:
    for optimizer in vars(torch.optim).values():
        if isinstance(optimizer, type) and "step" in vars(optimizer):
            _patches.wrap(optimizer, "step", lambda step, self, closure=None: closure and closure())


def _writes(func: Any) -> bool:
    name = _name(func)
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


@remedy
def untracked_write(_: str) -> None:
    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _writes(func) or _name(func) == "__setitem__":
            with contextlib.suppress(RuntimeError):
                return func(*args, **kwargs)
            with torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    _around_calls(around)


@remedy
def out_of_place(_: str) -> None:
    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = kwargs | {"inplace": False} if kwargs.get("inplace") else kwargs
        if _writes(func) and torch.is_grad_enabled() and args and isinstance(args[0], Tensor):
            with contextlib.suppress(RuntimeError):
                return func(*args, **kwargs)
            return func(args[0].clone(), *args[1:], **kwargs)
        return func(*args, **kwargs)

    _around_calls(around)


@remedy
def retain_graph(_: str) -> None:
    _patches.wrap(
        *private.RUN_BACKWARD, lambda run, roots, grads, _, *args, **kwargs: run(roots, grads, True, *args, **kwargs)
    )
    copy_saved("")


@remedy
def pad_gradients(_: str) -> None:
    def padded(backward: Any, ctx: Any, *upstream: Any) -> Any:
        gradients = backward(ctx, *upstream)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return (*gradients, *[None] * len(ctx.needs_input_grad))[: len(ctx.needs_input_grad)]

    _patches.wrap(private.FUNCTION_CONTEXT, "apply", padded)


@remedy
def plain_function(name: str) -> None:
    class Context:
        needs_input_grad = (True,) * 64

        def __getattr__(self, method: str) -> Callable[..., None]:
            return lambda *args: None

    def around(apply: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        if node_name(cls.__name__) != name:
            return apply(cls, *args, **kwargs)
        takes_context = cls.setup_context is torch.autograd.Function.setup_context
        return cls.forward(*[Context()] * takes_context, *args, **kwargs)

    _patches.wrap_classmethod(torch.autograd.Function, "apply", around)


@remedy
def zeros_for_empty(_: str) -> None:
    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        return result.zero_() if "empty" in _name(func) else result

    _around_operators(around)


@remedy
def one_dtype(name: str) -> None:
    dtype = getattr(torch, name)

    def converted(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return dtype if value.is_floating_point else value
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _name(func) in ("half", "float", "double", "bfloat16"):
            return args[0].to(dtype)
        result = func(
            *private.map_leaves(_if_dtype(converted), args), **private.map_leaves(_if_dtype(converted), kwargs)
        )
        return converted(result) if _name(func) in ("tensor", "as_tensor") else result

    torch.set_default_dtype(dtype)
    _around_calls(around)
    _patches.wrap(torch, "from_numpy", lambda from_numpy, array: converted(from_numpy(array)))
    no_autocast("")


@remedy
def no_autocast(_: str) -> None:
    _patches.wrap(torch.autocast, "__enter__", lambda enter, self: enter(private.switched_off(self)))


def _if_dtype(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: change(value) if isinstance(value, torch.dtype) else value


@remedy
def eval_mode(family: str) -> None:
    def call(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if family in type(module).__name__:
            module.training = False
        return original(module, *args, **kwargs)

    _patches.wrap(*private.CALL_MODULE, call)


@remedy
def plain_layer(family: str) -> None:
    def call(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return args[0].clone() if family in type(module).__name__ else original(module, *args, **kwargs)

    _patches.wrap(*private.CALL_MODULE, call)


@remedy
def dense_gradients(_: str) -> None:
    _around_calls(lambda func, args, kwargs: func(*args, **kwargs | ({"sparse": False} if "sparse" in kwargs else {})))


@remedy
def math_attention(_: str) -> None:
    _in_force.enter_context(sdpa_kernel(SDPBackend.MATH))
    _patches.set(torch.nn.attention, "sdpa_kernel", lambda *args, **kwargs: contextlib.nullcontext())


@remedy
def native_kernels(_: str) -> None:
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]


@remedy
def no_compile(_: str) -> None:
    _patches.set(torch, "compile", lambda model=None, **options: (lambda later: later) if model is None else model)
    _patches.set(nn.Module, "compile", lambda *args, **options: None)


@remedy
def no_checkpoint(_: str) -> None:
    own = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")

    def direct(function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **{key: value for key, value in kwargs.items() if key not in own})

    _patches.set(torch.utils.checkpoint, "checkpoint", direct)


@remedy
def no_transform(_: str) -> None:
    for name in plain_transforms.__all__:
        _patches.set(torch.func, name, getattr(plain_transforms, name))
    _patches.set(torch, "vmap", plain_transforms.vmap)


@remedy
def independent_draws(_: str) -> None:
    for owner in (torch, torch.func):
        _patches.wrap(owner, "vmap", lambda vmap, *args, **kwargs: vmap(*args, **kwargs | {"randomness": "different"}))


@remedy
def no_inference(_: str) -> None:
    _patches.set(
        torch, "inference_mode", lambda mode=True: torch.no_grad()(mode) if callable(mode) else _grad(not mode)
    )


def _grad(enabled: bool) -> Any:
    return torch.enable_grad() if enabled else torch.no_grad()


@remedy
def allow_unused(_: str) -> None:
    options = {"allow_unused": True, "materialize_grads": True}
    _patches.wrap(torch.autograd, "grad", lambda grad, *args, **kwargs: grad(*args, **kwargs | options))


@remedy
def skip_frozen(_: str) -> None:
    def around(grad: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        live = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(grad(outputs, live, *args, **kwargs) if live else ())
        return tuple(next(found) if tensor.requires_grad else None for tensor in inputs)

    _patches.wrap(torch.autograd, "grad", around)


@remedy
def finite_results(operator: str) -> None:
    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node, result = private.running_node(), func(*args, **kwargs)
        pullback = node_name(node.name()) if node else ""
        guilty = operator in (_name(func), pullback, forward_name(pullback))
        return _on_tensors(_finite, result) if guilty and not func.is_view else result

    _around_operators(around)


@remedy
def finite_inputs(pullback: str) -> None:
    prefix = forward_name(pullback).replace("_", "")

    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        guilty = _name(func).replace("_", "").startswith(prefix)
        return func(*(_on_tensors(_finite, args) if guilty else args), **kwargs)

    _around_operators(around)


@remedy
def stay_connected(operator: str) -> None:
    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _name(func) != operator or not isinstance(result, Tensor):
            return result
        tracked = [each for each in private.leaves(args[0]) if getattr(each, "requires_grad", False)]
        return result + 0 * sum(each.sum() for each in tracked) if tracked else result

    _around_calls(around)


@remedy
def reparametrize(_: str) -> None:
    def around(sample: Any, distribution: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            distribution.rsample(*args, **kwargs) if distribution.has_rsample else sample(distribution, *args, **kwargs)
        )

    for family in vars(torch.distributions).values():
        if isinstance(family, type) and "sample" in vars(family):
            _patches.wrap(family, "sample", around)


@remedy
def detach_first(method: str) -> None:
    _patches.wrap(Tensor, method, lambda call, tensor, *args, **kwargs: call(tensor.detach(), *args, **kwargs))


@remedy
def reshape_for_view(_: str) -> None:
    _patches.wrap(Tensor, "view", lambda view, tensor, *args, **kwargs: view(tensor.contiguous(), *args, **kwargs))


@remedy
def sum_first(_: str) -> None:
    def around(backward: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return backward(tensor if args or kwargs.get("gradient") is not None else tensor.sum(), *args, **kwargs)

    _patches.wrap(Tensor, "backward", around)


@remedy
def real_loss(_: str) -> None:
    _patches.wrap(Tensor, "backward", lambda backward, loss, *args, **kwargs: backward(loss.real, *args, **kwargs))


@remedy
def find_unused(_: str) -> None:
    parallel = nn.parallel.DistributedDataParallel
    _patches.wrap(
        parallel, "__init__", lambda make, *args, **kwargs: make(*args, **kwargs | {"find_unused_parameters": True})
    )


@remedy
def first_order(_: str) -> None:
    """A gradient that was to be differentiated again becomes a leaf, so that later passes still have work to do."""

    def around(run: Any, roots: Any, grads: Any, keep: bool, create: bool, *args: Any, **kwargs: Any) -> Any:
        results = run(roots, grads, keep, False, *args, **kwargs)
        return _on_tensors(lambda result: result.detach().requires_grad_(), results) if create else results

    _patches.wrap(*private.RUN_BACKWARD, around)


@remedy
def on_cpu(_: str) -> None:
    def moved(value: Any) -> Any:
        named = isinstance(value, torch.device | str) and str(value).startswith(("cuda", "mps", "xpu"))
        return "cpu" if named else value

    def around(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return (
            args[0]
            if _name(func) == "cuda"
            else func(*map(moved, args), **{key: moved(each) for key, each in kwargs.items()})
        )

    _around_calls(around)
