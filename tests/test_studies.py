import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrisk
from tests.helpers import KEY

pytestmark = pytest.mark.slow

STUDIES = Path(__file__).parent.parent / "examples" / "studies"


@pytest.fixture(scope="module")
def coverage():
    return runpy.run_path(str(STUDIES / "interval_coverage.py"))


def test_one_nearest_neighbour_on_noise_fools_optimism_and_632():
    main = runpy.run_path(str(STUDIES / "which_estimator.py"))["main"]
    estimates, _ = main(["--sizes", "20", "--learners", "1-NN"])["1-NN", "20", "no", "0.500"]
    # A row's neighbour is of the other class 10 times in 19, and it is out of bag with chance 0.95**20.
    out, wrong = 0.95**20, 10 / 19
    expected = [wrong] * 5 + [out * wrong, wrong, 0.632 * wrong, 0.5]
    assert_allclose(estimates.mean(axis=0), expected, atol=0.035)


def test_nested_cv_covers_where_the_naive_interval_does_not(coverage):
    results = coverage["main"](["--datasets", "100", "--settings", "regression", "--methods", "nested_cv"])
    assert results["regression", "nested_cv"][0] >= 0.92
    assert results["regression", "naive"][0] < 0.9


@pytest.mark.parametrize(
    "name", ["classification", "AUC, rare events", "lognormal noise", "R²", "average precision", "slope"]
)
def test_the_closed_forms_of_the_true_risks(coverage, name):
    learner, loss, draw, risk, *_ = coverage["SETTINGS"][name]
    x, y = map(np.asarray, jax.jit(jax.vmap(draw))(jax.random.split(KEY, 501)))
    model = jaxrisk.fit(KEY, learner, x[0], y[0])
    values = loss(learner.predict(model, np.concatenate(x[1:])), y[1:].ravel())
    assert_allclose(jax.jit(risk)(model), values.mean(), rtol=0.15 if "noise" in name else 0.02)


def test_compare_keeps_its_size_with_rare_events():
    size = runpy.run_path(str(STUDIES / "steadiness.py"))["size"]
    assert 0 < size("the same with 3% positive", 150) < 0.1


def test_validate_covers_where_the_shifted_interval_does_not():
    study = runpy.run_path(str(STUDIES / "corrected_intervals.py"))
    found = study["study"](study["one_pass"], "usual", 5, 100)
    assert all(found[name, "validate"][0] >= 0.92 for name in study["MEASURES"])
    assert found["auc", "location-shifted"][0] < 0.88


def test_a_backtest_keeps_its_size_on_dependent_rows():
    rates = runpy.run_path(str(STUDIES / "error_rates.py"))["rates"]
    assert 0.02 < rates("compare", "backtest, autocorrelation 0.7", 500) < 0.08


def test_the_bounds_lie_well_above_the_estimates():
    pairs = runpy.run_path(str(STUDIES / "bounds.py"))["main"]()
    assert len(pairs) == 3 and all(bound > 1.3 * estimate > 0 for estimate, bound in pairs)


def test_approximate_leave_one_out_is_within_a_hundredth_on_real_tables():
    gaps = runpy.run_path(str(STUDIES / "approximate_leave_one_out.py"))["main"](["logistic", "--tables", "10"])
    assert 0 < gaps["logistic"].max() < 0.01


def test_each_bootstrap_covers_where_the_ordinary_one_does_not():
    found = runpy.run_path(str(STUDIES / "bootstraps.py"))["main"](["series", "seeds", "curve"], samples=200)
    series, seeds, curve = ({case: pair[0] for case, pair in each.items()} for each in found.values())
    assert min(series["Stationary"], seeds["within=True"], curve["mean curve, band"]) >= 0.88
    assert max(series["Bootstrap"], seeds["rows"], curve["mean curve, points"]) < 0.85
