"""Which estimator? Bias, spread and RMS error against the true risk, after Efron and Tibshirani (1997).

Two classes of equal size are normal in five features. With signal, their means lie two standard deviations
apart, for a Bayes error of 0.159. Without it, every rule has risk 0.5.

    python examples/studies/which_estimator.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxrisk
from jaxrisk import learners, losses, plans

FEATURES = 5
FRESH = 4000  # Rows that measure a fitted model's true risk.
LEARNERS = {"LDA": learners.lda(), "1-NN": learners.knn(1, classes=2), "SVM": learners.svm()}
PLANS = {
    "hold-out": plans.HoldOut(0.25),
    "5-fold": plans.KFold(5),
    "10-fold": plans.KFold(10),
    "leave-one-out": plans.LeaveOneOut(),
    "Monte-Carlo": plans.MonteCarlo(50, test=0.1),
}
BOOTSTRAP = ("optimism", "out-of-bag", ".632", ".632+")


def draw(key, n, gap):
    y = jnp.arange(n) % 2
    return jax.random.normal(key, (n, FEATURES)).at[:, 0].add(gap * y), y


def experiment(key, gap, learner, n):
    """One data set: the true risk of the model fitted to it, and every estimate of that risk."""
    data_key, fresh_key, key = jax.random.split(key, 3)
    x, y = draw(data_key, n, gap)
    boot = jaxrisk.bootstrap_risk(key, learner, x, y, loss=losses.zero_one, plan=plans.Bootstrap(100))
    estimates = [jaxrisk.cross_validate(key, learner, x, y, loss=losses.zero_one, plan=p).risk for p in PLANS.values()]
    truth = jaxrisk.evaluate(learner, boot.model, *draw(fresh_key, FRESH, gap), loss=losses.zero_one).risk
    estimates += [boot.apparent + boot.optimism, boot.out_of_bag, boot.e632, boot.e632_plus]
    return jnp.where(gap == 0, 0.5, truth), jnp.stack(estimates)


@jax.jit(static_argnums=3)
def simulate(keys, gap, learner, n):
    # Not vmap: the library sizes its batches for one data set at a time.
    return jax.lax.map(lambda key: experiment(key, gap, learner, n), keys)


def print_table(title, rows):
    names = [*PLANS, *BOOTSTRAP]
    print(f"\n{title}\n\n| learner | n | signal | true risk | {' | '.join(names)} |\n{'|---' * (4 + len(names))}|")
    for setting, cells in rows.items():
        print(f"| {' | '.join([*setting, *cells])} |")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    options = parser.parse_args(argv)

    keys, results = jax.random.split(jax.random.key(0), options.datasets), {}
    for name in options.learners:
        for n in options.sizes:
            for signal, gap in {"yes": 2.0, "no": 0.0}.items():
                truth, estimates = map(np.asarray, simulate(keys, gap, LEARNERS[name], n))
                results[name, str(n), signal, f"{truth.mean():.3f}"] = estimates, estimates - truth[:, None]

    print_table("RMS error", {s: [f"{v:.3f}" for v in np.sqrt((e**2).mean(axis=0))] for s, (_, e) in results.items()})
    print_table("Bias", {s: [f"{v:+.3f}" for v in e.mean(axis=0)] for s, (_, e) in results.items()})
    print_table("Spread", {s: [f"{v:.3f}" for v in e.std(axis=0, ddof=1)] for s, (e, _) in results.items()})
    return results


if __name__ == "__main__":
    main()
