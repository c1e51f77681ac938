"""`minimize` against statsmodels, SciPy and closed forms."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.scipy.special import gammaln, log_ndtr
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, member, regression, sklearn_fits

PLAN, slow = plans.Bootstrap(8), pytest.mark.slow


def zeros(key, x):
    return {"coef": jnp.zeros(x.shape[1]), "intercept": 0.0}


def line(params, x):
    return x @ params["coef"] + params["intercept"]


def probit(eta, y):
    return -log_ndtr((2 * y - 1) * eta)


def shrinkage(alpha, params):
    return alpha * jnp.sum(params["coef"] ** 2)


def ridge(alpha, convex=True):
    return learners.minimize(zeros, line, loss=losses.squared, penalty=Partial(shrinkage, alpha), convex=convex)


def samples(plan, n):
    return [np.repeat(np.arange(n), row) for row in np.asarray(plan.splits(KEY, n).train, int)]


@pytest.mark.parametrize("convex", [True, pytest.param(False, marks=slow)])
def test_probit_in_any_units_equals_statsmodels(convex):
    x, y = classification(300, 3)
    x = x * [1, 1e3, 1e-3] + [50, 0, 0]
    learner = learners.minimize(zeros, line, loss=probit, convex=convex)
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=probit, plan=PLAN, keep="models")
    for rows, coef in zip(
        [*samples(PLAN, 300), slice(None)], [*result.models["coef"], result.model["coef"]], strict=True
    ):
        fit = sm.Probit(y[rows], sm.add_constant(x[rows])).fit(disp=0)
        assert_allclose(coef / fit.bse[1:], fit.tvalues[1:], atol=0.01)
    assert result.replicates.info["converged"].all()


@slow
def test_a_negative_binomial_with_its_dispersion_equals_statsmodels():
    def objective(params, x, y, key):
        eta, log_size = line(params, x), params["log_size"]
        size = jnp.exp(log_size)
        return gammaln(size) - gammaln(y + size) - size * log_size - y * eta + (y + size) * jnp.logaddexp(log_size, eta)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + x @ [0.5, -0.3, 0])))
    learner = learners.minimize(lambda *a: zeros(*a) | {"log_size": 0.0}, line, objective=objective, convex=True)
    models = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=PLAN, keep="models").models
    for b, rows in enumerate(samples(PLAN, 500)):
        fit = sm.NegativeBinomial(y[rows], sm.add_constant(x[rows])).fit([1, 0.5, -0.3, 0, 0.5], "newton", disp=0)
        found = np.r_[models["intercept"][b], models["coef"][b], np.exp(-models["log_size"][b])]
        assert_allclose(found / fit.bse, fit.tvalues, atol=0.02)


@pytest.mark.parametrize("shape", [(60, 4), pytest.param((400, 80), marks=slow), pytest.param((300, 600), marks=slow)])
def test_replicates_share_the_fit_at_every_size(shape, monkeypatch):
    x, y = regression(*shape)
    monkeypatch.setattr("jaxrisk.engine._driver._refit_range", None)
    result = jaxrisk.cross_validate(KEY, ridge(20.0), x, y, loss=losses.squared, plan=PLAN, keep="models")
    expected = [fit.predict(x) for fit in sklearn_fits(Ridge(20.0), x, y, PLAN.splits(KEY, len(y)))]
    assert_allclose([line(member(result.models, b), x) for b in range(8)], expected, atol=3e-3 * y.std())


@slow
def test_a_direction_that_only_test_rows_determine_does_not_leak():
    x, y = regression(40, 3)
    x[:, 2], y[0] = np.arange(40) == 0, 30
    result = jaxrisk.cross_validate(KEY, ridge(0.0), x, y, loss=losses.squared, plan=PLAN, keep="models")
    lacks_row = np.asarray(PLAN.splits(KEY, 40).train[:, 0]) == 0
    assert lacks_row.any() and not result.models["coef"][lacks_row, 2].any()
    assert np.all(result.models["coef"][~lacks_row, 2] > 20)


@slow
@pytest.mark.parametrize("convex", [True, False])
def test_derivatives_in_both_modes_and_to_second_order_are_ridges(convex):
    x, y = regression(30, 3)
    weight = np.r_[0, np.ones(29)]

    def derivatives(make):
        def risk(alpha, weight=weight, x=x):
            options = {"loss": losses.squared, "plan": plans.KFold(3), "weight": weight, "test_weight": np.ones(30)}
            return jaxrisk.cross_validate(KEY, make(alpha), x, y, **options).risk

        return *jax.jit(jax.grad(risk, (0, 1, 2)))(4.0, weight, x), jax.jit(jax.jacfwd(jax.jacfwd(risk)))(4.0)

    for ours, theirs in zip(derivatives(lambda a: ridge(a, convex)), derivatives(learners.ridge), strict=True):
        assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3 * np.abs(theirs).max())


def test_a_value_that_a_function_closes_over_has_a_derivative():
    x, y = regression(30, 1)

    def slope(alpha):
        learner = learners.minimize(
            lambda *_: 0.0, lambda b, x: b * x[:, 0], loss=losses.squared, penalty=lambda b: alpha * b**2
        )
        return learner.fit(KEY, x, y)

    assert_allclose(jax.grad(slope)(2.0), -(x[:, 0] @ y) / (x[:, 0] @ x[:, 0] + 2) ** 2, rtol=1e-3)


def network(convex):
    def penalty(module):
        return 0.3 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(eqx.filter(module, eqx.is_array)))

    def init(key, x):
        return eqx.nn.MLP(x.shape[1], "scalar", 4, 1, jnp.tanh, key=key)

    return learners.minimize(init, lambda m, x: jax.vmap(m)(x), loss=losses.squared, penalty=penalty, convex=convex)


@slow
def test_a_module_ends_where_scipy_finds_nothing_to_gain():
    x, y = regression(80, 2)
    learner = network(convex=False)
    arrays, rest = eqx.partition(learner.fit(KEY, x, y).value, eqx.is_array)
    theta, unravel = jax.flatten_util.ravel_pytree(arrays)

    @jax.jit
    @jax.value_and_grad
    def f(theta):
        module = eqx.combine(unravel(theta), rest)
        return jnp.sum((jax.vmap(module)(x) - y) ** 2) + learner.penalty(module)

    assert scipy.optimize.minimize(f, theta, jac=True).fun > f(theta)[0] * (1 - 1e-5)
    assert jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.r2, plan=plans.KFold(3)).train_risk > 0.2


@slow
@pytest.mark.nnx
def test_a_flax_module():
    from flax import nnx

    x, y = regression()
    learner = learners.minimize(
        lambda key, x: nnx.Linear(3, 1, rngs=nnx.Rngs(key)), lambda m, x: m(x)[:, 0], loss=losses.squared, convex=True
    )
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=losses.squared, plan=PLAN)
    assert_allclose(learner.predict(result.model, x), Ridge(0).fit(x, y).predict(x), atol=1e-3)


def two_wells(theta, x, y, key):
    return (theta**2 - y) ** 2


@slow
def test_an_objective_that_is_not_convex_is_refused():
    x, y = regression(80, 2)
    wells = learners.minimize(lambda *_: 2.0, lambda theta, x: theta + 0 * x[:, 0], objective=two_wells, convex=True)
    for learner, targets in ((network(convex=True), y), (wells, 1 + y / 9)):
        with pytest.raises(ValueError, match="not convex, though convex=True"):
            jaxrisk.cross_validate(KEY, learner, x, targets, loss=losses.squared)
    assert np.isnan(jax.jit(lambda y: jaxrisk.cross_validate(KEY, wells, x, y, loss=losses.squared).risk)(1 + y / 9))


def test_a_fit_without_a_minimum_says_so():
    x, y = classification(60, 2)
    x[:, 1] = (np.arange(60) < 9) * y
    learner = learners.minimize(zeros, line, loss=lambda eta, y: jax.nn.softplus((1 - 2 * y) * eta))
    with pytest.warns(jaxrisk.RiskWarning, match="did not converge"):
        learner.fit(KEY, x, y)


def test_a_wild_row_of_weight_0_and_a_loss_that_is_straight_at_the_start():
    x, y = regression(50, 2)
    x[0], y, weight = 1e30, y + 1000, np.r_[0, np.ones(49)]
    model = learners.minimize(zeros, line, loss=losses.huber(1.0)).fit(KEY, x, y, weight)
    design = sm.add_constant(x[1:])
    expected = scipy.optimize.least_squares(lambda b: design @ b - y[1:], [1000, 0, 0], loss="huber", ftol=1e-14).x
    assert_allclose(np.r_[model["intercept"], model["coef"]], expected, atol=3e-3)


def test_mistakes_are_named():
    x, y = regression()

    def fit(apply=line, **terms):
        return learners.minimize(zeros, apply, **terms).fit(KEY, x, y)

    with pytest.raises(
        ValueError, match=r"objective must return one number for each row, shape \(40,\), but returned \(\)"
    ):
        fit(objective=lambda params, x, y, key: jnp.mean(line(params, x) - y))
    with pytest.raises(ValueError, match="penalty must return one number"):
        fit(loss=losses.squared, penalty=lambda params: params["coef"] ** 2)
    with pytest.raises(ValueError, match="either loss"):
        fit()
    with pytest.raises(ValueError, match="depends on other rows"):
        fit(lambda params, x: line(params, x - x.mean(axis=0)), loss=losses.squared)
    with pytest.warns(jaxrisk.RiskWarning, match="not finite at the parameters that init gives"):
        assert np.isnan(fit(loss=lambda eta, y: -y * jnp.log(eta))["coef"]).all()


def test_a_density_needs_no_targets():
    x = regression(50, 2)[0] * [1, 5] + 3

    def surprise(params, x):
        return jnp.sum(((x - params[0]) / jnp.exp(params[1])) ** 2 / 2 + params[1], axis=1)

    learner = learners.minimize(lambda key, x: jnp.zeros((2, 2)), surprise, loss=lambda value, x: value)
    result = jaxrisk.cross_validate(KEY, learner, x, loss=lambda value, x: value, plan=PLAN, keep="models")
    expected = [[x[rows].mean(axis=0), np.log(x[rows].std(axis=0))] for rows in samples(PLAN, 50)]
    assert_allclose(result.models, expected, atol=1e-3)
    assert_allclose(pickle.loads(pickle.dumps(result)).models, expected, atol=1e-3)
    with pytest.raises(ValueError, match="y is missing"):
        jaxrisk.cross_validate(KEY, learners.tabular(learners.ridge()), x, loss=losses.squared)


def test_forward_mode_passes_through_a_solve():
    assert_allclose(jax.jacfwd(lambda a: jaxrisk.solve(a * jnp.eye(2), jnp.ones(2)))(2.0), -0.25, rtol=1e-6)
