"""Predictions as other programs give them, lined up with `y` and in the form that one measure takes."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._pytree import Tree, is_traced, row_count
from jaxrisk.data._arrays import as_array, float_type, host_array, is_array_like, is_text, rows_of, single_column
from jaxrisk.data._frames import Table, declared_order, is_categorical, unframed
from jaxrisk.data._labels import Target, labels_in, targets
from jaxrisk.data._schema import Labels, Schema
from jaxrisk.data._text import check_spellings
from jaxrisk.estimators._kinds import Kind, as_logits, finite_logits
from jaxrisk.losses._measure import Measure

_NAME_THEM = "Name each column by its label, as in pandas.DataFrame(prediction, columns=model.classes_)"


class Reading(NamedTuple):
    """What one measure is computed from."""

    measure: Measure
    predictions: list[Tree]
    y: Tree
    schema: Schema


def _values(value: Any, name: str) -> Any:
    """An array or a frame as one array, with all its digits and before any check."""
    if is_traced(value):
        return single_column(jnp.asarray(value))
    table = Table.of(value)
    floats = table.floats() if isinstance(table, Table) else None
    array = as_array(unframed(table), name, exact=False) if floats is None else floats
    return single_column(host_array(array, name) if array.dtype == object else array)


def _row_shape(value: Tree, name: str) -> tuple[int, ...] | None:
    """None for a tree of arrays."""
    if isinstance(table := Table.of(value), Table) and len(table.names) > 1:
        return (len(table.names),)
    return _values(value, name).shape[1:] if is_array_like(value) else None


def _names(prediction: Tree) -> tuple[Hashable, ...] | None:
    """Of its columns, unless they are only the numbers that pandas or Polars give to those of an array."""
    if not isinstance(table := Table.of(prediction), Table):
        name = getattr(prediction, "name", None)
        return (name,) if isinstance(name, str) else None
    is_numbered = table.is_numbered or table.names == tuple(f"column_{j}" for j in range(len(table.names)))
    return None if is_numbered else table.names


def _column_of(label: Any, names: tuple[Hashable, ...]) -> int | None:
    """The one that is named by the label, or else the one that mentions it, as "p_yes" and "p1" do."""
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    before = r"(?<![\d-])(?<!\d\.)" if text[:1].isdigit() else r"(?<![^\W_])"
    mention = re.compile(rf"{before}{re.escape(text)}(\.0)?(?![^\W_]|\.\d)", re.IGNORECASE)
    for matches in (lambda name: name in (label, text), lambda name: mention.search(str(name))):
        if len(found := [place for place, name in enumerate(names) if matches(name)]) == 1:
            return found[0]
    return None


def column_labels(prediction: Tree, name: str, found: Labels) -> Labels | None:
    """The label of each named column. One whose class `y` lacks keeps its name."""
    if (names := _names(prediction)) is None:
        return None
    labels = {_column_of(label, names): label for label in found}
    if None in labels or len(labels) < len(found):
        raise ValueError(
            f"The columns of {name} are {listed(names)}, which do not say which is for which of the labels "
            f"{listed(found)}. {_NAME_THEM}, or pass an array with the columns in the labels' order."
        )
    return tuple(labels.get(place, own) for place, own in enumerate(names))


def _labels(prediction: Tree, y: Any, classes: int) -> Labels:
    """In the order of their codes."""
    if is_traced(y):
        return tuple(range(classes))
    found = labels_in(y)
    declared = declared_order(y)
    if len(found) > classes:
        raise ValueError(f"prediction is for {classes} classes, but y has {len(found)} labels: {listed(found)}.")
    if declared and classes in (len(declared), len(found)):
        return tuple(label for label in declared if len(declared) == classes or label in found)
    if len(found) == classes:
        return found
    if len(_names(prediction) or ()) == classes:
        labels = column_labels(prediction, "prediction", found) or ()
        return tuple(sorted(labels, key=str if len(set(map(type, labels))) > 1 else None))  # type: ignore[arg-type]
    if set(found) <= set(range(classes)):
        return tuple(range(classes))
    raise ValueError(
        f"prediction is for {classes} classes, but y holds only {listed(found)}, so it is unclear which is which. "
        f"{_NAME_THEM}."
    )


def _check_second_class(prediction: Tree, name: str, measure: Measure, labels: Labels) -> None:
    """One number for each row is for the second class. Refuse it if anything says that it is for the first."""
    names = _names(prediction) or ()
    is_named = isinstance(labels[0], str) and _column_of(labels[0], names) == 0 and _column_of(labels[1], names) is None
    if is_named or getattr(measure, "_column", None) == 0:
        raise ValueError(
            f"{name} has one column, which could be for {labels[0]!r} or for {labels[1]!r}. Pass both, in a frame "
            "whose columns are named by those labels."
        )


def _check_declared_order(scores: Any, codes: Any, name: str, labels: Labels) -> None:
    """scikit-learn sorts its classes whatever their type declares. Refuse unnamed columns that fit only that order."""
    if is_traced((scores, codes)) or scores.ndim > 2:
        return
    sorted_place = np.argsort(np.argsort(labels))
    matrix = np.c_[-scores, scores] if scores.ndim == 1 else scores
    matrix = matrix - np.median(matrix, axis=0)
    gains = np.sign(matrix[np.arange(len(codes)), sorted_place[codes]] - matrix[np.arange(len(codes)), codes])
    if gains.sum() > 2.5 * np.abs(gains).sum() ** 0.5:
        raise ValueError(
            f"The type of y declares the order {labels}, but {name} fits the sorted order of those labels far "
            f"better. {_NAME_THEM}."
        )


def _scores(prediction: Tree, name: str, measure: Measure, y: Any, codes: Any, labels: Labels) -> Any:
    """Its values, with the columns in the order of the labels."""
    scores = _values(prediction, name)
    if len(scores) != len(codes):
        raise ValueError(f"{name} has {len(scores)} rows but y has {len(codes)}. Rows come first in both.")
    if scores.ndim == 1:
        _check_second_class(prediction, name, measure, labels)
    elif scores.shape[1] != len(labels):
        raise ValueError(f"{name} has {scores.shape[1]} columns, but there are {len(labels)} classes.")
    elif named := column_labels(prediction, name, labels):
        return scores[:, [named.index(label) for label in labels]]
    if (declared := declared_order(y)) and declared != tuple(sorted(declared)):
        _check_declared_order(scores, codes, name, labels)
    return scores


def _for_classes(values: Any, name: str, measure: Measure, counts: Any, kind: Kind | None) -> Any:
    """As a built-in measure of classes takes them."""
    traits = measure._traits
    if kind == "values" and traits.takes == "logits":
        raise ValueError(f'{traits.name} needs probabilities or logits, but kind="values" says that these are neither.')
    only_ranks = traits.normalises and traits.takes != "logits"
    if is_text(values):
        rows_of(values, name)  # It names the first text.
    values = finite_logits(values.astype(float_type() if is_traced(values) else float))
    if not is_traced(values):
        host_array(values, name)  # It names the first NaN.
    if only_ranks and values.ndim == 1:  # Ranks keep apart what float32 would tie.
        return values if is_traced(values) else np.unique(values, return_inverse=True)[1].astype(float_type())
    # The class of the highest score is the same whatever the scores are.
    kind = "values" if kind is None and values.ndim > 1 and measure._traits.picks_highest else kind
    return as_logits(values, counts, name, kind, only_ranks).astype(float_type())


def _of_classes(given: dict[str, Tree], y: Any, classes: int, measure: Measure, counts: Any, kind: Any) -> Reading:
    labels = _labels(given["prediction"], y, classes)
    codes, schema = targets(y, Target(classes, labels), Schema())
    measure = measure._bind(labels)
    scores = {name: _scores(value, name, measure, y, codes, labels) for name, value in given.items()}
    if not measure._traits.of_classes:  # A user's loss gets them as they are.
        return Reading(measure, [rows_of(values, name, own=True) for name, values in scores.items()], codes, schema)
    return Reading(measure, [_for_classes(v, name, measure, counts, kind) for name, v in scores.items()], codes, schema)


def _predicted_labels(given: dict[str, Tree], y: Any) -> Labels | None:
    """All the labels, if each prediction is one: text as in `y`, or numbers that `y` holds or that are integers."""
    if is_traced((given, y)) or any(_row_shape(value, name) != () for name, value in given.items()):
        return None
    found = labels_in(y)
    said = set[Any]()
    for name, value in given.items():
        values = _values(value, name)
        own = set(host_array(values, name).tolist())
        if is_text(values) != isinstance(found[0], str) or (values.dtype.kind == "f" and not own <= set(found)):
            return None
        said |= own
    labels = said | set(found)
    if (declared := declared_order(y)) and labels <= set(declared):
        return tuple(label for label in declared if label in labels or len(declared) == 2)
    return (0, 1) if labels in ({0}, {1}) else tuple(sorted(labels)) if len(labels) > 1 else None


def _of_labels(given: dict[str, Tree], y: Any, labels: Labels, measure: Measure) -> Reading:
    target = Target(len(labels), labels)
    if isinstance(labels[0], str) and not is_categorical(y):
        check_spellings(labels, "prediction, with y,")
    codes, schema = targets(y, target, Schema())
    said = [rows_of(targets(value, target, Schema())[0], name, len(codes)) for name, value in given.items()]
    if not measure._traits.binary:  # The others take a score for each class.
        said = [(each[:, None] == np.arange(len(labels))).astype(float_type()) for each in said]
    return Reading(measure._bind(labels), said, codes, schema)


def by_name(prediction: Tree, name: str, y: Tree) -> Tree:
    """Columns that have the names of those of `y`, in their order."""
    ours = Table.of(prediction)
    theirs = Table.of(y)
    is_alike = isinstance(ours, Table) and isinstance(theirs, Table) and set(ours.names) == set(theirs.names)
    return ours.select(theirs.names, name) if is_alike else prediction


def _without_offset(given: dict[str, Tree], y: Tree) -> tuple[dict[str, Tree], Tree]:
    """For a measure of residuals: all less a value of `y`, in float64, or timestamps would lose their differences."""
    if is_traced((given, y)) or not all(map(is_array_like, (y, *given.values()))):
        return given, y
    arrays = {name: single_column(host_array(value, name)) for name, value in {**given, "y": y}.items()}
    if any(array.dtype.kind not in "iuf" or array.shape != arrays["y"].shape for array in arrays.values()):
        return given, y
    offset = np.median(arrays["y"], axis=0).astype(float)
    return {name: arrays[name] - offset for name in given}, arrays["y"] - offset


def _of_values(given: dict[str, Tree], y: Tree, measure: Measure, counts: Any, kind: Kind | None) -> Reading:
    traits = measure._traits
    shapes = (_row_shape(given["prediction"], "prediction"), _row_shape(y, "y"))
    given = {name: by_name(value, name, y) for name, value in given.items()}
    if shapes == ((), (2,)) and traits.name in ("concordance", "calibration_slope"):
        target = Target(outcome="survival")
    else:
        target = Target(own=True)
        if traits.takes == "values" or _is_calibration(measure):
            given, y = _without_offset(given, y)
    y, schema = targets(y, target)
    predictions = []
    for name, value in given.items():
        if traits.of_classes and shapes[0] and not _is_calibration(measure):  # For tokens, or for soft labels.
            value = _for_classes(_values(value, name), name, measure, counts, kind)
        predictions.append(jax.tree.map(single_column, rows_of(value, name, row_count(y), own=True)))
    return Reading(measure._bind(schema.labels), predictions, y, schema)


def _is_calibration(measure: Measure) -> bool:
    """Such a measure serves both classes and values."""
    return measure._traits.name in ("calibration_slope", "calibration_intercept")


def rows_in(y: Tree) -> int:
    return row_count(y) if is_traced(y) or not is_array_like(y) else len(_values(y, "y"))


def has_two_values(y: Any) -> Any:
    return jnp.all((y == y.min()) | (y == y.max())) if is_traced(y) else len(labels_in(y)) <= 2


def readings(given: dict[str, Tree], y: Tree, measure: Measure, counts: Any, kind: Kind | None) -> list[Reading]:
    """One as a rule. If only the values of a traced `y` can tell: one for two classes, and one for a quantity."""
    shape = _row_shape(given["prediction"], "prediction")
    y_shape = _row_shape(y, "y")
    if y_shape == () and shape and len(shape) == 1:
        return [_of_classes(given, y, shape[0], measure, counts, kind)]
    is_about_classes = (shape, y_shape) == ((), ()) and measure._traits.of_classes
    if is_about_classes and kind is None and measure._traits.picks_highest and (labels := _predicted_labels(given, y)):
        return [_of_labels(given, y, labels, measure)]
    if is_about_classes and _is_calibration(measure) and kind in (None, "values"):
        if kind is None and is_traced(y):
            return [_of_classes(given, y, 2, measure, counts, kind), _of_values(given, y, measure, counts, kind)]
        is_about_classes = kind is None and has_two_values(y)
    elif is_about_classes and measure._traits.binary and kind is None:  # Integers are the codes of labels.
        is_about_classes = jnp.issubdtype(_values(given["prediction"], "prediction").dtype, jnp.floating)
    if is_about_classes:
        return [_of_classes(given, y, 2, measure, counts, kind)]
    return [_of_values(given, y, measure, counts, kind)]
