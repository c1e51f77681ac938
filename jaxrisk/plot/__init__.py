"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the `Axes`. Needs matplotlib."""

from jaxrisk.plot._curves import learning_curve, selection
from jaxrisk.plot._estimators import estimators
from jaxrisk.plot._histograms import distribution, stopping_epochs
from jaxrisk.plot._splits import splits

__all__ = ["distribution", "estimators", "learning_curve", "selection", "splits", "stopping_epochs"]
