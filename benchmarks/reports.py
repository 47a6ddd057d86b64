"""Counts how many programs get a true twin and a tested fix. Each folder holds a program.py, and may hold a case.json
with its "args" and "on"."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def arguments_for(folder):
    case = json.loads(file.read_text()) if (file := folder / "case.json").exists() else {}
    return [*(["--on", case["on"]] if case.get("on") else []), "--", *case.get("args", [])]


def main(folders):
    twins = fixes = 0
    for folder in map(Path, folders):
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "-m", "adbisect", "report", "program.py", "-o", output, "--format", "json"]
            done = subprocess.run([*command, *arguments_for(folder)], cwd=folder, capture_output=True)
        if done.returncode:
            print(f"{folder.name:24} {done.stderr.decode().splitlines()[-1]}", flush=True)
            continue
        report = json.loads(done.stdout)
        true = [twin["change"] for twin in report["twins"] if twin["passes"] and twin["original_passes"]]
        twins, fixes = twins + bool(true), fixes + bool(report["fix"])
        print(f"{folder.name:24} {next(iter(true), '-'):62} {report['fix'] and report['fix']['title']}", flush=True)
    print(f"{twins} of {len(folders)} have a true twin, and {fixes} a tested fix")


if __name__ == "__main__":
    main(sys.argv[1:])
