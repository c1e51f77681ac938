"""What the cuts between the stages buy: which change compiles which program."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import jaxrisk
from jaxrisk import learners, losses, plans, statistics
from jaxrisk._numerics import compiling
from jaxrisk.engine import _driver, _sizing
from jaxrisk.learners._protocol import Fit
from tests.helpers import KEY, compilations, regression, sklearn_fits

pytestmark = pytest.mark.internals

X, Y = regression()
RIDGE, SQUARED = learners.ridge(), {"x": X, "y": Y, "loss": losses.squared}
CALLS = {
    "bootstrap_risk": lambda n: jaxrisk.bootstrap_risk(KEY, RIDGE, plan=plans.Bootstrap(n), **SQUARED),
    "cross_validate": lambda n: jaxrisk.cross_validate(KEY, RIDGE, plan=plans.KFold(5, n), **SQUARED),
    "learning_curve": lambda n: jaxrisk.learning_curve(KEY, RIDGE, plan=plans.MonteCarlo(n), **SQUARED),
    "risk_interval": lambda n: jaxrisk.risk_interval(KEY, RIDGE, repeats=n, **SQUARED),
    "bootstrap": lambda n: jaxrisk.bootstrap(KEY, statistics.median, Y, plan=plans.Bootstrap(n)).interval(),
    "integrate": lambda n: jaxrisk.integrate(KEY, jnp.square, jax.random.normal, draws=n),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_a_new_count_compiles_nothing(call):
    call(1000)
    with compilations() as seen:
        for count in (137, 3000):
            call(count)
    assert seen == []


def test_a_new_loss_compiles_no_fit():
    def run(loss):
        return jaxrisk.bootstrap_risk(KEY, RIDGE, X, Y, loss=loss, plan=plans.Bootstrap(200))

    run(losses.squared)
    with compilations() as seen:
        run(lambda prediction, y: abs(prediction - y) ** 1.5)
    assert set(seen) - {"jit(experiment)"} == {"jit(_baselines)", "jit(_score_range)"}  # That one tries a new loss.


def out_of_bag_losses(estimator, x, y, plan):
    splits = plan.splits(KEY, len(y))
    fits = zip(sklearn_fits(estimator, x, y, splits), np.asarray(splits.test), strict=True)
    return [np.average((fit.predict(x) - y) ** 2, weights=test) for fit, test in fits]


@pytest.mark.slow
def test_the_plain_path_is_compiled_once_many_replicates_need_it():
    plan, rare = plans.Bootstrap(400), X.copy()
    rare[1:, 2] = 0  # Replicates without row 0 lose a direction of the shared basis.

    def run(x, plan=plan):
        with compilations() as seen:
            result = jaxrisk.cross_validate(KEY, learners.ridge(0.0), x, Y, loss=losses.squared, plan=plan)
        assert_allclose(result.replicates.test, out_of_bag_losses(LinearRegression(), x, Y, plan), rtol=1e-3)
        return seen

    jax.clear_caches()
    assert "jit(_refit_range)" not in run(X)
    assert run(rare, plans.Bootstrap(100)) == []  # NumPy refits so few.
    assert "jit(_refit_range)" in run(rare)
    assert run(rare) == run(X) == []


def test_a_run_leaves_no_trace_in_the_next():
    def run(y, count):
        return jaxrisk.bootstrap_risk(KEY, RIDGE, X, y, loss=losses.squared, plan=plans.Bootstrap(count), keep="models")

    first = run(Y, 150)
    before = jax.tree.map(np.array, first)
    run(1e6 * Y, 9000)
    jax.tree.map(np.testing.assert_array_equal, (first, run(Y, 150)), (before, before))


def test_float64_reaches_the_worker_threads():
    plan = plans.Bootstrap(120)
    with jax.enable_x64():
        result = jaxrisk.cross_validate(KEY, RIDGE, plan=plan, **SQUARED)
        assert_allclose(result.replicates.test, out_of_bag_losses(Ridge(), X, Y, plan), rtol=1e-10)


def test_a_kept_model_may_hold_a_key():
    learner = jaxrisk.Learner(lambda key, x, y, w: (key, w @ y / w.sum()), lambda model, x: jnp.full(len(x), model[1]))
    keys, _ = jaxrisk.cross_validate(KEY, learner, plan=plans.MonteCarlo(120), keep="models", **SQUARED).models
    assert len(np.unique(jax.random.key_data(keys), axis=0)) == 120


def penalised(log_alpha):
    return learners.ridge(jnp.exp(log_alpha))


@pytest.mark.parametrize("loss", [losses.squared, losses.absolute])
def test_leave_one_out_from_one_fit_obeys_the_run(loss, capsys):
    run = jaxrisk.Run(7, jax.devices(), progress=True)
    result = jaxrisk.cross_validate(KEY, RIDGE, X, Y, loss=loss, plan=plans.LeaveOneOut(), run=run)
    held_out = [Ridge().fit(np.delete(X, i, 0), np.delete(Y, i)).predict(X[[i]])[0] for i in range(len(Y))]
    assert_allclose(result.per_row, loss(np.array(held_out), Y), atol=1e-4)
    assert "40/40" in capsys.readouterr().err


@pytest.mark.slow
def test_tune_shows_its_steps(capsys):
    jaxrisk.tune(KEY, penalised, 0.0, steps=7, run=jaxrisk.Run(progress=True), **SQUARED)
    assert "7/7" in capsys.readouterr().err


def test_clearing_jaxs_caches_frees_the_programs():
    def alive():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    jax.clear_caches()
    before = alive()
    CALLS["bootstrap_risk"](200)
    assert alive() >= before + 3
    jax.clear_caches()
    assert alive() == before


@pytest.mark.slow
def test_with_jit_disabled_a_run_gives_the_same_risk():
    plan = plans.KFold(2)
    with jax.disable_jit():
        stepwise = jaxrisk.cross_validate(KEY, RIDGE, plan=plan, **SQUARED)
    assert_allclose(stepwise.risk, jaxrisk.cross_validate(KEY, RIDGE, plan=plan, **SQUARED).risk, rtol=1e-5)


def test_a_long_fit_on_all_rows_is_made_once_and_beside_the_replicates(monkeypatch):
    x, y = regression(47, 2)
    is_running, seen = [False], []
    tallies, run_once = _driver.Driver.tallies, compiling.Program.run_once

    def watched(*args):
        is_running[0] = True
        yield from tallies(*args)
        is_running[0] = False

    def noted(program, *args):
        if isinstance(program.shapes, Fit):
            seen.append(is_running[0])
        return run_once(program, *args)

    monkeypatch.setattr(_driver.Driver, "tallies", watched)
    monkeypatch.setattr(compiling.Program, "run_once", noted)
    monkeypatch.setattr(compiling, "_MUCH_WORK", 0)
    monkeypatch.setattr(_sizing, "CORES", 2)
    expected = np.mean((DecisionTreeRegressor(max_depth=1).fit(x, y).predict(x) - y) ** 2)
    stump = learners.boosting(1, 1, 1.0, alpha=0.0)
    for _ in ("first", "warm"):
        result = jaxrisk.bootstrap_risk(KEY, stump, x, y, loss=losses.squared, plan=plans.Bootstrap(30))
        assert_allclose(result.apparent, expected, rtol=1e-5)
    assert seen == [True, True]
