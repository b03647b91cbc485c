"""Adds a recording to the sources that workers get, and names the workloads that its kernels stand for.

Each kernel of a recording is a workload, with an address such as ``model.rec/:ops:softmax``. Its cases are its samples.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from tunefleet.recording.checkouts import came_with, is_here, search_order
from tunefleet.recording.code_files import CodeFiles
from tunefleet.recording.folder import Folder, damaged
from tunefleet.workers.sources import Sources, file_of_module, project_roots

_SEPARATOR = "/:"  # No module's name has a slash in it.


def address_of(recording: str, kernel: str) -> str:
    return f"{recording}{_SEPARATOR}{kernel}"


def is_recorded(address: str) -> bool:
    return address.partition(":")[0].endswith("/")


def split_address(address: str) -> tuple[str, str]:
    """The recording's name and the kernel's."""
    recording, _, kernel = address.partition(_SEPARATOR)
    return recording, kernel


def name_for(sources: Sources, path: str) -> str:
    """Its folder's own name, so that a recording's cases are the same wherever it is kept."""
    base = os.path.basename(path).replace(":", "_")
    name, number = base, 1
    while name in sources.recordings and sources.recordings[name].path != path:
        number += 1
        name = f"{base}#{number}"
    return name


def ship(sources: Sources, name: str, folder: Folder, *, to_other_hosts: bool) -> list[str]:
    """Adds the recording, and the program's own modules that it imports. Returns what to tell the user."""
    sources.recordings[name] = folder
    modules: dict[str, Mapping[str, Any]] = {}
    of_scripts: list[Mapping[str, Any]] = []  # the kernels that are kept by value
    for file in list(folder.copies):
        try:
            described = folder.json(file)
            modules.update({source["module"]: source for source in described.get("sources", ())})
            if described.get("imported") is False:
                of_scripts.append(described)
            for library in described.get("libraries", ()):
                sources.note_installed(library)
        except (ValueError, TypeError, KeyError):  # The worker reports it, for that kernel or sample alone.
            continue
    if to_other_hosts:
        folder.copy_in("blobs/*")
    try:
        notes = [note for source in modules.values() if (note := _add_module(sources, folder, source))]
        code_files = CodeFiles(folder.path)
        for kernel in of_scripts:
            notes += _edits_to_script_kernel(sources, folder, code_files, kernel)
        return notes
    except (TypeError, KeyError, IndexError) as error:
        raise damaged(folder.path, "kernels", f"a module's entry can't be read ({error!r})") from None


def _edits_to_script_kernel(
    sources: Sources, folder: Folder, code_files: CodeFiles, described: Mapping[str, Any]
) -> list[str]:
    """The recording's copy of such a kernel is tuned, whatever the script says today."""
    said = f"{described['kernel']} is a script's, and"
    modules = [source["module"] for source in described["sources"] if _has_been_edited(sources, folder, source)]
    if modules:
        return [
            f"{said} uses {name}, which has been edited. Its winners may be stale: record again" for name in modules
        ]
    own_files = [file for file in described.get("files", ()) if not file["installed"]]
    return [
        f"{said} is tuned as it was recorded, though {name} has been edited since: record again"
        for name in code_files.edited(own_files)
    ]


def _has_been_edited(sources: Sources, folder: Folder, source: Mapping[str, Any]) -> bool:
    then = json.loads(folder.blob(source["copy"])) if "copy" in source else {}
    return any(name in sources.files and sources.files[name][1] != text for name, (_, text) in then.items())


def _add_module(sources: Sources, folder: Folder, source: Mapping[str, Any]) -> str | None:
    """Today's code is tuned where it can be found. Returns what to tell the user, if they may expect other code."""
    module, on_path = source["module"], project_roots()
    beside = os.path.abspath(os.path.join(folder.path, source["from_recording"]))
    roots = search_order(folder.path, beside=beside, old=source["roots"][0], on_path=on_path)
    files = {root: file for root in roots if (file := file_of_module(module, root))}
    if files:
        root, file = next(iter(files.items()))
        sources.add(module, [root, *filter(os.path.isdir, source["roots"][1:])], file)
        is_expected = (root in on_path or came_with(folder.path, root)) and os.getcwd() not in files
        return None if is_here(root) or is_expected else f"{file} is tuned, which is outside the working folder"
    if "copy" not in source:
        return None  # It may be installed where the workers are. If not, they will say so.
    for name, (path, text) in json.loads(folder.blob(source["copy"])).items():
        sources.files.setdefault(name, (path, text))
    return f"{module} is no longer in {source['roots'][0]}, so the recording's own copy of it is tuned"
