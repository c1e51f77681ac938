"""How much each row or group moves a statistic: from its gradient by the weights, or else from a jackknife."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.conditioning import lengths
from jaxrisk._numerics.jaxprs import cost, depends
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, by_row, pytree, replace, static
from jaxrisk.data._arrays import float_type
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.inference._statistic import Statistic, unit_count
from jaxrisk.plans._plan import Plan, Splitter, keys
from jaxrisk.plans._units import Units

_FEW = 2000  # Up to so many units, BCa keeps to the jackknife, as other libraries do.
_MOST_WORK = 2e10  # For a jackknife of every replicate: rows in all,
_MOST_CALLS = 3e6  # and calls of a host function.


def has_gradient(statistic: Statistic) -> bool:
    """Not a quantile, whose steps no gradient shows."""
    if statistic.width is not None or "_Quantile" in str(jax.tree.structure(statistic.fn)):
        return False
    try:
        weight = np.ones(statistic.n, float_type())
        jax.eval_shape(jax.jacrev(statistic.weighted), weight)
        jaxpr = jax.make_jaxpr(lambda w, along: jax.jvp(statistic.weighted, (w,), (along,))[1])(weight, weight).jaxpr
    except (ValueError, NotImplementedError):  # A callback, or a loop of unknown length.
        return False
    return all(depends(jaxpr, [False, True]))


@pytree
class _Deletions:
    """The statistic without each unit, up to a constant."""

    statistic: Statistic
    unit: jax.Array  # Of each row.
    members: jax.Array | None
    stratum: jax.Array  # Of each unit.
    present: jax.Array  # Traced groups leave some numbers of units unused.
    by_gradient: bool = static()

    @staticmethod
    def of(statistic: Statistic, plan: Plan, count: int, by_gradient: bool) -> "_Deletions":
        unit = Units.of(statistic.n, None, plan.groups, None).position
        units = Units.of(statistic.n, plan.strata, plan.groups, None)
        stratum = jnp.zeros(count, jnp.int32).at[unit].set(units.start)
        present = jnp.zeros(count).at[unit].set(1)
        return _Deletions(statistic, unit, statistic.members(unit), stratum, present, by_gradient)

    def one(self, b: jax.Array) -> Output:
        return Output(kept=self.statistic.without(self.unit, self.members, jnp.ones(self.statistic.n), b))

    def all(self, weight: jax.Array) -> Tree:
        count = len(self.stratum)
        if not self.by_gradient:
            return lax.map(Partial(self.statistic.without, self.unit, self.members, weight), jnp.arange(count))
        slopes = jax.jacrev(self.statistic.weighted)(weight)
        return jax.tree.map(lambda slope: -jax.ops.segment_sum(jnp.moveaxis(slope, -1, 0), self.unit, count), slopes)

    def influence(self, deleted: jax.Array, copies: jax.Array) -> jax.Array:
        """Centred within strata. A stratum of one unit never varies, and equal values give exactly 0."""
        count = len(self.stratum)
        stratum = self.stratum
        member = (
            jnp.zeros(count, jnp.int32).at[stratum].max(jnp.where(copies > 0, jnp.arange(count, dtype=jnp.int32), 0))
        )
        sizes = by_row(jnp.maximum(jax.ops.segment_sum(copies, stratum, count)[stratum], 1), deleted)
        copies = by_row(copies, deleted)
        gaps = jnp.where((sizes > 1) & (copies > 0), deleted - deleted[member[stratum]], 0)
        centred = jax.ops.segment_sum(copies * gaps, stratum, count)[stratum] / sizes - gaps
        return jnp.where(copies > 0, centred, 0) * (1 if self.by_gradient else (sizes - 1) / sizes)

    def standard_error(self, weight: jax.Array) -> Tree:
        copies = jnp.zeros_like(self.present).at[self.unit].set(weight)

        def of(deleted: jax.Array) -> jax.Array:
            return lengths(self.influence(deleted, copies).reshape(len(copies), -1), copies).reshape(deleted.shape[1:])

        return jax.tree.map(of, self.all(weight))


_deletions = compiled(_Deletions.of, static_argnums=(2, 3))


@compiled
def _skewness(deletions: _Deletions, deleted: Tree) -> Tree:
    def of(values: jax.Array) -> jax.Array:
        influence = deletions.influence(values, deletions.present)
        influence = ratio(influence, lax.stop_gradient(jnp.abs(influence).max(axis=0)), 0)
        return jnp.sum(influence**3, axis=0) / (6 * jnp.maximum(jnp.sum(influence**2, axis=0), 1) ** 1.5)

    return jax.tree.map(of, deletions.all(jnp.ones(len(deletions.unit))) if deleted is None else deleted)


def acceleration(statistic: Statistic, plan: Plan, run: Run) -> Tree:
    """BCa's, from deleting whole groups and centring within strata."""
    count = unit_count(plan, statistic.n)
    deletions = _deletions(statistic, plan._uncounted(), count, count > _FEW and has_gradient(statistic))
    return _skewness(
        deletions, None if deletions.by_gradient else replicate(Partial(_Deletions.one, deletions), count, run).kept
    )


def _of_replicate(deletions: _Deletions, splitter: Splitter, members: jax.Array | None, b: jax.Array) -> Output:
    if members is None:
        return Output(kept=deletions.standard_error(splitter(b).train))
    drawn = replace(deletions, statistic=deletions.statistic.drawn(splitter, members, b))
    return Output(kept=drawn.standard_error(jnp.ones(len(deletions.unit))))


@compiled
def _prepare(key: jax.Array, deletions: _Deletions, plan: Plan) -> tuple[Tree, Splitter, jax.Array | None]:
    splitter = Splitter.of(plan, keys(key)[0], len(deletions.unit))
    return (
        deletions.standard_error(jnp.ones(len(deletions.unit))),
        splitter,
        deletions.statistic.members(splitter.units.position),
    )


def standard_errors(key: jax.Array, statistic: Statistic, plan: Plan, run: Run) -> tuple[Tree, Tree]:
    """That of the estimate, and those of the replicates, each from its own sample."""
    n = statistic.n
    by_gradient = has_gradient(statistic)
    count = unit_count(plan, n)
    calls = unit_count(plan, n) * plan._count(n)
    on_host = cost(jax.make_jaxpr(Statistic.whole)(statistic).jaxpr).work == np.inf
    if not by_gradient and (calls * n > _MOST_WORK or (on_host and calls > _MOST_CALLS)):
        raise ValueError(
            f"The statistic has no gradient by the weights, so a jackknife of every replicate would call it {calls:,} "
            'times. Use fewer replicates, or method="bca".'
        )
    deletions = _deletions(statistic, plan._uncounted(), count, by_gradient)
    own, splitter, members = _prepare(key, deletions, plan._uncounted())
    return own, replicate(Partial(_of_replicate, deletions, splitter, members), plan._count(n), run).kept
