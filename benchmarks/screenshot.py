"""Draws docs/reduce.svg from what the command really prints."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parent.parent


def main():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "samples" / "las_decoder.py", folder)
        command = [sys.executable, "-m", "adbisect", "reduce", "las_decoder.py"]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"FORCE_COLOR": "1"}, capture_output=True, text=True
        )
    console = Console(record=True, width=118)
    console.print(
        Text("$ adbisect reduce las_decoder.py", style="bold"), Text.from_ansi(done.stdout.rstrip()), sep="\n"
    )
    console.save_svg(str(ROOT / "docs" / "reduce.svg"), title="")


if __name__ == "__main__":
    main()
