"""An estimator's own splits of its training rows, made so that they keep copies, groups and time order.

Each training row comes with its origin: the user's row that it is a copy of, and its unit. That is its period if the
plan follows time, else its group if the plan has groups, and else the row again. No split parts a unit.
"""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection as splitters
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.multiclass import type_of_target

from jaxrisk.learners.adapters._parts import Refusal, is_a, settings, takes_argument

Splits = list[tuple[np.ndarray, np.ndarray]]

SWITCHES = {"cv", "early_stopping", "n_iter_no_change", "probability"}  # The parameters that turn inner splits on.
_AUTO_STOPPING_ROWS = 10_000  # Above this, `early_stopping="auto"` is on.
_MOST_FORWARD_FOLDS = 10


class Structure(NamedTuple):
    """What the rows have beyond copies."""

    has_groups: bool
    gap: int | None  # If they are in time order: the units to leave between training and testing.

    def __str__(self) -> str:
        if self.gap is not None:
            return "the plan's order in time"
        return "the plan's groups together" if self.has_groups else "the copies of a row together"


class Inputs(NamedTuple):
    """For one fit: its data, the parameters that are changed meanwhile, and further arguments."""

    x: Any
    y: Any
    weight: Any
    changes: dict[str, Any]
    arguments: dict[str, Any]


def _has_cv(part: Any) -> bool:
    own = settings(part)
    if "cv" not in own or isinstance(own["cv"], str) or is_a(own.get("estimator"), "FrozenEstimator"):
        return False  # What is "prefit" or frozen is not fitted to any split.
    if isinstance(own["cv"], float):
        return is_a(part, "TunedThresholdClassifierCV")
    return own["cv"] is not None or not is_a(part, "ClassifierChain", "RegressorChain")


def _stops_early(part: Any, rows: int) -> bool:
    own = settings(part)
    stops = own.get("early_stopping", own.get("n_iter_no_change") is not None)
    return own.get("validation_fraction") is not None and (rows > _AUTO_STOPPING_ROWS if stops == "auto" else stops)


def splits_rows(part: Any, rows: int) -> bool:
    """Whether it holds out some of its `rows` training rows to tune, calibrate or stop on."""
    calibrates = is_a(part, "BaseSVC") and settings(part).get("probability") in (True, 1)
    return calibrates or _has_cv(part) or _stops_early(part, rows)


def _refusal(part: Any, structure: Structure, how: str, remedy: str) -> Refusal:
    return Refusal(f"{type(part).__name__} {how}, and so cannot keep {structure}. {remedy}")


def _splitter(part: Any, y: Any) -> Any:
    """The one that it would use by itself."""
    cv = part.cv
    if isinstance(cv, float):
        return splitters.StratifiedShuffleSplit(1, test_size=cv, random_state=part.random_state)
    if is_a(part, "TargetEncoder") and isinstance(cv, Integral):
        of_classes = part.target_type != "continuous" and type_of_target(y) in ("binary", "multiclass")
        seed = getattr(part, "random_state", None)
        kind = splitters.StratifiedKFold if of_classes else splitters.KFold
        if getattr(part, "shuffle", True):
            return kind(cv, shuffle=True, random_state=seed if isinstance(seed, Integral) else None)
        return kind(cv)
    inner = settings(part).get("estimator")
    return splitters.check_cv(cv, y, classifier=is_classifier(part) or (inner is not None and is_classifier(inner)))


def _takes_groups(splitter: Any) -> bool:
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def _of_units(splitter: Any, x: Any, y: Any, first: np.ndarray) -> Splits:
    """Its splits of the units, each of which is represented by its `first` row."""
    x = _safe_indexing(x, first)
    y = None if y is None else _safe_indexing(y, first)
    may_need_groups = _takes_groups(splitter) or not hasattr(splitter, "get_metadata_routing")
    return list(splitter.split(x, y, np.arange(len(first)) if may_need_groups else None))


def _forward(splitter: Any, x: Any, y: Any, first: np.ndarray, gap: int) -> Splits:
    """Splits of the periods that train on the past: the splitter's own if they do, or else as many that do."""
    periods = np.arange(len(first))
    if isinstance(splitter, splitters.KFold | splitters.StratifiedKFold):
        splits = []
        count = splitter.n_splits
    else:
        splits = _of_units(splitter, x, y, first)
        count = len(splits)
    if not splits or any(train.max() > test.min() for train, test in splits):
        if count == 1:
            start = len(periods) - len(splits[0][1])
            splits = [(periods[:start], periods[start:])]
        else:
            splits = list(splitters.TimeSeriesSplit(min(count, _MOST_FORWARD_FOLDS, len(periods) - 1)).split(periods))
    splits = [(train[train < test.min() - gap], test) for train, test in splits]
    if not any(len(train) for train, _ in splits):
        raise ValueError(f"A gap of {gap} leaves none of {len(periods)} rows or periods to train on in an inner split.")
    return [(train, test) for train, test in splits if len(train)]


