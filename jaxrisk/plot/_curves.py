"""Risk against a hyperparameter, or against the training size."""

import re
from typing import Any

import numpy as np

from jaxrisk.estimators._learning_curve import LearningCurve
from jaxrisk.plot._canvas import PLAIN, Axes, canvas, check, legend, measured
from jaxrisk.selection._select import Selection


def _settings(name: Any) -> dict[str, str]:
    """What `grid` wrote into a name. A candidate named by a number has that as its one setting."""
    if not isinstance(name, str):
        return {"candidate": str(name)}
    return {key: value for key, _, value in (part.partition("=") for part in re.split(r", (?=\w+=)", name))}


def _numbers(settings: list[dict[str, str]], key: str) -> np.ndarray | None:
    """One setting of all candidates, if it is a finite number that varies."""
    try:
        values = np.array([float(setting[key]) for setting in settings])
    except (KeyError, ValueError):
        return None
    return values if np.isfinite(values).all() and np.ptp(values) > 0 else None


def _looks_logarithmic(values: np.ndarray) -> bool:
    distinct = np.unique(values)
    return distinct[0] > 0 and distinct[-1] > 20 * distinct[0] and np.median(distinct) < 0.3 * distinct[-1]


def selection(result: Selection, *, against: str | None = None, ax: Axes | None = None) -> Axes:
    """The candidates' risks, the chosen one, and the risk corrected for having chosen it.

    Args:
        result: of `select`.
        against: the setting of a `grid` to go along, with a line for each combination of the others; by default the
            numeric one with the most values. Other candidates go by name.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. Bars show `standard_errors`, and are no intervals.
    """
    check(result, Selection, "select", "best_index")
    names = list(result.risks)
    best = int(result.best_index)
    risks, errors = (np.array(list(part.values())) for part in (result.risks, result.standard_errors))
    settings = list(map(_settings, names))
    numeric = {key: values for key in settings[0] if (values := _numbers(settings, key)) is not None}
    if against is not None and against not in numeric:
        raise ValueError(f"against must be a numeric setting that varies, one of {list(numeric)}: got {against!r}.")
    ax = canvas(ax)
    if numeric:
        against = against or max(numeric, key=lambda key: len(set(numeric[key])))
        x = numeric[against]
        varying = [k for k in settings[0] if k != against and len({s.get(k) for s in settings}) > 1]
        lines = np.array([", ".join(f"{k}={s.get(k)}" for k in varying) for s in settings])
        ax.set_xlabel(against, **PLAIN)
        if _looks_logarithmic(x):
            ax.set_xscale("log")
    else:
        x = np.arange(len(names))
        lines = np.full(len(names), "")
        ax.set_xticks(x, list(map(str, names)), rotation=30, ha="right", rotation_mode="anchor", **PLAIN)
        ax.set_xlim(-0.5, len(names) - 0.5)
    for line in dict.fromkeys(lines):
        on = np.flatnonzero(lines == line)[np.argsort(x[lines == line])]
        label = line or "risk ± standard error"
        ax.errorbar(x[on], risks[on], errors[on], fmt="o-" if numeric else "o", markersize=4, elinewidth=1, label=label)
    if (failed := ~np.isfinite(risks)).any():
        top = np.full(failed.sum(), 0.97)
        ax.plot(x[failed], top, "x", color="C3", transform=ax.get_xaxis_transform(), label="failed")
    ax.plot(x[best], risks[best], "o", color="black", markersize=13, fillstyle="none", label=f"chosen: {names[best]}")
    ax.axhline(float(result.risk), color="grey", linestyle="--", label="corrected for choosing")
    ax.set_ylabel(measured(result), **PLAIN)
    return legend(ax)


def learning_curve(result: LearningCurve, *, ax: Axes | None = None) -> Axes:
    """Training and test risk against the number of training rows.

    Args:
        result: of `jaxrisk.learning_curve`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. The band is the replicates' spread, and no interval.
    """
    check(result, LearningCurve, "learning_curve", "used")
    order = np.argsort(np.asarray(result.sizes))
    ax = canvas(ax)
    sizes, train, test, std = (np.asarray(a)[order] for a in (result.sizes, result.train_risk, result.risk, result.std))
    ax.plot(sizes, test, "o-", color="C1", label="test")
    ax.plot(sizes, train, "s-", color="C0", label="training")
    if np.isfinite(std).any():
        ax.fill_between(sizes, test - std, test + std, color="C1", alpha=0.2, linewidth=0, label="test ± std")
    ax.set_xlabel("training rows")
    ax.set_ylabel(measured(result), **PLAIN)
    return legend(ax)
