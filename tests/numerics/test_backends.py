"""What is written against `xp` gives the same in NumPy as in JAX."""

import chex
import jax
import numpy as np
import pytest

from jaxrisk import learners, losses
from jaxrisk._backends import xp
from jaxrisk._numerics.host import in_numpy
from jaxrisk.learners._protocol import plain_fit
from jaxrisk.learners._sample import Sample
from tests.helpers import KEY

pytestmark = pytest.mark.internals

MEASURES = [getattr(losses, name) for name in losses.__all__ if name not in ("Score", "huber", "pinball")]
MEASURES += [losses.huber(), losses.pinball(0.3)]


def awkward(rng, *shape):
    """With ties, an offset and one far value."""
    values = np.round(rng.normal(size=shape), rng.integers(0, 3)) + rng.choice([0, 30])
    values.flat[0] += rng.choice([0, 40])
    return values.astype(np.float32)


def weights(rng):
    return (rng.poisson(1.0, 50) * rng.uniform(0.5, 2, 50)).astype(np.float32)


@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: measure._traits.name)
def test_a_measure(measure):
    def value(prediction, y, weight):
        return measure(prediction, y, weight) if isinstance(measure, losses.Score) else measure(prediction, y)

    rng, traced = np.random.default_rng(0), jax.jit(value)
    for classes in (2, 3) * 3:
        data = awkward(rng, 50, classes), rng.integers(classes, size=50)
        if measure is losses.concordance:
            data = awkward(rng, 50), np.c_[rng.integers(9, size=(50, 1)), rng.integers(2, size=50)].astype(np.float32)
        elif not measure._traits.of_classes:
            data = np.abs(awkward(rng, 50)) + 1, np.abs(awkward(rng, 50))
        data = *data, weights(rng)
        chex.assert_trees_all_close(in_numpy(value, *data), traced(*data), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "step",
    [
        learners.standardize(),
        learners.impute(),
        learners.splines(),
        learners.polynomial(),
        learners.lda(),
        learners.constant(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_fit(step):
    def predictions(x, y, weight):
        return plain_fit(step, KEY, Sample(x, y, weight)).prediction

    rng, traced = np.random.default_rng(0), jax.jit(predictions)
    for _ in range(5):
        data = awkward(rng, 50, 3), rng.integers(2, size=50), weights(rng)
        chex.assert_trees_all_close(in_numpy(predictions, *data), traced(*data), rtol=1e-3, atol=1e-3)


def test_no_array_changes_in_place():
    def doubled(values):
        before = values * 1
        after = before
        after += before
        return before, after.at[0].set(-1), after

    assert [part.tolist() for part in in_numpy(doubled, np.ones(2))] == [[1, 1], [-1, 2], [2, 2]]


def test_arrays_are_as_wide_as_jax_would_make_them():
    def widths():
        return str(xp.zeros(1).dtype), str(xp.arange(1).dtype)

    assert in_numpy(widths) == ("float32", "int32")
    with jax.enable_x64():
        assert in_numpy(widths) == ("float64", "int64")
