"""Gradient descent on the resampled risk."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm.auto import tqdm

from jaxrisk import plans
from jaxrisk._inputs.arrays import float_type
from jaxrisk._inputs.labels import Target
from jaxrisk._inputs.options import random_key, whole
from jaxrisk._numerics.compiling import compiled, under_trace
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._pytree import Tree, as_partial, choose, is_traced, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._run import Run, check_run
from jaxrisk.estimators._problem import Problem
from jaxrisk.learners._base import BaseLearner, Fit, Sample, checked_learner
from jaxrisk.losses._loss import Loss, Measure, sign
from jaxrisk.selection._assess import checked_criterion, common_problem, estimated, inner_problem
from jaxrisk.selection._tuned import unless

_ADAM = optax.adam(0.1, eps_root=1e-16)  # Without eps_root it could not be differentiated.
_NO_GRADIENT = (
    "The loss has no gradient to descend. Tune on a smooth one, such as losses.log_loss, brier or squared, "
    "or choose from a grid with select."
)


def states_gradient(measure: Measure) -> bool:
    return measure.has_gradient if isinstance(measure, Loss) else measure._has_gradient


def has_gradient(measure: Measure, prediction: Tree, y: Tree) -> bool:
    """Whether the loss of predictions of this shape has a derivative that is not 0 by construction."""
    if not states_gradient(measure) or any(p.dtype.kind in "biu" for p in jax.tree.leaves(prediction)):
        return False
    slope = jax.make_jaxpr(lambda p, along: jax.jvp(lambda p: measure(p, y), (p,), (along,))[1])
    size = len(jax.tree.leaves(prediction))
    return any(depends(slope(prediction, prediction).jaxpr, [False] * size + [True] * size))


class _State(NamedTuple):
    params: Tree
    previous: Tree  # The last parameters with a finite risk and gradient.
    optimizer: Tree
    stopped: jax.Array


class _Step(NamedTuple):
    risk: jax.Array
    failed: jax.Array
    flat: jax.Array  # The gradient is exactly 0.
    converged: jax.Array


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
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must come from optax, as optax.adam(0.1) does, but it is {optimizer!r}.")
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, float_type()), start)
        leaves = jax.tree.leaves(start)
        if not leaves or not all(is_traced(leaf) or np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError(f"start must hold finite numbers to descend from, but it is {start!r}.")
        learner = checked_learner(make_learner(start), "What make_learner returns")
        return _Descent(as_partial(make_learner), start, optimizer, whole(steps, "steps")), learner

    def first(self) -> _State:
        return _State(self.start, self.start, self.optimizer.init(self.start), jnp.array(False))


@compiled
def _step(descent: _Descent, key: jax.Array, problem: Problem, run: Run, state: _State) -> tuple[_State, _Step]:
    measure, sample = problem.measures[0], replace(problem.sample, sizes=problem.sizes)
    prediction = jax.eval_shape(lambda: descent.make_learner(state.params)._fit(key, sample).prediction)
    if not has_gradient(measure, prediction, sample.y):
        raise ValueError(_NO_GRADIENT)

    def objective(params: Tree) -> tuple[jax.Array, Any]:
        result = estimated(key, replace(problem, learner=descent.make_learner(params)), run)
        return sign(measure) * result.risk, jnp.all(result.replicates.info.get("converged", True))

    (value, converged), gradient = jax.value_and_grad(objective, has_aux=True)(state.params)
    slopes = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
    stopped = state.stopped | ~jnp.isfinite(value) | ~jnp.isfinite(slopes).all()
    # Line searches and schedules that watch the objective ask for these.
    extras = {"value": value, "grad": gradient, "value_fn": lambda params: objective(params)[0]}
    optimizer = optax.with_extra_args_support(descent.optimizer)
    updates, memory = optimizer.update(gradient, state.optimizer, state.params, **extras)
    moved = _State(optax.apply_updates(state.params, updates), state.params, memory, stopped)
    state = choose(stopped, state._replace(params=state.previous, stopped=stopped), moved)
    return state, _Step(jnp.where(stopped, jnp.nan, sign(measure) * value), stopped, ~slopes.any(), converged)


@jax.jit
def _scanned(descent: _Descent, key: jax.Array, problem: Problem, run: Run) -> tuple[Tree, _Step]:
    body = jax.checkpoint(lambda state, _: _step(descent, key, problem, run, state))
    last, steps = lax.scan(body, descent.first(), length=descent.steps)
    return last.params, steps


def _looped(descent: _Descent, key: jax.Array, problem: Problem, run: Run) -> tuple[Tree, _Step]:
    """The same steps from Python, which leaves room for a progress bar and Ctrl-C."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    hidden = not watched if run.progress is None else not run.progress
    state, steps = descent.first(), []
    for _ in tqdm(range(descent.steps), unit=" steps", disable=hidden, delay=0 if run.progress else 3):
        state, step = _step(descent, key, problem, run, state)
        steps.append(jax.device_get(step))
    return state.params, jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *steps)


