"""The bootstrap of any statistic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jaxrisk import plans
from jaxrisk._inputs.options import one_of, random_key, share
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import deviation, ratio, root, weighted_mean
from jaxrisk._pytree import Tree, is_traced, pytree, static
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.estimators import _bca, _summaries
from jaxrisk.estimators._interval import Interval
from jaxrisk.estimators._replicates import until
from jaxrisk.estimators._statistic import Statistic, checked_statistic
from jaxrisk.plans._plan import Plan, Splitter, keys

_CONSTANT = "Every replicate gives the same value, so the interval has no width. It shows nothing about the error."


@pytree
class BootstrapStatistic(Report):
    """The result of `bootstrap`. The first four fields are shaped like the statistic."""

    estimate: Tree  # On the data itself.
    bias: Tree  # The mean of `distribution`, less `estimate`.
    standard_error: Tree  # The deviation of `distribution`, ddof 1.
    monte_carlo_error: Tree  # The deviation of `standard_error` over keys.
    distribution: Tree  # Replicates first; NaN past `used`.
    used: jax.Array
    failed: jax.Array  # Replicates with a value that is not finite.
    _statistic: Statistic
    _plan: Plan
    _run: Run

    _title = "Bootstrap of a statistic"
    _shown = ("estimate", "bias", "standard_error", "monte_carlo_error", "used")
    _table = _summaries.table

    def interval(self, level: float = 0.95, method: str = "bca") -> Interval:
        """For the statistic's value in the population, entry by entry.

        `method` is "bca", "percentile", "basic" or "normal" (`estimate` ± z · `standard_error`). BCa runs a
        jackknife, which computes the statistic once more for each row or group.
        """
        share(level, "level")
        one_of(method, "method", ("bca", "percentile", "basic", "normal"))
        if method == "bca" and isinstance(self._plan, plans.BlockBootstrap):
            raise ValueError(
                'BCa\'s jackknife assumes independent rows. With BlockBootstrap use method="percentile" or "basic".'
            )
        if jnp.ndim(self.used):  # A stack of results, out of vmap.
            return jax.vmap(lambda result: result.interval(level, method))(self)
        a = _bca.acceleration(self._statistic, self._plan, self._run) if method == "bca" else self.estimate
        limits = _limits(method, level, self.distribution, self.estimate, self.standard_error, a)
        if not is_traced(limits):
            errors = _summaries.entries(self.standard_error)
            if 0 in errors:
                warn(_CONSTANT)
            if method == "bca" and np.any(np.isnan(_summaries.entries(limits.low)) & ~np.isnan(errors)):
                warn(
                    "BCa is undefined: all replicates lie on one side of the estimate, or the statistic is not "
                    'finite with a row deleted. Try method="percentile".'
                )
        return limits

    def _failures(self) -> list[str]:
        if not np.isfinite(_summaries.entries(self.estimate)).all():
            return ["The statistic is not finite on the data itself."]
        text = (
            f"{self.failed} of {self.used} replicates gave a statistic that is not finite. Look for samples that "
            'lack a class (use strata) or hold one value; on_failure="drop" leaves them out.'
        )
        return [text] if self.failed else []

    def _notes(self) -> list[str]:
        return self._failures() + [_CONSTANT] * (0 in _summaries.entries(self.standard_error))


@partial(compiled, static_argnums=0)
def _limits(method: str, level: Any, distribution: Tree, estimate: Tree, error: Tree, a: Tree) -> Interval:
    tail = jnp.asarray((1 - level) / 2, float)
    z = -ndtri(tail)

    def of(values: jax.Array, estimate: jax.Array, error: jax.Array, a: jax.Array) -> Interval:
        if method == "normal":
            return Interval(estimate - z * error, estimate + z * error)
        values = jnp.where(jnp.isfinite(values), values, jnp.nan)
        shares = [tail, 1 - tail]
        if method == "bca":
            shares = [_bca.adjusted(side, values, estimate, error, a) for side in (-z, z)]
        ordered = jnp.sort(values, axis=0)
        low, high = (jnp.where(jnp.isnan(error), jnp.nan, _bca.quantile(ordered, s)) for s in shares)
        return Interval(2 * estimate - high, 2 * estimate - low) if method == "basic" else Interval(low, high)

    return _summaries.leafwise(of, distribution, estimate, error, a)


@pytree
class _Context:
    statistic: Statistic
    splitter: Splitter
    members: jax.Array | None
    estimate: Tree
    drop: bool = static()


@partial(compiled, static_argnums=3)
def _prepare(key: jax.Array, statistic: Statistic, plan: Plan, drop: bool) -> _Context:
    statistic, splitter = statistic.prepared(), Splitter.of(plan, keys(key)[0], statistic.n)
    return _Context(statistic, splitter, statistic.members(splitter.units.position), statistic.whole(), drop)


def _replicate(context: _Context, b: jax.Array) -> Output:
    values = context.statistic.resampled(context.splitter, context.members, b)
    return Output(sums=_summaries.not_finite(values).astype(jnp.int32), kept=values)


@compiled
def _moments(context: _Context, tally: Tally) -> tuple[Tree, Tree, Tree]:
    """The bias, the standard error, and the Monte-Carlo error of the latter."""

    def of(values: jax.Array, estimate: jax.Array) -> tuple[jax.Array, ...]:
        values = jnp.moveaxis(values, 0, -1)
        counts = jnp.isfinite(values)
        # Shifted and scaled, so that equal values give exactly 0 and fourth powers stay in range.
        least = lax.stop_gradient(jnp.min(jnp.where(counts, values, jnp.inf), axis=-1))
        gaps = jnp.where(counts, values - least[..., None], 0)
        scale = lax.stop_gradient(gaps.max(axis=-1))
        gaps = ratio(gaps, scale[..., None], 0)
        mean, spread = weighted_mean(gaps, counts), deviation(gaps, counts)
        wobble = ratio(deviation((gaps - mean[..., None]) ** 2, counts), 2 * spread * root(counts.sum(-1) * 1.0), 0)
        intact = 1 if context.drop else jnp.where(counts.sum(axis=-1) < tally.used, jnp.nan, 1)
        return tuple(intact * v for v in (least - estimate + scale * mean, scale * spread, scale * wobble))

    moments = jax.tree.map(of, tally.kept, context.estimate)
    return jax.tree.transpose(jax.tree.structure(context.estimate), None, moments)


def _errors(context: _Context, tally: Tally) -> Tree:
    return _moments(context, tally)[2]


def bootstrap(
    key: jax.Array,
    statistic: Callable[..., Tree],
    data: Tree,
    *,
    plan: Plan = plans.Bootstrap(9999),
    weighted: bool = True,
    on_failure: str = "nan",
    tolerance: Any = None,
    run: Run = Run(),
) -> BootstrapStatistic:
    """How a statistic varies from sample to sample: its bias, standard error and intervals.

    Args:
        statistic: `statistic(data, weight)`, where `weight` `(n,)` counts how often each row was drawn. It
            gives a number, an array or a tree of them. `jaxrisk.statistics` has the common ones.
        data: an array or frame with `n` rows, or a tree of them, such as `(x, y)`, whose rows are paired.
        plan: a `Bootstrap` (with strata or groups), a `BlockBootstrap`, or an `Explicit` plan of samples.
        weighted: if False, `statistic(data)` is handed the drawn rows themselves, blocks in their order.
        on_failure: a value that is not finite makes its entry's summaries "nan", or is left out ("drop").
        tolerance: stop once `monte_carlo_error` is below this.

    >>> from jaxrisk import statistics
    >>> result = bootstrap(jax.random.key(0), statistics.mean, [2.0, 4.0, 4.0, 6.0])
    >>> float(result.estimate), round(float(result.standard_error), 1)
    (4.0, 0.7)
    """
    checked = checked_statistic(statistic, data, plan, weighted)
    drop, stop = one_of(on_failure, "on_failure", ("nan", "drop")) == "drop", until(_errors, tolerance, plan)
    context = _prepare(random_key(key), checked, plan, drop)
    tally = replicate(_replicate, context, context.splitter.count, run, until=stop)
    bias, error, wobble = _moments(context, tally)
    result = BootstrapStatistic(
        context.estimate, bias, error, wobble, tally.kept, tally.used, tally.sums, context.statistic, plan, run
    )
    if not is_traced(result):
        for message in result._failures() + _summaries.shortfall(result, tolerance, "replicates"):
            warn(message)
    return result
