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

from jaxrisk._pytree import is_traced
from jaxrisk.data import _text
from jaxrisk.data._arrays import as_array, float_type, is_array_like, is_missing, is_text, numeric
from jaxrisk.data._columns import Column, Columns
from jaxrisk.data._frames import Table, declared_order, is_categorical, unframed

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


def _parts(x: Any, singly: bool) -> Iterator[tuple[list[Any], str, Any, Any]]:
    """Each as its columns' names, its label in messages, its cells, and its series if the type is categorical.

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
            yield from (([own], f"{label}[:, {place}]", column, None) for own, place, column in each)
        else:
            yield names, label, cells, part if is_categorical(part) else None


def _numbers(cells: Any, names: list[Hashable], label: str) -> tuple[Any, list[Column]]:
    if is_traced(cells):
        return cells.reshape(len(cells), -1).astype(float_type()), [Column(name, missing=None) for name in names]
    missing: Any = np.isnan(cells) if cells.dtype.kind == "f" else np.zeros(cells.shape, bool)
    if missing.any():  # A real value stands in for them while the rest is checked.
        cells = np.where(missing, np.nan_to_num(np.take_along_axis(cells, missing.argmin(axis=0)[None], 0)), cells)
    values = numeric(cells, label).astype(float_type(), copy=False)
    missing = missing.reshape(len(cells), -1)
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


def _doubt(cells: list[Any], counts: dict[Any, int], label: str) -> str | None:
    """The refusal for text that may not be meant as categories."""
    remedy = "If its values are categories, give it a categorical type."
    if _text.look_like_numbers(counts):
        return _refusal(cells, label)
    if _text.are_dates(list(counts)):
        return (
            f"{label} looks like dates, such as {next(iter(counts))!r}. Convert them to numbers, such as days since "
            f"the first. {remedy}"
        )
    if len(counts) > max(_MANY_LEVELS, len(cells) / 2):
        return (
            f"{label} has {len(counts):,} levels in {len(cells):,} rows, as a name or an id does, which a model can "
            f"only memorise. Drop it, or pass it to the plan as groups=. {remedy}"
        )
    return None


def _as_text(cell: Any) -> str:
    """A gap elsewhere in its column makes a whole number a float, which must not change its level."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _codes(counts: dict[Any, int], levels: tuple[Any, ...], categorical: bool) -> dict[Any, int]:
    """For each distinct cell, the place of its level, or -1."""
    places = {_text.normal_form(level, categorical): place for place, level in enumerate(levels)}
    places |= {level: place for place, level in enumerate(levels)}

    def code(cell: Any) -> int:
        if cell in places:
            return places[cell]
        return places.get(str(cell), places.get(_text.normal_form(_as_text(cell), categorical), -1))

    return {cell: code(cell) for cell in counts}


def _coded(cells: list[Any], codes: dict[Any, int]) -> np.ndarray:
    return np.fromiter((codes.get(cell, np.nan) for cell in cells), float_type(), len(cells))[:, None]


def _in_order(levels: set[Any], series: Any) -> tuple[Any, ...]:
    """Sorted, unless the type of the `series` declares an order."""
    if (declared := declared_order(series)) is None:
        return tuple(sorted(levels))
    rank = {form: place for place, level in enumerate(declared) for form in (level, str(level))}
    return tuple(sorted(levels, key=lambda level: rank.get(level, len(declared))))


def _column(
    array: np.ndarray, name: Hashable, label: str, series: Any, fitted: Column | None
) -> tuple[np.ndarray, Column]:
    """One column of text or objects, or one whose model or categorical `series` says that it holds categories."""
    if array.dtype.kind in "mM":
        raise ValueError(f"{label} holds dates or times. Convert them to numbers, such as days since the first.")
    categorical = series is not None
    cells = array.ravel().tolist()
    counts = {cell: count for cell, count in Counter(cells).items() if not is_missing(cell)}
    gaps = sum(counts.values()) < len(cells)
    only_numbers = all(isinstance(v, Number | np.bool_) for v in counts)
    if other := [v for v in counts if not isinstance(v, str | Number | np.bool_ | bytes) and not categorical]:
        raise ValueError(f"{label} holds {other[0]!r}. Convert it to numbers or text; a date, to days since the first.")
    if fitted is not None and fitted.kind == "text":
        codes = _codes(counts, fitted.levels, categorical)
        unseen = [cell for cell, code in codes.items() if code < 0]
        if counts and only_numbers and len(unseen) == len(counts) and isinstance(fitted.levels[0], str):
            raise ValueError(f"{label} holds numbers, but the model was fitted on text such as {fitted.levels[0]!r}.")
        if not categorical:
            _text.check_spellings(unseen, f"{label}, with the levels of the model,", fitted.levels)
        return _coded(cells, codes), fitted._replace(missing=gaps)
    if only_numbers and not (categorical and fitted is None and max(map(abs, counts), default=0) > EXACT):
        numbers = np.array([cell if cell in counts else np.nan for cell in cells], float)
        values, (column,) = _numbers(numbers, [name], label)
        if categorical and counts:
            column = column._replace(kind="category", levels=_in_order(set(counts), series))
        return values, column
    if fitted is not None:
        raise ValueError(_refusal(cells, label))
    spellings = _text.usual_spellings(counts, categorical).values()
    levels = _in_order(set(spellings if only_numbers else map(str, spellings)), series)
    doubt = None if categorical else _doubt(cells, counts, label)
    if not categorical and not doubt:
        _text.check_spellings(levels, label)
    return _coded(cells, _codes(counts, levels, categorical)), Column(name, "text", gaps, levels, doubt=doubt)


def described(x: Any, fitted: Columns | None = None) -> tuple[Any, Columns]:
    """The matrix and the columns of what `as_table` gave. Text is coded as it was for a `fitted` model."""
    blocks = []
    columns = list[Column]()
    has_text = any(column.kind == "text" for column in fitted or ())
    if isinstance(x, Table) and not has_text and (floats := x.floats()) is not None:
        with suppress(ValueError):  # Column by column, the error has a name.
            matrix, found = described(floats)
            return matrix, tuple(column._replace(name=name) for column, name in zip(found, x.names, strict=True))
    for names, label, cells, series in _parts(x, has_text):
        if cells.size == 0:
            raise ValueError(f"{label} must have at least one row and one column, but has shape {cells.shape}.")
        known = fitted[len(columns)] if fitted and len(columns) < len(fitted) else None
        by_cell = cells.dtype.kind in "OUSTmM" or series is not None or (known and known.kind == "text")
        if by_cell and not is_traced(cells):
            block, *new = _column(cells, names[0], label, series, known)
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
