"""Digests by which a checkpoint knows its job. They are part of the stored format."""

import dataclasses
import hashlib
import inspect
import pickle
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from jaxrisk._pytree import is_key
from jaxrisk.data._columns import Column
from jaxrisk.data._labels import Target
from jaxrisk.engine._content import canonical, digest
from jaxrisk.engine._tally import without_keys


@runtime_checkable
class _Hosted(Protocol):
    """The learner of a scikit-learn estimator."""

    description: str
    after_steps: bool
    estimator: Any


class Fingerprint:
    """A digest of values. Functions and unknown objects count by name alone, since their traces are compared too.

    Without `by_content` it is the digest of 0.2.0, which knew an estimator by its repr.
    """

    def __init__(self, value: Any, by_content: bool = True) -> None:
        self._hash = hashlib.sha256()
        self._by_content = by_content
        self.has_users_code = False  # If so, equal digests do not yet show equal work.
        self._add(value)
        self.digest = self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            array = np.asarray(jax.tree.leaves(without_keys(value))[0], order="C")
            array = np.asarray(canonical(array), order="C") if self._by_content else array
            self._add(f"{array.dtype}{array.shape}")
            self._hash.update(array.reshape(-1).view(np.uint8).data)
        elif value is None or isinstance(value, str | int | float | complex | Enum | np.dtype):
            self._hash.update(f"{value!r},".encode())
        else:
            for part in ("(", *self._parts(value), ")"):
                self._add(part)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Target):  # The later fields follow from the learner, and a release may add more.
            return value[:6]
        if isinstance(value, Column):  # Likewise.
            return value[:7]
        if isinstance(value, tuple | list | frozenset):
            return sorted(value, key=str) if isinstance(value, frozenset) else value
        if isinstance(value, dict):
            return sorted(value.items(), key=lambda item: str(item[0]))
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return _operations(value)
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxrisk."):
            if isinstance(value, _Hosted):
                if self._by_content:
                    return digest(value.estimator), value.after_steps
                self.has_users_code |= "<" in value.description or "..." in value.description  # The repr hid something.
            fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr]
            # Leaving out what is unset lets a later release add a setting.
            return type(value).__name__, *((name, v) for name, v in fields if v is not None and v is not False)
        named = value if inspect.isroutine(value) else type(value)
        # JAX's names say too little: its wrappers hide what they call, and its modules repeat each other's names.
        self.has_users_code |= not str(named.__module__).startswith("jaxrisk.") or "<locals>" in named.__qualname__
        return [named.__name__, *(leaf for leaf in jax.tree.leaves(value) if leaf is not value)]


def of_part(name: str, part: Any, by_content: bool = True) -> Fingerprint:
    """Of one part of a job. The rows that estimators get are the user's own objects, which nothing traces."""
    if name not in ("rows", "new_rows"):
        return Fingerprint(part, by_content)
    if by_content:
        return Fingerprint(digest(part))
    pickled = pickle.dumps(part, protocol=5)
    step = 1 << max(len(pickled).bit_length() - 4, 0)
    return Fingerprint(np.frombuffer(pickled + bytes(-len(pickled) % step), np.uint8), by_content)


def _operations(jaxpr: Any) -> Iterator[Any]:
    """What a traced program computes, with the constants that it closes over."""
    if isinstance(jaxpr, ClosedJaxpr):
        yield [np.asarray(const) if not is_key(const) else const for const in jaxpr.consts]
        jaxpr = jaxpr.jaxpr
    numbers: dict[Var, int] = {}

    def operands(atoms: list[Any]) -> list[Any]:
        return [numbers.setdefault(a, len(numbers)) if isinstance(a, Var) else np.asarray(a.val) for a in atoms]

    yield operands([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name, equation.params, operands(equation.invars), operands(equation.outvars)
    yield operands(jaxpr.outvars)
