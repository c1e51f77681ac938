"""Models that several families return: the linear one, and one that holds a schema or leaves that are no arrays."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Number, Tree, is_traced, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._schema import Header, Labels, Schema
from jaxrisk.learners._baseline import Proportional
from jaxrisk.learners._hosting import claimed, is_estimator
from jaxrisk.learners._printing import coefficient_table

_FAR = 64  # A term this many times the spread of the predictions costs them two digits.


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
        return _as_written(self._bare)

    @property
    def _bare(self) -> Tree:
        leaves = [other if array is None else array for array, other in zip(self._arrays, self._others, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Flax, for one, asks whether parameters are a dict."""
        kind = (self._structure.node_data() or [Model])[0]
        return kind if issubclass(kind, dict | list | tuple) else Model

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
        return described(self.value, schema_of(self)) or f"Model({self.value!r}, labels={self.labels!r})"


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


def _as_written(model: Tree) -> Tree:
    """With the user's own objects for the nodes that stand for them, since JAX cannot carry those unharmed."""

    def stands_in(node: object) -> bool:
        return isinstance(node, Model) or hasattr(type(node), "_as_written")

    def written(node: Any) -> Any:
        return node._as_written() if hasattr(type(node), "_as_written") else node

    nodes, structure = jax.tree.flatten(model, stands_in)
    has_any = any(hasattr(type(node), "_as_written") for node in nodes)
    return jax.tree.unflatten(structure, map(written, nodes)) if has_any else model


def _with_names(model: Tree, names: tuple[str, ...]) -> Tree:
    """The model of a tuned learner, which may end a pipeline, with the names of its candidates."""
    if type(model) is tuple:
        return (*model[:-1], _with_names(model[-1], names))
    return model and replace(model, _names=names)


def with_schema(model: Tree, schema: Schema) -> Tree:
    """A model as the user gets it: a `Model`, if there is anything to remember."""
    model = claimed(model)
    if schema.candidates:
        model = _with_names(model, schema.candidates)
        schema = schema._replace(candidates=None)
    if model is None or schema == Schema() or (is_estimator(model) and schema_of(model) == schema._replace(x=None)):
        return _as_written(model)
    return replace(wrapped(unwrapped(model), schema.labels), _headers=(schema.x, schema.y))


def unwrapped(model: Tree) -> Tree:
    return model._bare if isinstance(model, Model) else model


def schema_of(model: Tree) -> Schema:
    if is_estimator(model) and hasattr(model, "classes_"):
        return Schema(tuple(np.asarray(model.classes_).tolist()))
    return Schema(model.labels, *model._headers) if isinstance(model, Model) else Schema()


class Anchor(NamedTuple):
    """A point among the training rows, and a linear model's prediction for it.

    A column with a large offset makes `x @ coef` and the intercept nearly cancel. Counted from here, they do not.
    """

    point: jax.Array
    prediction: jax.Array


class Linear(NamedTuple):
    """Predicts `x @ coef + intercept`. `coef` has shape `(features, *outputs)`."""

    coef: jax.Array
    intercept: jax.Array
    anchor: Anchor | None = None

    @staticmethod
    def through(point: jax.Array, prediction: jax.Array, coef: jax.Array, spread: Number) -> "Linear":
        """It predicts `(x - point) @ coef + prediction`, with one axis of outputs that vary by about `spread`."""
        is_far = xp.any(xp.abs(point[:, None] * coef) > _FAR * spread, axis=1)
        level = prediction - dot(xp.where(is_far, 0, point), coef)
        point = xp.where(is_far, point, 0)
        return Linear(coef, level - dot(point, coef), Anchor(point, level))

    def mapped(self, linear: Callable[[jax.Array], jax.Array], shift: Number = 0) -> "Linear":
        """The model that predicts `linear(prediction) + shift`. The function acts on the axes of the outputs."""
        anchor = self.anchor and self.anchor._replace(prediction=linear(self.anchor.prediction) + shift)
        return Linear(linear(self.coef), linear(self.intercept) + shift, anchor)

    def __repr__(self) -> str:
        return f"Linear(coef={self.coef!r}, intercept={self.intercept!r})"


@pytree
class Rates:
    """The model of `glm(exposure=)`. Its `coef` are those of the other columns."""

    _linear: Linear
    _place: int = static()  # Of the exposure among the columns.

    @property
    def coef(self) -> jax.Array:
        return self._linear.coef

    @property
    def intercept(self) -> jax.Array:
        return self._linear.intercept


def predict_linear(model: Linear, x: Tree) -> jax.Array:
    features = columns(x)
    if features.shape[1] != len(model.coef):
        raise ValueError(f"x has {features.shape[1]} features, but the model was fitted on {len(model.coef)}.")

    def times_coef(rows: jax.Array) -> jax.Array:
        return xp.tensordot(rows, model.coef, 1)

    if model.anchor is None:
        return times_coef(features) + model.intercept
    point, prediction = xp.stop_gradient(model.anchor)
    level = times_coef(point) + model.intercept
    # The anchor only restores digits, so a model whose coefficients were changed or averaged predicts by those.
    size = xp.tensordot(xp.abs(point), xp.abs(model.coef), 1) + xp.abs(model.intercept)
    agrees = xp.abs(prediction - level) <= 8 * xp.finfo(level.dtype).eps * size
    return times_coef(features - point) + (level + xp.stop_gradient(xp.where(agrees, prediction - level, 0)))


def described(value: Tree, schema: Schema) -> str | None:
    """A linear model as a table by name, and a tuned one as its winner. None for any other."""
    *steps, last = value if type(value) is tuple and value else [value]
    if is_traced(value):
        return None
    if hasattr(type(last), "_verdict"):
        if np.ndim(last.chosen):
            return None
        inner = last.model if type(last.model) is tuple else (last.model,)
        return f"{last._verdict}\n{described((*steps, *inner), schema) or repr(last.model)}"
    is_cox = isinstance(last, Proportional)
    last, spared = (last._linear, [last._place]) if isinstance(last, Rates | Proportional) else (last, [])
    if not isinstance(last, Linear) or not all(map(is_array, last[:2])):
        return None
    return coefficient_table(steps, np.asarray(last.coef), np.asarray(last.intercept), schema, spared, is_cox)


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and xp.issubdtype(leaf.dtype, xp.inexact)


def nan_where(flag: jax.Array, tree: Tree) -> Tree:
    """NaN in every floating leaf where `flag` holds, so that the replicate counts as failed."""
    return jax.tree.map(lambda leaf: xp.where(flag, xp.nan, leaf) if is_float(leaf) else leaf, tree)
