"""Whether a user's code may overflow or round the integers of its data, from the ranges that its operations reach.

JAX has no 64-bit integers unless x64 is on, and wraps round in silence where NumPy would have had room.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxrisk._numerics.caching import Jitted
from jaxrisk._pytree import Tree

_SMALL = 255  # Labels and pixels do not repay the time to trace.
_FETCHES = ("gather", "dynamic_slice")  # Their other operands only say where to look.
_OVERFLOWS = (
    "Your code multiplies or adds up the data's integers, which may overflow their type. Convert them to floats, or "
    "turn on x64."
)
_MERGES = (
    "Your code turns the data's integers into float32, which cannot tell such large values apart. Subtract an offset "
    "first, or turn on x64."
)


class _Range(NamedTuple):
    low: float
    high: float
    of_data: bool = False

    @property
    def is_lost_in_float32(self) -> bool:
        """Whether rounding would cost a thousandth of a typical deviation, which is a quarter of the range."""
        return max(-self.low, self.high) > 2**24 * max(1, (self.high - self.low) / 4000)


def _range(values: Any, of_data: bool) -> _Range | None:
    if isinstance(values, jax.core.Tracer) or np.dtype(getattr(values, "dtype", type(values))).kind not in "iu":
        return None
    return _Range(float(np.min(values)), float(np.max(values)), of_data) if np.size(values) else None


def _reached(equation: Any, known: list[_Range | None]) -> list[float]:
    """Values among which are the least and the greatest that an operation on integers may give."""
    name = equation.primitive.name
    shape = equation.invars[0].aval.shape
    first, second = [(bounds or _Range(0, 1))[:2] for bounds in (*known, None)][:2]
    match name:
        case "add":
            return [a + b for a in first for b in second]
        case "sub":
            return [a - b for a in first for b in second]
        case "mul" | "dot_general":
            axes = equation.params["dimension_numbers"][0][0] if name == "dot_general" else ()
            return [a * b * math.prod(shape[axis] for axis in axes) for a in first for b in second]
        case "square" | "integer_pow":
            return [0, *(float(np.float_power(a, equation.params.get("y", 2))) for a in first)]
        case "reduce_sum" | "cumsum":
            axes = equation.params["axes"] if name == "reduce_sum" else [equation.params["axis"]]
            return [a * math.prod(shape[axis] for axis in axes) for a in first]
        case "reduce_prod" | "cumprod":
            return [0, math.inf if max(map(abs, first)) > 1 else 1]
        case "div":
            return [a / max(second[0], 1) for a in first]
        case "rem" | "and":
            return [0, *second]
    return [end for bounds in known if bounds for end in bounds[:2]]


def _faults(jaxpr: Jaxpr, known: dict[Any, _Range | None]) -> Iterator[str]:
    """The refusals. `known` has the ranges of the inputs, and gets those of all that follows from them."""

    def of(atom: Any) -> _Range | None:
        return known.get(atom) if isinstance(atom, Var) else _range(atom.val, False)

    for equation in jaxpr.eqns:
        given = list(map(of, equation.invars[: 1 if equation.primitive.name in _FETCHES else None]))
        data = [bounds for bounds in given if bounds and bounds.of_data]
        inners = list(jaxprs_in_params(equation.params))
        if not any(given) or (inners and not data):
            continue
        for inner in inners:  # Calls, loops and branches end their operands with those of what they run.
            within = dict(zip(reversed(inner.invars), reversed(given), strict=False))
            yield from _faults(inner, within)
            results = [within.get(var) if isinstance(var, Var) else None for var in inner.outvars]
            known.update(zip(equation.outvars, results, strict=False))
        for var in () if inners else equation.outvars:
            dtype: Any = getattr(var.aval, "dtype", None)
            if getattr(dtype, "kind", None) in ("i", "u"):
                ends = _reached(equation, given)
                known[var] = _Range(min(ends), max(ends), bool(data))
                # Unsigned integers wrap round in NumPy too, and hashes count on that.
                if data and dtype.kind == "i" and max(map(abs, ends)) > np.iinfo(dtype).max:
                    yield _OVERFLOWS
            elif dtype == np.float32 and any(bounds.is_lost_in_float32 for bounds in data):
                yield _MERGES


def check_integers(fn: Jitted, data: Tree, *others: Tree) -> None:
    """Refuse a jitted `fn(data, *others)` that may spoil the concrete integers in `data`."""
    ranges = [_range(leaf, True) for leaf in jax.tree.leaves(data)]
    if any(max(-bounds.low, bounds.high) > _SMALL for bounds in ranges if bounds):
        jaxpr = fn.trace(data, *others).jaxpr.jaxpr
        # Tracers that `fn` closes over come before its arguments.
        inputs = jaxpr.invars[-len(jax.tree.leaves((data, others))) :]
        with np.errstate(over="ignore"):
            if refusal := next(_faults(jaxpr, dict(zip(inputs, ranges, strict=False))), None):
                raise ValueError(refusal)
