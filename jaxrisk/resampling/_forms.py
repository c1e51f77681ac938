"""What a learner's predictions are, and the form in which those of several fits can be averaged."""

from typing import Literal

import jax

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import float_type, single_column
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import plain_fit
from jaxrisk.losses._probabilities import as_logits
from jaxrisk.resampling._problem import Problem

Kind = Literal["values", "logits", "margins", "labels", "hazards"]


def kind_of_predictions(target: Target, prediction: Tree, y: Tree) -> Kind:
    """A user's code does not say, so there the shapes tell."""
    if target.classifies:
        return "margins" if target.margins else "logits"
    if not target.own:
        return "hazards" if target.outcome == "survival" else "values"
    if not hasattr(prediction, "shape") or not hasattr(y, "shape"):
        raise ValueError("This method needs y and the predictions each as one array, not as a tree of them.")
    if prediction.dtype.kind != "f":
        return "labels"
    return "logits" if prediction.size > y.size else "hazards" if prediction.size < y.size else "values"


def kind_of(learner: BaseLearner, problem: Problem) -> Kind:
    target = learner._target
    prediction = None
    if target.own and not target.classifies:
        sample = problem.sample.told(sizes=problem.sizes)
        prediction = jax.eval_shape(lambda sample: plain_fit(learner, jax.random.key(0), sample).prediction, sample)
    return kind_of_predictions(target, prediction, problem.sample.y)


def averageable(prediction: jax.Array, kind: Kind) -> jax.Array:
    """Probabilities for logits."""
    if kind == "logits":
        return xp.softmax(as_logits(prediction))
    return single_column(xp.asarray(prediction, float_type()))
