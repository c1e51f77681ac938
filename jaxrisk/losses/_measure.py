"""The two kinds of measure, and what the estimators may assume about each."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.derivatives import fixed_unless
from jaxrisk._numerics.host import needing_jax
from jaxrisk._pytree import Tree, as_partial, assign, pytree, replace, row_count, static
from jaxrisk.data._arrays import float_type
from jaxrisk.data._options import function, one_of
from jaxrisk.data._schema import Labels
from jaxrisk.losses._coupling import reads_other_rows
from jaxrisk.losses._on_host import host_score
from jaxrisk.losses._probabilities import as_logits

_FLOOR = float(np.finfo(float).eps)  # Of probabilities, as in scikit-learn's log loss.


class Traits(NamedTuple):
    """What a measure states about itself. The defaults assume nothing, as befits a user's function."""

    name: str | None = None
    takes: Literal["values", "class scores", "logits"] | None = None
    range: tuple[float, float] = (-math.inf, math.inf)
    range_of_two: tuple[float, float] | None = None  # With two classes, if that is narrower.
    has_gradient: bool = True
    binary: bool = False  # Each row's loss is 0 or 1.
    quadratic: bool = False  # It is the mean squared residual, for which some sums have a closed form.
    needs_several_rows: bool = False
    normalises: bool = False  # It takes the scores of more than two classes for logits.
    chance: float | None = None  # Its value for predictions that say nothing about the targets, if that is fixed.
    weighs_classes: bool = False  # Its precision rests on the rarest class.
    best_at_mean: bool = False  # It is a Bregman divergence: the loss of the targets' mean, plus that against the mean.
    of_own: bool = False  # It takes logits from a user's code, which may give probabilities in their place.

    @property
    def is_finite(self) -> bool:
        """Whether finite predictions give a finite value, or else none."""
        return self.name in ("curve", "calibration_intercept", "calibration_slope") or math.isfinite(np.ptp(self.range))

    @property
    def of_classes(self) -> bool:
        return self.takes in ("class scores", "logits")

    @property
    def picks_highest(self) -> bool:
        """Whether it looks only at which class has the highest score."""
        return self.takes == "class scores" and not (self.normalises or self.has_gradient)


def _taken(prediction: Tree, traits: Traits) -> Tree:
    if not traits.of_own:
        return prediction
    return as_logits(prediction) if traits.normalises else as_logits(prediction, _FLOOR)  # A floor would tie ranks.


def _is_users(measure: "Measure") -> bool:
    module = getattr(getattr(measure.fn, "func", None), "__module__", None)
    return measure._traits.name is None and not str(module).startswith("jaxrisk.")


@pytree
class Loss:
    """A loss for each row. Users pass bare functions; built-in losses say more about themselves."""

    fn: Callable[..., jax.Array]
    _traits: Traits = static(default=Traits(), repr=False)

    higher_is_better = False

    def __post_init__(self) -> None:
        assign(self, fn=(fn := as_partial(self.fn)), __doc__=fn.func.__doc__)  # For help(losses.squared).

    def _bind(self, labels: Labels | None) -> "Measure":
        """On the host, once: this measure for class codes that stand for these labels."""
        narrower = self._traits.range_of_two if len(labels or ()) == 2 else None
        return replace(self, _traits=self._traits._replace(range=narrower)) if narrower else self

    def __call__(self, prediction: Tree, y: Tree) -> jax.Array:
        with needing_jax("loss", "Write it with jax.numpy, or use losses.Score(fn, False, host=True)."):
            values = xp.asarray(self.fn(_taken(prediction, self._traits), y), float_type())
        rows = row_count(y) if np.ndim(jax.tree.leaves(y)[0]) else len(y)
        if values.shape != (rows,):
            raise ValueError(
                f"loss must return one number for each row, shape ({rows},), but returned {values.shape}. "
                "Do not average over rows, and mind that (n,) - (n, 1) is (n, n). For a score of a whole "
                "sample, use losses.Score."
            )
        if _is_users(self) and reads_other_rows(self.fn, prediction, y, rows, weighted=False):
            raise ValueError(
                "With this loss, one row's value depends on other rows, as with InfoNCE or a mean over the batch. A "
                "loss is handed rows that must not count, so they would leak into it. Give each row its own "
                "negatives. Or, to measure, write a losses.Score that ignores rows of weight 0; and to train, write "
                "the loop in Learner.from_rows."
            )
        return values

    def _where(self, matters: jax.Array, prediction: Tree, y: Tree) -> jax.Array:
        """Each row's loss. If that of a row that does not matter is NaN, the derivatives stay finite."""
        return self(*fixed_unless(matters, (prediction, y)))


