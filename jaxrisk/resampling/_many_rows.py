"""The stages for many rows, on which a replicate's predictions and losses would cost more to store than to compute."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.blocks import Block, are_many
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.linalg import einsum
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.engine._stages import BlockScorer
from jaxrisk.engine._tally import Output
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Kept, RowSums, Scorer, Sums


@pytree
class _LinearScorer(BlockScorer):
    """`Scorer` for fits whose `prediction` is a `Linear` model of `x - centre`."""

    scorer: Scorer
    x: jax.Array
    centre: jax.Array

    @property
    def rows(self) -> int:
        return len(self.x)

    def block(self, block: Block, drawn: Draw, fit: Fit) -> Output:
        x, y, weight, counts = block.of((self.x, self.scorer.y, self.scorer.weight, drawn.counts))
        scorer = replace(self.scorer, y=y, weight=weight * block.fresh)
        split = drawn._replace(counts=counts).split
        coef, level, _ = fit.prediction
        design = jnp.pad(x - self.centre, ((0, 0), (0, 1)), constant_values=1)
        prediction = jnp.moveaxis(einsum("d...,nd->...n", jnp.concatenate([coef, level[None]]), design), -1, 0)
        sums, values = zip(*(scorer.loss_sums(loss, prediction, split) for loss in scorer.measures), strict=True)  # type: ignore[arg-type]
        rows = tuple(RowSums.of(each, split.test * block.fresh) for each in values)
        return scorer.output(Sums(rows, None, None), sums)

    def finish(self, sums: Tree, drawn: Draw, fit: Fit) -> Kept:
        return Kept(tuple(each.scores(drop=False) for each in sums), fit.info, fit.model)


@deferred
def _centre(x: jax.Array) -> jax.Array:
    """A point among the bulk of the rows."""
    return jnp.median(lax.stop_gradient(x[:: len(x) // 32]), axis=0)


def stages(job: Job, problem: Problem, full: bool = False) -> tuple[Callable[..., Output], Job]:
    """The score stage, and the job that suits it."""
    scorer = Scorer.of(problem, full)
    x = problem.sample.x
    by_rows = all(isinstance(m, Loss) and m._traits.name for m in problem.measures)
    plain = not problem.drop and not problem.keeps_predictions and getattr(x, "ndim", None) == 2
    if not (by_rows and plain and are_many(len(x)) and job.learner._tags.predicts_affinely):
        return scorer, job
    x = job.problem.sample.x  # This one is on the device already.
    centre = _centre(x)
    return _LinearScorer(scorer, x, centre), replace(job, centre=centre)
