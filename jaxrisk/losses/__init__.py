"""Losses of single rows, `loss(prediction, y) -> (rows,)`, and scores of a whole sample."""

from jaxrisk.losses._calibration import calibration_intercept, calibration_slope
from jaxrisk.losses._classification import brier, hinge, log_loss, zero_one
from jaxrisk.losses._confusion import balanced_accuracy, f1, mcc, precision, recall, specificity
from jaxrisk.losses._measure import Score
from jaxrisk.losses._ranking import auc, average_precision, concordance
from jaxrisk.losses._regression import absolute, huber, pinball, poisson_deviance, r2, rmse, squared

__all__ = [
    "Score",
    "absolute",
    "auc",
    "average_precision",
    "balanced_accuracy",
    "brier",
    "calibration_intercept",
    "calibration_slope",
    "concordance",
    "f1",
    "hinge",
    "huber",
    "log_loss",
    "mcc",
    "pinball",
    "poisson_deviance",
    "precision",
    "r2",
    "recall",
    "rmse",
    "specificity",
    "squared",
    "zero_one",
]
