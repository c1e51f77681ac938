"""One namespace of array functions with two meanings, so that work which runs once needs no compiler.

`xp.where` is `jnp.where`, and `xp.while_loop` is that of `lax`. Inside `using_numpy()` they are NumPy's function and a
Python loop. Code that is written against `xp` thus runs under a trace and on the host, from one source.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._backends import numpy_backend

_OF_LAX = (
    "bitcast_convert_type broadcasted_iota cond cummax cummin custom_linear_solve fori_loop map rsqrt scan "
    "stop_gradient top_k while_loop"
)
_OF_NN = "log_softmax logsumexp one_hot sigmoid softmax softplus"


def _blank(fn: Callable[[], Any]) -> Any:
    """What a loop carries in place of `fn()` until its first iteration computes that."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(fn))


# Recent NVIDIA cards multiply float32 with ten bits of mantissa, unless they are asked for the highest precision.
_BESIDE_JNP: dict[str, Any] = {
    **{name: getattr(lax, name) for name in _OF_LAX.split()},
    **{name: getattr(jax.nn, name) for name in _OF_NN.split()},
    **{name: partial(getattr(jnp, name), precision="highest") for name in ("einsum", "matmul", "tensordot")},
    "blank": _blank,
    "block_diag": jax.scipy.linalg.block_diag,
    "cho_solve": jax.scipy.linalg.cho_solve,
    "cholesky": partial(lax.linalg.cholesky, symmetrize_input=False),
    "eigh": jnp.linalg.eigh,
    "norm": jnp.linalg.norm,
    "qr": jnp.linalg.qr,
    "segment_sum": jax.ops.segment_sum,
    "solve_triangular": jax.scipy.linalg.solve_triangular,
    "svd": jnp.linalg.svd,
    "vmap": jax.vmap,
}

_in_numpy = ContextVar("in_numpy", default=False)


def in_numpy() -> bool:
    return _in_numpy.get()


@contextmanager
def using_numpy(wanted: bool = True) -> Iterator[None]:
    token = _in_numpy.set(wanted)
    try:
        yield
    finally:
        _in_numpy.reset(token)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if _in_numpy.get():
        return numpy_backend.function(name)
    return _BESIDE_JNP.get(name) or getattr(jnp, name)
