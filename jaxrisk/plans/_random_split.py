"""Plans that draw a test set without replacement."""

import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Count, assign, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import fraction, whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._random import bits, shuffled, stream_of, uniform
from jaxrisk.plans._units import Units


def _checked_test(test: object) -> float:
    return (
        whole_number(test, "test")
        if isinstance(test, numbers.Rational) and float(test) >= 1
        else float(fraction(test, "test"))
    )


def tested_count(test: float, units: Count) -> Any:
    """Rounded up, in integer arithmetic: 0.07 of 100 is 7, though the float product exceeds 7."""
    if test >= 1:
        return int(test)
    top, bottom = Fraction(test).limit_denominator(40_000 if test > 1e-4 else 10**8).as_integer_ratio()
    return units // bottom * top + (units % bottom * top + bottom - 1) // bottom


def _train_units(plan: Plan, test: float, units: int) -> set[int]:
    if tested_count(test, units) >= units:
        raise plan._too_few(units, f"something left to train on after test={test}")
    return {units - tested_count(test, units)}


def _parts(plan: Any) -> int:
    """Where `test` is a count, the share that it makes is not known here."""
    return 5 if plan.test >= 1 else max(round(1 / plan.test), 2)


def subset(stream: jax.Array, units: Units, count: Count) -> jax.Array:
    """The rows of `count` random active units, each stratum giving its share. `count` may be traced."""
    if jnp.ndim(units.size):
        # Rounding the strata's boundaries with one random offset gives every row the same chance.
        offset = uniform(bits(stream, -1))
        total = units.total
        first, last = (
            jnp.where(end == total, count, jnp.minimum(jnp.floor(end * (count / total) + offset), count))
            for end in (units.start, units.start + units.size)
        )
        count = jnp.where(count == total, units.size, last - first)
    chosen = shuffled(stream, units.rank, units.size, units.start) < count
    return chosen if units.active is None else chosen & units.active


def _draw(stream: jax.Array, units: Units, test: float) -> tuple[jax.Array, jax.Array]:
    tested = subset(stream, units, tested_count(test, units.total))
    return ~tested, tested


@pytree
class HoldOut(Plan):
    """One random split.

    Args:
        test: the share of the rows that test, which is rounded up, or their number.
        strata: `(n,)` classes or a quantity. Each test set gets its share of each class, or of each bin of the
            quantity.
        groups: `(n,)` ids of rows that belong together. They stay whole, and sizes count groups.

    >>> float(HoldOut(0.25).splits(jax.random.key(0), 10).test.sum())
    3.0
    """

    test: float = static(default=0.25)
    strata: Ids = None
    groups: Ids = None
    _is_default: bool = static(default=False, init=False, repr=False)

    _parts = property(_parts)

    def __post_init__(self) -> None:
        assign(self, test=_checked_test(self.test), _is_default=False)
        self._code_ids()

    def _count(self, n: int) -> int:
        return 1

    def _train_units(self, units: int) -> set[int]:
        return _train_units(self, self.test, units)

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _draw(stream_of(seed, replicate), units, self.test)


@pytree
class MonteCarlo(Plan):
    """Independent random splits.

    Args:
        replicates: their number.
        test: the share of the rows that test, which is rounded up, or their number.
        strata: `(n,)` classes or a quantity. Each test set gets its share of each class, or of each bin of the
            quantity.
        groups: `(n,)` ids of rows that belong together. They stay whole, and sizes count groups.

    References:
        Picard and Cook (1984), "Cross-validation of regression models".

    >>> MonteCarlo(50, test=0.2).splits(jax.random.key(0), 10).train.shape
    (50, 10)
    """

    replicates: int = static()
    test: float = static(default=0.1)
    strata: Ids = None
    groups: Ids = None

    _independent = True
    _count_field = "replicates"
    _parts = property(_parts)

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"), test=_checked_test(self.test))
        self._code_ids()

    def _count(self, n: int) -> int:
        return self.replicates

    def _train_units(self, units: int) -> set[int]:
        return _train_units(self, self.test, units)

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _draw(stream_of(seed, replicate), units, self.test)
