"""The coefficients of many fits of one pipeline, in the units of the user's table.

Each column on its way through the steps is a polynomial in the table's own terms, whose factors have an entry for each
fit. The last learner's coefficients then combine those polynomials. A factor is NaN in a fit that cannot tell it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.host import namespace
from jaxrisk._pytree import Tree
from jaxrisk.learners._baseline import Proportional
from jaxrisk.learners._model import Linear, Rates
from jaxrisk.learners.objectives._ordinal import FAR, Ordered
from jaxrisk.learners.steps._impute import Imputer
from jaxrisk.learners.steps._interactions import Products
from jaxrisk.learners.steps._one_hot import Encoder
from jaxrisk.learners.steps._pca import Components
from jaxrisk.learners.steps._polynomial import Powers
from jaxrisk.learners.steps._splines import Knots
from jaxrisk.learners.steps._standardize import Scaler
from jaxrisk.learners.steps._step import StepModel
from jaxrisk.learners.steps._target_encode import Encodings

_MOST_TERMS = 2000  # In the product of two columns.
_SCALED = "they are made from columns that each refit scales in its own way"


class Variable(NamedTuple):
    """Variables sort as their columns do."""

    place: tuple[int, ...]
    name: str
    owner: Hashable = None  # A dummy's categorical column.


Term = tuple[Variable, ...]  # Their product. The empty one is the intercept.
Polynomial = dict[Term, Any]
_ONE: Polynomial = {(): 1}


def name_of(term: Term) -> str:
    return "*".join(v.name + f"^{power}" * (power > 1) for v, power in Counter(term).items()) or "(intercept)"


def _parts(model: Tree) -> list[Tree]:
    """The steps' models and the last one, also from inside a tuned learner."""
    if type(model) is tuple:
        return [*model[:-1], *_parts(model[-1])]
    return _parts(model.model) if hasattr(model, "_holds_winner") else [model]


def _is_selection(step: Tree) -> bool:
    return hasattr(step, "dtype") and step.ndim == 1 and step.dtype.kind == "i"


def _arrays(model: Tree) -> list[list[jax.Array]]:
    """For each part, those that bear on the coefficients."""

    def of_step(step: Tree) -> list[jax.Array]:
        if isinstance(step, Scaler):
            return [xp.concatenate(list(map(xp.ravel, jax.tree.leaves(part)))) for part in step]
        if isinstance(step, Components):
            return [step.mean, step.components]
        if isinstance(step, Knots):
            return [step.knots]
        return [step.kept] if isinstance(step, Encoder) else [step] if _is_selection(step) else []

    *steps, last = _parts(model)
    last = last._linear if isinstance(last, Rates | Proportional) else last
    own = [last.intercept] if isinstance(last, Linear) else [last.thresholds] if isinstance(last, Ordered) else []
    return [*map(of_step, steps), [last.coef, *own]]


def is_readable(model: Tree) -> bool:
    """Whether all its steps are built-in ones."""
    return all(isinstance(step, StepModel | Scaler) or _is_selection(step) for step in _parts(model)[:-1])


def numbers_of(model: Tree) -> jax.Array:
    """All that a fit has to keep, as one vector."""
    return xp.concatenate([xp.asarray(array, float).ravel() for arrays in _arrays(model) for array in arrays])


def _sum(parts: Iterable[tuple[Any, Polynomial]]) -> Polynomial:
    """Of polynomials, each times its factor."""
    total: Polynomial = {}
    for factor, polynomial in parts:
        for term, value in polynomial.items():
            total[term] = total.get(term, 0) + factor * value
    return total


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    """A dummy is its own square, and two of one column are never both 1."""

    def terms() -> Iterator[tuple[Any, Polynomial]]:
        for (first, factor), (second, other) in product(a.items(), b.items()):
            dummies = {variable for variable in first + second if variable.owner is not None}
            if len({dummy.owner for dummy in dummies}) == len(dummies):
                term = [variable for variable in first + second if variable.owner is None] + list(dummies)
                yield factor, {tuple(sorted(term, key=lambda variable: variable.place)): other}

    return _sum(terms())


