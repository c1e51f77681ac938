"""What can be stored, by the name that a pickle gives it. A name never changes, wherever its class goes."""

from jaxrisk._report import Caption, Results
from jaxrisk.data._columns import Column
from jaxrisk.data._labels import Target
from jaxrisk.data._schema import Header, Schema
from jaxrisk.engine._run import Run
from jaxrisk.estimators._assess import PairedEvaluation
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._coefficients import Coefficients
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._cross_validation import CrossValidation
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.estimators._external import ExternalValidation
from jaxrisk.estimators._learning_curve import LearningCurve
from jaxrisk.estimators._risk_interval import RiskInterval
from jaxrisk.estimators._subgroups import Subgroups
from jaxrisk.estimators._validation import Validation
from jaxrisk.explain._attribution import Attribution
from jaxrisk.explain._importance import Importance
from jaxrisk.inference._bootstrap import BootstrapStatistic
from jaxrisk.inference._conformal import Conformal
from jaxrisk.inference._integrate import Integral
from jaxrisk.inference._permutation import PermutationTest
from jaxrisk.inference._statistic import Statistic
from jaxrisk.learners._averaging import Members
from jaxrisk.learners._baseline import Proportional
from jaxrisk.learners._check import LearnerCheck
from jaxrisk.learners._early_stopping import EarlyStopping
from jaxrisk.learners._hosting import StoredRows, Unfitted
from jaxrisk.learners._model import Anchor, Linear, Model, Rates
from jaxrisk.learners._parameters import _Parted
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._stopping import Stopping
from jaxrisk.learners.adapters._functions import Learner
from jaxrisk.learners.adapters._host import Host
from jaxrisk.learners.compose._bagged import Bagged
from jaxrisk.learners.compose._pipeline import Pipeline
from jaxrisk.learners.kernel._kernel_ridge import KernelRidge
from jaxrisk.learners.kernel._kernels import Expansion, Kernel
from jaxrisk.learners.kernel._knn import Knn, Neighbours
from jaxrisk.learners.kernel._svm import Svm
from jaxrisk.learners.linear._constant import Constant
from jaxrisk.learners.linear._cox import Cox, Stratified
from jaxrisk.learners.linear._exposure import Exposed
from jaxrisk.learners.linear._glm import Glm, OwnGlm
from jaxrisk.learners.linear._lasso import ElasticNet, Lasso
from jaxrisk.learners.linear._lda import Lda
from jaxrisk.learners.linear._logistic import Logistic, SparseLogistic
from jaxrisk.learners.linear._ridge import Ridge
from jaxrisk.learners.neural._gradient_descent import GradientDescent
from jaxrisk.learners.neural._mlp import MLP, Network
from jaxrisk.learners.neural._optimizer import Optimizer
from jaxrisk.learners.objectives._minimize import Minimize
from jaxrisk.learners.objectives._ordinal import Ordered, Ordinal
from jaxrisk.learners.steps._impute import Impute, Imputer
from jaxrisk.learners.steps._interactions import Interactions, Products
from jaxrisk.learners.steps._one_hot import Encoder, OneHot
from jaxrisk.learners.steps._pca import Components, Pca
from jaxrisk.learners.steps._polynomial import Polynomial, Powers
from jaxrisk.learners.steps._select_features import SelectFeatures
from jaxrisk.learners.steps._splines import Knots, Splines
from jaxrisk.learners.steps._standardize import Scaler, Standardize
from jaxrisk.learners.steps._step import Arrangement, StepModel
from jaxrisk.learners.steps._target_encode import Encodings, TargetEncode
from jaxrisk.learners.steps._transform import Transform
from jaxrisk.learners.trees._bins import Splits
from jaxrisk.learners.trees._boosting import Boosting, Ensemble
from jaxrisk.learners.trees._tree import Tree
from jaxrisk.losses._measure import Loss, Score
from jaxrisk.losses._scores import ClassScore
from jaxrisk.plans._blocks import BlockBootstrap, Stationary
from jaxrisk.plans._bootstrap import Bootstrap
from jaxrisk.plans._explicit import Explicit
from jaxrisk.plans._folds import KFold, LeaveOneOut
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.plans._random_split import HoldOut, MonteCarlo
from jaxrisk.plans._time_series import TimeSeries
from jaxrisk.plans._units import Units
from jaxrisk.plans._weights import Bayesian, FromWeights, Poisson
from jaxrisk.resampling._intervals import Interval, Shape
from jaxrisk.resampling._scoring import Replicates
from jaxrisk.resampling._stability import Stability
from jaxrisk.selection._assess import Assessment
from jaxrisk.selection._averaged import Average, Averaged
from jaxrisk.selection._candidates import Candidates, Family
from jaxrisk.selection._compare import Comparison
from jaxrisk.selection._confidence_set import ConfidenceSet
from jaxrisk.selection._criteria import InformationCriteria
from jaxrisk.selection._holdout import Holdout
from jaxrisk.selection._select import Selection
from jaxrisk.selection._tune import Descended, GradientTuned, Tuning
from jaxrisk.selection._tuned import Choice, Tuned
from jaxrisk.statistics import _Quantile, _Sorted, _TrimmedMean
from jaxrisk.streams._exact import ConfusionLedger, LossLedger, R2Ledger, RmseLedger
from jaxrisk.streams._histograms import RankLedger
from jaxrisk.streams._meter import Meter, Settings
from jaxrisk.streams._sums import Sums

