"""The bootstrap of any statistic."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import entries, warn_of_precision, warn_or_raise
from jaxrisk._numerics.callbacks import widened
from jaxrisk._numerics.compiling import awaited, deferred
from jaxrisk._numerics.host import namespace, on_host, special, stop_gradient
from jaxrisk._numerics.masked import count_true, deviation, ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.modes import public
from jaxrisk._numerics.ordered import quantile
from jaxrisk._pytree import Flag, Tree, is_traced, pytree, replace, static
from jaxrisk._report import Columns, Report, as_python
from jaxrisk.data._options import Key, OnFailure, fraction, one_of, random_key
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.engine._until import Until
from jaxrisk.inference import _bca
from jaxrisk.inference._influence import acceleration, standard_errors
from jaxrisk.inference._statistic import Statistic, checked_statistic
from jaxrisk.inference._values import entry_names, leafwise, not_finite, table
from jaxrisk.plans._plan import Plan, Splitter, keys
from jaxrisk.resampling._intervals import Interval, simultaneous_z
from jaxrisk.resampling._problem import check_tolerance, drops_failures

_MOST_SHOWN = 60

IntervalMethod = Literal["bca", "studentized", "percentile", "basic", "normal"]


@pytree
class BootstrapStatistic(Report):
    """The result of `bootstrap`. The first four fields are shaped like the statistic.

    Attributes:
        estimate: the statistic of the data itself.
        bias: the mean of `distribution`, less `estimate`.
        standard_error: the deviation of `distribution`, ddof 1.
        monte_carlo_error: the deviation of `standard_error` over keys.
        distribution: the replicates' statistics along a first axis; NaN past `used`.
        used: the number of replicates that ran.
        failed: of those, the number with a value that is not finite.
    """

    estimate: Tree
    bias: Tree
    standard_error: Tree
    monte_carlo_error: Tree
    distribution: Tree
    used: jax.Array
    failed: jax.Array
    _statistic: Statistic
    _plan: Plan
    _run: Run
    _key: jax.Array | None = None  # As its data.
    _key_kind: Any = static(default=None)

    _title = "Bootstrap of a statistic"
    _shown = ("estimate", "bias", "standard_error", "monte_carlo_error", "used")
    _checks = ("estimate_failed", "statistic_failed", "constant_statistic")

    def _by_entry(self, **more: Tree) -> Columns:
        fields = {name: getattr(self, name) for name in self._shown[:-1]} | more
        return {
            "name": entry_names(self.estimate, self._statistic.names),
            **{k: list(entries(v)) for k, v in fields.items()},
        }

    def _table(self) -> Columns:
        is_few = not is_traced(self) and not np.ndim(self.used) and 1 < len(entries(self.estimate)) <= _MOST_SHOWN
        return self._by_entry() if is_few else table(self)

    def to_dict(self, level: float | None = None, method: IntervalMethod | None = None) -> Columns:
        """The result as a table: `pandas.DataFrame(result.to_dict())`.

        Args:
            level: if given, the table has a row for each entry of the statistic, with its name and its interval by
                `method`. Otherwise it has a row for each field.
            method: as for `interval`.

        Returns:
            Columns of Python values, by heading.
        """
        return as_python(table(self) if level is None else self._by_entry(**self.interval(level, method)._asdict()))

    @property
    def _default_method(self) -> IntervalMethod:
        return "bca" if isinstance(self._plan, plans.Bootstrap) and not self._plan.within else "percentile"

    @public
    def interval(
        self, level: float = 0.95, method: IntervalMethod | None = None, *, simultaneous: bool = False
    ) -> Interval:
        """The interval for the statistic's value in the population, entry by entry.

        Args:
            level: the confidence level, between 0 and 1.
            method: "bca", "studentized", "percentile", "basic" or "normal" (`estimate` ± z · `standard_error`). The
                first needs each row's influence, and the second does in every replicate. That comes from the
                statistic's gradient by the weights, or else from a jackknife; for BCa also with up to 2,000 rows.
                Both need independent rows or groups. So the default is "bca" under `plans.Bootstrap` of one level, and
                "percentile" under any other plan.
            simultaneous: if True, a band that holds all entries at once with that chance. It is the "normal" interval,
                with a z that this share of the replicates stay within in every entry.

        Returns:
            Its `.low` and `.high`, shaped like the statistic.

        References:
            Montiel Olea and Plagborg-Møller (2019), "Simultaneous confidence bands: theory, implementation, and an
            application to SVARs".
        """
        fraction(level, "level")
        if one_of(simultaneous, "simultaneous", (False, True)):
            if method not in (None, "normal"):
                raise ValueError(f'A simultaneous band widens the "normal" interval, but method is {method!r}.')
            method = "normal"
        method = one_of(self._default_method if method is None else method, "method", get_args(IntervalMethod))
        if method in ("bca", "studentized") and (reason := self._plan._without_influence):
            raise ValueError(
                f"{'BCa' if method == 'bca' else 'The studentized interval'} does not suit this "
                f'{type(self._plan).__name__} plan: {reason}. Use method="percentile" or "basic".'
            )
        if jnp.ndim(self.used):  # A stack of results, out of vmap.
            return jax.vmap(lambda result: result.interval(level, method, simultaneous=simultaneous))(self)
        if simultaneous:
            warn_or_raise([self], ["constant_statistic"])
            return _band(level, self.distribution, self.estimate, self.standard_error)
        extra = [self.estimate] * 2
        if method == "bca":
            extra[0] = acceleration(self._statistic, self._plan, self._run)
        elif method == "studentized":
            if self._key is None:
                raise ValueError("This result was stored by an earlier release. Call bootstrap again.")
            extra[:] = standard_errors(
                jax.random.wrap_key_data(self._key, impl=self._key_kind), self._statistic, self._plan, self._run
            )
        limits = _limits(method, level, self.distribution, self.estimate, self.standard_error, *extra)
        own = {"bca": ["bca_undefined", "bca_at_bound"], "studentized": ["studentized_undefined"]}
        warn_or_raise([limits], ["constant_statistic", "limit_extreme", *own.get(method, [])])
        return Interval(limits.low, limits.high)


class _Limits(NamedTuple):
    low: Tree
    high: Tree
    standard_error: Tree
    at_bound: Tree
    extreme: Tree  # A limit lies beyond all replicates but one.


@partial(on_host, static_argnums=0)
def _limits(method: str, level: Any, distribution: Tree, estimate: Tree, error: Tree, *extra: Tree) -> _Limits:
    """`extra` begins with BCa's acceleration, or is the standard errors of the estimate and of each replicate."""
    xp = namespace(level)
    tail = (1 - level) / 2
    z = -special(level).ndtri(tail)

    def of(values: jax.Array, estimate: jax.Array, error: jax.Array, a: jax.Array, own: jax.Array) -> _Limits:
        at_bound = xp.zeros_like(error, bool)
        if method == "normal":
            return _Limits(estimate - z * error, estimate + z * error, error, at_bound, at_bound)
        values = xp.where(xp.isfinite(values), values, np.nan)
        levels = [tail, 1 - tail]
        if method == "bca":
            bias, at_bound = _bca.bias(values, estimate, error)
            levels = [_bca.adjusted(side, bias, xp.where(at_bound, 0, a)) for side in (-z, z)]
        elif method == "studentized":  # As the basic interval, once each replicate has the estimate's spread.
            gaps = values - estimate
            largest = np.finfo(values.dtype).max / 4
            values = estimate + xp.where(own > 0, ratio(gaps * a, own, 0), xp.sign(gaps) * largest)
        ordered = xp.sort(values, axis=0)
        last = xp.sum(~xp.isnan(values), axis=0, dtype=values.dtype) - 1
        low, high = (xp.where(xp.isnan(error), np.nan, quantile(ordered, s)) for s in levels)
        low, high = (2 * estimate - high, 2 * estimate - low) if method in ("basic", "studentized") else (low, high)
        if method == "studentized":
            low, high = (xp.where(abs(limit) > 1e-9 * largest, limit * np.inf, limit) for limit in (low, high))
        return _Limits(low, high, error, at_bound, (xp.minimum(levels[0], 1 - levels[1]) * last < 1) & (error > 0))

    return leafwise(of, distribution, estimate, error, *extra)


