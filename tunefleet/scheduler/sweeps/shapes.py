"""Reads a shape list: a CSV file with a column for each of a workload's parameters, and a row for each case.

It takes what spreadsheets save: several encodings and separators, titles above the header, and local number formats.
"""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.errors import BadInput, suggest
from tunefleet.model import dtype_name, is_size, parse_value
from tunefleet.workers.protocol import Signature

_SEPARATORS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the first bytes of .xlsx and .xls files
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_MAX_HEADER_ROW = 50  # The header must be among this many first rows.
_IGNORED_HEADING = re.compile(r"#.*|(note|comment|remark)s?|description|label|name|layer|model", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?")  # such as #N/A and #REF!

_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s]\d{3})+")  # such as 4,096 and 1.048.576
_DECIMAL_POINT = re.compile(r"[+-]?\d+\.\d+")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def weight_of(value: Any) -> float:
    if not is_size(value) or not 0 < value < math.inf:
        raise BadInput(f"a weight must be a number above zero, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Sheet:
    """The text of a shape list. It is parsed only by ``cases``, which needs the workload's parameters."""

    name: str  # what errors call it
    text: str

    @classmethod
    def of(cls, name: str, data: bytes) -> Sheet:
        """Decodes a file's bytes."""
        import charset_normalizer

        if data.startswith(_WORKBOOK_MAGIC):
            raise BadInput(f"{name} is a workbook: save its sheet as CSV")
        decoded = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
        if decoded is None or "\0" in str(decoded):
            raise BadInput(f"{name} is not text: save it as CSV in UTF-8")
        return cls(name, str(decoded).lstrip(_BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE))

    @property
    def most_rows(self) -> int:
        """An upper bound on its cases: the lines that are not empty, less one for the header."""
        return max(0, sum(1 for line in self.text.splitlines() if line.strip(_SEPARATORS)) - 1)

    def cases(self, signature: Signature) -> list[dict[str, Any]]:
        """The parameters in each row, and its ``weight`` if it has one."""
        separator, header = self._find_header(signature.parameters)
        columns = [self._parameter_of(heading, signature) for heading in header.cells]
        for name in columns:
            if name and columns.count(name) > 1:
                raise BadInput(f"{self.name} has two columns for {name}")
        cases_by_line: dict[int, dict[str, Any]] = {}
        for line, cells in self._rows(separator):
            # The header may come again, where lists were joined.
            if line <= header.line or _is_comment(cells) or cells == header.cells:
                continue
            case = {}
            try:
                for index, (heading, name, cell) in enumerate(itertools.zip_longest(header.cells, columns, cells)):
                    if not cell:
                        continue
                    if not heading and index > 0:  # The first column may hold the rows' labels.
                        raise BadInput(f"{cell!r} is under no heading")
                    if name:
                        fractional = name in signature.fractional or name == "weight"
                        case[name] = _parse_cell(name, cell, fractional=fractional, separator=separator)
            except BadInput as error:
                raise BadInput(f"{self.name}, line {line}: {error}") from None
            if case:
                cases_by_line[line] = case
        self._check_rows_agree(cases_by_line, signature)
        return list(cases_by_line.values())

    def _rows(self, separator: str) -> Iterator[_Row]:
        """The rows that are not empty."""
        reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip().lstrip(_BYTE_ORDER_MARK) for cell in row]
                if any(cells):
                    yield _Row(reader.line_num, cells)
        except csv.Error as error:
            raise BadInput(f"{self.name}, line {reader.line_num}: {error}") from None

    def _find_header(self, names: Sequence[str]) -> tuple[str, _Row]:
        """The separator and the row that together name the most parameters."""
        wanted = {_normalized(name) for name in (*names, "weight")}

        def rank(candidate: tuple[str, _Row]) -> tuple[int, int]:
            """A higher score is better. Among equals, so is having fewer cells that could not be a name."""
            separator, row = candidate
            cells = [cell for cell in row.cells if cell]
            matches = sum(_normalized(cell) in wanted for cell in cells)
            score = matches
            if separator == " ":
                score -= len(cells) - matches  # A title may mention the parameters too, but among other words.
            return score, -sum(not cell.isidentifier() for cell in cells)

        candidates = (
            (separator, row)
            for separator in _SEPARATORS
            for row in itertools.islice(self._rows(separator), _MAX_HEADER_ROW)
        )
        best = max(candidates, key=rank, default=None)
        if best is None:
            raise BadInput(f"{self.name} is empty")
        best_score, _ = rank(best)
        if names and best_score <= 0:
            raise BadInput(f"{self.name} has no header row that names the workload's parameters: {', '.join(names)}")
        return best

    def _parameter_of(self, heading: str, signature: Signature) -> str | None:
        """The parameter that a column holds. None for a column that is ignored."""
        names = (*signature.parameters, "weight")
        if heading in names:
            return heading
        alike = [name for name in names if _normalized(name) == _normalized(heading)]
        if len(alike) > 1:
            raise BadInput(f"{self.name}: the column {heading} could be {' or '.join(alike)}, so spell it exactly")
        if alike:
            return alike[0]
        if not heading or _IGNORED_HEADING.fullmatch(heading):
            return None
        if signature.open_ended and heading.isidentifier():
            return heading
        raise BadInput(
            f"{self.name}: {signature.workload} has no parameter {heading}. {suggest(heading, names)} "
            "To have a column passed over, start its heading with #."
        )

    def _check_rows_agree(self, cases_by_line: dict[int, dict[str, Any]], signature: Signature) -> None:
        """A required parameter that one row gives, all must give. A column with a number in it may have no text."""
        if not cases_by_line:
            raise BadInput(f"{self.name} has no rows under its header")
        given = {name for case in cases_by_line.values() for name in case}
        required = given & signature.required
        numeric = {name for case in cases_by_line.values() for name, value in case.items() if is_size(value)}
        for line, case in cases_by_line.items():
            if missing := required - case.keys():
                raise BadInput(f"{self.name}, line {line}: it has no value for {min(missing)}")
            for name, value in case.items():
                if name in numeric and isinstance(value, str):
                    raise BadInput(f"{self.name}, line {line}: {name} must be a number, not {value!r}")


