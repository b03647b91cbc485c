"""The user's source files, read once when a job starts.

Workers import from this copy. So they need no shared file system, and an edit in mid-job changes nothing.
"""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import re
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import BadInput
from tunefleet.recording.folder import Folder
from tunefleet.runtime.fingerprint import is_installed

LIMIT_BYTES = 64 << 20
# For a library that a workload imports, what the fork server loads ahead of it. None of these touches a device.
PRELOADABLE = {"numpy": ("numpy",), "torch": ("torch",)} | {name: each.preload for name, each in BACKENDS.items()}
_IMPORT_LINE = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


@dataclass
class Sources(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Holds the text of the project's modules. The driver fills it with ``add``, and each child imports from it."""

    files: dict[str, tuple[str, str]] = field(default_factory=dict)  # module name: path, text
    paths: list[str] = field(default_factory=list)  # the project's folders, for `sys.path`
    preload: list[str] = field(default_factory=list)  # the heavy libraries that it is expected to import
    recordings: dict[str, Folder] = field(default_factory=dict)  # by the name that their workloads' addresses have

    def add(self, module: str, roots: Sequence[str], file: str | None = None) -> None:
        """Takes in a module and all that it imports from the project, without running any of it."""
        self.paths += [root for root in dict.fromkeys(roots) if root not in self.paths]
        if file is not None and module in self.files and self.files[module][0] != file:
            raise BadInput(f"{file} and {self.files[module][0]} are both the module {module}: rename one of them")
        pending, seen = [module], set()
        while pending:
            name = pending.pop()
            if name in seen or not name:
                continue
            seen.add(name)
            path = file if name == module and file else self._find(name)
            if path is not None:
                pending += [name.rpartition(".")[0], *_imports(name, path, self._read(name, path))]
                self._add_siblings(name, path)
            elif name == module or "." not in name:
                self.note_installed(name)

    def _find(self, name: str) -> str | None:
        """A module's file, if it is one of the project's."""
        if name.partition(".")[0] in ("tunefleet", *PRELOADABLE, *sys.stdlib_module_names):
            return None
        for root in self.paths:
            if path := file_of_module(name, root):
                return path
        return None

    def _read(self, name: str, path: str) -> str:
        if name not in self.files:
            try:
                self.files[name] = (path, importlib.util.decode_source(Path(path).read_bytes()))
            except (OSError, SyntaxError, UnicodeDecodeError) as error:
                raise BadInput(f"can't read {path}: {error}") from None
            if sum(len(text) for _, text in self.files.values()) > LIMIT_BYTES:
                raise BadInput(f"the workload imports over {LIMIT_BYTES >> 20} MB of source: install it as a package")
        return self.files[name][1]

    def _add_siblings(self, name: str, path: str) -> None:
        """A package may load its modules by name, which no import statement shows."""
        if os.path.basename(path) == "__init__.py":
            for sibling in sorted(Path(path).parent.glob("*.py")):
                if sibling.stem != "__init__":
                    self._read(f"{name}.{sibling.stem}", str(sibling))

    def note_installed(self, name: str) -> None:
        """Guesses which heavy libraries an installed module will load. A wrong guess only costs time."""
        wanted = {name.partition(".")[0], *_imported_by_installed(name)}
        for library in sorted(wanted & PRELOADABLE.keys()):
            self.preload += [needed for needed in PRELOADABLE[library] if needed not in self.preload]

    def install(self) -> None:
        """Makes this process import from the copy."""
        sys.path[:0] = self.paths
        for path, text in self.files.values():
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.files:
            file = self.files[name][0]
            folders = [os.path.dirname(file)] if os.path.basename(file) == "__init__.py" else None
            return importlib.util.spec_from_file_location(name, file, loader=self, submodule_search_locations=folders)
        # A folder with no __init__.py has no entry in the copy, and may not exist on this host.
        holds_files = any(other.startswith(name + ".") for other in self.files)
        if holds_files and importlib.machinery.PathFinder.find_spec(name, path) is None:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def get_source(self, name: str) -> str:
        return self.files[name][1]

    def exec_module(self, module: types.ModuleType) -> None:
        path, text = self.files[module.__name__]
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))


def file_of_module(name: str, root: str) -> str | None:
    """The file that importing a module from this folder would load, if there is one."""
    stem = os.path.join(root, *name.split("."))
    return next(filter(os.path.isfile, (f"{stem}/__init__.py", f"{stem}.py")), None)


def project_roots() -> list[str]:
    """The working folder, and the folders on ``sys.path`` that hold no installed packages."""
    folders = (os.path.abspath(entry) for entry in ("", *sys.path))
    programs = os.path.dirname(sys.executable)
    return [f for f in dict.fromkeys(folders) if os.path.isdir(f) and f != programs and not is_installed(f + os.sep)]


def _imported_by_installed(name: str) -> list[str]:
    """The top-level names that an installed module's own file imports. Of tunefleet's, only the built-ins count."""
    top, *rest = name.split(".")
    if top in (*PRELOADABLE, *sys.stdlib_module_names) or name == "tunefleet":
        return []
    spec = sys.modules[top].__spec__ if top == "tunefleet" else importlib.machinery.PathFinder.find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        return []
    found = []
    for folder in spec.submodule_search_locations:
        stem = Path(folder, *rest)
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                found += _IMPORT_LINE.findall(path.read_text(errors="replace"))
    return found


def _imports(module: str, path: str, text: str) -> Iterator[str]:
    """Every name that a file's import statements may load as a module."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return  # The worker reports it, with its line.
    package = module if os.path.basename(path) == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parts = package.split(".")
            parents = parts[: len(parts) - node.level + 1] if node.level else []  # One dot is the package itself.
            base = ".".join(part for part in (*parents, node.module) if part)
            names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        else:
            continue
        for name in names:
            yield from (name, name.partition(".")[0])
