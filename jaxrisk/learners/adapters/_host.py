"""A scikit-learn estimator as a learner. A batch of its fits is one callback, which shares them out among workers."""

import pickle
import re
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree, pytree, replace, row_count, static
from jaxrisk._workers import Failure, Workers, held
from jaxrisk.data._arrays import columns, float_type
from jaxrisk.data._columns import Columns
from jaxrisk.data._frames import Table
from jaxrisk.data._labels import Target
from jaxrisk.learners._hosting import Lent, Ticket
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.adapters import _sklearn


class Relabelled:
    """A fitted estimator that takes only the codes 0, 1, ..., with the labels that those stand for."""

    def __init__(self, estimator: Any, classes: np.ndarray) -> None:
        self.estimator_, self.classes_ = estimator, classes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "estimator_" not in vars(self):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def __repr__(self) -> str:
        return f"Relabelled({self.estimator_!r}, {self.classes_.tolist()})"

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


def _splits_rows(estimator: Any) -> bool:
    """Whether it, or a part of it, holds out rows of its own to tune or stop on."""

    def splits(settings: dict[str, Any]) -> bool:
        stops = settings.get("early_stopping", settings.get("n_iter_no_change") is not None)
        return str(settings.get("cv", "prefit")) != "prefit" or (stops is True and "validation_fraction" in settings)

    parts = [estimator, *estimator.get_params().values()]
    return any(splits(part.get_params(deep=False)) for part in parts if hasattr(type(part), "get_params"))


@cache
def _fit_each() -> Any:
    """The workers' task, as a copy that is pickled by value."""
    import cloudpickle

    cloudpickle.register_pickle_by_value(_sklearn)
    return _ByValue(cloudpickle.dumps(_sklearn.fit_each))


