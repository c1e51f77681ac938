"""One fit, in which the rows' weights and origins reach every part that needs them, by scikit-learn's metadata routing.

Only routing can tell a part deep inside searches and stacks which rows it has been given. Plain parts just request
the weights. The others have, for the length of the fit, a subclass that receives the metadata and acts on it.
"""

import copy
import inspect
import io
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import get_scorer
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, MethodMapping, get_routing_for_object

from jaxrisk.learners.adapters._inner_splits import SWITCHES, Inputs, Structure, splits_rows, without_leaks
from jaxrisk.learners.adapters._parts import (
    Refusal,
    estimators_in,
    grids,
    is_a,
    members,
    parts,
    settings,
    takes_argument,
)

_WEIGHT = "sample_weight"
_ORIGIN = "row_origin"
_CANNOT_ROUTE = "AdaBoostClassifier", "AdaBoostRegressor"
_KEEP_WEIGHTS = "BaseBagging", "IterativeImputer"  # They draw their members' rows, so they hand on no weights.


def _is_router(part: Any) -> bool:
    """Whether it can hand metadata on to members."""
    own = getattr(type(part), "get_metadata_routing", BaseEstimator.get_metadata_routing)
    return own is not BaseEstimator.get_metadata_routing and bool(members(part)) and not is_a(part, *_CANNOT_ROUTE)


def _fit_takes_weights(part: Any) -> bool:
    """By name, or among further options. Those of a router or of a part with a `cv` are for routing alone."""
    has_options = any(p.kind == p.VAR_KEYWORD for p in inspect.signature(part.fit).parameters.values())
    hands_on = has_options and hasattr(part, "predict") and not _is_router(part) and "cv" not in settings(part)
    return hands_on or takes_argument(part.fit, _WEIGHT)


def _scorers(part: Any) -> dict[Any, Any]:
    """By name, or under None if there is just one. Empty if it scores by its member's own method."""
    scoring = settings(part).get("scoring")
    if scoring is None and is_a(part, "RFECV"):
        scoring = "accuracy" if is_classifier(part.estimator) else "r2"
    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    named = scoring if isinstance(scoring, dict) else {} if scoring is None else {None: scoring}
    return {name: copy.copy(get_scorer(scorer)) for name, scorer in named.items()}


def _scorer_takes_weights(scorer: Any) -> bool:
    return hasattr(scorer, "set_score_request") and takes_argument(scorer._score_func, _WEIGHT)


def _weighted_scoring(part: Any) -> dict[str, Any]:
    """The change of its parameters by which its scorers request the weights."""
    scorers = _scorers(part)
    for scorer in filter(_scorer_takes_weights, scorers.values()):
        scorer.set_score_request(sample_weight=True)
    return {"scoring": scorers.get(None, scorers)} if scorers else {}


def unweighted_part(part: Any, is_scored: bool = False) -> str | None:
    """The name of a model or a scorer in it that takes no weights, if there is one. Transformers need not."""
    name = type(part).__name__
    if not _is_router(part) or is_a(part, *_KEEP_WEIGHTS):
        if not _fit_takes_weights(part):
            return name
        return f"{name}.score" if is_scored and not takes_argument(part.score, _WEIGHT) else None
    if "scoring" in settings(part):
        if not all(map(_scorer_takes_weights, _scorers(part).values())):
            return f"The scoring of {name}"
        is_scored = not _scorers(part)
    elif not is_a(part, "Pipeline"):
        is_scored = False
    models = [member for member in members(part) if hasattr(member, "predict")]
    return next(filter(None, (unweighted_part(model, is_scored) for model in models)), None)


