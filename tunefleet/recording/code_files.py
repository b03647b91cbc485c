"""Notes which source files a recorded kernel was made from, and tells later whether any has been edited.

Whole files are compared, so that nothing need be imported. Even a new blank line can change Triton's cache key.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunefleet.naming.syntax import source_file
from tunefleet.recording.checkouts import search_order
from tunefleet.runtime.fingerprint import Walk, in_toolchain, is_installed

_DIGITS = 16


class CodeFiles:
    """Holds the digest of each file that it has read, which it reads only once."""

    def __init__(self, recording: str | os.PathLike[str]) -> None:
        self._recording = os.fspath(recording)
        self._digests: dict[str, str | None] = {}

    def describe(self, *roots: Any) -> list[dict[str, Any]]:
        """The files of some kernels, functions or modules, and of all the project's code that they use."""
        scopes: list[Mapping[str, Any]] = [vars(root) for root in roots if isinstance(root, types.ModuleType)]
        scopes += Walk(*roots).scopes.values()
        scopes += [vars(module) for scope in scopes for module in _modules_of_constants(scope)]
        files = {os.path.abspath(scope["__file__"]): scope["__name__"] for scope in scopes if scope.get("__file__")}
        return [
            {
                "path": path,
                "name": _name_on_path(module, path),
                "from_recording": os.path.relpath(path, self._recording),
                "installed": is_installed(path),
                "digest": self._digest(path),
            }
            for path, module in sorted(files.items())
            if self._digest(path) is not None
        ]

    def edited(self, files: Iterable[Mapping[str, Any]]) -> list[str]:
        """The names of those that differ now. A file that is not on this host is taken to be the same."""
        return [file["name"] for file in files if self._digest_now(file) not in (None, file["digest"])]

    def _digest_now(self, file: Mapping[str, Any]) -> str | None:
        name, on_path = file["name"], ["", *sys.path]
        old = file["path"].removesuffix(name)
        beside = os.path.abspath(os.path.join(self._recording, file["from_recording"])).removesuffix(name)
        roots = [*on_path, old]
        if not file["installed"]:
            roots = search_order(self._recording, beside=beside, old=old, on_path=on_path)
        return next(filter(None, (self._digest(os.path.join(root, name)) for root in roots)), None)

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            try:
                self._digests[path] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:_DIGITS]
            except OSError:
                self._digests[path] = None
        return self._digests[path]


def _name_on_path(module: str, path: str) -> str:
    """The file's path from the folder that it is imported from, such as ``ops/softmax.py``."""
    parts = module.count(".") + 1 + (os.path.basename(path) == "__init__.py")
    return os.path.join(*Path(path).parts[-parts:])


def _modules_of_constants(scope: Mapping[str, Any]) -> Iterator[types.ModuleType]:
    """The modules from which a module imports plain values. Unlike a function, those don't show where they are from."""
    source = source_file(scope.get("__file__"))
    own_package = str(scope.get("__name__")).partition(".")[0]
    for node in source.tree.body if source else ():
        if not isinstance(node, ast.ImportFrom):
            continue
        values = [scope.get(alias.asname or alias.name) for alias in node.names]
        if all(isinstance(value, types.FunctionType | types.ModuleType | type) for value in values):
            continue
        with contextlib.suppress(ImportError, KeyError, AttributeError):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope.get("__package__"))
            package, file = name.partition(".")[0], sys.modules[name].__file__
            is_tool = package == "tunefleet" or in_toolchain(package)
            if file and not is_tool and (package == own_package or not is_installed(file)):
                yield sys.modules[name]