@on_host
def _band(level: Any, distribution: Tree, estimate: Tree, error: Tree) -> Interval:
    def standardised(values: jax.Array, estimate: jax.Array, error: jax.Array) -> jax.Array:
        return ratio(values - estimate, error).reshape(len(values), -1)

    deviations = jax.tree.leaves(jax.tree.map(standardised, distribution, estimate, error))
    z = simultaneous_z(namespace(level).concatenate(deviations, axis=1), level)
    return leafwise(lambda estimate, error: Interval(estimate - z * error, estimate + z * error), estimate, error)


@deferred
def _prepare(key: jax.Array, statistic: Statistic, plan: Plan) -> tuple[Statistic, Splitter, jax.Array | None, Tree]:
    splitter = Splitter.of(plan, keys(key)[0], statistic.n)
    statistic = statistic.prepared(plan)
    return statistic, splitter, statistic.members(splitter.units.position), statistic.whole()


def _replicate(statistic: Statistic, splitter: Splitter, members: jax.Array | None, b: jax.Array) -> Output:
    values = statistic.resampled(splitter, members, b)
    return Output(sums=not_finite(values).astype(jnp.int32), kept=values)


def _moments(drop: Flag, estimate: Tree, tally: Tally) -> tuple[Tree, Tree, Tree]:
    """The bias, the standard error, and the Monte-Carlo error of the latter."""
    xp = namespace(tally.used)

    def of(values: jax.Array, estimate: jax.Array) -> tuple[jax.Array, ...]:
        values = xp.moveaxis(values, 0, -1)
        present = xp.isfinite(values)
        # Shifted and scaled, so that equal values give exactly 0 and fourth powers stay in range.
        least = stop_gradient(xp.min(xp.where(present, values, np.inf), axis=-1))
        gaps = xp.where(present, values - least[..., None], 0)
        scale = stop_gradient(gaps.max(axis=-1))
        gaps = ratio(gaps, scale[..., None], 0)
        mean = weighted_mean(gaps, present)
        spread = deviation(gaps, present)
        count = count_true(present)
        error = ratio(deviation((gaps - mean[..., None]) ** 2, present), 2 * spread * safe_sqrt(count * 1.0), 0)
        intact = xp.where(drop | (count >= tally.used), 1, np.nan)
        return tuple(intact * v for v in (least - estimate + scale * mean, scale * spread, scale * error))

    return jax.tree.transpose(jax.tree.structure(estimate), None, jax.tree.map(of, tally.kept, estimate))


