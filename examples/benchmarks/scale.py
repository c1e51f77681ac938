"""Many replicates, many rows and many features: time, and the peak memory of the whole process."""

from functools import partial

import jax
from jobs import JOBS, LARGE, bootstrap_risk, load, out_of_bag, simulated
from sklearn import linear_model
from speed import LOGISTIC, loops
from timing import once, peak_megabytes, report, warm

from jaxrisk import learners


def million_replicates():
    x, y = load("diabetes")
    for count in (10_000, 100_000, 1_000_000):
        jax.clear_caches()
        _, seconds, result = warm(partial(bootstrap_risk, learners.ridge(), x, y, count), 1)
        print(f"ridge, {count:,} replicates: {seconds:.3f} s, peak {peak_megabytes():,.0f} MB")
    with jax.enable_x64():
        exact = float(bootstrap_risk(learners.ridge(), x, y, count).risk)
    print(f"  .632+ {result.risk:.4f}, in float64 {exact:.4f}; Monte-Carlo error {result.monte_carlo_error:.4f}")
    if jax.default_backend() != "cpu":
        seconds = warm(partial(out_of_bag, learners.logistic(), *load("breast_cancer"), count), 1)[1]
        print(f"logistic, {count:,} replicates: {seconds:.3f} s")


def gradient():
    first, seconds, _ = warm(JOBS["gradient"](), 1)
    print(f"gradient, 100,000: {seconds:.2f} s, compile {first - seconds:.1f} s, peak {peak_megabytes():,.0f} MB")


def large(kind, n, d):
    call = JOBS[f"{kind}_{n}x{d}"]()
    timing, peak = warm(call, 3), peak_megabytes()
    estimators, flops = {"cholesky": linear_model.Ridge(solver="cholesky")}, n * d * min(d, 64)
    if kind == "logistic":
        estimators, flops = {name: LOGISTIC[name] for name in ("lbfgs", "newton-cholesky")}, 4 * n * d * 8
    peer = loops(estimators, *simulated(kind, n, d))
    report(f"{kind}, {n:,} x {d}", 100, timing, peer, flops)
    each = warm(partial(call.func, *call.args[:-1], 1000), 1)[1] / 1000
    print(f"  peak {peak:,.0f} MB; with 1,000 replicates, {each * 1e6:,.1f} us each and {peer[1] / each:.1f}x")


def leave_one_out_rows():
    call = JOBS["leave_one_out_rows"]()
    once(call)
    print(f"leave-one-out, 100,000 x 20: {once(call)[0]:.3f} s, peak {peak_megabytes():,.0f} MB")


ROWS = {row.__name__: row for row in (million_replicates, gradient, leave_one_out_rows)} | {
    f"{kind}_{n}x{d}": partial(large, kind, n, d) for kind, n, d in LARGE
}
