"""`jax.jit`, with a quicker compilation for calls from outside a trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrisk._pytree import Tree, is_traced

# On CPU this cuts compile time by more than a third, and the code runs as fast. Later jaxlibs have no such flag.
OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def under_trace(tree: Tree) -> bool:
    # Inside jit even a new array is a tracer, which tells when `tree` holds only closed-over constants.
    return is_traced((tree, jax.device_put(np.int32(0))))


def closes_over_tracers(traced: Any) -> bool:
    """Whether a traced function reads tracers that are none of its arguments."""
    return is_traced(traced.jaxpr.consts) or len(traced.jaxpr.in_avals) > traced.in_tree.num_leaves


def compiled(fn: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Only an outermost jit takes compiler options, so there is one with them and one without."""
    inner, outermost = jax.jit(fn, **settings), jax.jit(fn, compiler_options=OPTIONS, **settings)

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return (inner if under_trace(args) or closes_over_tracers(inner.trace(*args)) else outermost)(*args)

    return call
