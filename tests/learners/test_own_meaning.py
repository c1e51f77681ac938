"""What a user's own losses, classifiers and weights mean."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn import metrics

import jaxrisk
from jaxrisk import Learner, learners, losses, plans
from tests.helpers import KEY, classification, member, near, regression

X, Y = regression()
LABELS = classification(classes=3)[1]
SGD, HALVES, THREE = Partial(optax.sgd, 0.1), plans.KFold(2, shuffle=False), plans.Bootstrap(3)


def linear(outputs, loss, after=lambda z: z, **options):
    def init(key, x):
        return jax.random.normal(key, (x.shape[1], outputs))

    options = {"optimizer": SGD, "epochs": 3} | options
    return learners.gradient_descent(init, lambda w, x: after(x @ w), loss=loss, **options)


def info_nce(embedding, other):
    return -jnp.diag(jax.nn.log_softmax(embedding @ other.T))


ZEROS = Learner(lambda key, x, y, w: 0.0, lambda model, x: model * x)
COUPLED = {
    "InfoNCE": info_nce,
    "centred": lambda p, y: ((p - y) - (p - y).mean(axis=0))[:, 0] ** 2,
    "scaled by the targets": lambda p, y: (p - y)[:, 0] ** 2 / y.var(),
    "partial likelihood": lambda p, y: jax.lax.cumlogsumexp(p[:, 0]) - p[:, 0],
    "the next row": lambda p, y: jnp.sum(p * jnp.roll(y, 1, axis=0), axis=1),
}


@pytest.mark.parametrize("loss", COUPLED.values(), ids=list(COUPLED))
def test_a_loss_that_couples_rows_is_refused(loss):
    def risk(x):
        return jaxrisk.cross_validate(KEY, ZEROS, x, x, loss=loss, plan=HALVES).risk

    for call in (risk, jax.jit(risk)):
        with pytest.raises(ValueError, match="depends on other rows"):
            call(np.eye(4))


def test_a_coupling_is_found_behind_traced_values_in_training_and_by_check_learner():
    def risk(head):
        return jaxrisk.cross_validate(KEY, ZEROS, X, X, loss=lambda p, y: info_nce(p @ head, y @ head)).risk

    with pytest.raises(ValueError, match="depends on other rows"):
        jax.grad(risk)(jnp.eye(3))
    for call in (jaxrisk.check_learner, Partial(jaxrisk.fit, KEY)):
        with pytest.raises(ValueError, match="depends on other rows"):
            call(linear(3, info_nce), X, X)


def test_logits_for_each_pair_of_rows_are_refused():
    pairs = Learner(lambda key, x, y, w: 0.0, lambda model, x: model * x @ x.T)
    with pytest.raises(ValueError, match="each pair of rows"):
        jaxrisk.cross_validate(KEY, pairs, np.eye(4), np.arange(4), loss=losses.log_loss, plan=HALVES)


def test_the_contrastive_loss_as_a_score_has_only_test_rows_for_negatives():
    def masked(embedding, other, weight):
        logits = jnp.where(weight > 0, embedding @ other.T, -jnp.inf)
        return jnp.where(weight > 0, -jnp.diag(jax.nn.log_softmax(logits)), 0) @ weight / weight.sum()

    options = {"x": np.eye(4), "y": np.eye(4), "plan": HALVES}
    assert float(jaxrisk.cross_validate(KEY, ZEROS, loss=losses.Score(masked, False), **options).risk) == near(
        np.log(2)
    )
    with pytest.raises(ValueError, match="depends on rows of weight 0"):
        jaxrisk.cross_validate(KEY, ZEROS, loss=losses.Score(lambda p, y, w: info_nce(p, y).mean(), False), **options)


def test_a_loss_that_reads_other_rows_only_for_stability_passes():
    def entropy(z, y):
        z = z - z.max()
        return jnp.log(jnp.exp(z).sum(axis=1)) - z[jnp.arange(len(y)), y]

    found = jaxrisk.cross_validate(KEY, ZEROS, X, LABELS, loss=entropy, plan=HALVES)
    assert float(found.risk) == near(np.log(3))


@pytest.mark.parametrize(
    "learner", [linear(1, losses.squared, jnp.ravel, batch_size=1), learners.mlp(2, epochs=3, batch_size=1)]
)
def test_a_fit_is_continuous_in_the_weights(learner):
    def predicted(weight):
        return learner.predict(learner.fit(KEY, X[:4], Y[:4], np.array([0, 1, weight, 1.0])), X)

    for weight in (1.5, 2.0):  # Where a sum would round the other way, and where all weights are whole.
        assert_allclose(predicted(weight + 1e-4), predicted(weight - 1e-4), atol=1e-3)
        assert_allclose(predicted(weight), predicted(weight + 1e-4), atol=1e-3)


def test_a_host_score_that_forgets_its_weights_gets_none_that_it_would_lose():
    def risk(fn, weight):
        score = losses.Score(fn, False, host=True)
        return jaxrisk.cross_validate(KEY, ZEROS, Y, Y, loss=score, plan=HALVES, weight=weight).replicates.test[0]

    def forgetful(prediction, y, weight):
        return np.mean(y**2)

    weight = 1.0 + np.arange(40) % 2
    assert float(risk(forgetful, 0.3 * weight)) == near(np.average(Y[:20] ** 2, weights=weight[:20]), 1e-5)
    with pytest.raises(Exception, match="ignores its third argument"):
        risk(forgetful, weight + 1e-2)
    assert float(risk(lambda p, y, w: np.max(y), weight + 1e-2)) == near(Y[:20].max())


def centres(key, x, y, weight):
    mass = jax.nn.one_hot(y, 3).T * weight
    return mass @ x / mass.sum(axis=1, keepdims=True)


def closeness(model, x):
    return -jnp.sum((x[:, None] - model) ** 2, axis=-1)


LOGITS = Learner(centres, closeness)
SHARES = Learner(centres, lambda model, x: jax.nn.softmax(closeness(model, x)))


def test_probabilities_are_read_as_such():
    measures = {"log_loss": losses.log_loss, "auc": losses.auc, "own": lambda p, y: 1 - p[jnp.arange(len(y)), y]}
    model = SHARES.fit(KEY, X[20:], LABELS[20:])
    chances, labels = np.asarray(SHARES.predict(model, X[:20])), LABELS[:20]
    expected = {
        "log_loss": metrics.log_loss(labels, chances),
        "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
        "own": 1 - chances[np.arange(20), labels].mean(),
    }
    found = jax.jit(lambda x: jaxrisk.cross_validate(KEY, SHARES, x, LABELS, loss=measures, plan=HALVES))(X)
    assert_allclose([found[name].replicates.test[0] for name in expected], list(expected.values()), 1e-5)
    evaluated = jaxrisk.evaluate(SHARES, model, X[:20], labels, loss=losses.log_loss)
    assert float(evaluated.risk) == near(expected["log_loss"], 1e-5)


def test_a_network_that_ends_in_a_softmax_trains_as_one_that_does_not():
    models = [linear(3, losses.log_loss, after).fit(KEY, X, LABELS) for after in (jax.nn.softmax, lambda z: z)]
    assert_allclose(*models, atol=1e-5)


def test_constant_logits_that_sum_to_nearly_one_stay_logits():
    fixed = Learner(lambda key, x, y, w: 1.002, lambda z, x: jnp.tile(jnp.stack([0 * z, z]), (len(x), 1)))
    risk = jaxrisk.evaluate(fixed, 1.002, X, np.zeros(40, int), loss=losses.log_loss).risk
    assert float(risk) == near(np.logaddexp(0, 1.002))


CLASSIFIERS = {
    "log_loss": linear(3, losses.log_loss),
    "own loss": linear(3, optax.softmax_cross_entropy_with_integer_labels),
    "Learner": LOGITS,
}


@pytest.mark.parametrize("learner", CLASSIFIERS.values(), ids=list(CLASSIFIERS))
def test_a_bag_of_own_classifiers_averages_probabilities(learner):
    bag = learners.bagged(learner, THREE)
    model = bag.fit(KEY, X, LABELS)
    each = [softmax(learner.predict(model[place], X), axis=1) for place in range(3)]
    assert_allclose(softmax(bag.predict(model, X), axis=1), np.mean(each, axis=0), atol=1e-5)


def test_a_bag_of_quantiles_of_counts_averages_them_as_they_are():
    learner = linear(2, lambda p, y: losses.pinball(0.1)(p[:, 0], y) + losses.pinball(0.9)(p[:, 1], y))
    bag = learners.bagged(learner, THREE)
    model = bag.fit(KEY, X, 3 * LABELS)
    assert_allclose(bag.predict(model, X), np.mean([X @ model[place] for place in range(3)], axis=0), atol=1e-5)


def test_an_average_of_own_classifiers_needs_no_loss_to_know_them():
    network = CLASSIFIERS["own loss"]
    mixture = jaxrisk.averaged({"shares": SHARES, "network": network}, weights=[1, 3])
    model = mixture.fit(KEY, X, LABELS)
    shares, logits = (
        part.predict(member(own, 0), X) for part, own in zip((SHARES, network), model.models, strict=True)
    )
    assert_allclose(np.exp(mixture.predict(model, X)), shares / 4 + 0.75 * softmax(logits, axis=1), atol=1e-5)


def test_a_bag_of_equinox_modules_predicts():
    network = learners.gradient_descent(
        lambda key, x: eqx.nn.MLP(3, 3, 4, 1, key=key),
        lambda module, x: jax.vmap(module)(x),
        loss=losses.log_loss,
        optimizer=SGD,
        epochs=2,
    )
    bag = learners.bagged(network, THREE)
    model = bag.fit(KEY, X, LABELS)
    each = eqx.filter_vmap(lambda module: jax.nn.softmax(jax.vmap(module)(jnp.asarray(X))))(model.value)
    assert_allclose(np.exp(bag.predict(model, X)), each.mean(axis=0), atol=1e-5)
