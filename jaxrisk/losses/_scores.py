"""What the scores of class scores have in common: a positive class, and perhaps a threshold."""

from collections.abc import Hashable
from dataclasses import field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.masked import any_weighted
from jaxrisk._pytree import Number, Tree, is_traced, pytree, replace, static
from jaxrisk.data._options import fraction, hyperparameter
from jaxrisk.data._schema import Labels
from jaxrisk.losses._classification import usable
from jaxrisk.losses._measure import Score, Traits


def if_usable(value: jax.Array, scores: jax.Array, is_class: jax.Array, weight: jax.Array) -> jax.Array:
    return xp.where(any_weighted(~usable(scores, is_class), weight), xp.nan, value)


def checked_column(column: int | None, classes: int) -> int:
    if column is None and classes > 2:
        raise ValueError(f"With {classes} classes, a threshold needs the class that it is for: pass positive= too.")
    if column is not None and column >= classes:
        raise ValueError(f"positive={column} names no class: the scores are of classes 0 to {classes - 1}.")
    return 1 if column is None else column


@pytree
class ClassScore(Score):
    """A score of class scores. Of two classes the second is positive, unless `using` names one."""

    _positive: Hashable = static(default=None, kw_only=True)  # A label,
    _column: int | None = static(default=None, kw_only=True)  # and its code once the labels are known.
    _threshold: Number | None = field(default=None, kw_only=True)

    def using(self, positive: Any = None, threshold: ArrayLike | None = None) -> "ClassScore":
        """This score for one class against the rest.

        Args:
            positive: the label of that class.
            threshold: a row is predicted positive if its probability reaches this; by default, if that class has the
                highest score. Scores of ranks or of calibration have none.

        Returns:
            The score with these settings.

        >>> from jaxrisk.losses import f1
        >>> scores, y = jnp.log(jnp.array([[0.8, 0.2], [0.6, 0.4]])), jnp.array([0, 1])
        >>> float(f1(scores, y)), float(f1.using(threshold=0.3)(scores, y))
        (0.0, 1.0)
        """
        score = self
        if positive is not None:
            if np.ndim(positive) or is_traced(positive):
                raise ValueError(f"positive must be one concrete label, but it is {positive!r}.")
            score = replace(score, _positive=np.asarray(positive).item(), _column=None)
        if threshold is not None:
            if self._traits.normalises:
                raise ValueError(f"{self._traits.name} predicts no class, so it takes no threshold.")
            threshold = hyperparameter(fraction(threshold, "threshold"), "threshold")
            score = replace(score, _threshold=threshold, _traits=self._traits._replace(takes="logits"))
        return score

    def _bind(self, labels: Labels | None) -> "ClassScore":
        positive: Any = self._positive
        if positive is None:
            return self
        if labels is None and isinstance(positive, int | float) and positive >= 0 and positive % 1 == 0:
            return replace(self, _column=int(positive))
        if positive not in (labels or ()):
            raise ValueError(f"positive={positive!r} is not among the labels {labels or '0, 1, ...'}.")
        return replace(self, _column=(labels or ()).index(positive))

    def _describe(self, labels: Labels | None) -> str:
        """What follows the name in a caption."""
        positive = labels[1] if self._positive is None and labels and len(labels) == 2 else self._positive
        parts = [] if positive is None else [f"positive class {positive!r}"]
        if self._threshold is not None and not is_traced(self._threshold):
            parts.append(f"threshold {self._threshold:g}")
        return f" ({', '.join(parts)})" if parts else ""

    @property
    def _options(self) -> dict[str, Any]:
        """The arguments of `fn` that `using` has set."""
        column = self._bind(None)._column if self._column is None else self._column
        options = {"column": column, "threshold": self._threshold}
        return {name: value for name, value in options.items() if value is not None}

    def __call__(self, prediction: Tree, y: Tree, weight: ArrayLike | None = None) -> jax.Array:
        return Score.__call__(replace(self, fn=partial(self.fn, **self._options)), prediction, y, weight)


OF_CLASSES = Traits(
    takes="class scores", range=(0, 1), has_gradient=False, needs_several_rows=True, weighs_classes=True
)
