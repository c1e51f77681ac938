"""Each bootstrap of the mean of 1,000 rows, beside the quickest way without jaxrisk; and a meter on a long stream."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import peers
from jax import lax
from timing import KEY, once, peak_megabytes, report, warm

import jaxrisk
from jaxrisk import losses, plans, statistics

VALUES = np.random.default_rng(0).lognormal(size=1000).astype(np.float32)
COUNT = 100_000


def ours(plan):
    return warm(lambda: jaxrisk.bootstrap(KEY, statistics.mean, VALUES, plan=plan).standard_error, 3)


def own_map(draw, count):
    """In vmapped batches of the better of two sizes."""

    def mean(key):
        weight = draw(key, shape=VALUES.shape)
        return weight @ VALUES / weight.sum()

    def run(size):
        return lax.map(mean, jax.random.split(KEY, count), batch_size=size).std()

    seconds, answer = min(warm(jax.jit(partial(run, size)), 3)[1:] for size in (50, 500))
    return "jax.random under lax.map", seconds / count, float(answer)


def bayesian():
    report("Bayesian", COUNT, ours(plans.Bayesian(COUNT)), own_map(jax.random.exponential, COUNT))


def poisson_weights():
    report("Poisson", COUNT, ours(plans.Poisson(COUNT)), own_map(partial(jax.random.poisson, lam=1.0), COUNT // 20))


def stationary():
    timing = ours(plans.Stationary(COUNT, 10))
    report("Stationary", COUNT, timing, peers.on_all_cores({"arch": partial(peers.arch_stationary, 10, VALUES)}))


def ordinary():
    timing = ours(plans.Bootstrap(COUNT))
    report("Bootstrap", COUNT, timing, peers.on_all_cores({"SciPy": partial(peers.scipy_bootstrap, np.mean, VALUES)}))


def stream(loss, size, batches):
    """Logits of unit variance, whose two classes lie 1 apart. The AUC is 0.76025, and the error rate 0.30854."""

    def step(meter, key):
        y = jnp.arange(size) % 2
        return meter.update(jax.random.normal(key, (size,)) + y - 0.5, y), None

    meter = jaxrisk.Meter(loss, kind="logits")
    return jax.jit(lambda meter, key: lax.scan(step, meter, jax.random.split(key, batches))[0]), meter


def meter():
    for name in ("log_loss", "f1", "auc"):
        for size in (32, 1000):
            run, start = stream(getattr(losses, name), size, 5000)
            first, seconds, _ = warm(partial(run, start, KEY), 3)
            each = f"{seconds / 5000 * 1e6:.1f} us for a batch of {size:,}"
            kilobytes = sum(leaf.nbytes for leaf in jax.tree.leaves(start)) / 1e3
            print(f"meter of {name}, {kilobytes:,.0f} kB: {each}; compile {first - seconds:.1f} s")
    for rows in (10**6, 10**8):
        run, start = stream({"zero_one": losses.zero_one, "auc": losses.auc}, 10_000, rows // 10_000)
        seconds, end = once(partial(run, start, KEY))
        print(f"meter, {rows:,} rows: {seconds:.1f} s, peak {peak_megabytes():,.0f} MB\n{end.result()}")


ROWS = {row.__name__: row for row in (bayesian, poisson_weights, stationary, ordinary, meter)}
