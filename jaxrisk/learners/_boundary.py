"""Where a user's learner and data meet, and become a `Sample`; and one fit or prediction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._diagnostics import troubles, warn_or_raise
from jaxrisk._host_call import NOT_IN_TRACE, check_call, needed_call
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.compiling import awaited, compiled
from jaxrisk._numerics.host import once
from jaxrisk._numerics.integers import check_integers
from jaxrisk._pytree import Tree, is_traced, replace, row_count
from jaxrisk.data._arrays import weights
from jaxrisk.data._columns import Columns, LevelsUnknown, places_of
from jaxrisk.data._labels import Target, targets
from jaxrisk.data._options import Key, random_key
from jaxrisk.data._rounding import check_residuals
from jaxrisk.data._rows import check_order, indexes
from jaxrisk.data._schema import Header, Schema, read, read_table
from jaxrisk.data._tables import with_levels
from jaxrisk.learners._hosting import HostLink, StoredRows, expect, is_estimator, lent, own_rows, users_rows
from jaxrisk.learners._model import nan_where, portable, schema_of, unwrapped, with_schema, wrapped
from jaxrisk.learners._protocol import Fitter, plain_fit, runs_in_numpy
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import Measure


@runtime_checkable
class _Host(Protocol):
    """The learner of a scikit-learn estimator."""

    def _check_columns(self, x: Any) -> None: ...

    def _predict_directly(self, estimator: Any, x: Any, labels: Any) -> Tree: ...


def common_target(learners: Sequence[Fitter]) -> Target:
    return Target.common([learner._target for learner in learners])


@jit()
def _fit_and_score(
    data: tuple[Tree, Tree], like: Sample, learners: Sequence[Fitter], losses: Sequence[Callable]
) -> Tree:
    sample = replace(like, x=data[0], y=data[1], weight=jnp.ones(row_count(data))).told(sizes=(row_count(data),))
    fits = [plain_fit(learner, jax.random.key(0), sample) for learner in learners]
    return [loss(fit.prediction, sample.y) for fit in fits for loss in losses]


def check_users_integers(learners: Sequence[Fitter], sample: Sample, measures: Sequence[Measure] = ()) -> None:
    """Look at what the user's own learners and losses do with integer data."""
    own = [learner for learner in learners if learner._target.own]
    own_measures = [measure for measure in measures if measure._traits.name is None]
    if own or own_measures:
        like = replace(sample, x=None, y=None, weight=None)
        check_integers(_fit_and_score, (sample.x, sample.y), like, own or learners[:1], own_measures)


def _accepted(learners: Sequence[Fitter], matrix: Any, columns: Columns) -> Columns:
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
    learners: Sequence[Fitter], target: Target, x: Tree, rows: int | None, fitted: Schema | None
) -> tuple[Tree, Header | None]:
    """`x` as these learners take it, lined up with a `fitted` model's, and its header."""
    old = fitted and fitted.x
    if not target.reads_arrays:
        return np.zeros((own_rows(x, rows)[1], 1), np.float32), None
    if not old and not any(learner._tags.learns_from_x for learner in learners) and (table := read_table(x, rows)):
        return table[0], table[1] if table[1].names[0] else None  # The model of an array stays bare.
    table = read_table(x, rows, old) if (old.columns if old else target.reads_columns) else None
    if table is None:
        return read(x, "x", rows, target.own, old, target.picks_columns)
    matrix, header = table
    columns = cast(Columns, table[1].columns)
    if old and old.columns:
        now = tuple(
            column._replace(missing=column.missing or new.missing)
            for column, new in zip(old.columns, columns, strict=True)
        )
        if any(column.missing and not before.missing for column, before in zip(now, old.columns, strict=True)):
            _accepted(learners, matrix, now)
        return matrix, old
    return matrix, header._replace(columns=_accepted(learners, matrix, columns))


def _check_counts(weight: np.ndarray, k: int) -> None:
    """Weights on another scale than counts of rows would leave `knn` with all rows, or with the nearest alone."""
    mean = weight[weight > 0].mean()
    if mean < 0.4 or 2 < k <= mean:
        effect = "it would average far more than k rows" if mean < 0.4 else "the nearest row alone would decide"
        raise ValueError(
            f"knn takes rows until their weights sum to k={k}, and these average {mean:.3g}, so {effect}. Divide the "
            "weights by their mean, or if they count copies of rows, choose a larger k."
        )


