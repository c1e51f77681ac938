"""The parts of a validation, singly and on one page."""

import textwrap
from typing import Any

import numpy as np

from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._external import ExternalValidation
from jaxrisk.estimators._validation import Validation
from jaxrisk.plot._canvas import PLAIN, Axes, canvas, check, legend
from jaxrisk.plot._words import in_words, size_of
from jaxrisk.resampling._stability import Stability

Report = Validation | ExternalValidation
_SOURCE = "validate or validate_external"
_HISTOGRAM = 0.12  # Its share of the height of the axes.


def _check(result: Any) -> None:
    check(result, Report, _SOURCE, "used" if isinstance(result, Validation) else "rows")


def _part(result: Any, name: str, kind: type) -> Any:
    """That of a report, or the part itself."""
    if isinstance(result, kind):
        return result
    _check(result)
    if (part := getattr(result, name, None)) is None:
        raise ValueError(f"This validation has no {name}: its learner's predictions do not allow one.")
    return part


def _lines(ax: Axes, result: Any, curve: Any, x: np.ndarray, simultaneous: bool) -> None:
    """The curve to report, with its band."""
    level = float(getattr(result, "level", 0.95)) if isinstance(result, Report) or simultaneous else None
    limits = curve.interval(level, simultaneous=True) if simultaneous else (curve.low, curve.high)
    name = ("" if level is None else f"{100 * level:.4g}% ") + (
        "band for the whole curve" if simultaneous else "interval"
    )
    ax.fill_between(x, *limits, color="C0", alpha=0.2, linewidth=0, label=name)
    if not curve._is_external:
        ax.plot(x, curve.apparent, color="C1", linestyle="--", label="apparent")
    ax.plot(x, curve.corrected, color="C0", label="observed" if curve._is_external else "corrected")


def _range(curve: Calibration) -> tuple[float, float]:
    """Of both axes. It holds every prediction, and the curve."""
    edges = curve.predicted if curve._histogram is None else curve._histogram[0]
    values = np.concatenate([np.ravel(part) for part in (edges, curve.corrected)])
    least, most = np.nanmin(values), np.nanmax(values)
    margin = 0.03 * (most - least) or 0.05
    return (0, min(most + margin, 1)) if curve._of_chances else (least - margin, most + margin)


def calibration(result: Report | Calibration, *, ax: Axes | None = None, simultaneous: bool = False) -> Axes:
    """The mean of `y` against the prediction on equal axes, over a histogram of the predictions.

    Args:
        result: of `validate` or `validate_external`, or its `.calibration`.
        ax: the axes to draw on; by default those of a new figure.
        simultaneous: draw the band that holds the whole curve, in place of the intervals of its points.

    Returns:
        The axes. Several classes or targets each get their corrected curve alone.
    """
    curve = _part(result, "calibration", Calibration)
    ax = canvas(ax)
    x = np.asarray(curve.predicted)
    labels = getattr(getattr(result, "model", None), "labels", getattr(result, "_labels", None))
    ends = _range(curve)
    ax.plot(ends, ends, color="grey", linestyle=":", label="ideal")
    if x.ndim == 1:
        _lines(ax, result, curve, x, simultaneous)
    for place in range(len(x)) if x.ndim > 1 else ():
        ax.plot(x[place], curve.corrected[place], label=f" {labels[place] if labels else place}")
    if curve._histogram is not None:
        edges, shares = map(np.asarray, curve._histogram)
        tops = ends[0] + _HISTOGRAM * np.ptp(ends) * shares / shares.max()
        ax.stairs(tops, edges, baseline=ends[0], fill=True, color="grey", alpha=0.45, zorder=0, label="predictions")
    errors = f"Mean error {np.nanmean(curve.mean_error):#.2g}\nLargest error {np.nanmax(curve.largest_error):#.2g}"
    ax.text(0.97, _HISTOGRAM + 0.03, errors, transform=ax.transAxes, ha="right", fontsize="small")
    horizon = getattr(result, "horizon", None)
    what = f"risk by time {horizon:g}" if horizon is not None else "probability" if curve._of_chances else "value"
    observed = "proportion" if what == "probability" else "mean" if what == "value" else what
    ax.set(xlim=ends, ylim=ends, aspect="equal", xlabel=f"Predicted {what}", ylabel=f"Observed {observed}")
    return legend(ax, loc="upper left", fontsize="small", frameon=False)


