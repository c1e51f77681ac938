"""Who trains and who tests."""

import numpy as np

from jaxrisk.plans import Split
from jaxrisk.plot._canvas import Axes, canvas, legend

# Told apart by lightness too, so that they survive colour blindness and grey print.
_KINDS = {
    "unused": "#eeeeee",
    "train": "#9ecae1",
    "train twice": "#3182bd",
    "train 3+ times": "#08306b",
    "test": "#f28e2b",
    "train and test": "#b2182b",
}


def splits(split: Split, *, ax: Axes | None = None) -> Axes:
    """Who trains and who tests: one line for each replicate, and one cell for each row.

    Args:
        split: what `plan.splits(key, n)` gives.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    >>> import jax
    >>> from matplotlib.figure import Figure
    >>> from jaxrisk import plans
    >>> splits(plans.TimeSeries(3).splits(jax.random.key(0), 20), ax=Figure().subplots()).get_ylabel()
    'replicate'
    """
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    if not isinstance(split, Split) or np.ndim(split.train) not in (1, 2):
        raise ValueError(f"This picture takes what plan.splits(key, n) returns, but got a {type(split).__name__}.")
    train, test = (np.atleast_2d(part) for part in split)
    kinds = np.where(test > 0, 4 + (train > 0), np.minimum(np.ceil(train), 3)).astype(int)
    ax = canvas(ax)
    ax.imshow(to_rgba_array(list(_KINDS.values()))[kinds], aspect="auto", interpolation="nearest")
    if len(kinds) <= 30:
        ax.hlines(np.arange(1, len(kinds)) - 0.5, -0.5, kinds.shape[1] - 0.5, color="white", linewidth=2)
    ax.set(xlabel="row", ylabel="replicate")
    ax.locator_params(integer=True, min_n_ticks=1)
    handles = [Patch(color=colour, label=name) for k, (name, colour) in enumerate(_KINDS.items()) if k in kinds]
    return legend(ax, handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
