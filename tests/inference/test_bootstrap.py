from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrisk import RiskWarning, bootstrap, plans, statistics
from tests.helpers import KEY, compilations

DATA = np.random.default_rng(0).exponential(size=24)
PLAN = plans.Bootstrap(2000)
STRATA = np.arange(24) % 3 == 0
GROUPS = np.arange(24) % 12 * 10


def scipys(distribution, samples, statistic, method="BCa"):
    """SciPy's interval from our replicates: it draws none, and runs its own jackknife."""
    drawn = SimpleNamespace(bootstrap_distribution=np.asarray(distribution, float))
    options = {"n_resamples": 0, "bootstrap_result": drawn, "confidence_level": 0.9, "vectorized": False}
    return stats.bootstrap(samples, statistic, method=method, **options).confidence_interval


def test_figures_of_rs_boot_ci():
    hours = [3, 5, 7, 18, 43, 85, 91, 98, 100, 130, 230, 487]  # Proschan (1963).
    result = bootstrap(KEY, statistics.mean, hours, plan=plans.Bootstrap(400_000))
    assert_allclose(result.standard_error, 37.63, atol=0.2)
    for method, expected in {"basic": [25, 169.5], "percentile": [46.67, 191.17], "bca": [57, 226.17]}.items():
        assert_allclose(result.interval(method=method), expected, rtol=0.005, atol=0.5)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [(statistics.mean, np.mean), (statistics.median, np.median)],
)
def test_replicates_and_intervals_equal_scipys(ours, numpys):
    result = bootstrap(KEY, ours, DATA, plan=PLAN)
    values = np.array([numpys(np.repeat(DATA, c)) for c in np.asarray(PLAN.splits(KEY, 24).train, int)])
    assert_allclose(result.distribution, values, rtol=1e-5)
    assert_allclose(result.bias, values.mean() - numpys(DATA), atol=1e-6)
    for method in ("percentile", "basic", "BCa"):
        assert_allclose(result.interval(0.9, method.lower()), scipys(values, (DATA,), numpys, method), rtol=1e-4)
    normal = stats.norm(numpys(DATA), values.std(ddof=1)).interval(0.9)
    assert_allclose(result.interval(0.9, "normal"), normal, rtol=1e-5)


def test_strata_give_scipys_two_sample_bca():
    def gap(rows):
        x, first = rows
        return jnp.mean(x, where=first == 1) - jnp.mean(x, where=first == 0)

    plan = plans.Bootstrap(2000, strata=STRATA)
    result = bootstrap(KEY, gap, (DATA.tolist(), STRATA.tolist()), plan=plan, weighted=False)
    signed = DATA * np.where(STRATA, 1 / 8, -1 / 16)
    assert_allclose(result.distribution, np.asarray(plan.splits(KEY, 24).train) @ signed, atol=1e-5)
    expected = scipys(result.distribution, (DATA[STRATA], DATA[~STRATA]), lambda a, b: a.mean() - b.mean())
    assert_allclose(result.interval(0.9), expected, rtol=1e-4)


@pytest.mark.slow
def test_groups_are_drawn_and_deleted_whole():
    plan = plans.Bootstrap(2000, groups=GROUPS)
    weighted = bootstrap(KEY, statistics.mean, DATA, plan=plan)
    expected = scipys(weighted.distribution, (DATA.reshape(2, 12).mean(axis=0),), np.mean)
    assert_allclose(weighted.interval(0.9), expected, rtol=1e-4)
    assert_allclose(bootstrap(KEY, jnp.mean, DATA, plan=plan, weighted=False).interval(0.9), expected, rtol=1e-4)

    def traced(groups):
        return bootstrap(KEY, statistics.mean, DATA, plan=plans.Bootstrap(2000, groups=groups)).interval(0.9)

    assert_allclose(jax.jit(traced)(GROUPS), expected, rtol=1e-4)


def test_blocks_arrive_in_drawn_order_and_refuse_bca():
    plan = plans.BlockBootstrap(20, length=4)
    result = bootstrap(KEY, lambda rows: rows, np.arange(24), plan=plan, weighted=False)
    rows = np.asarray(result.distribution, int)
    assert np.all(np.diff(rows.reshape(20, 6, 4)) % 24 == 1)
    assert_allclose([np.bincount(r, minlength=24) for r in rows], plan.splits(KEY, 24).train)
    with pytest.raises(ValueError, match="independent rows"):
        result.interval(method="bca")


def test_where_rows_may_depend_on_each_other_the_default_is_the_percentile_interval():
    starts = np.random.default_rng(0).integers(21, size=(200, 6, 1))
    blocks = plans.Explicit.from_indices((starts + np.arange(4)).reshape(200, 24))
    for plan in (blocks, plans.BlockBootstrap(200, length=4)):
        result = bootstrap(KEY, lambda rows: jnp.mean(rows[1:] * rows[:-1]), DATA, plan=plan, weighted=False)
        assert_allclose(result.interval(), np.quantile(result.distribution, [0.025, 0.975]), rtol=1e-5)
        assert_allclose(result.to_dict(0.95)["low"], result.interval().low)


