"""Many replicates, many rows and many features: time, and the peak memory of the whole process."""

from functools import partial

import jax
import numpy as np
from sklearn import linear_model
from speed import LOGISTIC, load, loops, out_of_bag
from timing import KEY, once, peak_megabytes, report, warm

import jaxrisk
from jaxrisk import learners, losses, plans


def ridge_632(x, y, count, alpha=1.0, key=KEY):
    return jaxrisk.bootstrap_risk(key, learners.ridge(alpha), x, y, loss=losses.squared, plan=plans.Bootstrap(count))


def million_replicates():
    x, y = load("diabetes")
    for count in (10_000, 100_000, 1_000_000):
        jax.clear_caches()
        _, seconds, result = warm(partial(ridge_632, x, y, count), 1)
        print(f"ridge, {count:,} replicates: {seconds:.3f} s, peak {peak_megabytes():,.0f} MB")
    with jax.enable_x64():
        exact = float(ridge_632(x, y, count).risk)
    print(f"  .632+ {result.risk:.4f}, in float64 {exact:.4f}; Monte-Carlo error {result.monte_carlo_error:.4f}")
    if jax.default_backend() != "cpu":
        seconds = warm(partial(out_of_bag, learners.logistic(), *load("breast_cancer"), count), 1)[1]
        print(f"logistic, {count:,} replicates: {seconds:.3f} s")


def gradient():
    x, y = load("diabetes")
    first, seconds, _ = warm(partial(jax.jit(jax.grad(lambda alpha: ridge_632(x, y, 100_000, alpha).risk)), 1.0), 1)
    print(f"gradient, 100,000: {seconds:.2f} s, compile {first - seconds:.1f} s, peak {peak_megabytes():,.0f} MB")


def simulated(n, d):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, d), np.float32)
    return x, x @ rng.standard_normal(d, np.float32) * d**-0.5 + rng.standard_normal(n, np.float32)


def large(kind, n, d):
    x, y = simulated(n, d)
    learner, estimators, flops = (
        learners.ridge(),
        {"cholesky": linear_model.Ridge(solver="cholesky")},
        n * d * min(d, 64),
    )
    if kind == "logistic":
        learner, y, flops = learners.logistic(), (y > 0).astype(int), 4 * n * d * 8
        estimators = {name: LOGISTIC[name] for name in ("lbfgs", "newton-cholesky")}
    timing, peak = warm(partial(out_of_bag, learner, x, y, 100), 1), peak_megabytes()
    report(f"{kind}, {n:,} x {d}", 100, timing, loops(estimators, x, y), flops)
    print(f"  peak {peak:,.0f} MB")


def leave_one_out_rows():
    x, y = simulated(100_000, 20)
    call = partial(jaxrisk.cross_validate, KEY, learners.ridge(), x, y, loss=losses.squared, plan=plans.LeaveOneOut())
    once(call)
    print(f"leave-one-out, 100,000 x 20: {once(call)[0]:.3f} s, peak {peak_megabytes():,.0f} MB")


ROWS = {row.__name__: row for row in (million_replicates, gradient, leave_one_out_rows)} | {
    f"{kind}_{n}x{d}": partial(large, kind, n, d)
    for n, d in ((100_000, 20), (1_000_000, 20), (10_000, 500))
    for kind in ("ridge", "logistic")
}
