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
from jax.scipy.special import ndtr, ndtri
from scipy import stats

import jaxrisk
from jaxrisk import learners, losses, plans

Z = stats.norm.ppf(0.975)
METHODS = ("repeated_cv", "corrected_t", "conservative_z", "nested_cv")
PATIENT = np.arange(240) // 8
LOGISTIC = learners.logistic()


class Setting(NamedTuple):
    learner: Any
    loss: Any
    draw: Callable  # From a key to (x, y).
    risk: Callable  # From a fitted model to its true risk.
    groups: Any = None
    methods: tuple[str, ...] = METHODS


def regression(key):
    """100 rows of 20 standard normal features, each with coefficient 0.2, and noise of variance 1."""
    z = jax.random.normal(key, (100, 21))
    return z[:, 1:], 0.2 * z[:, 1:].sum(axis=1) + z[:, 0]


def grouped(key):
    """30 patients of 8 rows. 80% of the variance of the 10 features, and of the noise, lies between patients."""
    z = jax.random.normal(key, (270, 11))
    z = 0.8**0.5 * z[240:][PATIENT] + 0.2**0.5 * z[:240]
    return z[:, 1:], 0.2 * z[:, 1:].sum(axis=1) + z[:, 0]


def lognormal(key):
    return (jnp.exp(jax.random.normal(key, (100,))) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))


def student(key):
    return jax.random.t(key, 5, (100,)) * np.sqrt(3 / 5)


def heavy(noise, key):
    """100 rows of 5 such features, with other noise of mean 0 and variance 1."""
    x_key, noise_key = jax.random.split(key)
    x = jax.random.normal(x_key, (100, 5))
    return x, 0.2 * x.sum(axis=1) + noise(noise_key)


def squared_risk(model):
    return 1 + jnp.sum((model.coef - 0.2) ** 2) + model.intercept**2


def r2(model):
    """Of `regression`, whose targets have a variance of 1.8."""
    return 1 - squared_risk(model) / 1.8


class Classes(NamedTuple):
    """Two classes, normal in each feature with variance 1 and with means `gap` apart."""

    rows: int
    features: int
    gap: float
    positive: float  # The chance of the second class.

    def draw(self, key):
        z = jax.random.normal(key, (self.rows, self.features + 1))
        y = (z[:, 0] > stats.norm.isf(self.positive)).astype(int)
        return z[:, 1:] + self.gap * (y[:, None] - 0.5), y

    def _margins(self, model):
        """The mean margin of each class, in standard deviations."""
        coef, intercept = (part[..., 1] - part[..., 0] for part in (model.coef, model.intercept))
        return (intercept + jnp.array([-0.5, 0.5]) * self.gap * coef.sum()) / jnp.linalg.norm(coef)

    def error(self, model):
        negative, positive = self._margins(model)
        return (1 - self.positive) * ndtr(negative) + self.positive * ndtr(-positive)

    def auc(self, model):
        return ndtr(jnp.diff(self._margins(model))[0] / 2**0.5)

    def average_precision(self, model):
        """The precision at each of 1,000 even steps of the recall."""
        recall = (jnp.arange(1000) + 0.5) / 1000
        false_alarms = ndtr(ndtri(recall) - jnp.diff(self._margins(model))[0])
        return jnp.mean(self.positive * recall / (self.positive * recall + (1 - self.positive) * false_alarms))

    def slope(self, model):
        """The true log odds are linear in the model's, since those are normal in each class with one variance."""
        coef = model.coef[..., 1] - model.coef[..., 0]
        return self.gap * coef.sum() / jnp.sum(coef**2)


