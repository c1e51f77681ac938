"""Whatever a user passes as a learner, and one fit of it."""

from jax.typing import ArrayLike

from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree
from jaxrisk.data._options import Key
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import fitted_model
from jaxrisk.learners._hosting import is_estimator
from jaxrisk.learners.adapters._host import Host


def checked_learner(learner: object, name: str = "learner") -> BaseLearner:
    if is_estimator(learner):
        return Host.of(learner, name)
    if not isinstance(learner, BaseLearner):
        raise ValueError(
            f"{name} must be a learner, such as learners.ridge(), jaxrisk.Learner(fit, predict) or a scikit-learn "
            f"estimator, but it is {learner!r}."
        )
    return learner


@public
def fit(key: Key, learner: LearnerLike, x: Tree, y: Tree = None, weight: ArrayLike | None = None) -> Tree:
    """Fit a learner once, with the same handling of the input as in the estimators.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        weight: `(n,)` weights. A row of weight 0 is absent, and one of weight 2 is there twice.

    Returns:
        The model, for `predict` and `evaluate`. If it has labels or column names to remember, it is a `Model`.

    >>> from jaxrisk import learners
    >>> model = fit(jax.random.key(0), learners.ridge(0.0), [[0], [1], [2]], [1, 3, 5])
    >>> round(float(model.coef[0]), 4), round(float(model.intercept), 4)
    (2.0, 1.0)
    """
    return fitted_model(key, checked_learner(learner), x, y, weight)
