"""Replaces attributes of torch for a while."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """From now on a call goes to `around(original, *args, **kwargs)`. What this torch lacks is skipped."""
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def wrap_classmethod(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """As `wrap`; the class is the first of the arguments."""
        own = vars(owner).get(name)

        def original(cls: Any, *args: Any, **kwargs: Any) -> Any:
            method = own.__get__(None, cls) if own else getattr(super(owner, cls), name)
            return method(*args, **kwargs)

        def wrapper(cls: Any, *args: Any, **kwargs: Any) -> Any:
            return around(original, cls, *args, **kwargs)

        self.set(owner, name, classmethod(wrapper))

    def undo(self) -> None:
        while self._undo:
            owner, name, previous = self._undo.pop()
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
