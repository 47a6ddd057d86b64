"""Runs one pytest test as the program."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


def run_test(node_id: str, args: Sequence[str], report: Callable[[BaseException], None]) -> NoReturn:
    import pytest

    class FirstFailure:
        @staticmethod
        def pytest_exception_interact(call: Any) -> None:
            error = call.excinfo.value
            while type(error).__name__ == "CollectError" and error.__cause__:
                error = error.__cause__
            report(error)

    # The project's own options may start other processes, debuggers or adbisect itself.
    options = ["-x", "-q", "-s", "--assert=plain", "--tb=line", "-p", "no:cacheprovider", "-o", "addopts="]
    sys.exit(int(pytest.main([node_id, *options, *args], plugins=[FirstFailure()])))
