"""Class labels, groups and strata as integer codes.

They are coded on the host, because JAX holds no strings and would wrap 64-bit ids.
"""

from collections.abc import Hashable, Sequence, Set
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data import _text
from jaxrisk.data._arrays import host_array, is_array_like, is_text, place, single_column
from jaxrisk.data._frames import declared_order, is_categorical
from jaxrisk.data._schema import Labels, Schema, read

Classes = int | Sequence[Hashable]  # Their number, or their labels.
Ids = Any  # Groups or strata: one id of any type for each row, in a list, an array or a series. Or None.

_MOST_CLASSES = 10_000
_FEW_CLASSES = 100  # A greater count needs as many rows, unless the labels are named.


class Target(NamedTuple):
    """What a learner takes, and what it predicts."""

    classes: int | None = None  # Set by built-in classifiers.
    labels: Labels | None = None  # Their labels, if the user named them.
    own: bool = False  # A user's code sees `y`, so numbers must reach it unchanged.
    margins: bool = False  # The scores are not logits.
    neighbours: int = 0  # It takes rows until their weights sum to this, so the scale of the weights matters.
    picks_columns: bool = False  # It reads columns by number, and would not notice that `x` has others.
    reads_columns: bool = False  # It may take text or missing values, so the boundary describes them and lets it judge.
    bins_all_rows: bool = False  # Nothing reads it. Pickles of version 2 give these fields by their places.
    hosted: bool = False  # A scikit-learn estimator is part of it.
    reads_rows: bool = False  # That takes the user's own rows.
    reads_arrays: bool = True  # Some part takes `x` as arrays.
    counts_classes: bool = False  # It is a classifier with as many classes as `y` has.
    outcome: Literal["", "counts", "positive", "survival", "ordered"] = (
        ""  # What `y` must hold, if not just any numbers.
    )
    logits: bool = False  # A user's network trains on a loss that takes logits.
    efron: bool = False  # It treats tied events so.

    @property
    def classifies(self) -> bool:
        """As far as is known: a user's code does not say."""
        return self.classes is not None or self.counts_classes

    @staticmethod
    def of(classes: Any) -> "Target":
        """From a built-in learner's `classes` argument: None, a count or the labels."""
        if classes is None:
            return Target()
        labels = _named(classes) if isinstance(classes, Set) or np.ndim(classes) > 0 else None
        is_count = labels is None and not is_traced(classes) and np.asarray(classes).dtype.kind in "iu"
        count = int(classes) if is_count else len(labels) if labels and len(labels) == len(classes) else 0
        if count < 2:
            raise ValueError(f"classes must be a count of 2 or more, or a tuple of distinct labels: got {classes!r}.")
        if count > _MOST_CLASSES:
            raise ValueError(f"A built-in learner takes up to {_MOST_CLASSES:,} classes, but classes has {count:,}.")
        return Target(count, labels)

    @staticmethod
    def of_classifier(classes: Any) -> "Target":
        """For a learner that cannot regress."""
        if classes is None:
            raise ValueError("classes must be a count of 2 or more, or a tuple of distinct labels: got None.")
        return Target.of(classes)

    @staticmethod
    def common(targets: list["Target"]) -> "Target":
        """The target of several learners that see the same `y`."""
        counts = {t.classes for t in targets if not (t.own or t.counts_classes) or t.classes}
        labels = {t.labels for t in targets} - {None}
        if None in counts and any(t.counts_classes for t in targets):
            raise ValueError("Some candidates classify and others regress. A built-in learner may need classes=.")
        if len(counts) > 1 or len(labels) > 1:
            found = sorted(map(str, labels if len(labels) > 1 else counts))
            raise ValueError(f"The candidates disagree on classes: {' and '.join(found)}. Give all the same.")
        traits = map(max, zip(*(t[2:] for t in targets), strict=True))
        return Target(next(iter(counts), None), next(iter(labels), None), *traits)


def _distinct(array: np.ndarray, name: str) -> tuple[Labels, np.ndarray]:
    try:
        values, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} mixes text with other values. Use one type throughout.") from error
    return tuple(values.tolist()), codes.astype(np.int32)


