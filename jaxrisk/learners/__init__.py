"""Ready learners, and the parts to build more."""

from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._constant import constant
from jaxrisk.learners._early_stopping import EarlyStopping, early_stop
from jaxrisk.learners._gradient_descent import gradient_descent
from jaxrisk.learners._kernel_ridge import kernel_ridge
from jaxrisk.learners._knn import knn
from jaxrisk.learners._lasso import lasso
from jaxrisk.learners._lda import lda
from jaxrisk.learners._logistic import logistic
from jaxrisk.learners._mlp import mlp
from jaxrisk.learners._pipeline import pipeline
from jaxrisk.learners._preprocessing import select_features, standardize
from jaxrisk.learners._ridge import ridge
from jaxrisk.learners._svm import svm

__all__ = [
    "BaseLearner",
    "EarlyStopping",
    "constant",
    "early_stop",
    "gradient_descent",
    "kernel_ridge",
    "knn",
    "lasso",
    "lda",
    "logistic",
    "mlp",
    "pipeline",
    "ridge",
    "select_features",
    "standardize",
    "svm",
]
