"""A statistic bound to its data: its value on a bootstrap sample, and with one unit deleted."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk import plans, statistics
from jaxrisk._numerics.callbacks import call_on_host, shapes_like, widened
from jaxrisk._numerics.host import needing_jax
from jaxrisk._numerics.integers import check_integers
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._pytree import Tree, is_traced, pytree, replace, row_count, static, take
from jaxrisk.data._arrays import float_type, rows_of
from jaxrisk.data._options import function
from jaxrisk.data._schema import check_order, indexes
from jaxrisk.inference._values import floats
from jaxrisk.learners._model import is_array
from jaxrisk.plans._plan import Plan, Splitter, checked_plan

_UNWEIGHTED = "For a function of the drawn rows, statistic(data), pass weighted=False."


@pytree
class Statistic:
    fn: Callable[..., Tree]
    data: Tree
    n: int = static()
    # Rows in a unit, if `fn` takes drawn rows. None if it takes all rows and their weights.
    width: int | None = static()
    sorts: bool = static()  # `fn` is a built-in quantile that has yet to see its data.

    def prepared(self) -> "Statistic":
        """With the work done that no replicate need repeat."""
        if not self.sorts:
            return self
        quantile = statistics._Quantile
        return replace(self, fn=Partial(quantile._of_sorted, self.fn), data=quantile._sorted(self.data), sorts=False)

    def _weighted(self, weight: jax.Array) -> Tree:
        return floats(self.fn(self.data, weight.astype(float)), "statistic")

    def _of_rows(self, rows: jax.Array) -> Tree:
        return floats(self.fn(take(self.data, rows)), "statistic")

    def members(self, unit: jax.Array) -> jax.Array | None:
        """For a statistic of drawn rows: a table with each unit's rows."""
        return None if self.width is None else jnp.argsort(unit).reshape(-1, self.width)

    def whole(self) -> Tree:
        return self._weighted(jnp.ones(self.n)) if self.width is None else self._of_rows(jnp.arange(self.n))

    def resampled(self, splitter: Splitter, members: jax.Array | None, b: jax.Array) -> Tree:
        plan: Any = splitter.plan
        is_mean = cast(Partial, self.fn).func is statistics.mean and is_array(self.data) and self.data.ndim == 1
        if is_mean and plan._is_bootstrap and splitter.units.plain:
            return statistics._mean_of_drawn(self.data, plan._drawn(splitter.seed, splitter.units, b))
        if members is None:
            return self._weighted(splitter(b).train)
        if isinstance(plan, plans.Explicit):
            return self._of_rows(plan._train[b])
        drawn = plan._drawn(splitter.seed, splitter.units, b)
        if splitter.units.plain:
            return self._of_rows(drawn)
        # Each unit gives its place to one from its own stratum.
        rows = jnp.zeros(self.n, members.dtype).at[members].set(members[drawn[: len(members)]])
        return self._of_rows(rows)

    def without(self, unit: jax.Array, members: jax.Array | None, b: jax.Array) -> Tree:
        if members is None:
            return self._weighted(unit != b)
        others = jnp.arange(len(members) - 1)
        return self._of_rows(members[others + (others >= b)].ravel())


def _width(plan: Plan, n: int) -> int:
    sizes = plan._sizes(n)
    if sizes is None or len(sizes) > 1:
        raise ValueError(
            "weighted=False needs samples of one known size, which rules out unequal or traced groups and "
            "index lists of several lengths. Write statistic(data, weight) instead."
        )
    return 1 if plan.groups is None else n // unit_count(plan, n)


def unit_count(plan: Plan, n: int) -> int:
    """The number of rows or groups; for traced groups, its upper bound."""
    return n if is_traced(plan.groups) else plan._unit_count(n)


@jax.jit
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


def _check_uses_weight(fn: Callable[..., Tree], data: Tree, n: int) -> None:
    jaxpr = _apply.trace(data, fn, np.ones(n, float_type())).jaxpr.jaxpr
    is_weight = [False] * (len(jaxpr.invars) - 1) + [True]
    if any(depends(jaxpr, [not flag for flag in is_weight])) and not any(depends(jaxpr, is_weight)):
        raise ValueError(f"statistic ignores weight, so every replicate would be the same. {_UNWEIGHTED}")


@pytree
class _OnHost:
    """A NumPy function, and the shapes of what it gives."""

    fn: Callable[..., Tree] = static()
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(fn: Callable[..., Tree], data: Tree, n: int, weighted: bool) -> "_OnHost":
        if is_traced(data):
            raise ValueError("With host=True the data cannot be traced. Close over it, or write the statistic in JAX.")
        whole = _as_arrays(fn(jax.tree.map(np.copy, widened(data)), *[np.ones(n)] * weighted))
        shapes, structure = jax.tree.flatten(shapes_like(whole))
        return _OnHost(fn, tuple(shapes), structure)

    def __call__(self, *args: Tree) -> Tree:
        return call_on_host(lambda *args: _as_arrays(self.fn(*args)), self.structure.unflatten(self.shapes), *args)


def _as_arrays(values: Tree) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), values)


def checked_statistic(fn: Callable[..., Tree], data: Tree, plan: Plan, weighted: bool, host: bool) -> Statistic:
    # The built-in statistics compute in floats, as the built-in learners do.
    own, given = getattr(fn, "__module__", None) != statistics.__name__, indexes(data=data)
    if type(data) is tuple and all(isinstance(entry, list) for entry in data):
        data = tuple(rows_of(entry, f"data[{i}]", own=own) for i, entry in enumerate(data))  # Each is a variable.
    data = rows_of(data, "data", own=own)
    n = row_count(data)
    if not (checked_plan(plan, n)._is_bootstrap or isinstance(plan, plans.Explicit)):
        raise ValueError(
            f"bootstrap needs plans.Bootstrap, BlockBootstrap or Explicit, not {type(plan).__name__}. "
            "For any other plan, use resample."
        )
    check_order({**given, **plan._indexes})
    if plan._count(n) < 2:
        raise ValueError("A bootstrap needs at least 2 replicates; 9999 is usual.")
    if isinstance(fn, statistics._Quantile):
        return Statistic(fn, data, n, None, True)
    statistic = function(fn, "statistic", "statistics.mean")
    if weighted:
        _check_takes_weight(fn)
    if host and own:
        statistic = Partial(_OnHost.__call__, _OnHost.of(fn, data, n, weighted))
    with needing_jax("statistic", "For a NumPy function, pass host=True."):
        _apply.trace(data, statistic, *[np.ones(n, float_type())] * weighted)
    if weighted:
        _check_uses_weight(statistic, data, n)
    if own:
        check_integers(_apply, data, statistic, *[np.ones(n, float_type())] * weighted)
    return Statistic(statistic, data, n, None if weighted else _width(plan, n), False)
