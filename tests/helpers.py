"""Data and oracles that several test files use."""

from contextlib import contextmanager

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.base import clone
from sklearn.preprocessing import scale

KEY = jax.random.key(0)
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **about: _compiled.append(about["fun_name"]) if "backend_compile" in event else None
)


@contextmanager
def compilations():
    """A list that afterwards has the name of each program compiled inside the block."""
    seen, before = [], len(_compiled)
    yield seen
    seen.extend(_compiled[before:])


def load(name, scaled=False):
    """One of scikit-learn's bundled data sets, in its original units unless `scaled`."""
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    return (scale(x) if scaled else x), y


def regression(n=40, d=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, x @ rng.normal(size=d) + rng.normal(size=n)


def classification(n=40, d=3, seed=0, classes=2):
    x, y = regression(n, d, seed)
    return x, np.argsort(np.argsort(y)) * classes // n


def sklearn_fits(estimator, x, y, splits):
    """A clone fitted to each replicate's training rows, with repeats written out."""
    for counts in np.asarray(splits.train).astype(int):
        rows = np.repeat(np.arange(len(y)), counts)
        yield clone(estimator).fit(x.iloc[rows] if hasattr(x, "iloc") else x[rows], y[rows])


def finite_difference(fn, at, direction=1.0, step=1e-2):
    return (float(fn(at + step * direction)) - float(fn(at - step * direction))) / (2 * step)


def skewed_limits(centre, margin, skewness, quantile):
    """For a loss of 0 or more: the wider of the interval on the log scale and Hall's, found as roots of his cubic."""

    def hall(side):
        roots = np.roots([skewness**2 / 27, skewness / 3, 1, skewness / 6 + side * quantile])
        return centre - margin / quantile * roots[np.argmin(abs(roots.imag))].real

    low, high = centre * np.exp([-margin / centre, margin / centre])
    return [max(min(low, hall(-1)), 0), max(high, hall(1))]


def near(expected, rel=1e-6, abs=0.0):
    """`pytest.approx` for a JAX scalar on either side."""
    return pytest.approx(float(expected), rel, abs or 1e-12)


def messy_table(n=120, seed=0):
    """A frame with gaps, text and rare levels, and a target that depends on all of it."""
    rng = np.random.default_rng(seed)
    age, income, rooms = rng.normal(50, 12, n), rng.lognormal(10, 0.6, n), rng.integers(1, 5, n)
    city = rng.choice(["Bern", "Lima", "Oslo"], n).astype(object)
    city[:2] = "Accra", "Quito"
    y = age / 12 + np.log(income) + (city == "Oslo") + rooms / 2 + rng.normal(size=n)
    frame = pd.DataFrame({"age": age, "city": city, "income": income, "rooms": rooms, "smokes": rng.random(n) < 0.3})
    for name in ("age", "city", "rooms"):
        frame[name] = frame[name].mask((rng.random(n) < 0.12) & (frame.index > 1))
    return frame, y - y.mean()


def member(stack, b):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[b], stack)
