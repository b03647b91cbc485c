"""What ``best --table`` needs beside the lookup: a table's sections in the form that it has a store's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tunefleet.api.tables import Table
from tunefleet.model import Answer, Key
from tunefleet.naming.kernels import plain_name
from tunefleet.reports.retention import version_name
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import Section


class TableSection(Section):
    """Holds one section of a table, and its place among the versions of its kernel."""

    def __init__(self, section: Section, origin: Mapping[str, Any], *, newest: Section) -> None:
        super().__init__(
            kernel=section.kernel,
            fingerprint=section.fingerprint,
            target=section.target,
            default=section.default,
            keys=list(section.keys),
            entries=section.entries,
            rules=section.rules,
        )
        self.failures = section.failures
        self.default_is_wrong = section.default_is_wrong
        self.shape_failures = section.shape_failures
        self.first_shape_failure = next(iter(section.shape_failures.items()), None)
        self.bans = section.bans
        self.recency = str(origin.get("date", ""))  # is greater for a section that was tuned later
        self.is_librarys = bool(origin.get("library", section.default is None and ":" in section.kernel))
        name = version_name(section.fingerprint, section.target, newest.target)
        self._flags = () if section is newest else (f"only for the earlier {name}",)

    def keys_with(self, wanted: Key) -> list[Key]:
        return [key for key in self.keys if has_fields(key, wanted)]

    def answers(self, keys: Sequence[Key]) -> dict[Key, Answer]:
        return {
            entry.key: Answer(
                kernel=self.kernel,
                key=entry.key,
                config=entry.config,
                match="exact",
                verified=entry.verified,
                time_us=entry.time_us,
                target=self.target,
                flags=self._flags,
                why="this key was tuned on this device model",
            )
            for entry in self.entries(keys)
        }


def table_layers(table: Table, kernel: str) -> list[list[TableSection]]:
    """A kernel's newest section on each device model, then the one before that on each, and so on.

    Release 0.1.0 stored kernels without their suffixes. If only one has this plain name, its sections come first.
    """
    suffixed = {section.kernel for section in table.sections if plain_name(section.kernel) == kernel} - {kernel}
    layers = []
    for name in [*suffixed, kernel] if len(suffixed) == 1 else [kernel]:
        lineages = [
            [TableSection(section, table.origins[section], newest=lineage[0]) for section in lineage]
            for (each, _), lineage in table.lineages().items()
            if each == name
        ]
        layers += [list(filter(None, layer)) for layer in itertools.zip_longest(*lineages)]
    return layers


def best_of_versions(layers: Sequence[Sequence[Answer]]) -> list[Answer]:
    """On each device model, the latest exact answer for each key. Where there is none, those of its newest version."""
    exact: dict[tuple[str, Key], Answer] = {}
    for answer in itertools.chain(*layers):
        if answer.match == "exact":
            exact.setdefault((answer.target.device, answer.key), answer)
    answered = {device for device, _ in exact}
    return [*exact.values(), *(answer for answer in layers[0] if answer.target.device not in answered)]