def _normalized(name: str) -> str:
    """Headings match parameters whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name.lower())


def _is_comment(cells: Sequence[str]) -> bool:
    """A row that starts with # is a comment, unless that is a spreadsheet's error or the row has a number in it."""
    if not cells[0].startswith("#") or _SPREADSHEET_ERROR.fullmatch(cells[0]):
        return False
    return not any(is_size(parse_value(cell)) for cell in cells)


def _standard_number(name: str, cell: str, fractional: bool, separator: str) -> str:
    """A cell with no thousands separators, and a point for its decimal comma. Other text is left as it is."""
    if _GROUPED_DIGITS.fullmatch(cell):
        could_be_decimal_point = _DECIMAL_POINT.fullmatch(cell)
        # A file that has commas between its cells has decimal points, and no decimal commas.
        if separator == "," and fractional and could_be_decimal_point:
            return cell
        if could_be_decimal_point or (separator != "," and _DECIMAL_COMMA.fullmatch(cell)):
            raise BadInput(f"{name}={cell} could be a fraction or thousands: save numbers with no thousands separator")
        return re.sub(r"[^\d-]", "", cell)
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _parse_cell(name: str, cell: str, fractional: bool, separator: str) -> Any:
    """The value of the parameter ``name``. Unless it is declared as a float, or ``fractional``, 16.0 reads as 16."""
    if cell.startswith("#"):
        raise BadInput(f"{name} is {cell!r}: mend the cell, or delete the row")
    value = parse_value(_standard_number(name, cell, fractional=fractional, separator=separator))
    if name == "weight":
        return weight_of(value)
    if isinstance(value, str) and name.lower().endswith("dtype"):
        return dtype_name(value)
    if isinstance(value, float) and value.is_integer() and not fractional:
        return int(value)
    return value
