"""Nearest neighbours, exactly."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxrisk._numerics import memory
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import sum_of_few
from jaxrisk._pytree import Tree, by_row, pytree, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import Scaling
from jaxrisk.learners._protocol import Fit, Shared, Tags
from jaxrisk.learners._responses import as_prediction, responses
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.kernel._kernels import in_blocks, training_rows
from jaxrisk.learners.kernel._search import EXPONENT, magnifier, nearest
from jaxrisk.learners.kernel._shortlist import Shortlist

_STRIDE = 4  # Neighbours taken in one pass over the running sums.

_Sums = tuple[jax.Array, jax.Array]  # For each row: the weight still to find, and the sum of responses so far.


class Neighbours(NamedTuple):
    """The training rows, their targets (one-hot for a classifier) and their weights."""

    rows: jax.Array
    responses: jax.Array
    weight: jax.Array


def _mean_of(k: int, model: Neighbours, places: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From each query's nearest rows, of shape `(count, queries)`. Also whether their weights fall short of `k`."""
    weight = model.weight[places]
    count = len(places)
    # On CPU, a short running sum is quicker as a product.
    before = dot(jnp.tri(count, k=-1, dtype=weight.dtype), weight) if count <= 64 else jnp.cumsum(weight, 0) - weight
    taken = jnp.clip(k - before, 0, weight)
    mean = sum_of_few((taken * columns(model.responses).T[:, places]).swapaxes(0, 1)) / sum_of_few(taken)
    return mean.T.reshape(-1, *model.responses.shape[1:]), weight.sum(axis=0).min() < k


def _nearest_mean(k: int, model: Neighbours, queries: jax.Array) -> jax.Array:
    def among(count: int) -> tuple[jax.Array, jax.Array]:
        return _mean_of(k, model, nearest(queries, model.rows, model.weight > 0, count)[1].T)

    n = len(model.weight)
    mean, short = among(min(k, n))
    if k < n:  # Only weights below 1 call for more than k rows.
        mean = when(short, lambda: among(n)[0], mean)
    broken = jnp.isnan(queries).any(axis=1) | ~jnp.isfinite(model.rows).all()
    return jnp.where(by_row(broken, mean), jnp.nan, mean)


def _means(k: int, model: Neighbours, x: Tree) -> jax.Array:
    factor = magnifier(model.rows)
    model = model._replace(rows=factor * model.rows)
    return in_blocks(lambda queries: _nearest_mean(k, model, factor * queries), x, model.rows)


class _Table(NamedTuple):
    """Each row's nearest rows, as a `_Walk` takes them."""

    order: jax.Array
    usable: jax.Array


class _Walk(NamedTuple):
    """A walk along each row's nearest neighbours. The last axis of `weight` runs over replicates."""

    order: jax.Array  # (strides, _STRIDE, n)
    values: jax.Array  # (n, outputs)
    weight: jax.Array  # (n, replicates)
    k: jax.Array

    def start(self) -> _Sums:
        left = jnp.full_like(self.weight, self.k)
        return left, jnp.zeros((self.values.shape[1], *left.shape), left.dtype)

    def stride(self, index: jax.Array, sums: _Sums) -> _Sums:
        left, total = sums
        for rows in self.order[index]:
            taken = jnp.minimum(self.weight.at[rows].get(mode="promise_in_bounds"), left)
            left = left - taken
            total = total + self.values[rows].T[:, :, None] * taken
        return left, total


@jax.custom_jvp
def _walked(walk: _Walk) -> _Sums:
    """The walk ends as soon as every row has its neighbours, in every replicate."""
    return lax.while_loop(
        lambda state: (state[0] < len(walk.order)) & (state[1][0].max() > 0),
        lambda state: (state[0] + 1, walk.stride(*state)),
        (jnp.int32(0), walk.start()),
    )[1]


@_walked.defjvp
def _walked_jvp(primals: tuple[_Walk], tangents: tuple[_Walk]) -> tuple[_Sums, _Sums]:
    def to_the_end(walk: _Walk) -> _Sums:
        return lax.fori_loop(0, len(walk.order), jax.checkpoint(walk.stride), walk.start())

    return jax.jvp(to_the_end, primals, tangents)


