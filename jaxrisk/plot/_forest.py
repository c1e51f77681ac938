"""One measure in each subgroup."""

from typing import Any

import numpy as np

from jaxrisk._pytree import is_traced
from jaxrisk.estimators._subgroups import Estimate, Subgroups, counts_of, estimates_of
from jaxrisk.plot._canvas import PLAIN, Axes, canvas
from jaxrisk.plot._words import in_words, size_of


def _line(result: Any, measure: Any) -> Estimate:
    lines = estimates_of(result)
    names = list(result.keys()) if hasattr(result, "keys") else [lines[0].measure.partition(" (")[0]]
    if measure is not None and measure not in names:
        raise ValueError(f"There is no measure {measure!r}, but {', '.join(map(repr, names))}.")
    line = lines[0 if measure is None else names.index(measure)]
    if is_traced(line[1:]) or np.ndim(line.estimate):
        raise ValueError("A forest plot shows one number for each subgroup, outside jit and vmap.")
    return line


def forest(result: Any, measure: Any = None, *, ax: Axes | None = None) -> Axes:
    """A measure with its interval in each subgroup, and on all rows below them.

    Args:
        result: of `validate`, `validate_external` or `cross_validate`, with `by=`.
        measure: its name; by default the first.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes. A square's area follows the subgroup's rows.
    """
    levels = result if isinstance(result, Subgroups) else getattr(result, "by", None)
    if not isinstance(levels, Subgroups):
        raise ValueError("This picture takes a result of validate, validate_external or cross_validate with by=.")
    shown = [*levels.items(), *[("All", result)] * (levels is not result)]
    lines = [_line(each, measure) for _, each in shown]
    counts = [counts_of(each) for _, each in shown]
    is_new = ax is None
    ax = canvas(ax)
    if is_new:
        ax.figure.set_size_inches(8, 1 + 0.32 * len(shown))  # type: ignore[union-attr]
    largest = max(int(rows) for rows, _ in counts[: len(levels)])
    for place, ((_, value, low, high), (rows, _)) in enumerate(zip(lines, counts, strict=True)):
        ax.hlines(place, low, high, color="black", linewidth=1.2)
        if place < len(levels):
            ax.scatter(value, place, s=12 + 80 * int(rows) / largest, marker="s", color="C0", zorder=3)
        else:
            ax.scatter(value, place, s=70, marker="D", color="black", zorder=3)
            ax.axvline(float(value), color="grey", linestyle=":", zorder=0)
    names = [f"{level}  ({size_of(*count)})" for (level, _), count in zip(shown, counts, strict=True)]
    ax.set_yticks(range(len(shown)), names, **PLAIN)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    values = ax.secondary_yaxis("right")
    values.set_yticks(range(len(shown)), list(map(_as_text, lines)))
    for axes in (ax, values):
        axes.tick_params(axis="y", length=0)
    has_intervals = any(np.isfinite(line.low) for line in lines)
    level = 100 * float(getattr(shown[0][1], "level", 0.95))
    ax.set_xlabel(in_words(lines[0].measure) + f", with {level:.4g}% intervals" * has_intervals, **PLAIN)
    return ax


def _as_text(line: Estimate) -> str:
    if np.isnan(line.estimate):
        return "too few to tell"
    size = np.nanmax(np.abs(line[1:]))
    form = "z.3f" if 0.01 <= size < 10 else "#.3g"
    return f"{line.estimate:{form}}" + f"  ({line.low:{form}} to {line.high:{form}})" * bool(np.isfinite(line.low))
