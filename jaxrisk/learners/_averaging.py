"""Averages of several models' predictions, where a user's code does not say whether those are class scores."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Flag, Tree, pytree
from jaxrisk.data._arrays import single_column
from jaxrisk.learners._responses import average
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._probabilities import are_probabilities, as_logits


def scores_classes(stack: Tree, sample: Sample) -> Flag:
    """Whether each member's prediction has a score for every class, and the training rows' `y` names one of those."""
    if not hasattr(stack, "shape") or not hasattr(sample.y, "shape"):
        return False
    y = single_column(sample.y)
    if stack.shape[1:-1] != y.shape or stack.shape[-1] < 2:
        return False
    is_label = (y % 1 == 0) & (y < stack.shape[-1]) & ((y >= 0) | (y.ndim > 1))  # Negative tokens are padding.
    return jnp.all(is_label.reshape(len(y), -1).all(axis=1) | (sample.weight == 0))


def average_of_own(weights: jax.Array, stack: Tree, classifies: Flag) -> Tree:
    """Class scores are averaged as probabilities. The result is logits, unless all members give probabilities."""
    plain = average(weights, stack, False)
    if classifies is False:
        return plain
    of_logits = average(weights, jax.vmap(as_logits)(stack), True)
    return jnp.where(classifies & ~jax.vmap(are_probabilities)(stack).all(), of_logits, plain)


@pytree
class Members:
    """Stacked models, which it stands in for, and what `scores_classes` found. At `predict` there is no `y` to ask."""

    _models: Tree
    _classifies: jax.Array  # The same for each member, so that all leaves have the members' axis.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._models, name)

    def __getitem__(self, key: Any) -> Any:
        return self._models[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def __repr__(self) -> str:
        return repr(self._models)


def noted(models: Tree, classifies: Flag, count: int) -> Tree:
    """`models`, with a finding that only their data could give."""
    return models if isinstance(classifies, bool) else Members(models, jnp.full(count, classifies))


def as_noted(models: Tree, classifies: bool) -> tuple[Tree, Flag]:
    """The bare models, and their finding if they have one."""
    return (models._models, models._classifies.all()) if isinstance(models, Members) else (models, classifies)
