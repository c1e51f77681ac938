"""Scoring one replicate, and what results say about their replicates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._inputs.labels import Labels
from jaxrisk._inputs.options import hyperparameter
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import count, ratio, weighted_mean
from jaxrisk._pytree import Tree, by_row, is_traced, pytree, replace
from jaxrisk._warnings import warn
from jaxrisk.engine._until import Until
from jaxrisk.estimators._problem import Problem
from jaxrisk.learners._base import Fit
from jaxrisk.learners._model import with_labels
from jaxrisk.learners._own import check_stackable
from jaxrisk.losses._loss import Loss, Measure
from jaxrisk.plans._plan import Plan, Split


@pytree
class Replicates:
    """One mean loss (or score) for each replicate, NaN where there is none, and what its fit reported."""

    train: jax.Array
    test: jax.Array
    full: jax.Array | None  # On all rows; for the bootstrap only.
    info: dict[str, jax.Array]


class Means(NamedTuple):
    train: jax.Array
    test: jax.Array
    full: jax.Array | None
    failed: jax.Array


class RowSums(NamedTuple):
    """For each row: its test weight times its loss, and its test weight."""

    loss: jax.Array
    times: jax.Array


def _finite_rows(prediction: Tree) -> jax.Array:
    leaves = jax.tree.leaves(prediction)
    return jnp.stack([jnp.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in leaves]).all(axis=0)


def masses(split: Split, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The total weight of the training rows, and of the test rows."""
    return dot(split.train, weight), dot(split.test, weight)


def scored(problem: Problem, measure: Measure, prediction: Tree, split: Split, full: bool) -> tuple[Means, Any]:
    """A replicate's means and, for a loss, its `RowSums`."""
    y, weight = problem.sample.y, problem.test_weight
    if isinstance(measure, Loss):
        values = measure(prediction, y)
        matters = weight > 0 if full else (split.train + split.test) * weight > 0
        values = jnp.where(matters | jnp.isfinite(values), values, 0)
        sums = [dot(split.train * values, weight), dot(split.test * values, weight)] + [dot(values, weight)] * full
        failed = ~jnp.isfinite(sum(sums))
        means = list(map(ratio, sums, [*masses(split, weight), weight.sum()]))
        times = split.test * ~failed if problem.drop else split.test
        rows = RowSums(jnp.where(times > 0, values, 0) * times, times)
    else:
        parts = [split.train * weight, split.test * weight] + [weight] * full
        means = [jnp.where(part.any(), measure(prediction, y, part), jnp.nan) for part in parts]
        failed = jnp.any(~_finite_rows(prediction) & (sum(parts) > 0)) | jnp.isinf(jnp.stack(means)).any()
        rows = None
    return Means(means[0], means[1], means[2] if full else None, failed), rows


def extras(problem: Problem, fitted: Fit, split: Split) -> tuple[Any, Any]:
    """What `keep` asks for: the terms of the held-out predictions' mean, and the model."""
    predictions = None
    if "predictions" in problem.keep:
        times = split.test * _finite_rows(fitted.prediction) if problem.drop else split.test
        terms = jax.tree.map(lambda p: jnp.where(by_row(times, p) > 0, p, 0) * by_row(times, p), fitted.prediction)
        predictions = terms, times
    return predictions, check_stackable(fitted.model) if "models" in problem.keep else None


def mean_predictions(sums: Any) -> Tree:
    return None if sums is None else jax.tree.map(lambda total: ratio(total, by_row(sums[1], total)), sums[0])


def mean_over_replicates(values: jax.Array, failed: jax.Array, drop: bool, mass: Any = 1) -> jax.Array:
    """Skips replicates without a value. A failed one makes it NaN, unless failures are dropped."""
    return unless_failed(weighted_mean(values, jnp.where(has_value(values, failed), mass, 0)), failed, drop)


def has_value(values: jax.Array, failed: jax.Array) -> jax.Array:
    return ~jnp.isnan(values) & ~failed


def unless_failed(value: jax.Array, failed: jax.Array, drop: bool) -> jax.Array:
    # A product, so that the gradient is NaN too.
    return value if drop else value * jnp.where(count(failed) > 0, jnp.nan, 1)


def until(error: Any, tolerance: Any, plan: Plan | None = None) -> Until | None:
    """The stopping rule for `tolerance=`."""
    if tolerance is None:
        return None
    if plan is not None and not plan._independent:
        raise ValueError(
            f"tolerance needs independent replicates: MonteCarlo or a bootstrap, not {type(plan).__name__}."
        )
    return Until(error, hyperparameter(tolerance, "tolerance", positive=True))


def troubles(result: Any) -> list[str]:
    """What went wrong among a concrete result's replicates, a sentence each."""
    used, info = int(result.used), result.replicates.info
    counts = {
        "gave a loss that is not finite. Look for too few training rows, a learning rate too high, or labels "
        'outside 0..classes-1; on_failure="drop" leaves them out.': result.failed,
        "were skipped: the score is undefined on their rows (one class?). Use strata= or larger test sets.": (
            result.undefined
        ),
        "did not converge. Standardise the features, or use a stronger penalty.": np.sum(
            ~np.asarray(info.get("converged", [True]))[:used]
        ),
        "chose among candidates of which some had no finite risk.": np.count_nonzero(info.get("failed_candidates", 0)),
        "diverged in training. Lower the learning rate.": np.sum(np.asarray(info.get("diverged", False))),
    }
    return [f"{int(number)} of {used} replicates {text}" for text, number in counts.items() if number]


def delivered(results: tuple[Any, ...], labels: Labels | None, tolerance: Any = None) -> list[Any]:
    """Results as the user gets them: models with their labels and, outside a trace, trouble warned of."""
    if not is_traced(results):
        for result in results:
            if int(result.undefined) and np.isnan(np.asarray(result.replicates.test)).all():
                raise ValueError(
                    "The score is undefined on every test set: each holds one row, or one class. "
                    "Use fewer folds or strata=, or a loss for each row."
                )
        messages = [message for result in results for message in troubles(result)]
        if any(not int(r.failed) and np.isnan(np.asarray(r.replicates.test)).all() for r in results):
            messages.append("No replicate has a test row of positive weight, so there is no estimate. Check the plan.")
        if tolerance is not None and not all(0 < float(r.monte_carlo_error) < tolerance for r in results):
            messages.append(f"The plan's {int(results[0].used)} replicates did not reach tolerance={tolerance}.")
        for message in dict.fromkeys(messages):
            warn(message)
    return [
        replace(r, **{name: with_labels(vars(r)[name], labels) for name in ("model", "models") if name in vars(r)})
        for r in results
    ]
