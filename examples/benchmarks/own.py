"""A user's own objective, family, fit and statistic, beside what that user would write; and one-step leave-one-out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
from jax import lax
from jax.scipy.special import gammaln, log_ndtr
from jobs import load, simulated
from models import encoded, table
from timing import KEY, beside, report, warm

import jaxrisk
from jaxrisk import learners, losses, plans


def linear(theta, x):
    return x @ theta[2:] + theta[1]


def probit(theta, x, y, key=None):
    return -log_ndtr((2 * y - 1) * linear(theta, x)) + theta[0] ** 2


def negative_binomial(theta, x, y, key=None):
    """`theta[0]` is the logarithm of the inverse of its dispersion."""
    eta, size = linear(theta, x), jnp.exp(theta[0])
    return gammaln(size) - gammaln(y + size) - size * theta[0] - y * eta + (y + size) * jnp.logaddexp(theta[0], eta)


def doctor_visits():
    x, y = table("COUNT", "rwm1984", "docvis")
    x = x[["outwork", "age", "female", "married", "kids", "hhninc", "educ", "self"]]
    return tuple(part.astype(np.float32) for part in encoded(x[:1500], y[:1500]))


def by_hand(one, n, count):
    """The mean of `one(counts)` over bootstrap samples, in vmapped batches of the better of two sizes."""

    def of_key(key):
        return one(jnp.zeros(n).at[jax.random.randint(key, (n,), 0, n)].add(1))

    def run(size):
        return lax.map(of_key, jax.random.split(KEY, count), batch_size=size).mean()

    first, seconds, value = min((warm(jax.jit(partial(run, size)), 3) for size in (50, 500)), key=lambda t: t[1])
    return first - seconds, ("one's own vmap", seconds / count, float(value))


def by_lbfgs(f, start):
    solver = optax.lbfgs()

    def step(state):
        value, grad = optax.value_and_grad_from_state(f)(state[0], state=state[1])
        move, inner = solver.update(grad, state[1], state[0], value=value, grad=grad, value_fn=f)
        return state[0] + move, inner

    def goes_on(state):
        count = optax.tree.get(state[1], "count")
        return (count == 0) | (count < 40) & (optax.tree.norm(optax.tree.get(state[1], "grad")) > 3e-4)

    return lax.while_loop(goes_on, step, (start, solver.init(start)))[0]


def held_out(learner, x, y, loss, count):
    plan = plans.Bootstrap(count)
    return lambda: jaxrisk.cross_validate(KEY, learner, x, y, loss=loss, plan=plan).replicates.test.mean()


def objective(name, row_losses, model, count=1000):
    """Both sides give the out-of-bag mean of the linear predictor."""
    x, y = doctor_visits()
    y = 1.0 * (y > 0) if row_losses is probit else y
    zero = jnp.zeros(x.shape[1] + 2)
    learner = learners.minimize(lambda key, x: zero, linear, objective=row_losses, convex=True)
    timing = warm(held_out(learner, x, y, lambda eta, y: eta, count), 3)

    def one(counts):
        theta = by_lbfgs(lambda theta: counts @ row_losses(theta, x, y) / len(y), zero)
        return linear(theta, x).mean(where=counts == 0)

    compiling, peer = by_hand(one, len(y), count)
    report(name, count, timing, peer)
    print(f"  a first call takes {timing[0] / (compiling + peer[1] * count):.2f} of the time of one's own")
    loop = peers.on_all_cores({"statsmodels": partial(peers.statsmodels_loop, model, x, y)})
    beside("statsmodels", timing[1] / count, loop[1])


def family(name):
    x, y = doctor_visits()
    own = learners.glm(lambda eta, y: jnp.exp(eta) - y * eta, 0.01)
    _, seconds, value = warm(held_out(learners.glm("poisson", 0.01), x, y, losses.squared, 4000))
    timing = warm(held_out(own, x, y, lambda eta, y: (jnp.exp(eta) - y) ** 2, 4000))
    report(name, 4000, timing, ("the built-in family", seconds / 4000, float(value)))


def weighted_fit(name):
    x, y = (part.astype(np.float32) for part in load("diabetes"))
    x, y = np.c_[np.ones_like(y), x], y / y.std()

    def huber(key, x, y, weight):
        def reweighted(_, coef):
            share = weight / jnp.maximum(jnp.abs(x @ coef - y), 1)
            return jaxrisk.solve((x.T * share) @ x, (x.T * share) @ y)

        return lax.fori_loop(0, 5, reweighted, jnp.zeros(x.shape[1]))

    def one(counts):
        return jnp.mean((x @ huber(None, x, y, counts) - y) ** 2, where=counts == 0)

    learner = jaxrisk.Learner(huber, lambda coef, x: x @ coef)
    report(name, 10_000, warm(held_out(learner, x, y, losses.squared, 10_000), 3), by_hand(one, len(y), 10_000)[1])


def statistic(name):
    values = np.random.default_rng(0).lognormal(size=1000).astype(np.float32)

    def variation(values, weight):
        return jnp.sqrt(weight @ values**2 * weight.sum() / (weight @ values) ** 2 - 1)

    plan = plans.Bootstrap(50_000)
    timing = warm(lambda: jaxrisk.bootstrap(KEY, variation, values, plan=plan).distribution.mean(), 3)
    report(name, 50_000, timing, by_hand(partial(variation, values), 1000, 50_000)[1])


def one_step(name):
    x, y = simulated("logistic", 100_000, 20)
    learner, plan = learners.logistic(), plans.LeaveOneOut(approximate=True)
    seconds = warm(lambda: jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.log_loss, plan=plan).risk, 3)[1]
    print(f"{name}: {seconds:.3f} s, {seconds / warm(partial(learner.fit, KEY, x, y), 3)[1]:.1f} fits on all rows")


WORK = {
    "probit": (objective, probit, "Probit"),
    "negative_binomial": (objective, negative_binomial, "NegativeBinomial"),
    "own_family": (family,),
    "own_fit": (weighted_fit,),
    "own_statistic": (statistic,),
    "one_step": (one_step,),
}
ROWS = {name: partial(row, name, *arguments) for name, (row, *arguments) in WORK.items()}
