"""Today's pickles name what they hold, and no place in the package."""

import io
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk import _stored, learners, losses, plans
from jaxrisk._stored._kinds import KINDS
from jaxrisk._stored._states import _defaults
from tests.released import program, program_v2

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


def our_names(value):
    """Those that opening its pickle looks up."""
    found = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in found if name.startswith("jaxrisk")}


def released():
    outcomes = pickle.loads((HERE / "v2" / "outcomes.pickle").read_bytes())
    return [
        *map(pickle.loads, outcomes.values()),
        *pickle.loads((HERE / "v1" / "outcomes.pickle").read_bytes()).values(),
    ]


def test_a_pickle_names_no_private_module():
    values = [*released(), program.parts(), program_v2.parts(), learners.glm(losses.huber(0.5))]
    assert set().union(*map(our_names, values)) - {"jaxrisk._stored.restore"} == set()


def test_every_public_class_and_learner_is_a_kind():
    public = [getattr(module, name) for module in (jaxrisk, learners, losses, plans) for name in module.__all__]
    classes = {kind for kind in public if isinstance(kind, type) and not issubclass(kind, Warning)}

    def below(kind):
        return {kind}.union(*map(below, kind.__subclasses__()))

    classes |= {kind for kind in below(learners.BaseLearner) if kind.__module__.startswith("jaxrisk.")}
    abstract = {"BaseLearner", "BesideColumn", "LinearLearner", "ObjectiveLearner", "Plan", "Step"}
    assert {kind.__name__ for kind in classes - set(KINDS.values())} <= abstract


def test_no_field_of_the_format_has_gone():
    """A field may be added, with a default. To rename or remove one, raise the version and migrate."""
    for name, fields in json.loads((HERE / "format.json").read_text()).items():
        today = [field.lstrip("_") for field in _defaults(KINDS[name])]
        assert set(fields) <= set(today) and len(set(today)) == len(today), name


def test_a_later_format_is_refused_by_name():
    with pytest.raises(ValueError, match="format 4, by a later jaxrisk"):
        _stored.restore("ridge", 4, {"alpha": 1.0})


def test_a_bound_measure_keeps_its_settings():
    for measure in (losses.pinball(0.9), losses.brier._bind(("no", "yes")), losses.f1.using("yes", 0.3)):
        copy = pickle.loads(pickle.dumps(measure))
        assert jax.tree.structure(copy) == jax.tree.structure(measure)
        np.testing.assert_array_equal(jax.tree.leaves(copy), jax.tree.leaves(measure))