def _nodes(tree: Tree, kind: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda node: isinstance(node, kind)) if isinstance(node, kind)]


def _averages(learners: Tree) -> bool:
    """Whether some part's scores are averaged, and so must be left as they are."""

    def does(node: object) -> bool:
        return isinstance(node, Fitter) and node._tags.averages_scores

    return any(map(does, jax.tree.leaves(learners, does)))


def _learns_from_y(learner: Fitter) -> bool:
    """Of built-in learners. A user's own may do with `x` in its place what it likes."""
    last = learner._last
    return (
        any(map(_learns_from_y, last._members)) if last._members else last._tags.learns_from_y and not last._target.own
    )


def _check_without_targets(learners: Sequence[Fitter], target: Target) -> None:
    if target.hosted or any(map(_learns_from_y, learners)):
        raise ValueError(
            "y is missing. Only steps and learners of your own can do without targets: a Learner, minimize or "
            "gradient_descent."
        )


def _check_exposure(learners: Sequence[Fitter], matrix: Tree, header: Header | None) -> None:
    wanted = tuple(
        column for learner in learners if learner._target.outcome != "survival" for column in learner._spared
    )
    if wanted and header and header.columns and not is_traced(matrix):
        for place in places_of(wanted, header.columns, "exposure"):
            if (bad := ~(np.asarray(matrix)[:, place] > 0)).any():
                raise ValueError(
                    f"The exposure {header.columns[place].name!r} is {matrix[bad.argmax(), place]:g} in row "
                    f"{bad.argmax()}, but it must be positive. Drop the rows that have none."
                )


def _with_strata(learners: Sequence[Fitter], y: Tree, matrix: Tree, header: Header | None) -> Tree:
    """Times and events, with a third column if the learner has strata, so that scores compare rows within those."""
    wanted = {column for learner in learners if learner._target.outcome == "survival" for column in learner._spared}
    if not wanted or not header or not header.columns:
        return y
    if len(places := places_of(tuple(wanted), header.columns, "strata")) > 1:
        raise ValueError("The candidates have different strata, so their scores would compare different rows.")
    stack: Any = jnp if is_traced((y, matrix)) else np
    return stack.column_stack([y, matrix[:, places[0]]]).astype(matrix.dtype)


def checked_sample(
    learners: Sequence[Fitter],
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
    if y is None:
        _check_without_targets(learners, target)
        features, header = _features(learners, target, x, None, fitted)
        arrays = features
        schema = Schema()
    else:
        arrays, schema = targets(y, target, fitted)
        features, header = _features(learners, target, x, row_count(arrays), fitted)
    n = row_count(arrays)
    _check_exposure(learners, features, header)
    sample = Sample(features, _with_strata(learners, arrays, features, header), weights(weight, "weight", n)).told(
        sizes=(n,) if weight is None else None
    )
    check_order({**indexes(x=x, y=y, weight=weight), **others})
    if target.neighbours and weight is not None and fitted is None and not is_traced(sample.weight):
        _check_counts(np.asarray(sample.weight), target.neighbours)
    is_regression = y is not None and schema.labels is None and not target.outcome
    if is_regression and any(learner._tags.learns_from_x for learner in learners):
        check_residuals(x, y, features, arrays)
    if target.margins and (target.classes or 0) > 2 and not is_traced(arrays):
        largest = int(np.sort(np.bincount(arrays))[-2:].sum())
        step = 2 ** max(largest.bit_length() - 3, 4)  # Rounded up, so that like data shares a compiled program.
        sample = sample.knowing(pair_rows=largest + -largest % step)
    sample = sample.knowing(labels=schema.labels if schema.is_recoded else None, columns=header and header.columns)
    expect(target, shows_scores=target.hosted and _averages(learners))
    if target.hosted and fitted is None:
        rows = users_rows(own_rows(x, n)[0] if target.reads_rows else None, y, weight, schema.labels, arrays)
        for host in _nodes(learners, _Host):
            host._check_columns(rows.x)
        expect(target, _nodes(learners, Measure))  # Those by which a learner tunes itself.
        sample = sample.knowing(host=HostLink.to(rows))
    return sample, schema._replace(x=header, candidates=learners[0]._names if len(learners) == 1 else None)


def stored(sample: Sample) -> Sample:
    """A copy that outlives its call, for `fit_sample`. The caller may write to a NumPy array in the meantime."""
    sample = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, sample)
    return sample.knowing(host=sample.facts.host.stored()) if isinstance(sample.facts.host, HostLink) else sample


