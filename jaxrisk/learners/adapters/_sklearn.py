"""A worker's task: fitting a scikit-learn estimator to some samples of the user's rows.

This module and those that it imports travel by value and use no other part of the package, so a worker never loads JAX.
"""

import pickle
import traceback
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing, check_array, get_tags

from jaxrisk.learners.adapters._inner_splits import Structure
from jaxrisk.learners.adapters._parts import Refusal, is_a, parts, seed_all, takes_codes
from jaxrisk.learners.adapters._predictions import Wanted, predicted
from jaxrisk.learners.adapters._routing import fitted, unweighted_part

_MOST_COPIES = 20  # For an estimator that takes no weights, whole ones up to this mean are written out.


def _matrix(x: Any) -> Any:
    """A precomputed kernel or distance without its names, of which a sample with copies would have some twice."""
    return x if scipy.sparse.issparse(x) else np.asarray(x)


def to_predict(model: Any, x: Any) -> Any:
    """A copy of all rows, since a step with `copy=False` would write to the user's own."""
    x = _matrix(x) if get_tags(model).input_tags.pairwise and not hasattr(model, "feature_names_in_") else x
    return _safe_indexing(x, np.arange(x.shape[0] if hasattr(x, "shape") else len(x)))


def _counts_and_weights(estimator: Any, product: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """How often each row is written out, and its `sample_weight`. `product` is a plan's count times the weight."""
    counts = np.rint(product / (1 if weight is None else np.where(weight > 0, weight, 1))).astype(int)
    if weight is None or (name := unweighted_part(estimator)) is None:
        return counts, weight
    if (weight % 1).any() or weight.mean() > _MOST_COPIES:
        raise Refusal(
            f"{name} takes no sample_weight, so weight= must be small whole numbers, and the plan must draw rows."
        )
    return counts * weight.astype(int), None


def _model(estimator: Any, x: Any, y: np.ndarray, weight: Any, origin: np.ndarray, structure: Structure | None) -> Any:
    """The fit to the rows of this `origin`, whose targets and weights are given."""
    rows = origin[:, 0]
    if not get_tags(estimator).input_tags.pairwise:
        return fitted(estimator, _safe_indexing(x, rows), y, weight, origin, structure)
    x = _matrix(x)
    if x.shape != (x.shape[0], x.shape[0]):
        raise Refusal(f"A precomputed kernel or distance has a column for each row, but x has shape {x.shape}.")
    model = fitted(estimator, x[np.ix_(rows, rows)], y, weight, origin, structure)
    if np.array_equal(rows, np.arange(x.shape[0])):
        return model
    # New rows come with a column for each of the user's rows, and the model reads those that it trained on.
    columns = FunctionTransformer(_safe_indexing, kw_args={"indices": rows, "axis": 1})
    array = FunctionTransformer(check_array, kw_args={"accept_sparse": "csr"})
    return Pipeline([("array", array), ("columns", columns), ("model", model)])


def fit_each(
    blank: bytes,
    data: tuple[Any, ...],
    asked: tuple[Any, ...],
    plan: tuple[bool, int | None],
    keep: bool,
    is_one_of_many: bool,
    members: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """For each member its `prediction` for all rows and perhaps its `estimator`, or else an `error` or a `refusal`.

    `data` is the user's x, y and weights, `asked` a `Wanted` and `plan` a `Structure`. A member has the `product` of
    counts and weights and a `seed`, and may have a `reweighting` of the rows, `units`, a `shuffle` of targets and
    weights, and its own `features`.
    """
    wanted = Wanted(*asked)
    structure = Structure(*plan)

    def fit_one(
        product: np.ndarray, reweighting: Any, seed: Any, units: Any, shuffle: Any, features: Any
    ) -> dict[str, Any]:
        x, y, weight = data
        x = x if features is None else features.astype(float)
        if shuffle is not None:
            y = y[shuffle[0]]
            weight = None if weight is None else weight[shuffle[1]]
        if reweighting is not None:
            weight = reweighting.astype(float) * (1 if weight is None else weight)
        estimator = pickle.loads(blank)
        seed_all(estimator, int(seed))
        for part in parts(estimator):
            if is_one_of_many and is_a(part, "LGBMModel") and part.n_jobs is None:  # It ignores the limit on threads.
                part.n_jobs = 1
        counts, weight = _counts_and_weights(estimator, product, weight)
        rows = np.repeat(np.arange(len(y)), counts)
        origin = np.c_[rows, rows if units is None else units[rows]]
        classes = None
        targets = y[rows]
        if wanted.labels is not None and takes_codes(estimator):
            classes, targets = np.unique(targets, return_inverse=True)
            classes = None if np.array_equal(classes, range(len(classes))) else classes
        has_structure = counts.max() > 1 or structure.has_groups or structure.gap is not None
        weight = None if weight is None else weight[rows]
        model = _model(estimator, x, targets, weight, origin, structure if has_structure else None)
        scores = predicted(model, to_predict(model, x), wanted, classes)
        prediction = scores.reshape(y.shape) if wanted.labels is None else scores
        return {"prediction": prediction, "estimator": model if keep else None, "classes": classes}

    results: list[dict[str, Any]] = []
    for member in members:
        try:
            results.append(fit_one(**member))
        except Refusal as refusal:
            return [{"refusal": str(refusal)}] * len(members)
        except Exception as error:
            error.add_note("".join(["In the estimator:\n", *traceback.format_tb(error.__traceback__)[1:]]).rstrip())
            results.append({"error": error})
    return results
