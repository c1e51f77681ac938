import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from sklearn.linear_model import LinearRegression

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, compilations, finite_difference, regression

X, Y = regression(n=24, d=6)
SGD = optax.sgd(0.05)


def init(key, x):
    return {"coef": jnp.zeros(x.shape[1]), "intercept": 0.0}


def apply(params, x):
    return x @ params["coef"] + params["intercept"]


def linear(init=init, apply=apply, loss=losses.squared, optimizer=SGD, epochs=60, **options):
    return learners.gradient_descent(init, apply, loss=loss, optimizer=optimizer, epochs=epochs, **options)


def resampled(learner, x=X, y=Y, plan=plans.Bootstrap(6), **options):
    return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plan, keep="models", **options)


def test_lbfgs_reaches_weighted_least_squares():
    weight = np.random.default_rng(0).integers(0, 4, len(Y)) / 2
    model = linear(optimizer=optax.lbfgs(), epochs=20).fit(KEY, X, Y, weight)
    expected = LinearRegression().fit(X, Y, weight)
    np.testing.assert_allclose([*model["coef"], model["intercept"]], [*expected.coef_, expected.intercept_], atol=2e-3)


STOPPING = learners.EarlyStopping(plans.Explicit.from_indices([range(14)]), patience=2, min_delta=0.01)


def test_a_batch_equals_python_training_loops_with_a_break():
    result, design = resampled(linear(early_stopping=STOPPING)), np.c_[X, np.ones(len(X))]
    for b, counts in enumerate(np.asarray(plans.Bootstrap(6).splits(KEY, len(Y)).train)):
        train, validation = counts * (np.arange(24) < 14), counts * (np.arange(24) >= 14)
        coef, lowest = np.zeros(7), np.inf
        for epoch in range(1, 61):
            coef = coef - 0.05 * 2 * (train * (design @ coef - Y)) @ design / train.sum()
            if (loss := np.average((design @ coef - Y) ** 2, weights=validation)) < lowest - 0.01:
                lowest, best, best_epoch = loss, coef, epoch
            if epoch == best_epoch + 2:
                break
        assert (result.replicates.info["epochs"][b], result.replicates.info["best_epoch"][b]) == (epoch, best_epoch)
        np.testing.assert_allclose(result.models["coef"][b], best[:-1], atol=1e-5)
    assert len(set(result.replicates.info["epochs"].tolist())) > 2


def test_new_data_and_a_new_stopping_rule_compile_nothing():
    resampled(linear(early_stopping=STOPPING))
    with compilations() as seen:
        resampled(linear(early_stopping=learners.EarlyStopping(STOPPING.validation, 5, 0.1)), x=X + 1)
    assert not seen


def test_a_replicate_that_diverges_is_counted_and_leaves_the_others_alone():
    learner, wild = linear(early_stopping=STOPPING), X.copy()
    wild[0] = 1e30
    sees_it = np.asarray(plans.Bootstrap(6).splits(KEY, len(Y)).train[:, 0] > 0)
    with pytest.warns(jaxrisk.RiskWarning) as caught:
        result = resampled(learner, x=wild)
    assert any(f"{sees_it.sum()} of 6 replicates diverged" in str(warning.message) for warning in caught)
    np.testing.assert_array_equal(result.replicates.info["diverged"], sees_it)
    assert np.all(result.replicates.info["epochs"][sees_it] == 1) and np.isnan(result.models["coef"][sees_it]).all()
    np.testing.assert_array_equal(result.models["coef"][~sees_it], resampled(learner).models["coef"][~sees_it])
    assert np.isnan(result.risk) and result.failed >= sees_it.sum() and 0 < sees_it.sum() < 6


def word(key):
    return jax.random.key_data(key)[0].astype(float)


def spy_init(key, x):
    state = {"at_init": jnp.zeros(24).at[x].set(1), "seen": jnp.zeros(24), "steps": 0, "noise": jnp.zeros(16)}
    return {"pull": jnp.zeros(24), "start": word(key)}, state


def spy_apply(params, state, x, key, training):
    """`x` holds row numbers. With SGD at rate 1, `pull` adds up each row's share of the batch losses."""
    noise = state["noise"].at[state["steps"]].set(word(key))
    new = {**state, "seen": state["seen"].at[x].set(1), "steps": state["steps"] + 1, "noise": noise}
    return params["pull"][x], new