def _named(classes: Any) -> Labels:
    """Text in a tuple or a list was written in an order. That of an array, such as `y.unique()`, may be an accident."""
    array = host_array(list(classes) if isinstance(classes, Set) else classes, "classes", exact=True)
    labels, codes = _distinct(array, "classes")
    if declared := declared_order(classes):
        return tuple(label for label in declared if label in labels)
    is_written = isinstance(classes, tuple | list) and all(isinstance(label, str) for label in labels)
    return tuple(dict.fromkeys(labels[code] for code in codes.ravel())) if is_written else labels


def _one_for_each_row(value: Any, name: str) -> Any:
    array = single_column(jnp.asarray(value) if is_traced(value) else host_array(value, name, exact=True))
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(f"{name} must be one label for each row, but has shape {array.shape}.")
    return array


def _levels(array: np.ndarray, name: str, categorical: bool) -> tuple[Labels, np.ndarray]:
    """As `_distinct`, with one spelling for each text."""
    levels, codes = _distinct(array, name)
    if not isinstance(levels[0], str):
        return levels, codes
    counts = dict(zip(levels, np.bincount(codes).tolist(), strict=True))
    usual = np.array(list(_text.usual_spellings(counts, categorical).values()), object)
    levels, merged = _distinct(usual, name)
    if not categorical:
        _text.check_spellings(levels, name)
        if not levels[0].strip():
            raise ValueError(f"{place(name, merged[codes] == 0)} is blank. Drop that row or fill it in.")
    return levels, merged[codes]


def identifiers(value: Any, name: str) -> Any:
    """Groups or strata as integers that are equal where the ids are."""
    if value is None:
        return None
    array = _one_for_each_row(value, name)
    if is_traced(array):
        return array
    if array.dtype.kind == "f" and np.abs(array).max() > 2.0 ** (np.finfo(array.dtype).nmant + 1) and name == "groups":
        raise ValueError(
            f"groups holds {array.dtype} ids too large for that type to tell neighbours apart, so some may have merged "
            "already. Read them as integers or text."
        )
    return _levels(array, name, is_categorical(value))[1]


def levels_of(value: Any, name: str) -> tuple[Labels, np.ndarray]:
    """The levels that a concrete column holds, in their declared order or else sorted, and each row's code."""
    levels, codes = _levels(_one_for_each_row(value, name), name, is_categorical(value))
    rank = {level: place for place, level in enumerate(declared_order(value) or ())}
    order = np.argsort([rank.get(level, len(rank)) for level in levels], stable=True)
    return tuple(levels[place] for place in order), np.argsort(order)[codes]


def _in_declared_order(found: Labels, declared: Labels, target: Target) -> Labels:
    """The labels of a `y` whose type has an order. A level without rows keeps its code, if the learner has room."""
    if target.labels is None:
        keeps_all = len(declared) == target.classes or not target.classifies
        return tuple(label for label in declared if keeps_all or label in found)
    if not set(target.labels) <= set(declared):
        return target.labels
    labels = tuple(label for label in declared if label in target.labels)
    if target.labels not in (labels, tuple(sorted(labels))):
        raise ValueError(
            f"classes has the order {target.labels}, but the type of y declares {labels}. Make them agree."
        )
    return labels


def _labels_to_fit(found: Labels, y: Any, rows: int, target: Target) -> Labels:
    """Those that the codes will stand for, given the sorted ones that `y` holds."""
    count = target.classes
    if target.labels is None:
        has_fractions = target.counts_classes and any(isinstance(label, float) and label % 1 for label in found)
        if target.classifies and (len(found) < 2 or has_fractions):
            raise ValueError(f"A classifier needs two or more labels, and no fractions, but y holds {listed(found)}.")
        if count is not None and len(found) > count:
            raise ValueError(
                f"y has {len(found)} labels ({listed(found)}) but the learner has classes={count}. "
                f"Pass classes={len(found)}, or use a regression learner if y is a quantity."
            )
        if count is not None and count > max(rows, _FEW_CLASSES):
            raise ValueError(f"The learner has classes={count:,}, but y has {len(found):,} labels in {rows:,} rows.")
    if declared := declared_order(y):
        return _in_declared_order(found, declared, target)
    if target.outcome == "ordered" and target.labels is None and isinstance(found[0], str):
        raise ValueError(
            f"y holds text ({listed(found)}) with no order. Name the labels from the lowest to the highest, as "
            "classes=(...), or give y an ordered categorical type."
        )
    if target.labels is None and count is not None and set(found) <= set(range(count)):
        return (False, True) if isinstance(found[0], bool) else tuple(range(count))
    return target.labels or found


