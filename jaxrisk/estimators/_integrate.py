"""Monte-Carlo integration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.options import random_key, whole
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import root
from jaxrisk._pytree import Tree, by_row, is_traced, pytree
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.estimators import _summaries
from jaxrisk.estimators._interval import Interval, t_quantile
from jaxrisk.estimators._replicates import until
from jaxrisk.plans._plan import keys

_PILOT = 15  # Draws whose median is subtracted from all, so that the variance is no difference of giants.
_TINY = 2.0**-32  # Smaller values, as of a rare event, are also summed magnified: their squares underflow.


@pytree
class Integral(Report):
    """The result of `integrate`. `estimate` and `standard_error` are shaped like the values of `f`."""

    estimate: Tree
    standard_error: Tree
    used: jax.Array
    failed: jax.Array  # Draws with a value that is not finite.

    _title = "Monte-Carlo integral"
    _shown = ("estimate", "standard_error", "used")
    _table = _summaries.table

    @property
    def monte_carlo_error(self) -> Tree:
        """The same as `standard_error`: the draws are the only source of error."""
        return self.standard_error

    def interval(self, level: float = 0.95) -> Interval:
        """Student's interval for the integral, entry by entry."""
        t = jnp.asarray(t_quantile(level, self.used - 1), float)

        def around(centre: jax.Array, error: jax.Array) -> Interval:
            return Interval(centre - by_row(t, error) * error, centre + by_row(t, error) * error)

        return _summaries.leafwise(around, self.estimate, self.standard_error)

    def _failures(self) -> list[str]:
        text = f"{self.failed} of {self.used} draws gave a value that is not finite. Look for a pole or overflow."
        return [text] if self.failed else []

    def _notes(self) -> list[str]:
        text = "Every draw gave the same value. If f can vary, the error of 0 is false: use more draws."
        return self._failures() + [text] * (0 in _summaries.entries(self.standard_error))


class _Integrand(NamedTuple):
    f: Callable[[Tree], Tree]
    sample: Callable[[jax.Array], Tree]
    key: jax.Array
    shift: Tree

    def value(self, b: jax.Array) -> Tree:
        return _summaries.floats(self.f(self.sample(jax.random.fold_in(self.key, b))), "f")


@compiled
def _prepare(key: jax.Array, f: Callable[..., Tree], sample: Callable[..., Tree]) -> _Integrand:
    integrand = _Integrand(f, sample, keys(key)[1], None)
    pilot = lax.stop_gradient(lax.map(integrand.value, jnp.arange(_PILOT, dtype=jnp.int32)))
    middle = jax.tree.map(lambda values: jnp.sort(values, axis=0)[_PILOT // 2], pilot)
    return integrand._replace(shift=jax.tree.map(lambda m: jnp.where(jnp.isfinite(m), m, 0), middle))


def _draw(integrand: _Integrand, b: jax.Array) -> Output:
    gaps = jax.tree.map(jnp.subtract, integrand.value(b), integrand.shift)
    squares = jax.tree.map(jnp.square, gaps)
    magnified = jax.tree.map(lambda gap: jnp.clip(gap / _TINY**2, -1 / _TINY, 1 / _TINY) ** 2, gaps)
    return Output(sums=(gaps, squares, magnified, _summaries.not_finite(gaps).astype(jnp.int32)))


@compiled
def _summary(integrand: _Integrand, tally: Tally) -> Integral:
    (gaps, squares, magnified, failed), n = tally.sums, tally.used.astype(float)

    def estimate(shift: jax.Array, total: jax.Array, squares: jax.Array) -> jax.Array:
        return jnp.where((failed > 0) & ~jnp.isfinite(squares), jnp.nan, shift + total / n)

    def error(total: jax.Array, squares: jax.Array, magnified: jax.Array) -> jax.Array:
        unit = jnp.where(squares < _TINY**2, _TINY**2, 1)
        total, squares = total / unit, jnp.where(unit < 1, magnified, squares)
        return root((squares - total * (total / n)) / (n - 1)) / jnp.sqrt(n) * unit

    return Integral(
        jax.tree.map(estimate, integrand.shift, gaps, squares),
        jax.tree.map(error, gaps, squares, magnified),
        tally.used,
        failed,
    )


def _errors(integrand: _Integrand, tally: Tally) -> Tree:
    return _summary(integrand, tally).standard_error


def integrate(
    key: jax.Array,
    f: Callable[[Tree], Tree],
    sample: Callable[[jax.Array], Tree],
    *,
    draws: int,
    tolerance: Any = None,
    run: Run = Run(),
) -> Integral:
    """The mean of `f(sample(key))` over `draws` keys, with its standard error, in flat memory.

    Args:
        f: takes one draw, and gives a number, an array or a tree of them.
        sample: makes one draw from a key.
        tolerance: stop once every standard error is below this; `draws` is then the cap.

    >>> result = integrate(jax.random.key(0), jnp.square, jax.random.uniform, draws=10_000)
    >>> bool(abs(result.estimate - 1 / 3) < 4 * result.standard_error < 0.02)
    True
    """
    draws, stop = whole(draws, "draws", 2), until(_errors, tolerance)
    f = _summaries.checked_function(f, "f", "jnp.square")
    sample = _summaries.checked_function(sample, "sample", "jax.random.normal")
    integrand = _prepare(random_key(key), f, sample)
    result = _summary(integrand, replicate(_draw, integrand, draws, run, until=stop))
    if not is_traced(result):
        for message in result._failures() + _summaries.shortfall(result, tolerance, "draws"):
            warn(message)
    return result
