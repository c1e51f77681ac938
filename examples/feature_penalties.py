"""One ridge penalty for each feature, learned by gradient, beside one common penalty from a grid.

The data are the ten diabetes measurements and their 45 pairwise products. With 55 penalties the descent can fit
its own test folds, so only the nested risks say which procedure is better.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import PolynomialFeatures, scale

import jaxrisk
from jaxrisk import learners, losses, plans


def ridge_of(log_penalties):
    return learners.ridge(jnp.exp(log_penalties))


def main(rows=442, steps=40, folds=5, repeats=1):
    data = load_diabetes()
    products = PolynomialFeatures(interaction_only=True, include_bias=False)
    x, y = products.fit_transform(scale(data.data))[:rows], data.target[:rows]
    key, start = jax.random.key(0), np.full(x.shape[1], np.log(100.0))

    descent = jaxrisk.tune(key, ridge_of, start, x, y, loss=losses.squared, steps=steps)
    names = products.get_feature_names_out(data.feature_names)
    print("Least penalised:", ", ".join(names[np.argsort(descent.params)[:5]]))
    print(f"Risk that the descent reports (optimistic): {descent.history[-1]:.0f}")

    procedures = {
        "gradient": jaxrisk.gradient_tuned(ridge_of, start, loss=losses.squared, steps=steps),
        "grid": jaxrisk.tuned(jaxrisk.grid(learners.ridge, alpha=np.logspace(0, 4, 9)), loss=losses.squared),
    }
    risks = {"optimistic": float(descent.history[-1])}
    for name, learner in procedures.items():
        nested = jaxrisk.cross_validate(key, learner, x, y, loss=losses.squared, plan=plans.KFold(folds, repeats))
        risks[name] = float(nested.risk)
        print(f"Nested risk, {name}: {nested.risk:.0f}")
    return risks


if __name__ == "__main__":
    main()
