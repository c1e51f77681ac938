"""The parts of a validation, singly and on one page."""

import textwrap
from typing import Any

import numpy as np

from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._validate import Validation
from jaxrisk.plot._canvas import PLAIN, Axes, canvas, check, legend
from jaxrisk.resampling._stability import Stability


def _part(result: Any, name: str, kind: type, count: str) -> Any:
    """That of a validation, or the part itself."""
    if isinstance(result, Validation):
        check(result, Validation, "validate", "used")
        if (result := getattr(result, name)) is None:
            raise ValueError(f"This validation has no {name}: its learner's predictions do not allow one.")
    if not isinstance(result, kind):
        check(result, Validation, "validate", count)
    return result


def calibration(result: Validation | Calibration, *, ax: Axes | None = None) -> Axes:
    """The mean of `y` against the prediction, as it looks on the training rows and corrected for overfitting.

    Args:
        result: of `validate`, or its `.calibration`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. Several classes or targets each get their corrected curve alone.
    """
    curve = _part(result, "calibration", Calibration, "used")
    ax = canvas(ax)
    x = np.asarray(curve.predicted)
    labels = getattr(getattr(result, "model", None), "labels", None)
    ax.plot([x.min(), x.max()], [x.min(), x.max()], color="grey", linestyle=":", label="ideal")
    if x.ndim == 1:
        ax.fill_between(x, curve.low, curve.high, color="C0", alpha=0.2, linewidth=0)
        ax.plot(x, curve.apparent, color="C1", linestyle="--", label="apparent")
        ax.plot(x, curve.corrected, color="C0", marker=".", label="corrected")
    for place in range(len(x)) if x.ndim > 1 else ():
        ax.plot(x[place], curve.corrected[place], marker=".", label=f" {labels[place] if labels else place}")
    ax.set(xlabel="predicted", ylabel="observed")
    return legend(ax)


def net_benefit(result: Validation | NetBenefit, *, ax: Axes | None = None) -> Axes:
    """The decision curve: the net benefit of treating by the model, beside treating all and none.

    Args:
        result: of `validate` for two classes, or its `.net_benefit`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. They end soon after the last threshold at which the model does any good.
    """
    curve = _part(result, "net_benefit", NetBenefit, "used")
    ax = canvas(ax)
    x = np.asarray(curve.threshold)
    top = float(np.nanmax([*curve.treat_all, *curve.apparent]))
    ax.plot(x, curve.treat_all, color="grey", label="treat all")
    ax.plot(x, curve.treat_none, color="grey", linestyle=":", label="treat none")
    ax.fill_between(x, curve.low, curve.high, color="C0", alpha=0.2, linewidth=0)
    ax.plot(x, curve.apparent, color="C1", linestyle="--", label="apparent")
    ax.plot(x, curve.corrected, color="C0", label="corrected")
    useful = x[np.asarray(curve.corrected) > 0.02 * top].max(initial=0.1)
    ax.set(
        xlabel="threshold probability",
        ylabel="net benefit",
        xlim=(0, min(1.3 * useful, 1)),
        ylim=(-0.15 * top, 1.1 * top),
    )
    return legend(ax)


def stability(result: Validation | Stability, *, ax: Axes | None = None) -> Axes:
    """Each row's mean absolute gap between the replicates' predictions and the model's, against the model's.

    Args:
        result: of `stability` or of `validate`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. With several classes or targets, the largest of a row's predictions stands for it.
    """
    check(found := _part(result, "stability", Stability, "used"), Stability, "stability", "used")
    prediction = np.asarray(found.prediction)
    mape = np.asarray(found.mape)
    ax = canvas(ax)
    x = prediction.reshape(len(mape), -1).max(axis=1)
    alpha = float(np.clip(300 / len(mape), 0.05, 0.7))
    ax.scatter(x, mape, s=9, alpha=alpha, linewidths=0, rasterized=len(mape) > 5000)
    ax.axhline(mape.mean(), color="grey", linestyle="--", label=f"mean: {mape.mean():.3g}")
    ax.set(
        xlabel="prediction" if prediction.ndim == 1 else "largest prediction", ylabel="mean absolute gap over refits"
    )
    ax.set_ylim(bottom=0)
    return legend(ax)


def _table(result: Validation, ax: Axes) -> None:
    rows, _ = result._text()
    shown = [
        (name, apparent, corrected, f"{low} to {high}", out)
        for name, apparent, _, corrected, low, high, out in rows[1:]
    ]
    widths = np.array(
        [
            max(map(len, column)) + 3
            for column in zip(*shown, ("", "apparent", "corrected", "", "out of bag"), strict=True)
        ]
    )
    headings = ["", "apparent", "corrected", "interval", "out of bag"]
    table = ax.table(
        shown, colLabels=headings, colWidths=widths / widths.sum(), cellLoc="right", edges="open", loc="center"
    )
    table.auto_set_font_size(False)
    table.scale(1, 1.3)
    for (row, column), cell in table.get_celld().items():
        cell.set_text_props(ha="right" if column else "left", fontweight="normal" if row else "bold", **PLAIN)
    ax.set_axis_off()


def validation(result: Validation, *, figure: Any = None) -> Any:
    """One page: the table of measures, and whichever of the calibration, net benefit and stability there are.

    Args:
        result: of `validate`.
        figure: the matplotlib figure to draw on; by default a new one.

    Returns:
        The figure.
    """
    check(result, Validation, "validate", "used")
    panels = [draw for draw in (calibration, net_benefit, stability) if getattr(result, draw.__name__) is not None]
    notes = [textwrap.fill(note, 45 * max(len(panels), 2)) for note in result._notes()]
    table_height = 0.26 * (len(result) + 1)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(
            figsize=(4 * max(len(panels), 2), 4.3 + table_height + 0.4 * len(notes)), layout="constrained"
        )
    grid = figure.add_gridspec(2, len(panels), height_ratios=[table_height, 3.5])
    _table(result, figure.add_subplot(grid[0, :]))
    for place, draw in enumerate(panels):
        draw(result, ax=figure.add_subplot(grid[1, place])).set_title(draw.__name__.replace("_", " ").capitalize())
    figure.suptitle(result._heading, **PLAIN)
    # The first note names the rule of the corrected values. Any others are reasons for distrust.
    figure.supxlabel("\n".join(notes), fontsize="small", color="C3" if len(notes) > 1 else "dimgrey", **PLAIN)
    return figure
