"""How well will this model do on new data, and how sure are we? Resampling, batched and compiled."""

from jaxrisk import learners, losses, plans, statistics
from jaxrisk._numerics.linalg import solve
from jaxrisk._warnings import RiskWarning
from jaxrisk.engine._run import Run
from jaxrisk.estimators._bootstrap import bootstrap
from jaxrisk.estimators._bootstrap_risk import bootstrap_risk
from jaxrisk.estimators._cross_validation import cross_validate
from jaxrisk.estimators._evaluate import evaluate
from jaxrisk.estimators._integrate import integrate
from jaxrisk.estimators._learning_curve import learning_curve
from jaxrisk.estimators._resample import resample
from jaxrisk.estimators._risk_interval import risk_interval
from jaxrisk.learners._base import fit
from jaxrisk.learners._check import check_learner
from jaxrisk.learners._own import Learner
from jaxrisk.selection._averaged import averaged
from jaxrisk.selection._compare import compare
from jaxrisk.selection._criteria import information_criteria
from jaxrisk.selection._grid import grid
from jaxrisk.selection._holdout import holdout
from jaxrisk.selection._select import select
from jaxrisk.selection._tune import gradient_tuned, tune
from jaxrisk.selection._tuned import tuned

__all__ = [
    "Learner",
    "RiskWarning",
    "Run",
    "averaged",
    "bootstrap",
    "bootstrap_risk",
    "check_learner",
    "compare",
    "cross_validate",
    "evaluate",
    "fit",
    "gradient_tuned",
    "grid",
    "holdout",
    "information_criteria",
    "integrate",
    "learners",
    "learning_curve",
    "losses",
    "plans",
    "resample",
    "risk_interval",
    "select",
    "solve",
    "statistics",
    "tune",
    "tuned",
]
