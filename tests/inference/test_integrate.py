import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import stats

from jaxrisk import RiskWarning, Run, integrate
from tests.helpers import KEY, compilations

uniform = jax.random.uniform


def line(offset, slope, u):
    return offset + slope * u


def below(chance, u):
    return u < chance


def test_mean_error_and_interval_are_those_of_the_draws():
    def f(u):
        return {"powers": u ** jnp.arange(1, 3), "log": jnp.log(u)}

    result = integrate(KEY, f, uniform, draws=50, run=Run(batch_size=7))
    own_key = jax.random.split(KEY, 4)[1]
    values = jax.jit(jax.vmap(lambda b: f(uniform(jax.random.fold_in(own_key, b)))))(np.arange(50))
    low, high = result.interval(0.9)
    for name, column in values.items():
        assert_allclose(result.estimate[name], np.mean(column, axis=0), rtol=1e-5)
        expected = stats.ttest_1samp(np.asarray(column, float), 0).confidence_interval(0.9)
        assert_allclose([low[name], high[name]], expected, rtol=1e-5)
    assert "estimate['log']" in repr(result)


@pytest.mark.slow
def test_float32_survives_1e8_draws_at_any_offset_and_scale():
    offset, slope = np.float32([0, 1000, 0]), np.float32([1, 1, 1e-25])
    result = integrate(KEY, Partial(line, offset, slope), uniform, draws=10**8)
    error = slope.astype(float) / np.sqrt(12e8)
    assert_allclose(result.standard_error, error, rtol=1e-3)
    assert np.all(abs(result.estimate - (offset + slope / 2)) < 4 * error)


@pytest.mark.slow
def test_intervals_cover_and_gradients_pass_under_jit_and_vmap():
    def run(slope, key):
        result = integrate(key, Partial(line, 0.0, slope), uniform, draws=30)
        return result.estimate + result.standard_error, result

    slopes, results = jax.jit(jax.vmap(jax.grad(run, has_aux=True), (None, 0)))(2.0, jax.random.split(KEY, 2000))
    assert_allclose(slopes, (results.estimate + results.standard_error) / 2, rtol=1e-4)
    low, high = results.interval()
    assert 0.935 < np.mean((low < 1) & (high > 1)) < 0.965


def test_tolerance_waits_for_a_rare_event_and_compiles_once():
    def run(seed, chance, tolerance):
        return integrate(jax.random.key(seed), Partial(below, chance), uniform, draws=10**5, tolerance=tolerance)

    run(0, 0.5, 0.1)
    with compilations() as seen:
        rare = [run(seed, 1e-3, 0.01) for seed in range(10)]
        common = run(0, 0.5, 0.005)
    assert not seen
    assert all(r.estimate > 0 and 0 < r.monte_carlo_error < 0.01 for r in rare)
    assert 10_000 <= common.used < 16_000
    with pytest.warns(RiskWarning, match="did not reach"):
        never = run(0, -1.0, 0.01)
    assert never.used == 10**5 and "use more draws" in repr(never)


def test_a_value_that_is_not_finite_spoils_its_own_entry_only():
    with pytest.warns(RiskWarning, match="50 of 50 draws"):
        result = integrate(KEY, Partial(line, np.float32([0, np.inf]), 1.0), uniform, draws=50)
    assert np.isnan(result.estimate).tolist() == np.isnan(result.standard_error).tolist() == [False, True]


def test_bad_input():
    with pytest.raises(ValueError, match="draws must be"):
        integrate(KEY, jnp.square, uniform, draws=1)
    with pytest.raises(ValueError, match="sample must be a function"):
        integrate(KEY, jnp.square, [0.1, 0.2], draws=10)
    with pytest.raises(ValueError, match="real numbers"):
        integrate(KEY, lambda u: 1j * u, uniform, draws=10)
