"""What learners have in common that minimise `sum(weight * row_losses(theta)) + penalty(theta)` over a flat `theta`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.linalg import dot, iterate, solve_scaled
from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Flag, Tree, pytree, take
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit, Shared, Tags, Unshared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.objectives._replicates import WHITENED, SharedMinimum
from jaxrisk.learners.objectives._solver import Objective, hessian_of, minimised, size_of, with_implicit_derivative

_PROBE_STEPS = 50
# Leaving out a row takes one Newton step while its leverage, and the rise in its loss beside their spread, are under:
_LEVERAGE = 0.15
_RISE = 0.1


class Form(Protocol):
    """A pytree that says what the parameters mean."""

    @property
    def start(self) -> jax.Array: ...

    def row_losses(self, theta: jax.Array, x: Tree, y: Tree) -> jax.Array: ...

    def penalty(self, theta: jax.Array) -> jax.Array: ...

    def model(self, theta: jax.Array) -> Tree: ...

    def suits(self, y: Tree, weight: jax.Array) -> Flag:
        """Whether it also serves under these weights."""


def _objective(form: Form, x: Tree, y: Tree, weight: jax.Array) -> Objective:
    def f(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses = form.row_losses(theta, x, y)
        penalty = form.penalty(theta)
        return dot(weight, losses) + penalty, jnp.append(weight * losses, penalty)

    return f


def _of_usable_rows(form: Form, sample: Sample, is_usable: jax.Array) -> Objective:
    """A training row stands in for the others. A weight of 0 would not cancel their NaN."""
    rows = jnp.where(is_usable, jnp.arange(len(is_usable)), first_true(sample.weight > 0))
    x, y = take((sample.x, sample.y), rows)
    return _objective(form, x, y, jnp.where(is_usable, sample.weight, 0))


def _info(converged: Flag, began_finite: Flag = True, is_convex: Flag = True) -> dict[str, jax.Array]:
    flags = {"converged": converged | ~jnp.asarray(began_finite), "not_finite": jnp.logical_not(began_finite)}
    return jax.tree.map(jnp.asarray, flags | {"not_convex": jnp.logical_not(is_convex)})


def _searched(f: Objective, start: jax.Array, steps: int, probes: bool) -> tuple[jax.Array, jax.Array]:
    """The minimum from `start`, and as floats the arguments of `_info`.

    The `probes` descend from two other starts. A ridge between their ends and the first proves `f` not convex.
    """
    if not probes:
        theta, *flags = minimised(f, start, steps)
        return theta, jnp.array([*flags, True], start.dtype)
    noise = jax.random.normal(jax.random.key(0), start.shape, start.dtype)

    def search(first: jax.Array, turn: jax.Array) -> tuple[jax.Array, Tree]:
        origin = jnp.where(turn == 0, start, jnp.where(turn == 1, -first, noise * jnp.abs(first)))
        found = minimised(f, origin, jnp.where(turn == 0, steps, _PROBE_STEPS))
        return jnp.where(turn == 0, found.theta, first), found

    theta, found = lax.scan(search, start, jnp.arange(3))
    values, terms = jax.vmap(f)(
        jnp.concatenate([found.theta, (found.theta[1:] + theta) / 2, (start + theta)[None] / 2])
    )
    sizes = size_of(terms)
    has_ridge = jnp.any(values[3:5] > jnp.maximum(values[0], values[1:3]) + 1e-3 * sizes[3:5])
    # A descent that never ends, and that gets steeper as it goes, shows the same.
    is_concave = ~found.converged[0] & (values[5] > (values[0] + f(start)[0]) / 2 + 1e-3 * sizes[0])
    return theta, jnp.array([found.converged[0], found.began_finite[0], ~has_ridge & ~is_concave], start.dtype)


@pytree
class _SharedForm:
    form: Form
    minimum: SharedMinimum
    is_convex: jax.Array


class _LeftOut(NamedTuple):
    """One Newton step from the fit on all rows, on the objective without a row (Beirami et al. 2017)."""

    form: Form
    sample: Sample
    theta: jax.Array
    hessian: jax.Array
    inverse: jax.Array
    losses: jax.Array
    spread: jax.Array  # Of those losses.
    is_sound: jax.Array

    def without(self, row: jax.Array) -> tuple[Tree, jax.Array]:
        x, y, weight = take((self.sample.x, self.sample.y, self.sample.weight), row[None])
        loss, slope, product = _expanded(lambda theta: self.form.row_losses(theta, x, y)[0], self.theta)
        pull = weight * slope
        move = iterate(lambda step: dot(self.hessian, step) - weight * product(step), pull, self.inverse)
        leverage = 1 - ratio(dot(pull, dot(self.inverse, pull)), dot(pull, move), 1)
        is_small = (jnp.abs(leverage) < _LEVERAGE) & (jnp.abs(dot(slope, move)) <= _RISE * self.spread)
        # A row's random numbers may depend on its place among the others.
        is_same_loss = jnp.abs(loss - self.losses[row]) <= 1e-3 * (self.spread + jnp.abs(loss))
        exact = self.is_sound & is_small & is_same_loss
        return self.form.model(self.theta + jnp.where(exact, move, 0)), exact


def _expanded(fn: Callable[[jax.Array], jax.Array], theta: jax.Array) -> tuple[jax.Array, jax.Array, Callable]:
    """The value, the gradient, and the product with the Hessian."""
    (value, slope), linear = jax.linearize(jax.value_and_grad(fn), theta)
    return value, slope, lambda step: linear(step)[1]


class ObjectiveLearner(BaseLearner):
    """A subclass gives `_form` and `_predict`, and says whether it is `convex` and how many `steps` it may take."""

    convex: bool
    steps: int
    _is_declared = False  # Only the user says that it is convex, so that is put to a test.

    _tags = Tags(fits_unshared=True)

    def _form(self, key: jax.Array, sample: Sample) -> Form:
        """From the training rows alone."""
        raise NotImplementedError

    def _fitted(self, form: Form, theta: jax.Array, sample: Sample, info: dict, exact: jax.Array | None = None) -> Fit:
        model = form.model(theta * jnp.where(info["not_finite"] | info["not_convex"], jnp.nan, 1))
        return Fit(model, self._predict(model, sample.x), info, exact)

    def _minimum(self, form: Form, sample: Sample, probes: bool) -> tuple[jax.Array, dict[str, jax.Array], Objective]:
        """For the derivative by a weight of 0, its row is back in the objective if its loss is finite."""
        trains = sample.weight > 0
        start = lax.stop_gradient(form.start)
        search = partial(_searched, _of_usable_rows(form, sample, trains), start, self.steps, probes)

        def slope(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_finite = jnp.isfinite(lax.stop_gradient(form.row_losses(theta, sample.x, sample.y)))
            return _of_usable_rows(form, sample, trains | is_finite)(theta)

        theta, flags = with_implicit_derivative(slope, search, start)
        return theta, _info(*(flags > 0)), _of_usable_rows(form, sample, trains)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        form = self._form(key, sample)
        theta, info, _ = self._minimum(form, sample, probes=False)
        return self._fitted(form, theta, sample, info)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        if not self.convex:
            return Shared(Unshared())
        form = self._form(key, sample)
        theta, info, f = self._minimum(form, sample, self._is_declared)
        row_losses = partial(form.row_losses, x=sample.x, y=sample.y)
        is_sound = info["converged"] & ~info["not_finite"]
        minimum = SharedMinimum.of(f, row_losses, sample.weight, lax.stop_gradient(theta), is_sound)
        return Shared(_SharedForm(form, minimum, ~info["not_convex"]), self._fitted(form, theta, sample, info))

    def _fit_replicate(self, state: _SharedForm | Unshared, key: jax.Array, sample: Sample) -> Fit:
        """On the rows as they are, which a batch shares. A NaN in any of them leaves the fit to the plain way."""
        form = self._form(key, sample) if isinstance(state, Unshared) else state.form
        f = _objective(form, sample.x, sample.y, sample.weight)
        start = lax.stop_gradient(form.start)
        if isinstance(state, Unshared):
            theta, flags = with_implicit_derivative(f, partial(_searched, f, start, self.steps, False), start)
            exact = (flags[1] > 0) & jnp.isfinite(lax.stop_gradient(form.row_losses(theta, sample.x, sample.y))).all()
            return self._fitted(form, theta, sample, _info(flags[0] > 0), exact)

        def solve() -> tuple[jax.Array, jax.Array]:
            theta, exact = state.minimum.solution(f, sample.weight, self.steps)
            return theta, exact.astype(theta.dtype)

        theta, found = with_implicit_derivative(f, solve, start)
        exact = ((found > 0) & form.suits(sample.y, sample.weight)) | ~state.is_convex
        return self._fitted(form, theta, sample, _info(True, True, state.is_convex), exact)

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, _LeftOut] | None:
        if not self.convex:
            raise ValueError("LeaveOneOut(approximate=True) needs a convex objective. If it is, pass convex=True.")
        form = self._form(key, sample)
        if len(form.start) > 2 * WHITENED:
            raise ValueError(
                f"LeaveOneOut(approximate=True) takes up to {2 * WHITENED:,} parameters, but the model has "
                f"{len(form.start):,}. Use plans.KFold."
            )
        theta, info, f = self._minimum(form, sample, self._is_declared)
        hessian = hessian_of(_expanded(lambda theta: f(theta)[0], theta)[2], theta)
        # The trace of damping keeps it regular where parameters are redundant.
        diagonal = lax.stop_gradient(jnp.diagonal(hessian))
        hessian += jnp.diag(jnp.where(diagonal == 0, 1, 8 * jnp.finfo(theta.dtype).eps * diagonal))
        inverse, is_positive = solve_scaled(lax.stop_gradient(hessian), jnp.eye(len(theta), dtype=theta.dtype), None)
        losses = lax.stop_gradient(form.row_losses(theta, sample.x, sample.y))
        weight = lax.stop_gradient(sample.weight)
        spread = weighted_sum(jnp.abs(losses - weighted_mean(losses, weight)), weight) / weight.sum()
        is_sound = info["converged"] & is_positive
        return self._fitted(form, theta, sample, info), _LeftOut(
            form, sample, theta, hessian, inverse, losses, spread, is_sound
        )
