"""Reports the tensors that a transcript assigns, as it runs."""

import sys
from types import FrameType
from typing import Any

from torch import Tensor

from adbisect.probes import facts, private
from adbisect.runner.session import Session


def attach(session: Session, values: bool) -> None:
    seen: set[str] = set()

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        scope = frame.f_locals
        for name in sorted(scope.keys() - seen):
            seen.add(name)
            if isinstance(tensor := scope[name], Tensor):
                with private.unobserved():
                    outline = facts.outline(tensor)
                session.emit("facts", [name, facts.with_values(outline, tensor) if values else outline])
        return on_line

    sys.settrace(lambda frame, event, argument: on_line if session.user.name(frame.f_code.co_filename) else None)
