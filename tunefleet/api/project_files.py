"""Finds the files of a project that define or mention a table's kernels. It reads them, and runs none."""

from __future__ import annotations

import importlib.machinery
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.naming import module_of_file
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.workers.sources import project_roots

_MAX_FILES = 50_000
_MAX_FILE_BYTES = 4 << 20  # A larger file is data.
_SKIPPED_FOLDERS = ("__pycache__", "build", "dist-packages", "node_modules", "site-packages")
_IMPORT = re.compile(r"^[ \t]*(?:from\s+[\w.]+\s+import\s*\([^)]*|(?:from|import)\s[^\n#]*)", re.MULTILINE)


@dataclass(frozen=True)
class File:
    path: str
    module: str
    root: str  # the folder from which it is imported
    text: str

    def mentions(self, word: str) -> bool:
        return word in self.text and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self.text) is not None


def read_file(path: str) -> File:
    module, root = module_of_file(path)
    try:
        return File(os.path.abspath(path), module, root, Path(path).read_text("utf-8", errors="replace"))
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror}") from None


def _python_files(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        is_environment = parent != folder and ("pyvenv.cfg" in names or "conda-meta" in folders)
        wanted = (name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        folders[:] = [] if is_environment else sorted(wanted)
        yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(".py"))


class Project:
    """Holds the text of the Python files under some folders."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.roots = list(dict.fromkeys([*folders, *project_roots()]))
        self.files: dict[str, File] = {}  # by path
        for folder in folders:
            if not os.path.isdir(folder):
                raise BadInput(f"there is no folder {folder}")
            for path in _python_files(folder):
                if len(self.files) >= _MAX_FILES:
                    raise BadInput(f"{folder} has over {_MAX_FILES:,} Python files: give --path the kernels' folder")
                if os.access(path, os.R_OK) and os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
                    self.files[path] = read_file(path)
        imports = (statement for file in self.files.values() for statement in _IMPORT.findall(file.text))
        self._imported = {word for statement in imports for word in re.findall(r"\w+", statement)}

    def candidates(self, module: str) -> list[File]:
        """The files that a module may be. One that Python would import comes alone, and an installed one has none."""
        for root in self.roots:
            stem = os.path.join(root, *module.split("."))
            for path in (f"{stem}/__init__.py", f"{stem}.py"):
                if os.path.isfile(path):
                    return [File(path, module, root, read_file(path).text)]
        return [] if is_library(module) else [file for file in self.files.values() if file.module == module]

    def is_script(self, file: File) -> bool:
        """Whether nothing shows that importing the file is harmless."""
        return file.module.rpartition(".")[2] not in self._imported


def is_library(module: str) -> bool:
    """Whether its package is installed, as it stands or in editable form."""
    top = module.partition(".")[0]
    installed = [path for path in sys.path if is_installed(path + os.sep)]
    finders = [finder for finder in sys.meta_path if finder is not importlib.machinery.PathFinder]
    in_folder = importlib.machinery.PathFinder.find_spec(top, installed)
    return top == "tunefleet" or in_folder is not None or any(finder.find_spec(top, None) for finder in finders)