@contextmanager
def _changed(part: Any, changes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(part, name) for name in changes}
    for name, value in changes.items():
        setattr(part, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(part, name, value)


def _receiver(base: type, structure: Structure | None, hands_on: set[str], takes_weights: bool) -> type:
    """A subclass that receives weights and origins. If it `hands_on` neither to members, it runs without routing."""
    routes = bool(hands_on)

    def get_metadata_routing(self: Any) -> Any:
        own = MetadataRequest(owner=base.__name__)
        own.fit.add_request(param=_ORIGIN, alias=True)
        own.fit.add_request(param=_WEIGHT, alias=takes_weights)
        if routes:
            with _changed(self, _weighted_scoring(self)):
                router: MetadataRouter = base.get_metadata_routing(self)  # type: ignore[attr-defined]
            calls = MethodMapping().add(caller="fit", callee="fit").add(caller="fit_transform", callee="fit")
            return router.add(own_request=own, method_mapping=calls)
        own.score.add_request(param=_WEIGHT, alias=True)
        return own

    def call(self: Any, method: str, inputs: Inputs) -> Any:
        fn = getattr(base, method)
        has_weights = inputs.weight is not None and (method != "score" or takes_argument(fn, _WEIGHT))
        arguments = inputs.arguments | ({_WEIGHT: inputs.weight} if has_weights else {})
        changes = _weighted_scoring(self) if routes else {"__class__": base}
        with _changed(self, changes | inputs.changes), config_context(enable_metadata_routing=routes):
            return fn(self, inputs.x, inputs.y, **arguments)

    def fitting(method: str) -> Callable[..., Any]:
        def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None, row_origin: Any = None) -> Any:
            inputs = Inputs(X, y, sample_weight, {}, {})
            rows = X.shape[0] if hasattr(X, "shape") else len(X)
            if structure is not None and splits_rows(self, rows):
                if row_origin is None or len(row_origin) != rows:
                    raise _lost(self, structure)
                with _changed(self, {"__class__": base}):
                    inputs = without_leaks(self, inputs, row_origin, structure)
            if _ORIGIN in hands_on and row_origin is not None:
                inputs.arguments[_ORIGIN] = row_origin
            return call(self, method, inputs)

        return fit

    def score(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        return call(self, "score", Inputs(X, y, sample_weight, {}, {}))

    methods: dict[str, Any] = {"fit": fitting("fit"), "get_metadata_routing": get_metadata_routing}
    if not routes:
        further = {"fit_transform": fitting("fit_transform"), "score": score}
        methods |= {name: method for name, method in further.items() if hasattr(base, name)}
    return type(base.__name__, (base,), methods | {"__module__": base.__module__})


def _lost(part: Any, structure: Structure | None) -> Refusal:
    return Refusal(
        f"{type(part).__name__} splits its training rows again, but the estimator round it does not say which rows "
        f"those are, so it cannot keep {structure}. Move it out of that estimator, or fix its settings beforehand."
    )


def _request_weights(part: Any) -> bool:
    """Let a plain part request them, unless the user has declined. False if it is not plain."""
    try:
        request = None if members(part) else get_routing_for_object(part)
    except (NotImplementedError, ValueError):  # As AdaBoost and MultiTaskLasso answer.
        return False
    if not isinstance(request, MetadataRequest) or is_a(part, "FrozenEstimator"):
        return False
    needed = ["fit"] * _fit_takes_weights(part) + ["score"] * hasattr(part, "predict")
    if any(_WEIGHT not in getattr(request, method).requests for method in needed):
        return False
    for method in needed:
        if getattr(request, method).requests[_WEIGHT] is not False:
            getattr(part, f"set_{method}_request")(sample_weight=True)
    return True


def _request_own_weights(router: Any) -> None:
    """A router may use them itself too, as in calibrating and in its `score`."""
    if takes_argument(router.fit, _WEIGHT):
        router.set_fit_request(sample_weight=True)
    if hasattr(router, "set_score_request"):
        router.set_score_request(sample_weight=True)


@dataclass
class _Preparation:
    """Makes the parts of one estimator ready for routing, in place."""

    structure: Structure | None
    rows: int
    has_weights: bool
    searched: set[str]  # The parameters that some grid sets.
    swaps: bool  # Some grid holds estimators, so the parts round them cannot tell what they will have to hand on.
    subclasses: list[type] = field(default_factory=list)

    def may_split(self, part: Any) -> bool:
        is_switched = bool(self.searched & SWITCHES & set(settings(part)))
        return self.structure is not None and (is_switched or splits_rows(part, self.rows))

    def _handed_on(self, part: Any) -> set[str]:
        inner = next(filter(self.may_split, parts(part)[1:]), None)
        if not _is_router(part):
            if inner is not None:
                raise _lost(inner, self.structure)
            return set()
        if is_a(part, *_KEEP_WEIGHTS):
            return set() if inner is None else {_ORIGIN}
        has_origin = inner is not None or self.swaps
        return {name for name, is_needed in ((_ORIGIN, has_origin), (_WEIGHT, self.has_weights)) if is_needed}

    def prepare(self, part: Any, must_receive: bool = False) -> None:
        hands_on = self._handed_on(part)
        for member in members(part) if hands_on else ():
            # A stack hands its last estimator all metadata, requested or not.
            is_last = member is getattr(part, "final_estimator", None)
            self.prepare(member, _ORIGIN in hands_on and (is_last or self.swaps))
        if hands_on:
            _request_own_weights(part)
            is_plain = "cv" not in settings(part) and not self.swaps
        else:
            is_plain = _request_weights(part)
        if must_receive or self.may_split(part) or not is_plain:
            takes_weights = _fit_takes_weights(part) or (self.swaps and _WEIGHT in hands_on)
            self.subclasses.append(_receiver(type(part), self.structure, hands_on, takes_weights))
            part.__class__ = self.subclasses[-1]


def _with_own_classes(estimator: Any, subclasses: list[type]) -> Any:
    """A copy in which each subclass has given way to its base, also in the clones that the fit has made."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and value in subclasses:
                return operator.getitem, (value.__bases__, 0)
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(estimator)
    return pickle.loads(file.getbuffer())


def fitted(estimator: Any, x: Any, y: Any, weight: Any, origin: np.ndarray, structure: Structure | None) -> Any:
    """Fit a private copy of an estimator. `structure` is None if inner splits have nothing to keep."""
    every_part = parts(estimator)
    every_grid = [grid for part in every_part for grid in grids(part)]
    searched = {name.rpartition("__")[2] for grid in every_grid for name in grid}
    preparation = _Preparation(structure, len(y), weight is not None, searched, bool(estimators_in(every_grid)))
    arguments = {} if weight is None else {_WEIGHT: weight}
    if any(map(preparation.may_split, every_part)):
        arguments[_ORIGIN] = origin
    if not arguments:
        estimator.fit(x, y)
        return estimator
    for part in every_part:
        if is_a(part, "Pipeline"):
            part.memory = None  # A pipeline's cache could not name a subclass that is made here.
    with config_context(enable_metadata_routing=True):
        preparation.prepare(estimator)
        estimator.fit(x, y, **arguments)
    return _with_own_classes(estimator, preparation.subclasses) if preparation.subclasses else estimator
