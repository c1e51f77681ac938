"""The engine, for anyone's own use."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrisk._inputs.options import random_key, whole
from jaxrisk._pytree import Tree, as_partial
from jaxrisk.engine._batch import Output
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.plans._plan import Plan, Split, Splitter, checked_plan, keys


@jax.jit(static_argnums=2)
def bound(key: jax.Array, plan: Plan, n: int) -> tuple[Splitter, jax.Array]:
    """The plan's splits under an entry point's key, and the key for the replicates' own use."""
    plan_key, own_key, *_ = keys(key)
    return Splitter.of(plan, plan_key, n), own_key


def _replicate(context: tuple[Callable[..., Tree], Splitter, jax.Array], b: jax.Array) -> Output:
    fn, splitter, key = context
    return Output(kept=jax.tree.map(jnp.asarray, fn(jax.random.fold_in(key, b), splitter(b))))


def resample(key: jax.Array, fn: Callable[[jax.Array, Split], Tree], n: int, *, plan: Plan, run: Run = Run()) -> Tree:
    """Stack `fn(key, split)` over the plan's replicates; `split.train` and `split.test` have shape `(n,)`.

    >>> from jaxrisk import plans
    >>> resample(jax.random.key(0), lambda key, split: split.test.sum(), 7, plan=plans.KFold(3)).tolist()
    [3.0, 2.0, 2.0]
    """
    n = whole(n, "n")
    splitter, own_key = bound(random_key(key), checked_plan(plan, n), n)
    return replicate(_replicate, (as_partial(fn), splitter, own_key), splitter.count, run).kept
