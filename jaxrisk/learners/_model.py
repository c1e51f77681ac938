"""Models that several families return: the linear one, and one that holds a schema or leaves that are no arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import aligned, cell
from jaxrisk.data._arrays import columns
from jaxrisk.data._schema import Header, Labels, Schema
from jaxrisk.learners._hosting import claimed, is_estimator


@pytree
class Model:
    """A fitted model with what it remembers of its data: the labels, and the names and number of the columns.

    It passes through `jit` and `vmap`, and stands in for the bare model, whose attributes, items and arithmetic it has.

    Attributes:
        labels: `labels[k]` is the label of score column `k`; None for a regression.
    """

    _arrays: list[Any]
    _others: tuple[Any, ...] = static()
    _structure: Any = static()
    labels: Labels | None = static()
    _headers: tuple[Header | None, Header | None] = static(default=(None, None))  # Of `x` and of `y`.

    __array_priority__ = 100  # NumPy leaves `array @ model` to this class.

    @property
    def value(self) -> Tree:
        """The learner's bare model, built anew at each reading. Keep it in a variable to change it."""
        leaves = [other if array is None else array for array, other in zip(self._arrays, self._others, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Flax, for one, asks whether parameters are a dict."""
        kind = (self._structure.node_data() or [Model])[0]
        return kind if issubclass(kind, dict | list | tuple) else Model

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Model, (self._arrays, self._others, self._structure, self.labels, self._headers)

    def __dir__(self) -> list[str]:
        return dir(Model) + list(vars(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_asdict", "_fields", "_replace"):
            raise AttributeError(name)
        value = self.value
        if name == "model" and hasattr(value, "_holds_winner") and any(self._headers):
            return with_schema(value.model, schema_of(self))
        return getattr(value, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return _coefficients(self) or f"Model({self.value!r}, labels={self.labels!r})"


def _stand_in(name: str, operation: Callable[..., Any] | None = None) -> None:
    def method(model: Model, *args: Any, **kwargs: Any) -> Any:
        if operation:
            return operation(model.value, *args, **kwargs)
        return getattr(model.value, f"__{name}__", lambda *_: NotImplemented)(*args)

    setattr(Model, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "or"):
    _stand_in(_name)
    _stand_in(f"r{_name}")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _stand_in(_name)
for _operation in (operator.getitem, operator.contains, operator.call, operator.neg, abs, float, int, len, iter):
    _stand_in(_operation.__name__, _operation)
_stand_in("format", format)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def wrapped(model: Tree, labels: Labels | None) -> Model:
    leaves, structure = jax.tree.flatten(model)
    arrays = [leaf if is_array(leaf) else None for leaf in leaves]
    return Model(arrays, tuple(None if is_array(leaf) else leaf for leaf in leaves), structure, labels)


def portable(model: Tree) -> Tree:
    """`model` itself if all its leaves are numbers, else a `Model`."""
    plain = all(is_array(leaf) or isinstance(leaf, int | float) for leaf in jax.tree.leaves(model))
    return model if plain else wrapped(model, None)


def with_schema(model: Tree, schema: Schema) -> Tree:
    """A model as the user gets it: a `Model`, if there is anything to remember."""
    model = claimed(model)
    if model is None or schema == Schema() or (is_estimator(model) and schema_of(model) == schema._replace(x=None)):
        return model
    return replace(wrapped(unwrapped(model), schema.labels), _headers=(schema.x, schema.y))


def unwrapped(model: Tree) -> Tree:
    return model.value if isinstance(model, Model) else model


def schema_of(model: Tree) -> Schema:
    if is_estimator(model) and hasattr(model, "classes_"):
        return Schema(tuple(np.asarray(model.classes_).tolist()))
    return Schema(model.labels, *model._headers) if isinstance(model, Model) else Schema()


class Linear(NamedTuple):
    """Predicts `x @ coef + intercept`. `coef` has shape `(features, *outputs)`."""

    coef: jax.Array
    intercept: jax.Array


def _feature_names(header: Header, steps: Sequence[Tree]) -> list[Any] | None:
    """Of the columns that come out of these fitted steps. None after a user's own."""
    names = list(header.column_names)
    for step in steps:
        if is_array(step) and step.ndim == 1 and step.dtype.kind == "i":  # The choice of `select_features`.
            names = [names[place] for place in np.asarray(step).clip(0, len(names) - 1)]
        elif type(step).__module__.startswith("jaxrisk.learners.steps"):
            names = list(getattr(step, "names", names))
        else:
            return None
    return names


def _coefficients(model: Model) -> str | None:
    """One linear model as a table by name; None for any other."""
    value, (header, of_y) = model.value, model._headers
    *steps, last = value if type(value) is tuple and value else [value]
    if header is None or not isinstance(last, Linear) or not all(map(is_array, last)) or is_traced(value):
        return None
    names, table = _feature_names(header, steps), np.concatenate([np.ravel(last.intercept), np.ravel(last.coef)])
    outputs = model.labels or (last.coef.ndim > 1 and of_y and of_y.names[0]) or ("coef",)
    if names is None or last.coef.shape[0] != len(names) or len(table) != (1 + len(names)) * len(outputs):
        return None
    table, headings = table.reshape(-1, len(outputs)), list(map(str, outputs))
    if model.labels and len(outputs) == 2:
        table, headings = np.diff(table), [f"log odds of {outputs[1]!r}"]
    names = ["(intercept)", *(f"x[{name}]" if isinstance(name, int) else str(name) for name in names)]
    return "\n".join(
        [
            "Linear model",
            *aligned([("", *headings), *((name, *map(cell, row)) for name, row in zip(names, table, strict=True))]),
        ]
    )


def predict_linear(model: Linear, x: Tree) -> jax.Array:
    features = columns(x)
    if features.shape[1] != len(model.coef):
        raise ValueError(f"x has {features.shape[1]} features, but the model was fitted on {len(model.coef)}.")
    return jnp.tensordot(features, model.coef, 1, precision=lax.Precision.HIGHEST) + model.intercept


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def nan_where(flag: jax.Array, tree: Tree) -> Tree:
    """NaN in every floating leaf where `flag` holds, so that the replicate counts as failed."""
    return jax.tree.map(lambda leaf: jnp.where(flag, jnp.nan, leaf) if is_float(leaf) else leaf, tree)
