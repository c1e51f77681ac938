import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from sklearn.linear_model import LinearRegression

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, compilations, finite_difference, member, regression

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
    state = {"at_init": jnp.zeros(24).at[x].set(1), "seen": jnp.zeros(24), "steps": 0, "noise": jnp.zeros(20)}
    return {"pull": jnp.zeros(24), "start": word(key)}, state


def spy_apply(params, state, x, key, training):
    """`x` holds row numbers. With SGD at rate 1, `pull` adds up each row's share of the batch losses."""
    noise = state["noise"].at[state["steps"]].set(word(key))
    new = {**state, "seen": state["seen"].at[x].set(1), "steps": state["steps"] + 1, "noise": noise}
    return params["pull"][x], new


def spied(plan, batch_size=5, weight=None, **options):
    spy = linear(
        spy_init, spy_apply, lambda p, y: -p, optax.sgd(1.0), 2, batch_size=batch_size, stateful=True, **options
    )
    return resampled(spy, x=np.arange(24), plan=plan, weight=weight).models, np.asarray(plan.splits(KEY, 24).train)


def test_an_epoch_visits_each_drawn_copy_once_and_no_other_row():
    (params, state), train = spied(plans.Bootstrap(20), batch_size=4)
    np.testing.assert_array_equal(state["seen"], train > 0)
    np.testing.assert_array_equal(state["at_init"], train > 0)
    np.testing.assert_array_equal(state["steps"], 2 * 6)
    np.testing.assert_allclose(params["pull"], 2 * train / 4, rtol=1e-5)
    assert len(set(params["start"].tolist())) == 20
    assert len(set(state["noise"].ravel().tolist()) - {0}) == state["steps"].sum()


@pytest.mark.slow
def test_the_steps_follow_the_drawn_rows_whatever_their_groups_and_weights():
    (_, state), train = spied(plans.Bootstrap(20, groups=np.arange(24) ** 2 // 100), weight=np.linspace(0.01, 0.1, 24))
    np.testing.assert_array_equal(state["steps"], 2 * np.ceil(train.sum(axis=1) / 5))
    assert train.sum(axis=1).min() < 24 < train.sum(axis=1).max()


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_replicate_is_the_fit_to_its_written_out_sample(batch_size):
    """Under a falling rate, a slope that is the same for all rows shows every step."""
    optimizer = optax.sgd(optax.linear_schedule(0.1, 0.0, 20))
    learner = linear(
        lambda key, x: 0.0, lambda level, x: level + 0 * x[:, 0], optimizer=optimizer, epochs=4, batch_size=batch_size
    )
    found = resampled(learner, y=1 + 0 * Y).models
    rates = 0.1 * (1 - np.arange(4 * 24 // (batch_size or 24)) / 20)
    np.testing.assert_allclose(found, 1 - np.prod(1 - 2 * rates), 1e-5)


@pytest.mark.parametrize(("plan", "weight"), [(plans.Bootstrap(400), None), (plans.MonteCarlo(400, 0.3), np.ones(100))])
def test_batch_statistics_are_unbiased(plan, weight):
    def remember(params, state, x, key, training):
        return params * x, x.mean() if training else state

    learner = linear(lambda key, x: (0.0, 0.0), remember, epochs=1, stateful=True)
    means = resampled(learner, np.arange(100.0), np.zeros(100), plan, weight=weight).models[1]
    assert abs(means.mean() - 49.5) < 0.5
    if weight is None:
        np.testing.assert_allclose(means, plan.splits(KEY, 100).train @ np.arange(100) / 100, 1e-5)


def test_an_integer_among_the_parameters_is_a_setting():
    learner = linear(
        lambda key, x: {"width": 2, "coef": jnp.zeros(2)}, lambda p, x: x[:, : p["width"]] @ p["coef"], epochs=200
    )
    model, expected = learner.fit(KEY, X, Y), LinearRegression(fit_intercept=False).fit(X[:, :2], Y)
    np.testing.assert_allclose(learner.predict(model, X), expected.predict(X[:, :2]), atol=1e-3)


def test_the_history_has_both_losses_until_the_stop():
    result, design = resampled(linear(early_stopping=STOPPING, history=True)), np.c_[X, np.ones(24)]
    info, counts = member(result.replicates.info, 0), np.asarray(plans.Bootstrap(6).splits(KEY, 24).train[0])
    parts, coef, expected = (
        [counts * (np.arange(24) < 14), counts * (np.arange(24) >= 14)],
        np.zeros(7),
        np.full((2, 60), np.nan),
    )
    for epoch in range(info["epochs"]):
        coef = coef - 0.05 * 2 * (parts[0] * (design @ coef - Y)) @ design / parts[0].sum()
        expected[:, epoch] = [np.average((design @ coef - Y) ** 2, weights=part) for part in parts]
    np.testing.assert_allclose([info["train_loss"], info["validation_loss"]], expected, 1e-4)
    assert info["best_epoch"] < info["epochs"] < 60


@pytest.mark.slow
def test_validation_takes_whole_groups_from_the_training_rows():
    groups = np.arange(24) // 3
    stopping = learners.EarlyStopping(plans.HoldOut(2))
    (_, state), train = spied(plans.Bootstrap(20, groups=groups), early_stopping=stopping)
    seen, drawn = np.asarray(state["seen"]).reshape(20, 8, 3), train.reshape(20, 8, 3) > 0
    assert np.all(seen == seen[..., :1]) and np.all(seen <= drawn)
    np.testing.assert_array_equal((drawn - seen).sum(axis=(1, 2)), 2 * 3)
    np.testing.assert_array_equal(state["at_init"], state["seen"])
    np.testing.assert_array_equal(
        state["steps"], np.ceil((train * state["seen"]).sum(axis=1) / 5)
    )  # Of the best epoch.


@pytest.mark.slow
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


@pytest.mark.slow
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
