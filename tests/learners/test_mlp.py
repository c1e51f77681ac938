import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.neural_network import MLPClassifier, MLPRegressor

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners._sample import Sample
from tests.helpers import KEY, classification, compilations, finite_difference, load, regression

STILL = 1e-30  # A learning rate that leaves the initial model as it is.


@pytest.mark.parametrize(("classes", "activation"), [(None, "tanh"), (2, "logistic"), (3, "relu")])
def test_training_follows_scikit_learn_from_the_same_start(classes, activation):
    x, y = classification(classes=classes) if classes else regression()
    y = y if classes else np.c_[y, y**2]
    weight = np.random.default_rng(0).integers(0, 3, len(y))
    start, ours = (
        learners.mlp((5, 4), classes=classes, activation=activation, learning_rate=rate, alpha=2.0, epochs=25)
        for rate in (STILL, 0.01)
    )
    start, rows = start.fit(KEY, x, y, weight), np.repeat(np.arange(len(y)), weight)
    theirs = (MLPClassifier if classes else MLPRegressor)(
        hidden_layer_sizes=(5, 4), activation=activation, learning_rate_init=0.01, alpha=2.0
    )
    theirs.partial_fit(x, y, **({"classes": range(classes)} if classes else {}))
    del theirs._optimizer
    theirs.coefs_, theirs.intercepts_ = ([np.array(a, float) for a in part] for part in (start.coefs, start.intercepts))
    for _ in range(25):
        theirs.partial_fit(x[rows], y[rows])
    prediction = ours.predict(ours.fit(KEY, x, y, weight), x)
    expected = theirs.predict_proba(x) if classes else theirs.predict(x)
    np.testing.assert_allclose(softmax(prediction, axis=1) if classes else prediction, expected, atol=2e-4)


def digits(**options):
    x, y = load("digits")
    learner = learners.mlp(32, classes=10, **{"epochs": 12, "batch_size": 50, "learning_rate": 3e-3, **options})
    plan = plans.MonteCarlo(8, test=0.75)
    return jaxrisk.cross_validate(KEY, learner, x[:800] / 16, y[:800], loss=losses.log_loss, plan=plan, keep="models")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_replicates_with_few_rows_take_as_many_steps_as_scikit_learn():
    x, y = load("digits")
    x, y, expected = x[:800] / 16, y[:800], []
    for b, train in enumerate(np.asarray(plans.MonteCarlo(8, test=0.75).splits(KEY, 800).train) > 0):
        theirs = MLPClassifier(32, max_iter=12, batch_size=50, learning_rate_init=3e-3, random_state=b)
        scores = theirs.fit(x[train], y[train]).predict_log_proba(x[~train])
        expected.append(-np.take_along_axis(scores, y[~train, None], 1).mean())
    assert digits().risk == pytest.approx(np.mean(expected), rel=0.1)  # Four times the steps give a third of it.


def test_each_replicate_starts_from_its_own_glorot_draw_and_new_values_compile_nothing():
    digits()
    with compilations() as seen:
        models = digits(learning_rate=STILL, alpha=1).models
    assert not seen
    for values, bound in [(models.coefs[0], (6 / 96) ** 0.5), (models.intercepts[1], (6 / 42) ** 0.5)]:
        assert stats.kstest(np.ravel(values), "uniform", (-bound, 2 * bound)).pvalue > 1e-3
    assert np.abs(np.corrcoef(models.coefs[0].reshape(8, -1)) - np.eye(8)).max() < 0.1


def test_known_training_sizes_change_nothing():
    x, y = (jnp.asarray(a) for a in regression())
    weight, learner = plans.Bootstrap(1).splits(KEY, 40).train[0], learners.mlp(4, epochs=3, batch_size=9)
    fit = jax.jit(
        lambda sizes: learner._fit(KEY, Sample(x, y, np.ones(40)).resampled(weight, sizes)).prediction,
        static_argnums=0,
    )
    np.testing.assert_allclose(fit((40,)), fit(None), atol=1e-6)


@pytest.mark.slow
def test_replicates_share_their_minibatches():
    x, y = regression(n=42, d=11)
    learner = learners.mlp(5, epochs=3, batch_size=14, early_stopping=learners.EarlyStopping())
    risk = jax.jit(lambda x: jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plans.Bootstrap(7)))
    program = risk.lower(x).compile().as_text()
    assert "f32[14,11]" in program and "f32[7,14,11]" not in program


@pytest.mark.slow
def test_risk_has_a_gradient_through_adam_and_early_stopping():
    x, y = regression()
    x[:, 0] = 0  # Its coefficients get no gradient from the data.

    def risk(at):
        stopping = learners.EarlyStopping(patience=1)
        learner = learners.mlp(
            4, activation=jnp.tanh, learning_rate=at[0] / 50, alpha=at[1], epochs=6, early_stopping=stopping
        )
        return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plans.KFold(2)).risk

    fn, at = jax.jit(jax.value_and_grad(risk)), jnp.ones(2)
    expected = [finite_difference(lambda a: fn(a)[0], at, direction) for direction in jnp.eye(2)]
    np.testing.assert_allclose(fn(at)[1], expected, rtol=3e-2)
    assert np.isfinite(fn(jnp.array([1.0, 0.0]))[1]).all()


def test_it_pickles_and_keeps_a_history():
    x, y = regression()
    learner = pickle.loads(pickle.dumps(learners.mlp(4, epochs=3, history=True)))
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plans.KFold(2))
    np.testing.assert_allclose(2 * result.replicates.info["train_loss"][:, -1], result.replicates.train, 1e-5)
    assert np.isnan(result.replicates.info["validation_loss"]).all()


def test_x64():
    x, y = regression()
    learner = learners.mlp(4, epochs=3, batch_size=9, early_stopping=learners.EarlyStopping())
    with jax.enable_x64():
        prediction = learner.predict(learner.fit(KEY, x, y), x)
    assert prediction.dtype == np.float64 and prediction.shape == (40,) and np.isfinite(np.asarray(prediction)).all()


@pytest.mark.parametrize(
    "options", [{"hidden": (4, 0)}, {"activation": "gelu"}, {"learning_rate": 0}, {"alpha": -1}, {"classes": 1}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        learners.mlp(**options)
