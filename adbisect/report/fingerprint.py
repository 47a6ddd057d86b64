"""A short name by which CI knows a failure again, wherever its lines have moved and whatever its sizes are."""

import hashlib

from adbisect.model.failure import Failure
from adbisect.model.header import gist
from adbisect.runner.project import Project


def fingerprint(failure: Failure, project: Project) -> str:
    parts = [failure.kind, failure.type, failure.phase, (failure.pullback or "").rstrip("0123456789")]
    if failure.kind != "finding":
        parts.append(failure.condition or gist(failure.message))
    # Many tests reach one failing pullback, each through its own call of backward.
    if failure.place and (failure.in_callback or not failure.pullback):
        parts += [failure.place.file.rpartition("/")[2], "".join(project.line(failure.place).split())]
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:12]
