"""From what the user typed to a program that can be launched."""

import ast
import contextlib
import io
import os
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adbisect.model.errors import BadInput
from adbisect.model.places import Place
from adbisect.runner.notebook import Notebook, read_notebook
from adbisect.runner.request import Launch, Request

LARGEST_SOURCE = 2 << 20
LARGEST_NOTEBOOK = 256 << 20
DEEPEST_NESTING = 150
MOST_SCANNED_FILES = 300
LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
_OTHER_LANGUAGES = {".jl": "Julia", ".r": "R", ".sh": "shell", ".cpp": "C++", ".cu": "CUDA", ".js": "JavaScript"}


@dataclass
class Project:
    launch: Launch
    main: str | None  # the file that the user named, from the root
    notebook: Notebook | None = None
    libraries: list[str] = field(default_factory=list)  # worth importing before the first run
    environment: dict[str, str] = field(default_factory=dict)  # what the program sets before it imports them
    notes: list[str] = field(default_factory=list)

    @property
    def root(self) -> Path:
        return Path(self.launch.root or ".")

    def request(self, **options: Any) -> Request:
        """A run of the program as it is."""
        return Request(self.launch, {self.launch.entry: self.notebook.text} if self.notebook else {}, **options)

    def text(self, file: str) -> str:
        if self.notebook and file == self.launch.entry:
            return self.notebook.text
        return read_source(self.root / file)

    def line(self, place: Place) -> str:
        with contextlib.suppress(BadInput, IndexError):
            return self.text(place.file).split("\n")[place.line - 1]
        return ""

    def address(self, place: Place) -> dict[str, Any]:
        """A place as JSON gives it: the file from the working folder, and in a notebook the cell and its line."""
        if self.notebook and place.file == self.launch.entry and 0 < place.line <= len(self.notebook.cells):
            cell, line = self.notebook.cells[place.line - 1]
            return {"file": relative(self.root / (self.main or "")), "line": line, "cell": cell}
        return {
            "file": place.file if place.file.startswith("<") else relative(self.root / place.file),
            "line": place.line,
        }

    def label(self, place: Place, short: bool = False) -> str:
        address = self.address(place)
        file = os.path.basename(address["file"]) if short else address["file"]
        return f"{file}:{'cell {cell}:'.format(**address) if 'cell' in address else ''}{address['line']}"


def relative(path: Path) -> str:
    try:
        return os.path.relpath(path).replace(os.sep, "/")
    except ValueError:  # another drive
        return str(path)


def open_project(program: str, args: Sequence[str] = (), module: bool = False) -> Project:
    """`program` is a script, a notebook, a pytest node id, or with `module` a name for `python -m`."""
    cwd = Path.cwd()
    if module:
        return _open_module(program, tuple(args), cwd)
    name, is_test, selector = program.partition("::")
    path = Path(name).resolve()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise BadInput(f"{name} {problem}; name a script, a notebook or a pytest test, or a module with -m")
    root = cwd if path.is_relative_to(cwd) else path.parent
    main = path.relative_to(root).as_posix()
    if path.suffix.lower() == ".ipynb":
        notebook = read_notebook(_read(path, LARGEST_NOTEBOOK), name)
        launch = Launch(f"{main}.py", "script", tuple(args), str(root), str(path.parent))
        project = Project(launch, main, notebook)
        if notebook.skipped:
            project.notes.append(f"Skipped {notebook.skipped} lines of magics and shell commands.")
        return _scanned(project, [launch.entry])
    if is_test or _only_defines_tests(path):
        launch = Launch(main + is_test + selector, "pytest", tuple(args), str(root), str(cwd))
        conftests = [(folder / "conftest.py").as_posix() for folder in Path(main).parents]
        project = Project(launch, main, libraries=["pytest"])
        return _scanned(project, [main, *(file for file in conftests if (root / file).is_file())])
    return _scanned(Project(Launch(main, "script", tuple(args), str(root), str(cwd)), main), [main])


def open_folder(files: Sequence[str]) -> Project:
    """For a probe that brings its own program, and may import `files` from the working folder."""
    cwd = str(Path.cwd())
    return _scanned(Project(Launch("", "probe", (), cwd, cwd), None, libraries=["torch"]), list(files))


