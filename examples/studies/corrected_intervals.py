"""The coverage and width of intervals for a corrected AUC, Brier score and slope: `python corrected_intervals.py`.

Each sample fits a logistic model to eight correlated features. The target is the value of that fitted model on new rows.
"""

import argparse
import warnings

import jax
import numpy as np

import jaxrisk
from jaxrisk import learners, losses, plans

FEATURES, LEVEL = 8, 0.95
MEASURES = {"auc": losses.auc, "brier": losses.brier, "calibration_slope": losses.calibration_slope}
LEARNER = learners.logistic(C=100.0)
SHARES = {0.3: -1.1, 0.1: -2.7}  # The share of events, and the intercept that gives about that.


def population(rng, n, intercept):
    x = (rng.normal(size=(n, FEATURES)) + 0.5 * rng.normal(size=(n, 1))).astype(np.float32)
    return x, (rng.logistic(size=n) < intercept + x[:, :4] @ [0.6, 0.5, 0.3, 0.2]).astype(int)


def candidates(measure):
    """Those that come free with one pass."""
    train, test = np.asarray(measure.replicates.train), np.asarray(measure.replicates.test)
    tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    return {
        "validate": (measure.low, measure.high),
        "location-shifted": np.nanquantile(train, tails) + measure.optimism,
        "out-of-bag": np.nanquantile(test, tails),
    }


def study(share, events, samples, replicates, two_stage):
    """By measure and interval: whether it covers and how wide it is, for each sample. Also whether `validate` warned."""
    rng, n = np.random.default_rng(0), round(events * FEATURES / share)
    fresh, found, warned = population(rng, 30_000, SHARES[share]), {}, []
    truth = jax.jit(
        lambda model, x, y: {name: loss(LEARNER.predict(model, x), y).mean() for name, loss in MEASURES.items()}
    )
    for seed in range(samples):
        x, y = population(rng, n, SHARES[share])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = jaxrisk.validate(seed, LEARNER, x, y, loss=MEASURES, plan=plans.Bootstrap(replicates))
            warned.append(bool(caught))
            limits = {name: candidates(result[name]) for name in MEASURES}
            if seed < two_stage:
                for name, each in jaxrisk.risk_interval(
                    seed, LEARNER, x, y, loss=MEASURES, method="two_stage", repeats=50
                ).items():
                    limits[name]["two-stage"] = each.low, each.high
        for name, value in truth(result.model, *fresh).items():
            for interval, (low, high) in limits[name].items():
                found.setdefault((name, interval), []).append((low <= value <= high, high - low))
    return {key: np.array(values, float) for key, values in found.items()}, np.array(warned)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[5, 10, 20, 40], help="for each parameter")
    parser.add_argument("--shares", type=float, nargs="+", default=list(SHARES), choices=list(SHARES))
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--two-stage", type=int, default=100, help="the samples that also get that interval")
    options, results = parser.parse_args(arguments), {}
    for share in options.shares:
        for events in options.events:
            found, warned = results[share, events] = study(
                share, events, options.samples, options.replicates, options.two_stage
            )
            print(f"{share:.0%} events, {events} for each parameter; validate warns in {warned.mean():.0%}", flush=True)
            for (name, interval), values in found.items():
                print(
                    f"  {name:18}{interval:18}covers {values[:, 0].mean():6.1%}, median width {np.nanmedian(values[:, 1]):.3f}"
                )
            jax.clear_caches()
    return results


if __name__ == "__main__":
    main()
