"""What the reducer needs to know about a tensor to put a fresh one in its place."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from adbisect.model.failure import node_name
from adbisect.model.transcript import TensorFacts
from adbisect.probes import private

MOST_VALUES = 20_000


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def outline(tensor: Tensor) -> TensorFacts:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized:
        return TensorFacts(dtype_name(tensor.dtype), (), tensor.requires_grad, plain=False)
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base was written where autograd forbids it
        node = None
    name = node_name(node.name()) if node else None
    return TensorFacts(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.requires_grad, tensor.device.type, name)


def with_values(facts: TensorFacts, tensor: Tensor, most: int = MOST_VALUES) -> TensorFacts:
    with private.unobserved():
        data = private.unwrapped(tensor).detach()
        if not facts.plain or data.is_meta or data.is_complex() or not data.numel():
            return facts
        try:
            numbers = data[~data.isnan()] if data.is_floating_point() else data
            extremes = ["nan"] * (numbers.numel() < data.numel())
            extremes += [str(numbers.max().item()), str(numbers.min().item())] if numbers.numel() else []
        except RuntimeError:  # a dtype with few kernels, or a storage that was freed
            return facts
        whole = tuple(data.shape) == facts.shape and data.numel() <= most
        return replace(facts, extremes=tuple(extremes), values=data.flatten().tolist() if whole else None)
