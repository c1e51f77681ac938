import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import cross_val_predict

from jaxrisk import Learner, learners, learning_curve, losses, plans
from tests.helpers import KEY, compilations

N = 12
Y = np.random.default_rng(0).normal(size=N)
MEAN = Learner.from_rows(lambda key, x, y: y.mean(), lambda model, x: jnp.full(len(x), model))
# Its score spells out in binary which rows trained.
SPY = Learner(lambda key, x, y, weight: (weight > 0) @ 2.0 ** jnp.arange(N), lambda model, x: jnp.full(N, model))
SPELLED = losses.Score(lambda prediction, y, weight: prediction[0], higher_is_better=None)


def trained(plan):
    result = learning_curve(KEY, SPY, Y, Y, loss=SPELLED, fractions=[0.5, 1], plan=plan)
    half, whole = np.asarray(result.replicates.test, int)[..., None] >> np.arange(N) & 1
    assert_allclose(whole, plan.splits(KEY, N).train)
    assert np.all(half <= whole)
    return half


def test_the_means_curve_has_its_closed_form():
    plan, sizes = plans.MonteCarlo(20_000, test=4), np.array([2, 3, 8])
    result = learning_curve(KEY, MEAN, Y, Y, loss=losses.squared, fractions=[0.25, 0.3, 1], plan=plan)
    assert_allclose(result.sizes, sizes)
    assert_allclose(result.risk, Y.var(ddof=1) * (1 + 1 / sizes), rtol=0.02)
    assert_allclose(result.train_risk, Y.var(ddof=1) * (1 - 1 / sizes), rtol=0.03)
    assert result.to_dict()["sizes"] == [2, 3, 8]


def test_the_last_point_is_cross_validation_and_compiles_once():
    def run(y):
        return learning_curve(KEY, learners.constant(), y, y, loss=losses.squared, plan=plans.KFold(5, shuffle=False))

    run(-Y)
    with compilations() as seen:
        result = run(Y)
    assert not seen
    assert_allclose(result.risk[-1], np.mean((Y - cross_val_predict(DummyRegressor(), Y, Y)) ** 2), rtol=1e-5)
    assert_allclose(jax.jit(jax.grad(lambda scale: run(scale * Y).risk[0]))(1.0), 2 * result.risk[0], rtol=1e-4)


@pytest.mark.slow
def test_parts_keep_groups_whole_and_follow_strata():
    groups = np.arange(N) // 2
    half = trained(plans.MonteCarlo(30, test=2, groups=groups, strata=groups % 2))
    assert np.all(half[:, ::2] == half[:, 1::2])
    assert np.all(half[:, ::4].sum(axis=1) == 1) and np.all(half[:, 2::4].sum(axis=1) == 1)


def test_time_series_keeps_the_latest_rows():
    assert [np.flatnonzero(rows).tolist() for rows in trained(plans.TimeSeries(2))] == [[2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("fractions", [[], [0, 1], [10, 20], 0.5])
def test_bad_fractions(fractions):
    with pytest.raises(ValueError, match="fractions must list"):
        learning_curve(KEY, MEAN, Y, Y, loss=losses.squared, fractions=fractions)
