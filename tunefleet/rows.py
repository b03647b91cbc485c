"""Results that show as tables in a notebook, and load into pandas."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tunefleet.errors import Unavailable
from tunefleet.model import Fields, Record, Target
from tunefleet.wording import count

_ROWS_SHOWN = 60
_CELL_CHARACTERS = 200

Row = TypeVar("Row", bound=Record)


def _cell(value: Any) -> str:
    if isinstance(value, Target):
        return value.device
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        return count(len(value), "item") if value and isinstance(value[0], Record) else "; ".join(map(_cell, value))
    if isinstance(value, dict):
        return str(Fields(value))
    return "" if value is None else str(value).partition("\n")[0][:_CELL_CHARACTERS]


def _cells(row: Any) -> dict[str, str]:
    return {field.name: _cell(getattr(row, field.name)) for field in dataclasses.fields(row) if field.repr}


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"


class Tabular:
    """A result whose main part is a list of records, or a few such lists."""

    def _lists(self) -> Mapping[str, Sequence[Any]]:
        """By their names, which fill a column ``what`` if there are several."""
        raise NotImplementedError

    def _named_rows(self) -> list[tuple[dict[str, str], Any]]:
        lists = self._lists()
        return [({"what": name} if len(lists) > 1 else {}, row) for name, rows in lists.items() for row in rows]

    def to_pandas(self) -> Any:
        """A DataFrame with a column for each field, and for each part of a config, key or target, as ``config.BM``."""
        try:
            import pandas
        except ImportError:
            raise Unavailable("to_pandas needs pandas: pip install pandas") from None
        return pandas.json_normalize([{**what, **row.to_json()} for what, row in self._named_rows()])

    def _repr_html_(self) -> str:
        """What a notebook shows. Columns that are empty throughout are left out."""
        rows = self._named_rows()
        shown = [{**what, **_cells(row)} for what, row in rows[:_ROWS_SHOWN]]
        names = [name for name in (shown[0] if shown else ()) if any(cells[name] for cells in shown)]
        body = "".join(_html_row("td", [cells[name] for name in names]) for cells in shown)
        total = count(len(rows), "row") + (f", of which these are the first {len(shown)}" if rows[len(shown) :] else "")
        return f"<table><thead>{_html_row('th', names)}</thead><tbody>{body}</tbody></table><p>{total}</p>"


class Rows(list[Row], Tabular):
    """A list of records of one kind."""

    def _lists(self) -> Mapping[str, Sequence[Row]]:
        return {"rows": self}
