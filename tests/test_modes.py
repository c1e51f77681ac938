"""JAX's own modes and placements change no result."""

import signal
import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners.kernel import _kernels
from tests.helpers import KEY, near, regression

pytestmark = pytest.mark.slow

X, Y = (np.float32(part) for part in regression(42))
FOLDS = plans.KFold(3, shuffle=False)


def ridge_risk(x, y, key=KEY, run=jaxrisk.Run()):
    return jaxrisk.cross_validate(key, learners.ridge(), x, y, loss=losses.squared, plan=FOLDS, run=run).risk


def sklearn_risk(estimator):
    return -cross_val_score(estimator, X, Y, cv=KFold(3), scoring="neg_mean_squared_error").mean()


def mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2,), ("rows",), (kind,))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["direct", "jit"])
@pytest.mark.parametrize(
    ("kind", "ambient", "sharded"),
    [(AxisType.Explicit, *case) for case in [(True, False), (False, True), (True, True)]]
    + [(AxisType.Auto, True, True)],
)
def test_a_mesh_and_sharded_rows(transform, kind, ambient, sharded):
    data = jax.device_put((X, Y), jax.NamedSharding(mesh(kind), jax.P("rows"))) if sharded else (X, Y)
    with jax.set_mesh(mesh(kind)) if ambient else nullcontext():
        assert transform(ridge_risk)(*data) == near(sklearn_risk(Ridge()), 1e-5)


def test_the_work_follows_committed_data_and_the_default_device():
    first, second, third = jax.devices()
    with jax.default_device(second):
        by_default = ridge_risk(X, Y)
    by_data = ridge_risk(jax.device_put(X, third), Y, jax.device_put(KEY, first))
    spread = ridge_risk(X, Y, jax.device_put(KEY, third), jaxrisk.Run(devices=[first, second]))
    assert (by_default.devices(), by_data.devices()) == ({second}, {third})
    np.testing.assert_allclose([by_default, by_data, spread], sklearn_risk(Ridge()), 1e-5)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_keys_give_one_result_for_every_batch_size(impl):
    def draws(key, batch_size):
        run = jaxrisk.Run(batch_size=batch_size)
        return jaxrisk.resample(key, lambda key, _: jax.random.normal(key), 4, plan=plans.Bootstrap(64), run=run)

    def integral(key, batch_size):
        return jaxrisk.integrate(key, jnp.abs, jax.random.normal, draws=64, run=jaxrisk.Run(batch_size)).estimate

    key = jax.random.key(0, impl=impl)
    np.testing.assert_array_equal(draws(key, 8), draws(key, 64))
    assert len(np.unique(draws(key, 8))) == 64
    assert integral(key, 8) == near(integral(key, 64), 1e-5)


def test_without_jit_a_fit_of_ones_own_can_be_watched():
    totals = []

    def fit(key, x, y, weight):
        jax.debug.callback(totals.append, weight.sum())
        return weight @ y / weight.sum()

    mean = jaxrisk.Learner(fit, lambda model, x: jnp.full(len(x), model))
    with jax.disable_jit():
        risk = jaxrisk.cross_validate(KEY, mean, X, Y, loss=losses.squared, plan=FOLDS).risk
    assert risk == near(sklearn_risk(DummyRegressor()), 1e-5)
    assert totals == [28, 28, 28]


def test_the_switches_that_check_jax_code():
    with (
        jax.checking_leaks(),
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.debug_key_reuse(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        candidates = jaxrisk.grid(learners.ridge, alpha=[0.1, 100.0])
        tuned = jaxrisk.tuned(candidates, loss=losses.squared, plan=plans.KFold(2, shuffle=False))
        nested = jaxrisk.cross_validate(KEY, tuned, X, Y, loss=losses.squared, plan=FOLDS)
        fitted = jaxrisk.evaluate(learners.ridge(), learners.ridge().fit(KEY, X, Y), X, Y, loss=losses.squared)
        low, high = fitted.interval()
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 100.0]}, cv=KFold(2), scoring="neg_mean_squared_error")
    assert nested.risk == near(sklearn_risk(search), 1e-4)
    assert low < np.mean((Ridge().fit(X, Y).predict(X) - Y) ** 2) < high


def test_a_search_that_pauses_for_ctrl_c_finds_the_same_neighbours(monkeypatch):
    monkeypatch.setattr(_kernels, "_BLOCK", (2**8, 2**8))
    monkeypatch.setattr(_kernels, "_LONG", 2)
    # A step of the user's own keeps the search inside each replicate.
    learner = learners.pipeline(jaxrisk.Learner(lambda *_: (), lambda _, x: x), learners.knn(4))

    def risk(y):
        run = jaxrisk.Run(batch_size=1)
        return jaxrisk.cross_validate(KEY, learner, X, y, loss=losses.squared, plan=FOLDS, run=run).risk

    expected = sklearn_risk(KNeighborsRegressor(4))
    assert risk(Y) == near(expected, 1e-5)
    assert jax.grad(risk)(Y) @ Y == near(2 * expected, 1e-4)  # The risk is quadratic in y.


LONG_SEARCH = """
import os, signal, numpy as np, jaxrisk
from jaxrisk._numerics import interrupts

def look(turn, look=interrupts._look, sent=[]):
    if not sent:
        sent.append(os.kill(os.getpid(), signal.SIGINT))
    return look(turn)

interrupts._look = look  # Ctrl-C comes once the search is under way.
signal.signal(signal.SIGINT, signal.default_int_handler)
x, knn = np.random.default_rng(0).normal(size=(1_000_000, 4)), jaxrisk.learners.knn()
"""


@pytest.mark.parametrize(
    "call",
    [
        "jaxrisk.cross_validate(0, knn, x, x, loss=jaxrisk.losses.squared)",
        "knn.predict(knn.fit(0, x, x), x)",
        "jaxrisk.bootstrap_risk(0, knn, x, x, loss=jaxrisk.losses.squared)",
    ],
)
def test_ctrl_c_ends_a_search_that_would_take_hours(call):
    done = subprocess.run([sys.executable, "-c", LONG_SEARCH + call], capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt\n")
