"""What a model remembers of its data, and new data lined up with that."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxrisk._diagnostics import listed
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import is_array_like, rows_of
from jaxrisk.data._columns import Columns, refuse_categories
from jaxrisk.data._frames import Names, Table, row_labels
from jaxrisk.data._rows import check_row_numbers
from jaxrisk.data._tables import as_table, described

Labels = tuple[Any, ...]


class Header(NamedTuple):
    """The arrays of `x` or of `y`, in JAX's order."""

    structure: Any
    paths: tuple[str, ...]
    names: tuple[Names | None, ...]  # Of each array's columns, if it was a table.
    widths: tuple[int, ...]
    columns: Columns | None = None  # If `x` was read as a table.

    @property
    def column_names(self) -> Names:
        """One for each column of the matrix that these arrays make. Those of a lone array are numbers."""
        if self.columns:
            return tuple(column.name for column in self.columns)
        found: list[Any] = []
        widths = jax.tree.leaves_with_path(self.structure.unflatten(self.widths))
        for (path, width), names in zip(widths, self.names, strict=True):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            by_place = range(width) if not path else [stem] if width == 1 else [f"{stem}[{j}]" for j in range(width)]
            found += names if names and len(names) == width else by_place
        return tuple(found)

    def lined_up(self, value: Tree, argument: str, rows: int | None) -> Tree:
        """Whatever has names goes by them. The rest goes by position."""
        found = _parts(value, rows)[0]
        keys = self.structure.unflatten(self.paths)
        if self.paths == ("",):
            if not isinstance(found.get(""), Table) and _is_one_row(value, self.names[0]):
                raise ValueError(f"{argument} is one row as a series. Keep it a frame, as {argument}.iloc[[0]] does.")
            if self.names[0] is None or not (isinstance(value, Mapping) or list(found) == [""]):
                return value
            found = {"": Table.of_dict(value)} if isinstance(value, Mapping) else found
        elif list(found) == [""]:
            table = found[""]
            if not isinstance(table, Table) or not isinstance(keys, Mapping) or _goes_by_position(table, tuple(keys)):
                if isinstance(keys, Mapping) and len(keys) > 1:
                    raise ValueError(
                        f"The model was fitted on a dict, so the columns of {argument} need names. Pass a dict or a "
                        f"frame with {listed(keys)}."
                    )
                return table
            found = _parts(dict(table.select(tuple(keys), argument).items()), rows)[0]
        if missing := [argument + path for path in self.paths if path not in found]:
            given = listed(argument + path for path in found)
            raise ValueError(f"The model was fitted on {', '.join(missing)} too, but was given only {given}.")
        parts = [found[path] for path in self.paths]
        for place, (path, names, part) in enumerate(zip(self.paths, self.names, parts, strict=True)):
            if names is not None and isinstance(part, Table) and not _goes_by_position(part, names):
                parts[place] = part.select(names, argument + path)
        return self.structure.unflatten(parts)

    def check_widths(self, new: "Header", argument: str, own: bool) -> None:
        """A user's code may take arrays of another width, such as longer sequences, but not such tables."""
        if new.paths != self.paths:
            widths = [("", sum(self.widths), sum(new.widths))] * (not own)
        else:
            each = zip(self.paths, self.widths, new.widths, self.names, strict=True)
            widths = [(path, old, now) for path, old, now, names in each if names is not None or not own]
        for path, old, now in widths:
            if old != now:
                raise ValueError(f"{argument}{path} has {now} columns, but the model was fitted on {old}.")


class Schema(NamedTuple):
    """A header is kept only if the model could not tell other columns from its own without it."""

    labels: Labels | None = None  # Those that the class codes stand for.
    x: Header | None = None
    y: Header | None = None
    candidates: tuple[str, ...] | None = None  # The names of those among which the learner chooses.

    @property
    def is_recoded(self) -> bool:
        return self.labels is not None and self.labels != tuple(range(len(self.labels)))


def _goes_by_position(table: Table, names: Names) -> bool:
    return table.is_numbered and set(names) != set(table.names)


def _is_one_row(series: Any, names: Names | None) -> bool:
    """Whether its index holds these column names."""
    labels = row_labels(series)
    return labels is not None and names is not None and len(names) > 1 and set(names) == set(labels.tolist())


def _parts(value: Tree, rows: int | None) -> tuple[dict[str, Any], Any]:
    """The arrays and tables by their paths, and the structure that holds them."""
    found, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: is_array_like(node, rows))
    return {jax.tree_util.keystr(path): Table.of(part) for path, part in found}, structure


def read(
    value: Tree, argument: str, rows: int | None, own: bool, fitted: Header | None = None, always: bool = False
) -> tuple[Tree, Header | None]:
    """`value` as a tree of arrays, lined up with a `fitted` model's, and its header if it has names (or `always`).

    `own`: it goes to a user's code, which reads a dict by its keys.
    """
    parts, structure = _parts(value if fitted is None else fitted.lined_up(value, argument, rows), rows)
    arrays = rows_of(structure.unflatten(parts.values()), argument, rows, own=own)
    tables = [part for part in parts.values() if isinstance(part, Table)]
    names = tuple(part.names if isinstance(part, Table) else None for part in parts.values())
    header = Header(structure, tuple(parts), names, tuple(math.prod(a.shape[1:]) for a in jax.tree.leaves(arrays)))
    if fitted is not None:
        fitted.check_widths(header, argument, own and not always)
    elif argument == "x":
        for table in tables if own or not isinstance(value, Mapping) else [*tables, Table.of_dict(value)]:
            check_row_numbers(table)
        if not own:
            refuse_categories([name for t in tables for name, levels in t.categorical().items() if levels > 2])
    return arrays, header if always or tables or (header.paths != ("",) and not own) else None


def header_of(arrays: Tree) -> Header:
    parts, structure = _parts(arrays, None)
    return Header(structure, tuple(parts), (None,) * len(parts), tuple(math.prod(a.shape[1:]) for a in parts.values()))


def read_table(x: Tree, rows: int | None, fitted: Header | None = None) -> tuple[Tree, Header] | None:
    """As `read`, but one matrix, which may stand for text and missing values. None if `x` has no such form."""
    if (table := as_table(x, rows)) is None:
        return None
    table = table if fitted is None else fitted.lined_up(table, "x", rows)
    matrix, columns = described(table, fitted and fitted.columns)
    if rows is not None and len(matrix) != rows:
        raise ValueError(f"x has {len(matrix)} rows but y has {rows}. Rows come first in both.")
    is_table = isinstance(table, Table)
    header = Header(jax.tree.structure(0), ("",), (table.names if is_table else None,), (len(columns),), columns)
    if fitted is not None:
        fitted.check_widths(header, "x", own=False)
    elif is_table:
        check_row_numbers(table)
    return matrix, header
