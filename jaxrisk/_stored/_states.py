"""An object's state: its fields by name, without those that have their defaults. A few kinds say it more plainly."""

import dataclasses
import pickle
from typing import Any

from jax.tree_util import Partial

from jaxrisk import losses
from jaxrisk._pytree import assign, replace
from jaxrisk._report import Results
from jaxrisk.inference._statistic import Statistic
from jaxrisk.learners._model import Model, wrapped
from jaxrisk.learners._sample import Facts, Outer, Sample
from jaxrisk.losses._measure import Loss, Measure, Score, Traits
from jaxrisk.plans._weights import FromWeights
from jaxrisk.streams._meter import Settings

State = dict[str, Any]

_MEASURES = [losses.huber(), losses.pinball(), *(getattr(losses, name) for name in losses.__all__)]
BUILT_IN: dict[Any, Any] = {measure._traits.name: measure for measure in _MEASURES if isinstance(measure, Measure)}
# Fields that may well hold a lambda, which is stored by its code.
_BY_CODE: dict[type, str] = {Statistic: "fn", FromWeights: "draw", Settings: "measures"}


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (
        isinstance(value, str | int | tuple) and type(value) is type(default) and value == default
    )


def _defaults(kind: Any) -> State:
    """Of every field, by its name in the code."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.default for field in dataclasses.fields(kind)}
    return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}


def _fields_of(value: Any) -> State:
    defaults = _defaults(type(value))
    fields = dict(zip(defaults, value, strict=True)) if isinstance(value, tuple) else vars(value)
    state = {name: part for name, part in fields.items() if name not in defaults}  # Such as a model, once it was read.
    known = {name: fields[name] for name in defaults if name in fields and not _is_same(fields[name], defaults[name])}
    return state | {name.lstrip("_"): part for name, part in known.items()}


def _with_fields(kind: Any, state: State) -> Any:
    defaults = _defaults(kind)
    in_code = {name.lstrip("_"): name for name in defaults}
    fields = {name: default for name, default in defaults.items() if default is not dataclasses.MISSING}
    fields |= {in_code.get(name, name): part for name, part in state.items()}
    if issubclass(kind, tuple):
        return kind(**fields)
    value = object.__new__(kind)
    assign(value, **fields)
    return value


def _of_measure(measure: Any) -> State:
    """A built-in one by its name and arguments, and how it was bound."""
    state = _fields_of(measure)
    state.pop("__doc__", None)
    traits = state.pop("traits", Traits())
    usual = BUILT_IN[traits.name]._traits if traits.name in BUILT_IN else Traits()
    state["traits"] = {name: part for name, part in traits._asdict().items() if part != getattr(usual, name)}
    if traits.name in BUILT_IN:
        state |= {"name": traits.name, "arguments": state.pop("fn").args}
    return state


def _as_measure(kind: type, state: State) -> Any:
    state = dict(state)
    usual = Traits()
    if "name" in state:
        built_in = BUILT_IN[state.pop("name")]
        state["fn"] = Partial(built_in.fn.func, *state.pop("arguments"))
        usual = built_in._traits
    measure = _with_fields(kind, state | {"traits": usual._replace(**state["traits"])})
    return replace(measure, __doc__=measure.fn.func.__doc__)


def as_sample(state: State) -> Sample:
    """From what its rows, facts and outer plan are, side by side."""
    facts, outer = ({name: state[name] for name in _defaults(kind) if name in state} for kind in (Facts, Outer))
    return Sample(state["x"], state["y"], state["weight"], Facts(**facts), Outer(**outer))


def state_of(value: Any) -> State:
    if type(value) is Model:
        return {"value": value._bare, "labels": value.labels, "headers": value._headers}
    if isinstance(value, Sample):
        return {"x": value.x, "y": value.y, "weight": value.weight} | _fields_of(value.facts) | _fields_of(value.outer)
    if isinstance(value, Results):
        return {"results": dict(value)}
    if isinstance(value, Loss | Score):
        return _of_measure(value)
    if name := _BY_CODE.get(type(value)):
        import cloudpickle

        state = _fields_of(value)
        return state | {name: cloudpickle.dumps(state[name])}
    return _fields_of(value)


def from_state(kind: type, state: State) -> Any:
    if kind is Model:
        return replace(wrapped(state["value"], state["labels"]), _headers=state["headers"])
    if kind is Sample:
        return as_sample(state)
    if issubclass(kind, Results):
        return kind(state["results"])
    if issubclass(kind, Loss | Score):
        return _as_measure(kind, state)
    if name := _BY_CODE.get(kind):
        return _with_fields(kind, state | {name: pickle.loads(state[name])})
    return _with_fields(kind, state)
