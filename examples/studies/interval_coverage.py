"""Do the intervals cover? Coverage and width at a nominal 95%, on data whose true risk has a closed form.

python examples/studies/interval_coverage.py
"""

import argparse
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from scipy import stats

import jaxrisk
from jaxrisk import learners, losses, plans

Z = stats.norm.ppf(0.975)
METHODS = ("corrected_t", "conservative_z", "nested_cv")
PATIENT = np.arange(240) // 8


class Setting(NamedTuple):
    learner: Any
    loss: Any
    draw: Callable  # From a key to (x, y).
    risk: Callable  # From a fitted model to its true risk.
    groups: Any = None


def regression(key):
    """100 rows of 20 standard normal features, each with coefficient 0.2, and noise of variance 1."""
    z = jax.random.normal(key, (100, 21))
    return z[:, 1:], 0.2 * z[:, 1:].sum(axis=1) + z[:, 0]


def grouped(key):
    """30 patients of 8 rows. 80% of the variance of the 10 features, and of the noise, lies between patients."""
    z = jax.random.normal(key, (270, 11))
    z = 0.8**0.5 * z[240:][PATIENT] + 0.2**0.5 * z[:240]
    return z[:, 1:], 0.2 * z[:, 1:].sum(axis=1) + z[:, 0]


def squared_risk(model):
    return 1 + jnp.sum((model.coef - 0.2) ** 2) + model.intercept**2


def classification(key):
    """100 rows of two equally likely classes, normal in 10 features with means -0.25 and 0.25."""
    z = jax.random.normal(key, (100, 11))
    y = (z[:, 0] > 0).astype(int)
    return z[:, 1:] + 0.5 * y[:, None] - 0.25, y


def zero_one_risk(model):
    # The margin is linear, so its values at the origin and at the unit vectors give its coefficients.
    scores = SETTINGS["classification"].learner.predict(model, jnp.eye(11, 10, k=-1))
    margin = scores[:, 1] - scores[:, 0]
    intercept, coef = margin[0], margin[1:] - margin[0]
    return jnp.mean(ndtr((jnp.array([intercept, -intercept]) - 0.25 * coef.sum()) / jnp.linalg.norm(coef)))


SETTINGS = {
    "regression": Setting(learners.ridge(0.0), losses.squared, regression, squared_risk),
    "classification": Setting(learners.logistic(), losses.zero_one, classification, zero_one_risk),
    "grouped": Setting(learners.ridge(0.0), losses.squared, grouped, squared_risk, PATIENT),
}


def experiment(key, setting, methods):
    """One data set: the true risks of training on all of it and on 90%, and each interval's limits."""
    data_key, key = jax.random.split(key)
    (x, y), (learner, loss, _, risk, groups) = setting.draw(data_key), setting
    n, intervals = len(y), {}

    folds = jaxrisk.cross_validate(key, learner, x, y, loss=loss, plan=plans.KFold(10, groups=groups))
    intervals["naive: 10-fold row losses, s/√n"] = folds.risk, Z * folds.per_row.std(ddof=1) / n**0.5
    splits = jaxrisk.cross_validate(key, learner, x, y, loss=loss, plan=plans.MonteCarlo(25, groups=groups))
    intervals["naive: 25 random splits, s/√25"] = splits.risk, stats.t.ppf(0.975, 24) * splits.std / 5
    runs = {method: (method, groups) for method in methods}
    if groups is not None:
        runs[f"{methods[-1]}, groups ignored"] = methods[-1], None
    for name, (method, ids) in runs.items():
        result = jaxrisk.risk_interval(key, learner, x, y, loss=loss, method=method, groups=ids)
        intervals[name] = result.estimate, result.high - result.estimate

    weights = jnp.stack([jnp.ones(n), jnp.arange(n) < 0.9 * n])
    truths = jax.lax.map(lambda weight: risk(jaxrisk.fit(key, learner, x, y, weight)), weights)
    return truths, OrderedDict(intervals)  # JAX would sort the keys of a plain dict.


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args(argv)

    keys, results = jax.random.split(jax.random.key(0), options.datasets), {}
    print("| data | interval | covers this model's risk | covers the average risk | mean width |")
    print("|---|---|---|---|---|")
    for name in options.settings:
        # Not vmap: the library sizes its batches for one data set at a time.
        simulate = partial(jax.lax.map, partial(experiment, setting=SETTINGS[name], methods=options.methods))
        truths, intervals = jax.device_get(jax.jit(simulate)(keys))
        own, average = truths[:, 0], truths[:, 1].mean()
        for method, (centre, margin) in intervals.items():
            row = np.mean(abs(centre - own) <= margin), np.mean(abs(centre - average) <= margin), 2 * margin.mean()
            print(f"| {name} | {method} | {row[0]:.1%} | {row[1]:.1%} | {row[2]:.3f} |", flush=True)
            results[name, method] = row
        print(f"| {name} | mean true risk | {own.mean():.3f} | {average:.3f} | |", flush=True)
    return results


if __name__ == "__main__":
    main()