class Reading:
    """Follows the columns through the steps. `numbers` has a row for each fit, and the first is that on all rows."""

    def __init__(self, model: Tree, numbers: jax.Array, names: tuple[Hashable, ...]) -> None:
        self.xp = namespace(numbers)
        self.references: list[str] = []  # The level that each categorical column's others are compared with.
        self.unlike: dict[Variable, str] = {}  # Those that mean something else in each fit, and why.
        shapes = [[array.shape for array in arrays] for arrays in jax.eval_shape(lambda: _arrays(model))]
        ends = np.cumsum([np.prod(shape, dtype=int) for part in shapes for shape in part])
        blocks = iter(self.xp.split(numbers, ends[:-1], axis=1))
        # The fits go last, so that an index picks a column.
        arrays = [[next(blocks).T.reshape(*shape, len(numbers)) for shape in part] for part in shapes]
        *steps, self.last = _parts(model)
        self.coef, *self.intercept = arrays[-1]
        self.cuts: Any = self.intercept.pop() if isinstance(self.last, Ordered) else None
        self.selects = any(map(_is_selection, steps))
        self.columns: list[Polynomial] = [{(Variable((place,), _shown(name)),): 1} for place, name in enumerate(names)]
        for step, own in zip(steps, arrays, strict=False):
            self.columns = self._after(step, *own)

    @property
    def has_intercept(self) -> bool:
        return bool(self.intercept) and not isinstance(self.last, Proportional)

    def coefficients(self) -> Polynomial:
        """Each has an axis for the outputs, if there are several, and then one for the fits."""
        spared = getattr(self.last, "_place", None)
        columns = [column for place, column in enumerate(self.columns) if place != spared]
        found = _sum(zip([*self.coef, *self.intercept], columns + [_ONE] * len(self.intercept), strict=True))
        return dict(sorted(found.items(), key=lambda item: (len(item[0]), [v.place for v in item[0]])))

    @property
    def scale(self) -> str:
        """What a coefficient changes, unless that is a value or a class's log odds."""
        if isinstance(self.last, Proportional):
            return "the log hazard"
        return "the log odds of a higher class" if isinstance(self.last, Ordered) else ""

    def thresholds(self, constant: Any) -> Any:
        """Of an ordinal model whose columns add up to that `constant` term. NaN beside an end class without rows."""
        return self.xp.where(abs(self.cuts) < FAR / 2, self.cuts - constant, np.nan)

    def _new(self, source: Polynomial, number: int, name: Hashable, owner: Hashable = None) -> Variable:
        """It stands just after the last variable that `source` has."""
        return Variable((*max(variable.place for term in source for variable in term), number), _shown(name), owner)

    def _after(self, step: Tree, *arrays: Any) -> list[Polynomial]:
        columns = self.columns
        if isinstance(step, Scaler):
            each = zip(columns, *arrays, strict=True)
            return [_sum([(1 / scale, column), (-mean / scale, _ONE)]) for column, mean, scale in each]
        if not isinstance(step, StepModel):
            return [_sum((chosen == place, column) for place, column in enumerate(columns)) for chosen in arrays[0]]
        arrangement = step._arrangement
        names = [
            c.name for source, c in zip(arrangement.order, arrangement.columns, strict=True) if source >= len(columns)
        ]
        made = self._made(step, [columns[place] for place in arrangement.chosen], names, *arrays) if names else []
        return [(*columns, *made)[source] for source in arrangement.order]

    def _made(self, step: StepModel, chosen: list[Polynomial], names: list[Hashable], *arrays: Any) -> list[Polynomial]:
        taken = step._arrangement.taken
        if isinstance(step, Imputer):  # An indicator follows its column.
            old = dict(zip((column.name for column in taken), chosen, strict=True))
            made: list[Polynomial] = []
            for name in names:
                made.append(old[name] if name in old else {(self._new(made[-1], -1, name),): 1})
            return made
        if isinstance(step, Encoder):
            return self._dummies(step, chosen, names, *arrays)
        if isinstance(step, Components):
            mean, components = arrays
            centred = [_sum([(1, column), (-level, _ONE)]) for column, level in zip(chosen, mean, strict=True)]
            return [_sum(zip(loadings, centred, strict=True)) for loadings in components]
        if isinstance(step, Products):
            factors = [[self.columns[place] for place in pair] for pair in step._pairs]
            return [*chosen, *map(self._product, factors, names[1:])]
        if isinstance(step, Powers):
            factors = [[chosen[place] for place in term] for term in step._products]
            return [*chosen, *map(self._product, factors, names[len(chosen) :])]
        if isinstance(step, Knots):
            return self._curves(chosen, names, *arrays)
        sources = chosen if len(names) == len(chosen) else [_sum((1, column) for column in chosen)] * len(names)
        is_encoded = isinstance(step, Encodings)
        made = []
        for number, (source, name) in enumerate(zip(sources, names, strict=True)):
            variable = self._new(source, number, f"{'encoded' if is_encoded else 'transformed'} {_shown(name)}")
            if is_encoded or not self._is_plain(source):
                self.unlike[variable] = "each refit has its own encodings" if is_encoded else _SCALED
            made.append({(variable,): 1})
        return made

    def _is_plain(self, column: Polynomial) -> bool:
        """Whether it is the same in every fit, as far as its factors show."""
        factors = column.values()
        if any(isinstance(factor, jax.core.Tracer) for factor in factors):
            return False
        return all(np.ptp(factor) == 0 for factor in factors) and not any(v in self.unlike for t in column for v in t)

    def _product(self, factors: list[Polynomial], name: Hashable) -> Polynomial:
        if np.prod([len(factor) for factor in factors]) <= _MOST_TERMS:
            return reduce(_times, factors)
        variable = self._new(factors[-1], 0, name)
        self.unlike |= {v: _SCALED for factor in factors for term in factor for v in (*term, variable)}
        return {(variable,): 1}

    def _dummies(self, step: Encoder, chosen: list[Polynomial], names: list[Hashable], kept: Any) -> list[Polynomial]:
        """The first level's dummy is 1 less the others, which makes their coefficients contrasts with it."""
        known = iter(self.xp.where(kept > 0, 1.0, np.nan))
        unused = iter(names)
        made: list[Polynomial] = []
        for column, source in zip(step._arrangement.taken, chosen, strict=True):
            count = len(column.levels) + bool(column.missing) - step._drop_first
            own = [(self._new(source, level, next(unused), column.name), next(known)) for level in range(count)]
            self.references.append(f"{column.label}={column.levels[0]}")
            if step._drop_first:  # If the first of these is not kept, it may have become the reference.
                made += [{(dummy,): is_known * own[0][1], (): 0 * own[0][1]} for dummy, is_known in own]
            else:
                made.append({(): own[0][1]} | {(dummy,): -own[0][1] for dummy, _ in own[1:]})
                made += [{(dummy,): is_known} for dummy, is_known in own[1:]]
        return made

    def _curves(self, chosen: list[Polynomial], names: list[Hashable], knots: Any) -> list[Polynomial]:
        """A spline of a scaled column is that of the column, over the scale."""
        unused = iter(names)
        made: list[Polynomial] = []
        for source, own in zip(chosen, knots, strict=True):
            terms = [term for term in source if term]
            scale = source[terms[0]] if len(terms) == 1 else 1
            curves = [self._new(source, number, next(unused)) for number in range(len(own) - 1)][1:]
            made.append(source)
            made.extend({(curve,): scale} for curve in curves)
            if not (self._is_plain(source) and all(self._is_plain({(): knot}) for knot in own)):
                reason = "each refit has knots of its own. Give splines fixed knots, before standardize"
                self.unlike |= dict.fromkeys([*curves, *(variable for term in terms for variable in term)], reason)
        return made


def _shown(name: Hashable) -> str:
    return f"x[{name}]" if isinstance(name, int) else str(name)
