"""A digest of what a Python value holds, however it was built. It is part of the checkpoint format.

Neither a repr nor a pickle will do. A repr leaves things out, and the pickles of equal values differ with their layout
in memory.
"""

import copyreg
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import scipy.sparse

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def digest(value: Any, within: tuple[int, ...] = ()) -> str:
    """`within` has the ids of the values that hold this one, by which a cycle is cut."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return hashlib.sha256(repr(value).encode()).hexdigest()
    if id(value) in within:
        return digest(len(within) - within.index(id(value)))
    if type(value) is np.ndarray and value.dtype.kind in "biufcmM":
        header = f"{value.dtype.newbyteorder('=')}{value.shape}".encode()
        return hashlib.sha256(header + canonical(value).tobytes()).hexdigest()
    parts = (digest(part, (*within, id(value))) for part in _parts(value, (*within, id(value))))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def canonical(array: np.ndarray) -> np.ndarray:
    """With one pattern of bits for each value: NaN has many, and 0 has two."""
    if array.dtype.kind == "f":
        return np.where(np.isnan(array), array.dtype.type(np.nan), array + array.dtype.type(0))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _parts(value: Any, within: tuple[int, ...]) -> Iterable[Any]:
    import narwhals

    if type(value) in (list, tuple):
        return type(value).__name__, *value
    if isinstance(value, set | frozenset):
        return "set", *sorted(digest(member, within) for member in value)
    if type(value) is dict:
        return "dict", *sorted(digest(item, within) for item in value.items())
    if type(value) is np.ndarray:
        return "array", value.shape, value.dtype.names, *value.ravel().tolist()
    if isinstance(value, ModuleType):
        return "module", value.__name__
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if scipy.sparse.issparse(value):
        return _of_sparse(value)
    table = narwhals.from_native(value, pass_through=True, allow_series=True)
    if isinstance(table, narwhals.DataFrame | narwhals.Series):
        return _of_table(table)
    if hasattr(type(value), "__array__") and not isinstance(value, np.ndarray):
        return [np.asarray(value)]
    return _of_object(value)


def _is_installed(value: type | FunctionType) -> bool:
    """Whether it is a library's, and so known by its name. A user's own code changes under one name."""
    name = value.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return name != "__main__" and (is_library or name in sys.builtin_module_names or name.startswith("jaxrisk."))


def _of_class(kind: type) -> Iterator[Any]:
    yield from (kind.__module__.partition(".")[0], kind.__qualname__)
    if not _is_installed(kind):
        yield kind.__bases__
        yield {name: method.__code__ for name, method in vars(kind).items() if inspect.isfunction(method)}


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _of_function(fn: FunctionType) -> Iterator[Any]:
    yield from (fn.__module__, fn.__qualname__)
    if _is_installed(fn) and "<" not in fn.__qualname__:
        return
    yield from (fn.__code__, fn.__defaults__, fn.__kwdefaults__, [cell.cell_contents for cell in fn.__closure__ or ()])
    if not _is_installed(fn):
        yield {name: fn.__globals__[name] for name in _global_names(fn.__code__) if name in fn.__globals__}


def _of_sparse(matrix: Any) -> tuple[Any, ...]:
    matrix = matrix.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return "sparse", matrix.shape, matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data


def _of_table(table: Any) -> Iterator[Any]:
    import narwhals

    index = narwhals.maybe_get_index(table)
    yield type(table).__name__
    yield None if index is None or np.array_equal(index, np.arange(len(index))) else index.tolist()
    for column in [table] if isinstance(table, narwhals.Series) else table.iter_columns():
        is_missing = column.is_null()
        present = column.filter(~is_missing)
        yield from (column.name, str(column.dtype), is_missing.to_numpy())
        yield present.to_numpy() if column.dtype.is_numeric() else present.to_list()
        if narwhals.dependencies.is_pandas_series(native := column.to_native()) and native.dtype == "category":
            yield native.cat.categories.tolist()


def _of_object(value: Any) -> Iterable[Any]:
    """What a pickle would rebuild it from."""
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)):  # As under `jit` or `functools.cache`.
        return type(value), wrapped
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:  # It cannot be pickled, as a lock or an open file cannot.
        return [type(value)]
    if isinstance(recipe, str):
        return type(value), recipe
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    if isinstance(state, Mapping):
        # A distribution of SciPy's holds NumPy's global generator, which a search does not draw from.
        unread = "_random_state" if type(value).__module__.startswith("scipy.stats") else "_sklearn_version"
        state = {name: part for name, part in state.items() if name != unread}
    return make, arguments, state, list(items or ()), list(pairs or ())
