"""Groups, time order and strata reach every split that should keep to them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection
from sklearn.dummy import DummyRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY

RNG = np.random.default_rng(0)
TIME = np.arange(60.0)


@pytest.mark.slow
def test_a_splitters_groups_reach_the_inner_folds():
    groups = np.arange(180) // 6
    x, y = (RNG.normal(size=(30, *shape))[groups] + 0.01 * RNG.normal(size=(180, *shape)) for shape in ((3,), ()))
    splitter = model_selection.GroupKFold(5)
    learner = jaxrisk.tuned({"mean": learners.constant(), "nearest": learners.knn(1)}, loss=losses.squared)
    plan = plans.Explicit.from_splitter(splitter, x, y, groups)
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plan)
    options = {"cv": splitter, "scoring": "neg_mean_squared_error"}
    candidates = {"model": [DummyRegressor(), KNeighborsRegressor(1)]}
    search = model_selection.GridSearchCV(Pipeline([("model", DummyRegressor())]), candidates, **options)
    theirs = model_selection.cross_val_score(search, x, y, groups=groups, params={"groups": groups}, **options)
    assert_allclose(result.risk, -theirs.mean(), rtol=1e-4)


def _span(key, x, y, weight):
    return jnp.max(jnp.where(weight > 0, x, -1)), weight


def _peeks(model, x):
    """Perfect on a test row that has a later training row, and 3 off elsewhere."""
    return jnp.where(x < model[0], x, x + 3)


SPY = {"spy": jaxrisk.Learner(_span, _peeks), "one off": jaxrisk.Learner(_span, lambda model, x: x + 2)}
IN_TIME = {
    "TimeSeries": plans.TimeSeries(2),
    "splitter": plans.Explicit.from_splitter(model_selection.TimeSeriesSplit(2, gap=1), TIME),
    "indices": plans.Explicit.from_indices([range(30), range(45)]),
    "blocks": plans.BlockBootstrap(2, 5),
    "long gap": plans.TimeSeries(2, gap=6),
}


def info(learner, plan):
    return jaxrisk.cross_validate(KEY, learner, TIME, TIME, loss=losses.squared, plan=plan).replicates.info


@pytest.mark.parametrize("outer", IN_TIME)
def test_the_default_inner_plan_follows_time(outer):
    assert info(jaxrisk.tuned(SPY, loss=losses.squared), IN_TIME[outer])["chosen"].tolist() == [1, 1]


@pytest.mark.slow
def test_a_chosen_inner_plan_stays_and_so_does_the_default_without_time_order():
    chosen = jaxrisk.tuned(SPY, loss=losses.squared, plan=plans.KFold(5))
    assert info(chosen, plans.TimeSeries(2))["chosen"].tolist() == [0, 0]
    unordered = plans.Explicit.from_splitter(model_selection.KFold(2), TIME)
    assert info(jaxrisk.tuned(SPY, loss=losses.squared), unordered)["chosen"].tolist() == [0, 0]


def test_averaged_and_the_winners_refit_follow_time():
    assert_allclose(
        info(jaxrisk.averaged(SPY, loss=losses.squared), plans.TimeSeries(2))["weights"][:, 0], 0, atol=1e-4
    )
    candidates = {"tuned": jaxrisk.tuned(SPY, loss=losses.squared)}
    assert jaxrisk.select(KEY, candidates, TIME, TIME, loss=losses.squared, plan=plans.TimeSeries(2)).model.chosen == 1


def test_early_stopping_validates_on_the_latest_rows_and_keeps_the_gap():
    latest = learners.gradient_descent(
        lambda key, x: {"latest": x.max().astype(int), "level": 0.0},
        lambda params, x: params["level"] + 0 * x,
        loss=losses.squared,
        optimizer=optax.sgd(0.1),
        epochs=1,
        early_stopping=learners.EarlyStopping(),
    )
    plan = plans.TimeSeries(1, gap=5)
    result = jaxrisk.cross_validate(KEY, latest, TIME, TIME, loss=losses.squared, plan=plan, keep="models")
    assert result.models["latest"].tolist() == [14]  # Of rows 0..24, the last five validate and five are the gap.


@pytest.mark.parametrize("positives", [[3] * 5, [4, 4, 4, 4, 4, 1, 1, 1, 1, 1], [4] * 5 + [2] * 10 + [1] * 5])
def test_group_folds_balance_a_class_that_is_a_minority_in_every_group(positives):
    counts = np.random.default_rng(1).permutation(np.pad(positives, (0, 20 - len(positives))))
    groups, y = np.arange(200) // 10, (np.arange(10) < counts[:, None]).ravel()
    for plan in (plans.KFold(5, 4, strata=y, groups=groups), plans.MonteCarlo(20, 0.2, y, groups)):
        test = np.asarray(plan.splits(KEY, 200).test)
        assert_array_equal(test @ y, y.sum() / 5)
        assert_array_equal(test.sum(axis=1), 40)
        assert not np.ptp(test.reshape(-1, 10), axis=1).any() and len(np.unique(test, axis=0)) > 15


@pytest.mark.parametrize("y", [RNG.normal(size=100), RNG.integers(0, 10**6, 100), RNG.lognormal(size=100).round(2)])
def test_a_quantity_as_strata_is_cut_into_bins(y):
    def tests(y):
        return plans.KFold(5, 20, strata=y).splits(KEY, 100).test

    test, top = np.asarray(tests(y)), y > np.quantile(y, 0.8)
    assert len(np.unique(test, axis=0)) == 100 and np.abs(test @ top - 4).max() <= 1
    assert_array_equal(jax.jit(tests)(y), test)
    with pytest.raises(ValueError, match="strata looks like a quantity"):
        plans.Bootstrap(100, strata=y)


def test_many_small_strata_stay_as_they_are():
    pairs = np.arange(100) // 2 * 0.5
    assert_array_equal(plans.KFold(2, strata=pairs).splits(KEY, 100).test.reshape(-1, 2).sum(axis=1), 1)
    for ids in (np.arange(100).astype(str), pd.Series(np.arange(100), dtype="category")):
        with pytest.raises(ValueError, match="100% of the rows are in a stratum of one"):
            plans.KFold(5, strata=ids)


def test_an_inner_plan_keeps_groups_whole_while_it_follows_time():
    groups, y = np.arange(400) // 20, np.random.default_rng(0).normal(size=400)

    def fit(key, x, y, weight):
        return weight @ jax.nn.one_hot(groups, 20)

    def predict(rows, _):
        """Right on a group unless it is partly in training, or a later group is."""
        spoilt = jnp.any(rows % 20 != 0) | (groups <= jnp.max(jnp.arange(20) * (rows > 0)))
        return jnp.where(spoilt, 1e3, y)

    ends = [260, 340]
    plan = plans.Explicit.from_indices(map(range, ends), [range(end, end + 60) for end in ends], groups=-groups)
    learner = jaxrisk.tuned({"mean": learners.constant(), "spy": jaxrisk.Learner(fit, predict)}, loss=losses.squared)
    result = jaxrisk.cross_validate(KEY, learner, y, y, loss=losses.squared, plan=plan)
    assert result.replicates.info["chosen"].tolist() == [1, 1]
