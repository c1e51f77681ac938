"""What all pictures have in common."""

from typing import Any

import numpy as np

from jaxrisk._pytree import is_traced
from jaxrisk._report import Report

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("jaxrisk.plot needs matplotlib. Install it with: pip install matplotlib") from error

# A user's name may hold $ or _, which matplotlib would otherwise typeset, or fail to.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def canvas(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Only here: who brings an Axes may not want pyplot's global state.

    return pyplot.subplots(layout="constrained")[1]


def check(result: Any, kind: Any, source: str, count: str) -> None:
    """Refuse all but one concrete result. Its field `count` is a single number unless results are stacked."""
    if not isinstance(result, kind):
        raise ValueError(f"This picture takes the result of {source}, but got a {type(result).__name__}.")
    if is_traced(result) or np.ndim(getattr(result, count)):
        raise ValueError("A picture shows one result, outside jit and vmap. Index a stack of them with jax.tree.map.")


def measured(*results: Any) -> str:
    """The label of an axis that shows these results or bare numbers."""
    captions = [result._caption.text for result in results if isinstance(result, Report)]
    return "; ".join(dict.fromkeys(filter(None, captions))) or "risk"


def legend(ax: Axes, **options: Any) -> Axes:
    for text in ax.legend(**options).get_texts():
        text.set(**PLAIN)
    return ax