def _replicates_last(fn: Callable[[_Walk], _Sums]) -> Callable[[_Walk], _Sums]:
    """`vmap` puts replicates first. With them last, fetching a neighbour's weights is one contiguous copy."""

    def one(walk: _Walk) -> _Sums:
        return jax.tree.map(lambda a: a[..., 0], fn(walk._replace(weight=walk.weight[:, None])))

    def many(size: int, batched: Tree, walk: _Walk) -> tuple[_Sums, tuple[bool, bool]]:
        if batched[0] != (False, False, True, False):
            return jax.vmap(one, [jax.tree.map(lambda b: 0 if b else None, batched[0])])(walk), (True, True)
        sums = fn(walk._replace(weight=walk.weight.T))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), sums), (True, True)

    batchable = custom_vmap(one)
    batchable.def_vmap(many)
    return batchable


@pytree
class Knn(BaseLearner):
    k: int = static()
    classes: Target = static()

    _tags = Tags(follows_lineage=True, shares_without_y=True)

    @property
    def _target(self) -> Target:
        return self.classes._replace(neighbours=self.k)

    def _predict(self, model: Neighbours, x: Tree) -> jax.Array:
        return as_prediction(_means(self.k, model, x), self.classes.classes)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        """Each row's nearest rows: enough for a replicate that trains on a tenth of the data."""
        if sample.lineage is not None:
            return Shared(sample.scaling and Shortlist.of(sample.scaling, sample.weight, self.k))
        x = lax.stop_gradient(sample.features) * magnifier(sample.features)
        count = min(12 * self.k + 100, len(x))
        memory.require(8 * count * len(x), f"A table of {count:,} neighbours for {len(x):,} rows", "Lower k.")
        count -= count % _STRIDE
        if count == 0:
            return Shared()
        order = in_blocks(lambda queries: nearest(queries, x, jnp.ones(len(x), bool), count)[1], x, x)
        # Next to one wild row, the distances between the others can underflow.
        size = jnp.abs(x).max(axis=1)
        usable = jnp.all(jnp.isfinite(size) & ((size > 2.0 ** (-EXPONENT / 2)) | ~sample.features.any(axis=1)))
        return Shared(_Table(order.T.reshape(count // _STRIDE, _STRIDE, len(x)), usable))

    def _model(self, sample: Sample) -> Neighbours:
        if self.k > len(sample.weight):
            raise ValueError(f"knn(k={self.k}) asks for more neighbours than the {len(sample.weight)} rows of x.")
        rows = training_rows(sample.features, sample.weight)
        return Neighbours(rows, training_rows(responses(sample, self.classes.classes), sample.weight), sample.weight)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        model = self._model(sample)
        return Fit(model, self._predict(model, sample.x), {})

    def _fit_replicate(self, state: _Table | Shortlist, key: jax.Array, sample: Sample) -> Fit:
        model = self._model(sample)
        values = responses(sample, self.classes.classes)
        weight = sample.weight
        if isinstance(state, Shortlist):
            scale = cast(Scaling, sample.scaling).scale
            places = state.nearest(scale, weight > 0, self.k)
            mean, short = _mean_of(self.k, model._replace(responses=values), places)
            return Fit(model, as_prediction(mean, self.classes.classes), {}, state.serves(scale) & ~short)
        order, usable = state
        left, total = _replicates_last(_walked)(
            _Walk(order, columns(values), weight, jnp.asarray(self.k, weight.dtype))
        )
        prediction = as_prediction(total.T.reshape(values.shape) / self.k, self.classes.classes)
        return Fit(model, prediction, {}, usable & ~(left.max() > 0))


def knn(k: int = 5, classes: Classes | None = None) -> BaseLearner:
    """The mean of `y` over the `k` nearest training rows; with `classes`, the logarithms of their class shares.

    Rows are taken by Euclidean distance until their weights sum to `k`, the last one in part. Of rows at the same
    distance the earlier comes first.

    Args:
        k: the number of neighbours.
        classes: their number, or their labels; None for regression.

    Returns:
        A learner that predicts values or logits. Its model has all `.rows`, with their `.responses` and `.weight`.

    References:
        Cover and Hart (1967), "Nearest neighbor pattern classification".

    >>> model = knn(2).fit(jax.random.key(0), [[0], [1], [9]], [2.0, 4.0, 50.0])
    >>> knn(2).predict(model, [[0.2]]).tolist()
    [3.0]
    """
    return Knn(whole_number(k, "k"), Target.of(classes))
