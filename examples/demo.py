"""How well will logistic regression diagnose new patients? On the Wisconsin breast-cancer data."""

import time

import jax
from sklearn.datasets import load_breast_cancer

import jaxrisk
from jaxrisk import learners, losses, plans


def main(replicates=10_000):
    x, y = load_breast_cancer(return_X_y=True)
    learner = learners.pipeline(learners.standardize(), learners.logistic())
    print(f"The error rate of logistic regression on {len(y)} tumours with {x.shape[1]} features")
    for estimator, plan in [
        (jaxrisk.cross_validate, plans.KFold(10, repeats=replicates // 10, strata=y)),
        (jaxrisk.bootstrap_risk, plans.Bootstrap(replicates)),
    ]:
        seconds = []
        for seed in range(2):
            start = time.perf_counter()
            result = estimator(jax.random.key(seed), learner, x, y, loss=losses.zero_one, plan=plan)
            result.risk.block_until_ready()
            seconds.append(time.perf_counter() - start)
        print(f"\n{result}\n{replicates:,} fits in {seconds[1]:.2f} s ({seconds[0]:.1f} s the first time, compiling)")


if __name__ == "__main__":
    main()
