"""A process can go on for ever. The bounds are made small here, so that a few calls reach them."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, compilations, near

pytestmark = pytest.mark.internals

Y = np.random.default_rng(0).normal(size=40)


def alive():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def call(rows, loss=losses.squared):
    y = Y[:rows]
    risk = jaxrisk.cross_validate(KEY, learners.constant(), y, y, loss=loss, plan=plans.KFold(2, shuffle=False)).risk
    first, second = np.array_split(y, 2)
    assert float(risk) == near(np.mean(np.r_[first - second.mean(), second - first.mean()] ** 2), 1e-5)


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr("jaxrisk._numerics.caching._MOST_KEPT", 3500)  # For three such calls, or nearly.
    monkeypatch.setattr("jaxrisk._numerics.caching._MOST_TRACED", np.inf)
    monkeypatch.setattr("jaxrisk._numerics.caching._MOST_PROGRAMS", np.inf)


@pytest.mark.slow
def test_new_shapes_push_out_old_programs_but_neither_those_in_use_nor_the_users(little_room):
    own, counts = jax.jit(lambda a: a + 1), []
    own(1.0)
    call(11)
    for rows in range(12, 19):
        call(rows)
        counts.append(alive())
        with compilations() as seen:
            call(11)
            own(1.0)
        assert seen == []
    assert counts[-1] <= counts[2]


@pytest.mark.slow
def test_a_new_function_for_each_call_is_bounded_too(little_room):
    counts = []
    for _ in range(24):
        call(11, lambda prediction, y: (prediction - y) ** 2)
        counts.append(alive())
    assert counts[-1] < counts[0] + 16


def test_a_call_that_needs_more_than_the_bound_is_warm_the_second_time(little_room, monkeypatch):
    monkeypatch.setattr("jaxrisk._numerics.caching._MOST_KEPT", 700)
    call(19)
    with compilations() as seen:
        call(19)
    assert seen == []


@pytest.mark.slow
def test_what_jaxs_own_functions_compile_in_our_calls_is_bounded(monkeypatch):
    monkeypatch.setattr("jaxrisk._numerics.caching._MOST_PROGRAMS", 12)

    def make(rows):
        def fit(key, x, y, weight):
            with jax.ensure_compile_time_eval():
                level = jnp.arange(rows).sum()
            return level + weight @ y

        return jaxrisk.Learner(fit, lambda model, x: jnp.full(len(x), model))

    counts = []
    for rows in range(50, 66):
        jaxrisk.fit(KEY, make(rows), Y, Y)
        counts.append(alive())
    assert counts[-1] <= min(counts) + 16