def _open_module(name: str, args: tuple[str, ...], cwd: Path) -> Project:
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"-m takes a module's name, such as package.train, and {name} is none")
    if name in LAUNCHERS:
        files = [arg for arg in args if arg.endswith(".py") and (cwd / arg).is_file()][:1]
    else:
        files = [file for file in _module_files(cwd, [Path()], f"{name}.__main__") if not file.endswith("__init__.py")]
    launch = Launch(name, "module", args, str(cwd), str(cwd))
    return _scanned(Project(launch, files[-1] if files else None, libraries=["torch"]), files)


def _only_defines_tests(path: Path) -> bool:
    if not re.fullmatch(r"test_.*\.py|.*_test\.py", path.name):
        return False
    text = read_source(path)
    return "__main__" not in text and bool(re.search(r"^\s*def test", text, re.MULTILINE))


def _read(path: Path, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read {relative(path)}: {error.strerror}") from None
    if b"\0" in data[:4096] and data[:2] not in (b"\xff\xfe", b"\xfe\xff"):
        raise BadInput(f"{relative(path)} is a binary file; adbisect takes Python programs")
    if len(data) > limit:
        raise BadInput(f"{relative(path)} is larger than {limit >> 20} MiB; move its data to another file")
    return data


def read_source(path: Path) -> str:
    """The text as Python reads it: decoded by its mark or coding line, with plain line ends."""
    if language := _OTHER_LANGUAGES.get(path.suffix.lower()):
        raise BadInput(f"{relative(path)} is a {language} file; adbisect takes Python programs")
    data = _read(path, LARGEST_SOURCE)
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (SyntaxError, UnicodeError):
        raise BadInput(f"Python cannot decode {relative(path)}; save it as UTF-8") from None


def parse(project: Project, file: str) -> ast.Module:
    name = relative(project.root / file)
    too_deep = BadInput(f"{name} nests deeper than {DEEPEST_NESTING} levels; split its longest expression")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(project.text(file))
    except SyntaxError as error:
        if not file.endswith(".py"):
            raise BadInput(f"{name} is not Python; adbisect takes Python programs") from None
        raise BadInput(f"{project.label(Place(file, error.lineno or 1))}: syntax error: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{name} is not Python: {error}") from None
    level: list[ast.AST] = [tree]
    for _ in range(DEEPEST_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _scanned(project: Project, files: list[str]) -> Project:
    """Follows the imports of `files` through the project, to learn which libraries the first run will load."""
    named = len(files)
    folders = [*{Path(file).parent for file in files}, Path(), Path("src")]
    for index, file in enumerate(files):
        try:
            tree = parse(project, file)
        except BadInput:
            if index < named:
                raise
            continue  # it may never be imported
        if index == 0:
            project.environment = dict(_settings_before_torch(tree))
        for module, level in _imports(tree):
            bases = [Path(file).parents[min(level, len(Path(file).parents)) - 1]] if level else folders
            local = _module_files(project.root, bases, module.replace(":", "."))
            files += [found for found in local if found not in files][: max(0, MOST_SCANNED_FILES - len(files))]
            if not local and not level:
                project.libraries.append(module)
        if re.search(r"\b(optim|compile|checkpoint|func|vmap|Trainer|DistributedDataParallel)\b", project.text(file)):
            project.libraries.append("torch._dynamo")  # torch imports it on first use, which takes seconds
    project.libraries = list(dict.fromkeys(project.libraries))
    return project


def _imports(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Each import as `module` or `module:name`, with its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}:{alias.name}".lstrip(":"), node.level) for alias in node.names)


def _module_files(root: Path, bases: list[Path], module: str) -> list[str]:
    parts = module.split(".")
    stems = [base.joinpath(*parts[:end]) for base in bases for end in range(1, len(parts) + 1)]
    paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
    return [path.as_posix() for path in paths if os.path.isfile(root / path)]


def _settings_before_torch(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Plain assignments to os.environ at the top. A preloaded torch would never see them."""
    for statement in tree.body:
        text = ast.unparse(statement)
        if re.match(r"(import|from) torch", text):
            return
        if setting := re.fullmatch(r"(?:os\.)?environ\['(\w+)'\] = '([^'\\]*)'", text):
            yield setting[1], setting[2]
