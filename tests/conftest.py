import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent.parent / "samples"


class Folder:
    """A user's working folder, and the real command line run in it."""

    def __init__(self, tmp_path, temporary):
        self.path, self.cache, self.temporary = tmp_path / "project", tmp_path / "cache", temporary
        self.path.mkdir()
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("GITHUB_", "PYTEST_"))}
        self.environment = inherited | {"XDG_CACHE_HOME": str(self.cache), "TMPDIR": str(self.temporary)}

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def read(self, name):
        return (self.path / name).read_text()

    def sample(self, name):
        self.write(f"{name}.py", (SAMPLES / f"{name}.py").read_bytes())
        return f"{name}.py"

    def contents(self):
        return {str(path.relative_to(self.path)): path.read_bytes() for path in self.path.rglob("*") if path.is_file()}

    def start(self, *args, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.path, "env": self.environment, "text": True, **pipes, **options}
        return subprocess.Popen([sys.executable, *map(str, args)], **options)

    def python(self, *args, **options):
        process = self.start(*args, **options)
        try:
            stdout, stderr = process.communicate(timeout=200)
        finally:
            process.kill()
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def run(self, *args, status=0):
        done = self.python("-m", "adbisect", *args)
        assert done.returncode == status, done.stdout + done.stderr
        assert "\nTraceback" not in f"\n{done.stderr}"
        return done

    def json(self, command, *args, status=0):
        return json.loads(self.run(command, "--format", "json", *args, status=status).stdout)

    def reduce(self, *args):
        """The JSON answer, with the reproducer's code, free of comments, as "code"."""
        answer = self.json("reduce", "-j", 1, *args)  # tests run side by side, so running ahead only wastes cores
        lines = [line.partition("  # ")[0] for line in self.read(answer["output"]).splitlines()]
        return answer | {"code": "\n".join(line for line in lines if line and not line.startswith("#"))}

    def refusal(self, *args):
        """The one sentence with which a command turns its input down."""
        done = self.run(*args, status=2)
        assert not done.stdout
        return done.stderr.splitlines()[-1]


@pytest.fixture
def folder(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # short enough for adbisect to use it
        yield Folder(tmp_path, Path(temporary))
