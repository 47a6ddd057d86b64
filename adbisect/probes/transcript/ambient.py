"""The modes in force when a call is made. They are read off torch, so it does not matter how they were switched."""

import sys
from typing import Any, NamedTuple

import torch

from adbisect.model.places import Place, UserCode
from adbisect.model.transcript import Block
from adbisect.probes import private
from adbisect.probes.patches import Patches

_KERNELS = {
    "MATH": torch.backends.cuda.math_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
}


class Modes(NamedTuple):
    inference: bool
    grad: bool
    autocast: tuple[str, torch.dtype] | None
    kernels: tuple[str, ...]
    dual: bool


def current_modes() -> Modes:
    device = next((device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)), None)
    return Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        (device, torch.get_autocast_dtype(device)) if device else None,
        tuple(name for name, enabled in _KERNELS.items() if enabled()),
        private.dual_level_is_open(),
    )


class Ambient:
    def __init__(self, user: UserCode) -> None:
        self.user = user
        self.entered: dict[str, Place | None] = {}
        self.switches = self._switches()

    def install(self, patches: Patches) -> None:
        for name in ("inference_mode", "no_grad", "enable_grad", "autocast"):
            patches.wrap(getattr(torch, name), "__enter__", self._note_entry)

    def _note_entry(self, enter: Any, manager: Any) -> Any:
        caller = sys._getframe(2)
        decorated = caller.f_locals.get("func") if caller.f_code.co_name.startswith("decorate_") else None
        code = getattr(decorated, "__code__", None)
        file = code and self.user.name(code.co_filename)
        self.entered[type(manager).__name__] = (
            Place(file, code.co_firstlineno) if code and file else self.user.place(caller)
        )
        return enter(manager)

    def blocks(self, base: Modes) -> tuple[Block, ...]:
        """The `with` statements that lead from `base` to the modes now in force."""
        now = current_modes()
        if now == base:
            return ()
        calls = []
        if now.dual and not base.dual:
            calls.append("autograd.forward_ad.dual_level()")
        if now.kernels != base.kernels:
            kernels = ", ".join(f"torch.nn.attention.SDPBackend.{name}" for name in now.kernels)
            calls.append(f"nn.attention.sdpa_kernel([{kernels}])")
        if now.autocast and now.autocast != base.autocast:
            calls.append("autocast({!r}, dtype={})".format(*now.autocast))
        elif base.autocast and not now.autocast:
            calls.append(f"autocast({base.autocast[0]!r}, enabled=False)")
        if now.inference != base.inference:
            calls.append("inference_mode()" if now.inference else "inference_mode(False)")
        elif now.grad != base.grad:
            calls.append("enable_grad()" if now.grad else "no_grad()")
        return tuple(Block(f"torch.{call}", self.entered.get(call.partition("(")[0])) for call in calls)

    def changed_switches(self) -> list[str]:
        """Statements that set the global switches which changed since the last call."""
        before, self.switches = self.switches, self._switches()
        return [template.format(now) for template, now, old in zip(_SWITCHES, self.switches, before) if now != old]

    @staticmethod
    def _switches() -> tuple[object, ...]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled(), torch.get_default_dtype()


_SWITCHES = (
    "torch.use_deterministic_algorithms({})",
    "torch.autograd.set_detect_anomaly({})",
    "torch.set_default_dtype({})",
)
