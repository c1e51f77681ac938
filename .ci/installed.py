"""The main job on an installed jaxrisk, with data whose least possible error rate is known."""

from importlib.resources import files

import jax
import numpy as np

import jaxrisk
from jaxrisk import learners, losses, plans

y = np.arange(2000) % 2
x = np.random.default_rng(0).normal(2 * y - 1)
learner = learners.pipeline(learners.standardize(), learners.logistic())
result = jaxrisk.bootstrap_risk(jax.random.key(0), learner, x, y, loss=losses.zero_one, plan=plans.Bootstrap(1000))
print(result)
assert abs(result.risk - 0.1587) < 0.025
assert files("jaxrisk").joinpath("py.typed").is_file()
