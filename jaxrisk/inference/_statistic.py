"""A statistic bound to its data: its value on a bootstrap sample, and with one unit deleted."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxrisk import plans, statistics
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.callbacks import call_on_host, shapes_like, widened
from jaxrisk._numerics.host import needing_jax
from jaxrisk._numerics.integers import check_integers
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._pytree import Tree, is_traced, pytree, replace, row_count, static, take
from jaxrisk.data._arrays import float_type, rows_of
from jaxrisk.data._frames import Names, Table
from jaxrisk.data._options import function
from jaxrisk.data._rows import check_order, indexes
from jaxrisk.inference._values import floats
from jaxrisk.learners._model import is_array
from jaxrisk.plans._bootstrap import Drawing
from jaxrisk.plans._plan import Plan, Splitter, checked_plan

_UNWEIGHTED = "For a function of the drawn rows, statistic(data), pass weighted=False."


@pytree
class Statistic:
    fn: Callable[..., Tree]
    data: Tree
    n: int = static()
    # Rows in a unit, if `fn` takes drawn rows. None if it takes all rows and their weights.
    width: int | None = static()
    sorts: bool = static()  # `fn` is a built-in statistic of sorted rows that has yet to see its data.
    ends: tuple[int, ...] | None = static(default=None)  # Of independent samples, whose rows are numbered in turn.
    names: Names | None = static(default=None)  # Of a table's columns, if each has its own value.

    @property
    def samples(self) -> list[slice]:
        return list(map(slice, (0, *self.ends), self.ends)) if self.ends else []

    def arguments(self, weight: Any) -> tuple[Tree, ...]:
        """Those of `fn`, for all rows."""
        weights = tuple(weight[sample] for sample in self.samples) if self.ends else weight
        return (self.data, weights) if self.width is None else (self.data,)

    def prepared(self, plan: Plan) -> "Statistic":
        """With the work done that no replicate need repeat."""
        if not self.sorts:
            return self
        kind = statistics._OfOrder
        fn = Partial(kind._of_sorted if plan._counts_copies(self.n) else kind._of_weighted, self.fn)
        return replace(self, fn=fn, data=kind._sorted(self.data), sorts=False)

    def weighted(self, weight: jax.Array) -> Tree:
        return floats(self.fn(*self.arguments(weight.astype(float))), "statistic")

    def of_rows(self, rows: jax.Array) -> "Statistic":
        """With these rows for its data. Each is from the sample that its place belongs to."""
        if self.ends is None:
            return replace(self, data=take(self.data, rows))
        return replace(
            self, data=tuple(take(own, rows[s] - s.start) for own, s in zip(self.data, self.samples, strict=True))
        )

    def members(self, unit: jax.Array) -> jax.Array | None:
        """For a statistic of drawn rows: a table with each unit's rows."""
        return None if self.width is None else jnp.argsort(unit).reshape(-1, self.width)

    def whole(self) -> Tree:
        return floats(self.fn(*self.arguments(jnp.ones(self.n))), "statistic")

    def resampled(self, splitter: Splitter, members: jax.Array | None, b: jax.Array) -> Tree:
        plan: Any = splitter.plan
        is_mean = cast(Partial, self.fn).func is statistics.mean and is_array(self.data) and self.data.ndim == 1
        if is_mean and isinstance(plan, Drawing) and splitter.units.plain:
            return statistics._mean_of_drawn(self.data, plan._drawn(splitter.seed, splitter.units, b))
        if is_mean and members is None:
            return statistics._mean_of_finite(self.data, splitter(b).train)
        return self.weighted(splitter(b).train) if members is None else self.drawn(splitter, members, b).whole()

    def drawn(self, splitter: Splitter, members: jax.Array, b: jax.Array) -> "Statistic":
        """For a statistic of drawn rows: that of replicate `b`."""
        plan: Any = splitter.plan
        if isinstance(plan, plans.Explicit):
            return self.of_rows(plan._train[b])
        if splitter.units.plain:
            return self.of_rows(plan._drawn(splitter.seed, splitter.units, b))
        # Each unit gives its place to one from its own stratum.
        rows = plan._rows(splitter.seed, splitter.units, b, members)
        return self.of_rows(jnp.zeros(self.n, members.dtype).at[members].set(rows))

    def without(self, unit: jax.Array, members: jax.Array | None, weight: jax.Array, b: jax.Array) -> Tree:
        """With one copy fewer of unit `b`."""
        if members is None:
            return self.weighted(jnp.maximum(weight - (unit == b), 0))
        if self.ends is None:
            others = jnp.arange(len(members) - 1)
            return self.of_rows(members[others + (others >= b)].ravel()).whole()

        def shortened(place: int, sample: slice) -> Tree:
            others = jnp.arange(sample.stop - sample.start - 1)
            own = take(self.data[place], others + (others >= b - sample.start))
            return floats(self.fn((*self.data[:place], own, *self.data[place + 1 :])), "statistic")

        return lax.switch(
            jnp.sum(b >= np.array(self.ends)), [partial(shortened, *pair) for pair in enumerate(self.samples)]
        )


