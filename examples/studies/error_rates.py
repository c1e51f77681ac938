"""How often each test rejects a true null, and each interval covers: `python error_rates.py [method ...]`."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrisk
from jaxrisk import learners, losses, plans, statistics

RIDGE, SQUARED, GROUPS = learners.ridge(), losses.squared, np.arange(120) // 4


def _columns(chosen, model, x):
    return x[:, chosen]


def on_columns(chosen, learner=RIDGE):
    return learners.pipeline(jaxrisk.Learner(lambda *_: (), Partial(_columns, np.array(chosen))), learner)


def rows(rng, coef, n=120, memory=0.0, grouped=False, classes=False):
    """Features and noise follow their last value by `memory`. If `grouped`, most of each is common to four rows."""
    z = rng.normal(size=(n, 1 + len(coef)))
    for row in range(1, n) if memory else ():
        z[row] = memory * z[row - 1] + (1 - memory**2) ** 0.5 * z[row]
    if grouped:
        z = 0.9 * rng.normal(size=z.shape)[np.arange(n) // 4] + 0.4 * z
    y = z[:, 1:] @ coef + z[:, 0]
    return z[:, 1:], (y > 0.5).astype(int) if classes else y


def one_label_each(rng):
    x, y = rows(rng, [0.0] * 5, grouped=True)
    return x, y[::4][GROUPS]


def permutation(learner, loss, plan, key, x, y):
    return jaxrisk.permutation_test(key, learner, x, y, loss=loss, plan=plan(y), permutations=59).p_value <= 0.0501


def compare(learner, loss, plan, key, x, y):
    """Each learner sees its own half of the features, and the halves are alike."""
    a, b = on_columns([0, 1, 2], learner), on_columns([3, 4, 5], learner)
    return jaxrisk.compare(key, a, b, x, y, loss=loss, plan=plan).p_value < 0.05


def importance(learner, loss, method, key, x, y):
    """The first 120 rows train. The truth is that of the models fitted to those, on the others."""
    low, high = jaxrisk.importance(key, learner, x[:120], y[:120], loss=loss, method=method).interval()

    def risk(trained, tested):
        return loss(learner.predict(learner.fit(key, trained[:120], y[:120]), tested[120:]), y[120:]).mean()

    def covers(column):
        without = x.at[:, column].set(jnp.roll(x[:, column], 1) if method == "permute" else 0)
        truth = (risk(x if method == "permute" else without, without) - risk(x, x)) * (-1 if loss is losses.auc else 1)
        return (low[column] <= truth) & (truth <= high[column])

    return jnp.stack([covers(column) for column in range(3)])


def confidence_set(candidates, loss, key, x, y):
    result = jaxrisk.confidence_set(key, candidates, x, y, loss=loss)
    return jnp.array([list(result.risks.values()), list(result.p_values.values())])


def holds_the_best(found):
    """Also the share of candidates that are members."""
    members = found[:, 1] > 0.05
    return members[:, found[:, 0].mean(axis=0).argmin()].mean(), members.mean()


def conformal(learner, plan, key, x, y):
    """At 90%. The first 120 rows train."""
    result, x, y = jaxrisk.conformal(key, learner, x[:120], y[:120], plan=plan), x[120:], y[120:]
    if y.dtype.kind == "i":
        return result.sets(x)[np.arange(len(y)), y].mean()
    low, high = result.interval(x)
    return jnp.mean((low <= y) & (y <= high))


def bootstrap(key, data):
    result = jaxrisk.bootstrap(key, statistics.mean, data, plan=plans.Bootstrap(1999))
    limits = jnp.array([result.interval(method=method) for method in ("studentized", "bca", "percentile")])
    return (limits[:, 0] <= np.exp(0.5)) & (np.exp(0.5) <= limits[:, 1])


def data(*coef, **options):
    return partial(rows, coef=coef, **options)


SCREENED, LDA, NEAREST = learners.pipeline(learners.select_features(3), learners.lda()), learners.lda(), learners.knn(1)
NOISE, HALVES, STEPS = [0.0] * 5, [0.4] * 6, [1.0, 0.3, 0.0, 0.0, 0.0]
BACKTEST = plans.TimeSeries(5)
EQUALS = {column: on_columns([column]) for column in range(8)}
# By method and setting: the data, and what to do with each sample.
SETTINGS = {
    "permutation_test": {
        "ridge": (data(*NOISE), RIDGE, SQUARED, lambda y: plans.KFold(5)),
        "3 of 50 features, LDA, AUC, strata": (
            data(*NOISE * 10, classes=True),
            SCREENED,
            losses.auc,
            lambda y: plans.KFold(5, strata=y),
        ),
        "groups with one label each": (one_label_each, RIDGE, SQUARED, lambda y: plans.KFold(5, groups=GROUPS)),
        "the same without groups=": (one_label_each, RIDGE, SQUARED, lambda y: plans.KFold(5)),
    },
    "compare": {
        "KFold(5)": (data(*HALVES), RIDGE, SQUARED, plans.KFold(5)),
        "KFold(5, repeats=10), 1-NN": (data(*HALVES), NEAREST, SQUARED, plans.KFold(5, repeats=10)),
        "KFold(5), 1-NN": (data(*HALVES), NEAREST, SQUARED, plans.KFold(5)),
        "MonteCarlo(100), 1-NN": (data(*HALVES), NEAREST, SQUARED, plans.MonteCarlo(100)),
        "Bootstrap(100), 1-NN": (data(*HALVES), NEAREST, SQUARED, plans.Bootstrap(100)),
        "backtest, independent rows": (data(*HALVES, n=240), RIDGE, SQUARED, BACKTEST),
        "backtest, autocorrelation 0.7": (data(*HALVES, n=240, memory=0.7), RIDGE, SQUARED, BACKTEST),
        "backtest, autocorrelation 0.9": (data(*HALVES, n=240, memory=0.9), RIDGE, SQUARED, BACKTEST),
        "backtest, 60 periods of 4 rows": (
            data(*HALVES, n=240, grouped=True),
            RIDGE,
            SQUARED,
            plans.TimeSeries(5, groups=np.arange(240) // 4),
        ),
        "backtest, autocorrelation 0.7, AUC": (
            data(*HALVES, n=240, memory=0.7, classes=True),
            LDA,
            losses.auc,
            BACKTEST,
        ),
    },
    "importance": {
        "ridge, permute": (data(*STEPS, n=4000), RIDGE, SQUARED, "permute"),
        "ridge, drop": (data(*STEPS, n=4000), RIDGE, SQUARED, "drop"),
        "LDA, AUC, permute": (data(*STEPS, n=4000, classes=True), LDA, losses.auc, "permute"),
        "LDA, AUC, drop": (data(*STEPS, n=4000, classes=True), LDA, losses.auc, "drop"),
    },
    "confidence_set": {
        "8 equal candidates": (data(*[0.4] * 8), EQUALS, SQUARED),
        "8 equal candidates, 1-NN": (data(*[0.4] * 8), {j: on_columns([j], NEAREST) for j in range(8)}, SQUARED),
        "8 candidates, one well ahead": (data(1.0, *[0.4] * 7), EQUALS, SQUARED),
        "10 ridge penalties": (data(*[0.2] * 20), jaxrisk.grid(learners.ridge, alpha=np.logspace(0, 3, 10)), SQUARED),
    },
    "conformal": {
        "KFold(10)": (data(*STEPS, n=160), RIDGE, plans.KFold(10)),
        "LeaveOneOut()": (data(*STEPS, n=160), RIDGE, plans.LeaveOneOut()),
        "Bootstrap(50)": (data(*STEPS, n=160), RIDGE, plans.Bootstrap(50)),
        "HoldOut(0.5)": (data(*STEPS, n=160), RIDGE, plans.HoldOut(0.5)),
        "1-NN, groups": (data(*STEPS, n=160, grouped=True), NEAREST, plans.KFold(10, groups=GROUPS)),
        "the same without groups=": (data(*STEPS, n=160, grouped=True), NEAREST, plans.KFold(10)),
        "LDA, sets": (data(*STEPS, n=160, classes=True), LDA, plans.KFold(10)),
    },
    "bootstrap": {f"the mean of {n} lognormal rows": (lambda rng, n=n: (rng.lognormal(size=n),),) for n in (20, 100)},
}
MEAN = partial(np.mean, axis=0)
METHODS = {
    "permutation_test": (permutation, MEAN, "rejected at 5%"),
    "compare": (compare, MEAN, "rejected at 5%"),
    "importance": (importance, MEAN, "covered at 95%: a strong, a weak and a useless column"),
    "confidence_set": (confidence_set, holds_the_best, "at 95%, the best is a member; the share of members"),
    "conformal": (conformal, MEAN, "covered at 90%"),
    "bootstrap": (bootstrap, MEAN, "covered at 95%: studentized, BCa, percentile"),
}


def rates(method, setting, samples):
    (call, summary, _), (draw, *arguments), rng = METHODS[method], SETTINGS[method][setting], np.random.default_rng(0)
    drawn = [np.stack(parts) for parts in zip(*(draw(rng) for _ in range(samples)), strict=True)]
    keys = jax.random.split(jax.random.key(0), samples)
    return np.atleast_1d(summary(np.asarray(jax.lax.map(lambda each: call(*arguments, *each), (keys, *drawn)))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS), help=", ".join(METHODS))
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()
    for method in options.methods:
        print(f"{method}: {METHODS[method][2]}")
        for setting in SETTINGS[method]:
            print(
                f"  {setting}:",
                ", ".join(f"{rate:.1%}" for rate in rates(method, setting, options.samples)),
                flush=True,
            )
            jax.clear_caches()


if __name__ == "__main__":
    main()
