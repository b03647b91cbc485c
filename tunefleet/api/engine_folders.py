"""Writes the folder of an export for vLLM or SGLang, and says how to make the engine read it.

An engine ships configs of its own, the bundled ones. An exported file hides the bundled one of the same name, and
SGLang's folder hides them all. So what would be hidden is carried over from the engine's files. Its code never runs.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tunefleet.api.files import write_whole
from tunefleet.api.shared_folder import SharedFolder
from tunefleet.errors import BadInput
from tunefleet.reports import engines
from tunefleet.reports.engines import TITLES, EngineFiles, Place, Rows
from tunefleet.wording import count

# Where an engine's package keeps each kind of file: in the current release, and then in earlier ones.
_BUNDLED_FOLDERS = {
    ("vllm", "moe"): ["model_executor/layers/fused_moe/configs"],
    ("vllm", "gemm"): ["model_executor/layers/quantization/utils/configs"],
    ("sglang", "moe"): ["srt/layers/moe/moe_runner/triton_utils/configs", "srt/layers/moe/fused_moe_triton/configs"],
    ("sglang", "gemm"): ["kernels/ops/gemm/configs", "srt/layers/quantization/configs"],
}
_WINNERS, _COPY = "winners", "copy"  # the roles of files in the folder's manifest


@dataclass(frozen=True)
class _Bundle:
    """The configs that an installed engine ships."""

    folders: dict[str, Path]  # by kind
    files: dict[Place, Path]


def _version(place: Place) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", place.version_folder)]


def _files_in(folder: Path, kind: str) -> dict[Place, Path]:
    files = {Place(kind, path.name): path for path in sorted(folder.glob("*.json"))}
    files.update((Place(kind, path.name, path.parent.name), path) for path in sorted(folder.glob("triton_*/*.json")))
    return files


def _installed_packages(engine: str) -> list[Path]:
    """Where this Python would import the engine from. For a top-level name, ``find_spec`` imports nothing."""
    try:
        spec = importlib.util.find_spec(engine)
    except ValueError:  # The caller has put a module with no spec in its place.
        return []
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _find_bundle(engine: str, engine_path: str | os.PathLike[str] | None) -> _Bundle | None:
    if engine_path is None:
        packages = _installed_packages(engine)
    else:  # the package, the folder that it is installed in, or a checkout of SGLang
        packages = [Path(engine_path, inner) for inner in ("", engine, f"python/{engine}")]
    for package in packages:
        bundle = _Bundle(folders={}, files={})
        for kind in ("moe", "gemm"):
            known = (package.resolve() / folder for folder in _BUNDLED_FOLDERS[engine, kind])
            if folder := next((folder for folder in known if _files_in(folder, kind)), None):
                bundle.folders[kind] = folder
                bundle.files.update(_files_in(folder, kind))
        if bundle.files:
            return bundle
    if engine_path is not None:
        raise BadInput(
            f"{engine_path} has none of {TITLES[engine]}'s configs: --engine-path names the folder of the {engine} "
            f"package, which holds {_BUNDLED_FOLDERS[engine, 'moe'][0]}"
        )
    return None


def _read_bundled(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, ValueError) as error:
        raise BadInput(f"can't read the engine's {path}: {error}. Name a sound copy with --engine-path") from None


def _bundled_rows(path: Path) -> Rows:
    try:
        return engines.loads(_read_bundled(path))
    except ValueError as error:
        raise BadInput(f"can't read the engine's {path}: {error}. Name a sound copy with --engine-path") from None


def _rows_in(content: bytes | None) -> Rows:
    """The rows of a file in the user's folder, where it may be anything."""
    try:
        return engines.loads(content or b"{}")
    except ValueError:
        return {}


def _looks_like_first_release(content: bytes) -> bool:
    """Whether release 0.1.0, which kept no manifest, may have written a file. Unlike the engines, it sorted names."""
    rows = _rows_in(content)
    is_sorted = all("BLOCK_SIZE_K" in row and list(row) == sorted(row) for row in rows.values())
    return bool(rows) and is_sorted and engines.dumps(rows).encode() == content