def _errors(drop: Flag, estimate: Tree, tally: Tally) -> Tree:
    return _moments(drop, estimate, tally)[2]


@on_host
def _summary(drop: Flag, estimate: Tree, tally: Tally) -> tuple[Tree, ...]:
    return estimate, *_moments(drop, estimate, tally), tally.kept, tally.used, tally.sums.astype(np.int32)


def _check_host_uses_weight(fn: Callable[..., Tree], statistic: Statistic, estimate: Tree) -> None:
    """For NumPy code whose replicates all agree. Ties can do that too, but then weights of NaN change the value."""
    try:
        with np.errstate(all="ignore"):
            values = fn(*jax.tree.map(np.copy, widened(statistic.arguments(np.full(statistic.n, np.nan)))))
    except (ValueError, IndexError, ArithmeticError):
        return
    varies = any(np.any(leaf != leaf[0]) for leaf in jax.tree.leaves(statistic.data))
    if varies and np.allclose(entries(values), entries(estimate), atol=0):
        raise ValueError(
            "statistic ignores weight, so every replicate is the same. For a function of the drawn rows, "
            "statistic(data), pass weighted=False."
        )


@public
def bootstrap(
    key: Key,
    statistic: Callable[..., Tree],
    data: Tree,
    *,
    plan: Plan = plans.Bootstrap(9999),
    weighted: bool = True,
    on_failure: OnFailure = "nan",
    tolerance: ArrayLike | None = None,
    run: Run = Run(),
    paired: bool = True,
    host: bool = False,
) -> BootstrapStatistic:
    """How a statistic varies from sample to sample: its bias, standard error and intervals.

    Args:
        key: a JAX key, or an integer seed.
        statistic: `statistic(data, weight)`, where `weight` `(n,)` counts how often each row was drawn. It gives a
            number, an array or a tree of them. `jaxrisk.statistics` has the common ones.
        data: an array or frame with `n` rows, or a tree of them, such as `(x, y)`, whose rows are paired.
        plan: a `Bootstrap`, `Bayesian` or `Poisson` (with strata or groups), a `BlockBootstrap` or `Stationary` for a
            series, or samples of your own.
        weighted: if False, `statistic(data)` is handed the drawn rows themselves, blocks in their order.
        on_failure: a value that is not finite makes its entry's summaries "nan", or is left out ("drop").
        tolerance: stop once `monte_carlo_error` is below this.
        run: the batch size, devices, progress bar, checkpoint and workers.
        paired: if False, the members of the tuple `data` are independent samples of any lengths. Each is drawn from by
            itself, and `weight` is a tuple too.
        host: the statistic takes NumPy arrays, and runs in Python for each replicate.

    Returns:
        A `BootstrapStatistic`, with `.estimate`, `.bias`, `.standard_error` and `.interval(level, method)`.

    References:
        - Efron (1979), "Bootstrap methods: another look at the jackknife".
        - Efron (1987), "Better bootstrap confidence intervals".

    >>> from jaxrisk import statistics
    >>> result = bootstrap(jax.random.key(0), statistics.mean, [2.0, 4.0, 4.0, 6.0])
    >>> float(result.estimate), round(float(result.standard_error), 1)
    (4.0, 0.7)
    """
    if isinstance(plan, plans.Explicit) and not weighted:  # Deleting its groups would leave samples of several sizes.
        plan = replace(plan, groups=None)
    for name, flag in {"paired": paired, "host": host}.items():
        one_of(flag, name, (False, True))
    checked, plan = checked_statistic(statistic, data, plan, weighted, paired, host)
    key = random_key(key)
    drop = drops_failures(on_failure)
    check_tolerance(tolerance, plan)
    job = {"statistic": (checked.fn, checked.width), "data": checked.data, "plan": plan._uncounted()}
    with running(run, "bootstrap", key=key, **job) as opened:
        checked, splitter, members, estimate = _prepare(key, checked, plan._uncounted())
        until = Until.of(Partial(_errors, drop, estimate), tolerance)
        tally = replicate(Partial(_replicate, checked, splitter, members), plan._count(checked.n), opened, until=until)
    result = BootstrapStatistic(
        *_summary(drop, estimate, tally),
        awaited(checked),
        plan,
        run,
        jax.random.key_data(key),
        jax.random.key_impl(key),
    )  # type: ignore[call-arg]
    if host and weighted and not is_traced(result) and not entries(result.standard_error).any():
        _check_host_uses_weight(statistic, result._statistic, result.estimate)
        warn_or_raise([result], ["constant_statistic"])
    warn_or_raise([result], ["estimate_failed", "statistic_failed"])
    warn_of_precision([result], tolerance)
    return result
