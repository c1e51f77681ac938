"""A table with text and missing values as one floating matrix, for learners whose steps deal with those."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxrisk._diagnostics import announce
from jaxrisk._pytree import is_traced
from jaxrisk.data import _text
from jaxrisk.data._arrays import as_array, float_type, is_array_like, is_missing, is_text, numeric
from jaxrisk.data._columns import Column, Columns
from jaxrisk.data._frames import Table, is_categorical, unframed

_MANY_LEVELS = 20  # From here on, a column in which most rows have a level of their own is taken for an id.
EXACT = 2**24  # float32 tells whole numbers apart up to here.


def as_table(x: Any, rows: int | None) -> Any:
    """`x` as a `Table` or as one array. None for any other tree of arrays, which has no columns to name."""
    if isinstance(x, Mapping) and x and all(is_array_like(column, rows) for column in x.values()):
        return Table.of_dict(dict(sorted(x.items())))  # In the order in which JAX flattens a dict.
    return Table.of(x) if is_array_like(x, rows) and not scipy.sparse.issparse(x) else None


def _cells(value: Any, label: str) -> Any:
    if is_traced(value):
        return jnp.asarray(value)
    array = as_array(unframed(value), label, exact=False)
    return np.where(np.ma.getmaskarray(value), np.array(None), array) if np.ma.is_masked(value) else array


def _parts(x: Any, singly: bool) -> Iterator[tuple[list[Any], str, Any, bool]]:
    """Each as its columns' names, its label in messages, its cells, and whether its type is categorical.

    Columns that may hold text come `singly`.
    """
    for name, part in x.items() if isinstance(x, Table) else [(None, x)]:
        label = f"x[{name!r}]" if isinstance(x, Table) else "x"
        cells = _cells(part, label)
        places = range(math.prod(cells.shape[1:]))
        names: list[Any] = (
            list(places) if label == "x" else [name] if cells.ndim == 1 else [f"{name}[{j}]" for j in places]
        )
        if cells.ndim > 1 and (singly or is_text(cells)):
            each = zip(names, places, cells.reshape(len(cells), -1).T, strict=True)
            yield from (([own], f"{label}[:, {place}]", column, False) for own, place, column in each)
        else:
            yield names, label, cells, is_categorical(part)


def _numbers(cells: Any, names: list[Hashable], label: str) -> tuple[Any, list[Column]]:
    if is_traced(cells):
        return cells.reshape(len(cells), -1).astype(float_type()), [Column(name, gaps=None) for name in names]
    missing: Any = np.isnan(cells) if cells.dtype.kind == "f" else np.zeros(cells.shape, bool)
    if missing.any():  # A real value stands in for them while the rest is checked.
        cells = np.where(missing, np.nan_to_num(np.take_along_axis(cells, missing.argmin(axis=0)[None], 0)), cells)
    values, missing = numeric(cells, label).astype(float_type(), copy=False), missing.reshape(len(cells), -1)
    values = values.reshape(missing.shape)
    binary = np.all((values == values.min(axis=0)) | (values == values.max(axis=0)), axis=0)
    each = zip(names, binary.tolist(), np.any(missing, axis=0).tolist(), strict=True)
    columns = [Column(name, "binary" if two else "number", gaps) for name, two, gaps in each]
    return np.where(missing, np.nan, values) if missing.any() else values, columns


def _refusal(cells: list[Any], label: str) -> str:
    rows = [row for row, cell in enumerate(cells) if not is_missing(cell)]
    row = rows[_text.offending([cells[row] for row in rows])]
    return (
        f"{label}[{row}] is {cells[row]!r}, not a number, in a column that looks like numbers. Convert it to numbers, "
        "with NaN where one is missing. If its values are categories, give it a categorical type."
    )


def _coded(cells: list[Any], column: Column) -> np.ndarray:
    code = {level: place for place, level in enumerate(column.levels)}
    table = {cell: np.nan if is_missing(cell) else code.get(cell, code.get(str(cell), -1)) for cell in set(cells)}
    return np.fromiter(map(table.__getitem__, cells), float_type(), len(cells))[:, None]


def _column(
    array: np.ndarray, name: Hashable, label: str, categorical: bool, fitted: Column | None
) -> tuple[np.ndarray, Column]:
    """One column of text or objects, or one whose type or model says that it holds categories."""
    if array.dtype.kind in "mM":
        raise ValueError(f"{label} holds dates or times. Convert them to numbers, such as days since the first.")
    cells = array.ravel().tolist()
    counts = {cell: count for cell, count in Counter(cells).items() if not is_missing(cell)}
    gaps, only_numbers = sum(counts.values()) < len(cells), all(isinstance(v, Number | np.bool_) for v in counts)
    if other := [v for v in counts if not isinstance(v, Number | np.bool_ | str | bytes) and not categorical]:
        raise ValueError(f"{label} holds {other[0]!r}. Convert it to numbers or text; a date, to days since the first.")
    if fitted is not None and fitted.kind == "text":
        if counts and only_numbers and isinstance(fitted.levels[0], str):
            raise ValueError(f"{label} holds numbers, but the model was fitted on text such as {fitted.levels[0]!r}.")
        if unseen := sorted({cell for cell in counts if {cell, str(cell)}.isdisjoint(fitted.levels)}, key=str):
            alike = _text.spellings([*unseen, *fitted.levels])
            announce([(name, alike if set(alike) & set(unseen) else [])], ["levels_alike"])
        return _coded(cells, fitted), fitted._replace(gaps=gaps)
    if only_numbers and not (categorical and fitted is None and max(map(abs, counts), default=0) > EXACT):
        numbers = np.array([cell if cell in counts else np.nan for cell in cells], float)
        values, (column,) = _numbers(numbers, [name], label)
        is_category = categorical and bool(counts)
        return values, column._replace(kind="category", levels=tuple(sorted(counts))) if is_category else column
    if fitted is not None:
        raise ValueError(_refusal(cells, label))
    levels = tuple(sorted(counts if only_numbers else {v if isinstance(v, str) else str(v) for v in counts}))
    doubt = _refusal(cells, label) if not categorical and _text.look_like_numbers(counts) else None
    column = Column(name, "text", gaps, levels, doubt=doubt)
    return _coded(cells, column), column


def described(x: Any, fitted: Columns | None = None) -> tuple[Any, Columns]:
    """The matrix and the columns of what `as_table` gave. Text is coded as it was for a `fitted` model."""
    blocks, columns, has_text = [], list[Column](), any(column.kind == "text" for column in fitted or ())
    if isinstance(x, Table) and not has_text and (floats := x.floats()) is not None:
        with suppress(ValueError):  # Column by column, the error has a name.
            matrix, found = described(floats)
            return matrix, tuple(column._replace(name=name) for column, name in zip(found, x.names, strict=True))
    for names, label, cells, categorical in _parts(x, has_text):
        if cells.size == 0:
            raise ValueError(f"{label} must have at least one row and one column, but has shape {cells.shape}.")
        known = fitted[len(columns)] if fitted and len(columns) < len(fitted) else None
        by_cell = cells.dtype.kind in "OUSTmM" or categorical or (known and known.kind == "text")
        if by_cell and not is_traced(cells):
            block, *new = _column(cells, names[0], label, categorical, known)
        else:
            block, new = _numbers(cells, names, label)
        blocks.append(block)
        columns += new
    if len(lengths := set(map(len, blocks))) != 1:
        raise ValueError(f"The columns of x differ in length: {sorted(lengths)}." if blocks else "x has no columns.")
    matrix = blocks[0] if len(blocks) == 1 else (jnp if is_traced(blocks) else np).concatenate(blocks, axis=1)
    return matrix, tuple(column._replace(place=place, position=place) for place, column in enumerate(columns))


def with_levels(matrix: Any, columns: Columns, wanted: Columns) -> Columns | None:
    """`columns` with the levels of those that are `wanted`. None if they cannot be known."""
    places = {column.place for column in wanted}
    if None in places or is_traced(matrix):
        return None

    def levels(values: np.ndarray) -> tuple[Any, ...]:
        found = np.unique(values[~np.isnan(values)])
        return tuple((found if (found % 1).any() else found.astype(np.int64)).tolist()) or (0,)

    return tuple(c._replace(levels=levels(matrix[:, c.place])) if c.place in places else c for c in columns)


def announce_levels(columns: Columns, rows: int) -> None:
    text = [column for column in columns if column.kind == "text"]
    announce([(column.name, _text.spellings(column.levels)) for column in text], ["levels_alike"])
    dates = [column.name for column in text if _text.are_dates(column.levels)]
    ids = [c.name for c in text if len(c.levels) > max(_MANY_LEVELS, rows / 2) and c.name not in dates]
    announce([dates], ["dates_as_text"])
    announce([ids], ["id_like"])
