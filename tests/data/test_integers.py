"""Booleans and integers reach a user's code as what they are, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY

pytestmark = pytest.mark.internals

INCOMES = np.array([38000, 42000, 51000, 64000, 75000, 90000])
IDS = np.array([4000000001, 4000000002], np.uint32)


def estimate(statistic, data, weighted=False):
    return float(jaxrisk.bootstrap(KEY, statistic, data, plan=plans.Bootstrap(2), weighted=weighted).estimate)


@pytest.mark.parametrize("form", [np.asarray, pd.Series, pd.DataFrame, np.ndarray.tolist])
def test_booleans_stay_booleans(form):
    assert estimate(lambda cured: jnp.mean(~cured), form(np.arange(100) < 90)) == pytest.approx(0.1)


def test_a_mask_stays_a_mask_and_a_lone_y_is_labels():
    padded = jaxrisk.Learner(lambda key, x, y, w: (w @ (~x["mask"]).sum(axis=1), w @ -y), lambda model, x: x["mask"])
    x, y = {"mask": np.tri(3, dtype=bool)}, np.array([True, False, True])
    assert padded.fit(KEY, x, y) == jax.jit(padded.fit)(KEY, x, y) == (3, -2)


def test_unsigned_integers_are_unchanged():
    assert estimate(lambda ids: jnp.sum(ids % 10), IDS) == 3
    last_digits = jaxrisk.Learner(lambda key, x, y, weight: weight @ (x % 10), lambda model, x: x)
    assert last_digits.fit(KEY, IDS, [0, 0]) == jax.jit(last_digits.fit)(KEY, IDS, np.zeros(2)) == 3
    with pytest.raises(ValueError, match="cannot tell such large values apart"):
        estimate(jnp.std, IDS)
    with pytest.raises(ValueError, match="float32 would ruin"):
        learners.ridge().fit(KEY, IDS, [0, 1])


def test_short_integers_widen():
    assert estimate(lambda pixels: jnp.max(pixels * pixels), np.array([200, 3], np.uint8)) == 40000


@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (lambda d, w: w @ d**2 / w.sum(), INCOMES),
        (lambda d, w: w @ (d * d * d), INCOMES // 30),
        (lambda d, w: w[0] * (d @ d), INCOMES // 3),
        (lambda d, w: w @ d.cumsum(), INCOMES * 20000),
        (lambda d, w: w @ (d % 2), INCOMES * 10**6 + 1),
    ],
)
def test_64_bit_integers_are_right_with_x64_and_refused_without(statistic, data):
    with jax.enable_x64():
        assert_allclose(estimate(statistic, data, True), statistic(data, np.ones(6)), rtol=1e-12)
    with pytest.raises(ValueError, match="turn on x64"):
        estimate(statistic, data, True)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda d, w: w @ d.astype(float) ** 2,
        lambda d, w: w @ (d // 1000) ** 2,
        lambda d, w: w @ (d % 7) ** 5,
        lambda d, w: w @ (d - 60000) ** 2,
        lambda d, w: w @ jnp.ones(100000, int)[d] ** 2,
    ],
)
def test_harmless_arithmetic_is_not_refused(statistic):
    assert_allclose(estimate(statistic, INCOMES, True), statistic(INCOMES, np.ones(6)), rtol=1e-6)


def test_a_users_learner_and_loss_are_looked_at_too():
    squares = jaxrisk.Learner(lambda key, x, y, weight: weight @ y, lambda model, x: model + x**2)
    options = {"x": INCOMES, "y": INCOMES, "loss": losses.squared}
    for call in (
        lambda: jaxrisk.cross_validate(KEY, squares, plan=plans.KFold(2), **options),
        lambda: jaxrisk.evaluate(squares, 0.0, **options),
        lambda: jaxrisk.evaluate(learners.constant(), jnp.ones(()), INCOMES, INCOMES, loss=lambda p, y: p / y**2),
    ):
        with pytest.raises(ValueError, match="may overflow"):
            call()
