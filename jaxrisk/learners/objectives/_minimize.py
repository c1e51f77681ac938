"""A user's own objective, over any tree of parameters."""

from collections.abc import Callable
from functools import partial

import jax
from jax.flatten_util import ravel_pytree

from jaxrisk._pytree import Flag, Tree, pytree, static, take
from jaxrisk.data._labels import Target
from jaxrisk.data._options import function, one_of, whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._epochs import as_carry
from jaxrisk.learners._model import unwrapped
from jaxrisk.learners._own_objective import Function, checked_terms, objective_of_rows, penalty_of
from jaxrisk.learners._parameters import finished, live, merged, parted, trainable
from jaxrisk.learners._row_wise import check_row_wise
from jaxrisk.learners._rows import Rows
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.objectives._learner import ObjectiveLearner
from jaxrisk.losses._coupling import reads_other_rows
from jaxrisk.losses._measure import Loss, for_own_learner


@pytree
class _Parameters:
    """`theta` holds the floating arrays of what `init` gave."""

    learner: "Minimize"
    initial: Tree
    key: jax.Array

    @property
    def start(self) -> jax.Array:
        return ravel_pytree(trainable(unwrapped(self.initial)))[0]

    def _at(self, theta: jax.Array) -> Tree:
        params = unwrapped(self.initial)
        return merged(params, ravel_pytree(trainable(params))[1](theta))

    def row_losses(self, theta: jax.Array, x: Tree, y: Tree) -> jax.Array:
        learner = self.learner
        params = live(self._at(theta), training=False)
        if learner.loss is not None:
            return for_own_learner(learner.loss)(learner.apply(params, x), y)
        return objective_of_rows(learner.objective, params, x, y, self.key)  # type: ignore[arg-type]

    def penalty(self, theta: jax.Array) -> jax.Array:
        return penalty_of(self.learner.penalty, live(self._at(theta), training=False))

    def model(self, theta: jax.Array) -> Tree:
        return as_carry(finished(self._at(theta)), ())

    def suits(self, y: Tree, weight: jax.Array) -> Flag:
        return True


@pytree
class Minimize(ObjectiveLearner):
    init: Function
    apply: Function
    loss: Loss | None
    objective: Function | None
    penalty: Function | None
    convex: bool = static()
    steps: int = static()

    _is_declared = True

    @property
    def _target(self) -> Target:
        return Target(own=True, logits=self.loss is not None and self.loss._traits.takes == "logits")

    def _form(self, key: jax.Array, sample: Sample) -> _Parameters:
        init_key, noise_key = jax.random.split(key)
        rows = Rows.of(sample.weight, len(sample.weight)).numbers
        params = as_carry(parted(unwrapped(self.init(init_key, take(sample.x, rows)))), (float,))
        if not jax.tree.leaves(trainable(unwrapped(params))):
            raise ValueError(f"init must return floating-point parameters to solve for, but returned {params!r}.")
        form = _Parameters(self, params, noise_key)
        if reads_other_rows(partial(form.row_losses, form.start), sample.x, sample.y, len(rows), weighted=False):
            raise ValueError(
                "One row's loss depends on other rows, as with a mean over the batch. The objective is handed rows "
                "that must not count, so they would leak into the fit. Use gradient_descent, or a fitted step."
            )
        return form

    def _predict(self, model: Tree, x: Tree) -> Tree:
        predict = partial(self.apply, live(parted(unwrapped(model)), training=False))
        prediction = predict(x)
        check_row_wise(predict, x, prediction)
        return prediction


def minimize(
    init: Callable[..., Tree],
    apply: Callable[..., Tree],
    *,
    loss: Callable[..., jax.Array] | None = None,
    objective: Callable[..., jax.Array] | None = None,
    penalty: Callable[..., jax.Array] | None = None,
    convex: bool = False,
    steps: int = 500,
) -> BaseLearner:
    """Solve for the minimum of `sum(weight * loss(apply(params, x), y)) + penalty(params)`, for any smooth objective.

    Floating arrays in `params` are solved for and other leaves pass through, so a module of Equinox or Flax will do.
    Derivatives by the weights, the data and any value that these functions hold are those of the minimum itself.

    Args:
        init: `init(key, x) -> params`, where the search starts. It sees the training rows alone.
        apply: `apply(params, x) -> prediction`, row by row.
        loss: one differentiable value for each row.
        objective: in place of `loss`: `objective(params, x, y, key)` gives each row's loss, and `apply` only
            predicts. The key is the same at every step.
        penalty: `penalty(params)` gives one number. The values of a `jax.tree_util.Partial` can be batched in a `grid`.
        convex: the objective has one minimum, so replicates may start from the fit on all rows, which is far quicker.
            If other starts show a second, the call is refused.
        steps: the most Newton steps. A fit that has not converged by then says so.

    Returns:
        A learner whose model is `params`.

    >>> from jaxrisk import losses
    >>> line = minimize(lambda key, x: 0.0, lambda slope, x: slope * x, loss=losses.squared, convex=True)
    >>> round(float(line.fit(0, [1.0, 2.0], [3.0, 6.0])), 3)
    3.0
    """
    return Minimize(
        function(init, "init", "init(key, x)"),
        function(apply, "apply", "apply(params, x)"),
        *checked_terms(loss, objective, penalty),
        one_of(convex, "convex", (False, True)),
        whole_number(steps, "steps"),
    )
