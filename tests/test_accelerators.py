"""What can be known of a GPU without one: the programs lowered for CUDA, and its sizes and solvers run on the CPU."""

import json
import math
import os
import re
import runpy
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk._numerics import householder, memory, modes
from jaxrisk._numerics.host import to_host
from jaxrisk.engine._driver import Driver
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._stages import Layout, score_one
from jaxrisk.engine._tally import Output
from jaxrisk.learners import pipeline, select_features, standardize
from tests.helpers import KEY, regression, sklearn_fits

ROOT = Path(__file__).parent.parent
CHECK_PATH = str(ROOT / "examples" / "benchmarks" / "gpu_check.py")
CHECK = runpy.run_path(CHECK_PATH)


@contextmanager
def accelerator(capacity=16 * 2**30):
    """The library takes the CPU for a card. Traces that were made under one belief must not serve the other."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modes, "current_device", lambda: SimpleNamespace(platform="gpu", client=jax.devices()[0].client))
        patch.setattr(memory, "capacity", lambda: capacity)
        jax.clear_caches()
        yield
        jax.clear_caches()


def scans(jaxpr):
    """The length of each scan that a GPU would run."""
    for equation in jaxpr.eqns:
        inners = list(jaxprs_in_params(equation.params))
        if equation.params.get("branches_platforms"):
            inners = inners[-1:]
        if equation.primitive.name == "scan":
            yield equation.params["length"]
        for inner in inners:
            yield from scans(inner)


LOOPING = re.compile(r"solver_(gesvd|syevd|geqrf|orgqr)\w*\(.*: \(tensor<\d+x\d+x\d+x")  # On a stack of matrices.
REALISTIC = {
    "constant": (learners.constant(), 442, 10),
    "ridge": (learners.ridge(), 442, 10),
    "ridge 5000x200": (learners.ridge(), 5000, 200),
    "ridge 1000000x20": (learners.ridge(), 1_000_000, 20),
    "wide ridge": (pipeline(standardize(), learners.ridge()), 100, 2000),
    "lasso": (learners.lasso(), 100, 2000),
    "logistic": (pipeline(standardize(), learners.logistic()), 569, 30),
    "logistic 10 classes": (pipeline(select_features(40), learners.logistic(classes=10)), 1797, 64),
    "lda": (learners.lda(), 12, 1000),
    "lda screened": (pipeline(select_features(150), learners.lda()), 1000, 300),
    "knn": (learners.knn(5), 20_000, 100),
    "knn scaled": (pipeline(standardize(), learners.knn(5)), 5000, 20),
    "kernel_ridge": (learners.kernel_ridge(), 5000, 20),
    "svm": (learners.svm(classes=10), 5000, 64),
    "mlp": (learners.mlp(64, epochs=5), 1797, 64),
    "tabular impute one_hot": (learners.tabular(learners.logistic()), 1000, 20),
    "transform polynomial splines": (
        pipeline(learners.transform(jnp.tanh), learners.polynomial(), learners.splines(), learners.ridge()),
        1000,
        5,
    ),
    "target_encode interactions": (
        pipeline(learners.target_encode(), learners.interactions(1, 2), learners.ridge()),
        1000,
        5,
    ),
    "elastic_net": (learners.elastic_net(), 100, 2000),
    "glm": (learners.glm(), 1000, 20),
    "cox": (learners.cox(), 1000, 20),
    "ordinal": (learners.ordinal(classes=4), 1000, 20),
    "minimize": (CHECK["robust"](), 1000, 20),
    "bagged boosting": (learners.bagged(learners.boosting(), plans.Bootstrap(4)), 569, 30),
    "boosting 100000x500": (learners.boosting(), 100_000, 500),
    "pca 30x1000": (pipeline(learners.pca(5), learners.ridge()), 30, 1000),
    "gradient_descent": (CHECK["descent"](), 1797, 64),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REALISTIC)
def test_the_cuda_program_neither_loops_over_replicates_nor_outgrows_the_card(name):
    learner, n, d = REALISTIC[name]
    classes, count = learner._target.classes, 100_000 if n * d < 20_000 else 1000
    y, loss = np.arange(n) % (classes or 7), losses.zero_one if classes else losses.squared
    if name == "cox":
        y, loss = np.c_[y, y % 2], losses.concordance

    def risk(x):
        if "target_encode" in name:
            x = {"shop": np.array([f"shop {row % 50}" for row in range(n)])} | {f"x{j}": x[:, j] for j in range(d)}
        return jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=loss, plan=plans.Bootstrap(count)).risk

    with accelerator():
        traced = jax.jit(risk).trace(jax.ShapeDtypeStruct((n, d), np.float32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not LOOPING.search(text) or "pca" in name  # A card takes its decompositions one after another.
    assert "lapack" not in text and "callback" not in text
    sizes = [math.prod(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)xf32>", text))]
    assert 4 * max(sizes) <= 2**31
    assert max(scans(traced.jaxpr.jaxpr), default=0) <= 1000


def waits(jaxpr, in_loop=False):
    """What makes a card wait for the host at every step: a loop that tests after each, or a branch inside a loop.

    Branches that a run takes only for its inexact fits are not entered.
    """
    for equation in jaxpr.eqns:
        name, inners = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if name == "cond" and not equation.params.get("branches_platforms"):
            yield from ["a branch in a loop"] * in_loop
            continue
        if name == "while" and not any(each.primitive.name == "scan" for each in inners[-1].eqns):
            yield "a test at every step"
        for inner in inners[-1:]:
            yield from waits(inner, in_loop or name == "while")


@pytest.mark.parametrize("name", ["ridge", "lasso", "logistic", "svm", "glm", "tabular", "boosting"])
def test_a_replicates_solver_does_not_wait_for_the_host_at_every_step(name, monkeypatch):
    learner, shape, loss = next(case for own, case in CHECK["LEARNERS"].items() if own.startswith(name))
    traces = []

    def stop(layout, one, fitting):
        traces.append(one.jaxpr.jaxpr)
        raise InterruptedError

    monkeypatch.setattr("jaxrisk.engine._replicate.fit_program", stop)
    for machine in (accelerator, nullcontext):
        with machine(), pytest.raises(InterruptedError):
            CHECK["risks"](learner, shape, loss)
    on_card, on_cpu = traces
    assert not list(waits(on_card))
    assert name == "ridge" or list(waits(on_cpu))


def test_a_draw_has_no_branch():
    with accelerator():
        text = jax.jit(plans.Bootstrap(9).splits, static_argnums=1).trace(KEY, 50).lower(lowering_platforms=("cuda",))
    assert "stablehlo.case" not in text.as_text() and "stablehlo.scatter" in text.as_text()


@pytest.mark.parametrize("count", [120_001, 1_000_000])
def test_the_host_gets_no_more_of_a_long_run_than_its_sums(count, monkeypatch):
    sizes = []

    def counted(tree):
        sizes.extend(leaf.size for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
        return to_host(tree)

    def estimate():
        return jaxrisk.bootstrap_risk(KEY, learners.constant(), y, y, loss=losses.squared, plan=plans.Bootstrap(count))

    y = regression(20)[1]
    expected = estimate()
    for module in ("engine._driver", "_numerics.host"):
        monkeypatch.setattr(f"jaxrisk.{module}.to_host", counted)
    with accelerator():
        found = estimate()
    assert 0 < sum(sizes) < 20_000
    assert_allclose(found.replicates.test, expected.replicates.test, rtol=1e-5)
    for field in ("risk", "optimism", "per_row", "monte_carlo_error"):
        assert_allclose(getattr(found, field), getattr(expected, field), rtol=0.02 if "error" in field else 1e-4)


@pytest.mark.parametrize("factorise", [jnp.linalg.qr, jnp.linalg.svd])
def test_a_looping_factorisation_would_be_noticed(factorise):
    traced = jax.jit(factorise).trace(jax.ShapeDtypeStruct((10, 200, 150), np.float32))
    assert LOOPING.search(traced.lower(lowering_platforms=("cuda",)).as_text())


def test_every_learner_is_lowered_and_checked():
    for names in (REALISTIC, CHECK["CASES"]):
        words = {word.strip(",") for name in names for word in name.split()}
        others = {
            "BaseLearner",
            "EarlyStopping",
            "Stopping",
            "early_stop",
            "pipeline",
            "standardize",
            "select_features",
        }
        assert set(learners.__all__) - others <= words


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ridge, many rows",
        "lda, from scratch",
        "knn, scaled",
        "svm, classes",
        "boosting",
        "lasso",
        "glm",
        "transform, polynomial, pca, splines",
    ],
)
def test_an_accelerators_sizes_and_solvers_give_the_cpus_results(name):
    expected = CHECK["numbers"](name)
    with accelerator():
        assert_allclose(CHECK["numbers"](name), expected, rtol=0.02 if "svm" in name else 2e-3)


@pytest.mark.parametrize("depth", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_trees_grown_by_levels_are_those_grown_by_nodes(depth):
    rng = np.random.default_rng(depth)
    x = np.c_[rng.normal(size=(400, 4)), rng.poisson(0.3, (400, 2)), rng.random(400) < 0.1, np.ones(400)]
    y = np.sin(3 * x[:, 0]) + x[:, 4] + 3 * x[:, 6] + rng.normal(size=400)
    x[rng.random(400) < 0.2, 0] = np.nan
    weights = rng.poisson(rng.uniform(0.02, 1.5, (8, 1)), (8, 400)) * rng.uniform(0.5, 2, 400)
    learner = learners.boosting(3, depth, 0.5, bins=11, min_child_weight=3.0)

    def fitted():
        return [learner.predict(learner.fit(KEY, x, y, weight), x)[weight > 0] for weight in weights]

    expected = np.concatenate(fitted())
    with accelerator():
        assert_allclose(np.concatenate(fitted()), expected, atol=1e-4)
    assert np.ptp(expected) > 1


@pytest.mark.slow
def test_inexact_fits_are_refitted_in_groups():
    x, y = regression(30, 3)
    x[:, 2] = np.arange(30) == 0  # A third of the replicates lack this column.
    plan = plans.Bootstrap(700)

    def tests(y):
        return jaxrisk.cross_validate(KEY, learners.ridge(0.0), x, y, loss=losses.squared, plan=plan).replicates.test

    slope = jax.grad(lambda y: tests(y).mean())
    expected_slope = slope(y)
    with accelerator():
        found, found_slope = tests(y), slope(y)
    splits = plan.splits(KEY, 30)
    errors = [(fit.predict(x) - y) ** 2 for fit in sklearn_fits(LinearRegression(), x, y, splits)]
    assert_allclose(found, np.average(errors, 1, np.asarray(splits.test)), rtol=1e-3)
    assert_allclose(found_slope, expected_slope, atol=1e-4)


@pytest.mark.parametrize("shape", [(40, 7), (7, 7), (5, 9)])
def test_householder_against_lapack(shape):
    a = np.random.default_rng(0).normal(size=shape).astype(np.float32) * np.logspace(-20, 20, shape[1], dtype="f")
    q, r = np.linalg.qr(a.astype(float))
    signs = np.sign(np.diagonal(householder.triangle(a)) * np.diagonal(r))
    assert_allclose(householder.orthonormal(a) * signs, q, atol=2e-5)
    assert_allclose(householder.triangle(a) * signs[:, None] / np.abs(r).max(0), r / np.abs(r).max(0), atol=2e-5)


def test_a_tolerance_saves_work(monkeypatch):
    sizes, tally_of = [], Driver._tally_of

    def counted(driver, ends):
        sizes.append(math.ceil((ends[1] - ends[0]) / driver.layout.size) * driver.layout.size)
        return tally_of(driver, ends)

    monkeypatch.setattr(Driver, "_tally_of", counted)
    options = {"loss": losses.squared, "plan": plans.Bootstrap(1_000_000)}
    with accelerator():
        for tolerance in (0.01, 0.0012):
            sizes.clear()
            result = jaxrisk.bootstrap_risk(KEY, learners.constant(), *regression(), tolerance=tolerance, **options)
            assert 200 < result.used <= sum(sizes) < 1.5 * result.used
    assert len(sizes) < result.used / 500  # A long run's batches grow.


def numbers(b):
    return Output(sums=(b >= 2**31 - 1001).astype(int), kept=b)


def test_counters_reach_the_last_replicate():
    score, last = Partial(numbers), 2**31 - 1
    driver = Driver(Layout(300, 4, 1, (), for_host=True), 1, last, [score_one.trace(score, np.int32(0))], score, None)
    (part,) = driver.tallies(last - 1000, last - 1000, last, 4)
    assert part.sums == part.used == 1000 and part.kept[:1000].tolist() == list(range(last - 1000, last))
    with pytest.raises(ValueError, match="has 2,147,483,648"):
        replicate(score, 2**31, jaxrisk.Run())


@pytest.mark.slow
def test_the_gpu_check_needs_no_other_package(tmp_path):
    for name in ("narwhals", "tqdm", "sklearn", "pandas", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('It is not on that machine.')")
    path, out = os.pathsep.join(map(str, (tmp_path, ROOT))), tmp_path / "found.jsonl"
    command = [sys.executable, CHECK_PATH, "lasso", "million r", "--platform=cpu", "--replicates=100", f"--out={out}"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    timing, agreement = map(json.loads, out.read_text().splitlines())
    assert timing["case"] == "million ridge" and 0 < timing["warm"] < timing["first"]
    assert agreement["case"] == "lasso" and agreement["gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["validate", "select", "gradient", "network", "callback"])
def test_the_gpu_checks_methods_run(name):
    found = CHECK["numbers"](name)
    assert len(found) > 4 and np.isfinite(found).all()


def test_the_gpu_check_outlives_a_warning_and_an_error():
    def check():
        warnings.warn("Odd.", jaxrisk.RiskWarning, stacklevel=1)
        raise MemoryError

    assert CHECK["outcome"](check) == {"passed": False, "error": "MemoryError()", "warnings": ["Odd."]}