def _kept(splitter: Any, x: Any, y: Any, units: np.ndarray, structure: Structure) -> Splits:
    """Splits of the rows that are as like the splitter's own as the structure allows."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    by_groups = {splitters.KFold: splitters.GroupKFold, splitters.StratifiedKFold: splitters.StratifiedGroupKFold}
    if structure.gap is not None:
        splits = _forward(splitter, x, y, first, structure.gap)
    elif structure.has_groups and _takes_groups(splitter):
        return list(splitter.split(x, y, units))
    elif structure.has_groups and type(splitter) in by_groups:
        folds = min(splitter.n_splits, len(first))
        grouped = by_groups[type(splitter)](folds, shuffle=splitter.shuffle, random_state=splitter.random_state)
        return [(train, test) for train, test in grouped.split(x, y, units) if len(test)]
    elif structure.has_groups and isinstance(splitter, splitters.StratifiedShuffleSplit):  # A group has no one class.
        names = "n_splits", "test_size", "train_size", "random_state"
        splits = _of_units(splitters.ShuffleSplit(**{name: getattr(splitter, name) for name in names}), x, y, first)
    else:
        splits = _of_units(splitter, x, y, first)
    return [(np.flatnonzero(np.isin(unit, train)), np.flatnonzero(np.isin(unit, test))) for train, test in splits]


def _predicts_every_row(part: Any) -> bool:
    """Whether it needs each row in one test set, as `cross_val_predict` does."""
    names = "StackingClassifier", "StackingRegressor", "TargetEncoder", "ClassifierChain", "RegressorChain"
    return is_a(part, *names) or (is_a(part, "CalibratedClassifierCV") and part.ensemble is False)


def _with_splits(part: Any, inputs: Inputs, units: np.ndarray, structure: Structure) -> Inputs:
    """For a part with a `cv`, which is given the splits as a list."""
    is_listed = not (part.cv is None or isinstance(part.cv, Real) or hasattr(part.cv, "split"))
    if is_listed or isinstance(part.cv, splitters.PredefinedSplit):
        raise _refusal(part, structure, "has a cv that lists rows by position", "Give it a number or a splitter.")
    if structure.gap is not None and _predicts_every_row(part):
        remedy = {
            "TargetEncoder": "Use OneHotEncoder, or learners.one_hot().",
            "CalibratedClassifierCV": "Pass ensemble=True.",
        }.get(type(part).__name__, "Use jaxrisk.averaged, which does.")
        raise _refusal(part, structure, "predicts even its earliest rows from the others", remedy)
    if is_a(part, "TargetEncoder") and not takes_argument(part.fit_transform, "params"):
        raise _refusal(part, structure, "takes no splits before scikit-learn 1.9", "Upgrade scikit-learn.")
    splitter = _splitter(part, inputs.y)
    if _takes_groups(splitter) and not structure.has_groups:
        raise Refusal(f"The cv of {type(part).__name__} needs groups, but the plan has none. Give the plan groups=.")
    changes: dict[str, Any] = {"cv": _kept(splitter, inputs.x, inputs.y, units, structure)}
    if is_a(part, "RidgeCV") and part.cv is None and part.scoring is None:  # As in its leave-one-out.
        changes["scoring"] = "neg_mean_squared_error"
    return inputs._replace(changes=changes)


def _with_validation_rows(part: Any, inputs: Inputs, units: np.ndarray, structure: Structure) -> Inputs:
    """For a part that stops early on rows that it can be given, as `HistGradientBoostingClassifier` does."""
    x, y, weight = inputs[:3]
    share = part.validation_fraction / (len(units) if isinstance(part.validation_fraction, Integral) else 1)
    is_stratified = is_classifier(part) and structure.gap is None
    kind = splitters.StratifiedShuffleSplit if is_stratified else splitters.ShuffleSplit
    ((train, test),) = _kept(kind(1, test_size=share, random_state=part.random_state), x, y, units, structure)
    class_weight = compute_sample_weight(getattr(part, "class_weight", None), y)  # It weighs its training rows alone.
    arguments = {
        "X_val": _safe_indexing(x, test),
        "y_val": _safe_indexing(y, test),
        "sample_weight_val": (class_weight if weight is None else class_weight * weight)[test],
    }
    weight = None if weight is None else weight[train]
    return Inputs(_safe_indexing(x, train), _safe_indexing(y, train), weight, {"early_stopping": True}, arguments)


def _with_counts(part: Any, inputs: Inputs, rows: np.ndarray, structure: Structure) -> Inputs:
    """For a part whose splits cannot be set. It gets each row once, with the weight of all its copies."""
    stops = _stops_early(part, len(rows))
    can_count = takes_argument(part.fit, "sample_weight") and not get_tags(part).input_tags.pairwise
    if structure.has_groups or structure.gap is not None or not can_count:
        remedy = (
            "Turn its early stopping off, and choose the number of rounds in a search."
            if stops
            else "Leave out probability=True, and put it in a CalibratedClassifierCV."
        )
        raise _refusal(part, structure, "holds out rows at random", remedy)
    _, first, row = np.unique(rows, return_index=True, return_inverse=True)
    changes = {"early_stopping": True} if stops and "early_stopping" in settings(part) else {}
    x = _safe_indexing(inputs.x, first)
    return Inputs(x, _safe_indexing(inputs.y, first), np.bincount(row, inputs.weight).astype(float), changes, {})


def without_leaks(part: Any, inputs: Inputs, origin: np.ndarray, structure: Structure) -> Inputs:
    """The inputs with which a part that `splits_rows` keeps to the structure."""
    rows, units = origin.T
    has_copies_only = not structure.has_groups and structure.gap is None
    if is_a(part, "RidgeCV", "RidgeClassifierCV") and part.cv is None and has_copies_only:
        return _with_counts(part, inputs, rows, structure)  # Its leave-one-out then leaves out all copies at once.
    if _has_cv(part):
        return _with_splits(part, inputs, units, structure)
    if takes_argument(part.fit, "X_val"):
        return _with_validation_rows(part, inputs, units, structure)
    return _with_counts(part, inputs, rows, structure)
