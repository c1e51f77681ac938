"""Results as the user gets them: saying what they measure, and with their warnings given."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrisk._diagnostics import warn_or_raise
from jaxrisk._pytree import Tree, is_traced, replace
from jaxrisk._report import Caption, Report, Results
from jaxrisk.data._schema import Labels, Schema
from jaxrisk.losses._measure import Measure, as_measure
from jaxrisk.losses._scores import ClassScore
from jaxrisk.resampling._problem import Losses, LossFunction

R = TypeVar("R", bound=Report)


def name_of(measure: Measure, key: Any = None) -> str:
    """`key` is its name in a dict of losses."""
    function = getattr(getattr(measure.fn, "func", None), "__name__", "<lambda>")
    return measure._traits.name or (
        str(key) if key is not None else function.strip("_").replace("<lambda>", "own loss")
    )


def _caption(measure: Measure, key: Any, labels: Labels | None, y: Tree) -> Caption:
    name = name_of(measure, key)
    if not isinstance(measure, ClassScore):
        return Caption(name)
    if (
        labels is None and not is_traced(y) and np.ndim(y) == 1 and np.max(y) == 1
    ):  # A user's learner gets numbers as they are.
        labels = 0, 1
    return Caption(name + measure._describe(labels))


def captioned(loss: LossFunction | Losses, results: Sequence[R], schema: Schema, y: Tree) -> list[R]:
    named = loss if isinstance(loss, Mapping) else {None: loss}
    captions = [_caption(as_measure(measure), key, schema.labels, y) for key, measure in named.items()]
    return [replace(result, _caption=caption) for result, caption in zip(results, captions, strict=True)]


def reported(loss: LossFunction | Losses, results: Sequence[R], schema: Schema, y: Tree) -> Any:
    """One result for each measure, in the shape of the user's `loss` argument."""
    results = captioned(loss, results, schema, y)
    warn_or_raise(results, results[0]._checks)
    return Results(zip(loss, results, strict=True)) if isinstance(loss, Mapping) else results[0]
