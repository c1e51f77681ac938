"""The QR factorisation in plain array operations, which `vmap` batches. cuSOLVER takes larger matrices in turn."""

import jax
import jax.numpy as jnp
from jax import lax


def _reflected(a: jax.Array, normal: jax.Array) -> jax.Array:
    return a - normal[:, None] * jnp.sum(normal[:, None] * a, axis=0)


def _factorised(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The triangle, and the normals of the reflections that make it. Those have length √2, or 0."""
    rows = jnp.arange(len(a))

    def step(a: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = jnp.where(rows >= k, a[:, k], 0)
        column /= jnp.maximum(jnp.abs(column).max(), jnp.finfo(a.dtype).tiny)  # Or its squares might overflow.
        length = jnp.linalg.norm(column)
        size = length * (length + jnp.abs(column[k]))
        normal = (column + (rows == k) * jnp.copysign(length, column[k])) * jnp.where(size == 0, 0, lax.rsqrt(size))
        return _reflected(a, normal), normal

    reduced, normals = lax.scan(step, a, jnp.arange(min(a.shape)))
    return jnp.triu(reduced[: len(normals)]), normals


def triangle(a: jax.Array) -> jax.Array:
    return _factorised(a)[0]


def orthonormal(a: jax.Array) -> jax.Array:
    normals = _factorised(a)[1]
    first = jnp.eye(len(a), len(normals), dtype=a.dtype)
    return lax.scan(lambda q, normal: (_reflected(q, normal), None), first, normals, reverse=True)[0]
