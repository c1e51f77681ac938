"""What `bootstrap` does with each row's influence, with independent samples, and with names."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrisk import RiskWarning, bootstrap, plans, statistics
from tests.helpers import KEY
from tests.inference.test_bootstrap import DATA, PLAN, scipys

OTHER = np.random.default_rng(1).exponential(2, size=9)


def gap(samples, weights):
    return statistics.mean(samples[0], weights[0]) - statistics.mean(samples[1], weights[1])


@pytest.mark.parametrize(
    ("statistic", "options"),
    [
        (gap, {}),
        (lambda samples: samples[0].mean() - samples[1].mean(), {"weighted": False}),
        (lambda samples: np.mean(samples[0]) - np.mean(samples[1]), {"weighted": False, "host": True}),
    ],
)
def test_independent_samples_equal_scipys(statistic, options):
    result = bootstrap(KEY, statistic, (DATA, OTHER), plan=PLAN, paired=False, **options)
    assert_allclose(result.standard_error, np.sqrt(DATA.var() / 24 + OTHER.var() / 9), 0.05)
    expected = scipys(result.distribution, (DATA, OTHER), lambda a, b: a.mean() - b.mean())
    assert_allclose(result.interval(0.9), expected, 1e-3)


def test_samples_of_unequal_lengths_are_not_taken_for_pairs():
    with pytest.raises(ValueError, match="paired=False"):
        bootstrap(KEY, gap, (DATA, OTHER))


@pytest.mark.parametrize(("statistic", "weighted"), [(statistics.mean, True), (jnp.mean, False)])
def test_the_studentized_interval_of_a_mean_is_the_bootstrap_t(statistic, weighted):
    samples = np.array([np.repeat(DATA, counts) for counts in np.asarray(PLAN.splits(KEY, 24).train, int)])
    t = (samples.mean(axis=1) - DATA.mean()) / stats.sem(samples, axis=1)
    result = bootstrap(KEY, statistic, DATA, plan=PLAN, weighted=weighted)
    assert_allclose(
        result.interval(0.9, "studentized"), DATA.mean() - np.quantile(t, [0.95, 0.05]) * stats.sem(DATA), 1e-4
    )


def test_the_studentized_interval_takes_groups_as_units():
    plan = plans.Bootstrap(2000, groups=np.repeat(np.arange(24), 2))
    rows = (DATA[:, None] + [-1, 1]).ravel()
    expected = bootstrap(KEY, statistics.mean, DATA, plan=PLAN).interval(method="studentized")
    assert_allclose(bootstrap(KEY, statistics.mean, rows, plan=plan).interval(method="studentized"), expected, 1e-4)


def test_a_studentized_interval_without_a_limit_says_so():
    with pytest.warns(RiskWarning, match="no finite limit"):
        assert (
            bootstrap(KEY, statistics.mean, np.arange(24) < 1, plan=PLAN).interval(method="studentized").high == np.inf
        )


def test_frames_go_by_their_names():
    frame = pd.DataFrame({"a": DATA, "b": DATA**2})
    assert_allclose(bootstrap(KEY, gap, (frame, frame[["b", "a"]]), plan=PLAN, paired=False).estimate, 0)
    with pytest.raises(ValueError, match=r"pass dict\(frame\)"):
        bootstrap(KEY, lambda data, weight: weight @ data["a"], frame)


def test_bca_by_the_gradient_is_the_jackknifes():
    data = np.random.default_rng(0).lognormal(size=2500)
    result = bootstrap(KEY, statistics.variance, data, plan=PLAN)
    assert_allclose(result.interval(0.9), scipys(result.distribution, (data,), lambda a: a.var(ddof=1)), 2e-3)


def test_bca_of_many_rows_calls_no_jackknife():
    """That would be 10^12 steps, which no time limit allows."""
    data = np.random.default_rng(0).exponential(size=1_000_000)
    low, high = bootstrap(KEY, statistics.mean, data, plan=plans.Bootstrap(200)).interval(0.5)
    assert_allclose([low, high], stats.norm.interval(0.5, data.mean(), stats.sem(data)), atol=4e-4)


def test_entries_have_names_in_a_tidy_table():
    frame = pd.DataFrame({"<b>": DATA, "a": DATA**2})
    result = bootstrap(KEY, statistics.mean, frame, plan=PLAN)
    table = pd.DataFrame(result.to_dict(level=0.9)).set_index("name")
    assert_allclose(table.estimate[list(frame)], frame.mean(), 1e-5)
    assert_allclose(table.loc["a", ["low", "high"]], scipys(result.distribution[:, 1], (DATA**2,), np.mean), 1e-3)
    assert repr(result).splitlines()[2].split()[0] == "<b>" and "&lt;b&gt;" in result._repr_html_()


def test_a_result_of_a_lambda_pickles():
    data = {"a": DATA, "b": np.c_[DATA, DATA**2]}
    result = bootstrap(KEY, lambda data, w: {"mean": w @ data["a"] / 24, "sums": w @ data["b"]}, data, plan=PLAN)
    table = pickle.loads(pickle.dumps(result)).to_dict(level=0.9)
    assert table == result.to_dict(level=0.9) and table["name"] == ["mean", "sums.0", "sums.1"]