@pytree
class Score:
    """A score of a whole sample, such as AUC, which is no mean of the rows' losses.

    Args:
        fn: `fn(prediction, y, weight)` gives a number, NaN where undefined. It sees all rows and must ignore those
            of weight 0. If it gives a vector, so does each estimate, and it cannot choose among learners.
        higher_is_better: None is for scores with no better direction, such as a calibration slope, which allow
            neither selection nor .632+.
        host: `fn` takes NumPy arrays, and runs in Python for each replicate. It then has no gradient. It
            sees only the rows that count, with a bootstrap's repeats written out.

    >>> worst = Score(lambda p, y, w: jnp.max(jnp.where(w > 0, abs(p - y), 0)), higher_is_better=False)
    >>> float(worst(jnp.array([1.0, 5.0]), jnp.array([0.0, 0.0]), jnp.array([1.0, 0.0])))
    1.0
    """

    fn: Callable[..., jax.Array]
    higher_is_better: bool | None = static()
    host: bool = static(default=False)
    _traits: Traits = static(default=Traits(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.higher_is_better not in (True, False, None):
            raise ValueError(f"higher_is_better must be True, False or None, but it is {self.higher_is_better!r}.")
        assign(self, fn=(fn := function(self.fn, "fn", "fn(prediction, y, weight)")), __doc__=fn.func.__doc__)
        if one_of(self.host, "host", (False, True)):
            assign(self, _traits=self._traits._replace(has_gradient=False))

    def _bind(self, labels: Labels | None) -> "Measure":
        return self

    def __call__(self, prediction: Tree, y: Tree, weight: ArrayLike | None = None) -> jax.Array:
        weight = xp.ones(row_count(y)) if weight is None else xp.asarray(weight, float_type())
        prediction = _taken(prediction, self._traits)
        with needing_jax("The score", "For a NumPy function, pass host=True to losses.Score."):
            value = (partial(host_score, self.fn) if self.host else self.fn)(prediction, y, weight)
        value = xp.asarray(value, float_type())
        is_by_rows = _is_users(self) and value.shape == weight.shape and len(weight) > 1
        if value.ndim > 1 or value.size == 0 or is_by_rows:
            raise ValueError(
                f"A Score must return one number or a vector for the sample, but returned shape {value.shape}. For a "
                "number for each row, pass the function itself as the loss."
            )
        if _is_users(self) and not self.host and reads_other_rows(self.fn, prediction, y, len(weight), weighted=True):
            raise ValueError(
                "This Score depends on rows of weight 0, so training rows would leak into the test score. Weight "
                "every sum and mask every comparison in it, or pass host=True, which hands it only the rows that count."
            )
        return value


Measure = Loss | Score
M = TypeVar("M", bound=Measure)


def as_measure(loss: object) -> Measure:
    if isinstance(loss, Loss | Score):
        return loss
    if not callable(loss):
        raise ValueError(f"loss must be one function, such as losses.squared, or a Score, but it is {loss!r}.")
    return Loss(loss)


def for_own_learner(measure: M) -> M:
    """`measure` for predictions that may be probabilities."""
    takes_logits = measure._traits.takes == "logits" or measure._traits.normalises
    return replace(measure, _traits=measure._traits._replace(of_own=True)) if takes_logits else measure


def sign(measure: Measure) -> int:
    """The factor that makes lower better."""
    if measure.higher_is_better is None:
        raise ValueError("A Score with higher_is_better=None has no better direction, so it cannot choose.")
    return -1 if measure.higher_is_better else 1
