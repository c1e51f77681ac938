import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import r2_score

from jaxrisk import Learner, RiskWarning, learners, losses, plans, risk_interval
from tests.helpers import KEY, compilations, regression

N = 41  # Odd, in unequal folds, and a tenth of it rounds up further than a fifth of its half.
X, Y = regression(N, 1)
GROUPS = np.random.default_rng(0).permutation(N) % 13
Z = stats.norm.ppf(0.975)


def fit_slope(shrink, key, x, y, weight):
    return jnp.sum(weight * x[:, 0] * y) / (jnp.sum(weight * x[:, 0] ** 2) + shrink)


def predict(slope, x):
    return slope * x[:, 0]


SLOPE = Learner(Partial(fit_slope, 0.0), predict)
ROWS = Learner.from_rows(lambda key, x, y: fit_slope(0.0, key, x, y, 1), predict)


def predictions(train, x=X, y=Y, weight=1):
    root = np.sqrt(train * weight)
    return x @ np.linalg.lstsq(root[:, None] * x, root * y)[0]


def limits(result):
    return [result.estimate, result.low, result.high]


def around(centre, margin):
    return [centre, centre - margin, centre + margin]


def nested_cv(folds, x, y, groups, weight):
    """The paper's loops. Also says which side, if any, clipped the standard error."""

    def sums(left_out, tested):
        loss = (y - predictions(~left_out, x, y, weight)) ** 2
        table = np.stack([np.bincount(groups, v * tested) for v in (weight * loss, weight)])
        return table[:, table[1] > 0]

    def mean_and_variance(table):
        mean = table[0].sum() / table[1].sum()
        return mean, np.var((table[0] - mean * table[1]) / table[1].mean(), ddof=1)

    inners, outers, excess = [], [], []
    for repeat in folds.reshape(-1, 5, N):
        for i, fold in enumerate(repeat):
            inners.append(np.hstack([sums(fold | other, other) for other in np.delete(repeat, i, axis=0)]))
            outers.append(sums(fold, fold))
            mean, variance = mean_and_variance(outers[-1])
            excess.append((mean_and_variance(inners[-1])[0] - mean) ** 2 - variance / outers[-1].shape[1])
    (inner, variance), (outer, _) = mean_and_variance(np.hstack(inners)), mean_and_variance(np.hstack(outers))
    naive, raw = np.sqrt(variance / len(set(groups))), np.sqrt(max(0.8 * np.mean(excess), 0))
    error = np.clip(raw, naive, np.sqrt(5) * naive)
    return around(inner - 1.6 * (inner - outer), Z * error), error == raw


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_nested_cv_equals_plain_loops(groups):
    clipped = set()
    for seed in range(6):
        key, (x, y) = jax.random.key(seed), regression(N, 1, seed)
        weight = np.ones(N) if groups is None else np.random.default_rng(seed).uniform(0.5, 2, N)
        folds = np.asarray(plans.KFold(5, 4, groups=groups).splits(key, N).test) > 0
        with compilations() as seen:
            result = risk_interval(key, SLOPE, x, y, loss=losses.squared, groups=groups, weight=weight, repeats=4)
        expected, inside = nested_cv(folds, x, y, np.arange(N) if groups is None else groups, weight)
        assert_allclose(limits(result), expected, rtol=1e-4)
        assert result.used == 60 and not (seed and seen)
        clipped.add(inside)
    assert clipped == {True, False}


def test_corrected_t_counts_groups():
    result = risk_interval(KEY, SLOPE, X, Y, loss=losses.squared, method="corrected_t", level=0.9, groups=GROUPS)
    trains = np.asarray(plans.MonteCarlo(25, groups=GROUPS).splits(KEY, N).train) > 0
    risks = [np.mean((Y - predictions(train))[~train] ** 2) for train in trains]
    margin = stats.t.ppf(0.95, 24) * np.std(risks, ddof=1) * np.sqrt(1 / 25 + 2 / 11)
    assert_allclose(limits(result), around(np.mean(risks), margin), rtol=1e-4)


def _spelt(bits, prediction, y, weight):
    return weight @ bits