class _Plan:
    """All that an export will do to its folder, and the notes on it. Nothing is touched until ``carry_out``."""

    def __init__(self, files: EngineFiles, folder: SharedFolder, bundle: _Bundle | None) -> None:
        self.files = files
        self.folder = folder
        self.title = TITLES[files.engine]
        self.bundled = bundle.files if bundle else {}
        self.bundled_by_name: dict[str, list[Place]] = {}
        for place in self.bundled:
            self.bundled_by_name.setdefault(place.name, []).append(place)
        self.texts: dict[str, str] = {}  # by path within the folder
        self.roles: dict[str, str] = {}
        self.backups: list[str] = []  # files to keep a copy of
        self.removals: list[str] = []
        self.notes: list[str] = []

    def _is_plain_copy(self, place: Place) -> bool:
        """Whether a file in the folder only repeats a bundled one. The engine's own file is no copy."""
        if self.folder.role(place.path) == _COPY:
            return True
        original = self.bundled.get(place)
        if original is None or (self.folder.root / place.path).resolve() == original.resolve():
            return False
        return self.folder.read(place.path) == _read_bundled(original).encode()

    def _may_replace(self, place: Place) -> bool:
        is_free = self.folder.read(place.path) is None
        return is_free or self.folder.role(place.path) is not None or self._is_plain_copy(place)

    def _with_bundled_rows(self, place: Place, rows: Rows) -> Rows:
        """The rows, and for each other M that of the file which the engine would have read in this one's place."""
        # With no file for a MoE layer's second GEMM, both engines use the first's configs there, without TMA.
        name = place.name if place.name in self.bundled_by_name else place.name.replace("_down.json", ".json")
        if name not in self.bundled_by_name:
            return rows
        hidden = place._replace(name=name)
        if hidden not in self.bundled:
            hidden = max(self.bundled_by_name[name], key=_version)
        required = engines.required_parameters(self.files.engine, place.kind)
        kept = {tokens: required | row for tokens, row in _bundled_rows(self.bundled[hidden]).items()}
        if name != place.name:
            for row in kept.values():
                row.pop("USE_TMA", None)
        return kept | rows

    def _add(self, path: str, text: str, role: str) -> None:
        self.texts[path], self.roles[path] = text, role

    def add_winners(self) -> None:
        in_the_way = []
        for place, tuned in self.files.rows.items():
            rows = self._with_bundled_rows(place, tuned)
            text, before = engines.dumps(rows), self.folder.read(place.path)
            if before is not None and before != text.encode() and not self._may_replace(place):
                is_engines = (self.folder.root / place.path).resolve() == self.bundled.get(place)
                if is_engines or self.folder.is_listed(place.path) or not _looks_like_first_release(before):
                    in_the_way.append(str(self.folder.root / place.path))
                self.backups.append(place.path)
            self._add(place.path, text, _WINNERS)
            if kept := len(rows) - len(tuned):
                self.notes.append(f"{place.path} keeps {count(kept, 'row')} of {self.title}'s own, for M not tuned.")
            if gone := ", ".join(map(str, sorted(_rows_in(before).keys() - rows.keys()))):
                self.notes.append(f"{place.path} no longer has rows for M={gone}, which this export has no winner for.")
            down_name = place.name.removesuffix(".json") + "_down.json"
            if down_name in self.bundled_by_name and place._replace(name=down_name) not in self.files.rows:
                self.notes.append(f"{self.title} keeps its own {down_name} for that layer's second GEMM.")
        if in_the_way:
            raise BadInput(
                f"nothing was written, so as not to replace what tunefleet did not write, or what was edited since: "
                f"{'; '.join(in_the_way)}. Move that away, or export to another folder"
            )

    def add_sglang_moe_bundle(self) -> None:
        """Adds the bundled MoE files, in such a way that none hides a file with winners or a file of the user's.

        SGLang looks in the folder of the running Triton version, and then in the others from the newest down. So a
        file can be hidden by one of the same name in any other version's folder.
        """
        tuned = {place.name: rows for place, rows in sorted(self.files.rows.items(), key=lambda row: _version(row[0]))}
        others = [place for place in self._versioned_files() if place.path not in self.texts]
        taken_names = {place.name for place in others if not self._is_plain_copy(place)}
        passed_over = set()
        for place, original in self.bundled.items():
            if not place.version_folder or place.path in self.texts:
                continue
            if place.name in tuned and self._may_replace(place):
                self._add(place.path, engines.dumps(self._with_bundled_rows(place, tuned[place.name])), _WINNERS)
            elif self.folder.role(place.path) == _COPY:
                self._add(place.path, _read_bundled(original), _COPY)
            elif place.name in taken_names:
                passed_over.add(place.name)
            elif self.folder.read(place.path) is None:
                self._add(place.path, _read_bundled(original), _COPY)
        if passed_over:
            self.notes.append(
                f"For {count(len(passed_over), 'shape')} the folder's existing files take the place of SGLang's own, "
                f"such as {min(passed_over)}."
            )

    def review_other_sglang_files(self) -> None:
        """Finds the folder's outdated copies of bundled files, and the files that could hide new winners."""
        tuned = {place.name for place in self.files.rows}
        has_moe_bundle = any(place.version_folder for place in self.bundled)
        for place in self._versioned_files():
            if place.path in self.texts:
                continue
            if has_moe_bundle and self.folder.role(place.path) == _COPY:
                self.removals.append(place.path)  # This release of SGLang no longer ships it.
            elif place.name in tuned:
                self.notes.append(f"{place.path} was there already, and SGLang may read it instead of the new winners.")
        if self.removals:
            self.notes.append(f"Removed {count(len(self.removals), 'outdated file')} that had been copied from SGLang.")

    def align_sglang_down_files(self) -> None:
        """SGLang needs one BLOCK_SIZE_M for both GEMMs of a layer, whichever files it finds for them."""
        planned = [Place("moe", Path(path).name, Path(path).parent.name) for path in self.texts]
        final = {place for place in (*planned, *self._versioned_files()) if place.path not in self.removals}
        tuned = (place.name for place in self.files.rows if place.version_folder)
        for stem in sorted({name.removesuffix(".json").removesuffix("_down") for name in tuned}):
            ups, downs = ([each for each in final if each.name == stem + end] for end in (".json", "_down.json"))
            if ups and downs:
                self._align(ups, downs)

    def _align(self, ups: list[Place], downs: list[Place]) -> None:
        """Each list has one file's places, in the folders of several Triton versions."""
        found = {
            downs[0]._replace(version_folder=folder): (self._rows_read(ups, folder), self._rows_read(downs, folder))
            for folder in sorted({place.version_folder for place in (*ups, *downs)})
        }
        aligned = {place: engines.aligned_down_rows(up, down) for place, (up, down) in found.items()}
        if all(aligned[place] == down for place, (_, down) in found.items()):
            return
        for place, (_, down) in found.items():
            if place.path in self.texts or self._may_replace(place):
                # Even rows that are right get their own file, since a new one in another folder could hide theirs.
                self._add(place.path, engines.dumps(aligned[place]), _WINNERS)
                if aligned[place] != down:
                    self.notes.append(f"Set BLOCK_SIZE_M in {place.path} to the first GEMM's, as SGLang needs.")
            elif aligned[place] != down:
                self.notes.append(
                    f"{place.path} is not tunefleet's, and was left as it is. SGLang needs its BLOCK_SIZE_M to be the "
                    "first GEMM's at every M, and it is not: edit it, or move it away and export again."
                )

    def _rows_read(self, places: list[Place], version_folder: str) -> Rows:
        """The rows that SGLang will read under one Triton version, from a file that is in these places."""
        place = max(places, key=lambda each: (each.version_folder == version_folder, _version(each)))
        return _rows_in(self.texts[place.path].encode() if place.path in self.texts else self.folder.read(place.path))

    def _versioned_files(self) -> list[Place]:
        return [place for place in _files_in(self.folder.root / "configs", "moe") if place.version_folder]

    def carry_out(self) -> None:
        for path in self.backups:
            names = (self.folder.root / f"{path}.{number}.bak" for number in itertools.count(1))
            backup = next(name for name in names if not os.path.lexists(name))
            write_whole(backup, (self.folder.read(path) or b"").decode())
            self.notes.append(f"{path} seems to be an export of release 0.1.0. It was replaced, and kept as {backup}.")
        self.folder.write(self.texts, self.roles)
        for path in self.removals:
            (self.folder.root / path).unlink(missing_ok=True)


