"""Pickles of version 1: the old homes by which they name classes, and the fields that have since changed."""

import importlib
import sys
from types import ModuleType
from typing import Any, cast

from jax.tree_util import Partial

from jaxrisk import losses
from jaxrisk._pytree import assign, replace
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.selection._criteria import InformationCriteria
from jaxrisk.selection._holdout import Holdout
from jaxrisk.selection._tune import Tuning

_MOVED = {
    "_inputs": "data",
    "_inputs.labels": "data._labels",
    "estimators._bootstrap": "inference._bootstrap",
    "estimators._integrate": "inference._integrate",
    "estimators._interval": "resampling._intervals",
    "estimators._replicates": "resampling._scoring",
    "estimators._statistic": "inference._statistic",
    "learners._base": "learners._protocol",
    "learners._linear": "learners._model",
    "learners._own": "learners.adapters._functions",
    "learners._pipeline": "learners.compose._pipeline",
    "learners._preprocessing": "learners.steps",
    **{f"learners._{name}": f"learners.linear._{name}" for name in ("constant", "lasso", "lda", "logistic", "ridge")},
    **{f"learners._{name}": f"learners.kernel._{name}" for name in ("kernel_ridge", "kernels", "knn", "svm")},
    **{f"learners._{name}": f"learners.neural._{name}" for name in ("early_stopping", "gradient_descent", "mlp")},
}
# Version 1 kept one flag of a result's fits, in this field.
_CONVERGED: dict[Any, str] = {
    BootstrapRisk: "_model_converged",
    Holdout: "_healthy",
    InformationCriteria: "_converged",
    Tuning: "_converged",
}


def _restore_with_flags(result: Any, state: dict[str, Any]) -> None:
    if (old := _CONVERGED[type(result)]) in state:
        state["_flags"] = {"converged": state.pop(old)}
    assign(result, **state)


class _OldMeasure:
    """Version 1 stored few of a measure's traits. It becomes today's measure with the same function."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fn = state["fn"]
        known = [losses.huber(), losses.pinball(), *(getattr(losses, name) for name in losses.__all__)]
        own = Score(fn, state["higher_is_better"]) if "higher_is_better" in state else Loss(fn)
        today = next((m for m in known if isinstance(m, Measure) and cast(Partial, m.fn).func is fn.func), own)
        assign(self, **vars(replace(today, fn=fn)))
        self.__class__ = cast(Any, type(today))


def register_old_pickles() -> None:
    for kind in _CONVERGED:
        kind.__setstate__ = _restore_with_flags
    sys.modules["jaxrisk.losses._loss"] = old_losses = ModuleType("jaxrisk.losses._loss")
    assign(old_losses, Loss=_OldMeasure, Score=_OldMeasure)
    for old, new in _MOVED.items():
        sys.modules[f"jaxrisk.{old}"] = importlib.import_module(f"jaxrisk.{new}")
