"""Frames and series of any library, read through narwhals. Arrays alone never import it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxrisk._diagnostics import listed

Names = tuple[Hashable, ...]

# The steps of a Polars query after which the rows may come in another order each time that it runs.
_REORDERS = re.compile(r"maintain_order: false|\bJOIN\b|\.(shuffle|sample|unique)\(")


def _narwhals() -> Any:
    return import_module("narwhals.stable.v2")


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, np.ndarray | jax.Array | list | tuple | dict | str | Number | Table)


def _collected(query: Any) -> Any:
    """Rows are matched by position, so a lazy frame must give them in one order."""
    if not query.implementation.is_polars() or _REORDERS.search(query.to_native().explain(optimized=False)):
        raise ValueError(
            "A lazy frame does not promise the order of its rows, as after a group_by or a join, so they may not line "
            "up with the other arguments. Collect the query once, and take x and y from the result."
        )
    return query.collect()


def _stored_index(frame: Any) -> list[str]:
    """The columns in which Arrow or Parquet keep a pandas index. Arrow's metadata lists those that have a name."""
    about = frame.to_native().schema.pandas_metadata if frame.implementation.is_pyarrow() else None
    named = (about or {}).get("index_columns", [])
    return [name for name in frame.columns if name in named or str(name).startswith("__index_level_")]


def _as_series(value: Any) -> Any:
    """A bare array of categories as a series, so that its type is not lost."""
    pandas = _narwhals().dependencies.get_pandas()
    arrow = _narwhals().dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.Categorical | pandas.CategoricalIndex):
        return pandas.Series(value)
    return arrow.chunked_array([value]) if arrow and isinstance(value, arrow.DictionaryArray) else value


def _opened(value: Any) -> Any:
    """A frame or series as narwhals's own, and anything else as it is."""
    if _is_plain(value):
        return value
    nw = _narwhals()
    value = nw.from_native(_as_series(value), pass_through=True, allow_series=True)
    if hasattr(value, "__arrow_c_stream__") and hasattr(value, "column_names"):  # Such as one record batch.
        value = nw.from_arrow(value, backend="pyarrow")
    value = _collected(value) if isinstance(value, nw.LazyFrame) else value
    index = isinstance(value, nw.DataFrame) and _stored_index(value)
    return value.drop(index) if index else value


def _is_coded(dtype: Any) -> bool:
    return isinstance(dtype, _narwhals().Categorical | _narwhals().Enum)


@dataclass(frozen=True)
class Table:
    """Named columns: a frame, a record array, or a dict of columns."""

    names: Names
    _columns: Any  # A narwhals frame, or a list.

    @staticmethod
    def of(value: Any) -> Any:
        """`value` as a table if it is a frame or a record array, else as it is."""
        if isinstance(value, np.ndarray) and value.dtype.names:
            return Table(value.dtype.names, [value[name] for name in value.dtype.names])
        if _is_plain(value):
            return value
        nw = _narwhals()
        if nw.dependencies.is_pandas_dataframe(value) and not value.columns.is_unique:  # Narwhals refuses those.
            return Table(tuple(value.columns), [column for _, column in value.items()])
        frame = _opened(value)
        return Table(tuple(frame.columns), frame) if isinstance(frame, nw.DataFrame) else value

    @staticmethod
    def of_dict(columns: Mapping[Any, Any]) -> "Table":
        return Table(tuple(columns), list(columns.values()))

    @property
    def is_numbered(self) -> bool:
        """Whether the names are only the numbers that pandas gives to the columns of an array."""
        return self.names == tuple(range(len(self.names)))

    def items(self) -> Iterator[tuple[Hashable, Any]]:
        columns = self._columns if isinstance(self._columns, list) else self._columns.iter_columns()
        return zip(self.names, columns, strict=True)

    def floats(self) -> np.ndarray | None:
        """All columns in one step, if all are floating. A wide table is slow to read column by column."""
        if isinstance(self._columns, list) or not all(dtype.is_float() for dtype in self._columns.schema.values()):
            return None
        return self._columns.to_numpy()

    def categorical(self) -> dict[Hashable, int]:
        """The number of levels that occur in each categorical column."""
        if isinstance(self._columns, list):
            return {}
        coded = [name for name, dtype in self._columns.schema.items() if _is_coded(dtype)]
        return {name: self._columns.get_column(name).drop_nulls().n_unique() for name in coded}

    def select(self, names: Sequence[Hashable], argument: str) -> "Table":
        """The columns that a model was fitted on, in its order."""
        if tuple(names) == self.names:
            return self
        places = {name: place for place, name in enumerate(self.names)}
        if missing := [name for name in names if name not in places]:
            others = set(self.names).difference(names)
            instead = f" It has {listed(name for name in self.names if name in others)} instead." if others else ""
            raise ValueError(f"{argument} lacks {listed(missing)}, which the model was fitted on.{instead}")
        wanted = Counter(names)
        given = Counter(self.names)
        if twice := [name for name in wanted if max(wanted[name], given[name]) > 1]:
            raise ValueError(f"{argument} cannot be matched to the model: several columns are named {listed(twice)}.")
        chosen = [places[name] for name in names]
        is_list = isinstance(self._columns, list)
        return Table(tuple(names), [self._columns[place] for place in chosen] if is_list else self._columns[:, chosen])


