"""Losses of single rows, `loss(prediction, y) -> (rows,)`, and scores of a whole sample."""

from jaxrisk.losses._classification import brier, hinge, log_loss, zero_one
from jaxrisk.losses._measure import Score
from jaxrisk.losses._regression import absolute, huber, pinball, squared
from jaxrisk.losses._scores import auc, balanced_accuracy, f1, r2

__all__ = [
    "Score",
    "absolute",
    "auc",
    "balanced_accuracy",
    "brier",
    "f1",
    "hinge",
    "huber",
    "log_loss",
    "pinball",
    "r2",
    "squared",
    "zero_one",
]
