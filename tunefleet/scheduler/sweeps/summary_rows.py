"""Tells a spreadsheet's totals and averages from the cases of a shape list.

A label alone proves nothing: a layer may be called ``sum``, and ``mean`` may be a parameter's value. So a row with
such a label is a summary only if it can't be a case, or if its numbers are those of the other rows added up.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import is_size

_TOTAL = re.compile(r"\b((sub|grand)?total(s|e|es)?|gesamt\w*|(zwischen)?summe)\b|合计|总计|合計", re.IGNORECASE)
_SUM = re.compile(r"\b(sums?|somme|suma|overall)\b|[Σ∑]", re.IGNORECASE)
_AVERAGE = re.compile(r"\b(averages?|avg|mean|mittelwert|durchschnitt|moyenne|promedio)\b|平均", re.IGNORECASE)
_OTHER = re.compile(r"\b(min(imum)?|max(imum)?|median|count)\b", re.IGNORECASE)
_MEMBER = re.compile(r"\w+\.\w+")  # of an enum, such as Reduce.Sum
_ROWS_AT_AN_END = 10  # Only so many labelled rows, at the top and the bottom, are compared with the whole list.
_ROUNDING = 0.5  # An average may be shown as a whole number.


@dataclass(frozen=True)
class Row:
    line: int
    values: Mapping[str, Any]  # by parameter, and the weight
    labels: Sequence[str]  # its cells in the columns that are no parameter's


@dataclass(frozen=True)
class Suspect:
    """A summary, or a case that is labelled as a total."""

    label: str
    is_summary: bool


def find(rows: Sequence[Row], commented_out: Sequence[Row], required: Collection[str]) -> dict[int, Suspect]:
    """By line. ``required`` are the parameters that a case must give."""
    numeric = {name for row in rows for name, value in row.values.items() if is_size(value)}
    labels = {row.line: found for row in rows if (found := _summary_label(row, numeric))}
    ordinary = [row for row in rows if row.line not in labels]
    needed = {name for row in ordinary for name in row.values if name in required}
    # The runs of ordinary rows between the labelled ones, which a subtotal stands below or above.
    blocks: list[list[Row]] = [[]]
    for row in rows:
        if row.line in labels:
            blocks.append([])
        else:
            blocks[-1].append(row)
    cases = list(ordinary)  # Rows that only have a summary's label join these.
    columns_of_words: set[str | None] = set()  # the parameters that have had a word such as `Sum` as a value
    suspects = {}
    for index, row in enumerate(row for row in rows if row.line in labels):
        label, column = labels[row.line]
        groups = [blocks[index], blocks[index + 1]]
        if index < _ROWS_AT_AN_END or index >= len(labels) - _ROWS_AT_AN_END:
            # A sum may be older than a comment's mark, and a careless one counts the subtotals too.
            above = [other for other in rows if other.line < row.line]
            groups += [cases, above, [*cases, *commented_out], [*above, *commented_out]]
        says_total = bool(_TOTAL.search(label))
        if column in numeric or not row.values.keys() - {"weight"}:
            is_summary = True
        elif column in columns_of_words and not says_total:
            is_summary = False
        elif not needed <= row.values.keys() and (says_total or not label.islower()):
            is_summary = True
        else:
            is_summary = any(_summarises(row, label, group) for group in groups)
        if is_summary or says_total:
            suspects[row.line] = Suspect(label, is_summary)
        if not is_summary:
            cases.append(row)
            if column is not None:
                columns_of_words.add(column)
    return suspects


def _has_summary_word(text: str) -> bool:
    return any(words.search(text) for words in (_TOTAL, _SUM, _AVERAGE, _OTHER))


def _summary_label(row: Row, numeric: Collection[str]) -> tuple[str, str | None] | None:
    """The label, and the parameter in whose column it stands, if any."""
    for name, value in row.values.items():
        if not isinstance(value, str) or not _has_summary_word(value) or _MEMBER.fullmatch(value):
            continue
        # Among words, `sum` is the value of a parameter such as `reduction`. A spreadsheet writes `Sum`.
        if name in numeric or _TOTAL.search(value) or not value.islower():
            return value, name
    return next(((label, None) for label in row.labels if _has_summary_word(label)), None)


def _summarises(row: Row, label: str, group: Sequence[Row]) -> bool:
    """Whether the row's numbers are the group's sums or averages, as its label says."""
    is_average = bool(_AVERAGE.search(label))
    if not group or not (is_average or _TOTAL.search(label) or _SUM.search(label)):
        return False
    computed = unexplained = 0
    for name, value in row.values.items():
        column = [other.values[name] for other in group if is_size(other.values.get(name))]
        if not is_size(value) or not column:
            continue
        if set(column) == {value}:  # A size that never varies may just be repeated.
            continue
        if is_average:
            agrees = math.isclose(value, statistics.fmean(column), abs_tol=_ROUNDING)
        else:
            agrees = math.isclose(value, sum(column), rel_tol=1e-6)
        if agrees:
            computed += 1
        else:
            unexplained += 1
    if len(group) == 1:  # The total of one row repeats it.
        others = {name: value for name, value in row.values.items() if value != label}
        return bool(_TOTAL.search(label)) and others.items() <= group[0].values.items()
    # Few layers are called "total", so there one column that adds up is enough.
    return computed > 0 and (unexplained == 0 or bool(_TOTAL.search(label)))
