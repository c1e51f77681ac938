"""A linear model's coefficients, with errors and intervals from the refits of its validation."""

from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._numerics.host import in_numpy, namespace
from jaxrisk._numerics.masked import deviation, weighted_mean
from jaxrisk._numerics.ordered import quantile
from jaxrisk._pytree import Flag, Number, Tree, is_traced, pytree, replace, static
from jaxrisk._report import Columns, Report
from jaxrisk.data._arrays import float_type
from jaxrisk.data._labels import Labels
from jaxrisk.data._schema import Schema
from jaxrisk.learners._model import schema_of, unwrapped
from jaxrisk.learners._terms import Reading, Term, name_of, numbers_of

_MOST_LACKING = 0.01  # Of the refits. A term that more of them lack rests on fewer than about five rows or groups.
_ROUNDING = 2e-6  # Of a coefficient's usual size. Without a penalty, only a column that does not vary gets so little.
_RUNAWAY = 10  # In a separated fit, a larger coefficient is taken to have no finite value.
_AS_ONE = 0.99999  # A correlation over the refits.


@pytree
class Coefficients(Report):
    """The `coefficients` of a `Validation`, in the units of the table. Each array has an entry for each `name`.

    Attributes:
        estimate: in the fit on all rows. A level of a category is compared with the first, and so is a class.
        standard_error: the deviation over the refits; NaN where they cannot tell it, and a note says why.
        low: the lower limit of the refits' percentile interval.
        high: the upper one.
        selected: the share of refits in which it is not 0.
        name: of each term. An ordinal model's thresholds come last, each named by the classes that it parts.
    """

    estimate: jax.Array
    standard_error: jax.Array
    low: jax.Array
    high: jax.Array
    selected: jax.Array
    name: tuple[str, ...] = static()
    _refits: jax.Array  # (terms, refits)
    _is_shrunk: Flag
    _is_rare: jax.Array  # For each term.
    _separated: Number  # The share of the refits.
    _is_slope: tuple[bool, ...] = static()  # It is neither an intercept nor a threshold.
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
        if rare := self._named(self._is_rare):
            notes.append(f"There is no interval for {rare}: too few rows or groups have, or lack, that level.")
        if lacking := self._named(is_known.any(axis=1) & ~is_known.all(axis=1)):
            notes.append(f"Refits that failed, or that lack a level, are left out for {lacking}.")
        if self._separated:
            notes.append(
                f"In {float(self._separated):.1%} of the refits some coefficient has no finite value, as for a "
                "level without events. Read a very large estimate or limit as infinite."
            )
        if twins := self._named(self._moves_with_another()):
            notes.append(f"The data cannot tell {twins} apart, so their coefficients share an effect.")
        if self._is_shrunk:
            notes.append(
                "These coefficients are shrunk by a penalty. The intervals show how they vary, and may miss the "
                "true effects."
            )
        return notes

    def _named(self, flags: Any) -> str:
        names = [name for name, flag in zip(self.name, np.asarray(flags), strict=True) if flag]
        return listed(names) if names else ""

    def _moves_with_another(self) -> np.ndarray:
        """As the coefficient of a column does with that of its copy in other units."""
        refits = np.asarray(self._refits, float)
        is_used = np.array(self._is_slope) & (np.asarray(self.selected) == 1)
        refits = refits[is_used][:, np.isfinite(refits[is_used]).all(axis=0)]
        found = np.zeros(len(is_used), bool)
        if len(refits) > 1 and refits.shape[1] >= 10:
            with np.errstate(all="ignore"):
                correlations = np.corrcoef(np.log(refits) if self._is_exp else refits)
            found[is_used] = np.sum(abs(correlations) > _AS_ONE, axis=1) > 1
        return found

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


def _by_output(values: Any, schema: Schema, labels: Labels | None, positive: Any) -> tuple[Any, list[str], str]:
    """From `(terms, outputs, fits)`: the outputs that are shown, their names, and what they are."""
    if labels is None:
        names = schema.y.column_names if schema.y else range(values.shape[1])
        return values, [f"{name}: " for name in names], ""
    if len(labels) == 2:
        sign = -1 if positive == labels[0] else 1
        return sign * (values[:, 1:] - values[:, :1]), [""], f"the log odds of {labels[sign > 0]!r}"
    return (
        values[:, 1:] - values[:, :1],
        [f"{label}: " for label in labels[1:]],
        f"the log odds against {labels[0]!r}",
    )


