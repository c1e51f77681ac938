import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrisk import Learner, check_learner, learners, losses
from jaxrisk._pytree import pytree, replace
from jaxrisk.learners._protocol import Shared
from jaxrisk.learners.linear._constant import Constant
from tests.helpers import classification, regression

X, Y = regression(n=30)
LABELS = classification(n=30, classes=3)[1]


def trained(apply, **options):
    def init(key, x):
        return jax.random.normal(key, (3,))

    return learners.gradient_descent(init, apply, loss=losses.squared, optimizer=optax.sgd(0.1), epochs=3, **options)


# Each with its target, and whether weight 2 is a duplicate row: minibatches treat the two differently.
BUILT_IN = {
    "constant": (lambda: learners.constant(3), LABELS, True),
    "ridge": (lambda: learners.pipeline(learners.standardize(), learners.ridge()), Y, True),
    "select_features": (lambda: learners.pipeline(learners.select_features(2), learners.knn(3)), Y, True),
    "lasso": (lambda: learners.lasso(0.1), Y, True),
    "logistic": (lambda: learners.logistic(), Y > 0, True),
    "lda": (lambda: learners.lda(3), LABELS, True),
    "knn": (lambda: learners.knn(3, classes=3), LABELS, True),
    "kernel_ridge": (lambda: learners.kernel_ridge(), Y, True),
    "svm": (lambda: learners.svm(), Y > 0, True),
    "gradient_descent": (lambda: trained(lambda coef, x: x @ coef), Y, True),
    "mlp": (
        lambda: learners.mlp(4, learning_rate=0.1, epochs=4, batch_size=8, early_stopping=learners.EarlyStopping()),
        Y,
        False,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_learners_pass(name):
    make, y, duplicate = BUILT_IN[name]
    assert check_learner(make(), X, y).weight_is_duplicate is duplicate


def slope(x, y, weight):
    return (weight * y) @ x / weight.sum()


def scaled_by(scale):
    """A learner whose fit weights its slopes, but takes `scale(x, y, weight)` as it comes."""
    return Learner(lambda key, x, y, w: slope(x, y, w) / scale(x, y, w), lambda model, x: x @ model)


@pytest.mark.parametrize(
    "scale",
    [
        lambda x, y, w: 5 + y.mean(),
        lambda x, y, w: x.std(axis=0),
        lambda x, y, w: 5 + jnp.median(x),
        lambda x, y, w: jnp.maximum(x.max(), X.max()),  # No copy of a row can move this one.
        lambda x, y, w: 1 + (w + 0.01) @ y**2,
    ],
    ids=["mean", "deviation", "median", "maximum", "small weight"],
)
def test_statistics_over_all_rows_are_caught(scale):
    with pytest.raises(ValueError, match="Rows of weight 0 change the fit"):
        check_learner(scaled_by(scale), X, Y)


@pytest.mark.parametrize("mix", [lambda x: (x - x.mean(axis=0)) / x.std(axis=0), lambda x: x + jnp.arange(30)[:, None]])
def test_predictions_that_depend_on_other_rows_or_on_their_place_are_caught(mix):
    with pytest.raises(ValueError, match="depends on other rows"):
        check_learner(Learner(lambda key, x, y, w: slope(x, y, w), lambda model, x: mix(x) @ model), X, Y)


def test_a_leak_through_shared_work_is_caught():
    @pytree
    class Leaky(Constant):
        def _share(self, key, sample):
            return Shared(sample.y.max() - Y.max())

        def _fit_replicate(self, state, key, sample):
            return self._fit(key, replace(sample, y=sample.y + state))

    with pytest.raises(ValueError, match="shared by replicates"):
        check_learner(Leaky(learners.constant().classes), X, Y)


def test_from_rows_cannot_leak():
    learner = Learner.from_rows(lambda key, x, y: y @ x / x.std(axis=0), lambda model, x: x @ model)
    assert check_learner(learner, X, Y).weight_is_duplicate


def test_counting_absent_rows_is_no_leak_but_is_no_duplicate_either():
    assert not check_learner(scaled_by(lambda x, y, w: len(x)), X, Y).weight_is_duplicate


def test_features_with_a_bounded_domain_raise_no_false_alarm():
    def fit(key, x, y, weight):
        return slope(jnp.log(1 - x), y, weight)

    assert check_learner(Learner(fit, lambda model, x: x @ model), 1 / (1 + np.exp(X)), Y).weight_is_duplicate


def test_probabilities_pass():
    shares = Learner(lambda key, x, y, w: w @ jnp.eye(3)[y] / w.sum(), lambda model, x: jnp.tile(model, (len(x), 1)))
    assert check_learner(shares, X, LABELS).weight_is_duplicate


def test_what_cannot_be_checked():
    with pytest.raises(ValueError, match="not finite"):
        check_learner(scaled_by(lambda x, y, w: w.min()), X, Y)
    with pytest.raises(ValueError, match="at least 6 rows"):
        check_learner(learners.constant(), X[:5], Y[:5])
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(check_learner)(learners.constant(), X, Y)
