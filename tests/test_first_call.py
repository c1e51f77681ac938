"""A first call's time is that of tracing and compiling, so the benchmark's first jobs have a budget for each.

A budget is about a tenth over today's count. To raise one, show with `make benchmark-first` what is gained.
"""

import runpy
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk._numerics import caching, compiling
from tests.helpers import KEY, compilations, regression

pytestmark = pytest.mark.internals

JOBS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "benchmarks" / "first_jobs.py"))["JOBS"]
# Programs, and their equations.
BUDGETS = {
    "validate_logistic": (5, 3300),
    "validate_cox": (5, 2350),
    "cross_validate": (5, 1200),
    "bootstrap_risk": (5, 1650),
    "risk_interval": (5, 1450),
    "select": (6, 1700),
    "compare": (8, 3000),
    "boosting": (5, 1650),
}


def equations(jaxpr):
    return sum(1 + sum(map(equations, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


def live_equations(traced):
    jaxpr = traced.jaxpr.jaxpr
    return equations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])


@pytest.mark.parametrize("name", BUDGETS)
def test_a_first_call_keeps_its_budget(name, monkeypatch):
    sizes, make = [], compiling.Program
    monkeypatch.setattr(compiling, "Program", lambda one, *rest: sizes.append(live_equations(one)) or make(one, *rest))
    call = JOBS[name]()
    jax.clear_caches()
    caching._entries.clear()
    with compilations() as seen:
        assert np.isfinite(call())
    programs, most = BUDGETS[name]
    assert len(seen) <= programs, seen
    assert most / 2 < sum(sizes) <= most, sizes


def test_a_hypergradient_keeps_its_budget():
    x, y = JOBS["hypergradient"]().args

    def risk(alpha):
        return jaxrisk.cross_validate(KEY, learners.ridge(alpha), x, y, loss=losses.squared, plan=plans.KFold(100)).risk

    assert live_equations(jax.jit(jax.grad(risk)).trace(1.0)) <= 3500


def test_a_fit_of_a_small_table_compiles_nothing():
    x, y = regression(33, 5)
    with compilations() as seen:
        model = learners.tabular(learners.logistic()).fit(KEY, x, y > 0)
    assert seen == [] and np.isfinite(model[-1].coef).all()


def test_other_values_do_not_trace_a_users_function_again():
    chex.clear_trace_counter()
    traces = []

    @chex.assert_max_traces(n=20)
    def loss(prediction, y):
        traces.append(None)
        return (prediction - y) ** 2

    def run(alpha, seed):
        jaxrisk.bootstrap_risk(
            seed, learners.ridge(alpha), *regression(seed=seed), loss=loss, plan=plans.Bootstrap(100)
        )

    run(1.0, 0)
    first = len(traces)
    for seed in range(1, 25):
        run(float(seed), seed)
    assert len(traces) == first
