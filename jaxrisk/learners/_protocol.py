"""The protocol between learners and estimators, and fits through it."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import fall_back
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import is_small
from jaxrisk._pytree import Flag, Tree, pytree, replace
from jaxrisk.data._columns import Columns, refuse_categories, require_numbers
from jaxrisk.data._labels import Target
from jaxrisk.learners._lineage import Lineage
from jaxrisk.learners._sample import Sample


class Fit(NamedTuple):
    model: Tree
    prediction: Tree  # For all `n` rows of the sample.
    info: dict[str, jax.Array]
    exact: Any = None  # A flag, if the fit may be void. Where it is false, the plain fit must take its place.


class Shared(NamedTuple):
    """Work on all rows. It may change a replicate's answer by rounding only."""

    state: Tree = None  # For `_fit_replicate`. Without one, replicates take the plain fit.
    all_rows: Fit | None = None  # If that work has fitted them anyway.


@pytree
class Unshared:
    """The state of a learner whose features differ between replicates, so that they can share nothing."""


class Tags(NamedTuple):
    """What a learner promises, so that pipelines and estimators can spare it work."""

    follows_lineage: bool = False  # It may be asked to share work after linear steps.
    shares_without_y: bool = False  # It may be asked to when each replicate has other targets.
    fits_unshared: bool = False  # With the state `Unshared`, it has a quicker way than the plain fit.
    is_always_exact: bool = False  # So its shared work is worth using, whatever step comes next.
    ignores_constants: bool = False  # A column that is constant in training never moves a prediction.
    predicts_affinely: bool = False  # A matrix times the features, plus a constant: many rows can go in blocks.
    runs_in_numpy: bool = False  # Its plain fit and its shared work are written against `xp`, and need no key.
    standardizes: bool = False  # It gives columns a variance of 1, on which a later penalty then depends.
    takes_missing: bool = False  # `x` may hold NaN.
    learns_from_x: bool = True
    learns_from_y: bool = True
    averages_scores: bool = False  # Of its members, whose own rule of deciding then plays no part.


Effect = Literal["fixed", "linear", "general"]


class Fitter:
    """A learner as estimators see it. One that has `_fit` and `_predict` works everywhere."""

    _tags = Tags()
    # Of the candidates that it chooses among. They stay on the host, so that new ones compile nothing.
    _names: tuple[str, ...] | None = None

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        """The plain fit, which depends on its training rows alone."""
        raise NotImplementedError

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared()

    def _fit_replicate(self, state: Any, key: jax.Array, sample: Sample) -> Fit:
        """A fit from the shared work. It runs under `vmap`."""
        raise NotImplementedError

    def _predict(self, model: Tree, x: Tree) -> Tree:
        raise NotImplementedError

    @property
    def _target(self) -> Target:
        """What it takes as `y`, and what it predicts."""
        return Target()

    @property
    def _members(self) -> Sequence["Fitter"]:
        """The learners inside it that get the very `x` that it does."""
        return ()

    @property
    def _last(self) -> "Fitter":
        """The learner after any steps."""
        return self

    @property
    def _spared(self) -> tuple[Hashable, ...]:
        """The columns that are no features of its, and that the steps before it must leave alone."""
        return tuple(dict.fromkeys(column for member in self._members for column in member._spared))

    def _passes_on(self, columns: Columns) -> Columns | None:
        """Refuse columns that it cannot take. A step also describes those that it makes, if it can."""
        for member in self._members:
            member._passes_on(columns)
        if not self._members:
            require_numbers(columns, "the learner", self._tags.takes_missing)
            refuse_categories([c.name for c in columns if c.kind == "category" and len(c.levels) > 2])
        return None

    def _shrinks(self, sample: Sample) -> Flag | None:
        """Whether a penalty shrinks its coefficients. None if its model has none."""
        return None

    def _bind(self, later: Sequence["Fitter"]) -> Any:
        """On the host, once: this learner as a step of a pipeline, which ends with these."""
        return self

    def _effect(self, sample: Sample) -> Effect:
        """As a step: "fixed" gives every replicate the same features, and "linear" is a `LinearStep`."""
        return "general"


class LinearStep(Protocol):
    def _lineage(self, state: Tree, fit: Fit, sample: Sample) -> Lineage:
        """That of the features which this fit has made."""


@runtime_checkable
class HasLikelihood(Protocol):
    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of a fit, and its effective number of parameters."""


def likelihood(learner: Fitter, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
    if not isinstance(learner, HasLikelihood):
        raise ValueError(
            f"{type(learner).__name__} states no likelihood. Information criteria take ridge, lasso, elastic_net, "
            "logistic, glm and cox; compare other learners with select."
        )
    return learner._likelihood(fit, sample)


class Stepper(Protocol):
    """A pytree that finds the fit without a row from the fit on all, at a cost that does not grow with the rows."""

    def without(self, row: jax.Array) -> tuple[Tree, jax.Array]:
        """The model, and whether it is close enough to count as exact."""


@runtime_checkable
class HasOneStep(Protocol):
    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper] | None:
        """Also the fit on all rows. None if every row has to be refitted."""


def one_step(learner: Fitter, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper] | None:
    if not isinstance(learner, HasOneStep):
        raise ValueError(
            f"LeaveOneOut(approximate=True) takes the linear learners and a convex minimize, but not "
            f"{type(learner).__name__}. Use the exact LeaveOneOut(), or plans.KFold."
        )
    return learner._one_step(key, _for_plain_fit(learner, sample))


def _for_plain_fit(learner: Fitter, sample: Sample) -> Sample:
    """A scaling tells how many digits the features had before they were centred."""
    return replace(sample, lineage=sample.scaling if learner._tags.follows_lineage else None)


def runs_in_numpy(learner: Fitter, sample: Sample) -> bool:
    """Whether a fit that runs once is better off there, if its inputs are concrete."""
    return learner._tags.runs_in_numpy and is_small((sample.x, sample.y))


def unshared(learner: Fitter) -> Unshared | None:
    return Unshared() if learner._tags.fits_unshared else None


def shared_work(learner: Fitter, key: jax.Array, sample: Sample) -> Shared:
    """As much as a learner can use, given that features or targets may differ between replicates."""
    tags = learner._tags
    if (sample.outer.shuffles_y and not tags.shares_without_y) or (sample.lineage and not tags.follows_lineage):
        return Shared(unshared(learner))
    if xp.in_numpy() and not tags.runs_in_numpy:
        return _compiled_shared_work(learner, key, sample)
    return learner._share(key, sample)


def plain_fit(learner: Fitter, key: jax.Array, sample: Sample) -> Fit:
    if xp.in_numpy() and not learner._tags.runs_in_numpy:
        return _compiled_plain_fit(learner, key, sample)
    return learner._fit(key, _for_plain_fit(learner, sample))


_compiled_shared_work = deferred(shared_work)
_compiled_plain_fit = deferred(plain_fit)


def replicate_fit(learner: Fitter, state: Tree, key: jax.Array, sample: Sample) -> Fit:
    """From the shared work if there is any, so it may not be exact."""
    return plain_fit(learner, key, sample) if state is None else learner._fit_replicate(state, key, sample)


def exact_fit(learner: Fitter, state: Tree, key: jax.Array, sample: Sample) -> Fit:
    """The fit of a learner inside another: from the shared work, or in its place the plain one."""
    fit = replicate_fit(learner, state, key, sample)
    if fit.exact is None:
        return fit
    return fall_back(~fit.exact, fit._replace(exact=None), plain_fit, learner, key, sample)
