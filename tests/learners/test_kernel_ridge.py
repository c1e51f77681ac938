import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, load, regression
from tests.learners import oracles

RAW, Y = (part[:60] for part in load("diabetes"))
X = (RAW - RAW.mean(axis=0)) / RAW.std(axis=0)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"kernel": "rbf", "gamma": 0.1, "alpha": 0.01}),
        (RAW, {"kernel": "rbf", "gamma": 1e-4}),
        (X, {"kernel": "poly"}),
        (RAW, {"kernel": "linear", "alpha": 0.01}),
        (RAW[:, [0, 0, *range(2, 10)]], {"kernel": "linear"}),
    ],
)
def test_equals_scikit_learn(x, options):
    def expected(weight):
        return KernelRidge(**options).fit(x, Y, weight).predict(x)

    learner = learners.kernel_ridge(**options)
    oracles.assert_both_paths(learner, x, Y, oracles.fractions(len(Y)), expected, atol=0.02)
    oracles.assert_ignores_held_out_row(learner, x, Y, atol=0.02)


def test_wide_data_with_two_targets():
    x, y = regression(20, 30)
    y = np.column_stack([y, x[:, 0]])
    model = learners.kernel_ridge(kernel="linear").fit(KEY, x, y)
    assert_allclose(model.coef, x.T @ KernelRidge().fit(x, y).dual_coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "alpha", "loss", "power"), [("rbf", 1e-3, losses.squared, 2), ("linear", 1, losses.absolute, 1)]
)
def test_leave_one_out_equals_refitting(kernel, alpha, loss, power):
    weight, ones = oracles.fractions(len(Y))[0], np.ones(len(Y))
    learner = learners.kernel_ridge(alpha, kernel)
    result = jaxrisk.cross_validate(
        KEY, learner, X, Y, loss=loss, plan=plans.LeaveOneOut(), weight=weight, test_weight=ones
    )
    others = 1 - np.eye(len(Y))
    fitted = [KernelRidge(alpha, kernel=kernel).fit(X, Y, weight * row).predict(X) for row in others]
    errors = np.abs(np.stack(fitted) - Y) ** power
    assert_allclose(result.per_row, np.diag(errors), rtol=1e-3, atol=0.01)
    assert_allclose(result.replicates.train, np.average(errors, axis=1, weights=others), rtol=1e-3)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_gradient(kernel):
    x, y = regression(20, 2)

    def expected(setting, x, weight):
        return KernelRidge(setting, kernel=kernel, gamma=setting / 2).fit(x, y, weight).predict(x)

    oracles.assert_gradient(lambda s: learners.kernel_ridge(s, kernel, s / 2), x, y, expected)


def test_a_kernel_beyond_float32_is_warned_of():
    with pytest.warns(jaxrisk.RiskWarning, match="Standardise"):
        learners.kernel_ridge(kernel="poly").fit(KEY, RAW, Y, np.ones(len(Y)))
    with pytest.warns(jaxrisk.RiskWarning, match="60 of 60 replicates needed more digits"):
        plan = plans.LeaveOneOut()
        jaxrisk.cross_validate(KEY, learners.kernel_ridge(1e-5, gamma=1e-3), X, Y, loss=losses.squared, plan=plan)
