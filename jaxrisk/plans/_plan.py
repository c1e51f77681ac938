"""What all plans have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics import memory
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import assign, is_traced, pytree, replace
from jaxrisk.data._arrays import float_type
from jaxrisk.data._labels import Ids, identifiers
from jaxrisk.data._options import Key, random_key, whole_number
from jaxrisk.data._rows import indexes
from jaxrisk.plans._random import seed_of
from jaxrisk.plans._strata import checked_strata
from jaxrisk.plans._units import Units, dense

_MOST_REPLICATES = 10**8  # Each keeps some numbers, and the quickest take microseconds.


class Split(NamedTuple):
    """Who trains and who tests, as weights over all rows.

    Attributes:
        train: how often each row trains, or with what weight.
        test: how much it tests.
    """

    train: jax.Array
    test: jax.Array


def as_weights(counts: Split) -> Split:
    return Split(*(side.astype(float_type()) for side in counts))


class Plan:
    """The type of every plan. For one of your own, use `Explicit` or `from_weights`."""

    strata: Ids = None
    groups: Ids = None
    _indexes: Mapping[str, np.ndarray] = {}  # Of strata and groups that came from pandas. They stay on the host.
    # Replicates are independent draws, so their spread measures the Monte-Carlo error.
    _independent: ClassVar[bool] = False
    _without_influence: ClassVar[str | None] = None  # Why it allows neither BCa nor the studentized interval.
    _takes_groups: ClassVar[bool] = True
    _count_field: ClassVar[str | None] = None  # The field that only says how many replicates there are.
    _is_default = False  # See `as_default`.

    @property
    def _draws_samples(self) -> bool:
        """Whether its training sets stand for new samples of the data's size."""
        return False

    @property
    def _is_bootstrap(self) -> bool:
        """Whether they also hold 63% of the units, whole, as the bootstrap estimates of risk assume."""
        return False

    def _leaves_rows_out(self, n: int | None) -> bool:
        """Whether replicates have rows to test on, as far as can be told."""
        return True

    def _counts_copies(self, n: int) -> bool:
        """Whether its training weights say how often a row is there. Otherwise they are as a user's `weight`."""
        return True

    @property
    def _gap(self) -> int | None:
        """If the plan takes the rows to be in time order: how many lie between training and testing."""
        return None

    @property
    def _parts(self) -> int | None:
        """About how many test sets the units make, if the plan deals them out."""
        return None

    @public
    def splits(self, key: Key, n: int) -> Split:
        """The very splits that any method makes with this key.

        Args:
            key: a JAX key, or an integer seed.
            n: the number of rows.

        Returns:
            A `Split` of weights, of shape `(replicates, n)`.

        >>> from jaxrisk import plans
        >>> plans.KFold(2, shuffle=False).splits(jax.random.key(0), 4).test.tolist()
        [[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]]
        """
        plan = checked_plan(self, whole_number(n, "n"))
        memory.require(16 * plan._count(n) * n, "The table of all splits", "resample visits them in batches.")
        return _all_splits(random_key(key), plan, n)

    def _units(self, n: int, active: jax.Array | None = None) -> Units:
        return Units.of(n, self.strata, self.groups, active, self._parts)

    def _count(self, n: int) -> int:
        """The number of replicates."""
        raise NotImplementedError

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The training and test weights of one replicate."""
        raise NotImplementedError

    def _train_units(self, units: int) -> set[int]:
        """How many of so many units a replicate may train on. Raises if they are too few."""
        raise NotImplementedError

    def _uncounted(self) -> "Plan":
        """The plan as compiled code and checkpoints see it: the same whatever the number of replicates."""
        return replace(self, **{self._count_field: None}) if self._count_field else self

    def _unit_count(self, n: int) -> Any:
        """The number of rows or groups. It is traced if the groups are."""
        if self.groups is None:
            return n
        return dense(self.groups).max() + 1 if is_traced(self.groups) else len(np.unique(self.groups))

    def _code_ids(self) -> None:
        assign(self, _indexes=indexes(strata=self.strata, groups=self.groups))
        groups = identifiers(self.groups, "groups")
        if self.strata is not None:  # A default plan is made on import, which must start no backend.
            assign(self, strata=checked_strata(self.strata, groups, bins=not self._draws_samples))
        assign(self, groups=groups)

    def _too_few(self, units: int, needs: str) -> ValueError:
        found = f"{units} {'rows' if self.groups is None else 'groups'}"
        return ValueError(f"{type(self).__name__} needs {needs}, but there are only {found}.")

    def _sizes(self, n: int) -> tuple[int, ...] | None:
        """Every training size in rows that can occur, or None if chance or traced groups decide."""
        if self.groups is None:
            return tuple(sorted(self._train_units(n)))
        if is_traced(self.groups):
            return None
        rows = np.unique(self.groups, return_counts=True)[1]
        counts = self._train_units(len(rows))
        if counts == {len(rows) - 1}:
            return tuple(np.unique(n - rows).tolist())
        return tuple(sorted(c * int(rows[0]) for c in counts)) if np.ptp(rows) == 0 else None


def checked_plan(plan: object, n: int) -> Plan:
    """`plan`, once it is known to suit `n` rows."""
    if not isinstance(plan, Plan):
        raise ValueError(
            f"plan must come from jaxrisk.plans, such as plans.KFold(10), but it is {plan!r}. "
            "For a scikit-learn splitter use plans.Explicit.from_splitter."
        )
    for name in ("strata", "groups"):
        ids = getattr(plan, name)
        if ids is not None and len(ids) != n:
            raise ValueError(f"{name} has {len(ids)} entries but the data has {n} rows. Give one for each row.")
    plan._sizes(n)
    if (count := plan._count(n)) > _MOST_REPLICATES:
        raise ValueError(f"A plan can have up to {_MOST_REPLICATES:,} replicates, but this one has {count:,}.")
    return plan


def check_test_rows(plan: Plan, n: int | None = None) -> None:
    if not plan._leaves_rows_out(n):
        raise ValueError("This plan gives every row some weight, which leaves none to test on. Use plans.Bootstrap.")


def keys(key: jax.Array) -> list[jax.Array]:
    """An entry point's key, split by purpose: the plan, the replicates' fits, shared work, the summary."""
    plan, fits, shared, summary = jax.random.split(key, 4)
    if "rbg" in str(jax.random.key_impl(key)):  # Under `vmap`, these draw for a whole batch from its first key.
        fits = jax.random.wrap_key_data(jax.random.bits(fits, (2,), jnp.uint32), impl="threefry2x32")
    return [plan, fits, shared, summary]


@pytree
class Splitter:
    """A plan bound to a key and to the rows: `splitter(b)` is replicate `b`'s split."""

    plan: Plan
    seed: jax.Array
    units: Units

    @staticmethod
    def of(plan: Plan, key: jax.Array, n: int, active: jax.Array | None = None) -> "Splitter":
        """Inside a learner, `active` marks the rows to split."""
        return Splitter(plan, seed_of(key), plan._units(n, active))

    def __call__(self, replicate: jax.Array) -> Split:
        return as_weights(self.counts(replicate))

    def counts(self, replicate: jax.Array) -> Split:
        """The split in the plan's own types, which take less memory."""
        active = self.units.active
        weights = self.plan._draw(self.seed, self.units, jnp.asarray(replicate, jnp.int32))
        chex.assert_equal_shape([*weights, self.units.rank])
        return Split(*(w if active is None else w * active for w in weights))


@jit(static_argnums=2)
def _all_splits(key: jax.Array, plan: Plan, n: int) -> Split:
    splitter = Splitter.of(plan, keys(key)[0], n)
    return jax.vmap(splitter)(jnp.arange(plan._count(n)))
