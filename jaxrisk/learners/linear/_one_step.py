"""The fit without one row, by one Newton step from the fit on all (Rad and Maleki 2020).

With `J` the derivative of the row's `eta` by the unknowns, `g` its slope and `C` its curvature, the step is

    inverse(H - weight * J' C J) @ (weight * J' g)

Woodbury's formula gives that from the one inverse of `H`. Under an L1 penalty, the unknowns are the coefficients that
are not 0. A row whose step is large is not exact, and is refitted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.conditioning import STABLE, lengths, nonzero
from jaxrisk._numerics.gram import single_gram
from jaxrisk._numerics.linalg import dot, einsum, solve_scaled
from jaxrisk._pytree import Flag, Number, Tree
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners.linear._plain import Minimum
from jaxrisk.learners.linear._regression import Regression, Solution

# The most that a step may move its own row's `eta`, beside the residuals: for a smooth fit, and for a sparse one, whose
# features may come and go.
_SMOOTH_STEP = 0.15
_SPARSE_STEP = 0.02
_LEVERAGE = 0.4
_TERMS = 12  # Of the series for Woodbury's small inverse, which falls as the powers of the leverage.


class _Unknowns(NamedTuple):
    """Coordinates round a solution, with a row for each output or contrast."""

    rows: jax.Array  # (n, m): `eta` moves by `u @ rows.T`,
    coefs: jax.Array  # the coefficients by `u @ coefs`,
    levels: jax.Array  # and the intercepts by `u @ levels`.
    penalty: jax.Array  # Its Hessian, for each row of `u`.
    is_free: jax.Array


def _smooth(regression: Regression) -> tuple[Solution, _Unknowns]:
    minimum = Minimum.of(regression)
    design = minimum.objective.design
    coefs, levels = minimum.coordinates.basis.model(jnp.eye(minimum.u.shape[1], dtype=minimum.u.dtype))
    free = jnp.ones(minimum.u.shape, bool)
    coefs = minimum.features.of_source(coefs)
    return minimum.solution(), _Unknowns(design.gram.rows, coefs, levels, design.penalty_matrix, free)


def _active(regression: Regression, solution: Solution) -> _Unknowns:
    """Of the standardised features that are in. If they outnumber the rows, none is free and every step fails."""
    _, penalty, sample = regression
    is_in = solution.coef != 0
    place = lax.top_k(is_in.any(axis=0).astype(float), min(sample.source.shape))[1]
    mass = lax.stop_gradient(sample.weight / sample.weight.sum())
    x = (sample.source - solution.origin)[:, place]
    shift = lax.stop_gradient(dot(mass, x))
    unit = nonzero(lax.stop_gradient(lengths(x - shift, mass)))
    scale = 1 if sample.scaling is None else sample.scaling.scale
    l2 = jnp.broadcast_to((0.0 if penalty.l2 is None else penalty.l2) * scale**2, solution.origin.shape)[place]
    return _Unknowns(
        jnp.pad((x - shift) / unit, ((0, 0), (1, 0)), constant_values=1),
        jnp.pad(jax.nn.one_hot(place, len(solution.origin), dtype=x.dtype) / unit[:, None], ((1, 0), (0, 0))),
        jnp.append(1, -shift / unit),
        jnp.diag(jnp.append(0, l2 / unit / unit)),
        jnp.pad(is_in[:, place], ((0, 0), (1, 0)), constant_values=True) & (is_in.any(axis=0).sum() <= len(place)),
    )


def _pull_of_variances(regression: Regression, solution: Solution) -> jax.Array | None:
    """After `standardize`: how the penalty's gradient by each coefficient grows with its column's log variance."""
    family, penalty, sample = regression
    if not sample.facts.is_standardized:
        return None
    mass = sample.weight / sample.weight.sum()
    is_scaled = jnp.abs(lengths(sample.features, mass) - 1) + jnp.abs(dot(mass, sample.features)) < 1e-3
    scale = 1 if sample.scaling is None else sample.scaling.scale
    of_l2 = 0 if penalty.l2 is None else penalty.l2 * scale**2 * solution.coef
    of_l1 = 0 if penalty.l1 is None else penalty.l1 * scale * jnp.sign(solution.coef) / 2
    return family.lowered((of_l2 + of_l1) * is_scaled)


class LeftOut(NamedTuple):
    regression: Regression
    solution: Solution
    unknowns: _Unknowns
    slopes: jax.Array  # (n, k), weighted,
    curvatures: jax.Array  # and (n, k, k).
    inverse: jax.Array  # (k, m, k, m)
    relief: jax.Array  # The step for each unit of weight that leaves, if the penalty is in proportion to the weight.
    longest: Number  # The most that a step may move its row's `eta`.
    pull_of_variances: jax.Array | None

    @staticmethod
    def of(regression: Regression, sparse: Solution | None, is_proportional: jax.Array) -> "LeftOut":
        family, _, sample = regression
        weight = sample.weight
        solution, unknowns = _smooth(regression) if sparse is None else (sparse, _active(regression, sparse))
        k, m = unknowns.is_free.shape
        slope, curvature = family.derivatives(solution.eta)

        def bent(direction: jax.Array) -> jax.Array:
            return family.lowered(curvature.times(family.lifted(direction[:, None]) * jnp.ones_like(weight)))

        slopes = jnp.where(weight > 0, family.lowered(slope), 0).T * weight[:, None]
        curvatures = jnp.where(weight > 0, jax.vmap(bent)(jnp.eye(k, dtype=weight.dtype)), 0) * weight
        blocks = lax.map(lambda own: single_gram(unknowns.rows, own), curvatures.reshape(k * k, -1)).reshape(k, k, m, m)
        blocks += np.eye(k, dtype=bool)[:, :, None, None] * unknowns.penalty
        if k > 1 and family.contrasts is None and not family.is_quadratic:  # All classes' scores may shift alike.
            blocks = blocks.at[:, :, 0, 0].add(weight.sum() / k)
        free = unknowns.is_free.ravel()
        hessian = blocks.swapaxes(1, 2).reshape(k * m, -1) * free * free[:, None]
        inverse, is_stable = solve_scaled(hessian, jnp.eye(k * m, dtype=weight.dtype), STABLE**2)
        relief = is_proportional * dot(inverse, dot(slopes.T, unknowns.rows).ravel()).reshape(k, m) / weight.sum()
        share = _SPARSE_STEP if sparse is not None else jnp.inf if family.is_quadratic else _SMOOTH_STEP
        is_sound = (
            is_stable & free.any() & solution.info.get("converged", True) & ~solution.info.get("separated", np.False_)
        )
        longest = jnp.where(is_sound, share * jnp.min(jnp.asarray(solution.residual_size)), -1)
        curvatures = jnp.moveaxis(curvatures, 2, 0)
        return LeftOut(
            regression,
            solution,
            unknowns,
            slopes,
            curvatures,
            inverse.reshape(k, m, k, m),
            relief,
            longest,
            _pull_of_variances(regression, solution),
        )

    def all_rows(self) -> Fit:
        return self.regression.fit(self.solution, self.regression.sample)

    def without(self, row: jax.Array) -> tuple[Tree, jax.Array]:
        family, _, sample = self.regression
        own = self.unknowns.rows[row]
        curvature = self.curvatures[row]
        responses = einsum("kilj,j->kil", self.inverse, own)  # Of the unknowns, to a pull on each output.
        leverage = jnp.sum(curvature[:, :, None] * einsum("i,kil->kl", own, responses), axis=1)
        relief = sample.weight[row] * self.relief
        keeps_scales: Flag = True
        if self.pull_of_variances is not None:
            share = sample.weight[row] / (sample.weight.sum() - sample.weight[row])
            growth = share * (1 - (1 + share) * sample.features[row] ** 2) * self.pull_of_variances.any(axis=0)
            relief += einsum("kilj,lj->ki", self.inverse, dot(growth * self.pull_of_variances, self.unknowns.coefs.T))
            keeps_scales = growth.min() > -_LEVERAGE / 2
        first = self.slopes[row] - jnp.sum(curvature * dot(relief, own), axis=1)
        size = jnp.trace(leverage) / (len(first) if family.is_quadratic else 1)
        leverage = jnp.where(size < _LEVERAGE, leverage, 0)
        pull = first / (1 - leverage[0])
        if len(first) > 1:
            pull = lax.fori_loop(0, _TERMS, lambda _, pull: first + jnp.sum(leverage * pull, axis=1), first)
        move = family.lifted(jnp.sum(responses * pull, axis=2) - relief)
        exact = (size < _LEVERAGE) & keeps_scales & (jnp.abs(dot(move, own)).max() <= self.longest)
        move = jnp.where(exact, move, 0)
        coef = self.solution.coef + dot(move, self.unknowns.coefs)
        moved = self.solution._replace(coef=coef, level=self.solution.level + dot(move, self.unknowns.levels))
        return self.regression.fit(moved, sample).model, exact
