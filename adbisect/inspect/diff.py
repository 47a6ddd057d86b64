"""Aligns two listings and shows where they part. Numbering and the names of arguments do not count."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal

from rich.text import Text

from adbisect.inspect.listing import Line, Listing
from adbisect.inspect.names import spell
from adbisect.inspect.text import plural, styled

CONTEXT = 3


@dataclass
class _Entry:
    line: Line
    rough: str  # aligns the two sides
    exact: str  # says whether aligned lines are the same
    defines: list[int]
    reads: list[int]


@dataclass
class Row:
    sign: Literal[" ", "-", "+"]
    text: Text


def compare(left: Listing, right: Listing) -> list[Row]:
    ours, theirs = _entries(left), _entries(right)
    counterpart = dict(zip(_inputs(left), _inputs(right)))
    matched = {key for entry in theirs for key in entry.defines}
    rows: list[Row] = []
    matcher = SequenceMatcher(
        None, [each.rough for each in ours], [each.rough for each in theirs], autojunk=len(ours) > 5000
    )
    for verdict, start, end, other_start, other_end in matcher.get_opcodes():
        if verdict != "equal":
            rows += [Row("-", each.line.text) for each in ours[start:end]]
            rows += [Row("+", each.line.text) for each in theirs[other_start:other_end]]
            continue
        for one, other in zip(ours[start:end], theirs[other_start:other_end]):
            # An operand without a counterpart has been shown as a difference already.
            rewired = any(
                counterpart.get(key, mate) != mate and (mate in counterpart.values() or mate not in matched)
                for key, mate in zip(one.reads, other.reads)
            )
            counterpart |= zip(one.defines, other.defines)
            same = one.exact == other.exact and not rewired
            rows += [Row(" ", one.line.text)] if same else [Row("-", one.line.text), Row("+", other.line.text)]
    return rows


def _inputs(listing: Listing) -> list[int]:
    """Only arguments and cotangents correspond by position; other inputs come and go with the code."""
    return [*listing.ir.arguments, *(seed for section in listing.ir.sections for seed in section.seeds)]


def _entries(listing: Listing) -> list[_Entry]:
    names, entries = listing.names, []
    headers = iter(range(len(listing.ir.sections)))
    for line in listing.lines(fold=False):
        plain, instruction = line.text.plain.strip(), line.instruction
        if instruction:
            exact = f"{[names.type(key) for key in instruction.defined]} {spell(instruction, lambda key: '_')}"
            entries.append(_Entry(line, instruction.name, exact, instruction.defined, instruction.operands))
        elif plain.startswith("pullback of") and line.group and line.group.pullback:
            key = f"pullback {line.group.pullback.operator}"
            entries.append(_Entry(line, key, key, [], []))
        elif plain.startswith(("primal(", "adjoint(")) and not line.group:
            index = next(headers)
            declared = [key for key in names.inputs[index] if key in _inputs(listing)]
            entries.append(_Entry(line, listing.ir.sections[index].kind, str(list(map(names.type, declared))), [], []))
        elif listing.ir.fault and plain == f"!! {listing.ir.fault.error}".strip():
            entries.append(_Entry(line, "fault", plain, [], []))
    return entries


def differs(rows: list[Row]) -> bool:
    return any(row.sign != " " for row in rows)


def diff_text(rows: list[Row], left: str, right: str) -> Text:
    if not differs(rows):
        return styled(f"The two listings are the same: {plural(len(rows), 'line')} each.")
    near = {index + step for index, row in enumerate(rows) if row.sign != " " for step in range(-CONTEXT, CONTEXT + 1)}
    lines = [styled((f"--- {left}", "red")), styled((f"+++ {right}", "green"))]
    skipped = 0
    for index, row in enumerate([*rows, None]):
        if row and index not in near:
            skipped += 1
            continue
        if skipped:
            lines.append(styled((f"  ... {plural(skipped, 'line')} the same", "dim")))
            skipped = 0
        if row:
            lines.append(styled((f"{row.sign} {row.text.plain}", {"-": "red", "+": "green", " ": ""}[row.sign])))
    return Text("\n").join(lines)


def diff_json(rows: list[Row]) -> dict[str, Any]:
    return {"differs": differs(rows), "lines": [{"sign": row.sign, "text": row.text.plain} for row in rows]}
