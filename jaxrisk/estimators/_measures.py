"""What the reports of `validate` and `validate_external` have in common: which measures they take, and their table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrisk import losses
from jaxrisk._pytree import Tree, is_traced
from jaxrisk._report import Report
from jaxrisk.estimators._subgroups import counted
from jaxrisk.losses._measure import Measure, as_measure
from jaxrisk.losses._scores import ClassScore
from jaxrisk.resampling._forms import Kind
from jaxrisk.resampling._problem import Losses, LossFunction
from jaxrisk.resampling._reporting import name_of

Asked = LossFunction | Losses | Sequence[LossFunction] | None

_USUAL = {
    "two classes": "auc brier log_loss calibration_slope calibration_intercept",
    "logits": "auc zero_one brier log_loss calibration_slope",
    "margins": "auc zero_one hinge",
    "labels": "zero_one",
    "values": "r2 rmse absolute calibration_slope calibration_intercept",
    "counts": "poisson_deviance r2 rmse calibration_slope calibration_intercept",
    "hazards": "concordance calibration_slope",
    "horizon": "concordance calibration_slope auc brier",
}


def named_measures(
    loss: Asked, kind: Kind, outcome: str, has_two_classes: bool, horizon: float | None
) -> dict[Any, Any]:
    if isinstance(loss, Mapping):
        return dict(loss)
    if loss is None:
        task = "two classes" if has_two_classes else "counts" if outcome == "counts" else kind
        loss = [getattr(losses, name) for name in _USUAL[task if horizon is None else "horizon"].split()]
    listed: Any = list(loss) if isinstance(loss, list | tuple) else [loss]
    named = {name_of(as_measure(each)): each for each in listed}
    if len(named) < len(listed):
        raise ValueError("Two of the measures have the same name. Pass a dict, which names them.")
    return named


def positive_column(measures: Sequence[Measure]) -> int:
    """The first class, if every score of classes names it."""
    return 0 if {m._column for m in measures if isinstance(m, ClassScore)} == {0} else 1


def shown_names(named: Mapping[Any, Any], measures: Sequence[Measure], positive: Any) -> tuple[str, ...]:
    owns = (getattr(measure, "_positive", None) for measure in measures)
    return tuple(
        f"{name}{'' if own in (None, positive) else f' of {own!r}'}" for name, own in zip(named, owns, strict=True)
    )


def rows_and_events(y: Tree, weight: jax.Array, column: int | None, is_survival: bool) -> dict[str, Any]:
    """Events are the rows of the positive class, or else those that are not censored."""
    y = y if is_traced(y) else jax.tree.map(np.asarray, y)
    flags = y == column if column is not None else y[:, 1] == 1 if is_survival else None
    return {"rows": counted(True, weight), "events": None if flags is None else counted(flags, weight)}


class Measures(Report):
    """A report whose `[name]` is the result for one measure."""

    _measures: tuple[Any, ...]
    _names: tuple[Any, ...]
    _positive: Any
    horizon: float | None

    def __getitem__(self, name: Any) -> Any:
        if name not in self._names:
            raise KeyError(f"There is no measure {name!r}, but {', '.join(map(repr, self._names))}.")
        return self._measures[self._names.index(name)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> tuple[Any, ...]:
        """The measures' names."""
        return self._names

    def items(self) -> Iterator[tuple[Any, Any]]:
        """Each measure's name and its result."""
        return zip(self._names, self._measures, strict=True)

    @property
    def _subject(self) -> str:
        """For the end of the heading."""
        if self.horizon is not None:
            return f", risk by time {self.horizon:g}"
        return "" if self._positive is None else f", positive class {self._positive!r}"

    def _cell(self, value: object) -> str:
        is_number = isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0
        return f"{np.asarray(value):z.3f}" if is_number and self._is_moderate else super()._cell(value)

    @property
    def _is_moderate(self) -> bool:
        """Whether three decimals show every measure."""
        values = [(m.out_of_bag if hasattr(m, "out_of_bag") else m.risk, m._shape.least) for m in self._measures]
        return not any(np.any((np.abs(value) > 1e5) | ((least == 0) & (value < 0.01))) for value, least in values)
