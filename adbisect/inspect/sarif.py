"""Findings and failures as SARIF 2.1.0, which code scanning reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from adbisect import __version__
from adbisect.inspect.stories import Sources
from adbisect.model.failure import Failure
from adbisect.model.finding import Finding
from adbisect.model.places import Place

_RULES = {
    "promotion": "A value widens without being asked to",
    "uninit": "A computation reads memory that was never written",
    "nonfinite": "A NaN or an infinity reaches a loss or a gradient",
    "inplace": "A tensor is overwritten before a pullback reads it",
    "gradient": "A custom backward disagrees with its forward",
    "detached": "The graph is cut, and a parameter gets no gradient",
    "failure": "The program fails",
}


def sarif(
    findings: Sequence[Finding], failure: Failure | None, sources: Sources, fingerprint: str = ""
) -> dict[str, Any]:
    results = [
        {
            **_result(finding.kind, f"{finding.message}. Try: {finding.fix}.", finding.place, sources),
            "relatedLocations": [
                {"id": number, "message": _message(clue.text), **_location(clue.place, sources)}
                for number, clue in enumerate(finding.clues)
                if clue.place
            ],
        }
        for finding in findings
    ]
    if failure:
        marks = {"partialFingerprints": {"adbisect/v1": fingerprint}} if fingerprint else {}
        results.append(_result("failure", f"{failure.title} ({failure.where})", failure.place, sources) | marks)
    rules = [{"id": kind, "shortDescription": {"text": text}} for kind, text in _RULES.items()]
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [
            {"tool": {"driver": {"name": "adbisect", "version": __version__, "rules": rules}}, "results": results}
        ],
    }


def _result(rule: str, text: str, place: Place | None, sources: Sources) -> dict[str, Any]:
    locations = [_location(place, sources)] if place else []
    return {"ruleId": rule, "level": "error", "message": _message(text), "locations": locations}


def _message(text: str) -> dict[str, str]:
    """In SARIF, brackets make links and braces make placeholders."""
    for special, escaped in (("\\", "\\\\"), ("[", "\\["), ("]", "\\]"), ("{", "{{"), ("}", "}}")):
        text = text.replace(special, escaped)
    return {"text": text}


def _location(place: Place, sources: Sources) -> dict[str, Any]:
    address = sources.address(place)
    path = Path(address["file"])
    artifact = {"uri": path.as_uri() if path.is_absolute() else quote(address["file"])}
    region = {} if "cell" in address else {"region": {"startLine": max(1, address["line"])}}
    return {"physicalLocation": {"artifactLocation": artifact, **region}}
