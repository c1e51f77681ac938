"""Pickles of version 1: the old homes by which they name classes, and the fields that have since changed."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import numpy as np
from jax.tree_util import Partial

from jaxrisk import losses
from jaxrisk._pytree import assign, replace
from jaxrisk.data._schema import Schema
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.learners import EarlyStopping, _hosting
from jaxrisk.losses import _scores
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans import Plan
from jaxrisk.selection._assess import FIVE_FOLDS
from jaxrisk.selection._averaged import Averaged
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


# For each old field, what gives today's field and its value.
_REPLACED: dict[Any, dict[str, Callable[[Any], tuple[str, Any]]]] = {
    **{learner: _as_plan("plan", FIVE_FOLDS) for learner in (Averaged, GradientTuned, Tuned)},
    EarlyStopping: _as_plan("validation", EarlyStopping().validation),
    BootstrapRisk: {"_model_converged": _as_flags},
    Holdout: {"_healthy": _as_flags, "_labels": _as_schema},
    InformationCriteria: {"_converged": _as_flags},
    Selection: {"_labels": _as_schema},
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
        known = [losses.huber(), losses.pinball(), *(getattr(losses, name) for name in losses.__all__)]
        own = Score(fn, state["higher_is_better"]) if "higher_is_better" in state else Loss(fn)
        today = next((m for m in known if isinstance(m, Measure) and cast(Partial, m.fn).func is fn.func), own)
        assign(self, **vars(replace(today, fn=fn)))
        self.__class__ = cast(Any, type(today))


class _OldHostData:
    """Version 2 kept a selection's rows for host estimators as the bytes of their pickle, in an array."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        assign(self, pickled=np.asarray(state["rows"]).tobytes())
        self.__class__ = cast(Any, _hosting.StoredRows)


def register_old_pickles() -> None:
    assign(_hosting, HostData=_OldHostData)
    for kind in _REPLACED:
        kind.__setstate__ = _restore
    sys.modules["jaxrisk.losses._loss"] = old_losses = ModuleType("jaxrisk.losses._loss")
    assign(old_losses, Loss=_OldMeasure, Score=_OldMeasure)
    assign(_scores, **{f"_{name}": getattr(losses, name).fn.func for name in ("auc", "balanced_accuracy", "f1", "r2")})
    for old, new in _MOVED.items():
        sys.modules[f"jaxrisk.{old}"] = importlib.import_module(f"jaxrisk.{new}")
