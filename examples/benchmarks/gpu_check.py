"""The time of a million replicates on a GPU, and then its results against the CPU's: `make gpu-check`.

It needs JAX, optax, NumPy and SciPy alone, and no network. Other processes work out the CPU's results meanwhile.
The most telling cases come first, and each is written out as it ends, so a run that is cut short still counts.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, standardize


def table(n, d, classes=None, kind=None):
    """Correlated features in mixed units. `kind` is "gaps", "levels", "counts" or "times"."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    y = x[:, :5] @ rng.normal(size=5) + rng.normal(size=n)
    if kind == "gaps":
        x[rng.random(x.shape) < 0.05] = np.nan
    elif kind == "levels":
        x[:, 0] = np.round(4 * x[:, 0])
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


def robust():
    return learners.minimize(lambda key, x: jnp.zeros(x.shape[1]), line, loss=losses.huber(), convex=True)


# The learner, the arguments of `table`, and the loss.
LEARNERS = {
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
    "target_encode, interactions": (
        pipeline(learners.target_encode(columns=0), learners.interactions(1, 2), learners.ridge()),
        (400, 5, None, "levels"),
        losses.squared,
    ),
    "elastic_net": (learners.elastic_net(0.3), (60, 200), losses.squared),
    "glm": (learners.glm(alpha=0.01), (400, 10, None, "counts"), losses.poisson_deviance),
    "cox": (learners.cox(), (400, 10, None, "times"), losses.concordance),
    "ordinal": (learners.ordinal(classes=4), (400, 10, 4), losses.log_loss),
    "minimize": (robust(), (400, 10), losses.squared),
    "boosting": (learners.boosting(10, 2, classes=2), (400, 10, 2, "gaps"), losses.log_loss),
    "bagged": (learners.bagged(learners.ridge(), plans.Bootstrap(5)), (400, 10), losses.squared),
}
TIMED = {  # With the goal on an H100, in seconds.
    "million ridge": (learners.ridge(), (442, 10), losses.squared, 0.05),
    "million logistic": (learners.logistic(), (569, 30, 2), losses.zero_one, 1.0),
}
QUIET = jaxrisk.Run(progress=False)


def estimate(learner, data, loss, count):
    return jaxrisk.bootstrap_risk(0, learner, *data, loss=loss, plan=plans.Bootstrap(count), run=QUIET)


def risks(learner, shape, loss):
    result = estimate(learner, table(*shape), loss, 40)
    return np.append(result.replicates.test, [result.apparent, result.out_of_bag])


def validated():
    result = jaxrisk.validate(0, learners.tabular(learners.logistic()), *table(600, 10, 2, "gaps"), run=QUIET)
    return np.append([measure.corrected for _, measure in result.items()], result.calibration.corrected)


def selected():
    candidates = jaxrisk.grid(learners.logistic, C=np.logspace(-3, 2, 20))
    result = jaxrisk.select(0, candidates, *table(569, 30, 2), loss=losses.log_loss, run=QUIET)
    return np.array(list(result.risks.values()))


def gradient():
    def risk(alphas):
        return estimate(learners.ridge(alphas), table(442, 10), losses.squared, 1000).out_of_bag

    return jax.jit(jax.grad(risk))(jnp.full(10, 30.0))


def network():
    learner = learners.mlp(32, classes=3, activation=jnp.tanh, epochs=20, early_stopping=learners.EarlyStopping())
    return jaxrisk.cross_validate(0, learner, *table(900, 20, 3), loss=losses.log_loss, run=QUIET).replicates.test


def called_back():
    def on_host(prediction, y):
        return jax.pure_callback(
            np.abs, jax.ShapeDtypeStruct(y.shape, y.dtype), prediction - y, vmap_method="expand_dims"
        )

    return risks(learners.ridge(), (100, 5), on_host)


# Each gives numbers that both devices must agree on.
CASES = {"validate": validated, "select": selected, "gradient": gradient, "network": network, "callback": called_back}
CASES |= {name: partial(risks, *case) for name, case in LEARNERS.items()}


def leave_the_card():
    jax.config.update("jax_platforms", "cpu")


def numbers(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxrisk.RiskWarning)
        return np.asarray(CASES[name]())


def timed(call):
    start = time.perf_counter()
    value = jax.block_until_ready(call())
    return value, round(time.perf_counter() - start, 4)


def speed(name, count):
    learner, shape, loss, goal = TIMED[name]
    call = partial(estimate, learner, table(*shape), loss, count)
    first, *later = (timed(call)[1] for _ in range(4))
    return {"passed": True, "replicates": count, "first": first, "warm": np.median(later), "goal": goal}


def agreement(name, expected):
    found, first = timed(CASES[name])
    gap = float(np.max(np.abs(found - expected.result())) / np.abs(found).mean())
    flips = name in LEARNERS and LEARNERS[name][2] is losses.zero_one  # One row can change its side.
    return {"passed": gap < (0.02 if flips else 0.003), "gap": gap, "first": first}


def outcome(check):
    """Neither an error nor a warning keeps the other cases from running."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxrisk.RiskWarning)
        try:
            found = check()
        except Exception as error:
            found = {"passed": False, "error": repr(error)}
    return found | ({"warnings": sorted({str(each.message) for each in caught})} if caught else {})


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of cases, or their first words: {'; '.join([*TIMED, *CASES])}")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.jsonl"), help="gets a line for each case")
    parser.add_argument("--seconds", type=float, default=540, help="after which no case is begun")
    parser.add_argument("--replicates", type=int, default=1_000_000)
    parser.add_argument("--platform", default="gpu")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.seconds
    names = [name for name in (*TIMED, *CASES) if name.startswith(tuple(options.names or [""]))]
    if unknown := [word for word in options.names if not any(name.startswith(word) for name in names)]:
        parser.error(f"no case begins with {unknown[0]!r}")
    if jax.default_backend() != options.platform:
        sys.exit(f"JAX finds no {options.platform}, only {jax.devices()}.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    device = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    workers = max(os.cpu_count() // 4, 1)
    failed = []
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), leave_the_card) as pool:
        expected = {}
        for name in names:
            if time.monotonic() > deadline:
                print(f"Out of time before: {'; '.join(names[names.index(name) :])}")
                break
            if name in CASES and not expected:  # Only now, so that the timings had the host to themselves.
                expected = {each: pool.submit(numbers, each) for each in names if each in CASES}
            check = (
                partial(speed, name, options.replicates) if name in TIMED else partial(agreement, name, expected[name])
            )
            found = {"case": name} | outcome(check)
            print(json.dumps(found), flush=True)
            with options.out.open("a") as file:
                print(json.dumps(found | device), file=file)
            failed += [] if found["passed"] else [name]
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
