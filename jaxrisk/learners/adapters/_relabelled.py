"""The model of an estimator that takes no labels but 0, 1, ..., as XGBoost does."""

from typing import Any

import numpy as np


class Relabelled:
    """A fitted estimator that takes only the codes 0, 1, ..., with the labels that those stand for."""

    def __init__(self, estimator: Any, classes: np.ndarray) -> None:
        self.estimator_ = estimator
        self.classes_ = classes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "estimator_" not in vars(self):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def __repr__(self) -> str:
        return f"Relabelled({self.estimator_!r}, {self.classes_.tolist()})"

    def __sklearn_tags__(self) -> Any:
        return self.estimator_.__sklearn_tags__()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.estimator_.get_params(deep)

    def fit(self, x: Any, y: Any, **options: Any) -> "Relabelled":
        self.classes_, codes = np.unique(y, return_inverse=True)
        self.estimator_.fit(x, codes, **options)
        return self

    def predict(self, x: Any) -> np.ndarray:
        return self.classes_[self.estimator_.predict(x)]

    def score(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        return float(np.average(self.predict(x) == np.ravel(y), weights=sample_weight))
