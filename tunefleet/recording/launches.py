"""Reads which binaries a recorded program has compiled or loaded, and within which of its calls."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from tunefleet.backends.base import Launch
from tunefleet.model import Config
from tunefleet.recording.folder import Folder, damaged


@dataclass(frozen=True)
class Use:
    """One binary, as one shape of a kernel has used it. A kernel that has no config leaves the last three empty."""

    launch: str  # the id of its description
    kernel: str | None
    shape: str | None
    config: Config | None  # that the call ran with


def launch_file(launch: str) -> str:
    return f"launches/{launch}.json"


def read_uses(folder: Folder) -> list[Use]:
    uses = []
    for log in sorted(Path(folder.path).glob("processes/*.launches")):
        name = f"processes/{log.name}"
        *lines, _ = folder.read(name).split(b"\n")
        try:
            for line in map(json.loads, lines):
                config = None if line["config"] is None else Config(line["config"])
                uses.append(Use(str(line["launch"]), line["kernel"], line["shape"], config))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise damaged(folder.path, name, f"a line can't be read ({error})") from None
    return list(dict.fromkeys(uses))


def load_launch(folder: Folder, launch: str) -> Launch:
    described = folder.json(launch_file(launch))
    return Launch(
        backend=described["backend"],
        title=described["title"],
        arch=described["arch"],
        code=folder.blob(described["code"]),
        arguments=folder.blob(described["arguments"]),
        takes_config=described["takes_config"],
    )
