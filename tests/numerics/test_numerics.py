import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk._numerics import gram, linalg

pytestmark = pytest.mark.internals


def systems(count, size, seed=0):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(count, size, 2 * size))
    return roots @ roots.transpose(0, 2, 1) / size, rng.normal(size=(count, size))


@pytest.mark.parametrize("size", [5, 32])
def test_two_independent_batches_of_solves_do_not_deadlock(size):
    """200 systems of size 32 hang jaxlib 0.10 within two calls, if LAPACK gets them as batches."""
    pair = [systems(200, size, seed) for seed in range(2)]
    solve_both = jax.jit(lambda pair: [jax.vmap(jaxrisk.solve)(*each) for each in pair])
    for _ in range(20):
        solutions = jax.block_until_ready(solve_both(pair))
    for (a, b), x in zip(pair, solutions, strict=True):
        np.testing.assert_allclose(x, np.linalg.solve(a, b[..., None])[..., 0], atol=2e-4)


def test_solve_has_derivatives_and_flags_an_indefinite_matrix():
    a, b = systems(3, 4)
    slope = jax.jit(jax.vmap(jax.grad(lambda t, a, b: b @ jaxrisk.solve(a + t * np.eye(4), b)), (None, 0, 0)))
    np.testing.assert_allclose(slope(0.0, a, b), -(np.linalg.solve(a, b[..., None]) ** 2).sum(axis=(1, 2)), rtol=1e-4)
    a[1] *= -1
    assert np.isnan(jax.jit(jax.vmap(jaxrisk.solve))(a, b)).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(("n", "d", "table"), [(50, 4, True), (9000, 32, False), (2000, 70, False), (1100, 260, False)])
def test_all_ways_to_a_gram_matrix_agree(n, d, table):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(n, d)), rng.random((3, n))
    shared = jax.jit(gram.Gram.of)(rows)
    assert (shared.table is not None) == table
    expected = (rows.T * weights[:, None]) @ rows
    np.testing.assert_allclose(
        jax.jit(jax.vmap(gram.Gram.__call__, (None, 0)))(shared, weights), expected, atol=1e-5 * n
    )


def test_a_singular_matrix_is_found_although_its_pivots_are_large():
    factor = np.eye(20) - np.triu(np.ones((20, 20)), 1)  # Every pivot is 1.
    matrices = np.stack([factor.T @ factor, systems(1, 20)[0][0]]).astype(np.float32)

    def verdicts(a):
        return linalg.solve_if_stable(a, a[:, :1], 3e-3)[1], linalg.is_stable(a.dot, a[0], None, 3e-3)

    assert np.linalg.eigvalsh(matrices.astype(float))[0, 0] < 1e-9
    assert np.array_equal(jax.jit(jax.vmap(verdicts))(matrices), [[False, True]] * 2)
