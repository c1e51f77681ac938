"""Distances and kernels between rows, and the model that kernel learners have in common."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics import memory
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.interrupts import pause
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, as_partial, pytree, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter, one_of, whole_number
from jaxrisk.learners._model import Linear, predict_linear

_BLOCK = 2**18, 2**26  # The pairs of rows that a block of queries compares: on CPU, and on an accelerator.
_LEAST_QUERIES = 32
_LONG = 2**34  # Differences between features in some seconds,
_BETWEEN_PAUSES = 2**29  # and in some tenths of one.
_MILD = 40  # The largest exponent, from the centre, at which a product keeps enough digits of the distances.
_COPIES = 4  # About how many matrices of the kernel's size a fit holds at once.
KernelName = Literal["linear", "rbf", "poly"] | Callable[..., jax.Array]


def in_blocks(fn: Callable[[jax.Array], Tree], x: Tree, rows: jax.Array) -> Tree:
    """`fn(queries)` for the rows of `x`, so few at a time that comparing them with `rows` stays small."""
    queries = columns(x)
    n, d = queries.shape
    if d != rows.shape[1]:
        raise ValueError(f"x has {d} features, but the model was fitted on {rows.shape[1]}.")
    blocks = -(-n // max(_BLOCK[not on_cpu()] // len(rows), _LEAST_QUERIES))
    if blocks == 1:
        return fn(queries)
    padded = jnp.pad(queries, ((0, -n % blocks), (0, 0))).reshape(blocks, -1, d)
    if n * rows.size < _LONG or not on_cpu():
        results = lax.map(jax.checkpoint(fn), padded)
    else:
        every = max(_BETWEEN_PAUSES // (padded.shape[1] * rows.size), 1)
        results = lax.map(lambda turn: jax.checkpoint(fn)(padded[pause(turn, every)]), jnp.arange(blocks))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:n], results)


def squared_distances(queries: jax.Array, rows: jax.Array) -> jax.Array:
    """Feature by feature: expanding the square into a product would lose the digits that order near neighbours."""

    @jax.checkpoint
    def add(total: jax.Array, feature: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + (feature[0][:, None] - feature[1]) ** 2, None

    return lax.scan(add, jnp.zeros((len(queries), len(rows)), rows.dtype), (queries.T, rows.T), unroll=6)[0]


def training_rows(values: jax.Array, weight: jax.Array) -> jax.Array:
    """What a model stores of the data: test rows are blanked."""
    return jnp.where(weight > 0, values.T, 0).T


@jax.custom_jvp
def expansion_rows(x: jax.Array, weight: jax.Array, overflows: jax.Array) -> jax.Array:
    """`training_rows`, but for a derivative all are kept: at weight 0 a coefficient is 0, yet it may be growing."""
    return training_rows(x, weight)


@expansion_rows.defjvp
def _expansion_rows_jvp(values: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    x, weight, overflows = values
    kept = (weight > 0) | ~overflows
    return training_rows(x, kept), training_rows(tangents[0], kept)


class Expansion(NamedTuple):
    """Predicts `kernel(x, rows) @ dual_coef + intercept`. `dual_coef` has shape `(rows, *outputs)`."""

    rows: jax.Array
    dual_coef: jax.Array
    intercept: jax.Array


@pytree
class Kernel:
    name: str = static()
    gamma: jax.Array | None
    degree: int = static()
    coef0: jax.Array
    fn: Callable[..., jax.Array] | None = None  # If the name is "own".

    @staticmethod
    def of(name: KernelName, gamma: ArrayLike | None, degree: int, coef0: ArrayLike) -> "Kernel":
        if isinstance(gamma, str):
            raise ValueError(
                f"gamma must be a number, or None for 1/features, but it is {gamma!r}. "
                "After standardize(), None equals scikit-learn's 'scale'."
            )
        return Kernel(
            "own" if callable(name) else one_of(name, "kernel", ("linear", "rbf", "poly")),
            None if gamma is None else hyperparameter(gamma, "gamma"),
            whole_number(degree, "degree"),
            hyperparameter(coef0, "coef0"),  # Below 0 the kernel is not positive semi-definite.
            as_partial(name) if callable(name) else None,
        )

    def __call__(self, queries: jax.Array, rows: jax.Array) -> jax.Array:
        if self.fn is not None:
            matrix = self.fn(queries, rows)
            if jnp.shape(matrix) != (shape := (len(queries), len(rows))):
                raise ValueError(f"kernel(a, b) must give a matrix of shape {shape}, but gave {jnp.shape(matrix)}.")
            return matrix.astype(rows.dtype)
        gamma = 1 / rows.shape[1] if self.gamma is None else self.gamma
        if self.name == "rbf":
            return jnp.exp(-gamma * squared_distances(queries, rows))
        products = dot(queries, rows.T)
        return products if self.name == "linear" else (gamma * products + self.coef0) ** self.degree

    def _gaussian(self, x: jax.Array, rough: bool) -> jax.Array:
        def exactly() -> jax.Array:
            return in_blocks(lambda queries: self(queries, x), x, x)

        if not rough:
            return exactly()
        centred = x - lax.stop_gradient(x.mean(axis=0))
        gamma = 1 / x.shape[1] if self.gamma is None else self.gamma
        squares = gamma * jnp.sum(centred**2, axis=1, keepdims=True)
        ones = jnp.ones_like(x[:, :1])
        left = jnp.hstack([2 * gamma * centred, -squares, -ones])
        right = jnp.hstack([centred, ones, squares])
        return lax.cond(any_in_batch(~(squares.max() < _MILD)), exactly, lambda: jnp.exp(dot(left, right.T)))

    def matrix(self, x: jax.Array, rough: bool = False) -> tuple[jax.Array, jax.Array]:
        """The kernel between all rows, and which rows overflow. Those are 0, to spare fits that leave them out.

        If `rough`, distances may come from one matrix product, whose errors are up to 1e-5 in float32.
        """
        memory.require(
            _COPIES * len(x) ** 2 * x.dtype.itemsize,
            f"A kernel matrix for {len(x):,} rows",
            "Use fewer rows, or ridge, logistic or mlp.",
        )
        if self.name == "rbf":  # It is finite for all finite rows.
            overflows = ~jnp.isfinite(x).all(axis=1)
            return self._gaussian(jnp.where(overflows[:, None], 0, x), rough), overflows
        matrix = self(x, x)
        overflows = ~jnp.isfinite(jnp.diagonal(matrix))
        return jnp.where(overflows | overflows[:, None], 0, matrix), overflows

    def predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        if isinstance(model, Linear):
            return predict_linear(model, x)

        def block(queries: jax.Array) -> jax.Array:
            return jnp.tensordot(self(queries, model.rows), model.dual_coef, 1, precision=lax.Precision.HIGHEST)

        return in_blocks(block, x, model.rows) + model.intercept