def net_benefit(result: Report | NetBenefit, *, ax: Axes | None = None, simultaneous: bool = False) -> Axes:
    """The decision curve: the net benefit of treating by the model, beside treating all and none.

    Args:
        result: of `validate` or `validate_external`, for two classes or at a horizon; or its `.net_benefit`.
        ax: the axes to draw on; by default those of a new figure.
        simultaneous: draw the band that holds the whole curve, in place of the intervals of its points.

    Returns:
        The axes. They end soon after the last threshold at which the model does any good.
    """
    curve = _part(result, "net_benefit", NetBenefit)
    ax = canvas(ax)
    x = np.asarray(curve.threshold)
    top = float(np.nanmax([*curve.treat_all, *curve.apparent, *curve.high, 0.01]))
    ax.plot(x, curve.treat_all, color="grey", label="treat all")
    ax.plot(x, curve.treat_none, color="grey", linestyle=":", label="treat none")
    _lines(ax, result, curve, x, simultaneous)
    useful = x[np.asarray(curve.corrected) > 0.02 * top].max(initial=0.1)
    ax.set(
        xlabel="Threshold probability",
        ylabel="Net benefit",
        xlim=(0, min(1.3 * useful, 1)),
        ylim=(-0.15 * top, 1.1 * top),
    )
    return legend(ax, fontsize="small", frameon=False)


def stability(result: Validation | Stability, *, ax: Axes | None = None) -> Axes:
    """Each row's mean absolute gap between the replicates' predictions and the model's, against the model's.

    Args:
        result: of `stability` or of `validate`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. With several classes or targets, the largest of a row's predictions stands for it.
    """
    check(found := _part(result, "stability", Stability), Stability, "stability", "used")
    prediction = np.asarray(found.prediction)
    mape = np.asarray(found.mape)
    ax = canvas(ax)
    x = prediction.reshape(len(mape), -1).max(axis=1)
    alpha = float(np.clip(300 / len(mape), 0.05, 0.7))
    ax.scatter(x, mape, s=9, alpha=alpha, linewidths=0, rasterized=len(mape) > 5000)
    ax.axhline(mape.mean(), color="grey", linestyle="--", label=f"mean: {mape.mean():.3g}")
    ax.set(
        xlabel="Prediction" if prediction.ndim == 1 else "Largest prediction", ylabel="Mean absolute gap over refits"
    )
    ax.set_ylim(bottom=0)
    return legend(ax, fontsize="small", frameon=False)


def _table(result: Report, ax: Axes) -> None:
    rows = result._text()[0][1:]
    interval = f"{100 * float(getattr(result, 'level', 0.95)):.4g}% interval"
    if isinstance(result, Validation):
        headings = ["", "Apparent", "Corrected", interval, "Out of bag"]
        shown = [[in_words(name), own, value, f"{low} to {high}", out] for name, own, _, value, low, high, out in rows]
    else:
        headings = ["", "Estimate", interval]
        shown = [[in_words(name), value, f"{low} to {high}"] for name, value, low, high in rows]
    widths = np.array([max(map(len, column)) + 3 for column in zip(*shown, headings, strict=True)])
    table = ax.table(
        shown, colLabels=headings, colWidths=widths / widths.sum(), cellLoc="right", edges="open", loc="center"
    )
    table.auto_set_font_size(False)
    table.scale(1, 1.3)
    for (row, column), cell in table.get_celld().items():
        cell.set_text_props(ha="right" if column else "left", fontweight="normal" if row else "bold", **PLAIN)
    ax.set_axis_off()


def validation(result: Report, *, figure: Any = None) -> Any:
    """One page: the table of measures, and whichever of the calibration, net benefit and stability there are.

    Args:
        result: of `validate` or `validate_external`.
        figure: the matplotlib figure to draw on; by default a new one.

    Returns:
        The figure.
    """
    _check(result)
    draws: tuple[Any, ...] = calibration, net_benefit, stability
    panels = [draw for draw in draws if getattr(result, draw.__name__, None) is not None]
    is_internal = isinstance(result, Validation)
    notes = [textwrap.fill(note, 45 * max(len(panels), 2)) for note in result._notes()]
    table_height = 0.26 * (len(result) + 1)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(
            figsize=(4 * max(len(panels), 2), 4.3 + table_height + 0.4 * len(notes)), layout="constrained"
        )
    grid = figure.add_gridspec(2, max(len(panels), 1), height_ratios=[table_height, 3.5])
    _table(result, figure.add_subplot(grid[0, :]))
    for place, draw in enumerate(panels):
        draw(result, ax=figure.add_subplot(grid[1, place])).set_title(draw.__name__.replace("_", " ").capitalize())
    size = size_of(result.rows, result.events)
    samples = f"{int(result.used):,} samples" if isinstance(result, Validation) else ""
    figure.suptitle(f"{result._title}: {', '.join(filter(None, [size, samples]))}{result._subject}", **PLAIN)
    # The first note of `validate` names the rule of the corrected values. Any others are reasons for distrust.
    figure.supxlabel("\n".join(notes), fontsize="small", color="C3" if len(notes) > is_internal else "dimgrey", **PLAIN)
    return figure
