"""Pictures of results. Each but `validation` draws on `ax`, or on a new figure, and returns the `Axes`."""

from jaxrisk.plot._curves import learning_curve, selection
from jaxrisk.plot._estimators import estimators, importance
from jaxrisk.plot._forest import forest
from jaxrisk.plot._histograms import distribution, stopping_epochs
from jaxrisk.plot._splits import splits
from jaxrisk.plot._training import training
from jaxrisk.plot._validation import calibration, net_benefit, stability, validation

__all__ = [
    "calibration",
    "distribution",
    "estimators",
    "forest",
    "importance",
    "learning_curve",
    "net_benefit",
    "selection",
    "splits",
    "stability",
    "stopping_epochs",
    "training",
    "validation",
]
