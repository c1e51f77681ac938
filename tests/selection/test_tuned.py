import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold

import jaxrisk
from jaxrisk import RiskWarning, grid, learners, losses, plans, tuned
from tests.helpers import (
    KEY,
    classification,
    compilations,
    finite_difference,
    load,
    regression,
    skewed_limits,
    sklearn_fits,
)
from tests.selection.parts import column, columns, noise


@pytest.mark.slow
def test_matches_nested_cross_validation():
    x, y = (a[:100] for a in load("diabetes", scaled=True))
    values, inner, outer = [0.1, 3.0, 10.0, 30.0], plans.KFold(4, shuffle=False), plans.KFold(5)

    def nested(values):
        learner = tuned(grid(learners.ridge, alpha=values), loss=losses.squared, plan=inner)
        return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=outer)

    ours, splits = nested(values), outer.splits(KEY, 100)
    search = GridSearchCV(Ridge(), {"alpha": values}, cv=KFold(4), scoring="neg_mean_squared_error")
    fits = list(sklearn_fits(search, x, y, splits))
    assert ours.replicates.info["chosen"].tolist() == [fit.best_index_ for fit in fits]
    assert len({fit.best_index_ for fit in fits}) > 1
    theirs = [-fit.score(x[test], y[test]) for fit, test in zip(fits, np.asarray(splits.test) > 0, strict=True)]
    np.testing.assert_allclose(ours.replicates.test, theirs, rtol=1e-4)
    with compilations() as seen:
        nested([0.02, 0.2, 2.0, 3.0])
    assert not seen


def _wrong(prediction, y):
    return (prediction > 0) != y


@pytest.mark.slow
def test_nested_risk_is_honest_on_noise():
    learner = tuned(columns(20), loss=_wrong)
    risks = jax.lax.map(
        lambda data: jaxrisk.cross_validate(KEY, learner, *data, loss=_wrong, plan=plans.KFold(5)).risk,
        noise(100, 100, 20),
    )
    assert abs(risks.mean() - 0.5) < 0.03


def _remember(key, x, y, weight):
    return x, y, weight > 0


def _neighbours(k, model, x):
    """k-NN by brute force, which compiles faster than the built-in one."""
    rows, y, present = model
    return y[jax.lax.top_k(jnp.where(present, -abs(x - rows.T), -jnp.inf), 15)[1]] @ (jnp.arange(15) < k) / k


@pytest.mark.parametrize("copies", ["bootstrap", "groups"])
def test_one_neighbour_gains_nothing_from_copies(copies):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 1)), rng.normal(size=100)
    plan = plans.Bootstrap(10)
    if copies == "groups":
        groups = np.repeat(np.arange(100), 2)
        x, y, plan = x[groups] + 1e-5 * rng.normal(size=(200, 1)), y[groups], plans.KFold(5, groups=groups)
    candidates = grid(lambda k: jaxrisk.Learner(_remember, jax.tree_util.Partial(_neighbours, k)), k=[1, 15])
    result = jaxrisk.cross_validate(KEY, tuned(candidates, loss=losses.squared), x, y, loss=losses.squared, plan=plan)
    assert (result.replicates.info["chosen"] == 1).all()


def test_unlike_candidates_refit_the_winner_of_each_replicate():
    x, y = regression()
    x = np.stack([x[:, 0], np.where(np.arange(40) < 20, y, 50), x[:, 1]], axis=1)
    learner = tuned({"far": column(0, 9.0), "mean": learners.constant(), "half": column(1)}, loss=losses.squared)
    plan = plans.KFold(2, shuffle=False)
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plan, keep=("models", "predictions"))
    assert result.replicates.info["chosen"].tolist() == [1, 2]
    np.testing.assert_allclose(result.predictions, np.repeat([y[20:].mean(), 50], 20), rtol=1e-5)
    first, second = (jax.tree.map(lambda leaf, b=b: leaf[b], result.models) for b in (0, 1))
    np.testing.assert_allclose(first.model, y[20:].mean(), rtol=1e-5)
    np.testing.assert_allclose(learner.predict(first, x), y[20:].mean(), rtol=1e-5)
    np.testing.assert_allclose(learner.predict(second, x), x[:, 1], rtol=1e-6)


