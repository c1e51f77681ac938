"""Frames, series, lists and arrays as trees of finite arrays, rows first."""

import numbers
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._frames import Table, unframed
from jaxrisk.data._text import offending

_ROUNDING = 1e-3  # The share of a column's standard deviation that a cast to float32 may cost.


def float_type() -> np.dtype:
    """The one floating type of a run: float32, or float64 when x64 is on."""
    return jnp.result_type(float)


def place(name: str, flags: ArrayLike) -> str:
    """The first flagged entry of an argument, as in `x[3, 0]`."""
    return f"{name}[{', '.join(str(i) for i in np.argwhere(flags)[0])}]"


def is_missing(value: object) -> bool:
    # pandas' NA answers every comparison with itself.
    return value is None or ((value == value) is value and not isinstance(value, bool | np.bool_)) or value != value


def as_array(value: Any, name: str, exact: bool) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object and array.size and isinstance(array.flat[0], list | np.ndarray):
            array = np.asarray(array.tolist())  # A column with a vector in each cell.
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one length.") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row, but it is {value!r}.")
    # NumPy would turn a NaN among strings into "nan", and round a huge integer among small ones.
    return (
        np.asarray(value, object)
        if isinstance(value, list | tuple) and array.dtype.kind in "US" + "f" * exact
        else array
    )


def _fill_in(name: str) -> str:
    return "Drop that row or fill it in" + (", as learners.impute() and tabular do." if name[0] == "x" else ".")


def host_array(value: Any, name: str, exact: bool = False) -> np.ndarray:
    """One array of numbers or text, with nothing missing. If `exact`, numbers that would merge stay objects."""
    if scipy.sparse.issparse(value):
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    array = as_array(unframed(value), name, exact)
    missing = np.ma.getmask(value) if np.ma.isMaskedArray(value) else np.False_
    if array.dtype == object:
        missing = missing | np.array(list(map(is_missing, array.flat)), bool).reshape(array.shape)
    elif array.dtype.kind in "mM":
        missing = missing | np.isnat(array)
    if missing.any():
        raise ValueError(f"{place(name, missing)} is missing. {_fill_in(name)}")
    if array.dtype == object and all(isinstance(v, numbers.Number | np.bool_) for v in array.flat):
        plain = np.array(array.tolist())
        plain = plain.astype(float) if plain.dtype == object else plain
        array = array if exact and len(set(array.flat)) > len(np.unique(plain)) else plain
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
        bad = ~np.isfinite(array)
        found = f"NaN. {_fill_in(name)}" if np.isnan(array[bad][0]) else "infinite. Drop that row or fill it in."
        raise ValueError(f"{place(name, bad)} is {found}")
    return array


def is_text(array: Any) -> bool:
    return array.dtype.kind in "OUST"


def _check_rounding(array: np.ndarray, name: str) -> None:
    """Refuse columns whose variation float32 would wipe out, such as timestamps."""
    if float_type() == np.float64 or array.size == 0:
        return
    columns = array.reshape(len(array), -1)
    low = columns.min(axis=0).astype(float)
    high = columns.max(axis=0).astype(float)
    size = np.maximum(-low, high)
    if size.max() > np.finfo(np.float32).max:
        raise ValueError(f"{name} holds {size.max():.3g}, too large for float32. Rescale it or turn on x64.")
    # The deviation is at least range / sqrt(2 n), which clears most columns without another pass.
    # A column that varies only in float64's last digits is a constant with rounding noise.
    suspect = size * 2.0**-24 > _ROUNDING * (high - low) / np.sqrt(2 * len(array))
    for j in np.flatnonzero(suspect & (high - low > 1e-14 * size)):
        column = columns[:, j].astype(float)
        error = np.abs(column.astype(np.float32) - column).max()
        if error > _ROUNDING * column.std():
            where = name if array.ndim == 1 else f"column {j} of {name}"
            raise ValueError(
                f"float32 would ruin {where}: values near {size[j]:.6g} move by up to {error:.3g}, against a "
                f"standard deviation of {column.std():.3g}. Subtract an offset first, or turn on x64."
            )


def _integer_type(dtype: np.dtype) -> np.dtype:
    """Booleans and integers keep their type as far as JAX has it. Short integers widen, or sums would soon overflow."""
    if dtype.kind == "b" or dtype == np.uint32 or (dtype.itemsize == 8 and float_type() == np.float64):
        return dtype
    return np.dtype(np.int32)