def _lines(reading: Reading, schema: Schema, classes: int, positive: Any) -> tuple[list[str], list[Term], Any, str]:
    """Each line's name, its term and its value in every fit; and what these are coefficients of."""
    xp = reading.xp
    labels = schema.labels or tuple(range(classes)) or None  # A traced `y` has no labels.
    found = reading.coefficients()
    constant = found.get((), 0) if reading.has_intercept else found.pop((), 0)
    terms, values = list(found), xp.stack(list(found.values()))
    names = list(map(name_of, terms))
    if reading.cuts is not None:
        cuts = [f"{below}|{above}" for below, above in pairwise(labels or ())]
        values = xp.concatenate([values, reading.thresholds(constant)])
        return names + cuts, terms + [()] * len(cuts), values, reading.scale
    if values.ndim == 2:
        return names, terms, values, reading.scale
    values, outputs, scale = _by_output(values, schema, labels, positive)
    values = xp.moveaxis(values, 1, 0).reshape(-1, values.shape[-1])
    return [output + name for output in outputs for name in names], terms * len(outputs), values, scale


def _telling(values: Any, may_be_zero: Flag, separated: Number) -> tuple[Any, Any]:
    """The refits' values, with NaN for those that tell nothing; and for each term, whether it is too rare."""
    xp = namespace(values)
    own = xp.where(xp.isfinite(values[:, 1:]), values[:, 1:], np.nan)
    size = weighted_mean(abs(own), xp.isfinite(own))[:, None]
    own = xp.where((abs(own) > _ROUNDING * size) | may_be_zero, own, np.nan)
    has_run = xp.isfinite(values[:, 1:]).any(axis=0)
    is_rare = (xp.isnan(own) & has_run).sum(axis=1) > _MOST_LACKING * has_run.sum()
    is_endless = (separated > 0.5) & (abs(values[:, 0]) > _RUNAWAY)
    return xp.where((is_rare | is_endless)[:, None], np.nan, own), is_rare


class Refits(NamedTuple):
    """What a validation keeps of a linear model's."""

    numbers: jax.Array  # The `numbers_of` each.
    is_shrunk: Flag  # Whether the learner has a penalty.
    separated: Number  # The share of them.


def coefficients_of(model: Tree, refits: Refits, width: int, classes: int, level: Any, positive: Any) -> Coefficients:
    """`x` has `width` columns. `classes` is 0 unless the learner is a classifier."""
    schema = schema_of(model)
    bare = unwrapped(model)
    if is_traced((model, refits)):
        numbers: Any = jnp.concatenate([numbers_of(bare)[None], refits.numbers])
    else:
        refits = jax.tree.map(np.asarray, refits)
        numbers = np.concatenate([np.asarray(in_numpy(numbers_of, bare))[None], refits.numbers], dtype=float)
    xp = namespace(numbers)
    with np.errstate(all="ignore"):
        reading = Reading(bare, numbers, schema.x.column_names if schema.x else tuple(range(width)))
        names, terms, values, scale = _lines(reading, schema, classes, positive)
        own, is_rare = _telling(values, refits.is_shrunk | reading.selects, refits.separated)
        is_like = np.array(
            [not any(v in reading.unlike for v in term) if term else not reading.unlike for term in terms]
        )
        own = xp.where(is_like[:, None], own, np.nan)
        ordered = xp.sort(own.T, axis=0)
        low, high = (quantile(ordered, (1 + side * xp.asarray(level)) / 2) for side in (-1, 1))
        selected = weighted_mean(1.0 * (own != 0), xp.isfinite(own))
        arrays = [part.astype(float_type()) for part in (values[:, 0], _spread(own), low, high, selected, own)]
    remarks = [f"Levels are compared with {', '.join(reading.references)}."] * bool(reading.references)
    for reason in dict.fromkeys(reading.unlike.values()):
        unlike = [name_of(term) for term in dict.fromkeys(terms) if any(reading.unlike.get(v) == reason for v in term)]
        remarks.append(f"There is no interval for {listed(unlike)} or for an intercept: {reason}.")
    estimate, error, low, high, selected, own, is_rare = jax.device_put([*arrays, is_rare & is_like])
    return Coefficients(
        estimate,
        error,
        low,
        high,
        selected,
        tuple(names),
        _refits=own,
        _is_shrunk=refits.is_shrunk,
        _is_rare=is_rare,
        _separated=refits.separated,
        _is_slope=tuple(map(bool, terms)),
        _remarks=tuple(remarks),
        _subject=scale and f" of {scale}",
    )
