"""What the names of `xp` mean in NumPy. Arrays keep JAX's habits: its widths, `.at`, and no change in place."""

import builtins
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.special

Tree = Any

_NARROW: dict[Any, type] = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


class Array(np.ndarray):
    """After `b = a` and `b += 1`, `a` is as it was."""

    @property
    def at(self) -> "_At":
        return _At(self, None)


for _name in ("add", "sub", "mul", "truediv", "and", "or"):
    setattr(Array, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


class _At:
    def __init__(self, array: Array, index: Any) -> None:
        self.array = array
        self.index = index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.array, index)

    def get(self, **options: Any) -> Any:
        return self.array[self.index]

    def set(self, values: Any, **options: Any) -> Array:
        result = self.array.copy()
        result[self.index] = values
        return result

    def add(self, values: Any, mode: str | None = None, **options: Any) -> Array:
        result = self.array.copy()
        np.add.at(result, np.clip(self.index, 0, len(result) - 1) if mode == "clip" else self.index, values)
        return result


def adopted(value: Any) -> Any:
    """An `Array` for any NumPy array or scalar, as narrow as JAX would hold it."""
    if type(value) is Array and value.itemsize < 8:
        return value
    if not isinstance(value, np.ndarray | np.generic):
        return type(value)(map(adopted, value)) if type(value) in (tuple, list) else value
    narrow = None if jax.config.jax_enable_x64 else _NARROW.get(value.dtype)  # type: ignore[attr-defined]
    return np.asarray(value, narrow).view(Array)


def _while_loop(goes_on: Callable[[Tree], Any], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    while goes_on(state):
        state = step(state)
    return state


def _fori_loop(first: int, stop: int, step: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
    for index in range(first, stop):
        state = step(index, state)
    return state


def _stacked(trees: list[Tree], axis: int = 0) -> Tree:
    return jax.tree.map(lambda *leaves: adopted(np.stack(leaves, axis)), *trees)


def _members(tree: Tree, axis: int = 0) -> list[Tree]:
    leaves, structure = jax.tree.flatten(tree)
    return [
        jax.tree.unflatten(structure, each)
        for each in zip(*(np.moveaxis(leaf, axis, 0) for leaf in leaves), strict=True)
    ]


def _scan(step: Callable[[Tree, Tree], tuple[Tree, Tree]], state: Tree, inputs: Tree, reverse: bool = False) -> Tree:
    outputs = []
    order = -1 if reverse else 1
    for member in _members(inputs)[::order]:
        state, output = step(state, member)
        outputs.append(output)
    return state, _stacked(outputs[::order])


def _vmap(fn: Callable[..., Tree], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Tree]:
    def mapped(*args: Tree) -> Tree:
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        each = {place: _members(args[place], axis) for place, axis in enumerate(axes) if axis is not None}
        count = len(next(iter(each.values())))
        calls = [[each[place][b] if place in each else arg for place, arg in enumerate(args)] for b in range(count)]
        return _stacked([fn(*call) for call in calls], out_axes)

    return mapped


def _running(combine: np.ufunc, values: np.ndarray, axis: int = 0, reverse: bool = False) -> np.ndarray:
    flipped = partial(np.flip, axis=axis) if reverse else np.asarray
    return flipped(combine.accumulate(flipped(values), axis))


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _solve_triangular(upper: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """BLAS, unlike LAPACK, answers a singular matrix with infinities as JAX does."""
    return scipy.linalg.get_blas_funcs("trsm", (upper, rhs))(1.0, upper, rhs)


def _top_k(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.argsort(-values, stable=True)[..., :count]
    return np.take_along_axis(values, places, -1), places


def _broadcasted_iota(dtype: Any, shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.broadcast_to(np.arange(shape[axis], dtype=dtype).reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def _pad(values: np.ndarray, widths: Any, constant_values: Any = 0) -> np.ndarray:
    """A tenth of the time of `np.pad`, on small arrays."""
    ends = np.broadcast_to(widths, (values.ndim, 2)).tolist()
    result = np.full(
        [sum(pair) + size for pair, size in zip(ends, values.shape, strict=True)], constant_values, values.dtype
    )
    result[tuple(slice(pair[0], pair[0] + size) for pair, size in zip(ends, values.shape, strict=True))] = values
    return result


def _in_double(product: Callable[..., Any]) -> Callable[..., Any]:
    """BLAS rounds the last few rows in another way than the rest, which would break the ties among equal rows."""

    def rounded_once(*args: Any, **options: Any) -> Any:
        arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
        if np.result_type(*arrays) != np.float32:
            return product(*args, **options)
        wide = (np.asarray(arg, np.float64) if isinstance(arg, np.ndarray) else arg for arg in args)
        return np.asarray(product(*wide, **options), np.float32)

    return rounded_once


# These take or give trees, and leave their arrays as they are.
_OF_TREES: dict[str, Callable[..., Any]] = {
    "blank": lambda fn: None,
    "cond": lambda flag, yes, no, *operands: yes(*operands) if flag else no(*operands),
    "custom_linear_solve": lambda product, rhs, solve, **options: solve(product, rhs),
    "finfo": lambda dtype: np.finfo(jax.dtypes.canonicalize_dtype(dtype)),
    "fori_loop": _fori_loop,
    "map": lambda fn, inputs: _stacked(list(builtins.map(fn, _members(inputs)))),
    "scan": _scan,
    "stop_gradient": lambda tree: tree,
    "vmap": _vmap,
    "while_loop": _while_loop,
}
_OF_ARRAYS: dict[str, Callable[..., Any]] = {
    "append": lambda *parts: np.concatenate(parts, axis=None),
    "argsort": partial(np.argsort, stable=True),
    "bitcast_convert_type": lambda values, dtype: adopted(values).view(dtype),
    "block_diag": scipy.linalg.block_diag,
    "broadcasted_iota": _broadcasted_iota,
    "cho_solve": partial(scipy.linalg.cho_solve, check_finite=False),
    "cholesky": _cholesky,
    "cummax": partial(_running, np.maximum),
    "cummin": partial(_running, np.minimum),
    "einsum": _in_double(partial(np.einsum, optimize=True)),
    "log_softmax": partial(scipy.special.log_softmax, axis=-1),
    "logsumexp": scipy.special.logsumexp,
    "matmul": _in_double(np.matmul),
    "norm": np.linalg.norm,
    "one_hot": lambda codes, count, dtype=float: np.equal.outer(codes, np.arange(count)).astype(dtype),
    "pad": _pad,
    "qr": lambda matrix, mode="reduced": np.linalg.qr(matrix, mode) if mode == "r" else (*np.linalg.qr(matrix),),
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "segment_sum": lambda values, codes, count: np.bincount(codes, values, count).astype(values.dtype),
    "sigmoid": scipy.special.expit,
    "softmax": partial(scipy.special.softmax, axis=-1),
    "softplus": lambda values: np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values))),
    "solve_triangular": _solve_triangular,
    "tensordot": _in_double(np.tensordot),
    "top_k": _top_k,
}


@cache
def function(name: str) -> Any:
    if name in _OF_TREES:
        return _OF_TREES[name]
    own = _OF_ARRAYS.get(name) or getattr(np, name)
    if not callable(own) or isinstance(own, type):  # A constant, or a dtype.
        return own
    return lambda *args, **options: adopted(own(*args, **options))
