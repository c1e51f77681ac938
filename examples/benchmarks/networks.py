"""A sweep of a network's optimizer, against the same sweep written by hand."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jobs import load
from timing import KEY, once, report, warm

import jaxrisk
from jaxrisk import learners, losses, plans

RATES, DECAYS, FOLDS, EPOCHS, BATCH = [1e-3, 3e-3, 1e-2], [1e-4, 1e-1], plans.KFold(5), 20, 64


def init(key, x):
    first, second = jax.random.split(key)
    return [
        (jax.random.normal(first, (64, 64)) / 8, jnp.zeros(64)),
        (jax.random.normal(second, (64, 10)) / 8, jnp.zeros(10)),
    ]


def apply(params, x):
    return jax.nn.relu(x @ params[0][0] + params[0][1]) @ params[1][0] + params[1][1]


def network(rate, decay):
    optimizer = Partial(optax.adamw, rate, weight_decay=decay)
    return learners.gradient_descent(
        init, apply, loss=losses.log_loss, optimizer=optimizer, epochs=EPOCHS, batch_size=BATCH
    )


@jax.jit
def by_hand(settings, folds, x, y):
    """The risk of each setting. The folds have one size, and the rows fill whole batches, so nothing is masked."""

    def loss(params, rows):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, x[rows]), y[rows]).mean()

    def risk(setting, fold):
        optimizer, (key, train, test) = optax.adamw(setting[0], weight_decay=setting[1]), fold

        def step(state, rows):
            updates, optimizer_state = optimizer.update(jax.grad(loss)(state[0], rows), state[1], state[0])
            return (optax.apply_updates(state[0], updates), optimizer_state), None

        def epoch(state, key):
            return jax.lax.scan(step, state, jax.random.permutation(key, train).reshape(-1, BATCH))[0], None

        params = init(key, x)
        return loss(jax.lax.scan(epoch, (params, optimizer.init(params)), jax.random.split(key, EPOCHS))[0][0], test)

    return jax.vmap(jax.vmap(risk, (None, 0)), (0, None))(settings, folds).mean(axis=1)


def sweep(name):
    x, y = (part[:1760] for part in load("digits"))

    def ours(rates):
        result = jaxrisk.select(
            KEY, jaxrisk.grid(network, rate=rates, decay=DECAYS), x, y, loss=losses.log_loss, plan=FOLDS
        )
        return min(result.risks.values())

    folds = jax.random.split(KEY, 5), *(np.nonzero(part)[1].reshape(5, -1) for part in FOLDS.splits(KEY, len(y)))
    first, seconds, risks = warm(partial(by_hand, np.array(list(itertools.product(RATES, DECAYS))), folds, x, y), 5)
    report(name, 30, warm(partial(ours, RATES), 5), ("one vmap", seconds / 30, risks.min()))
    again = once(partial(ours, [2e-3, 4e-3, 8e-3]))[0]
    print(f"  by hand it compiles in {first - seconds:.1f} s; other rates take {again:.2f} s here")


ROWS = {"sweep": partial(sweep, "sweep")}
