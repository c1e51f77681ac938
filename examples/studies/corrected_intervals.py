"""The coverage and width of intervals for a corrected AUC, Brier score and slope: `python corrected_intervals.py`.

Each sample fits a logistic model to eight correlated features. The target is that fitted model's value on new rows.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxrisk
from jaxrisk import learners, losses, plans

FEATURES, TAILS = 8, np.array([0.025, 0.975])
MEASURES = {"auc": losses.auc, "brier": losses.brier, "calibration_slope": losses.calibration_slope}
LEARNER = learners.logistic(C=100.0)
# The intercept, the size of the coefficients, and the share of events that these give.
POPULATIONS = {"usual": (-1.1, 1.0, 0.3), "rare": (-2.7, 1.0, 0.1), "weak": (-0.9, 0.3, 0.3)}
CASES = ["usual-5", "usual-10", "usual-20", "usual-40", "rare-5", "rare-20", "rare-5-strata", "weak-5"]


def drawn(rng, name, *shape):
    intercept, size, _ = POPULATIONS[name]
    x = (rng.normal(size=(*shape, FEATURES)) + 0.5 * rng.normal(size=(*shape, 1))).astype(np.float32)
    return x, (rng.logistic(size=shape) < intercept + size * x[..., :4] @ [0.6, 0.5, 0.3, 0.2]).astype(int)


def one_pass(key, x, y, fresh, stratified=False):
    """By quantity and kind of interval: its limits, and the true value."""
    plan = plans.Bootstrap(200, strata=y if stratified else None)
    result, found = jaxrisk.validate(key, LEARNER, x, y, loss=MEASURES, plan=plan), {}
    logits = LEARNER.predict(result.model, fresh[0])
    for name, measure in result.items():
        truth = MEASURES[name](logits, fresh[1]).mean()
        found[name, "validate"] = measure.low, measure.high, truth
        found[name, "location-shifted"] = *jnp.nanquantile(measure.replicates.train, TAILS) + measure.optimism, truth
        found[name, "out-of-bag"] = *jnp.nanquantile(measure.replicates.test, TAILS), truth
    chance, curve = jax.nn.softmax(logits)[:, 1], result.calibration
    near = jnp.abs(chance / curve.predicted[12] - 1) < 0.1
    found["calibration at the median", "validate"] = curve.low[12], curve.high[12], fresh[1].mean(where=near)
    benefit = jnp.mean((chance >= 0.2) * (fresh[1] - (1 - fresh[1]) / 4))
    found["net benefit at 0.2", "validate"] = result.net_benefit.low[19], result.net_benefit.high[19], benefit
    return found


def two_stages(key, x, y, fresh):
    logits = LEARNER.predict(LEARNER.fit(key, x, y), fresh[0])
    loss = {name: MEASURES[name] for name in ("auc", "brier")}  # The method refuses a slope.
    results = jaxrisk.risk_interval(key, LEARNER, x, y, loss=loss, method="two_stage", repeats=50)
    return {
        (name, "two-stage"): (r.low, r.high, MEASURES[name](logits, fresh[1]).mean()) for name, r in results.items()
    }


def study(method, population, events, samples):
    """By quantity and interval: the coverage of the value and of its mean over samples, and the median width."""
    rng = np.random.default_rng(0)
    fresh, keys = drawn(rng, population, 100_000), jax.random.split(jax.random.key(0), samples)
    data = drawn(rng, population, samples, round(events * FEATURES / POPULATIONS[population][2]))
    found = jax.jit(lambda data, fresh: jax.lax.map(lambda each: method(*each, fresh), data))((keys, *data), fresh)
    return {
        key: (*(np.mean((low <= value) & (value <= high)) for value in (true, true.mean())), np.median(high - low))
        for key, (low, high, true) in found.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="a population, and its events for each parameter")
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--two-stage", type=int, default=200, help="samples for that interval")
    options = parser.parse_args()
    for name in options.cases:
        population, events, *strata = name.split("-")
        found = study(partial(one_pass, stratified=bool(strata)), population, int(events), options.samples)
        if options.two_stage and population == "usual":
            found |= study(two_stages, population, int(events), options.two_stage)
        print(name)
        for (name, interval), (own, mean, width) in sorted(found.items()):
            print(f"  {name:26}{interval:18}covers {own:6.1%}, the mean {mean:6.1%}; width {width:.3f}", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
