"""What one fit is given: the rows and their weights, what is known of them, and where the features came from."""

import math
from typing import Any, cast

import jax

from jaxrisk._numerics.blocks import Weights
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._columns import Columns, numbered
from jaxrisk.data._labels import Ids
from jaxrisk.data._schema import Labels
from jaxrisk.learners._lineage import FeatureMap, Lineage, Scaling
from jaxrisk.plans._plan import Plan


@pytree
class Facts:
    """What the boundary has found out about the data, and a trace could not."""

    columns: Columns | None = static(default=None)  # If a learner has asked for them to be described.
    labels: Labels | None = static(default=None)  # If `y` holds their codes.
    pair_rows: int | None = static(default=None)  # No two classes have more rows than this.
    is_standardized: bool = static(default=False)  # By a step, as far as a step from the fit on all rows must know.
    host: Any = None  # A `HostLink`, if a scikit-learn estimator is among the learners.
    exposure: jax.Array | None = None  # Once a learner of rates has taken that column out of `x`.
    strata: jax.Array | None = None  # Likewise, for a stratified one.


@pytree
class Outer:
    """What the plan around a fit tells the plans and the shared work inside it."""

    groups: Ids = None
    gap: int | None = static(default=None)  # If the rows are in time order: how many to leave before a test.
    periods: bool = static(default=False)  # `groups` count through time, whatever the order of the rows.
    sizes: tuple[int, ...] | None = static(default=None)  # If the weights are whole counts: every total they can have.
    given: jax.Array | None = None  # The weight of one copy of each row, once a plan has drawn from them.
    factors: Weights | None = None  # The weight as a product, on rows that are too many to hold it whole.
    shuffles_y: bool = static(default=False)  # Each replicate has other targets, so shared work must not read these.
    is_short: bool = static(default=False)  # It has too few replicates to repay a fit on all rows.
    reweighting: jax.Array | None = None  # The factor in `given` that comes from plans which count no copies.


@pytree
class Sample:
    """All `n` rows, and what one fit makes of them."""

    x: Tree
    y: Tree
    weight: jax.Array
    facts: Facts = Facts()
    outer: Outer = Outer()
    lineage: Lineage = None  # If linear steps came just before.

    def knowing(self, **facts: Any) -> "Sample":
        return replace(self, facts=replace(self.facts, **facts))

    def told(self, **outer: Any) -> "Sample":
        return replace(self, outer=replace(self.outer, **outer))

    def resampled(self, counts: jax.Array, sizes: tuple[int, ...] | None = None) -> "Sample":
        """With each row there so often."""
        given = self.weight if self.outer.given is None else self.outer.given
        return replace(self, weight=counts * self.weight).told(given=given, sizes=sizes, factors=None)

    def reweighted(self, factor: jax.Array) -> "Sample":
        """With each copy of a row so many times as heavy."""
        before = 1 if self.outer.reweighting is None else self.outer.reweighting
        sample = self.resampled(factor)
        return sample.told(given=factor * cast(jax.Array, sample.outer.given), reweighting=factor * before)

    def drawn(self, plan: Plan, train: jax.Array, sizes: tuple[int, ...] | None = None) -> "Sample":
        """With the training weights of one of the plan's replicates."""
        return self.resampled(train, sizes) if plan._counts_copies(len(train)) else self.reweighted(train)

    def telling_host(self, **facts: Any) -> "Sample":
        """With these fields of its `HostLink`, if it has one. The user's own rows do not change when `x` or `y` do."""
        return self if self.facts.host is None else self.knowing(host=replace(self.facts.host, **facts))

    @property
    def described(self) -> Columns:
        return self.facts.columns or numbered(sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x)))

    @property
    def scaling(self) -> Scaling | None:
        return self.lineage if isinstance(self.lineage, Scaling) else None

    @property
    def feature_map(self) -> FeatureMap | None:
        return self.lineage if isinstance(self.lineage, FeatureMap) else None

    @property
    def weights(self) -> Weights:
        """For sums over rows that need not hold a replicate's `weight` whole."""
        return self.outer.factors or Weights.of(self.weight)

    @property
    def features(self) -> jax.Array:
        return columns(self.x)

    @property
    def source(self) -> jax.Array:
        """The features before any scaling."""
        return self.features if self.scaling is None else self.scaling.source
