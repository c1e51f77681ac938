"""Absurd sizes are refused with their limit, before anything is compiled."""

import numpy as np
import pytest

import jaxrisk
from jaxrisk import Run, learners, losses, plans, statistics
from tests.helpers import KEY, compilations, regression

X, Y = regression()
HUGE, RIDGE, DATA = 10**9, learners.ridge(), {"x": X, "y": Y, "loss": losses.squared}
CALLS = {
    "validate": lambda: jaxrisk.validate(KEY, RIDGE, X, Y, plan=plans.Bootstrap(HUGE)),
    "bootstrap": lambda: jaxrisk.bootstrap(KEY, statistics.mean, Y, plan=plans.BlockBootstrap(HUGE, 2)),
    "folds times repeats": lambda: jaxrisk.cross_validate(KEY, RIDGE, plan=plans.KFold(20, 10**7), **DATA),
    "inner plan": lambda: jaxrisk.tuned({"a": RIDGE}, loss=losses.squared, plan=plans.MonteCarlo(HUGE)).fit(KEY, X, Y),
    "splits": lambda: plans.MonteCarlo(HUGE).splits(KEY, 40),
    "repeats": lambda: jaxrisk.risk_interval(KEY, RIDGE, repeats=HUGE, **DATA),
    "two stages": lambda: jaxrisk.risk_interval(KEY, RIDGE, method="two_stage", repeats=10**6, **DATA),
    "permutations": lambda: jaxrisk.permutation_test(KEY, RIDGE, permutations=HUGE, **DATA),
    "seeds": lambda: jaxrisk.stability(KEY, RIDGE, seeds=HUGE, **DATA),
    "steps": lambda: jaxrisk.tune(KEY, learners.ridge, 1.0, steps=HUGE, **DATA),
    "trees": lambda: learners.boosting(HUGE),
    "members": lambda: learners.bagged(RIDGE, plans.Bootstrap(2 * HUGE)),
    "epochs": lambda: learners.mlp(epochs=HUGE),
    "recorded epochs": lambda: learners.mlp(epochs=HUGE, early_stopping=learners.EarlyStopping(), history=True),
    "units": lambda: learners.mlp(HUGE),
    "knots": lambda: learners.splines(HUGE),
    "degree": lambda: learners.polynomial(HUGE),
    "kernel degree": lambda: learners.kernel_ridge(kernel="poly", degree=HUGE),
    "grid": lambda: jaxrisk.grid(learners.elastic_net, alpha=range(10**5), l1_ratio=np.linspace(0, 1, 10**4)),
    "jobs": lambda: Run(jobs=HUGE),
    "beyond any float": lambda: plans.Bootstrap(10**400),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_an_absurd_count_is_refused_with_its_limit(call):
    with compilations() as seen, pytest.raises(ValueError, match=r"to \d[\d,]+"):
        call()
    assert set(seen) <= {"jit(convert_element_type)"}


@pytest.mark.parametrize(
    "learner", [learners.mlp((10**6, 10**6)), learners.bagged(learners.boosting(10**6, 10, classes=10))]
)
def test_a_model_that_cannot_fit_in_memory_is_refused_with_its_size(learner):
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB"):
        learner.fit(KEY, X, np.arange(40) % 10)


def test_the_cap_on_epochs_may_be_generous():
    learners.mlp(epochs=HUGE, early_stopping=learners.EarlyStopping())
