"""What is known of each column of a feature matrix, on its way from a table through the steps to a learner."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrisk._diagnostics import listed


class Column(NamedTuple):
    """A missing value is NaN. Text is the place of its level, or -1 for one that the model has not seen."""

    name: Hashable
    kind: Literal["number", "binary", "category", "text"] = "number"  # The levels of a "category" are numbers.
    missing: bool | None = False  # Whether a value is missing in any row. None if that cannot be known.
    levels: tuple[Any, ...] = ()  # In declared order, or sorted. Other numbers have them only if a step has asked.
    place: int | None = None  # In the user's table, as long as no step has changed its values.
    position: int | None = None  # Likewise, as long as it keeps its name.
    doubt: str | None = None  # For text that looks like numbers, dates or ids: the refusal.
    parent: tuple[Hashable, int | None] | None = (
        None  # Of a dummy: the name and the position of its categorical column.
    )

    @property
    def is_category(self) -> bool:
        return self.kind in ("category", "text")

    @property
    def label(self) -> str:
        """For the names of columns that are made from this one."""
        return f"x{self.name}" if isinstance(self.name, int) else str(self.name)

    @property
    def codes(self) -> np.ndarray:
        """What the matrix holds for each level."""
        return np.arange(len(self.levels), dtype=float) if self.kind == "text" else np.array(self.levels, float)


Columns = tuple[Column, ...]


class LevelsUnknown(ValueError):
    """A step takes these columns of numbers for categories. The boundary lists their levels if it can."""

    def __init__(self, columns: Iterable[Column], step: str = "one_hot") -> None:
        self.columns = tuple(columns)
        super().__init__(
            f"{step} cannot know the levels of {listed(column.name for column in self.columns)}. Put it before the "
            "steps that change those columns, or give them a categorical type. Under jit, vmap or grad, close over x."
        )


def numbered(width: int) -> Columns:
    """Columns of which nothing is known."""
    return tuple(Column(place, missing=None, position=place) for place in range(width))


def places_of(wanted: tuple[Hashable, ...], columns: Columns, user: str) -> list[int]:
    """A position is that in the user's table, while any of its columns is left. A negative one counts back.

    A categorical column stands for the dummies that have taken its place.
    """
    names = [c.name for c in columns]
    positions = [c.position for c in columns]
    found = set[int]()
    positions = list(range(len(columns))) if set(positions) == {None} else positions
    for entry in wanted:
        if entry in names or (isinstance(entry, int) and entry in positions):
            found.update(place for place, key in enumerate(names if entry in names else positions) if key == entry)
        elif dummies := [place for place, column in enumerate(columns) if entry in (column.parent or ())]:
            found.update(dummies)
        elif isinstance(entry, int) and -len(names) <= entry < 0:
            found.add(entry % len(names))
        else:
            raise ValueError(
                f"{user} was given the column {entry!r}, but the {len(names)} it gets are {listed(names)}."
            )
    return sorted(found)


def refuse_categories(names: Sequence[Hashable]) -> None:
    """For categorical columns of three or more numeric levels, which are about to enter a model as they are."""
    if names:
        raise ValueError(
            f"The levels of the categorical {listed(names)} are numbers, and would enter the model as one quantity. "
            "Use learners.one_hot() or tabular, or convert the column to numbers if a quantity is meant."
        )


def require_numbers(columns: Iterable[Column], user: str, takes_missing: bool = False) -> None:
    """Refuse text and missing values, which `user` cannot take."""
    columns = tuple(columns)
    if doubts := [column.doubt for column in columns if column.doubt]:
        raise ValueError(doubts[0])
    if text := [column.name for column in columns if column.kind == "text"]:
        raise ValueError(
            f"x has text in {listed(text)}, which {user} cannot take. Put learners.one_hot() before it, use "
            "learners.tabular, or drop the column."
        )
    if not takes_missing and (gaps := [column.name for column in columns if column.missing]):
        raise ValueError(
            f"x has missing values in {listed(gaps)}, which {user} cannot take. Put learners.impute() before it, "
            "use learners.tabular, or drop those rows."
        )
