"""Experiments that show whether a learner keeps to the protocol."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, static
from jaxrisk._report import Report
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import checked_sample, fit_sample, predictions
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import exact_fit, shared_work
from jaxrisk.learners._sample import Facts, Outer, Sample

_FEWEST = 6
# Fractions of the predictions' spread. Shared work also moves the start of a solver that stops at a tolerance.
_ROUNDING = 1e-3
_SOLVER = 1e-2


@pytree
class LearnerCheck(Report):
    """The result of `check_learner`.

    Attributes:
        weight_is_duplicate: whether weights give the same fit as writing the rows out that often.
    """

    weight_is_duplicate: bool = static()

    _title = "The learner ignores rows of weight 0 and predicts each row by itself"
    _shown = ("weight_is_duplicate",)


@compiled
def _fit(learner: BaseLearner, everyone: Sample, weight: jax.Array, x: Tree, state: Tree) -> Tree:
    """One replicate, run as an estimator runs it: its model, and its predictions for the sample and for `x`."""

    def replicate(weight: jax.Array) -> Tree:
        fit = exact_fit(learner, state, jax.random.key(0), everyone.resampled(weight, everyone.outer.sizes))
        return fit.model, fit.prediction, learner._predict(fit.model, x)

    return jax.tree.map(lambda leaf: leaf[0], jax.vmap(replicate)(weight[None]))


@compiled
def _prepared(learner: BaseLearner, sample: Sample) -> Tree:
    return shared_work(learner, jax.random.key(0), sample.told(sizes=None)).state


def _table(tree: Tree) -> np.ndarray:
    return np.concatenate([np.asarray(a, float).reshape(len(a), -1) for a in jax.tree.leaves(tree)], axis=1)


def _rows(tree: Tree, index: np.ndarray) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def _gap(before: np.ndarray, after: np.ndarray, tolerance: float) -> float:
    """The largest difference, or 0 if it is within rounding."""
    finite = before[np.isfinite(before)]
    differs = before != after
    gap = np.abs(before[differs] - after[differs]).max(initial=0)
    return 0 if gap <= tolerance * finite.std() + 1e-5 * np.abs(finite).max() else gap


def _altered(x: Tree, y: Tree, held: np.ndarray) -> Iterator[tuple[Tree, Tree, bool]]:
    """The data with other values in the held rows, and whether those are surely valid input."""
    by_x, by_y = (np.lexsort(_table(tree).T) for tree in (x, y))
    # Copies of a real row are valid whatever the columns mean.
    rows = np.arange(len(held))
    for end in (0, -1):
        yield _rows(x, np.where(held, by_x[end], rows)), _rows(y, np.where(held, by_y[end], rows)), True

    def beyond(leaf: Any) -> np.ndarray:
        leaf = np.array(leaf)
        if leaf.dtype.kind == "f":
            leaf[held] += 2 * np.ptp(leaf, axis=0)
        return leaf

    # Only new extremes show a minimum or maximum taken over all rows. Whole numbers in `y` may be labels.
    yield jax.tree.map(beyond, x), jax.tree.map(beyond, y) if (_table(y) % 1).any() else y, False


@public
def check_learner(learner: LearnerLike, x: Tree, y: Tree = None) -> LearnerCheck:
    """Fit with a third of the rows at weight 0, alter those rows, and raise `ValueError` if anything moves.

    It also raises if one row's prediction or training loss depends on other rows. It takes a few fits, on concrete
    data. Passing is evidence, not proof.

    Args:
        learner: your own `Learner`.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.

    Returns:
        A `LearnerCheck`.

    >>> from jaxrisk import learners
    >>> check_learner(learners.constant(), np.zeros(6), np.arange(6.0)).weight_is_duplicate
    True
    """
    if is_traced((learner, x, y)):
        raise ValueError("check_learner compares values, so call it outside jit, vmap and grad.")
    sample = checked_sample([learner := checked_learner(learner)], x, y)[0]
    if learner._target.hosted:  # An estimator is handed its training rows alone, with repeats written out.
        fit_sample(jax.random.key(0), learner, sample)
        return LearnerCheck(True)
    x = sample.x
    y = sample.y
    n = len(sample.weight)
    if n < _FEWEST:
        raise ValueError(f"check_learner needs at least {_FEWEST} rows, but there are {n}.")
    # Taking turns along `y` leaves every class some rows to train on.
    rank = np.argsort(np.lexsort([np.random.default_rng(0).random(n), *_table(y).T]))
    counts = np.array([2, 0, 1, 1, 0, 1])[rank % 6]
    held = counts == 0

    def fit(shared: bool, seen_x: Tree, seen_y: Tree, counts: np.ndarray = counts) -> tuple[Tree, np.ndarray]:
        """The model, and its predictions for `x`, then for the sample's training rows."""
        weight: Any = counts.astype(sample.weight.dtype)
        everyone = Sample(
            seen_x, seen_y, np.ones_like(weight), Facts(sample.facts.columns), Outer(sizes=(int(counts.sum()),))
        )
        model, own, fresh = _fit(learner, everyone, weight, x, _prepared(learner, everyone) if shared else None)
        return model, np.concatenate([_table(fresh), _table(own)[counts > 0]])

    model, plain = fit(False, x, y)
    if np.isnan(plain).any() or not np.isfinite(plain).any(axis=1).all():
        raise ValueError("The predictions are not finite when some rows have weight 0. Does fit divide by it?")
    altered = [
        (new_x, new_y)
        for new_x, new_y, valid in _altered(x, y, held)
        if valid or not np.isnan(fit(False, new_x, new_y)[1]).any()
    ]

    prediction = predictions(learner, model, x)
    table = _table(prediction)
    turned = np.roll(np.arange(n), 1)
    pairs = [(table[~held], _table(predictions(learner, model, new_x))[~held]) for new_x, _ in altered]
    for before, after in [*pairs, (table[turned], _table(predictions(learner, model, _rows(x, turned))))]:
        if gap := _gap(before, after, _ROUNDING):
            raise ValueError(
                f"One row's prediction depends on other rows: it moved by {gap:.3g} when they changed. Compute "
                "means and scales in fit and keep them in the model; run BatchNorm on its stored statistics."
            )
    for data in altered:
        if gap := _gap(plain, fit(False, *data)[1], _ROUNDING):
            raise ValueError(
                f"Rows of weight 0 change the fit: predictions moved by {gap:.3g} when they did, so test rows "
                "would leak into training. Weight every mean, scale and loss, or use Learner.from_rows."
            )
    if jax.eval_shape(_prepared, learner, sample) is not None:
        for data in [(x, y), *altered]:
            if gap := _gap(plain, fit(True, *data)[1], _SOLVER):
                raise ValueError(
                    f"The work shared by replicates moves predictions by {gap:.3g}, which is more than rounding. "
                    "Rows of weight 0 may leak through it. Standardise the features and check again."
                )

    written_out = np.repeat(np.arange(n), counts)
    # Padding to `n` saves a compilation, but would hide a user's division by the number of rows.
    index = written_out if learner._target.own else np.resize(written_out, n)
    try:
        repeated = fit(False, _rows(x, index), _rows(y, index), np.arange(len(index)) < len(written_out))[1]
    except (TypeError, ValueError):  # The learner is tied to these `n` rows, as by strata of its own.
        return LearnerCheck(False)
    return LearnerCheck(not _gap(plain[:n], repeated[:n], _SOLVER))
