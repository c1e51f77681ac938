"""Information criteria: selection from one fit of each candidate."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._diagnostics import HEALTHY, flag, troubles, warn_or_raise
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, Tree, is_traced, pytree, static
from jaxrisk._report import Columns, Report
from jaxrisk.data import _arrays
from jaxrisk.data._options import Key, random_key
from jaxrisk.engine._run import Run, running
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._boundary import checked_sample
from jaxrisk.learners._protocol import Fit, likelihood, plain_fit
from jaxrisk.learners._sample import Sample
from jaxrisk.losses import squared, zero_one
from jaxrisk.selection._candidates import Candidates, Names, by_name


def _column(name: str, doc: str) -> Any:
    def read(self: "InformationCriteria") -> OrderedDict[Any, Any] | None:
        return by_name(self._names, self._columns[name]) if name in self._columns else None

    return property(read, doc=doc)


@pytree
class InformationCriteria(Report):
    """The result of `information_criteria`. Each field is a dict by name, and lower criteria are better."""

    _columns: dict[str, jax.Array]
    _flags: dict[str, jax.Array]
    _names: Names = static()

    _title = "Information criteria"
    _shown = ("log_likelihood", "parameters", "aic", "aicc", "bic", "mdl", "custom", "weights")
    _checks = (*troubles("criteria"), "no_likelihood")

    log_likelihood = _column("log_likelihood", "Of the fit on all rows.")
    parameters = _column("parameters", "k: effective degrees of freedom, with intercepts and fitted variances.")
    aic = _column("aic", "2 k − 2 log_likelihood.")
    aicc = _column("aicc", "aic + 2 k (k + 1) / (n − k − 1); infinite from k = n − 1.")
    bic = _column("bic", "k ln n − 2 log_likelihood.")
    mdl = _column("mdl", "The two-part description length in nats: half of bic.")
    custom = _column("custom", "penalty(k, n) − 2 log_likelihood; None without a penalty.")
    weights = _column("weights", "Akaike weights: exp(−aic / 2), scaled to sum to 1. `averaged` takes them.")
    vc_bound = _column(
        "vc_bound",
        "Vapnik's bound on the squared loss of a regression, or at 95% on the error rate of two classes; else NaN.",
    )

    def _table(self) -> Columns:
        columns = {name: list(getattr(self, name).values()) for name in self._shown if name in self._columns}
        return {"candidate": list(map(str, self._names)), **columns}


def _vc_bound(learner: BaseLearner, fit: Fit, sample: Sample, parameters: jax.Array) -> jax.Array:
    """From Hastie, Tibshirani and Friedman (2009), section 7.9, with the effective parameters for the dimension."""
    n = sample.weight.sum()
    target = learner._target
    if target.classes == 2:
        error = weighted_mean(zero_one(fit.prediction, sample.y), sample.weight)
        room = 4 * (parameters * (jnp.log(2 * n / parameters) + 1) - jnp.log(0.05 / 4)) / n
        return error + room / 2 * (1 + jnp.sqrt(1 + 4 * error / room))
    if target.classes or target.outcome:
        return jnp.nan * n
    share = (parameters / _arrays.columns(sample.y).shape[1] - 1) / n  # The variance is no part of the function.
    left = 1 - jnp.sqrt(share - share * jnp.log(share) + jnp.log(n) / (2 * n))
    return ratio(
        weighted_mean(squared(fit.prediction, sample.y), sample.weight),
        jnp.where(share < 1, jnp.maximum(left, 0), 0),
        jnp.inf,
    )


class _Counts(NamedTuple):
    """What the rows count, since a likelihood is of observations that can be counted."""

    are_rates: jax.Array  # `y` is Poisson counts over exposures, and those are the weights.
    observations: jax.Array  # NaN if the weights count nothing.


def _are_whole(values: jax.Array) -> jax.Array:
    xp = namespace(values)
    return xp.all(abs(values - xp.round(values)) <= 4 * np.finfo(values.dtype).eps * abs(values))


@partial(on_host, static_argnums=(0, 1))
def _counts(of_counts: bool, are_poisson: bool, y: Tree, weight: jax.Array) -> _Counts:
    """Whether any candidate is a model `of_counts`, and all are plain Poisson regressions."""
    xp = namespace(weight)
    copies = xp.where(_are_whole(weight), weight.sum(), np.nan)
    if not of_counts:
        return _Counts(xp.asarray(False), copies)
    y = xp.where(weight > 0, y.astype(weight.dtype).reshape(len(weight)), 0)
    are_rates = ~_are_whole(y) & _are_whole(y * weight) & are_poisson
    rows = xp.sum(weight > 0, dtype=weight.dtype)
    return _Counts(are_rates, xp.where(are_rates, rows, xp.where(_are_whole(y), copies, np.nan)))


def _checked_counts(learners: list[BaseLearner], sample: Sample) -> _Counts:
    of_counts = any(learner._target.outcome == "counts" for learner in learners)
    are_poisson = all(getattr(learner._last, "family", None) == "poisson" for learner in learners)
    counts = _counts(of_counts, are_poisson, sample.y, sample.weight)
    if is_traced(counts) or np.isfinite(counts.observations):
        return counts
    if of_counts:
        raise ValueError(
            "A Poisson likelihood needs whole counts, as does a negative binomial one. Pass counts as y, with whole "
            "weights for how often a row occurs and any exposure as glm(exposure=). Or compare with select."
        )
    raise ValueError(
        "weight must be whole numbers that count how often each row occurs, or the criteria would change with its "
        "unit. For other weights, compare the candidates with select."
    )


def _likelihood_of_rates(fit: Fit, sample: Sample) -> jax.Array:
    """That of the counts behind them, as with an offset of the exposure's logarithm."""
    exposure = sample.weight
    counts = jnp.round(sample.y * exposure)
    expected = fit.prediction * exposure
    return weighted_sum(xlogy(counts, expected) - expected - gammaln(counts + 1), exposure > 0)


