"""A whole Flax NNX module, against Flax's own training loop."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, finite_difference, member, regression

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It may lag behind the newest JAX.
X, Y = map(np.float32, regression())
SGD = optax.sgd(0.05)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, momentum=0.8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.tanh(self.norm(self.first(x)))))[:, 0]


def trainer(init=lambda key, x: Network(nnx.Rngs(0)), apply=lambda model, x: model(x), **options):
    return learners.gradient_descent(init, apply, loss=losses.squared, optimizer=SGD, epochs=8, **options)


def by_flax(x, y):
    model = Network(nnx.Rngs(0))
    optimizer, grad = (
        nnx.Optimizer(model, SGD, wrt=nnx.Param),
        nnx.jit(nnx.grad(lambda model: ((model(x) - y) ** 2).mean())),
    )
    for _ in range(8):
        optimizer.update(model, grad(model))
    model.eval()
    return model


def test_a_fit_is_that_of_flaxs_own_loop_and_comes_back_ready_to_predict():
    learner, expected = trainer(), by_flax(X, Y)
    model = learner.fit(KEY, X, Y)
    assert isinstance(model, Network)
    assert_allclose([model(X), learner.predict(model, X)], [expected(X)] * 2, atol=1e-5)
    assert_allclose(model.norm.var[...], expected.norm.var[...], 1e-4)


def test_a_replicate_is_that_loop_on_its_written_out_sample():
    plan = plans.Bootstrap(3)
    result = jaxrisk.cross_validate(KEY, trainer(), X, Y, loss=losses.squared, plan=plan, keep="models")
    train, test = member(plan.splits(KEY, 40), 1)
    rows = np.repeat(np.arange(40), train.astype(int))
    expected = by_flax(X[rows], Y[rows])
    assert_allclose(result.replicates.test[1], np.average((expected(X) - Y) ** 2, weights=test), 1e-4)
    assert_allclose(jax.tree.map(lambda leaf: leaf[1], result.models)(X), expected(X), atol=1e-5)


@pytest.mark.slow
def test_in_a_dict_with_minibatches_and_early_stopping_it_keeps_to_the_protocol():
    def apply(params, x):
        params["body"].seen = nnx.Intermediate(x.sum())
        return params["body"](x) + params["level"]

    options = {"batch_size": 8, "early_stopping": learners.EarlyStopping()}
    learner = trainer(lambda key, x: {"body": Network(nnx.Rngs(key)), "level": 0.0}, apply, **options)
    jaxrisk.check_learner(learner, X, Y)
    model = learner.fit(KEY, X, Y + 3)
    assert (
        model["level"] > 0.5 and model["body"].dropout.rngs.count[...] % 4 == 0 < model["body"].dropout.rngs.count[...]
    )


@pytest.mark.parametrize("call", [Network.__call__, nnx.jit(lambda model, x: model(x))], ids=["plain", "jitted"])
def test_a_hypergradient_follows_the_batch_statistics(call):
    def risk(rate):
        options = {"loss": losses.squared, "optimizer": Partial(optax.sgd, rate), "epochs": 8}
        learner = learners.gradient_descent(lambda key, x: Network(nnx.Rngs(0)), call, **options)
        return jaxrisk.cross_validate(KEY, learner, X, Y, loss=losses.squared, plan=plans.KFold(2)).risk

    fn = jax.jit(jax.value_and_grad(risk))
    assert_allclose(fn(0.2)[1], finite_difference(lambda rate: fn(rate)[0], 0.2, step=1e-3), 5e-3)


class Tied(nnx.Module):
    def __init__(self):
        self.first, self.second = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(1))
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(nnx.tanh(self.first(x)))[:, 0]


@pytest.mark.nnx
def test_tied_weights_train_as_one_and_come_back_tied():
    expected = Tied()
    optimizer = nnx.Optimizer(expected, SGD, wrt=nnx.Param)
    for _ in range(8):
        optimizer.update(expected, nnx.grad(lambda model: ((model(X) - Y) ** 2).mean())(expected))
    learner, named = trainer(lambda key, x: Tied()), pd.DataFrame(X, columns=["a", "b", "c"])
    risk = jaxrisk.bootstrap_risk(KEY, learner, X, Y, loss=losses.squared, plan=plans.Bootstrap(3))
    for model in (learner.fit(KEY, X, Y), learner.fit(KEY, named, Y).value, risk.model):
        assert isinstance(model, Tied) and model.first.kernel is model.second.kernel
        assert_allclose(learner.predict(model, X), expected(X), atol=1e-5)
    bag = learners.bagged(learner, plans.KFold(2))
    assert bag.predict(bag.fit(KEY, X, Y), X).shape == Y.shape


@pytest.mark.nnx
def test_separate_modules_that_share_a_parameter_are_refused():
    def init(key, x):
        whole = Tied()
        return whole.first, whole.second

    with pytest.raises(ValueError, match="share a Param"):
        trainer(init, lambda layers, x: layers[1](layers[0](x))[:, 0]).fit(KEY, X, Y)
