"""The protocol between learners and estimators, and one fit through it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._diagnostics import announce, troubles
from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.branching import fall_back, when
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.integers import check_integers
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, replace, row_count, static
from jaxrisk.data._arrays import columns, weights
from jaxrisk.data._columns import Columns, LevelsUnknown, numbered, require_numbers
from jaxrisk.data._labels import Ids, Target, targets
from jaxrisk.data._options import random_key
from jaxrisk.data._schema import Header, Labels, Schema, check_order, indexes, read, read_table
from jaxrisk.data._tables import announce_levels, with_levels
from jaxrisk.learners._lineage import Affine, Lineage, Mixing
from jaxrisk.learners._model import nan_where, schema_of, unwrapped, with_schema
from jaxrisk.losses._measure import Measure


@pytree
class Sample:
    """All `n` rows, and what one fit makes of them."""

    x: Tree
    y: Tree
    weight: jax.Array
    groups: Ids = None  # The outer plan's, for plans inside a learner.
    # If the weights are whole counts: every total they can have. Else None.
    sizes: tuple[int, ...] | None = static(default=None)
    affine: Affine | None = None
    whole: bool = static(default=False)  # These are the very weights that `_prepare` saw.
    # For plans and losses inside a learner: the rows to leave before a test if they are in time order, and the labels.
    gap: int | None = static(default=None)
    labels: Labels | None = static(default=None, repr=False)
    pair_rows: int | None = static(default=None, repr=False)  # No two classes have more rows than this, if it is known.
    factors: Weights | None = None  # `weight` as a product, for a learner that `_predicts_affinely` on many rows.
    mixing: Mixing | None = None  # In place of `affine`, once a step has done more than shift and scale.
    columns: Columns | None = static(default=None)  # If the boundary has described them.

    @property
    def described(self) -> Columns:
        return self.columns or numbered(sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x)))

    @property
    def lineage(self) -> Lineage:
        """None if no linear step came just before."""
        return self.mixing or self.affine

    @property
    def weights(self) -> Weights:
        """For sums over rows that need not hold a replicate's `weight` whole."""
        return self.factors or Weights.of(self.weight)

    @property
    def features(self) -> jax.Array:
        return columns(self.x)

    @property
    def source(self) -> jax.Array:
        """The columns that shared work is about."""
        return self.features if self.affine is None else self.affine.source


@pytree
class Unshared:
    """The state of a learner whose features differ between replicates: take the fast path that needs no shared work."""


class Fit(NamedTuple):
    model: Tree
    prediction: Tree  # For all `n` rows of the sample.
    info: dict[str, jax.Array]
    exact: Any = True  # A `Flag`: if false, the rest is void and the plain path must be taken. None once settled.


Effect = Literal["fixed", "linear", "general"]


