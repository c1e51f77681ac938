"""Steps that transform `x`: learners whose prediction is the next step's input."""

from jaxrisk.learners.steps._select_features import SelectFeatures
from jaxrisk.learners.steps._standardize import Scaler, Standardize

__all__ = ["Scaler", "SelectFeatures", "Standardize"]
