"""Ready learners, and the parts to build more."""

from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._constant import constant
from jaxrisk.learners._logistic import logistic
from jaxrisk.learners._pipeline import pipeline
from jaxrisk.learners._preprocessing import select_features, standardize
from jaxrisk.learners._ridge import ridge

__all__ = [
    "BaseLearner",
    "constant",
    "logistic",
    "pipeline",
    "ridge",
    "select_features",
    "standardize",
]