@pytree
class Tuning(Report):
    """The result of `tune`."""

    params: Tree
    learner: BaseLearner  # `make_learner(params)`.
    history: jax.Array  # The resampled risk before each step. Optimistic: it is what the descent minimised.
    failed: jax.Array  # Steps lost because the risk or its gradient was no longer finite.
    _flat: jax.Array
    _converged: jax.Array

    _title = "Tuning by gradient"

    def _table(self) -> dict[str, list[Any]]:
        return {
            "quantity": ["risk at the first step", "risk at the last step (optimistic)", "steps"],
            "value": [self.history[..., 0], self.history[..., -1], self.history.shape[-1]],
        }

    def _troubles(self) -> list[str]:
        troubles = {
            f"The risk or its gradient was not finite at step {len(self.history) - self.failed + 1}, so the descent "
            "stopped at the last finite one. Lower the learning rate, and keep penalties positive with jnp.exp.": (
                self.failed
            ),
            "The gradient was exactly 0 at every step: the risk does not depend smoothly on the parameters.": (
                self._flat
            ),
            "Some fits did not converge, so their gradients are off. Standardise the features.": not self._converged,
        }
        return [text for text, applies in troubles.items() if applies]

    def _notes(self) -> list[str]:
        honest = "The descent has seen these test rows. For an honest risk, resample gradient_tuned."
        return [honest, *self._troubles()]


def tune(
    key: jax.Array,
    make_learner: Callable[[Tree], BaseLearner],
    start: Tree,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    plan: plans.Plan = plans.KFold(5),
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
    weight: Any = None,
    test_weight: Any = None,
    run: Run = Run(),
) -> Tuning:
    """Descend the resampled risk of `make_learner(params)` from `start`, any tree of numbers, as a `Tuning`.

    Every step uses the same splits; under a bootstrap plan the risk is .632+. The default optimizer is Adam at
    rate 0.1, which suits logarithms of penalties. A new function or optimizer object compiles anew.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = tune(jax.random.key(0), lambda p: learners.ridge(jnp.exp(p)), 5.0, x, 2 * x,
    ...               loss=losses.squared, steps=10)
    >>> bool(result.params < 5), bool(result.history[-1] < result.history[0])
    (True, True)
    """
    key, (descent, learner) = random_key(key), _Descent.of(make_learner, start, optimizer, steps)
    if not states_gradient(measure := checked_criterion(loss, learner._target, plan)):
        raise ValueError(_NO_GRADIENT)
    problem = common_problem(learner._target, x, y, measure, plan, weight, test_weight)[0]
    check_run(run)
    traced = under_trace((key, descent, learner, problem))
    params, trail = (_scanned if traced else _looped)(descent, key, problem, run)
    converged = jnp.all(trail.converged | trail.failed)
    result = Tuning(params, make_learner(params), trail.risk, trail.failed.sum(), trail.flat.all(), converged)
    for note in [] if traced else result._troubles():
        warn(note)
    return result


class Descended(NamedTuple):
    """The model of `gradient_tuned`."""

    params: Tree
    model: Tree
    valid: jax.Array  # Whether the risk and its gradient were finite at the start.


@pytree
class GradientTuned(BaseLearner):
    descent: _Descent
    measure: Measure
    plan: plans.Plan
    classes: Target = static()

    def _predict(self, model: Descended, x: Tree) -> Tree:
        return unless(~model.valid, self.descent.make_learner(model.params)._predict(model.model, x))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        problem = inner_problem(self._target, sample, self.measure, self.plan)
        params, trail = _scanned(self.descent, jax.random.fold_in(key, 1), problem, Run())
        model, prediction, info = self.descent.make_learner(params)._fit(key, sample)
        info = info | {"diverged": trail.failed[-1] | info.get("diverged", False)}
        return Fit(Descended(params, model, ~trail.failed[0]), unless(trail.failed[0], prediction), info)


def gradient_tuned(
    make_learner: Callable[[Tree], BaseLearner],
    start: Tree,
    *,
    loss: Any,
    plan: plans.Plan = plans.KFold(5),
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
) -> BaseLearner:
    """A learner that runs `tune` on its training rows, and refits on them. Resample it for an honest risk.

    The model has `.params` and `.model`. `plan` works as in `tuned`.

    >>> from jaxrisk import learners, losses
    >>> learner = gradient_tuned(lambda p: learners.ridge(jnp.exp(p)), 5.0, loss=losses.squared, steps=10)
    >>> isinstance(learner, learners.BaseLearner)
    True
    """
    descent, learner = _Descent.of(make_learner, start, optimizer, steps)
    if not states_gradient(measure := checked_criterion(loss, learner._target, plan)):
        raise ValueError(_NO_GRADIENT)
    return GradientTuned(descent, measure, plan, learner._target)