def test_numpy_code_that_ignores_the_weights_is_refused_but_ties_are_not():
    with pytest.raises(ValueError, match="ignores weight"):
        bootstrap(KEY, lambda rows, weight: np.mean(rows), DATA, plan=plans.Bootstrap(20), host=True)
    with pytest.warns(RiskWarning, match="no width"):
        tied = np.arange(24) == 0
        bootstrap(KEY, lambda rows, weight: np.round(weight @ rows / 24), tied, plan=plans.Bootstrap(20), host=True)


def test_each_entry_of_a_tree_gets_its_own_interval():
    def both(x, weight):
        return {"pair": statistics.mean(jnp.stack([x, -x], axis=1), weight), "var": statistics.variance(x, weight)}

    result = bootstrap(KEY, both, DATA, plan=PLAN)
    low, high = result.interval(0.9)
    mean = np.array(scipys(result.distribution["pair"][:, 0], (DATA,), np.mean))
    assert_allclose([low["pair"], high["pair"]], np.stack([mean, -mean[::-1]], axis=1), rtol=1e-4)
    variance = scipys(result.distribution["var"], (DATA,), lambda x: x.var(ddof=1))
    assert_allclose([low["var"], high["var"]], variance, rtol=1e-4)
    assert "\n  var " in repr(result)


def test_constant_data_gives_no_width_and_a_warning():
    result = bootstrap(KEY, statistics.mean, np.full(24, 0.1), plan=PLAN)
    with pytest.warns(RiskWarning, match="no width"):
        assert tuple(result.interval()) == (np.float32(0.1),) * 2


def test_failures_are_counted_and_can_be_dropped():
    plan = plans.Explicit.from_indices([[0, 1, 2], [0, 0, 0], [1, 2, 2], [0, 0, 2]])
    data, expected = [0.0, 1.0, 2.0], np.log([3, 5, 2])

    def run(**options):
        with pytest.warns(RiskWarning, match="1 of 4 replicates"):
            return bootstrap(KEY, log_sum, data, plan=plan, weighted=False, **options)

    def log_sum(rows):
        return jnp.log(rows.sum())

    spoiled, dropped = run(), run(on_failure="drop")
    assert np.isnan([spoiled.bias, spoiled.standard_error, *spoiled.interval(0.5, "percentile")]).all()
    assert_allclose(dropped.standard_error, expected.std(ddof=1), rtol=1e-5)
    with pytest.warns(RiskWarning, match="most extreme"):
        assert_allclose(dropped.interval(0.5, "percentile"), np.quantile(expected, [0.25, 0.75]), rtol=1e-5)


def test_tolerance_keeps_a_prefix_and_nothing_compiles_twice():
    whole = bootstrap(KEY, statistics.mean, DATA, plan=PLAN)
    short = bootstrap(KEY, statistics.mean, DATA, plan=PLAN, tolerance=2 * float(whole.monte_carlo_error))
    used, values = int(short.used), np.asarray(short.distribution)
    assert 200 < used < 1300 and np.isnan(values[used:]).all()
    assert_allclose(values[:used], np.asarray(whole.distribution)[:used], rtol=1e-6)
    assert_allclose(short.interval(0.9), scipys(values[:used], (DATA,), np.mean), rtol=1e-4)
    key = jax.random.key(1)
    with compilations() as seen, pytest.warns(RiskWarning, match="did not reach"):
        bootstrap(key, statistics.mean, DATA + 1, plan=PLAN, tolerance=1e-9).interval(0.8)
    assert not seen


def test_monte_carlo_error_and_gradient_under_vmap():
    def run(scale, key):
        result = bootstrap(key, statistics.mean, scale * DATA, plan=plans.Bootstrap(200))
        return result.standard_error, result

    slopes, results = jax.jit(jax.vmap(jax.grad(run, has_aux=True), (None, 0)))(1.0, jax.random.split(KEY, 300))
    assert_allclose(slopes, results.standard_error, rtol=1e-4)
    assert_allclose(np.mean(results.monte_carlo_error), np.std(results.standard_error), rtol=0.12)
    expected = np.quantile(results.distribution, [0.025, 0.975], axis=1)
    assert_allclose(results.interval(method="percentile"), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("message", "statistic", "options"),
    [
        (r"must take \(data, weight\)", lambda x: x.mean(), {}),
        ("weights for its axis", jnp.mean, {}),
        ("ignores weight", lambda x, weight: x.mean(), {}),
        ("use resample", statistics.mean, {"plan": plans.KFold(3)}),
        ("one known size", jnp.mean, {"weighted": False, "plan": plans.Bootstrap(9, groups=np.arange(24) % 5)}),
    ],
)
def test_bad_input(message, statistic, options):
    with pytest.raises(ValueError, match=message):
        bootstrap(KEY, statistic, DATA, **options)


def test_bca_at_a_bound_of_the_statistic():
    data = np.random.default_rng(0).normal(size=30)
    result = bootstrap(KEY, lambda d, w: jnp.maximum(w @ d / w.sum(), 0), data - data.mean() - 0.1)
    with pytest.warns(RiskWarning, match="at a bound of the statistic"):
        limits = result.interval()
    assert_allclose(limits, [0, 1.96 * data.std() / 30**0.5 - 0.1], atol=0.015)


def test_a_limit_at_the_most_extreme_replicate_is_warned_of():
    result = bootstrap(KEY, statistics.mean, np.r_[np.arange(19.0), 1000], plan=plans.Bootstrap(199))
    result.interval(0.9, "percentile")
    with pytest.warns(RiskWarning, match="most extreme replicate"):
        result.interval(0.99)