def conservative_splits(**ids):
    """As scores see them: each score spells out the weights of 20 rows as the bits of a number."""
    place = np.arange(N)
    bits = (place // 20 == np.arange(-(-N // 20))[:, None]) * 2.0 ** (place % 20)
    scores = {k: losses.Score(jax.tree_util.Partial(_spelt, row), True) for k, row in enumerate(bits)}
    with warnings.catch_warnings(action="ignore", category=RiskWarning):
        results = risk_interval(KEY, SLOPE, X, Y, loss=scores, **ids).values()
    numbers = np.array([[result.replicates.train, result.replicates.test] for result in results]).astype(int)
    return (np.moveaxis(numbers, 0, -1)[..., place // 20] >> place % 20 & 1).reshape(2, 21, 15, N) > 0


def test_a_score_gets_conservative_z_and_rows_can_be_handed_over():
    train, test = conservative_splits()
    rows = train | test
    assert np.all(test.sum(axis=2) == 5) and not np.any(train & test) and np.all(rows == rows[:, :1])
    assert rows[0].all() and np.all(rows[1::2] ^ rows[2::2]) and set(rows[1:].sum(axis=2).flat) == {20, 21}
    assert len(np.unique(rows[:, 0], axis=0)) == 21
    scores = [r2_score(Y[b], predictions(a)[b]) for a, b in zip(train.reshape(-1, N), test.reshape(-1, N), strict=True)]
    means = np.reshape(scores, (21, 15)).mean(axis=1)
    results = risk_interval(KEY, ROWS, X, Y, loss={"r2": losses.r2, "squared": losses.squared})
    error = np.sqrt(np.sum((means[1::2] - means[2::2]) ** 2) / 20)
    assert_allclose(limits(results["r2"]), around(means[0], Z * error), rtol=1e-4)
    folds = np.asarray(plans.KFold(5, 25).splits(KEY, N).test) > 0
    assert_allclose(limits(results["squared"]), nested_cv(folds, X, Y, np.arange(N), np.ones(N))[0], rtol=1e-4)
    assert "conservative_z" in repr(results["r2"])


def test_halves_keep_groups_whole_and_share_out_strata():
    train, test = conservative_splits(groups=GROUPS, strata=GROUPS < 4)
    first = np.unique(GROUPS, return_index=True)[1]
    assert all(np.all(part == part[..., first][..., GROUPS]) for part in (train, test))
    assert np.all(test[..., first].sum(axis=2) == 2)
    assert np.all((train | test)[1:, :, first[:4]].sum(axis=2) == 2)


def test_failed_fits_spoil_the_interval_unless_dropped():
    def fit(key, x, y, weight):
        return jnp.where(weight[0] + weight[1] + weight[2] > 0, fit_slope(0.0, key, x, y, weight), jnp.nan)

    options = {"loss": losses.squared, "repeats": 4}
    with pytest.warns(RiskWarning, match="not finite"):
        spoiled = risk_interval(KEY, Learner(fit, predict), X, Y, **options)
        dropped = risk_interval(KEY, Learner(fit, predict), X, Y, on_failure="drop", **options)
    assert np.isnan(limits(spoiled)).all() and 0 < spoiled.failed == dropped.failed < 15
    assert_allclose(limits(dropped), limits(risk_interval(KEY, SLOPE, X, Y, **options)), rtol=0.1)


def test_no_width_is_warned_of():
    with pytest.warns(RiskWarning, match="no width"):
        risk_interval(KEY, SLOPE, X, 0 * Y, loss=losses.squared, repeats=4)


def test_gradient_under_jit_and_vmap():
    def high(shrink):
        return risk_interval(KEY, Learner(Partial(fit_slope, shrink), predict), X, Y, loss=losses.squared).high

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(high)))(np.float32([9, 10, 11]))
    assert_allclose(slopes[1], (values[2] - values[0]) / 2, rtol=0.03)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs a loss for each row", {"loss": losses.r2, "method": "nested_cv"}),
        ("method must be one of", {"method": "naive"}),
        ("at least 10 rows or groups", {"groups": GROUPS % 9}),
        ("at least 4 rows or groups", {"groups": GROUPS % 3, "method": "conservative_z"}),
        ("level must lie", {"level": 95}),
    ],
)
def test_bad_input(message, options):
    with pytest.raises(ValueError, match=message):
        risk_interval(KEY, learners.ridge(), X, Y, **{"loss": losses.squared, **options})
