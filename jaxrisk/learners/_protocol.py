"""The protocol between learners and estimators, and fits through it."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import jax
from jax.typing import ArrayLike

from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.branching import fall_back, when
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._columns import Columns, numbered, refuse_categories, require_numbers
from jaxrisk.data._labels import Ids, Target
from jaxrisk.data._schema import Labels
from jaxrisk.learners._lineage import Affine, Lineage, Mixing


@pytree
class Sample:
    """All `n` rows, and what one fit makes of them."""

    x: Tree
    y: Tree
    weight: jax.Array
    groups: Ids = None  # The outer plan's, for plans inside a learner.
    # If the weights are whole counts: every total they can have. Else None.
    sizes: tuple[int, ...] | None = static(default=None)
    affine: Affine | None = None
    whole: bool = static(default=False)  # These are the very weights that `_prepare` saw.
    # For plans and losses inside a learner: the rows to leave before a test if they are in time order, and the labels.
    gap: int | None = static(default=None)
    labels: Labels | None = static(default=None, repr=False)
    pair_rows: int | None = static(default=None, repr=False)  # No two classes have more rows than this, if it is known.
    factors: Weights | None = None  # `weight` as a product, for a learner that `_predicts_affinely` on many rows.
    mixing: Mixing | None = None  # In place of `affine`, once a step has done more than shift and scale.
    columns: Columns | None = static(default=None)  # If the boundary has described them.
    y_varies: bool = static(default=False)  # Each replicate has other targets, so shared work must not read these.
    periods: bool = static(default=False)  # `groups` count through time, whatever the order of the rows.
    host: Any = None  # A `HostLink`, if a scikit-learn estimator is among the learners.
    given: jax.Array | None = None  # Once a plan has drawn from the rows: the weights that they had before.

    def resampled(self, counts: jax.Array, sizes: tuple[int, ...] | None = None) -> "Sample":
        """With each row there so often."""
        given = self.weight if self.given is None else self.given
        return replace(self, weight=counts * self.weight, given=given, sizes=sizes, whole=False)

    def telling_host(self, **facts: Any) -> "Sample":
        """With these fields of its `HostLink`, if it has one. The user's own rows do not change when `x` or `y` do."""
        return self if self.host is None else replace(self, host=replace(self.host, **facts))

    @property
    def described(self) -> Columns:
        return self.columns or numbered(sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x)))

    @property
    def lineage(self) -> Lineage:
        """None if no linear step came just before."""
        return self.mixing or self.affine

    def without_lineage(self) -> "Sample":
        return replace(self, affine=None, mixing=None)

    @property
    def weights(self) -> Weights:
        """For sums over rows that need not hold a replicate's `weight` whole."""
        return self.factors or Weights.of(self.weight)

    @property
    def features(self) -> jax.Array:
        return columns(self.x)

    @property
    def source(self) -> jax.Array:
        """The columns that shared work is about."""
        return self.features if self.affine is None else self.affine.source


@pytree
class Unshared:
    """The state of a learner whose features differ between replicates: take the fast path that needs no shared work."""


class Fit(NamedTuple):
    model: Tree
    prediction: Tree  # For all `n` rows of the sample.
    info: dict[str, jax.Array]
    exact: Any = True  # A `Flag`: if false, the rest is void and the plain path must be taken. None once settled.


Effect = Literal["fixed", "linear", "general"]


