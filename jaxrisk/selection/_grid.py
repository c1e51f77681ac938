"""Named candidates from lists of settings."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Self

import jax
import numpy as np

from jaxrisk._pytree import is_traced
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._fit import checked_learner

_MOST_CANDIDATES = 100_000


def _label(value: Any, position: int, digits: int) -> str:
    if is_traced(value):
        return f"#{position}"
    if isinstance(value, np.ndarray | jax.Array):
        return f"#{position}" if value.ndim else _label(np.asarray(value)[()], position, digits)
    if isinstance(value, float | np.floating):
        return repr(float(f"{value:.{digits}g}"))
    if value is None or isinstance(value, str | int | np.generic | tuple | list):
        return str(value)
    return getattr(value, "__name__", f"#{position}")


def _labelled(name: str, values: Any) -> list[tuple[str, Any]]:
    scalar = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    if scalar or isinstance(values, str | Mapping | set):
        raise ValueError(f"{name} must be a list of values to try, as in {name}=[{values!r}].")
    values = list(np.asarray(values) if isinstance(values, jax.Array) and not is_traced(values) else values)
    if not values:
        raise ValueError(f"{name} is empty. List at least one value.")
    for digits in (6, 17):
        labels = [_label(value, position, digits) for position, value in enumerate(values)]
        if len(set(labels)) == len(labels):
            break
    else:
        twice = next(label for label in labels if labels.count(label) > 1)
        if not any(map(callable, values)):
            raise ValueError(f"{name} lists {twice} twice. List each value once.")
        labels = [f"#{position}" for position in range(len(values))]  # All lambdas have one name.
    return [(f"{name}={label}", value) for label, value in zip(labels, values, strict=True)]


@jax.tree_util.register_pytree_with_keys_class
class Grid(OrderedDict[Any, BaseLearner]):
    """Candidates by name. Joined with others, one whose name is taken gets a number, as in "C=1.0 (2)"."""

    def update(self, others: Any = (), /, **named: BaseLearner) -> None:  # type: ignore[override]
        for name, learner in dict(others, **named).items():
            names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
            self[next(free for free in names if self.get(free, learner) is learner)] = learner

    def __ior__(self, others: Any) -> Self:  # type: ignore[override]
        self.update(others)
        return self

    def __or__(self, others: Any) -> "Grid":  # type: ignore[override]
        return Grid(self).__ior__(others)

    def __ror__(self, others: Any) -> "Grid":  # type: ignore[override]
        return Grid(others).__ior__(self)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(name), learner) for name, learner in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], learners: Iterable[Any]) -> "Grid":
        return cls(zip(names, learners, strict=True))


def grid(make_learner: Callable[..., Any], /, **settings: Any) -> OrderedDict[str, BaseLearner]:
    """Named candidates, for every combination of some settings. The last setting varies fastest.

    Args:
        make_learner: takes one value of each setting by name, and gives a learner.
        **settings: the values to try of each.

    Returns:
        An `OrderedDict` of name to learner. Names show six digits; a value that cannot be shown, such as a traced one,
        goes by its position: `alpha=#0`. Join grids with `|`, which loses no candidate: a name that is taken gets a
        number, as in `C=1.0 (2)`.

    >>> from jaxrisk import learners
    >>> list(grid(learners.logistic, C=[0.1, 1.0], classes=[3]))
    ['C=0.1, classes=3', 'C=1.0, classes=3']
    """
    if not callable(make_learner) or not settings:
        raise ValueError("grid takes a function and lists of its arguments: grid(learners.ridge, alpha=[1, 10]).")
    count = math.prod(len(values) for values in settings.values() if isinstance(values, Sized) and np.iterable(values))
    if count > _MOST_CANDIDATES:
        raise ValueError(f"A grid can have up to {_MOST_CANDIDATES:,} candidates, but these settings make {count:,}.")
    candidates = Grid()
    for combination in itertools.product(*itertools.starmap(_labelled, settings.items())):
        labels, values = zip(*combination, strict=True)
        learner = make_learner(**dict(zip(settings, values, strict=True)))
        checked_learner(learner, "What grid's function returns")
        candidates[", ".join(labels)] = learner
    return candidates
