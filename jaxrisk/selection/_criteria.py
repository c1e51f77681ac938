"""Information criteria: selection from one fit of each candidate."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._inputs.options import random_key
from jaxrisk._numerics.compiling import compiled
from jaxrisk._pytree import Tree, is_traced, pytree, static
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._run import Run
from jaxrisk.learners._base import BaseLearner, Sample, checked_sample
from jaxrisk.selection._candidates import Candidates, Names, by_name


def _column(name: str, doc: str) -> Any:
    def read(self: "InformationCriteria") -> OrderedDict[Any, Any] | None:
        return by_name(self._names, self._columns[name]) if name in self._columns else None

    return property(read, doc=doc)


@pytree
class InformationCriteria(Report):
    """The result of `information_criteria`. Each field is a dict by name, and lower criteria are better."""

    _columns: dict[str, jax.Array]
    _converged: jax.Array
    _names: Names = static()

    _title = "Information criteria"
    _shown = ("log_likelihood", "parameters", "aic", "aicc", "bic", "mdl", "custom", "weights")

    log_likelihood = _column("log_likelihood", "Of the fit on all rows.")
    parameters = _column("parameters", "k: effective degrees of freedom, with intercepts and fitted variances.")
    aic = _column("aic", "2 k − 2 log_likelihood.")
    aicc = _column("aicc", "aic + 2 k (k + 1) / (n − k − 1); infinite from k = n − 1.")
    bic = _column("bic", "k ln n − 2 log_likelihood.")
    mdl = _column("mdl", "The two-part description length in nats: half of bic.")
    custom = _column("custom", "penalty(k, n) − 2 log_likelihood; None without a penalty.")
    weights = _column("weights", "Akaike weights: exp(−aic / 2), scaled to sum to 1. `averaged` takes them.")

    def _table(self) -> dict[str, list[Any]]:
        columns = {name: list(getattr(self, name).values()) for name in self._shown if name in self._columns}
        return {"candidate": list(map(str, self._names)), **columns}

    def _notes(self) -> list[str]:
        flags = {
            "did not converge. Standardise the features, or use a stronger penalty.": ~np.asarray(self._converged),
            "have no finite likelihood (a perfect fit?), and get no weight.": ~np.isfinite(self._columns["aic"]),
        }
        return [
            f"The candidates {[name for name, hit in zip(self._names, flag, strict=True) if hit]} {text}"
            for text, flag in flags.items()
            if flag.any()
        ]


@compiled
def _fitted(learner: BaseLearner, context: tuple[jax.Array, Sample], run: Run) -> tuple[jax.Array, ...]:
    key, sample = context
    fitted = learner._fit(key, sample)
    likelihood, parameters = learner._likelihood(fitted, sample)
    return likelihood, jnp.asarray(parameters, float), jnp.asarray(fitted.info.get("converged", True))


@compiled
def _criteria(candidates: Candidates, parts: list[Tree], weight: jax.Array) -> tuple[dict, jax.Array, jax.Array]:
    (likelihood, k, converged), n = candidates.joined(parts), weight.sum()
    aic, bic = 2 * k - 2 * likelihood, k * jnp.log(n) - 2 * likelihood
    # A trace is whole only to rounding, and k = n - 1 must not come out as merely large.
    room = n - k - 1 > 1e-5 * k
    aicc = jnp.where(room, aic + 2 * k * (k + 1) / jnp.where(room, n - k - 1, 1), jnp.inf)
    weights = jax.nn.softmax(jnp.where(jnp.isfinite(aic), -aic / 2, -jnp.inf))
    values = {"log_likelihood": likelihood, "parameters": k, "aic": aic, "aicc": aicc, "bic": bic, "mdl": bic / 2}
    return values | {"weights": weights}, converged, n


def information_criteria(
    key: jax.Array,
    candidates: Mapping[Any, BaseLearner],
    x: Tree,
    y: Tree,
    *,
    penalty: Callable[[Any, Any], Any] | None = None,
    weight: Any = None,
    run: Run = Run(),
) -> InformationCriteria:
    """AIC, AICc, BIC, MDL and Akaike weights of ridge, lasso or logistic candidates, as `InformationCriteria`.

    The parameters `k` are the effective degrees of freedom, with the intercept and, for regression, the fitted
    variance. `penalty(k, n)` adds the criterion `.custom`, in which it stands where AIC has `2 * k`. A
    likelihood needs counts, so here `weight` is how often each row occurs, and `n` is its sum.

    >>> from jaxrisk import learners
    >>> x = np.arange(20.0)
    >>> result = information_criteria(jax.random.key(0), {"line": learners.ridge(0.0)}, x, np.sin(x))
    >>> round(float(result.parameters["line"]), 3)
    3.0
    """
    if penalty is not None and not callable(penalty):
        raise ValueError(f"penalty must be a function such as lambda k, n: 3 * k, but it is {penalty!r}.")
    stacked, names = Candidates.of(candidates)
    sample = checked_sample(stacked.target, x, y, weight)[0]
    columns, converged, n = _criteria(stacked, stacked.each(_fitted, (random_key(key), sample), run), sample.weight)
    if penalty is not None:
        k = columns["parameters"]
        charge = jnp.asarray(penalty(k, len(sample.weight) if weight is None else n))
        if charge.shape not in ((), k.shape):
            raise ValueError(f"penalty must give one number for each k, shape {k.shape}, but gave {charge.shape}.")
        columns["custom"] = charge - 2 * columns["log_likelihood"]
    result = InformationCriteria(columns, converged, names)
    for note in [] if is_traced(result) else result._notes():
        warn(note)
    return result