def _width(plan: Plan, n: int) -> int:
    sizes = plan._sizes(n)
    if sizes is None or len(sizes) > 1:
        raise ValueError(
            "weighted=False needs samples of one known size, which rules out plans that draw weights, unequal or "
            "traced groups, and index lists of several lengths. Write statistic(data, weight) instead."
        )
    return 1 if plan.groups is None else n // unit_count(plan, n)


def unit_count(plan: Plan, n: int) -> int:
    """The number of rows or groups; for traced groups, its upper bound."""
    return n if is_traced(plan.groups) else plan._unit_count(n)


@jit()
def _apply(data: Tree, fn: Callable[..., Tree], *weight: jax.Array) -> Tree:
    return fn(data, *weight)


def _check_takes_weight(fn: Callable[..., Tree]) -> None:
    try:
        parameters = list(inspect.signature(fn).bind("data", "weight").arguments)
    except TypeError as error:
        raise ValueError(f"statistic must take (data, weight). {_UNWEIGHTED}") from error
    except ValueError:  # It has no signature to read.
        parameters = []
    if "axis" in parameters:
        raise ValueError(f"statistic would take the weights for its axis. {_UNWEIGHTED}")


def _check_uses_weight(fn: Callable[..., Tree], data: Tree, weight: Tree) -> None:
    jaxpr = _apply.trace(data, fn, weight).jaxpr.jaxpr
    count = len(jax.tree.leaves(weight))
    is_weight = [False] * (len(jaxpr.invars) - count) + [True] * count
    if any(depends(jaxpr, [not flag for flag in is_weight])) and not any(depends(jaxpr, is_weight)):
        raise ValueError(f"statistic ignores weight, so every replicate would be the same. {_UNWEIGHTED}")


@pytree
class _OnHost:
    """A NumPy function, and the shapes of what it gives."""

    fn: Callable[..., Tree] = static()
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(fn: Callable[..., Tree], arguments: Tree) -> "_OnHost":
        if is_traced(arguments):
            raise ValueError("With host=True the data cannot be traced. Close over it, or write the statistic in JAX.")
        whole = _as_arrays(fn(*jax.tree.map(np.copy, widened(arguments))))
        shapes, structure = jax.tree.flatten(shapes_like(whole))
        return _OnHost(fn, tuple(shapes), structure)

    def __call__(self, *args: Tree) -> Tree:
        return call_on_host(lambda *args: _as_arrays(self.fn(*args)), self.structure.unflatten(self.shapes), *args)


def _as_arrays(values: Tree) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), values)


def _of_each(fn: Callable[..., Tree], samples: tuple[Tree, ...], *weights: tuple[jax.Array, ...]) -> tuple[Tree, ...]:
    return tuple(map(fn, samples, *weights))


