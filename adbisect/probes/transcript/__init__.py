"""Records the calls that a program makes into torch's public API, as a flat program."""

import os
import sys

from adbisect.model.codec import decode
from adbisect.model.failure import Failure
from adbisect.probes.patches import Patches
from adbisect.probes.transcript import assertion, callbacks, calls, functions, objects
from adbisect.probes.transcript.scribe import Scribe
from adbisect.runner.session import Session


def attach(
    session: Session,
    failure: object,
    values: bool,
    stop_at: int | None = None,
    open_layers: bool = False,
) -> None:
    """Reports the transcript at `failure`, at the end, or before call number `stop_at`, which is known to crash."""
    wanted = decode(Failure, failure)
    scribe, patches = Scribe(session, values, stop_at), Patches()
    for part in (calls, callbacks, functions):
        part.install(scribe, patches)
    objects.install(scribe, patches, open_layers)
    scribe.ambient.install(patches)

    def on_failure(error: BaseException, found: Failure) -> None:
        if found.type == wanted.type and found.pattern == wanted.pattern:
            with scribe.paused():
                assertion.record(scribe, error, found)
            scribe.error = error
            session.stop()

    session.on_failure.append(on_failure)
    session.on_end.append(scribe.report)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=scribe.give_up)
    sys.setrecursionlimit(2 * sys.getrecursionlimit())
    scribe.mode.__enter__()
