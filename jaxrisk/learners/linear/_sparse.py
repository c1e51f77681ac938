"""The sparse solver: proximal Newton steps (Lee, Sun and Saunders 2014), as in glmnet.

    f(u) = sum(weight * loss(eta)) + sum(l2 * coef**2) / 2 + sum(l1 * abs(coef))

Each iteration replaces the loss by its parabola at `u`, which makes a lasso. It steps towards that lasso's solution,
as far as `f` falls. The fit is optimal once the lasso has been solved and the step is negligible (see `_objective.py`).
A quadratic loss is its own parabola.

Every fit starts from 0. A lasso can have many solutions, and a start at the all-rows fit would let the test rows choose
among them.
"""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import anchor, least_square, lengths, nonzero, subtract
from jaxrisk._numerics.derivatives import with_derivative_rule
from jaxrisk._numerics.gram import Gram
from jaxrisk._numerics.linalg import dot, iterate
from jaxrisk._pytree import Tree, choose, pytree, static
from jaxrisk.learners.linear._family import Family
from jaxrisk.learners.linear._features import is_wide
from jaxrisk.learners.linear._objective import largest_move, least_gain, size_of
from jaxrisk.learners.linear._parabola import Proposal, SparseObjective, Sums, active_set_step
from jaxrisk.learners.linear._proximal import proximal_step
from jaxrisk.learners.linear._regression import Regression, Solution
from jaxrisk.learners.linear._route import Route

_ITERATIONS = {"active set": 50, "proximal": 300}
_SLIDING = 0.1  # Down an exponential tail a step gains next to nothing, yet moves `eta` by about 1.


@pytree
class SharedSparse:
    family: Family | None
    origin: jax.Array
    rows: jax.Array  # The source less its origin.
    sums: Sums
    route: Route = static()

    @staticmethod
    def of(family: Family | None, regression: Regression, route: Route) -> "SharedSparse":
        sample = regression.sample
        origin = anchor(sample.source, sample.weight)
        rows = subtract(sample.source, origin)
        has_gram = route == "active set" and not (is_wide(sample) and regression.penalty.l2 is None)
        sums = Sums(Gram.of(rows) if has_gram else rows**2, least_square(rows))
        return SharedSparse(family, origin, rows, sums, route)

    def solution(self, regression: Regression) -> Solution:
        return sparse_solution(regression, self.route, self, is_plain=False)


class _Iterate(NamedTuple):
    last: Proposal  # With the point that was reached for its `u`.
    eta: jax.Array
    converged: jax.Array
    iteration: jax.Array


def _minimise(objective: SparseObjective, route: Route) -> Proposal:
    family = objective.family
    weight = objective.weights.whole
    zero = xp.zeros((family.outputs, 1 + objective.rows.shape[1]), weight.dtype)
    eta = xp.zeros((family.outputs, len(weight)), weight.dtype)
    propose = active_set_step if route == "active set" else proximal_step
    if family.is_quadratic and route == "active set":
        return propose(objective, zero, eta)
    eps = xp.finfo(weight.dtype).eps

    def advance(now: _Iterate) -> _Iterate:
        u = now.last.u
        proposal = propose(objective, u, now.eta)
        move = proposal.u - u
        change = objective.predict(move)
        length = xp.ones((), weight.dtype)
        is_last = proposal.solved
        if not family.is_quadratic:
            size = size_of(family, now.eta, weight) + objective.cost(u)
            curvature = family.derivatives(now.eta)[1]
            rounding = dot(weight, curvature.of_rows) * (4 * eps * proposal.magnitude) ** 2
            is_last = dot(weight, curvature.along(change)) <= 100 * least_gain(size) + rounding
            is_last &= largest_move(change, weight).max() < _SLIDING
            is_last &= proposal.solved | (route == "active set")  # That has no more to give, solved or not.
            ceiling = objective.value(u, now.eta)
            ceiling += 1e-5 * (xp.abs(ceiling) + size)
            length = xp.while_loop(
                lambda t: ~(objective.value(u + t * move, now.eta + t * change) <= ceiling) & ~is_last & (t > 1e-9),
                lambda t: t / 2,
                length,
            )
        reached = xp.where(length == 1, proposal.u, u + length * move)
        new = _Iterate(proposal._replace(u=reached), objective.predict(reached), is_last, now.iteration)
        return choose(now.converged, now, new)._replace(iteration=now.iteration + 1)

    def goes_on(now: _Iterate) -> jax.Array:
        return any_in_batch(~now.converged & xp.isfinite(now.last.u).all()) & (now.iteration < _ITERATIONS[route])

    yes = xp.array(True)
    first = _Iterate(Proposal(zero, yes, ~yes, yes, zero[0, 0]), eta, yes & family.is_trivial, xp.int32(0))
    end = xp.while_loop(goes_on, advance, first)
    return end.last._replace(solved=end.last.solved & end.converged)


@with_derivative_rule()
def _at_minimum(objective: SparseObjective, u: jax.Array) -> jax.Array:
    """`u`, with the derivative that it has while the active features and their signs stay fixed."""
    return u


@_at_minimum.defjvp
def _at_minimum_jvp(primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    objective = primals[0]
    u = _at_minimum(*primals)
    fixed = xp.stop_gradient(objective)
    mass = fixed.weights.whole / fixed.weights.whole.sum()
    # Steps are taken in standardised features, where conjugate gradients converge.
    shift = dot(mass, fixed.rows)
    factor = ((u[:, 1:] != 0) | (fixed.l1 == 0)) / nonzero(lengths(fixed.rows - shift, mass))

    def move_of(step: jax.Array) -> jax.Array:
        coef = step[:, 1:] * factor
        return xp.column_stack([step[:, 0] - dot(coef, shift), coef])

    def gradient(objective: SparseObjective, u: jax.Array) -> jax.Array:
        return jax.linear_transpose(move_of, u)(objective.gradient(u))[0] / fixed.weights.whole.sum()

    def hessian_times(step: jax.Array) -> jax.Array:
        # The trace of damping keeps the derivative finite when active features are collinear.
        return jax.jvp(lambda u: gradient(objective, u), (u,), (move_of(step),))[1] + xp.finfo(u.dtype).eps * step

    push = jax.jvp(lambda objective: gradient(objective, u), (objective,), tangents[:1])[1]
    return u, move_of(iterate(hessian_times, -push))


def sparse_solution(
    regression: Regression, route: Route, shared: SharedSparse | None, is_plain: bool = True
) -> Solution:
    family, penalty, sample = regression
    origin = anchor(sample.source, sample.weight) if shared is None else shared.origin
    rows = subtract(sample.source, origin) if shared is None else shared.rows
    scale = xp.ones_like(origin) if sample.scaling is None else sample.scaling.scale
    l1 = xp.broadcast_to(penalty.l1 * scale, (family.outputs, len(scale)))
    l2 = None if penalty.l2 is None else penalty.l2 * scale**2
    stored = sample.source if is_plain else None
    sums = None if shared is None else shared.sums
    objective = SparseObjective(family, rows, sample.weights, l1, l2, sums, stored)
    found = _minimise(xp.stop_gradient(objective), route)
    exact = None if is_plain else found.solved & found.kept_digits
    u = _at_minimum(objective, found.u if is_plain else xp.where(exact, found.u, 0))
    eta = objective.predict(u)
    info = {"converged": found.solved, "imprecise": found.imprecise}
    residual_size = family.residual_size(eta, sample.weight) if is_plain else 1.0
    return Solution(u[:, 1:], u[:, 0], origin, eta, info, exact, residual_size)
