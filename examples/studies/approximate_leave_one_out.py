"""Approximate leave-one-out against the exact one, on real tables: `python approximate_leave_one_out.py`."""

import argparse
import runpy
import warnings
from pathlib import Path

import numpy as np

import jaxrisk
from jaxrisk import learners, losses, plans

TABLES = runpy.run_path(str(Path(__file__).with_name("real_tables.py")))["tables"]


def standardised(y):
    return (y - y.mean()) / y.std()


def quantiles(count):
    return lambda y: np.argsort(np.argsort(y, stable=True)) * count // len(y)


# Each learner, what it makes of the target, and its loss.
CASES = {
    "ridge": (learners.ridge(), standardised, losses.squared),
    "lasso": (learners.lasso(0.02), standardised, losses.squared),
    "logistic": (learners.logistic(), quantiles(2), losses.log_loss),
    "logistic with L1": (learners.logistic(l1_ratio=1.0), quantiles(2), losses.log_loss),
    "poisson": (learners.glm(alpha=0.01), quantiles(8), losses.poisson_deviance),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--tables", type=int, default=300)
    options = parser.parse_args(argv)
    data = list(TABLES(options.tables, 2, [(200, 12)]))
    gaps = {}
    print("| After `standardize` | Median gap | Largest | Over 1% |\n|---|---|---|---|")
    for name in options.names:
        last, target, loss = CASES[name]
        learner = learners.pipeline(learners.standardize(), last)
        risks = [
            [
                jaxrisk.cross_validate(0, learner, x, target(y), loss=loss, plan=plan, weight=weight).risk
                for plan in (plans.LeaveOneOut(approximate=True), plans.LeaveOneOut())
            ]
            for _, x, y, weight in data
        ]
        gap = gaps[name] = np.abs(np.divide(*np.array(risks).T) - 1)
        print(
            f"| {name} | {np.nanmedian(gap):.3%} | {np.nanmax(gap):.2%} | {np.sum(gap > 0.01)} of {len(gap)} |",
            flush=True,
        )
    return gaps


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxrisk.RiskWarning)
    main()
