"""What one reduction is asked to do, and what its stages share."""

import os
import time
from dataclasses import dataclass, field

from adbisect.model.failure import Failure
from adbisect.runner.client import Runner
from adbisect.runner.project import Project


@dataclass(frozen=True)
class Options:
    on: str | None = None  # a kind of finding, or "hang"
    match: str | None = None
    jobs: int = 1
    time_limit: float | None = None
    timeout: float | None = None
    use_data: bool = True
    target: str | None = None


def default_jobs() -> int:
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class Observer:
    """Hears how a reduction goes. Each method does nothing until it is overridden."""

    def note(self, text: str) -> None: ...

    def program_output(self, text: str) -> None: ...

    def keeps(self, failure: Failure) -> None: ...

    def progress(self, stage: str, tokens: int, start: int, runs: int) -> None: ...


class OutOfTime(Exception):
    """The time limit was reached, or the user asked to stop."""


@dataclass
class Job:
    project: Project
    options: Options
    runner: Runner
    observer: Observer
    started: float = field(default_factory=time.monotonic)
    reserve: float = 0.0  # seconds kept back for verifying the result
    interrupted: bool = False
    stage: str = "first run"
    tokens: int = 0
    start_tokens: int = 0

    def show_progress(self) -> None:
        self.observer.progress(self.stage, self.tokens, self.start_tokens, self.runner.runs)

    def tick(self) -> None:
        self.show_progress()
        limit = self.options.time_limit
        if self.interrupted or (limit and time.monotonic() - self.started > limit - min(self.reserve, limit / 2)):
            raise OutOfTime
