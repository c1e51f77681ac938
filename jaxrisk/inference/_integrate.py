"""Monte-Carlo integration."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._diagnostics import warn_of_precision, warn_or_raise
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, by_row, pytree
from jaxrisk._report import Report
from jaxrisk.data._options import Key, function, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.engine._until import Until
from jaxrisk.inference._values import floats, leafwise, not_finite, table
from jaxrisk.plans._plan import keys
from jaxrisk.resampling._intervals import Interval, t_quantile

_PILOT = 15  # Draws whose median is subtracted from all, so that the variance is no difference of giants.
_TINY = 2.0**-32  # Smaller values, as of a rare event, are also summed magnified: their squares underflow.


@pytree
class Integral(Report):
    """The result of `integrate`.

    Attributes:
        estimate: the mean of `f`, shaped like its values.
        standard_error: of that mean.
        used: the number of draws.
        failed: of those, the number with a value that is not finite.
    """

    estimate: Tree
    standard_error: Tree
    used: jax.Array
    failed: jax.Array

    _title = "Monte-Carlo integral"
    _shown = ("estimate", "standard_error", "used")
    _table = table
    _checks = ("draws_failed", "constant_draws")

    @property
    def monte_carlo_error(self) -> Tree:
        """The same as `standard_error`: the draws are the only source of error."""
        return self.standard_error

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """Student's interval for the integral, entry by entry.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        t = jnp.asarray(t_quantile(level, self.used - 1), float)

        def around(centre: jax.Array, error: jax.Array) -> Interval:
            return Interval(centre - by_row(t, error) * error, centre + by_row(t, error) * error)

        return leafwise(around, self.estimate, self.standard_error)


class _Integrand(NamedTuple):
    f: Callable[[Tree], Tree]
    sample: Callable[[jax.Array], Tree]
    key: jax.Array
    shift: Tree

    def value(self, b: jax.Array) -> Tree:
        return floats(self.f(self.sample(jax.random.fold_in(self.key, b))), "f")


@deferred
def _prepare(key: jax.Array, f: Callable[..., Tree], sample: Callable[..., Tree]) -> _Integrand:
    integrand = _Integrand(f, sample, keys(key)[1], None)
    pilot = lax.stop_gradient(lax.map(integrand.value, jnp.arange(_PILOT, dtype=jnp.int32)))
    middle = jax.tree.map(lambda values: jnp.sort(values, axis=0)[_PILOT // 2], pilot)
    return integrand._replace(shift=jax.tree.map(lambda m: jnp.where(jnp.isfinite(m), m, 0), middle))


def _draw(integrand: _Integrand, b: jax.Array) -> Output:
    gaps = jax.tree.map(jnp.subtract, integrand.value(b), integrand.shift)
    squares = jax.tree.map(jnp.square, gaps)
    magnified = jax.tree.map(lambda gap: jnp.clip(gap / _TINY**2, -1 / _TINY, 1 / _TINY) ** 2, gaps)
    return Output(sums=(gaps, squares, magnified, not_finite(gaps).astype(jnp.int32)))


def _integral(shift: Tree, tally: Tally) -> Integral:
    xp = namespace(tally.used)
    gaps, squares, magnified, failed = tally.sums
    n = tally.used.astype(float)

    def estimate(shift: jax.Array, total: jax.Array, squares: jax.Array) -> jax.Array:
        return xp.where((failed > 0) & ~xp.isfinite(squares), np.nan, shift + total / n)

    def error(total: jax.Array, squares: jax.Array, magnified: jax.Array) -> jax.Array:
        unit = xp.where(squares < _TINY**2, _TINY**2, 1)
        total = total / unit
        squares = xp.where(unit < 1, magnified, squares)
        return safe_sqrt((squares - total * (total / n)) / (n - 1)) / xp.sqrt(n) * unit

    return Integral(
        jax.tree.map(estimate, shift, gaps, squares),
        jax.tree.map(error, gaps, squares, magnified),
        tally.used,
        failed.astype(np.int32),
    )


_summary = on_host(_integral)


def _errors(shift: Tree, tally: Tally) -> Tree:
    return _integral(shift, tally).standard_error


@public
def integrate(
    key: Key,
    f: Callable[[Tree], Tree],
    sample: Callable[[jax.Array], Tree],
    *,
    draws: int,
    tolerance: ArrayLike | None = None,
    run: Run = Run(),
) -> Integral:
    """The mean of `f(sample(key))` over `draws` keys, with its standard error, in flat memory.

    Args:
        key: a JAX key, or an integer seed.
        f: takes one draw, and gives a number, an array or a tree of them.
        sample: makes one draw from a key.
        draws: their number.
        tolerance: stop once every standard error is below this; `draws` is then the cap.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `Integral`, with `.estimate`, `.standard_error` and `.interval(level)`.

    References:
        Metropolis and Ulam (1949), "The Monte Carlo method".

    >>> result = integrate(jax.random.key(0), jnp.square, jax.random.uniform, draws=10_000)
    >>> bool(abs(result.estimate - 1 / 3) < 4 * result.standard_error < 0.02)
    True
    """
    key = random_key(key)
    draws = whole_number(draws, "draws", 2)
    f = function(f, "f", "jnp.square")
    sample = function(sample, "sample", "jax.random.normal")
    with running(run, "integrate", key=key, f=f, sample=sample) as run:
        integrand = _prepare(key, f, sample)
        until = Until.of(Partial(_errors, integrand.shift), tolerance)
        result = _summary(integrand.shift, replicate(Partial(_draw, integrand), draws, run, until=until))
    warn_or_raise([result], result._checks)
    warn_of_precision([result], tolerance, "draws")
    return result
