"""Every factorisation in the library.

jaxlib up to 0.11.0 can deadlock on CPU when a program holds two independent batched LAPACK calls, so on
CPU a batch is factorised one matrix at a time. Accelerators get the batched call, where their library has one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxrisk._backends import xp
from jaxrisk._numerics import householder
from jaxrisk._numerics.branching import any_in_batch, repeated
from jaxrisk._numerics.derivatives import with_derivative_rule
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Count, Number, Tree

_SMALL = 24  # Up to this size, elimination across a batch beats a LAPACK call for each matrix.
_PANEL = 400
_UNSEEN = 2e-3  # What a probe may leave unsolved, which is about the chance that it misses a lost direction.


def dot(a: Any, b: Any) -> jax.Array:
    return xp.matmul(a, b)


def einsum(formula: str, *operands: Any) -> jax.Array:
    return xp.einsum(formula, *operands)


def _one_at_a_time(fn: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    return xp.map(lambda matrices: fn(*matrices), stacks)


def _batchable(
    fn: Callable[..., Tree],
    stacked_on_cpu: Callable[..., Tree] = _one_at_a_time,
    elsewhere: Callable[..., Tree] | None = None,
) -> Callable[..., Tree]:
    """`fn`, with all enclosing `vmap`s folded into one stack that each platform treats in its own way.

    On an accelerator, `elsewhere` stands in for a `fn` that would loop over the stack. The result has no derivative.
    """

    @custom_vmap
    def stacked(*stacks: jax.Array) -> Tree:
        if len(stacks[0]) == 1:
            return jax.tree.map(lambda leaf: leaf[None], fn(*(stack[0] for stack in stacks)))
        if elsewhere and not on_cpu():
            return xp.vmap(elsewhere)(*stacks)
        return lax.platform_dependent(*stacks, cpu=partial(stacked_on_cpu, fn), default=xp.vmap(elsewhere or fn))

    @stacked.def_vmap
    def _(size: int, batched: Tree, *stacks: jax.Array) -> tuple[Tree, Tree]:
        full = [s if b else xp.broadcast_to(s, (size, *s.shape)) for b, s in zip(batched, stacks, strict=True)]
        out = stacked(*(s.reshape(-1, *s.shape[2:]) for s in full))
        out = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), out)
        return out, jax.tree.map(lambda _: True, out)

    def call(*matrices: jax.Array) -> Tree:
        if xp.in_numpy():
            return fn(*matrices)
        return jax.tree.map(lambda leaf: leaf[0], stacked(*(xp.stop_gradient(m)[None] for m in matrices)))

    return call


cholesky = _batchable(lambda a: xp.cholesky(a))


def _triangle(a: jax.Array) -> jax.Array:
    return xp.qr(a, mode="r")


def _inverse_root(triangle: Callable[[jax.Array], jax.Array], a: jax.Array) -> jax.Array:
    return xp.solve_triangular(triangle(a), xp.eye(a.shape[1], dtype=a.dtype))


qr_triangle = _batchable(_triangle, elsewhere=householder.triangle)
qr_orthonormal = _batchable(lambda a: xp.qr(a)[0], elsewhere=householder.orthonormal)


def _left_vectors(a: jax.Array) -> jax.Array:
    return xp.svd(a, full_matrices=False)[0]


def _left_vectors_of_triangle(a: jax.Array) -> jax.Array:
    """A GPU's SVD has no economy mode: of a tall matrix, it would hold a square of the longer side."""
    return dot(householder.orthonormal(a), _left_vectors(householder.triangle(a)))


# A GPU loops over a batch of these two, once a side exceeds 32.
left_singular_vectors = _batchable(_left_vectors, elsewhere=_left_vectors_of_triangle)
eigh = _batchable(lambda a: tuple(xp.eigh(a)))
# The upper triangular `T` for which `a @ T` has orthonormal columns.
inverse_root = _batchable(partial(_inverse_root, _triangle), elsewhere=partial(_inverse_root, householder.triangle))


