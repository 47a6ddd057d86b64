"""Takes tokens, keys and home folders out of text that is about to be shared."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MASK = "REDACTED"
SHORTEST_SECRET = 8
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|private|secret|auth)_?key)"
_PATTERNS = [
    (re.compile(pattern), mask)
    for pattern, mask in (
        (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----", MASK),
        (r"\b(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|pypi-|AIza)[\w-]{20,}", MASK),
        (r"\bhf_[A-Za-z0-9]{30,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}", MASK),
        (r"(?<=://)[^\s/:@'\"]+:[^\s/@'\"]+(?=@)", MASK),
        (r"(?<=Bearer )[\w.~+/=-]{8,}", MASK),
        # Assigned to a telling name. A tokenizer's "<|endoftext|>" is no secret.
        (rf"(?i)((?:{_SECRET_NAME}|login\(key)\\?['\"]?\]?\s*[=:]\s*\\?['\"])[\w.+/=!@#$%^&*-]{{8,}}", rf"\1{MASK}"),
        (r"(?<![\w.])(?:/home|/Users|[A-Z]:\\+Users)[/\\]+[^\s/\\'\":]+", "~"),
    )
]


class Redactor:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        names = [name for name in environment if re.search(rf"(?i){_SECRET_NAME}(?![a-z])|_key$", name)]
        secrets = [environment[name] for name in names if len(environment[name]) >= SHORTEST_SECRET]
        self.secrets = sorted(secrets, key=len, reverse=True)
        self.home = re.compile(rf"(?<![\w.]){re.escape(str(Path.home()))}(?![\w.-])")

    def __call__(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        for pattern, mask in _PATTERNS:
            text = pattern.sub(mask, text)
        return self.home.sub("~", text) if len(Path.home().parts) > 1 else text

    def deep(self, data: Any) -> Any:
        """The same for each string in parsed JSON."""
        if isinstance(data, dict):
            return {key: self.deep(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.deep(item) for item in data]
        return self(data) if isinstance(data, str) else data
