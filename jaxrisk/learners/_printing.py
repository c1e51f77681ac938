"""A linear model's coefficients by name, in the units of the user's table."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._pytree import Tree
from jaxrisk._report import aligned, cell
from jaxrisk.data._schema import Schema


class Term(NamedTuple):
    """A column on its way through the steps. It holds `(value - shift) / scale`, for the value that its name means."""

    name: Hashable
    shift: float = 0.0
    scale: float = 1.0
    of_scaled: bool = False  # That value was made from standardised columns, as their square may be.

    @property
    def is_scaled(self) -> bool:
        return self.of_scaled or (self.shift, self.scale) != (0, 1)


@runtime_checkable
class MakesTerms(Protocol):
    """The model of a built-in step."""

    def _terms(self, given: list[Term]) -> list[Term]: ...


def _final_terms(names: Sequence[Hashable], steps: Sequence[Tree]) -> list[Term] | None:
    """The columns that come out of these fitted steps. None after a user's own."""
    terms = [Term(name) for name in names]
    for step in steps:
        if isinstance(step, MakesTerms):
            terms = step._terms(terms)
        elif isinstance(step, jax.Array | np.ndarray) and step.ndim == 1 and step.dtype.kind == "i":
            terms = [terms[place] for place in np.asarray(step).clip(0, len(terms) - 1)]  # Of `select_features`.
        else:
            return None
    return terms


def coefficient_table(
    steps: Sequence[Tree],
    coef: np.ndarray,
    intercept: np.ndarray,
    schema: Schema,
    spared: Sequence[int | None],
    is_cox: bool,
) -> str | None:
    """None unless these are the parts of one model whose columns have names. The `spared` have no coefficient."""
    labels = schema.labels
    outputs = labels or (coef.ndim > 1 and schema.y and schema.y.names[0]) or ("coef",)
    if schema.x is None or intercept.size != len(outputs):
        return None
    terms = _final_terms(schema.x.column_names, steps)
    terms = terms and [term for place, term in enumerate(terms) if place not in spared]
    if terms is None or coef.shape != (len(terms), *intercept.shape):
        return None
    coef = coef.reshape(len(terms), -1).astype(float) / [[term.scale] for term in terms]
    parts = np.vstack([intercept.ravel(), coef * [[-term.shift] for term in terms]])
    level = parts.sum(axis=0)
    level[np.abs(level) < 4 * np.finfo(intercept.dtype).eps * np.abs(parts).sum(axis=0)] = 0  # Only rounding is left.
    table = np.vstack([level, coef])
    headings = list(map(str, outputs))
    if labels and len(labels) == 2:
        table = np.diff(table)
        headings = [f"log odds of {labels[1]!r}"]
    names = [f"x[{term.name}]" if isinstance(term.name, int) else str(term.name) for term in terms]
    rows = [(name, *map(cell, row)) for name, row in zip(["(intercept)", *names], table, strict=True)]
    if is_cox:  # Its baseline hazard stands in for an intercept.
        headings, rows = ["log hazard ratio"], rows[1:]
    lines = ["Linear model", *aligned([("", *headings), *rows])]
    if derived := [name for name, term in zip(names, terms, strict=True) if term.of_scaled]:
        lines.append(f"Note: {listed(derived)} are made from standardised columns, and not in the table's units.")
    return "\n".join(lines)
