"""Results as text, HTML and plain dicts."""

import html
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import numpy as np

from jaxrisk._diagnostics import sentences

Columns = dict[str, list[Any]]  # By heading.


def cell(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, np.ndarray | np.generic | jax.Array | int | float) or isinstance(value, jax.core.Tracer):
        return "(traced)"
    array = np.asarray(value)
    if array.ndim:
        return np.array2string(array, precision=4, threshold=8).replace("\n", "")
    return f"{array:.5g}" if array.dtype.kind == "f" else str(array)


def as_python(table: Columns) -> Columns:
    return {
        heading: [v if isinstance(v, str) else np.asarray(v).tolist() for v in column]
        for heading, column in table.items()
    }


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    """A table's lines, with the first column flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


@dataclass(frozen=True)
class Caption:
    """What a result measures. All captions are equal, so that results of different losses stack as one tree."""

    text: str = field(default="", compare=False)


class Report:
    """A result that shows itself as a small table, with a line for each reason to distrust it."""

    _title: ClassVar[str]
    _shown: ClassVar[tuple[str, ...]]
    _checks: ClassVar[tuple[str, ...]] = ()  # Its kinds in the table of diagnostics.
    _caption = Caption()

    @property
    def _heading(self) -> str:
        return f"{self._title}: {self._caption.text}" if self._caption.text else self._title

    def _table(self) -> Columns:
        """Columns by heading. By default, one row for each field in `_shown`."""
        shown = [name for name in self._shown if getattr(self, name) is not None]  # An old pickle may lack one.
        return {"quantity": shown, "value": [getattr(self, name) for name in shown]}

    def _row(self) -> dict[str, Any]:
        """Its line in a table of several results."""
        return {name: getattr(self, name) for name in self._shown}

    def _cell(self, value: object) -> str:
        return cell(value)

    def _notes(self) -> list[str]:
        return sentences(self, self._checks)

    def to_dict(self) -> Columns:
        """The printed table as columns of Python values: `pandas.DataFrame(result.to_dict())`."""
        return as_python(self._table())

    def _text(self) -> tuple[list[tuple[str, ...]], list[str]]:
        columns = [[heading, *map(self._cell, column)] for heading, column in self._table().items()]
        try:
            notes = self._notes()
        except (TypeError, ValueError):  # A traced or vmapped result has no single verdict.
            notes = []
        return list(zip(*columns, strict=True)), notes

    def __repr__(self) -> str:
        rows, notes = self._text()
        lines = aligned(rows)[rows[0] == ("quantity", "value") :]
        return "\n".join([self._heading, *lines, *(f"Note: {note}" for note in notes)])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Any) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        (head, *rows), notes = self._text()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        caption = tagged("caption", [self._heading])
        return f"<table>{caption}<tr>{tagged('th', head)}</tr>{body}</table>{tagged('p', notes)}"


@jax.tree_util.register_pytree_with_keys_class
class Results(Report, dict):
    """A dict of one result for each measure, which shows itself as one table."""

    @property
    def _heading(self) -> str:
        return next(iter(self.values()))._title

    @property
    def by(self) -> Any:
        """If the results have subgroups: for each level, its results."""
        first = next(iter(self.values())).by
        return first and type(first)((level, Results((n, r.by[level]) for n, r in self.items())) for level in first)

    def _table(self) -> Columns:
        rows = [result._row() for result in self.values()]
        return {"measure": list(map(str, self))} | {heading: [row[heading] for row in rows] for heading in rows[0]}

    def _notes(self) -> list[str]:
        return [f"{name}: {note}" for name, result in self.items() for note in result._notes()]

    def __repr__(self) -> str:
        is_whole = self and all(isinstance(result, Report) and result._shown for result in self.values())
        return super().__repr__() if is_whole else dict.__repr__(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(name), result) for name, result in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], results: Any) -> "Results":
        return cls(zip(names, results, strict=True))
