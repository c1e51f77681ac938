"""A linear model's coefficients, with errors and intervals from the refits of its validation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._numerics.host import in_numpy, namespace
from jaxrisk._numerics.masked import deviation, weighted_mean
from jaxrisk._numerics.ordered import quantile
from jaxrisk._pytree import Flag, Tree, is_traced, pytree, replace, static
from jaxrisk._report import Columns, Report
from jaxrisk.data._arrays import float_type
from jaxrisk.data._schema import Schema
from jaxrisk.learners._model import schema_of, unwrapped
from jaxrisk.learners._terms import Reading, name_of, numbers_of


@pytree
class Coefficients(Report):
    """The `coefficients` of a `Validation`, in the units of the table. Each array has an entry for each `name`.

    Attributes:
        estimate: in the fit on all rows. A level of a category is compared with the first, and so is a class.
        standard_error: the deviation over the refits; NaN where their coefficients are not comparable.
        low: the lower limit of the refits' percentile interval.
        high: the upper one.
        selected: the share of refits in which it is not 0.
        name: of each term.
    """

    estimate: jax.Array
    standard_error: jax.Array
    low: jax.Array
    high: jax.Array
    selected: jax.Array
    name: tuple[str, ...] = static()
    _refits: jax.Array  # (terms, refits)
    _is_shrunk: Flag
    _remarks: tuple[str, ...] = static()
    _subject: str = static()  # What they are coefficients of.
    _is_exp: bool = static(default=False)

    _shown = ("name", "estimate", "standard_error", "low", "high", "selected")

    @property
    def _heading(self) -> str:
        return f"{'Exponentials of the c' if self._is_exp else 'C'}oefficients{self._subject}"

    def _table(self) -> Columns:
        return {"name": list(self.name)} | {field: _entries(getattr(self, field)) for field in self._shown[1:]}

    def _notes(self) -> list[str]:
        notes = list(self._remarks)
        is_known = np.isfinite(self._refits)
        if lacking := [name for name, row in zip(self.name, is_known, strict=True) if 0 < row.mean() < 1]:
            notes.append(f"Refits that failed, or that lack a level, are left out for {listed(lacking)}.")
        if self._is_shrunk:
            notes.append(
                "These coefficients are shrunk by a penalty. The intervals show how they vary, and may miss the "
                "true effects."
            )
        return notes

    def exp(self) -> "Coefficients":
        """The same table of odds ratios, rate ratios or hazard ratios."""
        if self._is_exp:
            raise ValueError("These are exponentials already.")
        refits = jnp.exp(self._refits)
        limits = {field: jnp.exp(getattr(self, field)) for field in ("estimate", "low", "high")}
        return replace(self, **limits, standard_error=_spread(refits), _refits=refits, _is_exp=True)


def _entries(values: jax.Array) -> list[Any]:
    return list(values if is_traced(values) else np.asarray(values).T)


def _spread(refits: jax.Array) -> jax.Array:
    return deviation(refits, namespace(refits).isfinite(refits))


def _by_output(values: Any, schema: Schema, positive: Any) -> tuple[Any, list[str], str]:
    """From `(terms, outputs, fits)`: the outputs that are shown, their names, and what the heading says of them."""
    labels = schema.labels
    if values.ndim == 2:
        return values[:, None], [""], ""
    if labels is None:
        names = schema.y.column_names if schema.y else range(values.shape[1])
        return values, [f"{name}: " for name in names], ""
    if len(labels) == 2:
        sign = 1 if positive == labels[1] else -1
        return sign * (values[:, 1:] - values[:, :1]), [""], f" of the log odds of {positive!r}"
    return (
        values[:, 1:] - values[:, :1],
        [f"{label}: " for label in labels[1:]],
        f" of the log odds against {labels[0]!r}",
    )


def coefficients_of(
    model: Tree, refits: jax.Array, width: int, is_shrunk: Flag, level: Any, positive: Any
) -> Coefficients:
    """`refits` has the `numbers_of` each refit's model, and `x` has `width` columns."""
    schema = schema_of(model)
    bare = unwrapped(model)
    if is_traced((model, refits)):
        numbers: Any = jnp.concatenate([numbers_of(bare)[None], refits])
    else:
        numbers = np.concatenate([np.asarray(in_numpy(numbers_of, bare))[None], refits], dtype=float)
    xp = namespace(numbers)
    with np.errstate(all="ignore"):
        reading = Reading(bare, numbers, schema.x.column_names if schema.x else tuple(range(width)))
        found = reading.coefficients()
        if not reading.has_intercept:
            found.pop((), None)
        is_like = np.array(
            [not any(v in reading.unlike for v in term) and bool(term or not reading.unlike) for term in found]
        )
        values, outputs, subject = _by_output(xp.stack(list(found.values())), schema, positive)
        values = xp.moveaxis(values, 1, 0).reshape(-1, len(numbers))
        own = xp.where(np.tile(is_like, len(outputs))[:, None], values[:, 1:], np.nan)
        ordered = xp.sort(xp.where(xp.isfinite(own), own, np.nan).T, axis=0)
        low, high = (quantile(ordered, (1 + side * xp.asarray(level)) / 2) for side in (-1, 1))
        selected = weighted_mean(1.0 * (own != 0), xp.isfinite(own))
        arrays = [part.astype(float_type()) for part in (values[:, 0], _spread(own), low, high, selected, own)]
    remarks = [f"Levels are compared with {', '.join(reading.references)}."] * bool(reading.references)
    for reason in dict.fromkeys(reading.unlike.values()):
        names = [name_of(term) for term in found if any(reading.unlike.get(v) == reason for v in term)]
        remarks.append(f"There is no interval for {listed(names)} or for an intercept: {reason}.")
    names = [output + name_of(term) for output in outputs for term in found]
    *columns, own = jax.device_put(arrays)
    return Coefficients(*columns, tuple(names), own, is_shrunk, tuple(remarks), subject)  # type: ignore[call-arg]
