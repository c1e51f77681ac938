"""The type of every learner: the protocol, and the two methods that users call."""

from typing import Any, Protocol

from jax.typing import ArrayLike

from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree
from jaxrisk.data._options import Key
from jaxrisk.learners import _boundary
from jaxrisk.learners._protocol import Fitter


class BaseLearner(Fitter):
    """The type of every learner. For one of your own, use `jaxrisk.Learner`."""

    @public
    def fit(self, key: Key, x: Tree, y: Tree = None, weight: ArrayLike | None = None) -> Tree:
        """Fit once, as `jaxrisk.fit` does.

        Args:
            key: a JAX key, or an integer seed.
            x: the features: an array, a frame or a tree of them, with `n` rows.
            y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
            weight: `(n,)` weights. A row of weight 0 is absent, and one of weight 2 is there twice.

        Returns:
            The model, for `predict` and `evaluate`. If it has labels or column names to remember, it is a `Model`.
        """
        return _boundary.fitted_model(key, self, x, y, weight)

    @public
    def predict(self, model: Tree, x: Tree) -> Tree:
        """A fitted model's predictions.

        Args:
            model: what `fit` gave, or the `.model` of a result.
            x: rows with the columns of the fit. Named columns are matched by name.

        Returns:
            One for each row. A classifier gives scores of shape `(rows, classes)`, in the order of the model's
            `.labels`. `jaxrisk.predict` also gives probabilities or labels.
        """
        return _boundary.predict(self, model, x)


class Estimator(Protocol):
    """One of scikit-learn's, or of a library that keeps to its conventions."""

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


LearnerLike = BaseLearner | Estimator
