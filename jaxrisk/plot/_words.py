"""Measures as a paper names them."""

from typing import Any

_WORDS = {
    "absolute": "Mean absolute error",
    "auc": "AUC",
    "brier": "Brier score",
    "concordance": "Concordance (Harrell's C)",
    "f1": "F1 score",
    "hinge": "Hinge loss",
    "mcc": "Matthews correlation",
    "poisson_deviance": "Poisson deviance",
    "r2": "R²",
    "rmse": "Root mean squared error",
    "squared": "Mean squared error",
    "zero_one": "Error rate",
}
_SPELT_OUT = (
    "average_precision balanced_accuracy calibration_intercept calibration_slope log_loss precision recall specificity"
)
_WORDS |= {name: name.replace("_", " ").capitalize() for name in _SPELT_OUT.split()}


def in_words(name: str) -> str:
    """A user's own name stays as it is, and so does what follows a built-in one, such as its positive class."""
    first, space, rest = name.partition(" ")
    return _WORDS[first] + space + rest if first in _WORDS and rest[:3] in ("", "of ", "(po", "(th") else name


def size_of(rows: Any, events: Any) -> str:
    """It is empty for a result of an earlier release."""
    counts = [f"{int(count):,} {noun}" for count, noun in ((rows, "rows"), (events, "events")) if count is not None]
    return ", ".join(counts)
