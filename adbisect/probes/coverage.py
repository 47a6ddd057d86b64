"""Reports which lines of the user's files ran."""

import sys
import threading
from collections import defaultdict
from types import FrameType
from typing import Any

from adbisect.runner.session import Session


def attach(session: Session) -> None:
    seen: dict[str, set[int]] = defaultdict(set)

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        lines = seen[frame.f_code.co_filename]
        if frame.f_lineno not in lines:
            lines.add(frame.f_lineno)
            # One by one, since the run may crash and its other processes end without notice.
            session.emit("line", [session.user.name(frame.f_code.co_filename), frame.f_lineno])
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if session.user.name(frame.f_code.co_filename) else None

    threading.settrace(on_call)
    sys.settrace(on_call)
