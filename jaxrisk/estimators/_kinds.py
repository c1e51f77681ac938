"""Whether given predictions for classes are probabilities or logits. One rule serves concrete and traced values."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrisk._numerics.host import namespace, stop_gradient
from jaxrisk._pytree import by_row, is_traced

Kind = Literal["probabilities", "logits", "values"]
KINDS = (None, "probabilities", "logits", "values")

# Of probabilities in a loss, as in scikit-learn's log loss. A score of ranks needs none but the type's own.
_FLOOR = float(np.finfo(float).eps)
_ROUNDING = 1e-6
_SUM = 0.01  # How far from 1 the sum of plain probabilities may be,
_DECLARED_SUM = 0.2  # and that of declared ones, which may have been rounded to a digit or two.


class Verdict(NamedTuple):
    """Neither holds if the values are in doubt."""

    probabilities: Any
    logits: Any


def _of_one_column(values: Any, counts: Any) -> Verdict:
    """A linear probability model strays a little from the unit interval. Log odds lie well outside it."""
    xp = namespace(values, counts)
    outside = xp.where(counts, xp.maximum(xp.maximum(-values, values - 1), 0), 0)
    is_signed = xp.any(counts & (values < 0))
    rounding = _ROUNDING * xp.where(counts, abs(values), 0).max()
    return Verdict(xp.all(outside <= rounding), is_signed & (outside.sum() > 0.1 * counts.sum()))


def _of_columns(values: Any, counts: Any) -> Verdict:
    """Logits are in doubt if they might as well be percentages, rounded probabilities, votes, or sigmoids."""
    xp = namespace(values, counts)
    counts = xp.broadcast_to(by_row(counts, values[..., 0]), values.shape[:-1])

    def every(holds: Any) -> Any:
        return xp.all(holds | ~by_row(counts, holds))

    def mean(values: Any) -> Any:
        return xp.where(counts, values, 0).sum() / counts.sum()

    sums = values.sum(axis=-1)
    usual = mean(sums)
    are_shares = (usual > _SUM) & (mean(abs(sums - usual)) <= 0.1 * usual)
    are_shares &= every(values >= -0.1 * usual) | every(abs(sums - 1) <= _SUM)
    are_sigmoids = every((values >= 0) & (values <= 1.1))
    are_votes = every((values >= 0) & (values == xp.round(values)))
    is_even = every(values == values[..., :1])  # Either reading gives each class the same chance.
    probabilities = every((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)) & every(abs(sums - 1) <= _SUM)
    return Verdict(probabilities, is_even | ~(are_shares | are_sigmoids | are_votes))


def verdict_on(values: Any, counts: Any, kind: Kind | None) -> Verdict:
    xp = namespace(values, counts)
    if kind is None:
        return (_of_one_column if values.ndim == 1 else _of_columns)(values, counts)
    if kind != "probabilities":
        return Verdict(np.False_, np.True_)
    holds = (values >= -_SUM) & (values <= 1 + _SUM)
    if values.ndim > 1:
        holds &= abs(values.sum(axis=-1, keepdims=True) - 1) <= _DECLARED_SUM
    return Verdict(xp.all(holds | ~by_row(counts, holds)), np.False_)


def _refusal(values: np.ndarray, name: str, kind: Kind | None) -> ValueError:
    found = f"Its values run from {values.min():.4g} to {values.max():.4g}"
    if values.ndim > 1:
        found += f", and its rows sum to between {values.sum(axis=-1).min():.4g} and {values.sum(axis=-1).max():.4g}"
    if kind is not None:
        return ValueError(f'{name} does not hold probabilities, as kind="probabilities" says. {found}. Rescale it.')
    return ValueError(
        f'It is unclear whether {name} holds probabilities or logits. {found}. Pass kind="probabilities" (percentages '
        'divided by 100), kind="logits", or kind="values" for scores that are neither.'
    )


def as_logits(values: Any, counts: Any, name: str, kind: Kind | None, only_ranks: bool = False) -> Any:
    """Logits with a column for each class. The rows that `counts` marks decide what the `values` are.

    A single column is of the second class. Doubt is refused, and under a trace gives NaN.
    """
    verdict = verdict_on(stop_gradient(values), counts, kind)
    if not is_traced(verdict) and not any(verdict):
        raise _refusal(np.asarray(values)[counts], name, kind)
    return logits_by(verdict, values, only_ranks)


def logits_by(verdict: Verdict, values: Any, only_ranks: bool) -> Any:
    xp = namespace(values, *verdict)
    chances = values
    logits = values
    if values.ndim == 1:
        chances = xp.stack([1 - values, values], axis=1)
        logits = xp.stack([xp.zeros_like(values), values], axis=1)
    floor = xp.finfo(values.dtype).tiny if only_ranks else _FLOOR
    return xp.where(verdict.probabilities, xp.log(xp.maximum(chances, floor)), xp.where(verdict.logits, logits, np.nan))


def finite_logits(values: Any) -> Any:
    """The logarithm of a probability of 0 counts as that of the floor, and so do infinite log odds."""
    xp = namespace(values)
    if values.ndim == 1:
        largest = xp.where(xp.isfinite(values), abs(values), 0).max()
        return xp.where(xp.isinf(values), xp.sign(values) * xp.maximum(-np.log(_FLOOR), largest + 1), values)
    least = xp.where(xp.isfinite(values), values, np.inf).min(axis=-1, keepdims=True)
    return xp.where(xp.isneginf(values), xp.minimum(values.max(axis=-1, keepdims=True) + np.log(_FLOOR), least), values)
