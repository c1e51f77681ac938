"""Ready learners, and the parts to build more."""

from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._early_stopping import EarlyStopping, early_stop
from jaxrisk.learners._stopping import Stopping
from jaxrisk.learners._tabular import tabular
from jaxrisk.learners.compose._bagged import bagged
from jaxrisk.learners.compose._pipeline import pipeline
from jaxrisk.learners.kernel._kernel_ridge import kernel_ridge
from jaxrisk.learners.kernel._knn import knn
from jaxrisk.learners.kernel._svm import svm
from jaxrisk.learners.linear._constant import constant
from jaxrisk.learners.linear._cox import cox
from jaxrisk.learners.linear._glm import glm
from jaxrisk.learners.linear._lasso import elastic_net, lasso
from jaxrisk.learners.linear._lda import lda
from jaxrisk.learners.linear._logistic import logistic
from jaxrisk.learners.linear._ridge import ridge
from jaxrisk.learners.neural._gradient_descent import gradient_descent
from jaxrisk.learners.neural._mlp import mlp
from jaxrisk.learners.objectives._minimize import minimize
from jaxrisk.learners.objectives._ordinal import ordinal
from jaxrisk.learners.steps._impute import impute
from jaxrisk.learners.steps._interactions import interactions
from jaxrisk.learners.steps._one_hot import one_hot
from jaxrisk.learners.steps._pca import pca
from jaxrisk.learners.steps._polynomial import polynomial
from jaxrisk.learners.steps._select_features import select_features
from jaxrisk.learners.steps._splines import splines
from jaxrisk.learners.steps._standardize import standardize
from jaxrisk.learners.steps._target_encode import target_encode
from jaxrisk.learners.steps._transform import transform
from jaxrisk.learners.trees._boosting import boosting

__all__ = [
    "BaseLearner",
    "EarlyStopping",
    "Stopping",
    "bagged",
    "boosting",
    "constant",
    "cox",
    "early_stop",
    "elastic_net",
    "glm",
    "gradient_descent",
    "impute",
    "interactions",
    "kernel_ridge",
    "knn",
    "lasso",
    "lda",
    "logistic",
    "minimize",
    "mlp",
    "one_hot",
    "ordinal",
    "pca",
    "pipeline",
    "polynomial",
    "ridge",
    "select_features",
    "splines",
    "standardize",
    "svm",
    "tabular",
    "target_encode",
    "transform",
]