def _settled(learner: Fitter, result: Tree) -> Tree:
    """`result`, once any exception of a host estimator that works on it has been raised."""
    if learner._target.hosted:
        jax.block_until_ready(result)
        check_call()
    return result


def predictions(learner: Fitter, model: Tree, x: Tree) -> Tree:
    return _settled(learner, _predictions(learner, model, x))


@compiled
def _predictions(learner: Fitter, model: Tree, x: Tree) -> Tree:
    try:
        return learner._predict(unwrapped(model), x)
    except AttributeError as error:
        if not learner._target.own:
            error.add_note("Did another learner fit this model? Use the one that did, with all its steps.")
        raise


def ready_model(learner: Fitter, model: Tree, x: Tree, schema: Schema) -> Tree:
    """A user's model as `predictions` takes it. Host estimators get the rows `x` this way."""
    if not (target := learner._target).hosted:
        model = unwrapped(model)  # A fit gives arrays, so a Python integer is a setting, such as a number of heads.
        return (
            wrapped(model, None) if any(isinstance(leaf, int) for leaf in jax.tree.leaves(model)) else portable(model)
        )
    outputs = (len(schema.labels),) if schema.labels else (sum(schema.y.widths),) if schema.y else ()
    return lent(unwrapped(model), own_rows(x, None)[0] if target.reads_rows else None, schema.labels, outputs)


def new_rows(learner: Fitter, schema: Schema, x: Tree) -> Tree:
    """`x` for the models of a run that is about to begin, each of which is to predict for it."""
    if learner._target.hosted:
        call = needed_call()
        call.new_rows = own_rows(x, None)[0] if learner._target.reads_rows else None
        call.releases = True
    return features_for(learner, schema, x)


def features_for(learner: Fitter, schema: Schema, x: Tree) -> Tree:
    check_order(indexes(x=x))
    features, header = _features([learner], learner._target, x, None, schema)
    _check_exposure([learner], features, header)
    return features


def predict(learner: Fitter, model: Tree, x: Tree, decides: bool = False) -> Tree:
    """If it `decides`, a host estimator's highest score is that of the class which its own `predict` gives."""
    schema = schema_of(model)
    features = features_for(learner, schema, x)
    if not learner._target.hosted:
        return predictions(learner, model, features)
    needed_call().picks_classes = decides and not _averages(learner)
    if isinstance(learner, _Host) and is_estimator(unwrapped(model)):
        return learner._predict_directly(unwrapped(model), x, schema.labels)
    return predictions(learner, ready_model(learner, model, x, schema), features)


def fit_sample(key: jax.Array, learner: Fitter, sample: Sample) -> tuple[Tree, dict[str, jax.Array]]:
    if sample.facts.host is not None and is_traced((key, learner)):
        raise ValueError(NOT_IN_TRACE)
    if isinstance(sample.facts.host, StoredRows):
        sample = sample.knowing(host=sample.facts.host.linked())
        expect(learner._target, _nodes(learner, Measure))
    return _settled(learner, awaited(_fit_sample(key, learner, sample)))


@once(lambda key, learner, sample: runs_in_numpy(learner, sample))
def _fit_sample(key: jax.Array, learner: Fitter, sample: Sample) -> tuple[Tree, dict[str, jax.Array]]:
    model, _, info, _ = plain_fit(learner, key, sample)
    if learner._target.classes is not None and not xp.in_numpy():  # Traced labels could not be checked on the host.
        bad = xp.any((sample.weight > 0) & ((sample.y < 0) | (sample.y >= learner._target.classes)))
        model = nan_where(bad, model)
    return model, info


def fitted_model(key: Key, learner: Fitter, x: Tree, y: Tree, weight: ArrayLike | None) -> Tree:
    sample, schema = checked_sample([learner], x, y, weight)
    check_users_integers([learner], sample)
    model, info = fit_sample(random_key(key), learner, sample)
    warn_or_raise([info], troubles("fit"))
    return with_schema(model, schema)
