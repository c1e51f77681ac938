"""The risk of whichever candidate wins, without refitting (Tsamardinos, Greasidou and Borboudakis 2018)."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.losses._measure import Loss, Measure, Score, sign
from jaxrisk.plans._plan import Splitter
from jaxrisk.resampling._problem import Problem
from jaxrisk.selection._assess import Assessment, Rule, complexity, winner

_RESAMPLES = 500
_FEW = 1000  # With so few rows the resamples are one batch, which XLA can draw while the risks are computed.


@pytree
class _Table:
    """Candidates by rows: held-out losses, or for a score held-out predictions."""

    values: Tree
    measure: Measure
    y: Tree
    weight: jax.Array  # 0 for rows that were never tested.
    usable: jax.Array
    errors: jax.Array
    complexity: jax.Array
    rule: Rule = static()

    def risks(self, counts: jax.Array) -> jax.Array:
        """Every candidate's risk on a resample of the rows, signed so that lower is better."""
        if isinstance(score := self.measure, Score):
            weight = counts * self.weight
            risks = jax.vmap(lambda prediction: score(prediction, self.y, weight))(self.values)
            total = weight.sum()
        else:
            sums = dot(counts, (jnp.vstack([self.values, jnp.ones_like(self.weight)]) * self.weight).T)
            risks = ratio(sums[:-1], sums[-1])
            total = sums[-1]
        return jnp.where(self.usable & (total > 0), sign(self.measure) * risks, jnp.nan)


def _resample(table: _Table, splitter: Splitter, offsets: jax.Array, best: jax.Array, b: jax.Array) -> Output:
    split = splitter(b)
    drawn = table.risks(split.train)
    others = table.risks(split.test) + offsets
    chosen = winner(drawn, table.errors, table.rule, table.complexity)
    return Output(kept=jnp.where(jnp.isfinite(drawn[chosen]), others[chosen] - others[best], jnp.nan))


def corrected(key: jax.Array, problem: Problem, found: Assessment, best: jax.Array, rule: Rule) -> jax.Array:
    """Pick the winner on resampled rows, score it on the others, and average."""
    measure = problem.measures[0]
    usable = jnp.isfinite(found.risk)
    n = len(problem.test_weight)
    if len(usable) == 1:
        return found.held_out[0]
    values, tested = found.known(found.predictions if isinstance(measure, Score) else found.per_row)
    weight = problem.test_weight * tested
    table = _Table(
        values, measure, problem.sample.y, weight, usable, found.standard_error, complexity(found, measure), rule
    )
    # Predictions pooled over folds, or averaged over repeats, score otherwise than single fits do.
    offsets = sign(measure) * found.held_out - table.risks(jnp.ones_like(weight))
    plan = problem.plan
    blocks = plan._is_bootstrap and plan._gap is not None
    rows = replace(plan, replicates=_RESAMPLES) if blocks else replace(plans.Bootstrap(_RESAMPLES), groups=plan.groups)
    resample = Partial(_resample, table, Splitter.of(rows, key, n), offsets, best)
    # As differences from the actual winner, whose mean is known: that cancels most of the resampling noise.
    gaps = replicate(resample, _RESAMPLES, Run(_RESAMPLES if n <= _FEW and isinstance(measure, Loss) else None)).kept
    return found.held_out[best] + sign(measure) * weighted_mean(gaps, jnp.isfinite(gaps))
