"""The engine, for anyone's own use."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk._numerics import memory
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._options import Key, function, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output
from jaxrisk.plans._plan import Plan, Split, Splitter, checked_plan, keys


@jit(static_argnums=2)
def _prepare(key: jax.Array, plan: Plan, n: int) -> tuple[Splitter, jax.Array]:
    """The plan's splits under an entry point's key, and the key for the replicates' own use."""
    plan_key, own_key, *_ = keys(key)
    return Splitter.of(plan, plan_key, n), own_key


def _replicate(fn: Callable[..., Tree], splitter: Splitter, key: jax.Array, b: jax.Array) -> Output:
    return Output(kept=jax.tree.map(jnp.asarray, fn(jax.random.fold_in(key, b), splitter(b))))


@public
def resample(key: Key, fn: Callable[[jax.Array, Split], Tree], n: int, *, plan: Plan, run: Run = Run()) -> Tree:
    """Run your own function on each of a plan's splits, in batches.

    Args:
        key: a JAX key, or an integer seed.
        fn: `fn(key, split)` gives an array or a tree of them. `split.train` and `split.test` are `(n,)` weights.
        n: the number of rows.
        plan: who trains and who tests: one of `jaxrisk.plans`.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        The results of `fn`, stacked along a first axis.

    >>> from jaxrisk import plans
    >>> resample(jax.random.key(0), lambda key, split: split.test.sum(), 7, plan=plans.KFold(3)).tolist()
    [3.0, 2.0, 2.0]
    """
    key = random_key(key)
    n = whole_number(n, "n")
    fn = function(fn, "fn", "lambda key, split: split.test.sum()")
    uncounted = checked_plan(plan, n)._uncounted()
    memory.require(64 * n, f"A split of {n:,} rows", "Check n, which is the number of rows.")
    with running(run, "resample", key=key, fn=fn, n=n, plan=uncounted) as run:
        kept = replicate(Partial(_replicate, fn, *_prepare(key, uncounted, n)), plan._count(n), run).kept
    return kept if is_traced(kept) else jax.device_put(kept)
