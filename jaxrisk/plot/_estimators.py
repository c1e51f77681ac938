"""Estimates with their intervals, one below the other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrisk.data._options import whole_number
from jaxrisk.estimators._assess import PairedEvaluation
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.estimators._risk_interval import RiskInterval
from jaxrisk.explain._importance import Importance
from jaxrisk.plot._canvas import PLAIN, Axes, canvas, check, measured
from jaxrisk.selection._compare import Comparison
from jaxrisk.selection._holdout import Holdout

_BOOTSTRAP = {
    "apparent": "apparent",
    "corrected": "corrected",
    ".632": "e632",
    ".632+": "e632_plus",
    "out of bag": "out_of_bag",
}


_Difference = Comparison | PairedEvaluation
_VALUES = (RiskInterval, "estimate"), (_Difference, "difference"), (Corrected, "corrected")


def _point(name: Any, result: Any, level: float) -> tuple[float, Any]:
    """An estimate, and its interval if it has one."""
    value = getattr(result, next((field for kind, field in _VALUES if isinstance(result, kind)), "risk"), result)
    if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
        raise ValueError(f"{name!r} must be one number, or a result with one risk, but is a {type(result).__name__}.")
    if isinstance(result, RiskInterval):
        return float(value), (result.low, result.high)
    return float(value), result.interval(level) if isinstance(
        result, Evaluation | Holdout | Corrected | _Difference
    ) else None


def estimators(results: Any, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Estimates one below the other, with a bar for those that have an interval.

    Args:
        results: a result of `bootstrap_risk` or `compare`, or a dict of name to number or result.
        level: of the bars. A result of `risk_interval` keeps its own.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    >>> from matplotlib.figure import Figure
    >>> ax = estimators({"training": 0.1, "test": 0.3}, ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['training', 'test']
    """
    results = {"a − b": results} if isinstance(results, _Difference) else results
    if not isinstance(results, Mapping) or not results:
        check(results, BootstrapRisk, "bootstrap_risk or compare, or a dict of results by name", "used")
        label = measured(results)
        results = {name: getattr(results, field) for name, field in _BOOTSTRAP.items()}
    else:
        label = measured(*results.values())
    points = [_point(name, result, level) for name, result in results.items()]
    ax = canvas(ax)
    ax.plot([value for value, _ in points], range(len(points)), "o", color="C0")
    for row, (value, interval) in enumerate(points):
        if interval is not None:
            ax.hlines(row, float(interval[0]), float(interval[1]), color="C0")
        # A value that is not finite has no place on the axis, but must not vanish.
        at, system = ((value, row), "data") if np.isfinite(value) else ((0.5, row), ("axes fraction", "data"))
        ax.annotate(f"{value:.4g}", at, (0, 7), xycoords=system, textcoords="offset points", ha="center")
    if any(isinstance(result, _Difference) for result in results.values()):
        ax.axvline(0, color="grey", linestyle=":")
        label = f"difference in {label}"
    ax.set_yticks(range(len(points)), list(map(str, results)), **PLAIN)
    ax.set_xlabel(label, **PLAIN)
    ax.set_ylim(len(points) - 0.5, -0.7)
    ax.margins(x=0.1)
    ax.grid(axis="y", alpha=0.3)
    return ax


def importance(result: Importance, *, level: float = 0.95, most: int = 30, ax: Axes | None = None) -> Axes:
    """The columns' importances with their intervals, the largest first.

    Args:
        result: of `importance`.
        level: of the intervals.
        most: the number of columns to show.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    check(result, Importance, "importance", "used")
    values = result.importance
    low, high = result.interval(level)
    ax = canvas(ax)
    names = sorted(values, key=lambda name: -np.nan_to_num(values[name], nan=np.inf))[: whole_number(most, "most")]
    ax.axvline(0, color="grey", linestyle=":")
    ax.hlines(range(len(names)), [low[name] for name in names], [high[name] for name in names], color="C0")
    ax.plot([values[name] for name in names], range(len(names)), "o", color="C0")
    ax.set_yticks(range(len(names)), list(map(str, names)), **PLAIN)
    ax.set_xlabel(f"worsening of {measured(result)} without the column", **PLAIN)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(axis="y", alpha=0.3)
    return ax
