"""Leave-one-out from one fit, or for a grid from one decomposition, against fits without each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.selection import _select
from tests.helpers import KEY, load, regression

PLAN = plans.LeaveOneOut()


def residuals(alpha, x, y, weight, rows):
    """Of all rows, under the fit without each of these."""
    fits = (Ridge(alpha, solver="svd").fit(x, y, weight * (np.arange(len(y)) != row)) for row in rows)
    return np.stack([(y - fit.predict(x)).reshape(len(y), -1) for fit in fits])


def assert_replicates(train, test, values, weight, rows, rtol):
    others = weight * (np.arange(len(weight)) != np.array(rows)[:, None])
    assert_allclose(np.asarray(test)[rows], values[np.arange(len(rows)), rows], rtol=30 * rtol, atol=rtol)
    assert_allclose(np.asarray(train)[rows], np.average(values, 1, others), rtol=rtol)


@pytest.mark.slow
def test_other_losses_on_many_rows():
    (x, y), rows = regression(4000, 3), [0, 1, 2, 3]
    x[0], y[1], weight = 40, 300, np.random.default_rng(0).uniform(0.5, 2, 4000)  # Those two do move the fit.
    named = {"absolute": losses.absolute, "pinball": losses.pinball(0.2), "squared": losses.squared}
    results = jaxrisk.cross_validate(KEY, learners.ridge(), x, y, loss=named, plan=PLAN, weight=weight)
    left = residuals(1.0, x, y, weight, rows)[..., 0]
    for name, values in {
        "absolute": abs(left),
        "pinball": np.maximum(0.2 * left, -0.8 * left),
        "squared": left**2,
    }.items():
        found = results[name].replicates
        assert_replicates(found.train, found.test, values, weight, rows, 1e-5)


@pytest.mark.parametrize("correlation", [0, 100])
def test_wide_data(correlation):
    (x, y), weight, rows = regression(20, 60), np.r_[0, np.linspace(0.5, 2, 19)], list(range(1, 20))
    x += correlation * x[:, :1]
    options = {"plan": PLAN, "weight": weight, "test_weight": np.ones(20)}
    found = jaxrisk.cross_validate(KEY, learners.ridge(3.0), x, y, loss=losses.absolute, **options).replicates
    assert_replicates(found.train, found.test, abs(residuals(3.0, x, y, weight, rows)[..., 0]), np.ones(20), rows, 1e-3)


@pytest.mark.parametrize("kind", ["units", "dummies", "far apart", "leverage"])
def test_a_grid(kind, monkeypatch):
    x, y = (part[:60] for part in load("diabetes"))
    y, weight, rows = np.c_[y, x[:, 0] ** 2 / 30], np.linspace(0.5, 2, 60), list(range(60))
    alphas = {"dummies": [1e3, 30, 1, 0.1], "far apart": [1e4, 30, 0.1, 1e-3]}.get(kind, [1e4, 30, 0.1, 0])
    extra = {
        "units": x[:, :3] ** 2 * [1e-6, 1e3, 1],
        "dummies": np.eye(3)[np.arange(60) % 3],
        "far apart": np.eye(3)[np.arange(60) % 3],
        "leverage": np.eye(60)[:, :3],
    }
    x = np.c_[
        np.delete(x, 1, 1),
        extra[kind] + (kind == "units") * np.random.default_rng(0).normal(size=(60, 3)) * extra[kind],
    ]
    # One decomposition must do, unless a row is alone in its direction, or rounding may couple penalties far apart.
    if kind in ("units", "dummies"):
        monkeypatch.setattr(_select, "assess_each", None)
    result = jaxrisk.select(
        KEY, jaxrisk.grid(learners.ridge, alpha=alphas), x, y, loss=losses.squared, plan=PLAN, weight=weight
    )
    tables = [
        np.mean(residuals(alpha or 1e-13, x, y, weight, rows) ** 2, axis=2)
        for alpha in alphas[: 3 if kind == "leverage" else 4]
    ]
    for place, values in enumerate(tables):
        assert_replicates(result.replicates.train[place], result.replicates.test[place], values, weight, rows, 2e-4)
    best = Ridge(alphas[int(result.best_index)], solver="svd").fit(x, y, weight)
    assert_allclose(result.learner.predict(result.model, x), best.predict(x), rtol=1e-3, atol=0.01)
    assert min(result.risks.values()) < result.risk < max(result.risks.values())