class _ByValue:
    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, *args: Any) -> Any:
        return _sklearn.fit_each(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


@pytree
class Host(BaseLearner):
    description: str = static()  # By which a checkpoint knows it.
    blank: bytes = static(repr=False)  # The pickle of an unfitted clone.
    classifies: bool = static(repr=False)
    margins: bool = static(repr=False)
    splits_rows: bool = static(repr=False)
    after_steps: bool = static(default=False)  # It gets their matrix in place of the user's rows.

    _takes_gaps = True

    @staticmethod
    def of(estimator: Any, name: str) -> "Host":
        import cloudpickle
        from sklearn.base import clone, is_classifier

        if not hasattr(estimator, "predict"):
            raise ValueError(
                f"{name} is a {type(estimator).__name__}, which does not predict. Put it in a scikit-learn Pipeline "
                "that ends in a model."
            )
        blank = clone(estimator.estimator_ if isinstance(estimator, Relabelled) else estimator)
        settings = ", ".join(f"{key}={value!r}" for key, value in blank.get_params().items())
        description = re.sub(r" at 0x\w+", "", f"{type(blank).__name__}({settings})")
        classifies = is_classifier(blank)
        margins = classifies and not hasattr(blank, "predict_proba")
        return Host(description, cloudpickle.dumps(blank), classifies, margins, _splits_rows(blank))

    def __repr__(self) -> str:
        return repr(pickle.loads(self.blank))

    @property
    def _name(self) -> str:
        return self.description.partition("(")[0]

    @property
    def _target(self) -> Target:
        flags = {"reads_rows": not self.after_steps, "reads_arrays": self.after_steps}
        return Target(margins=self.margins, hosted=True, counts_classes=self.classifies, **flags)  # type: ignore[arg-type]

    def _after_steps(self) -> "Host":
        return replace(self, after_steps=True)

    def _passes_on(self, columns: Columns) -> Columns | None:
        return super()._passes_on(columns) if self.after_steps else None

    def _fit_batch(
        self, outputs: tuple[int, ...], keep: bool, is_structured: bool, *arrays: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """It never raises. Each array has leading axes for the enclosing `vmap`s, of length 1 if it is shared."""
        data, number, replicates, seeds, weights, *features = map(np.asarray, arrays)
        lead, n = (
            np.broadcast_shapes(seeds.shape, weights.shape[:-1], *(x.shape[:-2] for x in features)),
            weights.shape[-1],
        )
        predictions, tickets = np.full((*lead, n, *outputs), np.nan, weights.dtype), np.zeros(lead, np.int32)
        workers: Workers | None = held(int(number.flat[0]))
        replicates, seeds, weights = (
            np.broadcast_to(replicates, lead),
            np.broadcast_to(seeds, lead),
            np.broadcast_to(weights, (*lead, n)),
        )
        own = np.broadcast_to(features[0], (*lead, *features[0].shape[-2:])) if features else None
        alike: dict[Any, list[tuple[int, ...]]] = {}  # Padding repeats a replicate, which is fitted once.
        for index in np.ndindex(lead):
            if weights[index].any():
                alike.setdefault(
                    (seeds[index], weights[index].tobytes(), None if own is None else own[index].tobytes()), []
                ).append(index)
        if workers is None or not alike:
            return predictions, tickets
        members = [(weights[i], int(seeds[i]), None if own is None else own[i]) for i, *_ in alike.values()]
        common, checks = (self.blank, data.ravel(), workers.config, keep), workers.scores_classes and self.classifies
        tasks = [(*common, checks and not place, part) for place, part in enumerate(_parts(members, workers.count))]
        try:
            results = [result for part in workers.map(_fit_each(), tasks) for result in part]
        except Exception as error:  # A worker died, or a result could not be pickled.
            workers.failures.append(Failure(None, self._name, error))
            results = []
        for indices, result in zip(alike.values(), results, strict=False):
            if isinstance(result, Exception):
                workers.failures.append(Failure(int(replicates[indices[0]]), self._name, result))
                continue
            estimator, classes = result["estimator"], result["classes"]
            ticket = workers.hold(estimator if classes is None else Relabelled(estimator, classes)) if keep else 0
            for index in indices:
                predictions[index], tickets[index] = result["prediction"], ticket
            doubts = {"splits_copies": result["has_copies"], "splits_groups": is_structured} if self.splits_rows else {}
            workers.doubts |= {
                (kind, self._name)
                for kind, found in (doubts | {"decides_otherwise": result["differs"]}).items()
                if found
            }
        return predictions, tickets

    def _train(self, state: None, key: jax.Array, sample: Sample) -> Fit:
        host, n = sample.host, len(sample.weight)
        if host is None or self.classifies != (host.classes is not None):
            raise ValueError(f"{self._name} must come last in its pipeline, and classify if and only if the others do.")
        outputs = (host.classes,) if host.classes else sample.y.shape[1:]
        shapes = jax.ShapeDtypeStruct((n, *outputs), float_type()), jax.ShapeDtypeStruct((), jnp.int32)
        inputs = host.rows, host.workers, host.replicate, jax.random.bits(key, (), jnp.uint32), sample.weight
        callback = partial(
            self._fit_batch, outputs, host.keeps_models, sample.groups is not None or sample.gap is not None
        )
        features = [sample.features] if self.after_steps else []
        prediction, number = jax.pure_callback(callback, shapes, *inputs, *features, vmap_method="expand_dims")
        return Fit(Ticket(number, outputs), prediction, {})

    def _predicted(self, shape: jax.ShapeDtypeStruct, number: Any, *features: Any) -> np.ndarray:
        loan: Lent | None = held(int(number))
        if loan is not None:
            try:
                x = np.asarray(features[0], float) if features else _lined_up(loan.x, loan.estimator)
                scores = _sklearn.predicted(loan.estimator, x, loan.labels)
                if loan.workers.scores_classes and _sklearn.decides_otherwise(loan.estimator, x, scores, loan.labels):
                    loan.workers.doubts.add(("decides_otherwise", self._name))
                return scores.reshape(shape.shape).astype(shape.dtype)
            except Exception as error:
                loan.workers.failures.append(Failure(None, self._name, error))
        return np.full(shape.shape, np.nan, shape.dtype)

    def _predict(self, model: Ticket, x: Tree) -> jax.Array:
        if not isinstance(model, Ticket):
            raise ValueError(f"The model of a {self._name} must be a fitted estimator, but it is {model!r}.")
        shape = jax.ShapeDtypeStruct((row_count(x), *model.outputs), float_type())
        features = [columns(x)] if self.after_steps else []
        return jax.pure_callback(
            partial(self._predicted, shape), shape, model.number, *features, vmap_method="sequential"
        )


def _parts(members: list[Any], workers: int) -> list[list[Any]]:
    """Long parts first, which repay sending the data, and single members last, so that all workers end together."""
    parts, done = [], 0
    while done < len(members):
        parts.append(members[done : done + max((len(members) - done) // (2 * workers), 1)])
        done += len(parts[-1])
    return parts


def _lined_up(x: Any, estimator: Any) -> Any:
    """A frame's columns in the order of the estimator's fit. LightGBM stores a name's spaces as underscores."""
    names, table = getattr(estimator, "feature_names_in_", None), Table.of(x)
    if names is None or not isinstance(table, Table) or table.is_numbered or names[0] == "Column_0":
        return x
    given = {str(name).replace(" ", "_"): name for name in table.names} | {name: name for name in table.names}
    chosen = list(table.select([given.get(name, name) for name in names], "x").names)
    return x if tuple(chosen) == table.names else x.select(chosen) if hasattr(type(x), "select") else x[chosen]