def spied(plan, **options):
    spy = linear(spy_init, spy_apply, lambda p, y: -p, optax.sgd(1.0), 2, batch_size=5, stateful=True, **options)
    return resampled(spy, x=np.arange(24), plan=plan).models, np.asarray(plan.splits(KEY, 24).train)


def test_an_epoch_visits_each_training_row_once_and_no_other():
    (params, state), train = spied(plans.Bootstrap(20))
    distinct = (train > 0).sum(axis=1)
    np.testing.assert_array_equal(state["seen"], train > 0)
    np.testing.assert_array_equal(state["at_init"], train > 0)
    np.testing.assert_array_equal(state["steps"], 2 * np.ceil(distinct / 5))
    full = distinct == 15  # Every batch is full, so a row's share does not depend on the order.
    assert full.any() and len(set(state["steps"].tolist())) > 1
    np.testing.assert_allclose(params["pull"][full], 2 * train[full] / (24 / 15) / 5, rtol=1e-5)
    assert np.all((params["pull"] > 0) == (train > 0))
    assert len(set(params["start"].tolist())) == 20
    assert len(set(state["noise"].ravel().tolist()) - {0}) == state["steps"].sum()


def test_validation_takes_whole_groups_from_the_training_rows():
    groups = np.arange(24) // 3
    stopping = learners.EarlyStopping(plans.HoldOut(2))
    (_, state), train = spied(plans.Bootstrap(20, groups=groups), early_stopping=stopping)
    seen, drawn = np.asarray(state["seen"]).reshape(20, 8, 3), train.reshape(20, 8, 3) > 0
    assert np.all(seen == seen[..., :1]) and np.all(seen <= drawn)
    np.testing.assert_array_equal((drawn - seen).sum(axis=(1, 2)), 2 * 3)
    np.testing.assert_array_equal(state["at_init"], state["seen"])
    np.testing.assert_array_equal(state["steps"], np.ceil(seen.sum(axis=(1, 2)) / 5))  # The best epoch's state.


def test_a_held_out_row_moves_neither_fit_nor_scaler_nor_stopping_epoch():
    trainer = linear(batch_size=4, early_stopping=learners.EarlyStopping(patience=2))
    learner, plan = learners.pipeline(learners.standardize(), trainer), plans.KFold(3, shuffle=False)
    x, y = X.copy(), Y.copy()
    x[0], y[1] = 99999, -99999
    before, after = resampled(learner, plan=plan), resampled(learner, x, y, plan)
    for old, new in zip(*(jax.tree.leaves((r.models, r.replicates.info)) for r in (before, after)), strict=True):
        np.testing.assert_allclose(old[0], new[0], atol=1e-6)
    assert not np.allclose(before.models[1]["coef"][1], after.models[1]["coef"][1])


def test_no_rows_left_to_train_on_is_a_failure():
    learner = linear(early_stopping=STOPPING)
    for weight in (np.arange(24) >= 14, np.arange(24) < 14):  # No training rows, then no validation rows.
        assert np.isnan(jax.jit(learner.fit)(KEY, X, Y, weight)["coef"]).all()


def test_risk_has_a_gradient_in_the_learning_rate_and_in_leaves_of_apply():
    def risk(at):
        scaled = Partial(lambda scale, params, x: apply(params, scale * x), at[1])
        return resampled(linear(apply=scaled, optimizer=optax.sgd(at[0] / 20), epochs=5, batch_size=8)).risk

    fn, at = jax.jit(jax.value_and_grad(risk)), jnp.ones(2)
    expected = [finite_difference(lambda a: fn(a)[0], at, direction) for direction in jnp.eye(2)]
    np.testing.assert_allclose(fn(at)[1], expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": losses.zero_one}, "gradient for each row"),
        ({"loss": losses.auc}, "gradient for each row"),
        ({"loss": lambda p, y: jnp.mean(p - y)}, "one number for each row"),
        ({"optimizer": optax.adam}, "optax.adam"),
        ({"batch_size": 0}, "batch_size"),
        ({"early_stopping": True}, "EarlyStopping"),
        ({"init": {}}, "init must be a function"),
        ({"init": lambda key, x: jnp.zeros(3, int)}, "floating-point"),
        ({"stateful": True}, r"init must return \(params, state\)"),
        ({"stateful": True, "init": lambda key, x: (0.0, ()), "apply": lambda *a: a[2]}, r"\(out, state\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        linear(**options).fit(KEY, X, Y)
