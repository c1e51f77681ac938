"""How well will this model do on new data, and how sure are we? Resampling, batched and compiled."""

from jaxrisk import learners, losses, plans
from jaxrisk._numerics.linalg import solve
from jaxrisk._warnings import RiskWarning
from jaxrisk.engine._run import Run
from jaxrisk.estimators._bootstrap_risk import bootstrap_risk
from jaxrisk.estimators._cross_validation import cross_validate
from jaxrisk.estimators._resample import resample
from jaxrisk.learners._base import fit
from jaxrisk.learners._own import Learner

__all__ = [
    "Learner",
    "RiskWarning",
    "Run",
    "bootstrap_risk",
    "cross_validate",
    "fit",
    "learners",
    "losses",
    "plans",
    "resample",
    "solve",
]
