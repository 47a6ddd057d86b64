"""Runs an IR again, without autograd. It proves that the listing is what was computed."""

from typing import Any

import torch
from torch import Tensor

from adbisect.model.ir import IR, Instruction


def replay(ir: IR, inputs: dict[int, Tensor]) -> dict[int, Tensor]:
    """Every value, by its id. No input requires grad; grad mode stays on, since some kernels ask for it."""
    values, dtypes = dict(inputs), {value.id: getattr(torch, value.dtype) for value in ir.values}
    for instruction in (each for section in ir.sections for each in section.instructions):
        if instruction.op == "tensor":
            results = [torch.tensor(_decode(instruction.args[0], values), dtype=dtypes[instruction.defined[0]])]
        else:
            results = _run(instruction, values)
        values |= {key: result for key, result in zip(instruction.results, results) if key is not None}
    return values


def _run(instruction: Instruction, values: dict[int, Tensor]) -> list[Any]:
    args = _decode(instruction.args, values)
    if "." not in instruction.op:  # an event computes nothing
        return list(args[:1])
    operator: Any = torch.ops
    for part in instruction.op.split("."):
        operator = getattr(operator, part)
    if torch.Tag.inplace_view in operator.tags:
        args[0] = args[0].detach()  # the operand keeps its shape under its old name
    result = operator(*args, **{key: _decode(value, values) for key, value in instruction.kwargs.items()})
    parts = result if isinstance(result, list | tuple) else [result]
    return [item for part in parts for item in (part if isinstance(part, list) else [part])]


def _decode(argument: Any, values: dict[int, Tensor]) -> Any:
    match argument:
        case list():
            return [_decode(item, values) for item in argument]
        case {"value": key}:
            return values[key]
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"number": text}:
            return complex(text) if "j" in text else float(text)
        case {"object": _}:
            return None  # a generator; the default one stands in
    return argument
