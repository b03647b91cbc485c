"""Reads a recorded landscape: every config of one kernel, timed on every listed shape."""

import csv
import gzip
import statistics
from dataclasses import dataclass
from pathlib import Path

from tunefleet.model import Config, Key, parse_value


@dataclass(frozen=True)
class Landscape:
    times: dict[Key, dict[Config, float | None]]  # None for a config that fails
    compile_s: dict[Config, float]

    def slowdown(self, key: Key, config: Config | None) -> float:
        """A config that fails counts as the slowest that doesn't."""
        passed = [time_us for time_us in self.times[key].values() if time_us]
        return (self.times[key].get(config) or max(passed)) / min(passed)


def read(path: Path) -> Landscape:
    """The first three columns are the shape, and those from there up to ``status`` are the config."""
    landscape = Landscape({}, {})
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        names = list(rows.fieldnames or ())
        for row in rows:
            key = Key({name: parse_value(row[name]) for name in names[:3]})
            config = Config({name: parse_value(row[name]) for name in names[3 : names.index("status")]})
            samples = [float(sample) for sample in row["samples_us"].replace(";", " ").split()]
            passed = row["status"] == "ok" and samples
            landscape.times.setdefault(key, {})[config] = statistics.median(samples) if passed else None
            landscape.compile_s[config] = float(row.get("compile_s") or 0)
    return landscape