def _code(y: Any, array: np.ndarray, target: Target, is_fitted: bool) -> tuple[np.ndarray, Labels]:
    categorical = is_categorical(y)
    found, codes = _levels(array, "y", categorical)
    labels = target.labels if is_fitted and target.labels else _labels_to_fit(found, y, len(array), target)
    code_of = {_text.normal_form(label, categorical): code for code, label in enumerate(labels)}
    codes = np.array([code_of.get(_text.normal_form(label, categorical), -1) for label in found], np.int32)[codes]
    if (codes < 0).any():
        raise ValueError(
            f"{place('y', codes < 0)} is {array[codes < 0].tolist()[0]!r}, which is not among the labels "
            f"{labels}. Code y as it was for the fit, or name all labels in classes= when you fit."
        )
    if target.own and not is_text(array) and (codes != array).any():
        raise ValueError(
            f"With built-in and your own classifiers together, y must hold 0..{len(labels) - 1}, "
            f"but it holds {found}. Recode it first."
        )
    return codes, labels


def labels_in(y: Any) -> Labels:
    """Those that a concrete `y` holds, sorted."""
    return _levels(_one_for_each_row(y, "y"), "y", is_categorical(y))[0]


def is_text_column(y: Any) -> bool:
    return is_array_like(y) and not is_traced(y) and is_text(host_array(y, "y"))


def check_outcome(y: Tree, outcome: str) -> None:
    if not outcome or is_traced(y):
        return
    if not isinstance(y, np.ndarray):
        raise ValueError("A built-in learner takes y as one array or frame. For cox, its columns are time and event.")
    if outcome != "survival":
        bad, allowed = (y < 0, "0 or more") if outcome == "counts" else (y <= 0, "positive")
        if bad.any():
            raise ValueError(f"{place('y', bad)} is {y[bad][0]:g}, but it must be {allowed}.")
        return
    if y.shape[1:] != (2,):
        raise ValueError(f"y must have two columns, time and event (1, or 0 if censored), but it has shape {y.shape}.")
    if (bad := (y != 0) & (y != 1))[:, 1].any():
        advice = "Recode it." if bad[:, 0].any() else "Swap the columns."
        raise ValueError(
            f"y[{bad[:, 1].argmax()}, 1] is {y[bad[:, 1], 1][0]:g}, but the second column of y is the event: "
            f"1, or 0 if censored. {advice}"
        )
    if not y[:, 1].any():
        raise ValueError("y has no event: its second column is 0 in every row.")


def targets(y: Any, target: Target, fitted: Schema | None = None) -> tuple[Tree, Schema]:
    """`y` as the learner takes it, with the labels that its codes stand for or the names of its columns.

    For a `fitted` model, the target's labels are final.
    """
    old = fitted and fitted.y
    if target.classifies or (target.own and old is None and is_text_column(y)):
        array = _one_for_each_row(y, "y")
        if not is_traced(array):
            codes, labels = _code(y, array, target, fitted is not None)
            return codes, Schema(labels)
        # A fraction is no label, and must not round to one.
        codes = array.astype(jnp.int32)
        return jnp.where(array == codes.astype(array.dtype), codes, -1), Schema(target.labels)
    y, header = read(y, "y", None, target.own, old, target.hosted)
    y = jax.tree.map(single_column, y)
    if getattr(y, "dtype", None) == np.bool_:  # A lone array of booleans holds labels, which losses compute with.
        y = y.astype(np.int32)
    check_outcome(y, target.outcome)
    return y, Schema(y=header if header and sum(header.widths) > 1 else None)
