"""Pickles of versions 1 and 2: the old homes by which they name classes, and the fields that have since changed."""

import importlib
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, cast

import numpy as np

from jaxrisk import losses
from jaxrisk._pytree import assign, replace
from jaxrisk._stored._states import BUILT_IN, as_sample
from jaxrisk.data._schema import Schema
from jaxrisk.estimators._assess import PairedEvaluation
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.estimators._risk_interval import RiskInterval
from jaxrisk.explain._importance import Importance
from jaxrisk.inference._statistic import Statistic
from jaxrisk.learners import EarlyStopping, _base, _hosting
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._impute import Imputer
from jaxrisk.losses import _scores
from jaxrisk.losses._measure import Loss, Score
from jaxrisk.plans import BlockBootstrap, Plan, _bootstrap
from jaxrisk.selection._assess import FIVE_FOLDS
from jaxrisk.selection._averaged import Averaged
from jaxrisk.selection._compare import Comparison
from jaxrisk.selection._criteria import InformationCriteria
from jaxrisk.selection._holdout import Holdout
from jaxrisk.selection._select import Selection
from jaxrisk.selection._tune import GradientTuned, Tuning
from jaxrisk.selection._tuned import Tuned

_MOVED = {
    "_inputs": "data",
    "_inputs.labels": "data._labels",
    "estimators._bootstrap": "inference._bootstrap",
    "estimators._integrate": "inference._integrate",
    "estimators._interval": "resampling._intervals",
    "estimators._replicates": "resampling._scoring",
    "estimators._statistic": "inference._statistic",
    "learners.linear._elastic_net": "learners.linear._lasso",
    "learners.linear._sparse_logistic": "learners.linear._logistic",
    "learners.neural._parameters": "learners._parameters",
    "learners._linear": "learners._model",
    "learners._own": "learners.adapters._functions",
    "learners._pipeline": "learners.compose._pipeline",
    "learners._preprocessing": "learners.steps",
    **{f"learners._{name}": f"learners.linear._{name}" for name in ("constant", "lasso", "lda", "logistic", "ridge")},
    **{f"learners._{name}": f"learners.kernel._{name}" for name in ("kernel_ridge", "kernels", "knn", "svm")},
    **{f"learners._{name}": f"learners.neural._{name}" for name in ("gradient_descent", "mlp")},
}


def _as_flags(converged: Any) -> tuple[str, Any]:
    return "_flags", {"converged": converged}


def _as_schema(labels: Any) -> tuple[str, Any]:
    return "_schema", Schema(labels)


def _as_plan(field: str, default: Plan) -> dict[str, Callable[[Plan], tuple[str, Plan]]]:
    """Version 1 did not mark a default plan, so one that equals it is taken for it."""

    def marked(plan: Plan) -> tuple[str, Plan]:
        unmarked = plan is not None and "_is_default" not in vars(plan)
        return field, default if unmarked and repr(plan) == repr(default) else plan

    return {field: marked}


def _renamed(**names: str) -> dict[str, Callable[[Any], tuple[str, Any]]]:
    return {old: partial(lambda new, value: (new, value), new) for old, new in names.items()}


_WITH_T_TESTS = Comparison, Corrected, Evaluation, Importance, PairedEvaluation, RiskInterval
# For each old field, what gives today's field and its value.
_REPLACED: dict[Any, dict[str, Callable[[Any], tuple[str, Any]]]] = {
    **{learner: _as_plan("plan", FIVE_FOLDS) for learner in (Averaged, GradientTuned, Tuned)},
    **dict.fromkeys(_WITH_T_TESTS, _renamed(_freedom="_degrees_of_freedom")),
    Imputer: _renamed(_has_gaps="_has_missing"),
    EarlyStopping: _as_plan("validation", EarlyStopping().validation),
    BootstrapRisk: {"_model_converged": _as_flags},
    Holdout: {"_healthy": _as_flags, "_labels": _as_schema},
    InformationCriteria: {"_converged": _as_flags},
    Selection: {"_labels": _as_schema},
    Statistic: {"fn": lambda fn: ("fn", pickle.loads(fn) if isinstance(fn, bytes) else fn)},
    Tuning: {"_converged": _as_flags},
}


def _restore(stored: Any, state: dict[str, Any]) -> None:
    replaced = _REPLACED[type(stored)]
    assign(
        stored, **dict(replaced[name](value) if name in replaced else (name, value) for name, value in state.items())
    )


class _OldMeasure:
    """Version 1 stored few of a measure's traits. It becomes today's measure with the same function."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fn = state["fn"]
        own = Score(fn, state["higher_is_better"]) if "higher_is_better" in state else Loss(fn)
        today = next((measure for measure in BUILT_IN.values() if measure.fn.func is fn.func), own)
        assign(self, **vars(replace(today, fn=fn)))
        self.__class__ = cast(Any, type(today))


class _OldHostData:
    """Version 2 kept a selection's rows for host estimators as the bytes of their pickle, in an array."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        assign(self, pickled=np.asarray(state["rows"]).tobytes())
        self.__class__ = cast(Any, _hosting.StoredRows)


def _restore_sample(sample: Sample, state: dict[str, Any]) -> None:
    """A selection kept the sample that its fits were given, with all its fields side by side."""
    assign(sample, **vars(as_sample(state)))


def register_old_pickles() -> None:
    assign(_base, Sample=Sample)
    assign(_bootstrap, BlockBootstrap=BlockBootstrap)
    cast(Any, Sample).__setstate__ = _restore_sample
    assign(_hosting, HostData=_OldHostData)
    for kind in _REPLACED:
        kind.__setstate__ = _restore
    sys.modules["jaxrisk.losses._loss"] = old_losses = ModuleType("jaxrisk.losses._loss")
    assign(old_losses, Loss=_OldMeasure, Score=_OldMeasure)
    assign(_scores, **{f"_{name}": getattr(losses, name).fn.func for name in ("auc", "balanced_accuracy", "f1", "r2")})
    for old, new in _MOVED.items():
        sys.modules[f"jaxrisk.{old}"] = importlib.import_module(f"jaxrisk.{new}")
