"""Questions answered by reading a traced program."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import byte_count

_EXTERNAL = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "lu", "qr", "svd", "triangular_solve", "ffi_call"}
_TURNS = 8  # A guess at how often a `while` loop turns.


def _bytes(var: Any) -> int:
    return byte_count(var.aval) if isinstance(var.aval, jax.core.ShapedArray) else 0


def _downstream(jaxpr: Jaxpr, marked: set[Any]) -> Iterator[tuple[Any, list[bool]]]:
    """Each equation that reads a marked value, and which of its inputs are marked. Marks its outputs."""
    for equation in jaxpr.eqns:
        flags = [isinstance(v, Var) and v in marked for v in equation.invars]
        if any(flags):
            yield equation, flags
            reached = [True] * len(equation.outvars)
            if equation.primitive.name in ("jit", "pjit"):
                reached = depends(next(iter(jaxprs_in_params(equation.params))), flags)
            marked.update(v for v, flag in zip(equation.outvars, reached, strict=True) if flag)


def depends(jaxpr: Jaxpr, inputs: list[bool]) -> list[bool]:
    """Which outputs may depend on the flagged inputs."""
    marked = {v for v, flag in zip(jaxpr.invars, inputs, strict=True) if flag}
    for _ in _downstream(jaxpr, marked):
        pass
    return [isinstance(v, Var) and v in marked for v in jaxpr.outvars]


def calls_any(jaxpr: Jaxpr, primitives: set[str]) -> bool:
    return any(
        equation.primitive.name in primitives
        or any(calls_any(inner, primitives) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


class Cost(NamedTuple):
    """Of the part of a program that a `vmap` would multiply."""

    largest: int  # Bytes of the largest result of one operation.
    shared: int  # Bytes of the largest operand that is the same for all members.
    work: float  # Bytes that all operations write, as if none were fused: about ten for each nanosecond of a core.
    calls_out: bool  # A `vmap` of it would call Python or hand LAPACK a batch. Two such must not run at once.


def _cost(jaxpr: Jaxpr, inputs: list[bool]) -> Cost:
    largest = 0
    shared = 0
    work = 0.0
    calls_out = False
    for equation, flags in _downstream(jaxpr, {v for v, flag in zip(jaxpr.invars, inputs, strict=True) if flag}):
        name = equation.primitive.name
        if name not in ("jit", "pjit"):
            written = sum(map(_bytes, equation.outvars))
            largest = max(largest, written)
            work = work + written + sum(map(_bytes, equation.invars)) / 16
        if not (inners := list(jaxprs_in_params(equation.params))) or name == "scan":  # A scan may read by blocks.
            shared = max(shared, *(_bytes(v) * (not flag) for v, flag in zip(equation.invars, flags, strict=True)))
        work += math.inf if "callback" in name else 0
        calls_out |= name in _EXTERNAL or "callback" in name
        for inner in inners:
            # Scans and branches take their operands in order. Elsewhere, go by shape.
            ordered = name in ("jit", "pjit", "scan", "cond")
            avals = [v.aval for v, flag in zip(equation.invars, flags, strict=True) if flag]
            marks = flags[len(flags) - len(inner.invars) :] if ordered else [v.aval in avals for v in inner.invars]
            part = _cost(inner, marks)
            work += part.work * (_TURNS if name == "while" else equation.params.get("length") or 1)
            shared = max(shared, part.shared)
            has_own_batching = name.startswith("custom_vmap")
            if not (has_own_batching and on_cpu()):  # There its members take turns.
                largest = max(largest, part.largest)
            calls_out |= part.calls_out and not has_own_batching
    return Cost(largest, shared, work, calls_out)


_costs: WeakKeyDictionary[Jaxpr, dict[int, Cost]] = WeakKeyDictionary()


def cost(jaxpr: Jaxpr, fixed: int = 0) -> Cost:
    """Of what depends on the inputs after the first `fixed`."""
    known = _costs.setdefault(jaxpr, {})
    if fixed not in known:
        used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]  # Models are often not kept.
        known[fixed] = _cost(used, [place >= fixed for place in range(len(used.invars))])
    return known[fixed]
