"""Questions answered by reading a traced program."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jax.extend.core import Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_EXTERNAL = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "lu", "qr", "svd", "triangular_solve", "ffi_call"}


def _bytes(var: Any) -> int:
    aval = var.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0


def _downstream(jaxpr: Any, marked: set[Any]) -> Iterator[tuple[Any, list[bool]]]:
    """Each equation that reads a marked value, and which of its inputs are marked. Marks its outputs."""
    for equation in jaxpr.eqns:
        flags = [isinstance(v, Var) and v in marked for v in equation.invars]
        if any(flags):
            yield equation, flags
            reached = [True] * len(equation.outvars)
            if equation.primitive.name in ("jit", "pjit"):
                reached = depends(next(iter(jaxprs_in_params(equation.params))), flags)
            marked.update(v for v, flag in zip(equation.outvars, reached, strict=True) if flag)


def depends(jaxpr: Any, inputs: list[bool]) -> list[bool]:
    """Which outputs may depend on the flagged inputs."""
    marked = {v for v, flag in zip(jaxpr.invars, inputs, strict=True) if flag}
    for _ in _downstream(jaxpr, marked):
        pass
    return [isinstance(v, Var) and v in marked for v in jaxpr.outvars]


def _largest_result(jaxpr: Any, inputs: list[bool]) -> int:
    largest = 0
    for equation, flags in _downstream(jaxpr, {v for v, flag in zip(jaxpr.invars, inputs, strict=True) if flag}):
        inners = list(jaxprs_in_params(equation.params))
        if equation.primitive.name not in ("jit", "pjit"):
            largest = max(largest, sum(map(_bytes, equation.outvars)))
        if equation.primitive.name.startswith("custom_vmap"):  # It has its own way to batch.
            continue
        for inner in inners:
            # Scans and branches take their operands in order. Elsewhere, go by shape.
            ordered = equation.primitive.name in ("jit", "pjit", "scan", "cond")
            avals = [v.aval for v, flag in zip(equation.invars, flags, strict=True) if flag]
            marks = flags[len(flags) - len(inner.invars) :] if ordered else [v.aval in avals for v in inner.invars]
            largest = max(largest, _largest_result(inner, marks))
    return largest


@lru_cache(maxsize=64)
def largest_result(jaxpr: Any) -> int:
    """The most bytes that one operation produces from the last input: what a `vmap` over it multiplies."""
    jaxpr = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]  # Models are often not kept.
    return _largest_result(jaxpr, [False] * (len(jaxpr.invars) - 1) + [True])


def _calls_out(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _EXTERNAL or "callback" in name:
            return True
        if not name.startswith("custom_vmap") and any(map(_calls_out, jaxprs_in_params(equation.params))):
            return True
    return False


@lru_cache(maxsize=64)
def calls_out(jaxpr: Any) -> bool:
    """Whether a `vmap` of it would call Python or hand LAPACK a batch. Two such must not run at once."""
    return _calls_out(jaxpr)
