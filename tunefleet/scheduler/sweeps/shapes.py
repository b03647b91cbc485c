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
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunefleet.errors import BadInput, suggest
from tunefleet.model import dtype_name, is_size, parse_value
from tunefleet.scheduler.sweeps import summary_rows, tunable_op
from tunefleet.workers.protocol import Signature

_SEPARATORS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the first bytes of .xlsx and .xls files
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_MAX_HEADER_ROW = 50  # The header must be among this many first rows.
_IGNORED_HEADING = re.compile(r"#.*|(note|comment|remark)s?|description|label|name|layer|model", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/[AD]|NV|[A-Z/0]+[!?]|#{2,})")  # such as #N/A, #REF! and a narrow column's ####
_COMMENT_MARK = re.compile(r"#|//")
_NUMBERED_LABEL = re.compile(r"#\s?\d")  # such as #3
_MAX_LINES_NAMED = 10

_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s]\d{3})+")  # such as 4,096 and 1.048.576
_DECIMAL_POINT = re.compile(r"[+-]?\d+\.\d+")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Labels(NamedTuple):
    """What the first column is like, which tells a label such as ``#3`` from a row that is commented out."""

    all_marked: bool  # Every row starts with a comment's mark.
    are_numbers: bool  # The rows that don't are numbered 1, 2, 3.


def weight_of(value: Any) -> float:
    if not is_size(value) or not 0 < value < math.inf:
        raise BadInput(f"a weight must be a number above zero, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Sheet:
    """The text of a shape list. It is parsed only by ``cases``, which needs the workload's parameters.

    That method also fills ``notes``, which name the rows that it passed over.
    """

    name: str  # what errors call it
    text: str
    notes: list[str] = field(default_factory=list, compare=False)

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
        if tunable_op.is_one(self.text):
            gemms, self.notes[:] = tunable_op.cases(self.name, self.text, signature)
            return gemms
        separator, header = self._find_header(signature.parameters)
        columns = [self._parameter_of(heading, signature) for heading in header.cells]
        for name in columns:
            if name and columns.count(name) > 1:
                raise BadInput(f"{self.name} has two columns for {name}")
        # The header may come again, where lists were joined.
        rows = [row for row in self._rows(separator) if row.line > header.line and row.cells != header.cells]
        self.notes.clear()
        comments = self._comments(rows, columns)
        passed_over = comments | self._summaries(
            [_for_summing(row, columns, separator) for row in rows], comments, signature
        )
        cases_by_line: dict[int, dict[str, Any]] = {}
        for line, cells in rows:
            if line in passed_over:
                continue
            case = {}
            try:
                for index, (heading, name, cell) in enumerate(itertools.zip_longest(header.cells, columns, cells)):
                    if not cell:
                        continue
                    if not heading and index > 0:  # The first column may hold the rows' labels.
                        raise BadInput(f"{cell!r} is under no heading")
                    if name:
                        case[name] = _parse_cell(name, cell, signature=signature, separator=separator)
            except BadInput as error:
                raise BadInput(f"{self.name}, line {line}: {error}") from None
            if case:
                cases_by_line[line] = case
        self._check_rows_agree(cases_by_line, signature)
        return list(cases_by_line.values())

    def _comments(self, rows: Sequence[_Row], columns: Sequence[str | None]) -> set[int]:
        """Their lines."""
        unmarked = [row.cells[0] for row in rows if not _COMMENT_MARK.match(_first_cell(row)[1])]
        labels = _Labels(all_marked=not unmarked, are_numbers=bool(unmarked) and all(map(str.isdigit, unmarked)))
        comments = [row for row in rows if _is_comment(row, columns, labels)]
        commented_out = [str(row.line) for row in comments if _has_number(row)]  # A remark is not worth a note.
        if commented_out:
            lines = ", ".join(commented_out[:_MAX_LINES_NAMED])
            if len(commented_out) > _MAX_LINES_NAMED:
                lines += f" and {len(commented_out) - _MAX_LINES_NAMED} more"
            noun = "line" if len(commented_out) == 1 else "lines"
            self.notes.append(f"{self.name}, {noun} {lines}: commented out, so passed over")
        return {row.line for row in comments}

    def _summaries(self, rows: Sequence[summary_rows.Row], comments: set[int], signature: Signature) -> set[int]:
        """The lines of totals, averages and their like."""
        live = [row for row in rows if row.values and row.line not in comments]
        commented_out = [row for row in rows if row.line in comments]
        suspects = summary_rows.find(live, commented_out, signature.required)
        for line, suspect in suspects.items():
            place = f"{self.name}, line {line}: {suspect.label!r}"
            if suspect.is_summary:
                self.notes.append(f"{place} sums up other rows, so it is passed over")
            else:
                self.notes.append(f"{place} is taken as a case, since its numbers are not the other rows' added up")
        return {line for line, suspect in suspects.items() if suspect.is_summary}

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


def _first_cell(row: _Row) -> tuple[int, str]:
    """The first cell that is not empty, with its column."""
    return next((index, cell) for index, cell in enumerate(row.cells) if cell)


def _has_number(row: _Row) -> bool:
    return any(is_size(parse_value(cell.lstrip("#/"))) for cell in row.cells)


def _is_comment(row: _Row, columns: Sequence[str | None], labels: _Labels) -> bool:
    """A row that starts with # or // is a comment, unless that begins a spreadsheet's error or the row's label."""
    index, cell = _first_cell(row)
    if not _COMMENT_MARK.match(cell):
        return False
    if _SPREADSHEET_ERROR.fullmatch(cell):
        return set(cell) == {"#"} and not _has_number(row)
    is_label = index < len(columns) and columns[index] is None
    if not is_label or not _has_number(_Row(row.line, row.cells[index + 1 :])):
        return True
    if re.match(r"//|#\s*#", cell):
        return True
    if _NUMBERED_LABEL.match(cell):
        return labels.are_numbers
    return not labels.all_marked


def _for_summing(row: _Row, columns: Sequence[str | None], separator: str) -> summary_rows.Row:
    filled = [(name, cell) for name, cell in itertools.zip_longest(columns, row.cells) if cell]
    values = {name: _number_or_text(cell.lstrip("#/ "), separator) for name, cell in filled if name}
    return summary_rows.Row(row.line, values, labels=[cell for name, cell in filled if not name])


def _number_or_text(cell: str, separator: str) -> Any:
    """Never fails, since a summary's cells need not be valid in a case."""
    try:
        value = parse_value(_standard_number("", cell, fractional=False, separator=separator))
    except BadInput:  # An average such as 2.667 could also be thousands.
        value = parse_value(cell.replace(",", "."))
    return value if is_size(value) else cell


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


def _parse_cell(name: str, cell: str, *, signature: Signature, separator: str) -> Any:
    """The value of the parameter ``name``. Unless it is declared as a float, 16.0 reads as 16."""
    fractional = name in signature.fractional or name == "weight"
    if cell.startswith("#"):
        raise BadInput(f"{name} is {cell!r}: mend the cell, or delete the row")
    value = parse_value(_standard_number(name, cell, fractional=fractional, separator=separator))
    if name == "weight":
        return weight_of(value)
    if isinstance(value, str) and name.lower().endswith("dtype"):
        is_full_name = "." in dtype_name(value)  # as an enum's member has, whose letter case matters
        return value if is_full_name else dtype_name(value)
    if isinstance(value, float) and value.is_integer() and not fractional:
        return int(value)
    return value
