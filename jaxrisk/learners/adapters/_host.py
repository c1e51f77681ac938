"""A scikit-learn estimator as a learner."""

import pickle
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Tree, pytree, replace, row_count, static
from jaxrisk.data._arrays import columns, float_type
from jaxrisk.data._columns import Columns
from jaxrisk.data._labels import Target
from jaxrisk.learners._hosting import Ticket
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.adapters._callbacks import Fits, predictions
from jaxrisk.learners.adapters._relabelled import Relabelled


def _splits_rows(estimator: Any) -> bool:
    """Whether it, or a part of it, holds out rows of its own to tune or stop on."""

    def splits(settings: dict[str, Any]) -> bool:
        stops = settings.get("early_stopping", settings.get("n_iter_no_change") is not None)
        return str(settings.get("cv", "prefit")) != "prefit" or (stops is True and "validation_fraction" in settings)

    parts = [estimator, *estimator.get_params().values()]
    return any(splits(part.get_params(deep=False)) for part in parts if hasattr(type(part), "get_params"))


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

    def _train(self, state: None, key: jax.Array, sample: Sample) -> Fit:
        host, n = sample.host, len(sample.weight)
        if host is None or self.classifies != (host.classes is not None):
            raise ValueError(f"{self._name} must come last in its pipeline, and classify if and only if the others do.")
        outputs = (host.classes,) if host.classes else sample.y.shape[1:]
        shapes = jax.ShapeDtypeStruct((n, *outputs), float_type()), jax.ShapeDtypeStruct((), jnp.int32)
        is_structured = sample.groups is not None or sample.gap is not None
        fits = Fits(self._name, self.blank, outputs, host.keeps_models, self.splits_rows, is_structured)
        seed, features = jax.random.bits(key, (), jnp.uint32), sample.features if self.after_steps else None
        inputs = host.rows, host.workers, host.replicate, sample.weight, seed, host.shuffle, features
        prediction, number = jax.pure_callback(fits, shapes, *inputs, vmap_method="expand_dims")
        return Fit(Ticket(number, outputs), prediction, {})

    def _predict(self, model: Ticket, x: Tree) -> jax.Array:
        if not isinstance(model, Ticket):
            raise ValueError(f"The model of a {self._name} must be a fitted estimator, but it is {model!r}.")
        shape = jax.ShapeDtypeStruct((row_count(x), *model.outputs), float_type())
        inputs = model.number, model.moved, columns(x) if self.after_steps else None
        return jax.pure_callback(partial(predictions, self._name, shape), shape, *inputs, vmap_method="sequential")
