"""Keeping users' text as text in a CSV file that a spreadsheet opens."""

import re

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
# 007, 1e5, 1-2, 3/4, 12:30, 5% and MAR1 would all be rewritten. A plain 12 survives.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(ch|t)?"
_NUMBER_LIKE = re.compile(
    rf"[$(.]?\d[\d\s.,:/%)-]*(e[+-]?\d+)?|{_MONTH}[ -]?\d+|\d+[ -]?{_MONTH}|true|false",
    re.IGNORECASE,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run or convert."""
    converted = _NUMBER_LIKE.fullmatch(cell.strip()) and not _PLAIN_INTEGER.fullmatch(cell)
    formula = cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if converted or formula else cell


def from_text(cell: str) -> str:
    """Undo `as_text`. An apostrophe that it would not have put there belongs to the text."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell
