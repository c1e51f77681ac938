import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import RiskWarning, confidence_set, losses
from tests.helpers import KEY, regression
from tests.selection.parts import column, columns

X, Y = regression(80, 8)


@pytest.mark.slow
def test_two_candidates_get_the_test_of_compare():
    result = confidence_set(KEY, columns(2), X, Y, loss=losses.squared)
    expected = jaxrisk.compare(KEY, column(0), column(1), X, Y, loss=losses.squared)
    assert_allclose(sorted(result.p_values.values()), [expected.p_value, 1], atol=0.015)
    assert_allclose(list(result.risks.values()), np.mean((X[:, :2].T - Y) ** 2, axis=1), 1e-5)


@pytest.mark.parametrize("loss", [losses.squared, losses.r2])
def test_copies_of_the_best_stay_and_the_clearly_worse_leave(loss):
    candidates = {"far": column(1), "best": column(0), "copy": column(0), "half": column(0, 0.5)}
    result = confidence_set(KEY, candidates, X, X[:, 0] + 0.1 * X[:, 2], loss=loss)
    assert result.members == ["best", "copy"] and "the best is among: best, copy" in repr(result)


def test_a_candidate_that_fails_leaves_with_a_warning():
    with pytest.warns(RiskWarning, match="broken"):
        result = confidence_set(
            KEY, {"broken": column(0, np.nan), **columns(2)}, X, X[:, 0] + X[:, 1], loss=losses.squared
        )
    assert result.members == [0, 1]


@pytest.mark.slow
def test_eight_equal_candidates_all_stay_as_often_as_the_level_says():
    def all_stay(key, x):
        p_values = confidence_set(key, columns(8), x, x.sum(axis=1), loss=losses.absolute).p_values
        return jax.numpy.stack(list(p_values.values())).min() > 0.2

    samples = np.random.default_rng(0).normal(size=(300, 100, 8))
    assert 0.75 < jax.lax.map(lambda data: all_stay(*data), (jax.random.split(KEY, 300), samples)).mean() < 0.98
