"""Find mislabelled rows: by attribution, and by the gradient of the risk with respect to the row weights.

A row with a wrong label harms the predictions for other rows. The data are the breast-cancer diagnoses, of which some
are flipped here. No clean labels are needed.
"""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxrisk
from jaxrisk import learners, losses, plans


def main(rows=569, flips=30, repeats=5):
    x, y = (a[:rows] for a in load_breast_cancer(return_X_y=True))
    flipped = np.random.default_rng(0).choice(len(y), flips, replace=False)
    y[flipped] = 1 - y[flipped]
    x, ones, learner, found = scale(x), np.ones(len(y)), learners.logistic(C=0.01), {}

    def risk(weight):
        # With test_weight left to follow weight, the risk would also fall by ignoring hard rows.
        options = {"plan": plans.KFold(5, repeats), "weight": weight, "test_weight": ones}
        return jaxrisk.cross_validate(0, learner, x, y, loss=losses.brier, **options).risk

    result = jaxrisk.attribution(0, learner, x, y, loss=losses.brier)
    print(result)
    harms = {"value": -result.value, "memorization": result.memorization, "gradient": jax.jit(jax.grad(risk))(ones)}
    for name, harm in harms.items():
        found[name] = int(np.isin(np.argsort(-harm)[:flips], flipped).sum())
        print(f"Of the {flips} most suspect rows by {name}, {found[name]} are flipped ones.")
    print(f"Chance would find {flips**2 / len(y):.1f}.")
    return found


if __name__ == "__main__":
    main()
