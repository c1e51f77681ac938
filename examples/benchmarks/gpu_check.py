"""Every learner on a GPU against the CPU, and the time of a million replicates: `make gpu-check`.

It needs JAX, optax, NumPy and SciPy alone, and no network. A second process works out the CPU's results meanwhile.
"""

import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, standardize


def table(n, d, classes=None, kind=None):
    """Correlated features in mixed units. `kind` is "gaps", "counts" or "times"."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    y = x[:, :5] @ rng.normal(size=5) + rng.normal(size=n)
    if kind == "gaps":
        x[rng.random(x.shape) < 0.05] = np.nan
    elif kind == "counts":
        y = rng.poisson(np.exp(y / 5))
    elif kind == "times":
        y = np.c_[rng.exponential(np.exp(y / 3)), rng.random(n) < 0.7]
    return x * rng.uniform(0.5, 2, d), y if classes is None else np.argsort(np.argsort(y)) * classes // n


def line(coef, x):
    return jnp.matmul(x, coef, precision="highest")


def descent():
    options = {"loss": losses.squared, "optimizer": optax.sgd(0.01), "epochs": 20}
    return learners.gradient_descent(lambda key, x: jnp.zeros(x.shape[1]), line, **options)


# The learner, the arguments of `table`, and the loss.
CASES = {
    "constant": (learners.constant(3), (400, 10, 3), losses.brier),
    "ridge": (learners.ridge(), (442, 10), losses.squared),
    "ridge, wide": (pipeline(standardize(), learners.ridge()), (60, 500), losses.squared),
    "ridge, many rows": (learners.ridge(), (50_000, 20), losses.absolute),
    "lasso": (learners.lasso(0.1), (400, 30), losses.squared),
    "logistic": (pipeline(standardize(), learners.logistic()), (569, 30, 2), losses.auc),
    "logistic, classes": (learners.logistic(classes=4), (600, 20, 4), losses.log_loss),
    "logistic, screened": (pipeline(learners.select_features(5), learners.logistic()), (400, 30, 2), losses.log_loss),
    "lda": (learners.lda(3), (400, 20, 3), losses.brier),
    "lda, from scratch": (pipeline(learners.select_features(8), learners.lda(3)), (200, 20, 3), losses.brier),
    "knn": (learners.knn(5), (500, 10), losses.squared),
    "knn, scaled": (pipeline(standardize(), learners.knn(5)), (500, 10), losses.squared),
    "kernel_ridge": (learners.kernel_ridge(), (400, 10), losses.squared),
    "svm": (learners.svm(), (400, 10, 2), losses.hinge),
    "svm, classes": (learners.svm(classes=5), (400, 10, 5), losses.zero_one),
    "mlp": (learners.mlp(16, activation=jnp.tanh, epochs=10), (400, 10), losses.squared),
    "gradient_descent": (descent(), (400, 10), losses.squared),
    "tabular, impute, one_hot": (learners.tabular(learners.logistic()), (400, 10, 2, "gaps"), losses.log_loss),
    "transform, polynomial, pca, splines": (
        pipeline(
            learners.transform(jnp.tanh), learners.polynomial(), learners.pca(3), learners.splines(), learners.ridge()
        ),
        (400, 5),
        losses.squared,
    ),
    "elastic_net": (learners.elastic_net(0.3), (60, 200), losses.squared),
    "glm": (learners.glm(alpha=0.01), (400, 10, None, "counts"), losses.poisson_deviance),
    "cox": (learners.cox(), (400, 10, None, "times"), losses.concordance),
    "boosting": (learners.boosting(10, 2, classes=2), (400, 10, 2, "gaps"), losses.log_loss),
    "bagged": (learners.bagged(learners.ridge(), plans.Bootstrap(5)), (400, 10), losses.squared),
}
TIMED = {  # With the goal on an H100, in seconds.
    "ridge": (learners.ridge(), (442, 10), losses.squared, 0.05),
    "logistic": (learners.logistic(), (569, 30, 2), losses.zero_one, 1.0),
}


def estimate(device, learner, data, loss, count):
    run = jaxrisk.Run(progress=False, devices=[device] if device.platform == "cpu" else None)
    with jax.default_device(device), warnings.catch_warnings():
        warnings.simplefilter("error", jaxrisk.RiskWarning)
        plan = plans.Bootstrap(count)
        return jax.block_until_ready(
            jaxrisk.bootstrap_risk(jax.random.key(0), learner, *data, loss=loss, plan=plan, run=run)
        )


def leave_the_card():
    jax.config.update("jax_platforms", "cpu")


def risks(name, platform):
    learner, shape, loss = CASES[name]
    result = estimate(jax.devices(platform)[0], learner, table(*shape), loss, 40)
    return np.append(result.replicates.test, [result.apparent, result.out_of_bag])


def agrees(name, platform, expected):
    start = time.perf_counter()
    try:
        found = risks(name, platform)
    except Exception as error:  # The other learners are still worth checking.
        print(f"{name}: FAILED with {error!r}", flush=True)
        return False
    gap = np.max(np.abs(found - expected.result())) / found.mean()
    passed = gap < (0.02 if CASES[name][2] is losses.zero_one else 0.003)  # One row can change its side.
    print(f"{name}: {'agrees' if passed else 'DIFFERS'}, by {gap:.1e}; {time.perf_counter() - start:.1f} s", flush=True)
    return passed


def time_replicates(name, device, count):
    learner, shape, loss, goal = TIMED[name]
    data, seconds = table(*shape), []
    for _ in range(4):
        start = time.perf_counter()
        estimate(device, learner, data, loss, count)
        seconds.append(time.perf_counter() - start)
    warm = np.median(seconds[1:])
    print(f"{name}, {count:,} replicates: {warm:.3f} s (goal on an H100: {goal} s); compile {seconds[0] - warm:.1f} s")


def main(platform="gpu", names=tuple(CASES), count=1_000_000):
    if jax.default_backend() != platform:
        sys.exit(f"JAX finds no {platform}, only {jax.devices()}.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), leave_the_card) as pool:
        expected = {name: pool.submit(risks, name, "cpu") for name in names}
        failed = [name for name in names if not agrees(name, platform, expected[name])]
    for name in TIMED:
        time_replicates(name, jax.devices()[0], count)
    if failed:
        sys.exit(f"These do not agree with the CPU: {', '.join(failed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
