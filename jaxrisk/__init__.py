"""How well will this model do on new data, and how sure are we? Resampling, batched and compiled."""

from jaxrisk import _stored, learners, losses, plans, statistics
from jaxrisk._diagnostics import RiskWarning
from jaxrisk._numerics.linalg import solve
from jaxrisk._version import __version__ as __version__
from jaxrisk.engine._run import Run
from jaxrisk.estimators._assess import PairedEvaluation, assess
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk, bootstrap_risk
from jaxrisk.estimators._coefficients import Coefficients
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validate
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._evaluate import Evaluation, evaluate
from jaxrisk.estimators._external import ExternalValidation, validate_external
from jaxrisk.estimators._learning_curve import LearningCurve, learning_curve
from jaxrisk.estimators._risk_interval import RiskInterval, risk_interval
from jaxrisk.estimators._subgroups import Subgroups
from jaxrisk.estimators._validate import validate
from jaxrisk.estimators._validation import Validation
from jaxrisk.explain._attribution import Attribution, attribution
from jaxrisk.explain._importance import Importance, importance
from jaxrisk.explain._stability import stability
from jaxrisk.inference._bootstrap import BootstrapStatistic, bootstrap
from jaxrisk.inference._conformal import Conformal, conformal
from jaxrisk.inference._integrate import Integral, integrate
from jaxrisk.inference._permutation import PermutationTest, permutation_test
from jaxrisk.inference._resample import resample
from jaxrisk.learners._check import LearnerCheck, check_learner
from jaxrisk.learners._fit import fit
from jaxrisk.learners._model import Model
from jaxrisk.learners._predict import predict
from jaxrisk.learners.adapters._functions import Learner
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._scoring import Replicates
from jaxrisk.resampling._stability import Stability
from jaxrisk.selection._averaged import averaged
from jaxrisk.selection._compare import Comparison, compare
from jaxrisk.selection._confidence_set import ConfidenceSet, confidence_set
from jaxrisk.selection._criteria import InformationCriteria, information_criteria
from jaxrisk.selection._grid import grid
from jaxrisk.selection._holdout import Holdout, holdout
from jaxrisk.selection._select import Selection, select
from jaxrisk.selection._tune import Tuning, gradient_tuned, tune
from jaxrisk.selection._tuned import tuned
from jaxrisk.streams._meter import Meter

__all__ = [
    "Attribution",
    "BootstrapRisk",
    "BootstrapStatistic",
    "Calibration",
    "Coefficients",
    "Comparison",
    "ConfidenceSet",
    "Conformal",
    "Corrected",
    "CrossValidation",
    "Evaluation",
    "ExternalValidation",
    "Holdout",
    "Importance",
    "InformationCriteria",
    "Integral",
    "Interval",
    "Learner",
    "LearnerCheck",
    "LearningCurve",
    "Meter",
    "Model",
    "NetBenefit",
    "PairedEvaluation",
    "PermutationTest",
    "Replicates",
    "RiskInterval",
    "RiskWarning",
    "Run",
    "Selection",
    "Stability",
    "Subgroups",
    "Tuning",
    "Validation",
    "assess",
    "attribution",
    "averaged",
    "bootstrap",
    "bootstrap_risk",
    "check_learner",
    "compare",
    "confidence_set",
    "conformal",
    "cross_validate",
    "evaluate",
    "fit",
    "gradient_tuned",
    "grid",
    "holdout",
    "importance",
    "information_criteria",
    "integrate",
    "learners",
    "learning_curve",
    "losses",
    "permutation_test",
    "plans",
    "predict",
    "resample",
    "risk_interval",
    "select",
    "solve",
    "stability",
    "statistics",
    "tune",
    "tuned",
    "validate",
    "validate_external",
]


_stored.register()
