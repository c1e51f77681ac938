"""The protocol between learners and estimators."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrisk._inputs import options
from jaxrisk._inputs.arrays import rows_of, weights
from jaxrisk._inputs.labels import Labels, Target, targets
from jaxrisk._numerics.compiling import compiled
from jaxrisk._pytree import Tree, is_traced, pytree, row_count, static
from jaxrisk._warnings import warn
from jaxrisk.learners._model import unwrapped, with_labels
from jaxrisk.losses._regression import columns


@pytree
class Sample:
    """All `n` rows, and what one fit makes of them."""

    x: Tree
    y: Tree
    weight: jax.Array
    groups: Any = None  # The outer plan's, for plans inside a learner.
    # If the weights are whole counts: every total they can have. Else None.
    sizes: tuple[int, ...] | None = static(default=None)

    @property
    def features(self) -> jax.Array:
        return columns(self.x)


class Fit(NamedTuple):
    model: Tree
    prediction: Tree  # For all `n` rows of the sample.
    info: dict[str, jax.Array]


class BaseLearner:
    """The type of every learner. For one of your own, use `jaxrisk.Learner`.

    A built-in learner defines `_predict` and `_fit`. If replicates can share work, it defines `_share` and
    `_train` too.
    """

    def fit(self, key: jax.Array, x: Tree, y: Tree, weight: Any = None) -> Tree:
        """The model of these rows. Weight 0: the row is absent. Weight 2: it is there twice."""
        return fit(key, self, x, y, weight)

    def predict(self, model: Tree, x: Tree) -> Tree:
        """One entry for each row. Classifiers give scores of shape `(rows, classes)`."""
        return _predict(self, model, rows_of(x, "x"))

    @property
    def _target(self) -> Target:
        return vars(self).get("classes", Target())

    def _predict(self, model: Tree, x: Tree) -> Tree:
        raise NotImplementedError

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        """The plain path: one fit that shares nothing."""
        raise NotImplementedError

    def _share(self, key: jax.Array, sample: Sample) -> Tree:
        """Work done once, on all rows. It may change a replicate's answer by rounding only."""
        return None

    def _train(self, shared: Tree, key: jax.Array, sample: Sample) -> Fit:
        """One replicate's fit. It always runs under `vmap`."""
        return self._fit(key, sample)

    def _train_all(self, shared: Tree, key: jax.Array, sample: Sample) -> Fit:
        """The fit of the very sample that `_share` saw, for learners whose shared work holds most of it."""
        return self._fit(key, sample)

    def _leave_one_out(self, shared: Tree, sample: Sample) -> Any:
        """A `Smoother`, if all leave-one-out fits follow from one."""
        return None

    def _likelihood(self, fitted: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of a fit, and its effective number of parameters."""
        raise ValueError(
            f"{type(self).__name__} states no likelihood. Information criteria take ridge, lasso and logistic; "
            "compare other learners with select."
        )

    def _fitted(self, model: Tree, sample: Sample, **info: jax.Array) -> Fit:
        return Fit(model, self._predict(model, sample.x), info)


def checked_learner(learner: Any, name: str = "learner") -> BaseLearner:
    if not isinstance(learner, BaseLearner):
        raise ValueError(
            f"{name} must be a learner, such as learners.ridge() or jaxrisk.Learner(fit, predict), "
            f"but it is {learner!r}."
        )
    return learner


def checked_sample(target: Target, x: Tree, y: Tree, weight: Any = None) -> tuple[Sample, Labels | None]:
    """A user's data as a sample, and the labels behind its class codes."""
    y, labels = targets(y, target)
    n = row_count(y)
    sample = Sample(rows_of(x, "x", n), y, weights(weight, "weight", n), None, (n,) if weight is None else None)
    return sample, labels


@jax.jit
def _predict(learner: BaseLearner, model: Tree, x: Tree) -> Tree:
    return learner._predict(unwrapped(model), x)


@compiled
def fit_sample(key: jax.Array, learner: BaseLearner, sample: Sample) -> tuple[Tree, dict[str, jax.Array]]:
    model, _, info = learner._fit(key, sample)
    if learner._target.classes is not None:  # Traced labels could not be checked on the host.
        bad = jnp.any((sample.weight > 0) & ((sample.y < 0) | (sample.y >= learner._target.classes)))
        model = jax.tree.map(lambda a: jnp.where(bad, jnp.nan, a) if jnp.result_type(a).kind == "f" else a, model)
    return model, info


def fit(key: jax.Array, learner: BaseLearner, x: Tree, y: Tree, weight: Any = None) -> Tree:
    """Fit once, with the same input handling as the estimators. A classifier's model carries `.labels`.

    >>> from jaxrisk import learners
    >>> model = fit(jax.random.key(0), learners.ridge(0.0), [[0], [1], [2]], [1, 3, 5])
    >>> round(float(model.coef[0]), 4), round(float(model.intercept), 4)
    (2.0, 1.0)
    """
    sample, labels = checked_sample(checked_learner(learner)._target, x, y, weight)
    model, info = fit_sample(options.random_key(key), learner, sample)
    if not is_traced(info) and not info.get("converged", True):
        warn("The fit did not converge. Standardise the features, or use a stronger penalty.")
    if not is_traced(info) and info.get("diverged", False):
        warn("The fit diverged in training. Lower the learning rate.")
    return with_labels(model, labels)
