"""torch's own operators and layers, each with a few of its sample inputs."""

import warnings
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

SAMPLES_EACH = 3


class Case(NamedTuple):
    function: object
    args: tuple
    kwargs: dict


def operators():
    """For each differentiable operator, by name: a function that gives its cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    def cases(op, dtype):
        torch.manual_seed(0)
        for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=True), SAMPLES_EACH):
            yield Case(op.op, (sample.input, *sample.args), sample.kwargs)

    found = {}
    for op in op_db:
        dtypes = [each for each in (torch.float32, torch.complex64) if each in op.supported_backward_dtypes("cpu")]
        if op.supports_autograd and dtypes:
            found[op.full_name] = lambda op=op, dtype=dtypes[0]: cases(op, dtype)
    return found


def layers():
    """The same for each layer, in training mode."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_modules import module_db

    def cases(info):
        torch.manual_seed(0)
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        for each in islice((each for each in inputs if each.forward_input), SAMPLES_EACH):
            given = each.forward_input
            layer = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            yield Case(layer.float(), *tree_map_only(torch.Tensor, _leaf, (given.args, given.kwargs)))

    return {info.name: lambda info=info: cases(info) for info in module_db}


def _leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)