def _independent(data: Tree, plan: Plan, own: bool) -> tuple[tuple[Tree, ...], tuple[int, ...], Plan]:
    """The samples, their ends, and the plan that draws within each."""
    if not isinstance(data, tuple) or len(data) < 2:
        raise ValueError("With paired=False, data must be a tuple of two or more samples.")
    takes_strata = isinstance(plan, plans.Bootstrap | plans.Bayesian | plans.Poisson)
    if not takes_strata or plan.strata is not None or plan.groups is not None:
        raise ValueError(
            "paired=False takes plans.Bootstrap, Bayesian or Poisson without strata or groups: the samples "
            "are its strata."
        )
    if all(isinstance(Table.of(sample), Table) for sample in data):
        tables = list(map(Table.of, data))
        if all(set(table.names) == set(tables[0].names) for table in tables):
            data = tuple(table.select(tables[0].names, "data") for table in tables)
    samples = tuple(rows_of(sample, f"data[{place}]", own=own) for place, sample in enumerate(data))
    sizes = list(map(row_count, samples))
    return (
        samples,
        tuple(np.cumsum(sizes).tolist()),
        replace(plan, strata=np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)),
    )


def checked_statistic(
    fn: Callable[..., Tree], data: Tree, plan: Plan, weighted: bool, paired: bool, host: bool
) -> tuple[Statistic, Plan]:
    # The built-in statistics compute in floats, as the built-in learners do.
    own = getattr(fn, "__module__", None) != statistics.__name__
    given = indexes(data=data)
    ends = None
    names = table.names if not own and isinstance(table := Table.of(data), Table) else None
    if not paired:
        data, ends, plan = _independent(data, plan, own)
    else:
        if type(data) is tuple and all(isinstance(entry, list) for entry in data):
            data = tuple(rows_of(entry, f"data[{i}]", own=own) for i, entry in enumerate(data))  # Each is a variable.
        if type(data) is tuple and len({len(entry) for entry in data if getattr(entry, "ndim", 0)}) > 1:
            raise ValueError(
                "The members of data differ in their numbers of rows. For independent samples, pass paired=False."
            )
        data = rows_of(data, "data", own=own)
    n = ends[-1] if ends else row_count(data)
    if not checked_plan(plan, n)._draws_samples:
        raise ValueError(
            f"bootstrap needs plans.Bootstrap or another plan that draws samples, not {type(plan).__name__}. "
            "For any other plan, use resample."
        )
    check_order({**given, **plan._indexes} if paired else {})
    if plan._count(n) < 2:
        raise ValueError("A bootstrap needs at least 2 replicates; 9999 is usual.")
    if isinstance(fn, statistics._OfOrder) and paired:
        return Statistic(fn, data, n, None, True, None, names), plan
    as_tree = function(fn, "statistic", "statistics.mean")
    statistic = Statistic(
        as_tree if own or paired else Partial(_of_each, as_tree),
        data,
        n,
        None if weighted else _width(plan, n),
        False,
        ends,
        names,
    )
    data, *weight = statistic.arguments(np.ones(n, float_type()))
    if weighted:
        _check_takes_weight(fn)
    if host and own:
        statistic = replace(statistic, fn=Partial(_OnHost.__call__, _OnHost.of(fn, (data, *weight))))
    with needing_jax("statistic", "For a NumPy function, pass host=True."):
        try:
            _apply.trace(data, statistic.fn, *weight)
        except TypeError as error:
            if "string indexing" not in str(error):
                raise
            raise ValueError(
                "A frame reaches statistic as a matrix. To read columns by name, pass dict(frame)."
            ) from error
    if weighted:
        _check_uses_weight(statistic.fn, data, *weight)
    if own:
        check_integers(_apply, data, statistic.fn, *weight)
    return statistic, plan
