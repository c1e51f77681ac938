"""How far the values that `validate` and `bootstrap_risk` report lie from the truth: `python corrected_value.py`.

A cell is a learner, a number of rows and a strength of signal. The truth is the fitted model's value on new rows.
"""

import argparse
import itertools
import warnings

import jax
import numpy as np
from sklearn.ensemble import RandomForestClassifier

import jaxrisk
from jaxrisk import learners, losses, plans

FRESH = 10_000
SIGNALS = {"none": 0.0, "weak": 0.8, "strong": 2.0}
OF_LOGITS = ("auc", "brier", "log_loss", "calibration_slope")
OF_VALUES = ("r2", "calibration_slope")
# Each learner, with its number of features and its measures.
LEARNERS = {
    "logistic": (learners.logistic(), 10, OF_LOGITS),
    "logistic, 30 features": (learners.logistic(), 30, OF_LOGITS),
    "1-NN": (learners.knn(1, classes=2), 10, OF_LOGITS),
    "15-NN": (learners.knn(15, classes=2), 10, OF_LOGITS),
    "SVM": (learners.svm(), 10, ("auc",)),
    "boosting": (learners.boosting(classes=2), 10, OF_LOGITS),
    "forest": (RandomForestClassifier(20), 10, OF_LOGITS),
    "ridge, 30 features": (learners.ridge(), 30, OF_VALUES),
    "kernel ridge": (learners.kernel_ridge(), 10, OF_VALUES),
    "5-NN regression": (learners.knn(5), 10, OF_VALUES),
}


def drawn(rng, rows, features, signal, classes):
    """Six of the correlated features matter, two of them also through their product."""
    x = (rng.normal(size=(rows, features)) + 0.3 * rng.normal(size=(rows, 1))).astype(np.float32)
    score = signal * (x[:, :6] @ [0.7, -0.5, 0.5, 0.3, -0.3, 0.2] + 0.3 * x[:, 0] * x[:, 2])
    return x, (rng.logistic(size=rows) < score - 0.4).astype(int) if classes else score + rng.normal(0, 1.5, rows)


@jax.jit(static_argnums=0)
def true_value(name, prediction, y):
    return getattr(losses, name)(prediction, y).mean()


def one_sample(rng, name, rows, signal, replicates):
    """By measure: the errors of the estimates, and whether the interval covers."""
    learner, features, names = LEARNERS[name]
    x, y = drawn(rng, rows, features, SIGNALS[signal], "auc" in names)
    new_x, new_y = drawn(rng, FRESH, features, SIGNALS[signal], "auc" in names)
    key = int(rng.integers(2**31))
    options = {"loss": {each: getattr(losses, each) for each in names}, "plan": plans.Bootstrap(replicates)}
    options["run"] = jaxrisk.Run(jobs=1)
    report = jaxrisk.validate(key, learner, x, y, **options)
    risks = jaxrisk.bootstrap_risk(key, learner, x, y, **options)
    prediction = jaxrisk.predict(learner, report.model, new_x)
    found = {}
    for each, measure in report.items():
        truth = true_value(each, prediction, new_y)
        estimates = {
            "validate": measure.corrected,
            "risk": risks[each].risk,
            "Harrell": measure.apparent + measure.optimism,
            ".632+": risks[each].e632_plus,
            "out of bag": measure.out_of_bag,
        }
        found[each] = {method: float(value - truth) for method, value in estimates.items()} | {
            "covers": float(measure.low <= truth <= measure.high),
            "width": float(measure.high - measure.low),
            "share": float(report.out_of_bag_share),
        }
    return found


def study(names=tuple(LEARNERS), sizes=(200, 800), samples=40, replicates=30):
    """By measure and cell: each quantity of `one_sample`, for all samples."""
    found = {}
    for name, rows in itertools.product(names, sizes):
        for place, signal in enumerate(SIGNALS):
            rng = np.random.default_rng([list(LEARNERS).index(name), rows, place])
            count = samples if rows == sizes[0] else samples // 2  # More rows leave less noise to average out.
            results = [one_sample(rng, name, rows, signal, replicates) for _ in range(count)]
            for each, first in results[0].items():
                measure = f"{each} of values" if each == "calibration_slope" and "r2" in results[0] else each
                cell = {quantity: np.array([result[each][quantity] for result in results]) for quantity in first}
                found.setdefault(measure, {})[name, rows, signal] = cell
    return found


def print_tables(found):
    methods = ("validate", "risk", "Harrell", ".632+", "out of bag")
    print(f"Mean error in a cell: lowest, highest, and mean size\n| | {' | '.join(methods)} | covered | width |")
    for measure, cells in found.items():
        errors = [np.array([cell[method].mean() for cell in cells.values()]) for method in methods]
        shown = [f"{e.min():+.3f} to {e.max():+.3f} ({abs(e).mean():.3f})" for e in errors]
        covered, width = (np.concatenate([cell[q] for cell in cells.values()]) for q in ("covers", "width"))
        # The width is given as a multiple of what normal errors of the observed size would need.
        needed = np.mean([2 * 1.96 * np.sqrt(np.mean(cell["validate"] ** 2)) for cell in cells.values()])
        print(f"| {measure} | {' | '.join(shown)} | {covered.mean():.1%} | {width.mean() / needed:.2f} |")
    for measure, cells in found.items():
        print(f"\n{measure}: validate's mean error (mean share of out of bag, coverage)")
        for name, group in itertools.groupby(cells, key=lambda cell: cell[0]):
            means = [[cells[cell][q].mean() for q in ("validate", "share", "covers")] for cell in group]
            print(f"| {name} | {' | '.join('{:+.3f} ({:.2f}, {:.0%})'.format(*each) for each in means)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LEARNERS), help="learners")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--replicates", type=int, default=30)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxrisk.RiskWarning)  # Of heavy tails, in the odd sample.
    print_tables(study(options.names, samples=options.samples, replicates=options.replicates))


if __name__ == "__main__":
    main()
