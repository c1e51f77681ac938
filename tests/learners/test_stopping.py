"""Early stopping as a state in a loop of one's own."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrisk
from jaxrisk import learners

RULE = learners.EarlyStopping(patience=3, min_delta=0.1)


def by_hand(curve, lowest=np.inf):
    best = 0
    for epoch, loss in enumerate(curve, 1):
        if loss < lowest - 0.1:
            best, lowest = epoch, loss
        if not np.isfinite(loss) or epoch - best == 3:
            break
    return best, epoch


def test_a_python_loop_a_scan_and_early_stop_follow_one_rule():
    curves = np.random.default_rng(0).normal(-0.1, 0.3, (40, 30)).cumsum(axis=1).astype(np.float32)
    curves[::5, 4] = np.nan
    expected = np.array(list(map(by_hand, curves)))

    def scanned(curve):
        return lax.scan(lambda state, pair: (state.update(*pair), None), RULE.start(0), (curve, jnp.arange(1, 31)))[0]

    def whole(curve):
        return learners.early_stop(lambda e: e + 1, lambda e: curve[e - 1], 0, epochs=30, patience=3, min_delta=0.1)

    states, (best, info) = jax.vmap(scanned)(curves), jax.vmap(whole)(curves)
    for found in ((states.best, states.epochs), (states.best_epoch, states.epochs), (best, info["epochs"])):
        np.testing.assert_array_equal(np.transpose(found), expected)
    np.testing.assert_array_equal(states.diverged, info["diverged"])
    state, losses = RULE.start({"epoch": 0}), iter(curves[1])
    while not state.done:
        state = pickle.loads(pickle.dumps(state.update(next(losses), {"epoch": state.epochs + 1})))
    assert [state.best["epoch"], state.epochs] == expected[1].tolist()


def test_the_starting_parameters_can_be_the_best_and_survive_donation():
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    params = jnp.zeros(3)
    state = RULE.start(params, loss=1.0)
    while not state.done:
        params = step(params)
        state = state.update(0.95, params)
    assert state.best.tolist() == [0, 0, 0] and (state.best_epoch, state.epochs, state.best_loss) == (0, 3, 1)


@pytest.mark.nnx
def test_it_keeps_a_copy_of_a_module_that_is_trained_in_place():
    from flax import nnx

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    state = RULE.start(model)
    for loss in (2.0, 1.0, 3.0):
        model.bias[...] += 1
        state = state.update(loss, model)
    assert state.best(jnp.zeros(1)).tolist() == [2]


def test_bad_input_is_refused_with_its_cause():
    with pytest.raises(ValueError, match=r"\.risk, but got the type Evaluation"):
        RULE.start(0.0).update(jaxrisk.assess([0, 1]), 1.0)
    with pytest.raises(ValueError, match="like those that it started with"):
        RULE.start({"w": 0.0}).update(1.0, {"v": 1.0})