class BaseLearner:
    """The type of every learner. For one of your own, use `jaxrisk.Learner`."""

    _follows_affine: ClassVar[bool] = False  # Its shared work survives linear steps, through `Sample.affine`.
    _follows_mixing: ClassVar[bool] = False  # Likewise through `Sample.mixing`.
    _takes_unshared: ClassVar[bool] = False  # It has a fast path for after any step.
    _takes_gaps: ClassVar[bool] = False  # `x` may hold NaN.
    _ignores_constants: ClassVar[bool] = False  # A column that is constant in training never moves a prediction.
    _learns_from_y: ClassVar[bool] = True
    _is_always_exact: ClassVar[bool] = False  # So its shared work is worth using whatever step comes next.
    # Its predictions are a matrix times the features, plus a constant. Many rows can then be scored in blocks.
    _predicts_affinely = False

    def fit(self, key: jax.Array, x: Tree, y: Tree, weight: ArrayLike | None = None) -> Tree:
        """The model of these rows. Weight 0: the row is absent. Weight 2: it is there twice."""
        return fit(key, self, x, y, weight)

    @public
    def predict(self, model: Tree, x: Tree) -> Tree:
        """One entry for each row. Classifiers give scores of shape `(rows, classes)`."""
        return predictions(self, model, _features([self], self._target, x, None, schema_of(model))[0])

    @property
    def _target(self) -> Target:
        """What it takes as `y`, and what it predicts."""
        return Target()

    def _bind(self, later: Sequence["BaseLearner"]) -> "BaseLearner":
        """On the host, once: this learner as a step of a pipeline, which ends with these."""
        return self

    @property
    def _members(self) -> Sequence["BaseLearner"]:
        """The learners inside it that get the very `x` that it does."""
        return ()

    def _passes_on(self, columns: Columns) -> Columns | None:
        """Refuse columns that it cannot take. A step also describes those that it makes, if it can."""
        for member in self._members:
            member._passes_on(columns)
        if not self._members:
            require_numbers(columns, "the learner", self._takes_gaps)
            announce([[c.name for c in columns if c.kind == "category" and len(c.levels) > 2]], ["categorical"])
        return None

    def _effect(self, sample: Sample) -> Effect:
        """As a step: "fixed" gives every replicate the same features, and "linear" is a `LinearStep`."""
        return "general"

    def _prepare(self, key: jax.Array, sample: Sample) -> Tree:
        """Work on all rows that replicates share, or None. It may change their answers by rounding only."""
        return None

    def _train(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        """One fit. Without `state` it is the plain path, which is always exact; so is the fit of a `whole` sample.

        Any other fit with `state` runs under `vmap`.
        """
        raise NotImplementedError

    def _predict(self, model: Tree, x: Tree) -> Tree:
        raise NotImplementedError


class LinearStep(Protocol):
    def _lineage(self, state: Tree, fit: Fit, sample: Sample) -> Lineage:
        """That of the features which this fit has made."""


@runtime_checkable
class HasLikelihood(Protocol):
    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of a fit, and its effective number of parameters."""


def likelihood(learner: BaseLearner, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
    if not isinstance(learner, HasLikelihood):
        raise ValueError(
            f"{type(learner).__name__} states no likelihood. Information criteria take ridge, lasso and logistic; "
            "compare other learners with select."
        )
    return learner._likelihood(fit, sample)


def prepared(learner: BaseLearner, key: jax.Array, sample: Sample) -> Tree:
    """The shared work of a learner inside another, whose features may differ between replicates."""
    if sample.lineage is None or (learner._follows_mixing if sample.mixing else learner._follows_affine):
        return learner._prepare(key, sample)
    return unshared(learner)


def unshared(learner: BaseLearner) -> Unshared | None:
    return Unshared() if learner._takes_unshared else None


def plain_fit(learner: BaseLearner, key: jax.Array, sample: Sample) -> Fit:
    return learner._train(None, key, replace(sample, affine=None, mixing=None, whole=False))


def exact_fit(learner: BaseLearner, state: Tree, key: jax.Array, sample: Sample) -> Fit:
    """The fit of a learner inside another: the fast path, or in its place the plain one."""
    fit = plain_fit(learner, key, sample) if state is None else learner._train(state, key, sample)
    if fit.exact is True:
        return fit
    return Fit(*fall_back(~fit.exact, fit[:3], lambda *args: plain_fit(*args)[:3], learner, key, sample))


def exact_if_whole(learner: BaseLearner, fit: Fit, key: jax.Array, sample: Sample) -> Fit:
    """For a fast path that also pays on all rows, where no caller would refit."""
    if not sample.whole:
        return fit
    return Fit(*when(~fit.exact, lambda: learner._train(None, key, replace(sample, whole=False))[:3], fit[:3]))


def checked_learner(learner: object, name: str = "learner") -> BaseLearner:
    if not isinstance(learner, BaseLearner):
        raise ValueError(
            f"{name} must be a learner, such as learners.ridge() or jaxrisk.Learner(fit, predict), "
            f"but it is {learner!r}."
        )
    return learner


def common_target(learners: Sequence[BaseLearner]) -> Target:
    return Target.common([learner._target for learner in learners])


@jax.jit
def _fit_and_score(
    data: tuple[Tree, Tree], like: Sample, learners: Sequence[BaseLearner], losses: Sequence[Callable]
) -> Tree:
    sample = replace(like, x=data[0], y=data[1], weight=jnp.ones(row_count(data)), sizes=(row_count(data),))
    fits = [plain_fit(learner, jax.random.key(0), sample) for learner in learners]
    return [loss(fit.prediction, sample.y) for fit in fits for loss in losses]


def check_users_integers(learners: Sequence[BaseLearner], sample: Sample, measures: Sequence[Measure] = ()) -> None:
    """Look at what the user's own learners and losses do with integer data."""
    own = [learner for learner in learners if learner._target.own]
    own_measures = [measure for measure in measures if measure._traits.name is None]
    if own or own_measures:
        like = replace(sample, x=None, y=None, weight=None)
        check_integers(_fit_and_score, (sample.x, sample.y), like, own or learners[:1], own_measures)


def _accepted(learners: Sequence[BaseLearner], matrix: Any, columns: Columns) -> Columns:
    """`columns`, once every learner has taken them, with the levels that their steps have asked for."""
    try:
        for learner in learners:
            learner._passes_on(columns)
    except LevelsUnknown as error:
        if (listed := with_levels(matrix, columns, error.columns)) is None:
            raise ValueError(str(error)) from None
        return _accepted(learners, matrix, listed)
    return columns


def _features(
    learners: Sequence[BaseLearner], target: Target, x: Tree, rows: int | None, fitted: Schema | None
) -> tuple[Tree, Header | None]:
    """`x` as these learners take it, lined up with a `fitted` model's, and its header."""
    old = fitted and fitted.x
    table = read_table(x, rows, old) if (old.columns if old else target.reads_columns) else None
    if table is None:
        return read(x, "x", rows, target.own, old, target.picks_columns)
    (matrix, header), columns = table, cast(Columns, table[1].columns)
    if old and old.columns:
        now = tuple(
            column._replace(gaps=column.gaps or new.gaps) for column, new in zip(old.columns, columns, strict=True)
        )
        if any(column.gaps and not before.gaps for column, before in zip(now, old.columns, strict=True)):
            _accepted(learners, matrix, now)
        return matrix, old
    columns = _accepted(learners, matrix, columns)
    announce_levels(columns, len(matrix))
    return matrix, header._replace(columns=columns)


def checked_sample(
    learners: Sequence[BaseLearner],
    x: Tree,
    y: Tree,
    weight: ArrayLike | None = None,
    fitted: Schema | None = None,
    others: Mapping[str, np.ndarray] = {},
    target: Target | None = None,
) -> tuple[Sample, Schema]:
    """A user's data as a sample, lined up with a `fitted` model's, and its own schema.

    `others` are the pandas indexes of the call's other arguments. `target` stands in for the learners' own.
    """
    target = target or common_target(learners)
    arrays, schema = targets(y, target, fitted and fitted.y)
    n = row_count(arrays)
    features, header = _features(learners, target, x, n, fitted)
    sample = Sample(features, arrays, weights(weight, "weight", n), None, (n,) if weight is None else None)
    check_order({**indexes(x=x, y=y, weight=weight), **others})
    if target.neighbours and weight is not None and fitted is None and not is_traced(sample.weight):
        found = np.asarray(sample.weight)
        announce(
            [{"k": target.neighbours, "mean": found[found > 0].mean()}], ["weights_too_light", "weights_too_heavy"]
        )
    if target.margins and (target.classes or 0) > 2 and not is_traced(arrays):
        largest = int(np.sort(np.bincount(arrays))[-2:].sum())
        step = 2 ** max(largest.bit_length() - 3, 4)  # Rounded up, so that like data shares a compiled program.
        sample = replace(sample, pair_rows=largest + -largest % step)
    sample = replace(sample, labels=schema.labels if schema.is_recoded else None, columns=header and header.columns)
    return sample, schema._replace(x=header)


@compiled
def predictions(learner: BaseLearner, model: Tree, x: Tree) -> Tree:
    return learner._predict(unwrapped(model), x)


@compiled
def fit_sample(key: jax.Array, learner: BaseLearner, sample: Sample) -> tuple[Tree, dict[str, jax.Array]]:
    model, _, info, _ = plain_fit(learner, key, sample)
    if learner._target.classes is not None:  # Traced labels could not be checked on the host.
        bad = jnp.any((sample.weight > 0) & ((sample.y < 0) | (sample.y >= learner._target.classes)))
        model = nan_where(bad, model)
    return model, info


@public
def fit(key: jax.Array, learner: BaseLearner, x: Tree, y: Tree, weight: ArrayLike | None = None) -> Tree:
    """Fit once, with the same input handling as the estimators. The model remembers labels and column names.

    >>> from jaxrisk import learners
    >>> model = fit(jax.random.key(0), learners.ridge(0.0), [[0], [1], [2]], [1, 3, 5])
    >>> round(float(model.coef[0]), 4), round(float(model.intercept), 4)
    (2.0, 1.0)
    """
    sample, schema = checked_sample([checked_learner(learner)], x, y, weight)
    check_users_integers([learner], sample)
    model, info = fit_sample(random_key(key), learner, sample)
    announce([info], troubles("fit"))
    return with_schema(model, schema)
