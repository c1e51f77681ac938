"""How a number varies over replicates."""

from typing import Any

import jax
import numpy as np

from jaxrisk._diagnostics import entries
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._cross_validation import CrossValidation
from jaxrisk.estimators._learning_curve import LearningCurve
from jaxrisk.estimators._risk_interval import RiskInterval
from jaxrisk.inference._bootstrap import BootstrapStatistic, IntervalMethod
from jaxrisk.plot._canvas import PLAIN, Axes, canvas, check, legend
from jaxrisk.selection._select import Selection

_Resampled = BootstrapRisk | CrossValidation | LearningCurve | RiskInterval | Selection
_BINS = 50


def _edges(values: np.ndarray) -> np.ndarray:
    """Values on a lattice, such as counts, get a whole number of steps in each bin, or bars would alternate."""
    distinct = np.unique(values).astype(float)
    if len(distinct) == 1:
        return distinct + np.array([-0.5, 0.5])
    span = np.ptp(distinct)
    gaps = np.diff(distinct)
    gaps = gaps[gaps > 1e-4 * span]  # Smaller ones are rounding.
    step = span / round(span / gaps.min()) if len(gaps) else 0
    bins = min(_BINS, int(np.sqrt(len(values))) + 10)
    if not step or np.abs(gaps / step - np.round(gaps / step)).max() > 0.1:
        return np.linspace(distinct[0], distinct[-1], bins + 1)
    width = step * np.ceil(span / step / bins)
    return distinct[0] - step / 2 + width * np.arange((span + step / 2) // width + 2)


def _entry_names(estimate: Any) -> list[str]:
    return [
        jax.tree_util.keystr(path) + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(estimate)
        for index in np.ndindex(np.shape(leaf))
    ]


def distribution(
    result: BootstrapStatistic,
    *,
    level: float = 0.95,
    method: IntervalMethod | None = None,
    entry: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of a statistic's replicates, with its estimate and its interval.

    Args:
        result: of `bootstrap`.
        level: of the interval.
        method: as for `BootstrapStatistic.interval`.
        entry: if the statistic has several numbers: which one, counted from 0 in the order that they print.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    check(result, BootstrapStatistic, "bootstrap", "used")
    names = _entry_names(result.estimate)
    entry = 0 if entry is None and len(names) == 1 else entry
    if not isinstance(entry, int | np.integer) or not 0 <= entry < len(names):
        raise ValueError(f"The statistic has {len(names)} numbers, so entry must be one of 0..{len(names) - 1}.")
    table = np.concatenate([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(result.distribution)], 1)
    values = table[np.isfinite(table[:, entry]), entry]
    if not len(values):
        raise ValueError("No replicate has a finite value, so there is nothing to draw.")
    method = method or result._default_method
    low, high = (entries(limit)[entry] for limit in result.interval(level, method))
    estimate = entries(result.estimate)[entry]
    ax = canvas(ax)
    ax.hist(values, _edges(values).tolist(), color="C0", alpha=0.8)
    ax.axvline(estimate, color="black", label=f"estimate {estimate:.4g}")
    name = f"{100 * level:g}% {method.replace('bca', 'BCa')} interval"
    ax.axvspan(low, high, color="C1", alpha=0.2, zorder=0, label=f"{name} [{low:.4g}, {high:.4g}]")
    ax.set_xlabel(f"statistic{names[entry]}", **PLAIN)
    ax.set_ylabel(f"replicates ({int(result.failed)} not finite)" if result.failed else "replicates")
    ax.margins(y=0.2)
    return legend(ax, loc="upper right")


def stopping_epochs(result: _Resampled | dict[str, jax.Array], *, ax: Axes | None = None) -> Axes:
    """Each replicate's best epoch and last epoch.

    A heap at the right edge means that the cap on epochs, and not the validation loss, ended training.

    Args:
        result: of resampling one learner that has `early_stopping`, or the info of `early_stop`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    info = result.replicates.info if isinstance(result, _Resampled) else result
    if not isinstance(info, dict) or "best_epoch" not in info:
        raise ValueError("This picture takes the result of resampling a learner that has early_stopping=.")
    last, best = (np.ravel(info[name]) for name in ("epochs", "best_epoch"))
    last = last[last > 0]  # 0 stands for a replicate not run, or without a finite epoch.
    best = best[best > 0]
    width = -(-int(last.max()) // _BINS)
    edges = np.arange(0.5, last.max() + width, width).tolist()
    ax = canvas(ax)
    ax.hist(best, edges, color="C0", alpha=0.8, label="best epoch")
    ax.hist(last, edges, color="C1", histtype="step", linewidth=2, label="last epoch")
    ax.set(xlabel="epoch", ylabel="replicates")
    ax.locator_params(integer=True)
    return legend(ax)