def unframed(value: Any) -> Any:
    """The values of a frame or series, in a form that NumPy reads without losing a digit. Others stay as they are."""
    if isinstance(table := Table.of(value), Table):
        columns = [unframed(column) for _, column in table.items()]
        return columns[0] if len(columns) == 1 else np.array(columns, object).T
    if _is_plain(value) or not isinstance(series := _opened(value), (nw := _narwhals()).Series):
        return value
    if _is_coded(series.dtype) and series.null_count():  # Arrow would give a level in place of a null.
        return np.array(series.to_list(), object)
    return series.to_list() if isinstance(series.dtype, nw.Int128 | nw.UInt128) else series.to_numpy()


def in_memory(value: Any) -> Any:
    """A frame in its own library: collected, and without a stored index. Others stay as they are."""
    if _is_plain(value) or not isinstance(Table.of(value), Table) or row_labels(value) is not None:
        return value
    return _opened(value).to_native()


def with_moved_values(x: Any, column: int, rows: np.ndarray) -> Any:
    """A copy of a frame or a matrix in which one column has the values of these rows."""
    if _is_plain(x):
        x = np.array(x)
        x[:, column] = x[rows, column]
        return x
    frame = _opened(x)
    return frame.with_columns(frame[:, column][rows.tolist()]).to_native()


def _coded_series(value: Any) -> Any:
    """The series that `value` is, or has for its only column, if its type is categorical. Else None."""
    if isinstance(table := Table.of(value), Table):
        return _coded_series(next(table.items())[1]) if len(table.names) == 1 else None
    if _is_plain(value) or not isinstance(series := _opened(value), _narwhals().Series):
        return None
    return series if _is_coded(series.dtype) else None


def is_categorical(value: Any) -> bool:
    return _coded_series(value) is not None


def declared_order(value: Any) -> tuple[Any, ...] | None:
    """The levels of an ordered categorical type, with those that no row has."""
    if (series := _coded_series(value)) is None:
        return None
    nw = _narwhals()
    if isinstance(series.dtype, nw.Enum):  # Polars' own, or an ordered type of pandas.
        return tuple(series.dtype.categories)
    if series.implementation.is_polars() or not nw.dependencies.get_pyarrow():
        return None
    native = series.to_native()
    arrow_type = getattr(native.dtype, "pyarrow_dtype", None) if series.implementation.is_pandas() else native.type
    if arrow_type is None or not arrow_type.ordered:
        return None
    return tuple(nw.dependencies.get_pyarrow().chunked_array(native).combine_chunks().dictionary.to_pylist())


def row_labels(value: Any) -> np.ndarray | None:
    """The index of a pandas frame or series."""
    if _is_plain(value):
        return None
    nw = _narwhals()
    has_index = nw.dependencies.is_pandas_dataframe(value) or nw.dependencies.is_pandas_series(value)
    return np.asarray(value.index) if has_index else None


def are_same_labels(first: np.ndarray, second: np.ndarray) -> bool:
    """Of two pandas indexes, in which a missing label equals another."""
    index = import_module("pandas").Index
    return index(first).equals(index(second))