@pytest.mark.slow
def test_gradient_is_that_of_the_winner():
    x, y = regression()
    x = x + y[:, None]

    def risk(scale):
        learner = tuned({"mean": learners.constant(), "column": column(0, scale)}, loss=losses.squared)
        return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plans.KFold(2)).risk

    expected = finite_difference(lambda s: np.mean((s * x[:, 0] - y) ** 2), 0.5)
    np.testing.assert_allclose(jax.jit(jax.grad(risk))(0.5), expected, rtol=1e-3)


def test_failures_are_counted():
    x, y = regression()

    def nested(scale):
        learner = tuned({0: column(0, np.nan), 1: column(1, scale)}, loss=losses.squared)
        return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plans.KFold(2))

    with pytest.warns(RiskWarning, match="some had no finite risk"):
        info = nested(1.0).replicates.info
    assert (info["chosen"].tolist(), info["failed_candidates"].tolist()) == ([1, 1], [1, 1])
    with pytest.warns(RiskWarning, match="2 of 2 replicates") as caught:
        assert nested(np.nan).replicates.info["chosen"].tolist() == [-1, -1]
    assert "not finite" in str(caught[0].message)


def test_from_rows_is_refused():
    own = jaxrisk.Learner.from_rows(lambda key, x, y: y.mean(), lambda model, x: jnp.full(len(x), model))
    with pytest.raises(ValueError, match="as in tuned"):
        tuned({"own": own}, loss=losses.squared).fit(KEY, *regression())


def test_holdout_trains_chooses_and_assesses_on_separate_parts():
    x, y = regression(60)
    own = jaxrisk.Learner.from_rows(lambda key, x, y: y.mean(), lambda model, x: jnp.full(len(x), model))
    candidates = {"far": column(0, 9.0), "mean": own}
    result = jaxrisk.holdout(KEY, candidates, x, y, loss=losses.squared, fractions=(0.5, 0.3, 0.2))
    first, second, third = (y[result.parts == part] for part in range(3))
    assert (len(first), len(second), len(third), result.best) == (30, 18, 12, "mean")
    np.testing.assert_allclose(result.risks["mean"], np.mean((second - first.mean()) ** 2), rtol=1e-5)
    np.testing.assert_allclose(result.model, np.append(first, second).mean(), rtol=1e-5)
    errors = (third - result.model) ** 2
    t, skewness = scipy.stats.t.ppf(0.95, 11), scipy.stats.skew(errors) / 12**0.5
    limits = skewed_limits(errors.mean(), t * scipy.stats.sem(errors), skewness, t)
    np.testing.assert_allclose(result.interval(0.9), limits, 1e-4)
    assert "mean wins" in repr(result)


@pytest.mark.slow
def test_holdout_keeps_groups_and_labels():
    x, y = classification(60)
    y, groups = np.array(["no", "yes"])[y], np.arange(60) % 12
    candidates = {"majority": learners.constant(2)}
    run = jax.jit(jax.vmap(lambda key: jaxrisk.holdout(key, candidates, x, y, loss=losses.log_loss, groups=groups)))
    result = jax.tree.map(lambda leaf: np.asarray(leaf)[1], run(jax.random.split(KEY, 2)))
    assert (np.ptp(np.reshape(result.parts, (5, 12)), axis=0) == 0).all()
    third = np.asarray(result.parts == 2)
    fresh = jaxrisk.evaluate(
        result.learner, result.model, x[third], y[third], loss=losses.log_loss, groups=groups[third]
    )
    np.testing.assert_allclose(result.interval(), fresh.interval(), rtol=1e-4)
    assert result.model.labels == ("no", "yes")


@pytest.mark.parametrize(("n", "fractions", "cause"), [(9, (0.5, 0.5), "three positive"), (2, (1 / 3,) * 3, "2 rows")])
def test_holdout_refuses(n, fractions, cause):
    with pytest.raises(ValueError, match=cause):
        jaxrisk.holdout(KEY, columns(2), *regression(n), loss=losses.squared, fractions=fractions)