EVEN = Classes(100, 10, 0.5, 0.5)
RARE = Classes(200, 3, 0.9, 0.03)
FEW = Classes(200, 5, 0.5, 0.2)
NOISE = Classes(100, 10, 0.0, 0.5)
LEAST_SQUARES = learners.ridge(0.0)
SETTINGS = {
    "regression": Setting(LEAST_SQUARES, losses.squared, regression, squared_risk),
    "grouped": Setting(LEAST_SQUARES, losses.squared, grouped, squared_risk, PATIENT),
    "t₅ noise": Setting(LEAST_SQUARES, losses.squared, partial(heavy, student), squared_risk),
    "lognormal noise": Setting(LEAST_SQUARES, losses.squared, partial(heavy, lognormal), squared_risk),
    "classification": Setting(LOGISTIC, losses.zero_one, EVEN.draw, EVEN.error),
    "rare events": Setting(LOGISTIC, losses.zero_one, RARE.draw, RARE.error),
    "AUC": Setting(LOGISTIC, losses.auc, EVEN.draw, EVEN.auc, methods=METHODS[:3]),
    "AUC, rare events": Setting(LOGISTIC, losses.auc, RARE.draw, RARE.auc, methods=METHODS[:3]),
    "AUC, no signal": Setting(LOGISTIC, losses.auc, NOISE.draw, NOISE.auc, methods=METHODS[:2]),
    "R²": Setting(LEAST_SQUARES, losses.r2, regression, r2, methods=METHODS[:2]),
    "average precision": Setting(
        LOGISTIC, losses.average_precision, FEW.draw, FEW.average_precision, None, METHODS[:2]
    ),
    "slope": Setting(LOGISTIC, losses.calibration_slope, EVEN.draw, EVEN.slope, methods=METHODS[:2]),
}


def experiment(key, setting, methods):
    """One data set: the true risks of training on all of it and on 90%, and each interval's limits."""
    data_key, fresh_key, key = jax.random.split(key, 3)
    (x, y), (learner, loss, _, risk, groups, _) = setting.draw(data_key), setting
    n, intervals = len(y), OrderedDict()  # JAX would sort the keys of a plain dict.
    weights = jnp.stack([jnp.ones(n), jnp.arange(n) < 0.9 * n])
    models = jax.lax.map(lambda weight: jaxrisk.fit(key, learner, x, y, weight), weights)

    model = jax.tree.map(lambda leaf: leaf[0], models)
    intervals["evaluate"] = jaxrisk.evaluate(
        learner, model, *setting.draw(fresh_key), loss=loss, groups=groups
    ).interval()
    if not isinstance(loss, losses.Score):
        folds = jaxrisk.cross_validate(key, learner, x, y, loss=loss, plan=plans.KFold(10, groups=groups))
        margin = Z * folds.per_row.std(ddof=1) / n**0.5
        intervals["naive"] = folds.risk - margin, folds.risk + margin
    runs = {method: (method, groups) for method in methods if method in setting.methods}
    if groups is not None:
        runs[f"{methods[0]}, groups ignored"] = methods[0], None
    for name, (method, ids) in runs.items():
        result = jaxrisk.risk_interval(key, learner, x, y, loss=loss, method=method, groups=ids)
        intervals[name] = result.low, result.high
    return jax.vmap(risk)(models), intervals


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    keys, results = jax.random.split(jax.random.key(options.seed), options.datasets), {}
    print("| data | interval | covers this model's risk | covers the average risk | median width | no interval |")
    print("|---|---|---|---|---|---|")
    for name in options.settings:
        # Not vmap: the library sizes its batches for one data set at a time.
        simulate = partial(jax.lax.map, partial(experiment, setting=SETTINGS[name], methods=options.methods))
        truths, intervals = jax.device_get(jax.jit(simulate)(keys))
        own, average = truths[:, 0], np.nanmean(truths[:, 1])
        for method, (low, high) in intervals.items():
            given = np.isfinite(high - low) & np.isfinite(own)  # The others warn, outside jit.
            covers = [np.mean((low <= truth) & (truth <= high), where=given) for truth in (own, average)]
            row = results[name, method] = *covers, np.median((high - low)[given]), 1 - given.mean()
            print(f"| {name} | {method} | {row[0]:.1%} | {row[1]:.1%} | {row[2]:.3f} | {row[3]:.1%} |", flush=True)
        print(f"| {name} | mean true risk | {np.nanmean(own):.3f} | {average:.3f} | | |", flush=True)
    return results


if __name__ == "__main__":
    main()
