"""Bootstraps that give each row a weight of its own, and list no drawn rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxrisk._numerics.jaxprs import depends
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched
from jaxrisk._pytree import assign, is_traced, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import function, whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._random import bits, stream_of
from jaxrisk.plans._units import Units

# A Poisson count of mean 1 is the number of these that a random word reaches. It exceeds 12 with a chance of 6e-11.
_POISSON_STEPS = np.round(scipy.special.pdtr(np.arange(12), 1) * 2**32).astype(np.uint32)
_NEVER_EMPTY = 40  # The counts of so many rows are all 0 with a chance of 4e-18.
_TRIED = 20_000  # So many of a user's weights are drawn to check them.


def _with_mean_one(weight: jax.Array, units: Units) -> jax.Array:
    """Over the units of each stratum. One that has no weight at all is taken as it is."""
    n = len(weight)
    share = jnp.ones(n) if units.active is None else units.active.astype(float)
    if not units.plain:  # A group's rows share its one vote.
        share = ratio(share, jax.ops.segment_sum(share, units.position, n)[units.position], 0)
    if jnp.ndim(units.start):
        total = fetched(jax.ops.segment_sum(share * weight, units.start, n), units.start)
    else:
        total = jnp.sum(share * weight)
    return weight * ratio(units.size, total, 0) + (total == 0)


class _ByWeights(Plan):
    replicates: int

    _independent = True
    _count_field = "replicates"

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"))
        self._code_ids()

    @property
    def _draws_samples(self) -> bool:
        return True

    def _count(self, n: int) -> int:
        return self.replicates

    def _sizes(self, n: int) -> None:
        if not is_traced(units := self._unit_count(n)) and units < 2:
            raise self._too_few(units, "at least 2 to weigh")


@pytree
class Bayesian(_ByWeights):
    """Give the rows random weights of mean 1, from a flat Dirichlet distribution.

    No row is ever left out, so a rare class or level is in every sample. For the same reason nothing is tested: it
    serves `bootstrap`, `resample`, `stability` and `bagged`.

    Args:
        replicates: the number of samples.
        strata: `(n,)` classes, each of which keeps its total weight.
        groups: `(n,)` ids of rows that belong together, and share one weight.

    References:
        Rubin (1981), "The Bayesian bootstrap".

    >>> Bayesian(3).splits(jax.random.key(0), 10).train.sum(axis=1).round().tolist()
    [10.0, 10.0, 10.0]
    """

    replicates: int = static()
    strata: Ids = None
    groups: Ids = None

    _without_influence = "its replicates are a posterior, which is more skewed than the statistic"

    def _counts_copies(self, n: int) -> bool:
        return False

    def _leaves_rows_out(self, n: int | None) -> bool:
        return False

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = bits(stream_of(seed, replicate), units.position)
        uniform = ((words >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23  # Never 0, and never 1.
        return _with_mean_one(-jnp.log(uniform), units), jnp.zeros(len(words), bool)


@pytree
class Poisson(_ByWeights):
    """Give each row a Poisson count of mean 1, by itself, and test on those whose count is 0.

    The size of a sample varies, so a statistic must divide by the sum of its weights. A sample without any row is
    replaced by the data itself.

    Args:
        replicates: the number of samples.
        strata: `(n,)` classes. The counts of each are scaled so that it keeps its total weight.
        groups: `(n,)` ids of rows that belong together, and share one count.

    References:
        Hanley and MacGibbon (2006), "Creating non-parametric bootstrap samples using Poisson frequencies".

    >>> round(float(Poisson(200).splits(jax.random.key(0), 100).train.mean()), 1)
    1.0
    """

    replicates: int = static()
    strata: Ids = None
    groups: Ids = None

    @property
    def _is_bootstrap(self) -> bool:
        return True

    def _counts_copies(self, n: int) -> bool:
        return self.strata is None

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = bits(stream_of(seed, replicate), units.position)
        counts: Any = sum((words >= step).astype(jnp.int32) for step in _POISSON_STEPS)
        if self.strata is not None:
            counts = _with_mean_one(counts.astype(float), units)
            return counts, counts == 0
        if not units.plain or len(words) < _NEVER_EMPTY:
            counts += jnp.sum(counts if units.active is None else counts * units.active) == 0
        return counts.astype(jnp.uint8), (counts == 0).astype(float)


@pytree
class FromWeights(_ByWeights):
    """The plan that `from_weights` makes."""

    draw: Callable[[jax.Array, int], jax.Array]
    replicates: int = static()

    _takes_groups = False

    def _sizes(self, n: int) -> None:
        traced = jax.make_jaxpr(lambda key: jnp.asarray(self.draw(key, n)))(jax.random.key(0))
        (weight,) = traced.out_avals
        if weight.shape != (n,) or weight.dtype.kind == "c":
            raise ValueError(f"draw(key, n) must give n real weights, shape ({n},), but it gave shape {weight.shape}.")
        if not any(depends(traced.jaxpr, [True])):
            raise ValueError("draw(key, n) ignores its key, so every replicate would be the same. Use jax.random.")
        if (tried := self._tried(n)) is not None and not np.all(np.isfinite(tried) & (tried >= 0)):
            raise ValueError(f"draw(key, n) must give finite weights of 0 or more, but it gave {tried.min():g}.")

    def _tried(self, n: int) -> np.ndarray | None:
        """The weights of some replicates, unless they depend on a traced value."""
        with jax.ensure_compile_time_eval():
            keys = jax.random.split(jax.random.key(0), -(-_TRIED // n))
            weights = jax.vmap(lambda key: jnp.asarray(self.draw(key, n), float))(keys)
        return None if is_traced(weights) else np.asarray(weights)

    def _leaves_rows_out(self, n: int | None) -> bool:
        return n is None or (tried := self._tried(n)) is None or not tried.all()

    def _is_like_bootstrap(self, n: int) -> bool:
        """Whether its weights have a bootstrap's mean, variance and share of 0, as the estimates of risk assume."""
        if (tried := self._tried(n)) is None:
            return True
        return bool(np.allclose([tried.mean(), tried.var(), np.mean(tried == 0)], [1, 1, np.exp(-1)], rtol=0.2))

    def _counts_copies(self, n: int) -> bool:
        weight = jax.eval_shape(lambda: jnp.asarray(self.draw(jax.random.key(0), n)))
        return not jnp.issubdtype(weight.dtype, jnp.floating)

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        key = jax.random.wrap_key_data(stream_of(seed, replicate), impl="threefry2x32")
        weight = jnp.asarray(self.draw(key, len(units.rank)), float)
        return jnp.where(weight >= 0, weight, jnp.nan), weight == 0


def from_weights(draw: Callable[[jax.Array, int], jax.Array], replicates: int) -> Plan:
    """A plan of your own: each replicate trains with the weights that you draw, and tests on the rows of weight 0.

    Args:
        draw: `draw(key, n)` gives `(n,)` weights of 0 or more, with a mean of about 1. It is traced, and each replicate
            has a key of its own. Integers count copies of a row, and floats weigh it as `weight=` does.
        replicates: the number of samples.

    Returns:
        The plan.

    >>> halves = from_weights(lambda key, n: 2 * jax.random.bernoulli(key, shape=(n,)), 100)
    >>> np.unique(halves.splits(0, 10).train).tolist()
    [0.0, 2.0]
    """
    return FromWeights(function(draw, "draw", "lambda key, n: jax.random.exponential(key, (n,))"), replicates)
