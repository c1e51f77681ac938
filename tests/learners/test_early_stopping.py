import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk.learners import EarlyStopping, early_stop
from tests.helpers import compilations, finite_difference, regression

EPOCHS = 23  # Not a square, so the last block is cut short.


def loop_with_break(curve, patience, min_delta):
    lowest, best, waited = np.inf, 0, 0
    for epoch, loss in enumerate(curve, 1):
        if not np.isfinite(loss):
            return epoch, best, True
        if loss < lowest - min_delta:
            lowest, best, waited = loss, epoch, 0
        else:
            waited += 1
        if waited == patience:
            break
    return epoch, best, False


def count(state):
    return state + 1


def read(curve, state):
    return curve[state.astype(int) - 1]


def follow(curve, patience=1, min_delta=0.0):
    """A run whose state is the number of epochs so far, and whose validation losses are `curve`."""
    return early_stop(count, Partial(read, curve), 0.0, epochs=len(curve), patience=patience, min_delta=min_delta)


@pytest.mark.parametrize(("patience", "min_delta"), [(1, 0.0), (3, 0.0), (3, 0.25), (100, 0.0)])
def test_a_batch_equals_python_loops_with_a_break(patience, min_delta):
    rng = np.random.default_rng(patience)
    curves = np.cumsum(rng.integers(-3, 2, (300, EPOCHS)), axis=1).astype(np.float32) / 8  # With ties.
    odd = rng.random(curves.shape) < 0.03
    curves[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum())
    best, info = jax.vmap(lambda curve: follow(curve, patience, min_delta))(curves)
    epochs, best_epoch, diverged = np.transpose([loop_with_break(c, patience, min_delta) for c in curves])
    np.testing.assert_array_equal(info["epochs"], epochs)
    np.testing.assert_array_equal(info["best_epoch"], best_epoch)
    np.testing.assert_array_equal(info["diverged"], diverged)
    np.testing.assert_array_equal(best, np.where(best_epoch == 0, np.nan, best_epoch))
    assert 0 in best_epoch


def test_replicates_that_stop_at_3_and_50_each_equal_their_run_alone():
    curves = np.abs(np.arange(1, 81, dtype=np.float32) - np.float32([[2], [49]]))
    best, info = jax.vmap(follow)(curves)
    assert info["epochs"].tolist() == [3, 50]
    assert best.tolist() == [float(follow(curve)[0]) for curve in curves] == [2, 49]


def test_new_values_compile_nothing():
    follow(np.ones(EPOCHS, np.float32))
    with compilations() as seen:
        follow(np.zeros(EPOCHS, np.float32), patience=4, min_delta=1)
    assert not seen


@pytest.mark.parametrize("transform", ["vmap", "outer vmap", "grad", "grad and outer vmap"])
def test_epochs_after_the_last_replicate_stops_are_not_executed(transform):
    executed = []

    def step(state, epoch):
        jax.debug.callback(lambda epoch: executed.append(int(epoch)), epoch)
        return state + 1

    def total(start, targets):
        def run(target):
            return early_stop(step, lambda s: abs(s - target), start, epochs=2000, patience=2)[0] ** 2

        return jax.vmap(run)(targets).sum()

    fn = jax.grad(total) if "grad" in transform else total
    targets = jnp.array([3.0, 48.0])
    out = jax.vmap(fn, (None, 0))(0.0, targets[:, None]).sum() if "outer" in transform else fn(0.0, targets)
    jax.effects_barrier()
    assert out == (2 * (3 + 48) if "grad" in transform else 3**2 + 48**2)
    assert set(executed) == set(range(50))
    assert len(executed) <= 50 * (3 if "grad" in transform else 1)  # The backward pass recomputes twice.


def best_coefficients(rate, x, y, epochs):
    def step(coef):
        return coef - rate * jax.grad(lambda c: jnp.mean((jnp.tanh(x * c).sum(axis=1) - y) ** 2))(coef)

    return early_stop(step, lambda c: jnp.abs(c[0] - 0.2), jnp.zeros(x.shape[1]), epochs=epochs)[0].sum()


def test_gradient_matches_a_finite_difference():
    fn = jax.jit(jax.value_and_grad(lambda rate: best_coefficients(rate, *regression(), 30)))
    assert fn(0.02)[1] == pytest.approx(finite_difference(lambda r: fn(r)[0], 0.02, step=1e-4), rel=1e-2)
    assert abs(fn(0.02)[1]) > 0.1


def test_gradient_memory_does_not_grow_with_data_times_epochs():
    x, y = (a.astype(np.float32) for a in regression(n=5000, d=10))
    fn = jax.vmap(jax.grad(lambda rate, x, y: best_coefficients(rate, x, y, 10_000)), (0, None, None))
    needed = jax.jit(fn).lower(jnp.ones(2), x, y).compile().memory_analysis().temp_size_in_bytes
    assert needed < 2 * 20 * x.nbytes  # One copy for each block would already be 100.


def test_state_may_hold_keys_counters_and_functions():
    def step(state):
        return {**state, "key": jax.random.fold_in(state["key"], 0), "count": state["count"] + 1}

    start = {"key": jax.random.key(0), "count": 0, "activation": jnp.tanh}
    best, _ = early_stop(step, lambda s: abs(s["count"] - 1), start, epochs=4)
    assert best["count"] == 1 and best["activation"] is jnp.tanh
    assert best["key"] == step(start)["key"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EarlyStopping(0.2), "must be a plan"),
        (lambda: EarlyStopping(plans.LeaveOneOut()), "several rows"),
        (lambda: EarlyStopping(patience=0), "patience"),
        (lambda: EarlyStopping(min_delta=-1), "min_delta"),
        (lambda: early_stop(count, count, 0.0, epochs=0), "epochs"),
        (lambda: early_stop(count, 0.5, 0.0, epochs=2), "validate must be a function"),
        (lambda: early_stop(count, count, jnp.zeros(2), epochs=2), "one number"),
        (lambda: early_stop(lambda s: (s, 0.0), count, 0.0, epochs=2), "nothing else"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