@compiled
def _fitted(key: jax.Array, sample: Sample, counts: _Counts, learner: BaseLearner) -> Tree:
    fit = plain_fit(learner, key, sample)
    value, parameters = likelihood(learner, fit, sample)
    if learner._target.outcome == "counts":
        value = jnp.where(counts.are_rates, _likelihood_of_rates(fit, sample), value)
    value = jnp.where(jnp.isnan(counts.observations), jnp.nan, value)  # Under a trace nothing can be refused.
    flags = {name: jnp.asarray(flag(fit.info, name)) for name in HEALTHY}
    return value, jnp.asarray(parameters, float), _vc_bound(learner, fit, sample, parameters), flags


def _assess(key: jax.Array, sample: Sample, counts: _Counts, learner: BaseLearner, state: None, run: Run) -> Tree:
    return _fitted(key, sample, counts, learner)


@compiled
def _criteria(candidates: Candidates, parts: list[Tree], n: jax.Array) -> tuple[dict, dict]:
    log_likelihood, k, bound, flags = candidates.joined(parts)
    aic = 2 * k - 2 * log_likelihood
    bic = k * jnp.log(n) - 2 * log_likelihood
    # A trace is whole only to rounding, and k = n - 1 must not come out as merely large.
    room = n - k - 1 > 1e-5 * k
    aicc = jnp.where(room, aic + 2 * k * (k + 1) / jnp.where(room, n - k - 1, 1), jnp.inf)
    weights = jax.nn.softmax(jnp.where(jnp.isfinite(aic), -aic / 2, -jnp.inf))
    values = {"log_likelihood": log_likelihood, "parameters": k, "aic": aic, "aicc": aicc, "bic": bic, "mdl": bic / 2}
    return values | {"weights": weights, "vc_bound": bound}, flags


@public
def information_criteria(
    key: Key,
    candidates: Mapping[Any, BaseLearner],
    x: Tree,
    y: Tree,
    *,
    penalty: Callable[[jax.Array, Number], Number] | None = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
) -> InformationCriteria:
    """AIC, AICc, BIC, MDL and Akaike weights, from one fit of each candidate.

    The parameters `k` are the effective degrees of freedom, with the intercept and, for regression, the fitted
    variance.

    Args:
        key: a JAX key, or an integer seed.
        candidates: a dict of name to `ridge`, `lasso`, `elastic_net`, `logistic`, `glm` or `cox`, alone or after steps
            that do not learn from `y`.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row.
        penalty: `penalty(k, n)` adds the criterion `.custom`, in which it stands where AIC has `2 * k`.
        weight: how often each row occurs, since a likelihood needs counts. `n` is then its sum. If `y` is rates and
            all candidates are Poisson, it is the exposure: the likelihood is that of the counts, and `n` is the rows.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `InformationCriteria`, in which each criterion is a dict by name.

    References:
        - Akaike (1974), "A new look at the statistical model identification".
        - Schwarz (1978), "Estimating the dimension of a model".
        - Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", chapter 7.

    >>> from jaxrisk import learners
    >>> x = jnp.arange(20.0)
    >>> result = information_criteria(jax.random.key(0), {"line": learners.ridge(0.0)}, x, jnp.sin(x))
    >>> round(float(result.parameters["line"]), 3)
    3.0
    """
    if penalty is not None and not callable(penalty):
        raise ValueError(f"penalty must be a function such as lambda k, n: 3 * k, but it is {penalty!r}.")
    stacked, names = Candidates.of(candidates)
    sample = checked_sample(stacked.kinds, x, y, weight)[0]
    counts = _checked_counts(stacked.kinds, sample)
    with running(run, "information_criteria", key=key, candidates=stacked, data=sample) as run:
        parts = stacked.each(Partial(_assess, random_key(key), sample, counts), run)
    columns, flags = _criteria(stacked, parts, counts.observations)
    if penalty is not None:
        k = columns["parameters"]
        charge = jnp.asarray(penalty(k, len(sample.weight) if weight is None else counts.observations))
        if charge.shape not in ((), k.shape):
            raise ValueError(f"penalty must give one number for each k, shape {k.shape}, but gave {charge.shape}.")
        columns["custom"] = charge - 2 * columns["log_likelihood"]
    result = InformationCriteria(columns, flags, names)
    warn_or_raise([result], result._checks)
    return result
