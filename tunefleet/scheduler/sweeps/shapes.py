"""Shape lists, as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.model import dtype_name, is_size, parse_value
from tunefleet.workers.protocol import Signature

_SEPARATORS = ",;\t| "
_ABOVE_HEADER = 50  # rows, at most
_REMARKS = re.compile(r"#.*|(note|comment|remark)s?|description|label|name|layer|model", re.IGNORECASE)
_ERROR = re.compile(r"#[A-Z/0]+[!?]?")  # such as #N/A and #REF!
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s]\d{3})+")

Row = tuple[int, list[str]]  # its line, and its cells


def weight_of(value: Any) -> float:
    if not is_size(value) or not 0 < value < math.inf:
        raise BadInput(f"a weight must be a number above zero, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Sheet:
    name: str
    text: str

    @classmethod
    def of(cls, name: str, data: bytes) -> Sheet:
        import charset_normalizer

        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise BadInput(f"{name} is a workbook: save its sheet as CSV")
        decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
        if decoded is None or "\0" in (text := str(decoded).lstrip("\ufeff").rstrip("\x1a")):
            raise BadInput(f"{name} is not text: save it as CSV in UTF-8")
        return cls(name, text)

    @property
    def most_rows(self) -> int:
        return max(0, sum(1 for line in self.text.splitlines() if line.strip(_SEPARATORS)) - 1)

    def _rows(self, separator: str) -> Iterator[Row]:
        """Those that are not empty."""
        reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := [cell.strip().lstrip("\ufeff") for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise BadInput(f"{self.name}, line {reader.line_num}: {error}") from None

    def _header(self, names: Sequence[str]) -> tuple[str, Row]:
        """The row that names most parameters, under whichever separator."""
        wanted = {_folded(name) for name in (*names, "weight")}
        rows = ((s, row) for s in _SEPARATORS for row in itertools.islice(self._rows(s), _ABOVE_HEADER))

        def fit(found: tuple[str, Row]) -> tuple[int, int]:
            cells = list(filter(None, found[1][1]))
            named = sum(_folded(cell) in wanted for cell in cells)
            # A title may mention the parameters too, but among other words.
            return (2 * named - len(cells) if found[0] == " " else named), sum(map(str.isidentifier, cells)) - len(
                cells
            )

        found = max(rows, key=fit, default=None)
        if found is None:
            raise BadInput(f"{self.name} is empty")
        if names and fit(found)[0] <= 0:
            raise BadInput(f"{self.name} has no header row that names the workload's parameters: {', '.join(names)}")
        return found

    def cases(self, signature: Signature) -> list[dict[str, Any]]:
        separator, (top, header) = self._header(signature.parameters)
        columns = [self._column(cell, signature) for cell in header]
        for twice in {name for name in columns if name and columns.count(name) > 1}:
            raise BadInput(f"{self.name} has two columns for {twice}")
        cases: dict[int, dict[str, Any]] = {}
        for line, cells in self._rows(separator):
            comment = cells[0].startswith("#") and not any(is_size(parse_value(cell)) for cell in cells)
            if line <= top or (comment and not _ERROR.fullmatch(cells[0])) or cells == header:
                continue
            try:
                case = cases[line] = {}
                for index, (title, name, cell) in enumerate(itertools.zip_longest(header, columns, cells)):
                    if cell and not title and index:  # The first may be the row's label.
                        raise BadInput(f"{cell!r} is under no heading")
                    if cell and name:
                        case[name] = _value(name, cell, name in signature.fractional or name == "weight", separator)
            except BadInput as error:
                raise BadInput(f"{self.name}, line {line}: {error}") from None
        self._check(cases, signature)
        return [case for case in cases.values() if case]

    def _column(self, title: str, signature: Signature) -> str | None:
        """None for one that is passed over."""
        names = (*signature.parameters, "weight")
        alike = [title] if title in names else [name for name in names if _folded(name) == _folded(title)]
        if len(alike) > 1:
            raise BadInput(f"{self.name}: the column {title} could be {' or '.join(alike)}, so spell it exactly")
        if alike or not title or _REMARKS.fullmatch(title):
            return next(iter(alike), None)
        if signature.open_ended and title.isidentifier():
            return title
        raise BadInput(
            f"{self.name}: {signature.workload} has no parameter {title}. {suggest(title, names)} "
            "To have a column passed over, start its heading with #."
        )

    def _check(self, cases: dict[int, dict[str, Any]], signature: Signature) -> None:
        if not any(cases.values()):
            raise BadInput(f"{self.name} has no rows under its header")
        given = {name for case in cases.values() for name in case}
        numeric = {name for case in cases.values() for name, value in case.items() if is_size(value)}
        for line, case in ((line, case) for line, case in cases.items() if case):
            for name in sorted(given & signature.required - case.keys()):
                raise BadInput(f"{self.name}, line {line}: it has no value for {name}")
            for name in (name for name, value in case.items() if name in numeric and isinstance(value, str)):
                raise BadInput(f"{self.name}, line {line}: {name} must be a number, not {case[name]!r}")


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def _value(name: str, cell: str, fractional: bool, separator: str) -> Any:
    if cell.startswith("#"):
        raise BadInput(f"{name} is {cell!r}: mend the cell, or delete the row")
    if _GROUPED.fullmatch(cell) and not (fractional and separator == "," and re.fullmatch(r"[+-]?\d+\.\d+", cell)):
        # Where commas part the cells, none is a decimal point.
        if re.fullmatch(r"[+-]?\d+\.\d+" if separator == "," else r"[+-]?\d+[.,]\d+", cell):
            raise BadInput(f"{name}={cell} could be a fraction or thousands: save numbers with no thousands separator")
        cell = re.sub(r"[^\d-]", "", cell)
    value = parse_value(cell.replace(",", ".") if re.fullmatch(r"[+-]?\d+,\d+(e[+-]?\d+)?", cell, re.I) else cell)
    if name == "weight":
        return weight_of(value)
    if isinstance(value, str):
        return dtype_name(value) if name.lower().endswith("dtype") else value
    return int(value) if isinstance(value, float) and value.is_integer() and not fractional else value
