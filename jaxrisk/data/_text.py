"""Text that is not what it seems: numbers, dates, ids, and one level spelt in two ways."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Number
from typing import Any

from jaxrisk._diagnostics import listed

_DIGITS = r"(\d[\d.,' \u00a0\u202f]*|[.,]\d+)"
_PLAIN = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
# With decimal commas, separators of thousands, a currency, a limit of detection or an accountant's brackets.
_WRITTEN = re.compile(rf"\s*[(<>~≤≥]?=?\s*[-+\u2212]?[$€£¥]?\s*-?{_DIGITS}([eE][-+]?\d+)?\s*[%$€£¥)]?\s*")
_WITH_UNIT = re.compile(rf"\s*[-+]?{_DIGITS}\s*([^\W\d][^\d]{{0,7}}|°.?)")
_DATE = re.compile(r"\s*(\d{4}[-/.](0?[1-9]|1[0-2])([-/.]\d\d?)?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{2,4})([ T].*)?")
_FEW = 12  # So many amounts of one unit, such as doses or months, may well be categories.
_ENOUGH = 2000  # So many levels show what a column holds.


def _is_number(cell: Any, pattern: re.Pattern[str]) -> bool:
    return isinstance(cell, Number) or bool(pattern.fullmatch(str(cell)))


def _is_date(cell: Any) -> bool:
    return isinstance(cell, str) and not _PLAIN.fullmatch(cell) and bool(_DATE.fullmatch(cell))


def are_dates(levels: Sequence[Any]) -> bool:
    return 2 * sum(map(_is_date, levels[:_ENOUGH])) > len(levels[:_ENOUGH])


def look_like_numbers(counts: dict[Any, int]) -> bool:
    """Whether most cells do, or most distinct ones. `counts` says how often each occurs."""
    counts = dict(islice(counts.items(), _ENOUGH))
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


def normal_form(cell: Any, categorical: bool) -> Any:
    """Equal for texts that only Unicode tells apart, such as an accent stored in one character or in two.

    Full-width letters and ligatures count as the plain ones too, unless a `categorical` type has kept them apart.
    """
    return unicodedata.normalize("NFC" if categorical else "NFKC", cell) if isinstance(cell, str) else cell


def usual_spellings(counts: dict[Any, int], categorical: bool) -> dict[Any, Any]:
    """For each level, the commonest of those with its normal form."""
    forms = {level: normal_form(level, categorical) for level in counts}
    usual = {forms[level]: level for level in sorted(counts, key=counts.__getitem__)}
    return {level: usual[form] for level, form in forms.items()}


def check_spellings(levels: Iterable[Any], name: str, known: Iterable[Any] = ()) -> None:
    """Refuse `levels` that differ only in case or spaces, from each other or from the `known` ones."""

    def letters(level: Any) -> str:
        return "".join(normal_form(str(level), False).split()).casefold()

    alike = defaultdict(list)
    for level in levels:
        alike[letters(level)].append(level)
    for level in known:
        alike.get(letters(level), []).append(level)
    if spellings := next((group for group in alike.values() if len(group) > 1), None):
        raise ValueError(
            f"{name} has values that differ only in case or spaces: {listed(spellings)}. Spell them alike, or if they "
            "do differ, give it a categorical type."
        )
