"""A weighted average of candidates, as a learner."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk import losses, plans
from jaxrisk._diagnostics import HEALTHY
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import Flag, Tree, choose, is_traced, pytree, replace, static, take
from jaxrisk.data._arrays import float_type
from jaxrisk.data._labels import Target
from jaxrisk.learners._averaging import as_noted, average_of_own, noted, scores_classes
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._protocol import Fit, Shared, Tags, exact_fit
from jaxrisk.learners._responses import average
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import Loss, Measure, for_own_learner, sign
from jaxrisk.resampling._problem import LossFunction, Problem
from jaxrisk.selection._assess import FIVE_FOLDS, assess_inside, checked_criterion
from jaxrisk.selection._candidates import Candidates, Family, Names, States
from jaxrisk.selection._tune import has_gradient

_STEPS = 300


def _mixed(weights: jax.Array, predictions: Tree, of_logits: Flag, own: bool) -> Tree:
    return average_of_own(weights, predictions, of_logits) if own else average(weights, predictions, bool(of_logits))


@pytree
class _Stacking:
    """The held-out risk of an average, as a function of its weights."""

    predictions: Tree
    y: Tree
    weight: jax.Array
    measure: Measure
    found: jax.Array | None  # Whether a user's predictions are class scores, if only the data could tell.
    of_logits: bool = static()
    own: bool = static()

    def __call__(self, weights: jax.Array) -> jax.Array:
        prediction = _mixed(weights, self.predictions, self.of_logits if self.found is None else self.found, self.own)
        if isinstance(self.measure, Loss):
            return weighted_mean(self.measure(prediction, self.y), self.weight)
        return sign(self.measure) * self.measure(prediction, self.y, self.weight)


def _on_simplex(point: jax.Array, usable: jax.Array) -> jax.Array:
    """The nearest weights that are 0 or more, sum to 1, and leave out what is not usable."""
    point = jnp.where(usable, point, -jnp.inf)
    point = jnp.maximum(point - point.max(), -2)
    above = (point >= point[:, None]) | np.eye(len(point), dtype=bool)  # In place of a sort, which is slow on CPU.
    return jnp.maximum(point - jnp.max((jnp.sum(above * point, axis=1) - 1) / above.sum(axis=1)), 0)


def _along(face: jax.Array, move: jax.Array) -> jax.Array:
    return face * (move - weighted_mean(move, face)[..., None])


@jax.custom_jvp
def _learned(risk: _Stacking, usable: jax.Array) -> jax.Array:
    """Projected gradient descent with momentum, in which a step that does not help is taken back."""
    descent = jax.value_and_grad(risk)

    def step(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weights, value, slope, velocity, rate = state
        trial = _on_simplex(weights + 0.9 * velocity - rate * slope, usable)
        found, gradient = descent(trial)
        shorter = jnp.where(velocity.any(), rate, rate / 4)  # The momentum may have been at fault.
        onward = trial, found, gradient, trial - weights, 1.2 * rate
        return choose(found < value, onward, (weights, value, slope, 0 * velocity, shorter))

    weights = usable.astype(float_type()) / usable.sum()
    value, slope = descent(weights)
    rate = 1 / (jnp.abs(_along(usable, slope)).max() + 1e-6 * jnp.abs(slope).max() + 1e-30)
    weights = lax.fori_loop(0, _STEPS, step, (weights, value, slope, 0 * weights, rate))[0]
    return weights * jnp.where(jnp.isfinite(value), 1, jnp.nan)


@_learned.defjvp
def _learned_jvp(primals: tuple[_Stacking, jax.Array], tangents: Tree) -> tuple[jax.Array, jax.Array]:
    """The weights move so that the risk stays flat along the face of the simplex that they lie on."""
    risk = primals[0]
    weights = _learned(*primals)
    eye = jnp.eye(len(weights))
    onto = _along(weights > 0, eye) * (weights > 0)[:, None]
    push = jax.jvp(lambda risk: jax.grad(risk)(weights), (risk,), (tangents[0],))[1]
    hessian = dot(onto, dot(jax.hessian(risk)(weights), onto))
    scale = jnp.where(onto.any(), jnp.trace(hessian), 1)
    # The small ridge serves candidates that predict alike.
    return weights, -dot(dot(solve(hessian / scale + eye - onto + 1e-6 * eye, onto).T, onto) / scale, push)


class Average(NamedTuple):
    """The model of `averaged`."""

    weights: jax.Array
    models: tuple[Tree, ...]  # Stacked, for each set of candidates that differ only in leaves.


@pytree
class Averaged(BaseLearner):
    candidates: Candidates
    weights: Any
    measure: Measure | None
    plan: plans.Plan | None
    classifies: bool = static()

    _tags = Tags(follows_lineage=True, shares_without_y=True)

    @property
    def _target(self) -> Target:
        return self.candidates.target

    @property
    def _members(self) -> list[BaseLearner]:
        return self.candidates.kinds

    @property
    def _of_logits(self) -> bool:
        return (self.classifies or self._target.logits) and not self._target.margins

    def _mix(self, weights: jax.Array, predictions: Tree, of_logits: Flag) -> Tree:
        if self.classifies and (jnp.ndim(predictions) < 3 or predictions.shape[-1] < 2):
            raise ValueError("To be averaged, classifiers must predict scores of shape (rows, classes), not labels.")
        return _mixed(weights, predictions, of_logits, self._target.own)

    def _predict(self, model: Average, x: Tree) -> Tree:
        def of_family(family: Family, models: Tree) -> Tree:
            return family.map(lambda learner, index: learner._predict(take(models, index), x))

        models, of_logits = as_noted(model.models, self._of_logits)
        stacks = list(map(of_family, self.candidates.families, models))
        return self._mix(model.weights, self.candidates.in_order(stacks), of_logits)

    def _weights(self, state: States, key: jax.Array, sample: Sample, of_logits: Flag) -> jax.Array:
        if self.measure is None or self.plan is None:
            return self.weights
        problem = Problem.inside(sample, self.measure, self.plan)
        found = assess_inside(key, self.candidates, state, replace(problem, keeps_predictions=True))
        usable = jnp.isfinite(found.risk)
        predictions, tested = found.known(found.predictions)
        measure = problem.measures[0]
        one = jax.tree.map(lambda leaf: leaf[0], predictions)
        if not has_gradient(measure, one, sample.y):
            if not self.classifies:
                raise ValueError("The loss has no gradient to learn weights from. Use a smooth one, or weights=.")
            measure = losses.brier if self._of_logits else losses.hinge
            measure = for_own_learner(measure) if self._target.own else measure
        known = None if isinstance(of_logits, bool) else of_logits
        kind = known, self._of_logits, self._target.own
        return _learned(_Stacking(predictions, sample.y, sample.weight * tested, measure, *kind), usable)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: States, key: jax.Array, sample: Sample) -> Fit:
        def fit_family(family: Family, states: Tree) -> Fit:
            return family.map(lambda learner, index: exact_fit(learner, family.pick(states, index), key, sample))

        candidates = self.candidates
        fits = [fit_family(*pair) for pair in candidates.with_states(state)]
        predictions = candidates.in_order([f.prediction for f in fits])
        is_unsaid = self._target.own and not self._target.margins
        of_logits = self._of_logits or (is_unsaid and scores_classes(predictions, sample))
        weights = self._weights(state, jax.random.fold_in(key, 1), sample, of_logits)
        info = {"weights": weights}
        for name, healthy in HEALTHY.items():
            if any(name in f.info for f in fits):
                pairs = zip(fits, candidates.families, strict=True)
                flags = candidates.in_order([f.info.get(name, np.full(len(family), healthy)) for f, family in pairs])
                info[name] = healthy ^ jnp.any((flags != healthy) & (weights > 0))
        models = noted(tuple(f.model for f in fits), of_logits, len(weights))
        return Fit(Average(weights, models), self._mix(weights, predictions, of_logits), info)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared(self.candidates.shared_work(key, sample))


def _given(weights: Any, names: Names) -> Any:
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise ValueError(f"weights must name the candidates {list(names)}, but names {list(weights)}.")
        weights = [weights[name] for name in names]
    array = jnp.asarray(weights, float) if is_traced(weights) else np.asarray(weights, float_type())
    if array.shape != (len(names),):
        raise ValueError(f"weights must be {len(names)} numbers, one for each candidate: got shape {array.shape}.")
    if not is_traced(array) and not (array.min() >= 0 and 0 < array.sum() < np.inf):
        raise ValueError(f"weights must be finite, 0 or more, and not all 0, but they are {array.tolist()}.")
    return array / array.sum()


def averaged(
    candidates: Mapping[Any, LearnerLike],
    *,
    loss: LossFunction | None = None,
    plan: plans.Plan = FIVE_FOLDS,
    weights: ArrayLike | Sequence[float] | Mapping[Any, float] | None = None,
) -> BaseLearner:
    """A learner that fits every candidate and averages their predictions; logits as probabilities.

    Args:
        candidates: a dict of name to learner, such as `grid` makes.
        loss: what the weights minimise on held-out predictions. A classification loss with no gradient is replaced by
            `brier`, or for margins by `hinge`.
        plan: holds those predictions out, as in `tuned`.
        weights: fixed weights in place of that search: a list, or a dict by name. They are scaled to sum to 1.

    Returns:
        A learner whose model has the `.weights`.

    References:
        Breiman (1996), "Stacked regressions".

    >>> from jaxrisk import learners
    >>> learner = averaged({"mean": learners.constant(), "line": learners.ridge(0.0)}, weights=[3, 1])
    >>> model = learner.fit(jax.random.key(0), [0.0, 2.0], [0.0, 8.0])
    >>> round(float(learner.predict(model, [2.0])[0]), 3)
    5.0
    """
    stacked, names = Candidates.of(candidates)
    if loss is None and weights is None:
        raise ValueError("averaged needs weights=, or a loss= to learn them with.")
    measure = None if loss is None else checked_criterion(loss, stacked.target, plan)
    # The loss may tell that a user's learners classify.
    classifies = stacked.target.classifies or (measure is not None and measure._traits.of_classes)
    if weights is None:
        return Averaged(stacked, None, measure, plan, classifies)
    return Averaged(stacked, _given(weights, names), None, None, classifies)
