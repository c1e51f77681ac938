"""What each bootstrap, band and meter covers where it is meant to help: `python bootstraps.py [study ...]`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import scipy.special
import scipy.stats

import jaxrisk
from jaxrisk import learners, losses, plans, statistics

REPLICATES = 1000


def covered(limits, data):
    """`limits(key, sample)` gives an interval and its target, by name. Each gets its coverage and its median width."""
    keys = jax.random.split(jax.random.key(0), len(jax.tree.leaves(data)[0]))
    found = jax.jit(lambda *each: jax.lax.map(lambda pair: limits(*pair), each))(keys, data)
    return {
        name: (np.mean(((low <= true) & (true <= high)).reshape(len(keys), -1).all(axis=1)), np.nanmedian(high - low))
        for name, ((low, high), true) in found.items()
    }


def of_plans(statistic, data, true, by_name):
    def limits(key, sample):
        results = {name: jaxrisk.bootstrap(key, statistic, sample, plan=plan) for name, plan in by_name.items()}
        return {name: (result.interval(method="percentile"), true) for name, result in results.items()}

    return covered(limits, data)


def series(rng, samples):
    """The mean of 1,000 steps of an AR(1) series with a coefficient of 0.7."""
    data = scipy.signal.lfilter([1], [1, -0.7], rng.normal(size=(samples, 1100)))[:, 100:]
    by_name = {
        "Bootstrap": plans.Bootstrap(REPLICATES),
        "BlockBootstrap": plans.BlockBootstrap(REPLICATES, 20),
        "Stationary": plans.Stationary(REPLICATES, 20),
    }
    return of_plans(statistics.mean, data, 0.0, by_name)


def seeds(rng, samples):
    """The interquartile mean of 20 tasks by 5 seeds, where tasks and seeds vary alike. The target is for new tasks."""
    data = (rng.normal(size=(samples, 20, 1)) + rng.normal(size=(samples, 20, 5))).reshape(samples, -1)
    task = np.arange(100) // 5
    by_name = {
        "rows": plans.Bootstrap(REPLICATES),
        "strata=": plans.Bootstrap(REPLICATES, strata=task),
        "groups=": plans.Bootstrap(REPLICATES, groups=task),
        "within=True": plans.Bootstrap(REPLICATES, groups=task, within=True),
    }
    return of_plans(statistics.trimmed_mean(), data, 0.0, by_name)


def weights(rng, samples):
    """The mean of 100 exponential rows."""
    by_name = {plan.__name__: plan(REPLICATES) for plan in (plans.Bootstrap, plans.Bayesian, plans.Poisson)}
    return of_plans(statistics.mean, rng.exponential(size=(samples, 100)), 1.0, by_name)


def bands(result, true, name):
    return {f"{name}, {kind}": (result.interval(simultaneous=kind == "band"), true) for kind in ("points", "band")}


def curve(rng, samples):
    """The mean of 200 random walks of 30 steps, all of which an interval has to hold."""

    def limits(key, walks):
        result = jaxrisk.bootstrap(key, statistics.mean, walks, plan=plans.Poisson(REPLICATES))
        return bands(result, jnp.zeros(30), "mean curve")

    return covered(limits, rng.normal(size=(samples, 200, 30)).cumsum(axis=-1))


def validation(rng, samples):
    """The whole curves of a logistic model of 500 rows and 5 normal features, against the fitted model's true ones."""
    beta = np.array([1.0, 0.5, 0.3, 0, 0])
    x = rng.normal(size=(samples, 500, 5))
    nodes, masses = scipy.special.roots_hermitenorm(40)
    masses = masses / masses.sum()
    quantiles = scipy.stats.norm.ppf((np.arange(4000) + 0.5) / 4000)

    def limits(key, sample):
        result = jaxrisk.validate(key, learners.logistic(), *sample, plan=plans.Bootstrap(200))
        logits = learners.logistic().predict(result.model, jnp.eye(6)[:, 1:])
        odds = logits[:, 1] - logits[:, 0]
        coef, intercept = odds[1:] - odds[0], odds[0]
        size = jnp.linalg.norm(coef)
        along = coef @ beta / size

        def chance(z):
            """Of the second class, given that the model's log odds lie `z` deviations above their mean."""
            return jax.nn.sigmoid(along * z[:, None] + jnp.sqrt(beta @ beta - along**2) * nodes - 0.5) @ masses

        threshold = result.net_benefit.threshold[4:60, None]
        is_treated = jax.nn.sigmoid(size * quantiles + intercept) >= threshold
        benefit = jnp.mean(is_treated * (chance(quantiles) - threshold) / (1 - threshold), axis=1)
        found = bands(result.net_benefit, benefit, "net benefit from 0.05 to 0.6")
        found = {name: (jax.tree.map(lambda limit: limit[4:60], pair), true) for name, (pair, true) in found.items()}
        observed = chance((jax.scipy.special.logit(result.calibration.predicted) - intercept) / size)
        return found | bands(result.calibration, observed, "calibration")

    return covered(limits, (x, (rng.logistic(size=(samples, 500)) < x @ beta - 0.5).astype(int)))


def meter(rng, samples):
    """2,000 rows with 10% positive, in 400 groups that share their class and most of their noise."""
    y = np.repeat(rng.random((samples, 400)) < 0.1, 5, axis=1).astype(int)
    logit = y - 0.5 + 0.8 * np.repeat(rng.normal(size=(samples, 400)), 5, axis=1) + 0.6 * rng.normal(size=y.shape)
    true = {
        "auc": scipy.stats.norm.cdf(0.5**0.5),
        "zero_one": scipy.stats.norm.cdf(-0.5),
        "recall": scipy.stats.norm.cdf(0.5),
    }
    measures, groups = {name: getattr(losses, name) for name in true}, np.arange(2000) // 5 + 1000

    def limits(key, sample):
        ways = {
            "Meter": jaxrisk.Meter(measures, kind="logits").update(*sample, groups=groups).result(),
            "assess": jaxrisk.assess(*sample, loss=measures, groups=groups, kind="logits"),
        }
        return {f"{name}, {way}": (ways[way][name].interval(), true[name]) for way in ways for name in true}

    return covered(limits, (logit, y))


STUDIES = {study.__name__: study for study in (series, seeds, weights, curve, validation, meter)}


def main(names=STUDIES, samples=1000):
    found = {}
    for name in names:
        found[name] = STUDIES[name](np.random.default_rng(0), samples)
        for case, (coverage, width) in found[name].items():
            print(f"{name:12}{case:40}covers {coverage:6.1%}; width {width:.3g}", flush=True)
    return found


if __name__ == "__main__":
    main(sys.argv[1:] or STUDIES)