def _matrix(table: Table, name: str, own: bool) -> Any:
    """The columns side by side, in one type."""
    if (floats := table.floats()) is not None:
        with suppress(*(() if table.is_numbered else (ValueError,))):  # Column by column, the error has a name.
            return numeric(floats, name)
    labelled = [(column, f"{name}[{label!r}]") for label, column in table.items()]
    if not labelled:
        return np.zeros((0, 0))
    # Beside a floating column every other becomes floating, whoever takes it.
    own = own and all(not is_traced(c) and host_array(c, label).dtype.kind in "biu" for c, label in labelled)
    arrays = [numeric(column, label, own) for column, label in labelled]
    if len(set(map(len, arrays))) > 1:
        raise ValueError(f"The columns of {name} differ in length: {sorted(set(map(len, arrays)))}.")
    xp: Any = jnp if is_traced(arrays) else np
    matrix = xp.concatenate([array.reshape(len(array), *(array.shape[1:] or [1])) for array in arrays], axis=1)
    return matrix.astype(float_type()) if matrix.dtype.kind == "f" else numeric(matrix, name, own)


def numeric(value: Any, name: str, own: bool = False) -> Any:
    """An array of booleans, of integers, or of the run's floating type. `own`: it goes to a user's code."""
    if isinstance(value := Table.of(value), Table):
        return _matrix(value, name, own)
    if is_traced(value):
        array: Any = jnp.asarray(value)
        return array.astype(_integer_type(array.dtype) if array.dtype.kind in "biu" else float_type())
    array = host_array(value, name)
    if is_text(array):
        bad = np.arange(array.size).reshape(array.shape) == offending(array.ravel().tolist())
        advice = " For categories, use learners.one_hot() or tabular." * (name[0] == "x")
        raise ValueError(f"{place(name, bad)} is {array[bad].tolist()[0]!r}, not a number. Convert it first.{advice}")
    if array.dtype.kind in "mMcV" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} has type {array.dtype}. Convert it to real numbers first.")
    whole = array.dtype.kind in "biu"
    dtype = _integer_type(array.dtype) if whole else float_type()
    if whole and not np.can_cast(array.dtype, dtype) and (array.astype(dtype) != array).any():
        dtype = float_type()
    # A user's code may well use ids as they are. `check_integers` sees whether it makes floats of them.
    as_ids = own and dtype.kind in "iu" and (array.ndim == 1 or dtype.kind == "u")
    if array.dtype.itemsize >= 4 and array.dtype != np.float32 and not as_ids:
        _check_rounding(array, name)
    if own and whole and dtype.kind == "f":
        raise ValueError(
            f"{name} holds integers beyond 32 bits, which would reach your code rounded to float32. Convert them to "
            "floats if they are amounts, or turn on x64."
        )
    return array.astype(dtype, copy=False)


def is_array_like(value: Any, rows: int | None = None) -> bool:
    """Whether `value` is one array, not a tree of them. A list of arrays is one if it has `rows` entries."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, dict):
            return False
        return np.ndim(first) == 0 or not value or (isinstance(value, list) and len(value) == rows)
    return value is None or jax.tree_util.all_leaves([value])


def rows_of(value: Any, name: str, rows: int | None = None, other: str = "y", own: bool = False) -> Tree:
    """A tree of numeric arrays of one length: that of `other`, if `rows` gives it."""
    found, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: is_array_like(node, rows))
    if not found:
        raise ValueError(f"{name} holds no arrays.")
    arrays = []
    for path, leaf in found:
        label = name + jax.tree_util.keystr(path)
        array = numeric(leaf, label, own)
        if array.ndim == 0 or array.size == 0:
            raise ValueError(f"{label} must have at least one row and one column, but has shape {array.shape}.")
        if rows is None:
            rows = len(array)
            other = label
        if len(array) != rows:
            raise ValueError(f"{label} has {len(array)} rows but {other} has {rows}. Rows come first in both.")
        arrays.append(array)
    return jax.tree.unflatten(structure, arrays)


def single_column(array: Any) -> Any:
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def weights(value: Any, name: str, rows: int) -> Any:
    """One weight for each row; None gives ones."""
    if value is None:
        return np.ones(rows, float_type())
    array = single_column(jnp.asarray(value) if is_traced(value) else host_array(value, name))
    if array.shape != (rows,) or array.dtype.kind in "OUSTmMc":
        raise ValueError(
            f"{name} must be {rows} numbers, one for each row, but has shape {array.shape} and type {array.dtype}."
        )
    if not is_traced(array):
        if (array < 0).any():
            raise ValueError(f"{place(name, array < 0)} is negative. Weights must be 0 or more.")
        if array.max() > np.finfo(float_type()).max:
            raise ValueError(f"{name} holds {array.max():.3g}, too large for {float_type()}. Rescale it.")
        if not array.astype(float_type()).any():
            raise ValueError(f"Every entry of {name} is 0. Give some rows a positive weight.")
    return array.astype(float_type())


def columns(values: Tree) -> jax.Array:
    """An array, or a tree of them, as one floating matrix with a row for each row."""
    arrays = [values] if isinstance(values, list) and not jnp.ndim(values[0]) else jax.tree.leaves(values)
    return xp.concatenate([xp.asarray(a, float_type()).reshape(len(a), -1) for a in arrays], axis=1)