def _cholesky_solve(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    factor = xp.cholesky(a)
    return xp.cho_solve((factor, True), b), xp.min(xp.diagonal(factor)) ** 2


def _eliminate(fn: Callable[..., Tree], a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gauss-Jordan elimination of a stack of small systems, with the stack along the vector lanes."""
    size = a.shape[1]
    if size > _SMALL:
        return _one_at_a_time(fn, a, b)

    def step(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        system, least = state
        pivot = system[k, k]
        row = system[k] / pivot
        others = system - system[:, k, None] * row
        return xp.where((xp.arange(size) == k)[:, None, None], row, others), xp.minimum(least, pivot)

    system = xp.moveaxis(xp.concatenate([a, b], axis=2), 0, 2)
    system, least = xp.fori_loop(0, size, step, (system, a[:, 0, 0]))
    return xp.moveaxis(xp.where(least > 0, system[:, size:], xp.nan), 2, 0), least


_solve = _batchable(_cholesky_solve, _eliminate)


def probe(like: jax.Array) -> jax.Array:
    """Fixed normal numbers: a right-hand side with some of every direction, whose solution shows a weak one."""
    return xp.asarray(np.random.default_rng(0).standard_normal(like.shape), like.dtype)


def _linear_solve(a: jax.Array, b: jax.Array, bound: Number = 0, otherwise: float = 0) -> jax.Array:
    """Linear in `b` as far as JAX can see, so it may stand in a derivative. The pivots must exceed `bound`."""

    def solved(_: Any, rhs: jax.Array) -> jax.Array:
        x, least = _solve(a, rhs)
        return xp.where(least > bound, x, otherwise)

    return xp.custom_linear_solve(partial(dot, a), b, solved, symmetric=True)


@with_derivative_rule(nondiff_argnums=(0,))
def _guarded(probes: bool, a: jax.Array, b: jax.Array, bound: Number) -> tuple[jax.Array, jax.Array]:
    """The solution, or 0 unless the second result exceeds `bound`: about the least eigenvalue, or pivot."""
    if probes:  # The pivots of a singular matrix can all be large, since rounding errors grow from one to the next.
        x, least = _solve(a, xp.concatenate([b, probe(b[:, :1])], axis=1))
        least = xp.minimum(least, 10 / xp.abs(x[:, -1]).max())
        x = x[:, :-1]
    else:
        x, least = _solve(a, b)
    return xp.where(least > bound, x, 0), least


@_guarded.defjvp
def _guarded_jvp(probes: bool, primals: Tree, tangents: Tree) -> Tree:
    a, _, bound = primals
    x, least = _guarded(probes, *primals)

    move = _linear_solve(a, tangents[1] - dot(tangents[0], x), bound=jnp.where(least > bound, 0, jnp.inf))
    return (x, least), (move, jnp.zeros_like(least))


def solve_if_stable(a: jax.Array, b: jax.Array, floor: Number | None = None) -> tuple[jax.Array, jax.Array]:
    """Solve `a @ x = b` for a matrix `b`; also say whether `a` is positive definite.

    With `floor`, its eigenvalues must also be above about that share of its scale. If not, `x` and its derivatives
    are 0, so that a caller who discards it meets no NaN.
    """
    bound = 0.0 if floor is None else xp.stop_gradient(floor * xp.max(xp.diagonal(a)))
    x, least = _guarded(floor is not None, a, b, bound)
    return x, least > bound


def _scaled(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In units that make the diagonal 1, and those units. An unknown whose diagonal entry is 0 stays 0."""
    diagonal = xp.stop_gradient(xp.diagonal(a))
    unit = xp.where(diagonal == 0, 0, xp.rsqrt(diagonal))[:, None]
    return xp.where(xp.eye(len(a), dtype=bool) & (diagonal == 0), 1, unit * a * unit.T), unit


def solve_scaled(a: jax.Array, b: jax.Array, floor: Number | None) -> tuple[jax.Array, jax.Array]:
    """`solve_if_stable`, whatever the units of the unknowns."""
    scaled, unit = _scaled(a)
    x, stable = solve_if_stable(scaled, unit * b, floor)
    return unit * x, stable


def solve_tangent(a: jax.Array, b: jax.Array) -> jax.Array:
    """The solution of `solve_scaled` inside a derivative rule, where it must be transposed."""
    scaled, unit = _scaled(a)
    return unit * _linear_solve(scaled, unit * b)


def is_stable(
    product: Callable[[jax.Array], jax.Array], like: jax.Array, inverse: Tree, floor: Number, steps: int = 100
) -> jax.Array:
    """The same test for a matrix that is never formed: whether it is at least `floor` times that of `inverse`.

    Conjugate gradients cannot solve for a probe without meeting the least eigenvalue. `excess` sums, over the
    eigenvalues that they have met, how far the reciprocal exceeds 1.
    """

    def step(state: Tree) -> Tree:
        residual, excess, done, direction, size, stretch = state
        moved = product(direction)
        length = size / xp.sum(direction * moved)
        residual -= length * moved
        scaled = apply_matrix(inverse, residual)
        new = xp.sum(residual * scaled)
        excess += xp.abs(length) * stretch - 1
        return residual, excess, done + 1, scaled + new / size * direction, new, 1 + new / size * stretch

    rhs = probe(like)
    one = xp.ones((), like.dtype)
    first = apply_matrix(inverse, rhs)
    residual, excess, *_ = repeated(
        lambda s: (xp.sum(s[0] ** 2) > _UNSEEN**2) & (floor * s[1] < 1) & (s[2] < steps),
        step,
        (rhs, 0 * one, xp.int32(0), first, xp.sum(rhs * first), one),
        stride=4,
    )
    return (xp.sum(residual**2) <= _UNSEEN**2) & (floor * excess < 1)


def solve(a: jax.Array, b: jax.Array) -> jax.Array:
    """Solve `a @ x = b`, safely under `vmap`.

    Use it in place of `jnp.linalg.solve` inside a learner: under `vmap` that one can deadlock on CPU with jaxlib up to
    0.11.0.

    Args:
        a: symmetric and positive definite, of shape `(d, d)`.
        b: of shape `(d,)` or `(d, k)`.

    Returns:
        `x`, shaped like `b`. It is differentiable, and NaN if `a` is not positive definite.

    >>> solve(jnp.array([[4.0, 0.0], [0.0, 1.0]]), jnp.array([2.0, 3.0])).tolist()
    [0.5, 3.0]
    """
    dtype = jnp.result_type(a, b, float)
    a = xp.asarray(a, dtype)
    b = xp.asarray(b, dtype)
    return _linear_solve(a, b.reshape(len(b), -1), otherwise=np.nan).reshape(b.shape)


def inverted(a: jax.Array) -> jax.Array:
    """The inverse of a well-conditioned positive definite matrix, without a derivative.

    By halves it is nearly all matrix products, and takes half the arithmetic of solving for the identity.
    """
    n = len(a)
    if n <= 2 * _PANEL:
        return solve(xp.stop_gradient(a), xp.eye(n, dtype=a.dtype))
    half = n // 2
    first = inverted(a[:half, :half])
    mixed = dot(first, a[:half, half:])
    second = inverted(a[half:, half:] - dot(a[half:, :half], mixed))
    corner = -dot(mixed, second)
    return xp.stop_gradient(xp.block([[first - dot(corner, mixed.T), corner], [corner.T, second]]))


@with_derivative_rule(nondiff_argnums=(0,))
def at_root(residual: Callable[..., jax.Array], root: jax.Array, args: Tree, inverse: Tree) -> jax.Array:
    """`root`, with the derivative that `residual(root, args) = 0` implies.

    The residual's Jacobian must be symmetric and positive semi-definite. `inverse` is a matrix close to
    its inverse, or None.
    """
    return root


@at_root.defjvp
def _at_root_jvp(residual: Callable[..., jax.Array], primals: Tree, tangents: Tree) -> Tree:
    _, args, inverse = primals
    root = at_root(residual, *primals)
    push = jax.jvp(partial(residual, root), (args,), (tangents[1],))[1]
    return root, iterate(lambda step: jax.jvp(lambda point: residual(point, args), (root,), (step,))[1], -push, inverse)


def iterate(
    product: Callable[[jax.Array], jax.Array], b: jax.Array, inverse: jax.Array | None = None, slack: Number = 1
) -> jax.Array:
    """Solve `product(x) = b` to `slack` times rounding by conjugate gradients, preconditioned by `inverse`."""

    def solved(product: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
        def as_row(fn: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
            return lambda row: fn(row.reshape(b.shape)).reshape(1, -1)

        scaled = None if inverse is None else as_row(partial(apply_matrix, inverse))
        return conjugate_gradients(as_row(product), b.reshape(1, -1), 100 + 4 * b.size, scaled, slack)[0].reshape(
            b.shape
        )

    return xp.custom_linear_solve(product, b, solved, symmetric=True)


def conjugate_gradients(
    product: Callable[[jax.Array], jax.Array],
    b: jax.Array,
    steps: Count,
    precondition: Callable[[jax.Array], jax.Array] | None = None,
    slack: Number = 1,
) -> tuple[jax.Array, jax.Array]:
    """Solve `product(x) = b` for each row of `b`, without a derivative, and say whether `steps` were enough."""
    unit = xp.maximum(xp.abs(b).max(axis=1, keepdims=True), xp.finfo(b.dtype).tiny)  # Or squares might overflow.

    def total(values: jax.Array) -> jax.Array:
        return dot(values, xp.ones_like(b[0]))[:, None]  # On CPU a product is several times quicker than a sum.

    def measured(residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        scaled = precondition(residual) if precondition else residual
        return scaled, total(residual * scaled)

    def step(state: Tree) -> Tree:
        x, residual, direction, size, done = state
        moved = product(direction)
        going = size > goal
        length = xp.where(going, size / total(direction * moved), 0)
        residual -= length * moved
        scaled, new = measured(residual)
        return x + length * direction, residual, scaled + xp.where(going, new / size, 0) * direction, new, done + 1

    b /= unit
    direction, size = measured(b)
    goal = size * (10 * xp.finfo(b.dtype).eps * slack) ** 2
    first = 0 * direction, b, direction, size, xp.int32(0)
    x, _, _, size, _ = repeated(lambda s: any_in_batch((s[3] > goal) & (s[4] < steps)), step, first, stride=4)
    return unit * x, xp.all(size <= goal)


def apply_matrix(matrix: jax.Array | None, vector: jax.Array) -> jax.Array:
    """A symmetric matrix (None: the identity) times a flattened array, or times each of its rows."""
    return vector if matrix is None else dot(vector.reshape(-1, len(matrix)), matrix).reshape(vector.shape)
