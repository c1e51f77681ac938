"""Text that is not what it seems: numbers, dates, ids, and one level spelt in two ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from numbers import Number
from typing import Any

_DIGITS = r"(\d[\d.,' \u00a0\u202f]*|[.,]\d+)"
_PLAIN = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
# With decimal commas, separators of thousands, a currency, a limit of detection or an accountant's brackets.
_WRITTEN = re.compile(rf"\s*[(<>~≤≥]?=?\s*[-+\u2212]?[$€£¥]?\s*-?{_DIGITS}([eE][-+]?\d+)?\s*[%$€£¥)]?\s*")
_WITH_UNIT = re.compile(rf"\s*[-+]?{_DIGITS}\s*([^\W\d][^\d]{{0,7}}|°.?)")
_DATE = re.compile(r"\s*(\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{2,4})([ T].*)?")
_FEW = 12  # So many amounts of one unit, such as doses or months, may well be categories.


def _is_number(cell: Any, pattern: re.Pattern[str]) -> bool:
    return isinstance(cell, Number) or bool(pattern.fullmatch(str(cell)))


def _is_date(cell: Any) -> bool:
    return isinstance(cell, str) and not _PLAIN.fullmatch(cell) and bool(_DATE.fullmatch(cell))


def are_dates(levels: Sequence[Any]) -> bool:
    return 2 * sum(map(_is_date, levels)) > len(levels)


def look_like_numbers(counts: dict[Any, int]) -> bool:
    """Whether most cells do, or most distinct ones. `counts` says how often each occurs."""
    numbers = [level for level in counts if _is_number(level, _WRITTEN) and not _is_date(level)]
    if all(str(level).lstrip()[:1] in "<>≤≥" for level in numbers):  # Bands, such as "<40", "40-60" and ">60".
        numbers = numbers if len(numbers) > _FEW else []
    units = Counter(found[2].strip() for level in counts if (found := _WITH_UNIT.fullmatch(str(level))))
    with_unit = max(units.values(), default=0)
    distinct = len(numbers) + with_unit * (with_unit > _FEW)
    return 2 * distinct > len(counts) or 2 * sum(counts[level] for level in numbers) > sum(counts.values())


def offending(cells: Sequence[Any]) -> int:
    """The first cell that keeps these from being read as numbers; or else the first that is text."""
    text = [place for place, cell in enumerate(cells) if not isinstance(cell, Number)]
    return next((place for place in text if not _is_number(cells[place], _PLAIN)), text[0])


def spellings(levels: Sequence[Any]) -> list[Any]:
    """Some levels that differ only in case or spaces."""
    alike = defaultdict(list)
    for level in levels:
        alike["".join(str(level).split()).casefold()].append(level)
    return next((group for group in alike.values() if len(group) > 1), [])