class BaseLearner:
    """The type of every learner. For one of your own, use `jaxrisk.Learner`."""

    _follows_affine: ClassVar[bool] = False  # Its shared work survives linear steps, through `Sample.affine`.
    _follows_mixing: ClassVar[bool] = False  # Likewise through `Sample.mixing`.
    _takes_unshared: ClassVar[bool] = False  # It has a fast path for after any step.
    _shares_without_y: ClassVar[bool] = False  # Its shared work holds even if `Sample.y_varies`.
    _takes_gaps: ClassVar[bool] = False  # `x` may hold NaN.
    _ignores_constants: ClassVar[bool] = False  # A column that is constant in training never moves a prediction.
    _learns_from_x: ClassVar[bool] = True
    _learns_from_y: ClassVar[bool] = True
    _is_always_exact: ClassVar[bool] = False  # So its shared work is worth using whatever step comes next.
    # Its predictions are a matrix times the features, plus a constant. Many rows can then be scored in blocks.
    _predicts_affinely = False
    # Of the candidates that it chooses among. They stay on the host, so that new ones compile nothing.
    _names: tuple[str, ...] | None = None

    def fit(self, key: jax.Array, x: Tree, y: Tree, weight: ArrayLike | None = None) -> Tree:
        """Fit once, as `jaxrisk.fit` does.

        Args:
            key: a JAX key, or an integer seed.
            x: the features: an array, a frame or a tree of them, with `n` rows.
            y: the targets or class labels, one for each row.
            weight: `(n,)` weights. A row of weight 0 is absent, and one of weight 2 is there twice.

        Returns:
            The model, for `predict` and `evaluate`. If it has labels or column names to remember, it is a `Model`.
        """
        from jaxrisk.learners._boundary import fit

        return fit(key, self, x, y, weight)

    @public
    def predict(self, model: Tree, x: Tree) -> Tree:
        """A fitted model's predictions.

        Args:
            model: what `fit` gave, or the `.model` of a result.
            x: rows with the columns of the fit. Named columns are matched by name.

        Returns:
            One for each row. A classifier gives scores of shape `(rows, classes)`, in the order of the model's
            `.labels`. `jaxrisk.predict` also gives probabilities or labels.
        """
        from jaxrisk.learners._boundary import predict

        return predict(self, model, x)

    @property
    def _target(self) -> Target:
        """What it takes as `y`, and what it predicts."""
        return Target()

    def _bind(self, later: Sequence["BaseLearner"]) -> "BaseLearner":
        """On the host, once: this learner as a step of a pipeline, which ends with these."""
        return self

    @property
    def _members(self) -> Sequence["BaseLearner"]:
        """The learners inside it that get the very `x` that it does."""
        return ()

    def _passes_on(self, columns: Columns) -> Columns | None:
        """Refuse columns that it cannot take. A step also describes those that it makes, if it can."""
        for member in self._members:
            member._passes_on(columns)
        if not self._members:
            require_numbers(columns, "the learner", self._takes_gaps)
            refuse_categories([c.name for c in columns if c.kind == "category" and len(c.levels) > 2])
        return None

    def _effect(self, sample: Sample) -> Effect:
        """As a step: "fixed" gives every replicate the same features, and "linear" is a `LinearStep`."""
        return "general"

    def _prepare(self, key: jax.Array, sample: Sample) -> Tree:
        """Work on all rows that replicates share, or None. It may change their answers by rounding only."""
        return None

    def _train(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        """One fit. Without `state` it is the plain path, which is always exact; so is the fit of a `whole` sample.

        Any other fit with `state` runs under `vmap`.
        """
        raise NotImplementedError

    def _predict(self, model: Tree, x: Tree) -> Tree:
        raise NotImplementedError


class Estimator(Protocol):
    """One of scikit-learn's, or of a library that keeps to its conventions."""

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


LearnerLike = BaseLearner | Estimator


class LinearStep(Protocol):
    def _lineage(self, state: Tree, fit: Fit, sample: Sample) -> Lineage:
        """That of the features which this fit has made."""


@runtime_checkable
class HasLikelihood(Protocol):
    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of a fit, and its effective number of parameters."""


def likelihood(learner: BaseLearner, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
    if not isinstance(learner, HasLikelihood):
        raise ValueError(
            f"{type(learner).__name__} states no likelihood. Information criteria take ridge, lasso, elastic_net, "
            "logistic, glm and cox; compare other learners with select."
        )
    return learner._likelihood(fit, sample)


def prepared(learner: BaseLearner, key: jax.Array, sample: Sample) -> Tree:
    """As much shared work as a learner can use, given that features or targets may differ between replicates."""
    if sample.y_varies and not learner._shares_without_y:
        return unshared(learner)
    if sample.lineage is None or (learner._follows_mixing if sample.mixing else learner._follows_affine):
        return learner._prepare(key, sample)
    return unshared(learner)


def unshared(learner: BaseLearner) -> Unshared | None:
    return Unshared() if learner._takes_unshared else None


def plain_fit(learner: BaseLearner, key: jax.Array, sample: Sample) -> Fit:
    return learner._train(None, key, replace(sample.without_lineage(), whole=False))


def exact_fit(learner: BaseLearner, state: Tree, key: jax.Array, sample: Sample) -> Fit:
    """The fit of a learner inside another: the fast path, or in its place the plain one."""
    fit = plain_fit(learner, key, sample) if state is None else learner._train(state, key, sample)
    if fit.exact is True:
        return fit
    return Fit(*fall_back(~fit.exact, fit[:3], lambda *args: plain_fit(*args)[:3], learner, key, sample))


def exact_if_whole(learner: BaseLearner, fit: Fit, key: jax.Array, sample: Sample) -> Fit:
    """For a fast path that also pays on all rows, where no caller would refit."""
    if not sample.whole:
        return fit
    return Fit(*when(~fit.exact, lambda: learner._train(None, key, replace(sample, whole=False))[:3], fit[:3]))
