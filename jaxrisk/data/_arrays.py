"""Frames, series, lists and arrays as trees of finite arrays, rows first."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jaxrisk._pytree import Tree, is_traced

_ROUNDING = 1e-3  # The share of a column's standard deviation that a cast to float32 may cost.


def float_type() -> np.dtype:
    """The one floating type of a run: float32, or float64 when x64 is on."""
    return jnp.result_type(float)


def place(name: str, flags: ArrayLike) -> str:
    """The first flagged entry of an argument, as in `x[3, 0]`."""
    return f"{name}[{', '.join(str(i) for i in np.argwhere(flags)[0])}]"


def _is_missing(value: object) -> bool:
    # pandas' NA answers every comparison with itself.
    return value is None or ((value == value) is value and not isinstance(value, bool | np.bool_)) or value != value


def host_array(value: Any, name: str) -> np.ndarray:
    """One array of numbers or of text, with nothing missing."""
    if scipy.sparse.issparse(value):
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Pad them to one length.") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row, but it is {value!r}.")
    if array.dtype.kind in "US" and isinstance(value, list | tuple):
        array = np.asarray(value, object)  # NumPy would turn a NaN among strings into "nan".
    missing = np.ma.getmask(value) if np.ma.isMaskedArray(value) else np.False_
    if array.dtype == object:
        missing = missing | np.vectorize(_is_missing, otypes=[bool])(array)
    elif array.dtype.kind in "mM":
        missing = missing | np.isnat(array)
    if missing.any():
        raise ValueError(f"{place(name, missing)} is missing. Drop that row or fill it in.")
    if array.dtype == object and all(isinstance(v, numbers.Number | np.bool_) for v in array.flat):
        array = np.array(array.tolist())
        array = array.astype(float) if array.dtype == object else array
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
        bad = ~np.isfinite(array)
        found = "NaN" if np.isnan(array[bad][0]) else "infinite"
        raise ValueError(f"{place(name, bad)} is {found}. Drop that row or fill it in.")
    return array


def is_text(array: Any) -> bool:
    return array.dtype.kind in "OUST"


def _check_rounding(array: np.ndarray, name: str) -> None:
    """Refuse columns whose variation float32 would wipe out, such as timestamps."""
    if float_type() == np.float64 or array.size == 0:
        return
    columns = array.reshape(len(array), -1)
    low, high = columns.min(axis=0).astype(float), columns.max(axis=0).astype(float)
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


def numeric(value: Any, name: str) -> Any:
    """An array of the run's floating type, or of int32 if it holds whole numbers of an integer type."""
    if is_traced(value):
        array: Any = jnp.asarray(value)
        return array.astype(float_type() if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
    if hasattr(value, "columns") and not all(getattr(t, "kind", "O") in "f" for t in value.dtypes):
        if len(set(value.columns)) < len(value.columns):
            return numeric(np.asarray(value), name)
        columns = [numeric(value[c], f"{name}[{c!r}]") for c in value.columns]
        return numeric(np.column_stack(columns), name)
    array = host_array(value, name)
    if is_text(array):
        bad = np.vectorize(lambda v: not isinstance(v, numbers.Number), otypes=[bool])(array)
        raise ValueError(
            f"{place(name, bad)} is {array[bad].tolist()[0]!r}, not a number. Encode text as numbers first, "
            "for example one column for each category."
        )
    if array.dtype.kind in "mMc":
        raise ValueError(f"{name} has type {array.dtype}. Convert it to real numbers first.")
    if array.dtype.itemsize >= 4 and array.dtype != np.float32:
        _check_rounding(array, name)
    if array.dtype.kind in "biu" and (array.size == 0 or -(2**31) <= array.min() <= array.max() < 2**31):
        return array.astype(np.int32, copy=False)
    return array.astype(float_type(), copy=False)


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


def rows_of(value: Any, name: str, rows: int | None = None, other: str = "y") -> Tree:
    """A tree of numeric arrays of one length: that of `other`, if `rows` gives it."""
    found, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: is_array_like(node, rows))
    if not found:
        raise ValueError(f"{name} holds no arrays.")
    arrays = []
    for path, leaf in found:
        label = name + jax.tree_util.keystr(path)
        array = numeric(leaf, label)
        if array.ndim == 0 or array.size == 0:
            raise ValueError(f"{label} must have at least one row and one column, but has shape {array.shape}.")
        if rows is None:
            rows, other = len(array), label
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
    if array.shape != (rows,) or is_text(array):
        raise ValueError(f"{name} must be {rows} numbers, one for each row, but has shape {array.shape}.")
    if not is_traced(array):
        if (array < 0).any():
            raise ValueError(f"{place(name, array < 0)} is negative. Weights must be 0 or more.")
        if not array.any():
            raise ValueError(f"Every entry of {name} is 0. Give some rows a positive weight.")
    return array.astype(float_type())


def columns(values: Tree) -> jax.Array:
    """An array, or a tree of them, as one floating matrix with a row for each row."""
    arrays = [values] if isinstance(values, list) and not jnp.ndim(values[0]) else jax.tree.leaves(values)
    return jnp.concatenate([jnp.asarray(a, float_type()).reshape(len(a), -1) for a in arrays], axis=1)
