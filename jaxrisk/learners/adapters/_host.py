"""A scikit-learn estimator as a learner. The modules that need scikit-learn are imported once one is met."""

import pickle
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._host_call import Held, needed_call
from jaxrisk._pytree import Tree, pytree, replace, row_count, static
from jaxrisk.data._arrays import columns, float_type, single_column
from jaxrisk.data._columns import Columns
from jaxrisk.data._frames import Table
from jaxrisk.data._labels import Target
from jaxrisk.data._rows import check_row_numbers
from jaxrisk.data._schema import Labels
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._hosting import EstimatorHandle, HostLink, own_rows
from jaxrisk.learners._protocol import Fit, Tags
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.adapters._relabelled import Relabelled
from jaxrisk.plans._units import runs


def _units(sample: Sample) -> jax.Array | None:
    """For each row, the group or period that an inner split must keep whole. Periods count through time."""
    if sample.outer.groups is None:
        return None
    return sample.outer.groups if sample.outer.gap is None or sample.outer.periods else runs(sample.outer.groups)


@pytree
class Host(BaseLearner):
    description: str = static()  # Its class and parameters, as text.
    blank: bytes = static(repr=False)  # The pickle of an unfitted clone.
    classifies: bool = static(repr=False)
    margins: bool = static(repr=False)
    after_steps: bool = static(default=False)  # It gets their matrix in place of the user's rows.

    _tags = Tags(takes_missing=True)

    @staticmethod
    def of(estimator: Any, name: str) -> "Host":
        import cloudpickle

        from jaxrisk.learners.adapters import _parts

        blank = _parts.completed(estimator.estimator_ if isinstance(estimator, Relabelled) else estimator)
        finals = list(_parts.finals(blank))
        if not all(hasattr(final, "predict") for final in finals):
            raise ValueError(
                f"{name} is a {type(estimator).__name__}, which does not predict. Put it in a scikit-learn Pipeline "
                "that ends in a model."
            )
        settings = ", ".join(f"{key}={value!r}" for key, value in blank.get_params().items())
        description = re.sub(r" at 0x\w+", "", f"{type(blank).__name__}({settings})")
        classifies = any(map(_parts.classifies, finals))
        margins = any(_parts.has_raw_scores(final) or not hasattr(final, "predict_proba") for final in finals)
        return Host(description, cloudpickle.dumps(blank), classifies, classifies and margins)

    @property
    def estimator(self) -> Any:
        """An unfitted clone of the user's estimator."""
        return pickle.loads(self.blank)

    def __getattr__(self, name: str) -> Any:
        """As the winner of a selection, it shows its estimator's parameters, and `sklearn.clone` gives that."""
        if "blank" not in vars(self) or (name.startswith("_") and name != "__sklearn_clone__"):
            raise AttributeError(name)
        return getattr(self.estimator, name)

    def __repr__(self) -> str:
        return repr(self.estimator)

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

    def _check_columns(self, x: Any) -> None:
        """Refuse row numbers in the user's frame, unless the estimator may leave them out."""
        from jaxrisk.learners.adapters._parts import picks_columns

        if not self.after_steps and isinstance(table := Table.of(x), Table) and not picks_columns(self.estimator):
            check_row_numbers(table)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        from jaxrisk.learners.adapters._callbacks import Fits

        link = sample.facts.host
        if not isinstance(link, HostLink) or self.classifies != (link.classes is not None):
            raise ValueError(f"{self._name} must come last in its pipeline, and classify if and only if the others do.")
        outputs = (link.classes,) if link.classes else sample.y.shape[1:]
        fits = Fits(
            self._name,
            self.blank,
            self.margins,
            outputs,
            link.keeps_models,
            sample.outer.groups is not None,
            sample.outer.gap,
        )
        member = {
            "replicate": link.replicate,
            "product": sample.weight,
            "reweighting": sample.outer.reweighting,
            "seed": jax.random.bits(key, (), jnp.uint32),
            "units": _units(sample),
            "shuffle": link.shuffle,
            "features": sample.features if self.after_steps else None,
        }
        shapes = jax.ShapeDtypeStruct((len(sample.weight), *outputs), float_type()), jax.ShapeDtypeStruct((), jnp.int32)
        shared = link.call, link.rows, link.constant
        prediction, number = jax.pure_callback(fits, shapes, shared, member, vmap_method="expand_dims")
        return Fit(EstimatorHandle(jnp.asarray(link.call), number, outputs), prediction, {})

    def _predict(self, model: EstimatorHandle, x: Tree) -> jax.Array:
        from jaxrisk.learners.adapters._callbacks import Predictions

        if not isinstance(model, EstimatorHandle):
            raise ValueError(f"The model of a {self._name} must be a fitted estimator, but it is {model!r}.")
        shape = jax.ShapeDtypeStruct((row_count(x), *model.outputs), float_type())
        inputs = model.call, model.number, model.moved, columns(x) if self.after_steps else None
        return jax.pure_callback(Predictions(self._name, self.margins, shape), shape, *inputs, vmap_method="sequential")

    def _predict_directly(self, estimator: Any, x: Any, labels: Labels | None) -> Any:
        """Without a compiled program, whose float32 would round values such as timestamps."""
        from jaxrisk.learners.adapters._callbacks import held_predictions

        call = needed_call()
        found = held_predictions(
            call, self._name, self.margins, Held(estimator, own_rows(x, None)[0], labels), None, None
        )
        call.check()
        return single_column(found) if labels is None else jnp.asarray(found, float_type())
