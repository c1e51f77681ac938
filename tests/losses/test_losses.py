import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from jaxrisk import losses

N = 60


def sample(seed, classes):
    rng = np.random.default_rng(seed)
    # Rounded scores tie often, and some weights are 0.
    return rng.normal(size=(N, classes)).round(), rng.permutation(N) % classes, rng.integers(0, 4, N) / 2


@jax.jit
def class_measures(scores, y, weight):
    rows = [loss(scores, y) for loss in (losses.zero_one, losses.log_loss, losses.brier, losses.hinge)]
    whole = [score(scores, y, weight) for score in (losses.auc, losses.f1, losses.balanced_accuracy)]
    return [weight @ values / weight.sum() for values in rows] + whole


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("seed", range(4))
def test_classification_measures_are_scikit_learns(seed, classes):
    scores, y, weight = sample(seed, classes)
    chance, said, two = special.softmax(scores, axis=1), scores.argmax(axis=1), classes == 2
    margin, given = scores[:, 1] - scores[:, 0], {"sample_weight": weight}
    expected = [
        metrics.zero_one_loss(y, said, **given),
        metrics.log_loss(y, chance, **given),
        metrics.brier_score_loss(y, chance, **given),
        metrics.hinge_loss(y, margin if two else scores, **given),
        metrics.roc_auc_score(y, margin if two else chance.round(12), multi_class="ovr", **given),
        metrics.f1_score(y, said, average="binary" if two else "macro", **given),
        metrics.balanced_accuracy_score(y, said, **given),
    ]
    np.testing.assert_allclose(class_measures(scores, y, weight), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(N,), (N, 3)])
def test_regression_measures_are_scikit_learns(shape):
    rng = np.random.default_rng(0)
    prediction, y, weight = rng.normal(size=shape), rng.normal(size=shape), rng.random(N)
    every = (losses.squared, losses.absolute, losses.pinball(0.8), losses.huber(0.7))
    ours = jax.jit(lambda: [loss(prediction, y).mean() for loss in every] + [losses.r2(prediction, y, weight)])()
    expected = [
        metrics.mean_squared_error(y, prediction),
        metrics.mean_absolute_error(y, prediction),
        metrics.mean_pinball_loss(y, prediction, alpha=0.8),
        special.huber(0.7, y - prediction).mean(),
        metrics.r2_score(y, prediction, sample_weight=weight),
    ]
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


@pytest.mark.parametrize("classes", [2, 10])
def test_nan_scores_and_stray_labels_are_never_hidden(classes):
    scores, y, _ = sample(0, classes)
    broken = scores.copy()
    broken[3, 1] = np.nan
    assert np.isnan(class_measures(broken, y, np.ones(N))).all()
    assert np.isnan(class_measures(scores, np.where(np.arange(N) == 3, classes, y), np.ones(N))).all()


def test_scores_are_nan_where_undefined():
    scores, y, _ = sample(0, 2)
    assert np.isnan(np.array(class_measures(scores, y, 1.0 * (y == 0)))[[4, 6]]).all()
    assert np.isnan(jax.jit(losses.r2)(np.arange(3.0), np.full(3, 0.1)))


def test_shapes_that_would_mislead():
    column = np.arange(3.0)[:, None]
    np.testing.assert_array_equal(losses.squared(column, np.zeros(3)), [0, 1, 4])
    np.testing.assert_array_equal(losses.zero_one(np.array([1, 2, 2]), np.array([1, 2, 1])), [0, 0, 1])
    with pytest.raises(ValueError, match="logit or a probability"):
        losses.zero_one(np.array([0.2, 0.9]), np.array([0, 1]))
    with pytest.raises(ValueError, match="shaped like y"):
        losses.squared(np.zeros((3, 2)), np.zeros(3))


def test_tokens_are_averaged_without_their_padding():
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.normal(size=(3, 4, 5)),
        np.where(np.arange(4) <= np.arange(3)[:, None], rng.integers(5, size=(3, 4)), -100),
    )
    chances = [special.softmax(row[: count + 1], axis=1) for count, row in enumerate(logits)]
    pairs = [(row[: len(p)], p) for row, p in zip(labels, chances, strict=True)]
    np.testing.assert_allclose(
        losses.log_loss(logits, labels), [metrics.log_loss(y, p, labels=range(5)) for y, p in pairs], 1e-5
    )
    np.testing.assert_allclose(
        losses.zero_one(logits, labels), [np.mean(p.argmax(axis=1) != y) for y, p in pairs], 1e-6
    )
    assert np.isnan(losses.log_loss(logits, labels + 5)).all()
