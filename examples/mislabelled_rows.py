"""Find mislabelled rows from the gradient of the cross-validated risk with respect to the row weights.

A row with a wrong label harms the predictions for other rows, so more weight on it raises the risk. The data are
the breast-cancer diagnoses, of which some are flipped here. No clean labels are needed.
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
    x, ones = scale(x), np.ones(len(y))

    def risk(weight):
        # With test_weight left to follow weight, the risk would also fall by ignoring hard rows.
        return jaxrisk.cross_validate(
            jax.random.key(0),
            learners.logistic(C=0.01),
            x,
            y,
            loss=losses.brier,
            plan=plans.KFold(5, repeats),
            weight=weight,
            test_weight=ones,
        ).risk

    harm = np.asarray(jax.jit(jax.grad(risk))(ones))
    found = int(np.isin(np.argsort(-harm)[:flips], flipped).sum())
    print(f"Of the {flips} most harmful rows, {found} are flipped ones. Chance would find {flips**2 / len(y):.1f}.")
    return found


if __name__ == "__main__":
    main()
