"""Drives passes to a fixed point."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from adbisect.model.failure import Failure
from adbisect.model.finding import Finding
from adbisect.model.places import Place
from adbisect.model.transcript import TensorFacts
from adbisect.reducer.gate import Gate, Proposal
from adbisect.reducer.program import Program


@dataclass
class Knowledge:
    """What passes may know beyond the program. A pass must cope with any of it missing."""

    failure: Failure
    cause: Finding | None = None
    suspects: frozenset[Place] = frozenset()  # the origins of the failing statement and of the cause
    has_remedy: bool = False
    use_data: bool = True
    facts: dict[str, TensorFacts] = field(default_factory=dict)
    executed: set[Place] | None = None


Pass = Callable[[Program, Knowledge], Iterator[Proposal]]


def exhaust(gate: Gate, propose: Pass, knowledge: Knowledge) -> bool:
    """Applies one pass until the gate takes nothing more from it. Says whether it took anything."""
    before = gate.best
    while gate.offer(replace(each, key=(propose, each.key)) for each in propose(gate.best, knowledge)):
        pass
    return gate.best is not before


def search(
    gate: Gate,
    passes: Sequence[Pass],
    knowledge: Knowledge,
    before: Callable[[Pass], None] = lambda propose: None,
    once: bool = False,
) -> None:
    """Repeats `passes` until none gains. Unless `once`, refused edits then get another chance, and so on."""
    swept = None
    while True:
        gained = True
        while gained:
            gained = False
            for propose in passes:
                before(propose)
                gained |= exhaust(gate, propose, knowledge)
        if once or gate.best is swept:
            return
        gate.refused_edits.clear()
        swept = gate.best