def _how_to_serve(files: EngineFiles, root: Path, bundle: _Bundle | None) -> list[str]:
    """The steps without which the engine ignores the files, or runs slower than it did."""
    engine, title, folder = files.engine, TITLES[files.engine], shlex.quote(str(root.resolve()))
    kinds = {place.kind for place in files.rows}
    found = bundle.folders if bundle else {}

    def home(kind: str) -> str:
        return shlex.quote(str(found[kind])) if kind in found else f"<{engine}>/{_BUNDLED_FOLDERS[engine, kind][0]}"

    again = (
        f"export again where {title} is installed, or with --engine-path DIR after "
        f"`pip install --no-deps --target DIR {engine}==<the server's version>`"
    )
    steps = []
    if "moe" in kinds and engine == "vllm":
        steps.append(
            f"Start vLLM with VLLM_TUNED_CONFIG_FOLDER={folder} and --moe-backend triton. Without that flag it may "
            "choose other kernels and ignore the files, as it does for 16-bit layers on Hopper and Blackwell."
        )
    elif "moe" in kinds and "moe" in found:
        steps.append(
            f"Start SGLang with SGLANG_MOE_CONFIG_DIR={folder} and --moe-runner-backend triton. The folder also has "
            f"the bundled configs, from {found['moe']}, since it replaces them: export again when you upgrade SGLang."
        )
    elif "moe" in kinds:
        steps.append(
            f"Do not set SGLANG_MOE_CONFIG_DIR={folder} yet: it replaces all of SGLang's bundled configs, so other "
            f"shapes would get slower, and SGLang was not found here to copy them from. To add them, {again}. "
            f"Or run `cp -rn {home('moe')} {folder}` on the server, and delete the copies that are named like an "
            "exported file. Then start SGLang with that variable and --moe-runner-backend triton."
        )
    if "gemm" in kinds:
        flag = "--linear-backend" if engine == "vllm" else "--fp8-gemm-backend"
        is_in_place = found.get("gemm") == root.resolve()
        copy = "" if is_in_place else f"run `cp -b {folder}/N=*.json {home('gemm')}/` on the server, and "
        steps.append(
            f"{title} reads block-fp8 GEMM files only from its own package: {copy}start it with {flag} triton."
        )
    if engine == "sglang" and not (root / "configs").is_dir():
        steps.append("Do not name this folder in SGLANG_MOE_CONFIG_DIR: it has no MoE files.")
    is_said_above = engine == "sglang" and "moe" in kinds
    if bundle is None and not is_said_above:
        steps.append(
            f"{title} was not found here. An exported file replaces a bundled one of the same name at every M, tuned "
            f"or not. To keep the bundled rows for the other M, {again}."
        )
    return steps


def write(
    files: EngineFiles, output: str | os.PathLike[str], engine_path: str | os.PathLike[str] | None
) -> tuple[list[str], list[str]]:
    """Writes the folder. Returns the paths of the winners' files, and all that the user should be told."""
    root = Path(output)
    bundle = _find_bundle(files.engine, engine_path)
    plan = _Plan(files, SharedFolder(root), bundle)
    plan.add_winners()
    if any(place.version_folder for place in files.rows):
        plan.add_sglang_moe_bundle()
        plan.review_other_sglang_files()
        plan.align_sglang_down_files()
    plan.carry_out()
    paths = [str(root / place.path) for place in files.rows]
    return paths, [*files.notes, *plan.notes, *_how_to_serve(files, root, bundle)]
