import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxrisk import statistics
from tests.helpers import near

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(23, 2)).round(1).astype(np.float32)  # With ties, and no whole number of blocks.
COUNTS = RNG.multinomial(23, np.ones(23) / 23, size=50)
Q = [0, 0.1, 0.5, 0.77, 1]


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (statistics.mean, lambda rows: rows.mean(axis=0)),
        (statistics.variance, lambda rows: rows.var(axis=0, ddof=1)),
        (statistics.quantile(Q), lambda rows: np.quantile(rows, Q, axis=0)),
        (statistics.trimmed_mean(), lambda rows: scipy.stats.trim_mean(rows, 0.25)),
        (statistics.trimmed_mean(0.1), lambda rows: scipy.stats.trim_mean(rows, 0.1)),
        (statistics.correlation, lambda rows: np.corrcoef(rows.T)[0, 1]),
    ],
)
def test_weights_are_repeated_rows_even_far_from_zero(ours, numpys):
    batched = jax.jit(jax.vmap(ours, (None, 0)))
    for data in (DATA, DATA - 1e4):
        expected = [numpys(np.repeat(data.astype(float), counts, axis=0)) for counts in COUNTS]
        assert_allclose(batched(data, COUNTS), expected, rtol=1e-5, atol=2e-6)


def test_a_row_of_weight_zero_is_absent():
    @jax.jit
    def every(data, weight):
        fns = statistics.mean, statistics.variance, statistics.median, statistics.correlation
        return [fn(data, weight) for fn in fns]

    weight = np.arange(23) > 0
    for wild in (np.nan, 1e30):
        spoiled = np.where(weight[:, None], DATA, np.float32(wild))
        assert_allclose(np.hstack(every(spoiled, weight)), np.hstack(every(DATA, weight)), rtol=1e-5)
    assert np.isnan(np.hstack(every(np.where(weight[:, None], DATA, np.nan), weight | True))).all()
    assert np.isnan(np.hstack(every(DATA, weight & False))).all()
    equal = np.where(weight[:, None], np.float32(0.1), DATA)
    _, variance, _, correlation = every(equal, weight)
    assert not variance.any() and np.isnan(correlation)


def test_statistics_of_the_order_take_weights_that_are_not_whole():
    weight = RNG.dirichlet(np.ones(23)) * 23
    # Written out in thousandths of a row, a quantile is the mean of a thousand of them.
    pieces = np.sort(np.repeat(DATA[:, 0], np.rint(1000 * weight).astype(int)))
    middle = len(pieces) // 2
    for scale in (1, 1 / 23):
        assert statistics.median(DATA[:, 0], scale * weight) == near(
            pieces[middle - 500 : middle + 500].mean(), abs=2e-3
        )
        assert statistics.trimmed_mean()(DATA[:, 0], scale * weight) == near(pieces[5000:-5000].mean(), abs=2e-3)


def test_bad_input():
    with pytest.raises(ValueError, match="q must lie"):
        statistics.quantile(50)
    with pytest.raises(ValueError, match=r"under 0\.5"):
        statistics.trimmed_mean(0.5)
    with pytest.raises(ValueError, match="two columns"):
        statistics.correlation([1.0, 2.0])
    with pytest.raises(ValueError, match="weight must have shape"):
        statistics.mean([1.0, 2.0], [1.0])
