"""The course of training."""

from typing import Any

import numpy as np

from jaxrisk.plot._canvas import Axes, canvas, legend

_MOST_LINES = 30


def training(result: Any, *, ax: Axes | None = None) -> Axes:
    """The training and the validation loss after each epoch, of a learner with `history=True`.

    Args:
        result: of `cross_validate` or `bootstrap_risk`, or its `.replicates.info`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. Up to 30 replicates get thin lines, dotted after their best epoch. The thick ones are the medians
        of all, for as long as half of them train; one that has stopped counts with its last value.
    """
    info = getattr(getattr(result, "replicates", None), "info", result)
    if not isinstance(info, dict) or np.ndim(info.get("train_loss", 0)) != 2:
        raise ValueError(
            "This picture takes the result of resampling one learner that has history=True. After select, "
            "cross-validate its .learner."
        )
    ran = np.asarray(info["epochs"]) > 0
    ax = canvas(ax)
    best = np.asarray(info.get("best_epoch", info["epochs"]))[ran][:_MOST_LINES]
    for name, label, color in (("train_loss", "training", "C0"), ("validation_loss", "validation", "C1")):
        curves = np.asarray(info[name])[ran]
        if not (known := np.isfinite(curves)).any():
            continue
        epochs = np.arange(1, curves.shape[1] + 1)
        common = known.mean(axis=0) >= 0.5
        for curve, last in zip(curves, best, strict=False):
            for part, style in ((epochs <= last, "-"), (epochs >= last, ":")):
                ax.plot(epochs[part], curve[part], color=color, linestyle=style, linewidth=0.8, alpha=0.5)
        held = np.take_along_axis(curves, np.maximum.accumulate(known * (epochs - 1), axis=1), axis=1)
        ax.plot(epochs[common], np.nanmedian(held[:, common], axis=0), color=color, linewidth=2.5, label=label)
    if "best_epoch" in info:
        lowest = np.asarray(info["validation_loss"])[ran][np.arange(len(best)), best - 1]
        ax.plot(best[best > 0], lowest[best > 0], "o", color="black", markersize=4, label="best epoch")
    ax.set(xlabel="epoch", ylabel="loss", yscale="log" if np.all(~(np.asarray(info["train_loss"]) <= 0)) else "linear")
    ax.locator_params(axis="x", integer=True)
    return legend(ax)
