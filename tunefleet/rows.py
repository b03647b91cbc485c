"""Results that show as tables in a notebook, and load into pandas."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Sequence
from typing import Any, TypeVar

from tunefleet.errors import Unavailable
from tunefleet.model import Fields, Record, Target, jsonable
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


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"


class Tabular:
    """A result whose main part is a list of records."""

    def _rows(self) -> Sequence[Any]:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """A DataFrame with a column for each field, and for each part of a config, key or target, as ``config.BM``."""
        try:
            import pandas
        except ImportError:
            raise Unavailable("to_pandas needs pandas: pip install pandas") from None
        return pandas.json_normalize(jsonable(list(self._rows())))

    def _repr_html_(self) -> str:
        """What a notebook shows. Columns that are empty throughout are left out."""
        rows = self._rows()
        shown = rows[:_ROWS_SHOWN]
        names = dict.fromkeys(field.name for row in shown for field in dataclasses.fields(row) if field.repr)
        columns = {name: [_cell(getattr(row, name, None)) for row in shown] for name in names}
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        body = "".join(_html_row("td", cells) for cells in zip(*columns.values(), strict=True))
        total = count(len(rows), "row") + (f", of which the first {len(shown)}" if len(rows) > len(shown) else "")
        return f"<table><thead>{_html_row('th', list(columns))}</thead><tbody>{body}</tbody></table><p>{total}</p>"


class Rows(list[Row], Tabular):
    """A list of records."""

    def _rows(self) -> Sequence[Row]:
        return self
