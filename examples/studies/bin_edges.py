"""What it does to an estimate that `boosting` takes its bins' edges from all rows: `python bin_edges.py`.

Each fold is fitted twice. The second time the test rows' features are missing, so they have no say in the edges.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from sklearn import datasets

import jaxrisk
from jaxrisk import learners, losses, plans

FOLDS = 5


def both_risks(learner, loss, x, y, key, split):
    def risk(seen):
        prediction = learner.predict(learner.fit(key, seen, y, split.train), x)
        return jnp.average(loss(prediction, y), weights=split.test)

    return jnp.stack([risk(x), risk(jnp.where(split.train[:, None] > 0, x, jnp.nan))])


def main(samples=50, sizes=(50, 250), bins=(8, 64), trees=100):
    """For each case, over random subsets of a table: the risk with shared edges, with own ones, and the gap's error."""
    rng, found = np.random.default_rng(0), {}
    tables = {
        "breast cancer": (*datasets.load_breast_cancer(return_X_y=True), 2),
        "diabetes": (*datasets.load_diabetes(return_X_y=True), None),
        "noise": (rng.normal(size=(2000, 10)), rng.normal(size=2000), None),
    }
    for name, (x, y, classes) in tables.items():
        for n in sizes:
            for count in bins:
                learner = learners.boosting(trees, classes=classes, bins=count)
                loss, risks = losses.log_loss if classes else losses.squared, []
                for seed in range(samples):
                    rows = rng.choice(len(y), n, replace=False)
                    folds = Partial(both_risks, learner, loss, x[rows], y[rows])
                    risks.append(np.mean(jaxrisk.resample(seed, folds, n, plan=plans.KFold(FOLDS)), axis=0))
                shared, own = np.transpose(risks)
                found[name, n, count] = shared.mean(), own.mean(), np.std(shared - own, ddof=1) / samples**0.5
                gap, error, spread = (
                    100 * np.array([np.mean(shared - own), found[name, n, count][2], own.std()]) / own.mean()
                )
                print(
                    f"{name}, {n} rows, {count} bins: {gap:+.1f}% ± {error:.1f}; samples differ by {spread:.0f}%",
                    flush=True,
                )
                jax.clear_caches()
    return found


if __name__ == "__main__":
    main()
