"""What all checks share."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, ClassVar

from torch import Tensor

from adbisect.model.assertions import condition_of, references
from adbisect.model.finding import Finding
from adbisect.model.places import Place, UserCode
from adbisect.probes.facts import dtype_name
from adbisect.probes.operators import Site
from adbisect.probes.tracer import Observer, Tracer
from adbisect.runner.describe import failed_assertion, look_up


class Collector:
    """One fault is one finding: another of its kind on its line only adds to the count."""

    def __init__(
        self, tracer: Tracer, kinds: Sequence[str], target: str | None, report: Callable[[int, Finding], None]
    ):
        self.tracer, self.kinds, self.target, self._report = tracer, kinds, target, report
        self._known: dict[tuple[str, Place | None], tuple[int, Finding]] = {}

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, finding in self._known.values()]

    def repeats(self, kind: str, place: Place | None) -> bool:
        """Counts a fault that is already known, which spares the caller its story."""
        if known := self._known.get((kind, place)):
            known[1].count += 1
        return bool(known)

    def add(self, finding: Finding) -> None:
        if finding.kind not in self.kinds:
            return
        key = (finding.kind, finding.place)
        if key not in self._known:
            self._known[key] = (len(self._known), finding)
        elif finding.explains_failure:
            self._known[key][1].explains_failure = True
        else:
            self._known[key][1].count += 1
            return
        self._report(*self._known[key])

    def report_counts(self) -> None:
        for number, finding in self._known.values():
            self._report(number, finding)


class Check(Observer):
    kind: ClassVar[str]

    def __init__(self, tracer: Tracer, collector: Collector) -> None:
        self.tracer, self.collector = tracer, collector

    def found(self, site: Site, phase: Any, message: str, fix: str, **details: Any) -> None:
        details = {"operator": site.operator, "step": self.tracer.step, **details}
        self.collector.add(
            Finding(self.kind, site.place, phase, message=message, fix=fix, library=site.library, **details)
        )


def describe(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def inside_gradcheck() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.autograd.gradcheck":
        frame = frame.f_back
    return frame is not None


def inspected_values(error: BaseException, user: UserCode) -> list[tuple[Any, Any]]:
    """What the failed assertion read. Each value comes with its owner, as `p.grad` comes with `p`."""
    found = failed_assertion(error, user)
    condition = found and condition_of(found[0])
    values = []
    for reference in references(condition) if condition else ():
        assert found
        try:
            owner = getattr(reference, "value", None)
            values.append((look_up(reference, found[1]), owner and look_up(owner, found[1])))
        except Exception:
            continue  # a comprehension's own variable
    return values