KINDS: dict[str, type] = {
    # Results.
    "PairedEvaluation": PairedEvaluation,
    "BootstrapRisk": BootstrapRisk,
    "Corrected": Corrected,
    "CrossValidation": CrossValidation,
    "Calibration": Calibration,
    "NetBenefit": NetBenefit,
    "Evaluation": Evaluation,
    "LearningCurve": LearningCurve,
    "RiskInterval": RiskInterval,
    "Validation": Validation,
    "Attribution": Attribution,
    "Importance": Importance,
    "BootstrapStatistic": BootstrapStatistic,
    "Conformal": Conformal,
    "Integral": Integral,
    "PermutationTest": PermutationTest,
    "LearnerCheck": LearnerCheck,
    "Stability": Stability,
    "Comparison": Comparison,
    "ConfidenceSet": ConfidenceSet,
    "InformationCriteria": InformationCriteria,
    "Holdout": Holdout,
    "Selection": Selection,
    "Tuning": Tuning,
    "Results": Results,
    "Subgroups": Subgroups,
    "Coefficients": Coefficients,
    "ExternalValidation": ExternalValidation,
    # Their parts.
    "caption": Caption,
    "column": Column,
    "header": Header,
    "schema": Schema,
    "statistic": Statistic,
    "quantile": _Quantile,
    "trimmed_mean": _TrimmedMean,
    "sorted_rows": _Sorted,
    "unfitted": Unfitted,
    "host_rows": StoredRows,
    "data": Sample,
    "Split": Split,
    "splitter": Splitter,
    "units": Units,
    "Interval": Interval,
    "interval_shape": Shape,
    "Replicates": Replicates,
    "assessment": Assessment,
    "candidate_family": Family,
    "candidates": Candidates,
    # Models.
    "Model": Model,
    "linear_model": Linear,
    "anchor": Anchor,
    "model_of_rates": Rates,
    "cox_model": Proportional,
    "interactions_model": Products,
    "target_encode_model": Encodings,
    "ordinal_model": Ordered,
    "members": Members,
    "kernel_model": Expansion,
    "knn_model": Neighbours,
    "mlp_model": Network,
    "nnx_module": _Parted,
    "impute_model": Imputer,
    "one_hot_model": Encoder,
    "pca_model": Components,
    "polynomial_model": Powers,
    "splines_model": Knots,
    "standardize_model": Scaler,
    "arrangement": Arrangement,
    "step_model": StepModel,
    "tree_splits": Splits,
    "boosting_model": Ensemble,
    "tree": Tree,
    "averaged_model": Average,
    "gradient_tuned_model": Descended,
    "tuned_model": Choice,
    # Learners.
    "target": Target,
    "EarlyStopping": EarlyStopping,
    "Learner": Learner,
    "host_estimator": Host,
    "bagged": Bagged,
    "pipeline": Pipeline,
    "kernel_ridge": KernelRidge,
    "kernel": Kernel,
    "knn": Knn,
    "svm": Svm,
    "constant": Constant,
    "cox": Cox,
    "glm": Glm,
    "glm_of_a_function": OwnGlm,
    "lasso": Lasso,
    "elastic_net": ElasticNet,
    "lda": Lda,
    "logistic": Logistic,
    "logistic_with_l1": SparseLogistic,
    "ridge": Ridge,
    "gradient_descent": GradientDescent,
    "minimize": Minimize,
    "ordinal": Ordinal,
    "with_exposure": Exposed,
    "mlp": MLP,
    "optimizer": Optimizer,
    "impute": Impute,
    "with_strata": Stratified,
    "interactions": Interactions,
    "target_encode": TargetEncode,
    "one_hot": OneHot,
    "pca": Pca,
    "polynomial": Polynomial,
    "select_features": SelectFeatures,
    "splines": Splines,
    "standardize": Standardize,
    "transform": Transform,
    "boosting": Boosting,
    "averaged": Averaged,
    "gradient_tuned": GradientTuned,
    "tuned": Tuned,
    # What a training loop carries.
    "Meter": Meter,
    "meter_settings": Settings,
    "meter_sums": Sums,
    "meter_of_losses": LossLedger,
    "meter_of_confusion": ConfusionLedger,
    "meter_of_rmse": RmseLedger,
    "meter_of_r2": R2Ledger,
    "meter_of_ranks": RankLedger,
    "Stopping": Stopping,
    # Measures, plans and runs.
    "loss": Loss,
    "Score": Score,
    "class_score": ClassScore,
    "Bootstrap": Bootstrap,
    "BlockBootstrap": BlockBootstrap,
    "Stationary": Stationary,
    "Bayesian": Bayesian,
    "Poisson": Poisson,
    "from_weights": FromWeights,
    "Explicit": Explicit,
    "KFold": KFold,
    "LeaveOneOut": LeaveOneOut,
    "HoldOut": HoldOut,
    "MonteCarlo": MonteCarlo,
    "TimeSeries": TimeSeries,
    "Run": Run,
}
