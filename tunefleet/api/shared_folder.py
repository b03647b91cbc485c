"""Writes into a folder that may hold other people's files, and replaces only what an export put there."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from tunefleet.api.files import write_whole
from tunefleet.errors import BadInput

MANIFEST = ".tunefleet-export"
_VERSION = 1


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class SharedFolder:
    """A folder and its manifest, which has a role and the checksums of each file that exports wrote. ``write`` adds.

    Paths are relative to the folder. A file that has been edited since it was written is the user's.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._roles: dict[str, str] = {}
        self._digests: dict[str, list[str]] = {}
        content = self.read(MANIFEST)
        if content is None:
            return
        try:
            manifest = json.loads(content)
            if manifest["version"] != _VERSION:
                raise ValueError
            for path, listed in manifest["files"].items():
                self._roles[path], self._digests[path] = listed["role"], list(listed["sha256"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BadInput(f"{root / MANIFEST} is damaged, or of a later release: export to another folder") from None

    def read(self, path: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        try:
            return (self.root / path).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise BadInput(f"can't use {self.root / path}: {error.strerror}") from None

    def is_listed(self, path: str) -> bool:
        return path in self._roles

    def role(self, path: str) -> str | None:
        """The role that a file was written with, or None if what is there now is not an export's."""
        content = self.read(path)
        is_intact = content is not None and _digest(content) in self._digests.get(path, ())
        return self._roles[path] if is_intact else None

    def write(self, texts: Mapping[str, str], roles: Mapping[str, str]) -> None:
        """Writes files, whatever is in their place. The caller has checked that nothing is lost."""
        changed = {}
        for path, text in texts.items():
            before, after = self.read(path), text.encode()
            if before != after:
                changed[path] = text
            # The manifest goes first and lists both contents, so that an export that is cut short can be run again.
            self._digests[path] = sorted({_digest(content) for content in (before, after) if content is not None})
            self._roles[path] = roles[path]
        self._write_manifest()
        for path, text in changed.items():
            write_whole(self.root / path, text)
        self._digests.update((path, [_digest(text.encode())]) for path, text in texts.items())
        self._write_manifest()

    def _write_manifest(self) -> None:
        files = {path: {"role": role, "sha256": self._digests[path]} for path, role in sorted(self._roles.items())}
        write_whole(self.root / MANIFEST, json.dumps({"version": _VERSION, "files": files}, indent=1) + "\n")
