"""Gradient descent on the resampled risk."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import HEALTHY, flags, merged, troubles
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, as_partial, choose, is_traced, pytree, replace, static
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._arrays import float_type
from jaxrisk.data._labels import Target
from jaxrisk.data._options import Key, random_key, whole_number
from jaxrisk.engine._replicate import run_steps
from jaxrisk.engine._run import Run, running
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import nan_where
from jaxrisk.learners._protocol import Fit, plain_fit
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import Measure, sign
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.selection._assess import FIVE_FOLDS, checked_criterion, estimated

_ADAM = optax.adam(0.1, eps_root=1e-16)  # Without eps_root it could not be differentiated.
_NO_GRADIENT = (
    "The loss has no gradient to descend. Tune on a smooth one, such as losses.log_loss, brier or squared, "
    "or choose from a grid with select."
)


def has_gradient(measure: Measure, prediction: Tree, y: Tree) -> bool:
    """Whether the loss of predictions of this shape has a derivative that is not 0 by construction."""
    if not measure._traits.has_gradient or any(p.dtype.kind in "biu" for p in jax.tree.leaves(prediction)):
        return False
    slope = jax.make_jaxpr(lambda p, along: jax.jvp(lambda p: measure(p, y), (p,), (along,))[1])
    size = len(jax.tree.leaves(prediction))
    return any(depends(slope(prediction, prediction).jaxpr, [False] * size + [True] * size))


def _checked_measure(loss: LossFunction, learner: BaseLearner, plan: plans.Plan) -> Measure:
    measure = checked_criterion(loss, learner._target, plan)
    if not measure._traits.has_gradient:
        raise ValueError(_NO_GRADIENT)
    return measure


@runtime_checkable
class _Optimizer(Protocol):
    def init(self, params: Tree) -> Tree: ...
    def update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]: ...


class _Position(NamedTuple):
    params: Tree
    previous: Tree  # The last parameters with a finite risk and gradient.
    optimizer: Tree
    stopped: jax.Array


class _Step(NamedTuple):
    risk: jax.Array
    failed: jax.Array
    flat: jax.Array  # The gradient is exactly 0.
    troubled: dict[str, jax.Array]  # For each flag: whether any fit's is not healthy.


@pytree
class _Descent:
    make_learner: Callable[[Tree], BaseLearner]
    start: Tree
    optimizer: optax.GradientTransformation = static()
    steps: int = static()

    @staticmethod
    def of(make_learner: Any, start: Tree, optimizer: Any, steps: int) -> tuple["_Descent", BaseLearner]:
        if not callable(make_learner):
            raise ValueError(
                "make_learner must be a function from parameters to a learner, such as "
                f"lambda p: learners.ridge(jnp.exp(p)), but it is {make_learner!r}."
            )
        optimizer = _ADAM if optimizer is None else optimizer
        if not isinstance(optimizer, _Optimizer):
            raise ValueError(f"optimizer must come from optax, as optax.adam(0.1) does, but it is {optimizer!r}.")
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, float_type()), start)
        leaves = jax.tree.leaves(start)
        if not leaves or not all(is_traced(leaf) or np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError(f"start must hold finite numbers to descend from, but it is {start!r}.")
        learner = checked_learner(make_learner(start), "What make_learner returns")
        if learner._target.hosted:
            raise ValueError(
                "A scikit-learn estimator has no gradient to descend. Choose from a grid with select or tuned."
            )
        return _Descent(as_partial(make_learner), start, optimizer, whole_number(steps, "steps")), learner

    def descend(self, key: jax.Array, problem: Problem, run: Run) -> tuple[Tree, _Step]:
        first = _Position(self.start, self.start, self.optimizer.init(self.start), jnp.array(False))
        step = Partial(_step, replace(self, steps=0), key, problem, Run(run.batch_size, run.devices))
        last, steps = run_steps(step, first, self.steps, run)
        return last.params, steps


def _step(descent: _Descent, key: jax.Array, problem: Problem, run: Run, state: _Position) -> tuple[_Position, _Step]:
    measure = problem.measures[0]
    sample = problem.sample.told(sizes=problem.sizes)
    prediction = jax.eval_shape(lambda: plain_fit(descent.make_learner(state.params), key, sample).prediction)
    if not has_gradient(measure, prediction, sample.y):
        raise ValueError(_NO_GRADIENT)

    def objective(params: Tree) -> tuple[jax.Array, dict[str, jax.Array]]:
        result = estimated(key, descent.make_learner(params), problem, run)
        found = flags(result.replicates.info)
        return sign(measure) * result.risk, {name: jnp.any(found[name] != HEALTHY[name]) for name in found}

    (value, troubled), gradient = jax.value_and_grad(objective, has_aux=True)(state.params)
    slopes = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
    stopped = state.stopped | ~jnp.isfinite(value) | ~jnp.isfinite(slopes).all()
    # Line searches and schedules that watch the objective ask for these.
    extras = {"value": value, "grad": gradient, "value_fn": lambda params: objective(params)[0]}
    optimizer = optax.with_extra_args_support(descent.optimizer)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.params, **extras)
    moved = _Position(optax.apply_updates(state.params, updates), state.params, optimizer_state, stopped)
    state = choose(stopped, state._replace(params=state.previous, stopped=stopped), moved)
    return state, _Step(jnp.where(stopped, jnp.nan, sign(measure) * value), stopped, ~slopes.any(), troubled)


@pytree
class Tuning(Report):
    """The result of `tune`.

    Attributes:
        params: the parameters after the last step.
        learner: `make_learner(params)`.
        history: the resampled risk before each step. It is optimistic, since the descent minimised it.
        failed: the steps lost because the risk or its gradient was no longer finite.
    """

    params: Tree
    learner: BaseLearner
    history: jax.Array
    failed: jax.Array
    _flat: jax.Array
    _flags: dict[str, jax.Array]
    _caption: Caption = static(default=Caption())

    _flagged = "Gradients may be off: some fits"
    _title = "Tuning by gradient"
    _checks = ("descent_failed", "descent_flat", *troubles("result"))

    def _table(self) -> Columns:
        return {
            "quantity": ["risk at the first step", "risk at the last step (optimistic)", "steps"],
            "value": [self.history[..., 0], self.history[..., -1], self.history.shape[-1]],
        }

    def _notes(self) -> list[str]:
        honest = "The descent has seen these test rows. For an honest risk, resample gradient_tuned."
        return [honest, *super()._notes()]


@public
def tune(
    key: Key,
    make_learner: Callable[[Tree], BaseLearner],
    start: Tree,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    plan: plans.Plan = plans.KFold(5),
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Tuning:
    """Descend the resampled risk by its gradient with respect to hyperparameters.

    Args:
        key: a JAX key, or an integer seed.
        make_learner: makes a learner from the parameters. A new function object compiles anew.
        start: the first parameters: any tree of numbers.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss or a score that has a gradient, unlike `zero_one` and `auc`.
        plan: the splits, which are the same in every step. Under a bootstrap plan the risk is `bootstrap_risk`'s.
        optimizer: one of optax's; by default Adam at rate 0.1, which suits logarithms of penalties.
        steps: of the descent.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Tuning`, with the last `.params`, their `.learner` and the `.history` of the risk.

    References:
        Bengio (2000), "Gradient-based optimization of hyperparameters".

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = tune(jax.random.key(0), lambda p: learners.ridge(jnp.exp(p)), 5.0, x, 2 * x,
    ...               loss=losses.squared, steps=10)
    >>> bool(result.params < 5), bool(result.history[-1] < result.history[0])
    (True, True)
    """
    key = random_key(key)
    descent, learner = _Descent.of(make_learner, start, optimizer, steps)
    measure = _checked_measure(loss, learner, plan)
    problem, schema = checked_problem([learner], x, y, measure, plan, weight, test_weight)
    # More steps extend a run. More replicates would change every step.
    job = problem.parts() | {"plan": plan, "learner": (descent.make_learner, learner), "start": descent.start}
    with running(run, "tune", key=key, optimizer=descent.optimizer, **job) as run:
        params, trail = descent.descend(key, problem, run)
    found = {name: HEALTHY[name] ^ jnp.any(steps & ~trail.failed) for name, steps in trail.troubled.items()}
    result = Tuning(params, make_learner(params), trail.risk, trail.failed.sum(), trail.flat.all(), found)
    return reported(loss, [result], schema, problem.sample.y)


class Descended(NamedTuple):
    """The model of `gradient_tuned`."""

    params: Tree
    model: Tree
    valid: jax.Array  # Whether the risk and its gradient were finite at the start.

    @property
    def _holds_winner(self) -> bool:
        return True


@pytree
class GradientTuned(BaseLearner):
    descent: _Descent
    measure: Measure
    plan: plans.Plan
    classes: Target = static()

    @property
    def _target(self) -> Target:
        return self.classes

    @property
    def _members(self) -> list[BaseLearner]:
        return [self.descent.make_learner(self.descent.start)]

    def _predict(self, model: Descended, x: Tree) -> Tree:
        return nan_where(~model.valid, self.descent.make_learner(model.params)._predict(model.model, x))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        problem = Problem.inside(sample, self.measure, self.plan)
        params, trail = self.descent.descend(jax.random.fold_in(key, 1), problem, Run())
        model, prediction, info, _ = plain_fit(self.descent.make_learner(params), key, sample)
        info = merged(info, {"diverged": trail.failed[-1]})
        return Fit(Descended(params, model, ~trail.failed[0]), nan_where(trail.failed[0], prediction), info)


def gradient_tuned(
    make_learner: Callable[[Tree], BaseLearner],
    start: Tree,
    *,
    loss: LossFunction,
    plan: plans.Plan = FIVE_FOLDS,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
) -> BaseLearner:
    """A learner that runs `tune` on its training rows, and refits on them. Resample it for an honest risk.

    Args:
        make_learner: makes a learner from the parameters. A new function object compiles anew.
        start: the first parameters: any tree of numbers.
        loss: a loss or a score that has a gradient, unlike `zero_one` and `auc`.
        plan: splits the training rows again, as in `tuned`.
        optimizer: one of optax's; by default Adam at rate 0.1, which suits logarithms of penalties.
        steps: of the descent.

    Returns:
        A learner whose model has the `.params` and their `.model`.

    References:
        Bengio (2000), "Gradient-based optimization of hyperparameters".

    >>> from jaxrisk import learners, losses
    >>> learner = gradient_tuned(lambda p: learners.ridge(jnp.exp(p)), 5.0, loss=losses.squared, steps=10)
    >>> isinstance(learner, learners.BaseLearner)
    True
    """
    descent, learner = _Descent.of(make_learner, start, optimizer, steps)
    measure = _checked_measure(loss, learner, plan)
    return GradientTuned(descent, measure, plan, learner._target)
